"""TensorBoard's own readers, which check each record's CRCs, must find what the JSON Lines hold."""

import json
import os

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

MODEL = ("--layers", 1, "--width", 16, "--context", 16, "--sample", 0, "--threads", 1)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def read_lines(folder):
    series = {}
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        row = json.loads(line, parse_constant=refuse)
        point = (row["step"], np.float32(float(row["value"])), row["time"])
        series.setdefault(row["tag"], []).append(point)
    return series


def read_scalars(folder):
    reader = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.value, event.wall_time) for event in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }


def read_as_the_server_does(folder):
    reader = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: [(e.step, e.tensor_proto.float_val[0], e.wall_time) for e in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def agreed_metrics(folder):
    lines = read_lines(folder)
    for read in (read_scalars, read_as_the_server_does):
        events = {tag: points for tag, points in read(folder).items() if points}
        np.testing.assert_equal(events, lines)
    return lines


def steps_of(points):
    return [step for step, _, _ in points]


def test_odd_tags_and_values_and_a_resume(programs, tmp_path):
    done = programs.run(
        "hearth_tests",
        "--gtest_filter=MetricFiles.HoldEachValueOnceAfterAResume",
        env={**os.environ, "HEARTH_TEST_METRICS_DIR": str(tmp_path)},
    )
    assert done.returncode == 0, done.stdout
    metrics = agreed_metrics(tmp_path)
    assert steps_of(metrics["train/loss"]) == [1, 2, 3, 4, 5]
    assert np.isnan(metrics["nan"][0][1])
    assert any("火🔥" in tag for tag in metrics)


def test_train_lm_writes_what_it_reports(programs, tmp_path):
    flags = (*MODEL, "--steps", 130, "--warmup", 4, "--lr", 0.01, "--recommend")
    result = programs.result("train_lm", *flags, "--metrics", tmp_path)
    assert result["validation_loss"] == programs.result("train_lm", *flags)["validation_loss"]
    metrics = agreed_metrics(tmp_path)
    assert steps_of(metrics["train/loss"]) == list(range(1, 131))
    assert [value for _, value, _ in metrics["train/loss"][:10]] == result["first_losses"]
    assert metrics["train/learning_rate"][0][1] == pytest.approx(0.002)
    assert metrics["validation/loss"][0][:2] == (130, np.float32(result["validation_loss"]))


def test_a_killed_run_goes_on_with_each_step_once(programs, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    flags = (*MODEL, "--steps", 1000)
    programs.result("train_lm", *flags, "--metrics", whole)

    flags = (*flags, "--metrics", killed, "--checkpoint", killed, "--checkpoint-every", 450)
    process = programs.start("train_lm", *flags)
    lines = killed / "metrics.jsonl"
    while not lines.exists() or '"step":550,' not in lines.read_text():
        assert process.poll() is None, process.communicate()
    process.kill()
    process.communicate()
    for file in (lines, *killed.glob("events.*")):  # As if the kill had come within a write.
        os.truncate(file, file.stat().st_size - 5)
    assert steps_of(read_scalars(killed)["train/loss"])[:500] == list(range(1, 501))

    assert programs.result("train_lm", *flags)["resumed_from_step"] > 0
    resumed = agreed_metrics(killed)
    for tag, points in agreed_metrics(whole).items():
        assert [point[:2] for point in resumed[tag]] == [point[:2] for point in points]


def test_a_folder_that_cannot_be_written_fails_before_training(programs, tmp_path):
    (tmp_path / "file").touch()
    done = programs.run("train_lm", *MODEL, "--metrics", tmp_path / "file" / "run")
    assert done.returncode == 1
    assert "cannot write: Not a directory" in done.stderr
