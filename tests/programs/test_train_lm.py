import gzip
import math
import random
import time

import pytest
from safetensors.torch import load_file

from benchmarks.library import DATA_DIR

SHAKESPEARE = DATA_DIR / "tinyshakespeare" / "input.txt"
SMALL = (
    "--layers",
    2,
    "--width",
    32,
    "--context",
    48,
    "--warmup",
    10,
    "--lr",
    0.01,
    "--threads",
    1,
)


def test_learns_the_generated_text_within_a_window_and_repeats(programs):
    first, second = (
        programs.result("train_lm", *SMALL, "--steps", 150, "--window", 16) for _ in range(2)
    )
    assert first["generated_data"]
    assert first["validation_loss"] < 0.6
    assert first["validation_loss"] == second["validation_loss"]


def test_cannot_see_the_character_that_it_predicts(programs, tmp_path):
    (tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("aé火🔥", k=20_000)))
    result = programs.result("train_lm", *SMALL, "--steps", 100, "--text", tmp_path / "noise.txt")
    assert result["vocabulary"] == 4
    assert result["validation_loss"] == pytest.approx(math.log(4), abs=0.02)


def test_writes_a_sample(programs):
    done = programs.run("train_lm", *SMALL, "--steps", 150, "--sample", 200)
    assert " says " in done.stdout


@pytest.mark.skipif(not SHAKESPEARE.exists(), reason="no data; set HEARTH_DATA_DIR")
def test_the_default_model_starts_to_learn_shakespeare(programs):
    result = programs.result(
        "train_lm", "--text", SHAKESPEARE, "--steps", 120, "--sample", 0, "--threads", 1
    )
    assert result["parameters"] <= 850_000
    assert result["validation_loss"] < 2.7


def test_a_text_gives_the_same_run_however_it_is_saved(programs, tmp_path):
    text = "".join(chr(0x400 + i * i % 701) for i in range(60_000))  # more kinds than a byte holds
    (tmp_path / "plain").write_text(text)
    (tmp_path / "packed").write_bytes(gzip.compress(text.encode("utf-16")))
    (tmp_path / "legacy").write_text(text, "gb18030")
    run = ("train_lm", "--layers", 1, "--width", 32, "--steps", 2, "--sample", 3, "--text")
    plain = programs.result(*run, tmp_path / "plain")
    assert plain["vocabulary"] == len(set(text))
    for other in ([tmp_path / "packed"], [tmp_path / "legacy", "--encoding", "gb18030"]):
        assert programs.result(*run, *other)["first_losses"] == plain["first_losses"]


def test_bad_input_is_one_line(programs, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "packed.zip").write_bytes(b"PK\3\4" + bytes(range(256)))
    assert "short.txt: 10 characters are too few" in programs.error(
        "train_lm", "--text", tmp_path / "short.txt"
    )
    assert "binary data" in programs.error("train_lm", "--text", tmp_path / "packed.zip")
    assert "absent: cannot open" in programs.error("train_lm", "--text", tmp_path / "absent")
    assert "not a regular file" in programs.error("train_lm", "--save-weights", tmp_path)
    assert "multiple of the 3 heads" in programs.error("train_lm", "--text", __file__, "--heads", 3)


def test_skipped_steps_are_counted(programs):
    run = ("train_lm", "--layers", 1, "--width", 32, "--steps", 20, "--sample", 0)
    assert programs.result(*run, "--precision", "fp32")["skipped_steps"] == 0
    assert "step(s) were skipped" in programs.run(*run, "--lr", 1e30).stderr


def test_killed_at_any_moment_it_resumes_to_the_same_bits(programs, tmp_path):
    run = (*SMALL, "--steps", 150, "--dropout", 0.1, "--sample", 0)
    straight = programs.result("train_lm", *run, "--save-weights", tmp_path / "straight")
    assert straight["resumed_from_step"] == 0

    run += ("--checkpoint", tmp_path / "run", "--checkpoint-every", 1)
    moments = random.Random(0)
    for _ in range(5):
        with programs.start("train_lm", *run) as process:
            programs.wait_for_new(tmp_path / "run" / "checkpoint.safetensors", process)
            time.sleep(moments.uniform(0, 0.1))
            process.kill()
    resumed = programs.result("train_lm", *run, "--save-weights", tmp_path / "resumed")
    assert 0 < resumed["resumed_from_step"] < 150
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "straight").read_bytes()

    finished = programs.result("train_lm", *run)
    assert finished["resumed_from_step"] == 150
    assert finished["validation_loss"] == straight["validation_loss"]


def test_refuses_a_checkpoint_that_is_damaged_or_of_another_run(programs, tmp_path):
    run = (*SMALL, "--steps", 2, "--checkpoint", tmp_path)
    programs.result("train_lm", *run)
    assert "another text" in programs.run("train_lm", *run, "--seed", 1).stderr
    file = tmp_path / "checkpoint.safetensors"
    damaged = file.read_bytes()[:-10]
    file.write_bytes(damaged)
    done = programs.run("train_lm", *run)
    assert done.returncode == 1
    assert f"{file}: the file is cut short" in done.stderr
    assert file.read_bytes() == damaged


def test_a_resume_names_each_setting_that_differs_and_a_strict_one_refuses(programs, tmp_path):
    run = ("train_lm", "--layers", 1, "--width", 32, "--steps", 2, "--sample", 0)
    run += ("--checkpoint", tmp_path)
    programs.result(*run, "--window", 8, "--context", 16)
    assert programs.result(*run, "--window", 8, "--context", 16, "--strict-resume")
    saved = (tmp_path / "checkpoint.safetensors").read_bytes()
    for flags, status in ((["--strict-resume"], 1), ([], 0)):
        done = programs.run(*run, "--window", 4, "--context", 32, *flags)
        assert done.returncode == status, done.stderr
        assert "--window" in done.stderr
        assert "--context" in done.stderr
        assert "--dropout" not in done.stderr
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved


def test_keeps_the_last_checkpoints(programs, tmp_path):
    run = (*SMALL, "--steps", 6, "--sample", 0, "--checkpoint", tmp_path, "--checkpoint-every", 1)
    programs.result("train_lm", *run, "--keep-checkpoints", 3)
    kept = [load_file(file) for file in tmp_path.glob("*.safetensors")]
    assert sorted(int(tensors["steps.value"]) for tensors in kept) == [4, 5, 6]


def test_the_ways_to_save_memory_keep_the_result(programs, tmp_path):
    run = (*SMALL, "--steps", 10, "--batch", 90, "--sample", 0)
    plain = programs.result("train_lm", *run, "--save-weights", tmp_path / "weights")
    budget = programs.result("hearth", "info")["settings"]["memory_budget"]
    for flags in (
        ["--gradient-checkpointing", "--compile", "--no-memory-reuse"],
        ["--micro-batch", 17, "--recommend"],
        ["--find-batch-size", "--memory-fraction", plain["peak_memory_bytes"] / budget / 2],
    ):
        result = programs.result("train_lm", *run, *flags)
        assert result["validation_loss"] == pytest.approx(plain["validation_loss"], abs=1e-4)
        assert result["peak_memory_bytes"] < 0.8 * plain["peak_memory_bytes"]
    further = programs.result("train_lm", *run, "--load-weights", tmp_path / "weights")
    assert further["validation_loss"] < plain["validation_loss"] - 0.1
