"""Starts the ranks of a job on loopback, as a launcher would."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PYTHON_RANK = [sys.executable, Path(__file__).with_name("ddp_rank.py")]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def started(
    size: int, command: Sequence[object], rank_variable: str = "RANK", **variables: object
) -> Iterator[list[subprocess.Popen[str]]]:
    """The running ranks, which are killed at the end."""
    processes = []
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared |= {"STORE_FILE": f"{folder}/store", "GLOO_SOCKET_IFNAME": "lo"} | variables
        try:
            for rank in range(size):
                own = {name: str(value) for name, value in (shared | {rank_variable: rank}).items()}
                words, pipe = list(map(str, command)), subprocess.PIPE
                env = os.environ | own
                processes.append(
                    subprocess.Popen(words, env=env, stdout=pipe, stderr=pipe, text=True)
                )
            yield processes
        finally:
            for process in processes:
                with process:
                    process.kill()


def outputs(size: int, command: Sequence[object], **variables: Any) -> list[tuple[str, str]]:
    """Each rank's standard output and error, once all have succeeded."""
    with started(size, command, **variables) as processes:
        texts = [process.communicate(timeout=600) for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError("\n".join(out + err for out, err in texts))
    return texts


def result(size: int, command: Sequence[object], **variables: Any) -> Any:
    """The JSON that rank 0 ends with."""
    return json.loads(outputs(size, command, **variables)[0][0].splitlines()[-1])
