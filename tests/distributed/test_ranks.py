import json
import signal
import socket
import time

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import ranks
from benchmarks.library import BUILD_DIR

BIN = BUILD_DIR / "bin"
LM = [BIN / "train_lm", "--layers", 2, "--width", 32, "--context", 16, "--warmup", 5]
LM += ["--lr", 0.003, "--sample", 0, "--threads", 1, "--device", "cpu", "--batch", 13, "--json"]


@pytest.fixture(scope="module")
def loss_alone():
    return ranks.result(1, [*LM, "--steps", 60])["validation_loss"]


@pytest.mark.parametrize("size", [2, 3])
def test_the_cpp_tests_hold_on_several_ranks(size, tmp_path):
    command = [BIN / "hearth_tests", "--gtest_filter=Ranks.*:RandomPrograms.*"]
    for out, _ in ranks.outputs(size, command, HEARTH_TEST_FOLDER=tmp_path):
        assert "[  PASSED  ] 17 tests" in out


@pytest.mark.parametrize("size", [2, 3])
def test_train_lm_ends_where_one_process_does_and_only_rank_0_speaks(size, loss_alone):
    texts = ranks.outputs(size, [*LM, "--steps", 60, "--micro-batch", 4], GLOO_SOCKET_IFNAME="")
    result = json.loads(texts[0][0].splitlines()[-1])
    assert result["world_size"] == size
    assert result["validation_loss"] == pytest.approx(loss_alone, abs=1e-3)
    assert "step 60/60" in texts[0][1]
    assert all("step" not in out + err and "hearth" not in err for out, err in texts[1:])
    assert all("find_unused_parameters" not in err for _, err in texts)


def test_only_rank_0_writes_metrics(tmp_path):
    result = ranks.result(2, [*LM, "--steps", 5, "--metrics", tmp_path])
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["value"] for row in rows if row["tag"] == "train/loss"] == result["first_losses"]
    assert len(list(tmp_path.glob("events.*"))) == 1


def test_starts_from_slurms_variables(loss_alone):
    slurm = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_ADDR": ""}
    command = [*LM, "--steps", 60]
    result = ranks.result(2, command, rank_variable="SLURM_PROCID", WORLD_SIZE="", **slurm)
    assert result["world_size"] == 2
    assert result["validation_loss"] == pytest.approx(loss_alone, abs=1e-3)


def test_gradients_equal_those_of_pythons_ddp(tmp_path):
    ranks.outputs(3, [BIN / "hearth_ddp_bench", 16, 5, 1, tmp_path / "ours"])
    ranks.outputs(3, [*ranks.PYTHON_RANK, 16, 5, 1, tmp_path / "theirs"])
    for rank in range(3):
        ours, theirs = (load_file(tmp_path / f"{name}{rank}") for name in ("ours", "theirs"))
        assert len(theirs) == 16
        torch.testing.assert_close(ours, theirs, atol=1e-8, rtol=1e-5)


@pytest.mark.parametrize(("victim", "how"), [(1, "SIGKILL"), (0, "SIGKILL"), (0, "SIGSTOP")])
def test_a_lost_rank_is_a_clear_error_on_the_others(victim, how, programs, tmp_path):
    command = [*LM, "--steps", 10**6, "--timeout", 8, "--checkpoint", tmp_path]
    with ranks.started(3, command) as processes:
        for _ in range(2):
            programs.wait_for_new(tmp_path / "checkpoint.safetensors", processes[0])
        processes[victim].send_signal(getattr(signal, how))
        for rank in {0, 1, 2} - {victim}:
            _, err = processes[rank].communicate(timeout=60)
            assert processes[rank].returncode == 1, err
            assert err.splitlines()[-1].startswith(f"train_lm: rank {rank} of 3: "), err
            assert err.endswith("another rank has died, or has not answered within 8 s\n")


def test_a_checkpoint_resumes_on_another_number_of_ranks(loss_alone, programs, tmp_path):
    command = [*LM, "--steps", 60, "--checkpoint", tmp_path, "--checkpoint-every", 5]
    with ranks.started(2, command) as processes:
        for _ in range(2):
            programs.wait_for_new(tmp_path / "checkpoint.safetensors", processes[0])
    result = ranks.result(3, command)
    assert 0 < result["resumed_from_step"] < 60
    assert result["validation_loss"] == pytest.approx(loss_alone, abs=1e-3)


def test_the_store_listens_on_its_address_alone_and_names_who_is_missing():
    port = ranks.free_port()
    with ranks.started(2, [*LM, "--timeout", 4], WORLD_SIZE=3, MASTER_PORT=port) as processes:

        def listens(address):
            with socket.socket() as probe:
                return probe.connect_ex((address, port)) == 0

        while not listens("127.0.0.1"):
            assert processes[0].poll() is None
            time.sleep(0.02)
        assert not listens("127.0.0.2")
        assert "rank 0 of 3 did not see rank 2 arrive" in processes[0].communicate()[1]
        assert processes[1].wait() == 1
