"""Interleaved timing, checks of the results, peak memory and tables."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Work = Callable[[], object]


@dataclass(frozen=True)
class Setup:
    device: torch.device
    seconds: float  # to spend on timing each comparison
    quick: bool  # small sizes, to try the benchmarks themselves
    compile: bool  # whether to time peers under torch.compile too

    def size(self, full: int) -> int:
        return max(full // 50, 1) if self.quick else full

    def has_bfloat16(self) -> bool:
        """Whether this GPU multiplies in it, and does not merely emulate it."""
        with torch.cuda.device(self.device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def time(self, contestants: Mapping[str, Work]) -> dict[str, float]:
        """Median milliseconds. They take turns, so that a noisy moment falls on all of them."""

        def once(work: Work) -> float:
            self.synchronize()
            start = time.perf_counter()
            work()
            self.synchronize()
            return time.perf_counter() - start

        for work in [*contestants.values()] * 2:  # The heap needs two rounds to settle.
            once(work)
        samples: dict[str, list[float]] = {name: [] for name in contestants}
        deadline = time.perf_counter() + self.seconds
        for rounds in itertools.count(1):
            for name, work in contestants.items():
                samples[name].append(once(work))
            if rounds >= 5 and time.perf_counter() > deadline:
                break
        return {name: 1000 * statistics.median(times) for name, times in samples.items()}

    def peak_mib(self, work: Work) -> float:
        """The most tensor memory that `work` holds at once, beyond what was there before."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            work()
            return (torch.cuda.max_memory_allocated(self.device) - before) / 2**20
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            work()
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return float(max(itertools.accumulate(event.nbytes() for event in events)) / 2**20)


def with_gradients(
    forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor], grad: torch.Tensor
) -> Callable[[], list[torch.Tensor]]:
    """Forward plus backward, returning the output and the gradients."""

    def run() -> list[torch.Tensor]:
        out = forward()
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    return run


def check_same(
    ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], tolerance: float = 1e-3
) -> None:
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error = (a.float() - b.float()).norm() / b.float().norm().clamp_min(1e-20)
        if not error <= tolerance:
            raise AssertionError(f"result {index} differs from the peer's by {error:.1e}")


class Table:
    """Prints Markdown, a row at a time."""

    def __init__(self, title: str, *columns: str) -> None:
        print(f"\n### {title}\n")
        self.row(*columns)
        self.row(*["---"] * len(columns))

    @classmethod
    def row(cls, *cells: object) -> None:
        print("| " + " | ".join(cls.format(cell) for cell in cells) + " |", flush=True)

    @staticmethod
    def format(cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:.0f}" if cell >= 100 else f"{cell:.3g}"
        return "-" if cell is None else str(cell)


def speedup(times: Mapping[str, float], *peers: str) -> str:
    """Hearth against the fastest of those peers that ran."""
    return f"{min(times[peer] for peer in peers if peer in times) / times['hearth']:.2f}x"
