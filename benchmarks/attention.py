"""sparse_attention against SDPA and FlexAttention, at batch 2 with 8 heads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.harness import Setup, Table, Work, check_same, speedup, with_gradients
from benchmarks.library import hearth, ops

BATCH, HEADS, WINDOW = 2, 8, 256
GRID = 48  # the side of the image whose patches the 2-D neighbourhoods are on

WINDOW_MASK = hearth.AttentionMask.window(WINDOW - 1, 0)

Rule = Callable[[Tensor, Tensor], Tensor]


def in_window(i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < WINDOW)


@dataclass
class Problem:
    """By default float32 on the CPU, and float16 on a GPU, which SDPA's flash kernel takes."""

    setup: Setup
    length: int
    width: int = 64
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        self.length = self.length // 16 if self.setup.quick else self.length
        if self.dtype is None:
            self.dtype = torch.float32 if self.setup.device.type == "cpu" else torch.float16
        shape = (4, BATCH, HEADS, self.length, self.width)
        self.grad, *inputs = torch.randn(shape, device=self.setup.device, dtype=self.dtype)
        self.inputs = [t.clone().requires_grad_() for t in inputs]

    def both_ways(
        self, attend: Callable[..., Any], *rest: object, **options: object
    ) -> Callable[[], list[Tensor]]:
        return with_gradients(
            lambda: attend(*self.inputs, *rest, **options), self.inputs, self.grad
        )

    def mask(self, rule: Rule) -> Tensor:
        positions = torch.arange(self.length, device=self.setup.device)
        return rule(positions[:, None], positions).expand(self.length, self.length)

    def window_plan(self) -> object:
        return ops.window_plan(self.length, self.length, WINDOW - 1, 0, self.setup.device)

    def race(
        self, ours: Callable[[], list[Tensor]], peers: dict[str, Callable[[], list[Tensor]]]
    ) -> dict[str, float]:
        for peer in peers.values():
            check_same(ours(), peer(), 1e-3 if self.dtype == torch.float32 else 2e-2)
        return self.setup.time({"hearth": ours, **peers})


