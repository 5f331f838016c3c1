"""torchrun listens on every interface, so it runs in network namespaces that the test makes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from benchmarks import ranks
from benchmarks.library import BUILD_DIR

LM = [BUILD_DIR / "bin" / "train_lm", "--layers", 2, "--width", 32, "--context", 16, "--steps", 200]
LM += ["--sample", 0, "--threads", 1, "--device", "cpu", "--timeout", 120, "--json"]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two namespaces, at 10.0.0.1 and 10.0.0.2, that reach only each other."""
    names = [f"hearth-test-{os.getpid()}-{i}" for i in (1, 2)]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    try:
        try:
            for name in names:
                ip("netns", "add", name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace: {error.stderr.decode()}")
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            with suppress(subprocess.CalledProcessError):
                ip("netns", "delete", name)


@contextmanager
def torchrun(host, *arguments):
    command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"]
    command += ["--no-python", *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as agent:
        try:
            yield agent
        finally:
            agent.terminate()


def result_of(agent):
    out, err = agent.communicate(timeout=300)
    assert agent.returncode == 0, err
    return json.loads(out.splitlines()[-1])


def test_trains_across_two_hosts(hosts):
    job = ["--nnodes=2", "--master-addr=10.0.0.1"]
    with (
        torchrun(hosts[0], *job, "--node-rank=0", *LM) as first,
        torchrun(hosts[1], *job, "--node-rank=1", *LM) as second,
    ):
        result = result_of(first)
        assert second.wait(60) == 0
    assert result["world_size"] == 2
    alone = ranks.result(1, LM)
    assert result["validation_loss"] == pytest.approx(alone["validation_loss"], abs=1e-3)


def test_restarts_from_the_last_checkpoint_to_the_same_result(hosts, programs, tmp_path):
    lm = [*LM, "--dropout", 0.1]
    job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--max-restarts=1"]
    with torchrun(hosts[0], *job, *lm, "--checkpoint", tmp_path, "--checkpoint-every", 10) as agent:
        for _ in range(2):
            programs.wait_for_new(tmp_path / "checkpoint.safetensors", agent)
        pids = subprocess.check_output(["ip", "netns", "pids", hosts[0]], text=True).split()
        workers = [p for p in pids if Path(f"/proc/{p}/comm").read_text() == "train_lm\n"]
        os.kill(int(workers[-1]), signal.SIGKILL)
        result = result_of(agent)
    assert 0 < result["resumed_from_step"] < 200
    assert result["validation_loss"] == ranks.result(2, lm)["validation_loss"]
