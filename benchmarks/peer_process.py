"""A peer that needs another PyTorch, and so an environment and a process of its own."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def peer_process(
    python: str, script: str, folder: str, **env: str
) -> Iterator[Callable[[str], None]]:
    """Starts `script FOLDER THREADS`, which prints "ready", and then "done" for each input line.

    Gives a function that sends one line and waits for that answer.
    """
    path = Path(__file__).with_name(script)
    command = [python, "-I", str(path), folder, str(torch.get_num_threads())]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=os.environ | env
    ) as peer:

        def await_line(expected: str) -> None:
            if peer.stdout is None or not any(line.strip() == expected for line in peer.stdout):
                raise RuntimeError(f"the process of {script} ended")

        def ask(request: str) -> None:
            print(request, file=peer.stdin, flush=True)
            await_line("done")

        await_line("ready")
        yield ask
