"""Runs stages within their time, and records how each ended."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check import ROOT

running: set[subprocess.Popen[str]] = set()


class Failure(Exception):
    """Ends a stage as failed. The message is Markdown."""


class Skip(Exception):
    """Ends a stage that has nothing to build or to time here. No test may raise it."""


@dataclass(frozen=True)
class Deadline:
    at: float  # on the monotonic clock

    def run(self, what: str, *command: object) -> str:
        """Returns all that the command printed. Raises Failure unless it succeeds in time."""
        left = self.at - time.monotonic()
        if left <= 0:
            raise Failure(f"{what} was not started: the stage is out of time.")
        try:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=ROOT,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise Failure(f"{what} could not start: {error}") from None
        running.add(process)
        try:
            output = process.communicate(timeout=left)[0]
        except subprocess.TimeoutExpired:
            raise Failure(f"{what} ran out of time.\n{quoted(stop(process))}") from None
        finally:
            running.discard(process)
        if process.returncode != 0:
            raise Failure(f"{what} ended with status {process.returncode}.\n{quoted(output)}")
        return output


def stop(process: subprocess.Popen[str]) -> str:
    """Ends a process with its children, and returns its output. Ninja needs the gentle signal,
    since only it can end the compilers, which it starts in groups of their own."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, request)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=4)[0]
    return ""


def on_signal(number: int, _frame: object) -> None:
    """Commands run in sessions of their own, which Ctrl-C does not reach."""
    for process in list(running):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    raise SystemExit(128 + number)


def quoted(output: str) -> str:
    return f"```\n{output[-4000:].strip()}\n```"


class Report:
    def __init__(self, path: Path, seconds_per_stage: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.path = path
        self.seconds_per_stage = seconds_per_stage
        self.passed: list[str] = []
        self.failed: list[str] = []

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)

    def stage(self, name: str, work: Callable[[Deadline], str]) -> None:
        """`work` returns its findings, or raises Failure or Skip."""
        start = time.monotonic()
        try:
            outcome, text = "ok", work(Deadline(start + self.seconds_per_stage))
            self.passed.append(name)
        except Skip as reason:
            outcome, text = "skipped", str(reason)
        except Failure as failure:
            outcome, text = "FAILED", str(failure)
            self.failed.append(name)
        self.write(f"\n**{name}**: {outcome}, {time.monotonic() - start:.0f} s\n\n{text.strip()}")

    def finish(self, stages: Iterable[str]) -> int:
        """Writes the verdict, which names those of `stages` that did not run. Returns a status."""
        if left := [name for name in stages if name not in self.passed + self.failed]:
            self.write(f"\nNot run: {', '.join(left)}")
        if self.failed:
            self.write(f"\nFailed: {', '.join(self.failed)}")
        else:
            self.write("\nNothing failed." if self.passed else "\nNothing was checked.")
        return 0 if self.passed and not self.failed else 1
