"""Forces and records the path that each op takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

from hearth._library import ops

Path = Literal["auto", "cpu", "gpu", "composite", "libtorch"]


class PathReport(NamedTuple):
    """One call of an op."""

    op: str
    """The op's name, as `force_path` takes it."""
    path: str
    """The implementation that ran: "cpu", "gpu", "composite" or "libtorch"."""
    detail: str
    """The instruction set or the back end that ran, or the reason for a fallback."""


@contextmanager
def force_path(path: Path, op: str | None = None) -> Iterator[None]:
    """Forces a path on this thread, for `op` or for every op. One that cannot take it raises."""
    force = ops.force_path if op is None else partial(ops.force_path_for, op)
    previous = force(path)
    try:
        yield
    finally:
        force(previous)


@contextmanager
def record_paths() -> Iterator[list[PathReport]]:
    """Gives a list that holds each call of this thread once the block has ended."""
    reports: list[PathReport] = []
    ops.start_recording_paths()
    try:
        yield reports
    finally:
        reports.extend(PathReport(*row) for row in ops.stop_recording_paths())
