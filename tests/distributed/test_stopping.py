import json
import signal

import pytest

from benchmarks import ranks
from benchmarks.library import BUILD_DIR

BIN = BUILD_DIR / "bin"
LM = [BIN / "train_lm", "--layers", 1, "--width", 32, "--context", 16, "--sample", 0]
LM += ["--threads", 1, "--device", "cpu", "--timeout", 120, "--json"]


def test_the_cpp_tests_hold_on_three_ranks(tmp_path):
    command = [BIN / "hearth_tests", "--gtest_filter=StoppingRanks.*"]
    for out, _ in ranks.outputs(3, command, HEARTH_TEST_FOLDER=tmp_path):
        assert "[  PASSED  ] 3 tests" in out


@pytest.mark.parametrize(("size", "how"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_to_one_rank_saves_the_run_which_resumes_to_the_same_bits(
    size, how, programs, tmp_path
):
    lm = [*LM, "--steps", 200, "--dropout", 0.1, "--micro-batch", 4]
    saving = [*lm, "--checkpoint", tmp_path, "--checkpoint-every", 1000]
    with ranks.started(size, saving) as processes:
        programs.wait_for_new(tmp_path / "checkpoint.safetensors", processes[0])
        processes[-1].send_signal(how)
        out, err = processes[0].communicate(timeout=120)
        assert [process.wait(120) for process in processes] == [128 + how] * size, err
    stopped_at = json.loads(out)["stopped_at_step"]
    assert 0 < stopped_at < 200
    assert f"Stopped after step {stopped_at}" in err

    resumed = ranks.result(size, saving)
    assert resumed["resumed_from_step"] == stopped_at
    assert resumed["validation_loss"] == ranks.result(size, lm)["validation_loss"]


def test_a_second_job_is_refused_on_all_ranks_until_the_first_is_killed(programs, tmp_path):
    lm = [*LM, "--checkpoint", tmp_path, "--checkpoint-every", 10**6]
    with ranks.started(1, [*lm, "--steps", 10**6]) as (first,):
        programs.wait_for_new(tmp_path / "checkpoint.safetensors", first)
        with ranks.started(2, [*lm, "--steps", 2]) as second:
            for process in second:
                _, err = process.communicate(timeout=120)
                assert process.returncode == 1
                assert f"another run is using this folder (process {first.pid} on " in err
    assert ranks.result(1, [*lm, "--steps", 2])["resumed_from_step"] == 0
