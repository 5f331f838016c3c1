"""Two one-thread ranks against one, and against Python's DistributedDataParallel."""

import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks import ranks
from benchmarks.harness import Setup, Table
from benchmarks.library import BUILD_DIR

Job = Callable[[], Any]


def apart(command: Sequence[object]) -> Any:
    """The slower of two processes that exchange nothing: the best that this machine allows."""
    texts = ranks.outputs(2, command, rank_variable="UNUSED", WORLD_SIZE=1)
    return max((json.loads(out.splitlines()[-1]) for out, _ in texts), key=lambda r: r["step_ms"])


def compare(
    setup: Setup, one: Sequence[object], two: Sequence[object], **peers: Job
) -> list[object]:
    jobs = {"one": partial(ranks.result, 1, one), "apart": partial(apart, one)}
    all_jobs: dict[str, Job] = {**jobs, "two": partial(ranks.result, 2, two), **peers}
    rounds = [
        {name: job() for name, job in all_jobs.items()} for _ in range(1 if setup.quick else 5)
    ]
    if peers and abs(rounds[0]["python"]["loss"] - rounds[0]["two"]["loss"]) > 1e-4:
        raise AssertionError(f"the losses differ: {rounds[0]}")
    t = {name: statistics.median(r[name]["step_ms"] for r in rounds) for name in all_jobs}
    gains = [f"{2 * t['one'] / t[name]:.2f}x" for name in ("two", "apart")]
    return [t["one"], t["two"], *gains, f"{t['python'] / t['two']:.2f}x" if peers else None]


def run(setup: Setup) -> None:
    columns = ("Model, and batch of each rank", "1 rank", "2 ranks", "Throughput")
    table = Table("A distributed step, in ms", *columns, "Two apart", "Against Python's DDP")
    for width, batch, steps in [(128, 1024, 30), (512, 512, 7)]:
        arguments = [width, setup.size(batch), setup.size(steps)]
        ours = [BUILD_DIR / "bin" / "hearth_ddp_bench", *arguments]
        python = partial(ranks.result, 2, [*ranks.PYTHON_RANK, *arguments])
        table.row(f"MLP of width {width}, {batch}", *compare(setup, ours, ours, python=python))
    lm = [BUILD_DIR / "bin" / "train_lm", "--steps", setup.size(30), "--sample", 0, "--json"]
    lm += ["--device", "cpu", "--threads", 1, "--batch"]
    table.row("train_lm, 12", *compare(setup, [*lm, 12], [*lm, 24]))