def by_hand(mask: Tensor, chunk: int) -> Callable[..., Tensor]:
    """SDPA on each chunk of queries and the keys in its window. Splitting keeps backward linear."""
    behind = -(-(WINDOW - 1) // chunk)
    starts = range(0, len(mask), chunk)
    parts = [
        mask[s : s + chunk, max(s - behind * chunk, 0) : s + chunk].contiguous() for s in starts
    ]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qs, ks, vs = (t.split(chunk, 2) for t in (q, k, v))
        outs = []
        for n, part in enumerate(parts):
            near = slice(max(n - behind, 0), n + 1)
            outs.append(sdpa(qs[n], torch.cat(ks[near], 2), torch.cat(vs[near], 2), part))
        return torch.cat(outs, 2)

    return attend


def named_shapes(setup: Setup) -> None:
    table = Table(
        "Attention, causal window of 256",
        "Against",
        "L",
        "Hearth ms",
        "Peer ms",
        "Speed-up",
        "Note",
    )

    def row(name: str, p: Problem, t: dict[str, float], note: str = "") -> None:
        peers = [key for key in t if key != "hearth"]
        table.row(
            name, p.length, t["hearth"], min(t[key] for key in peers), speedup(t, *peers), note
        )

    for p in (Problem(setup, 1024), Problem(setup, 4096)):
        mask = p.mask(in_window)
        ours = p.both_ways(hearth.sparse_attention, WINDOW_MASK)
        row("SDPA with that mask", p, p.race(ours, {"sdpa": p.both_ways(sdpa, mask)}))
    chunked = {str(chunk): p.both_ways(by_hand(mask, chunk)) for chunk in (64, 128, 256)}
    row("SDPA chunk by chunk", p, p.race(ours, chunked), "the best of 3 chunk sizes")

    if setup.compile:
        flex = torch.compile(flex_attention, dynamic=False)
        sizes = (64, 128) if setup.device.type == "cpu" else (128,)
        make = partial(
            create_block_mask,
            lambda b, h, i, j: in_window(i, j),
            None,
            None,
            p.length,
            p.length,
            setup.device,
        )
        blocks = {str(size): make(BLOCK_SIZE=size) for size in sizes}
        x = [t.detach() for t in p.inputs]

        def flex_forward(name: str) -> list[Tensor]:
            return [flex(x[0], x[1], x[2], block_mask=blocks[name])]

        with torch.no_grad():
            t = p.race(
                lambda: [hearth.sparse_attention(x[0], x[1], x[2], WINDOW_MASK)],
                {name: partial(flex_forward, name) for name in blocks},
            )
        row("Compiled FlexAttention, forward", p, t)
        if setup.device.type != "cpu":
            row(
                "Compiled FlexAttention",
                p,
                p.race(ours, {"flex": p.both_ways(flex, block_mask=blocks["128"])}),
            )

    dropping: dict[str, Work] = {
        "hearth": p.both_ways(hearth.sparse_attention, WINDOW_MASK, dropout_p=0.1),
        "sdpa": p.both_ways(sdpa, mask, 0.1),
    }
    memory, theirs = (setup.peak_mib(work) for work in dropping.values())
    row(
        "SDPA with dropout 0.1",
        p,
        setup.time(dropping),
        f"{memory:.0f} MiB, 1/{theirs / memory:.0f} of its memory",
    )

    p = Problem(setup, 2048)
    for name, right in (("dense", None), ("causal", 0)):
        ours = p.both_ways(hearth.sparse_attention, hearth.AttentionMask.window(None, right))
        t = p.race(ours, {"sdpa": p.both_ways(sdpa, is_causal=right == 0)})
        row(f"SDPA, {name}", p, t, f"on the {ops.last_path()[0]} path")

    table = Table(
        "Attention at great lengths", "L", "ms", "ms per 1,000 tokens", "Peak MiB", "Planning ms"
    )
    for length in (4096, 16384, 65536):
        p = Problem(setup, length)
        ours = p.both_ways(hearth.sparse_attention, WINDOW_MASK)
        t = setup.time({"hearth": ours, "plan": p.window_plan})
        table.row(
            p.length, t["hearth"], t["hearth"] / p.length * 1000, setup.peak_mib(ours), t["plan"]
        )


def in_neighborhood(size: int) -> Rule:
    def rule(i: Tensor, j: Tensor) -> Tensor:
        rows, columns = i // GRID - j // GRID, i % GRID - j % GRID
        return (rows.abs() <= size // 2) & (columns.abs() <= size // 2)

    return rule


@dataclass
class Case:
    name: str
    rule: Rule
    length: int
    width: int = 64
    named: Any = None  # the same mask as an AttentionMask's own rule, to time beside the tensor


def sweep_cases(setup: Setup) -> list[Case]:
    masks = hearth.AttentionMask
    documents = torch.rand(4096, device=setup.device).lt(1 / 400).cumsum(0)
    layout = (
        torch.rand(128, 128, device=setup.device).lt(0.1)
        | torch.eye(128, device=setup.device).bool()
    )

    def at_random(share: float) -> Rule:
        return lambda i, j: torch.rand(len(j), len(j), device=j.device).lt(share) | (i == j)

    return [
        Case("causal window of 256", in_window, 4096, named=WINDOW_MASK),
        Case("causal", lambda i, j: j <= i, 2048),
        Case("window of 32 each way", lambda i, j: (i - j).abs() <= 32, 4096),
        Case(
            "window of 1,024, dilated by 4",
            lambda i, j: ((i - j).abs() < 512) & ((i - j) % 4 == 0),
            2048,
            named=masks.window(511, 511) & masks.dilated(4),
        ),
        Case(
            "causal window of 1,400, dilated by 7",
            lambda i, j: (j <= i) & (i - j < 1400) & ((i - j) % 7 == 0),
            3001,
        ),
        *(
            Case(
                f"{size} x {size} neighbourhood on {GRID} x {GRID}",
                in_neighborhood(size),
                GRID * GRID,
                named=masks.neighborhood_2d(GRID, size, size),
            )
            for size in (13, 7)
        ),
        Case("window, and 16 keys of 256", lambda i, j: in_window(i, j) | (j % 256 >= 240), 4096),
        Case("window, and 8 global tokens", lambda i, j: in_window(i, j) | (i < 8) | (j < 8), 4096),
        Case("causal documents", lambda i, j: (j <= i) & (documents[i] == documents[j]), 4096),
        Case("key padding to 60%", lambda i, j: j < 0.6 * len(j), 2048),
        Case("10% of blocks of 32", lambda i, j: layout[i // 32, j // 32], 4096),
        Case("50% at random", at_random(0.5), 1024),
        Case("1% at random", at_random(0.01), 2048),
        *(
            Case("causal window of 256", in_window, length, width)
            for length, width in [(4096, 16), (3001, 32), (1000, 80), (2049, 128)]
        ),
    ]


def sweep(setup: Setup) -> None:
    """Useful work is six products, or 12 x head size operations, for each kept entry."""
    table = Table(
        "Attention by mask",
        "Mask",
        "Length",
        "Head size",
        "Share kept",
        "ms",
        "Useful GFLOP/s",
        "GEMM's GFLOP/s",
        "Useful ÷ GEMM's, mask as a tensor",
        "Useful ÷ GEMM's, mask as a rule",
        "Planning the tensor, ms",
    )
    for case in sweep_cases(setup):
        p = Problem(setup, case.length, case.width)
        mask = p.mask(case.rule)
        forms = {"tensor": hearth.AttentionMask(mask), "rule": case.named}
        ours = {
            form: p.both_ways(hearth.sparse_attention, given)
            for form, given in forms.items()
            if given is not None
        }
        expected = p.both_ways(sdpa, mask)()
        for run in ours.values():
            check_same(run(), expected, 2e-2)
        square = torch.randn(1024, 1024, device=setup.device, dtype=p.dtype)
        others = {"gemm": partial(torch.mm, square, square), "plan": partial(ops.mask_plan, mask)}
        t = setup.time({**ours, **others})
        operations = 12 * case.width * BATCH * HEADS * float(mask.sum())
        useful = {form: operations / t[form] / 1e6 for form in ours}
        gemm = 2 * 1024**3 / t["gemm"] / 1e6
        table.row(
            case.name,
            p.length,
            case.width,
            f"{mask.float().mean():.0%}",
            t["tensor"],
            useful["tensor"],
            gemm,
            *(f"{useful[form] / gemm:.0%}" if form in useful else None for form in forms),
            t["plan"],
        )
