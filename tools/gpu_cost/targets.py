"""What the main kernels must reach, and the check of that."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from tools.gpu_cost.figures import Figures, Measure, Results

ARCHITECTURES = ("sm_90", "gfx942", "gfx1100")
NVIDIA = ("sm_90",)
SPILL_BUDGET = 272  # bytes, for every kernel
SECTOR_USE = 90  # per cent


@dataclass(frozen=True)
class Target:
    """Every subject must have this figure on every architecture, and within these bounds."""

    subjects: tuple[str, ...]
    measure: Measure
    on: tuple[str, ...] = ARCHITECTURES
    at_most: float = inf
    at_least: float = 0


def forward(*head_sizes: int) -> tuple[str, ...]:
    return tuple(f"attention::ForwardPass<BFloat16, {size}, false>" for size in head_sizes)


def backward(*head_sizes: int) -> tuple[str, ...]:
    return tuple(
        f"attention::BackwardPass<BFloat16, {size}, {for_keys}>"
        for size in head_sizes
        for for_keys in ("false", "true")
    )


ATTENTION = forward(64, 128) + backward(64, 128)
DUAL_GEMM = ("ffn::DualGemm<BFloat16>",)
GATE = ("ffn::ApplyGate<BFloat16, 8>",)
GAT_BACKWARD = ("gat::Propagate<float, 4, 4>",)
NEIGHBOR_SUM = ("aggregate::Sum<float, 4>",)
NEIGHBOR_MAX = ("aggregate::Max<float, 4>", "aggregate::ShareMaxima<float, 4>")


def graph_attention(*kernels: str) -> tuple[str, ...]:
    """The builds for dot products, which are form 0, and for additive scores, which are form 1."""
    form = "(graph_attention::Form)"
    return tuple(f"graph_attention::{k}<float, 4, {form}{n}>" for k in kernels for n in (0, 1))


EDGE_LOOPS: tuple[str, ...] = GAT_BACKWARD + NEIGHBOR_SUM + NEIGHBOR_MAX
EDGE_LOOPS += graph_attention("Attend", "BackwardByTarget", "BackwardBySource")

CODE_TARGETS = (
    Target(forward(64), Measure.PER_MATRIX, NVIDIA, at_most=5.5),
    Target(forward(128), Measure.PER_MATRIX, NVIDIA, at_most=4.5),
    Target(backward(64), Measure.PER_MATRIX, NVIDIA, at_most=5.0),
    Target(backward(128), Measure.PER_MATRIX, NVIDIA, at_most=4.0),
    Target(forward(64, 128), Measure.MATRIX_PER_BARRIER, NVIDIA, at_least=64),
    Target(forward(64, 128), Measure.LDMATRIX_BYTES, NVIDIA, at_most=160),
    Target(forward(64, 128), Measure.SHARED_READS, ("gfx942",), at_most=0.5),
    Target(ATTENTION, Measure.BLOCKING_LOADS, at_most=0),
    Target(DUAL_GEMM, Measure.PER_MATRIX, NVIDIA, at_most=3),
    Target(GAT_BACKWARD, Measure.PER_FOUR_EDGES, NVIDIA, at_most=300),
    Target(NEIGHBOR_SUM, Measure.PER_FOUR_EDGES, NVIDIA, at_most=150),
    Target(
        NEIGHBOR_MAX + graph_attention("BackwardBySource"),
        Measure.PER_FOUR_EDGES,
        NVIDIA,
        at_most=250,
    ),
    Target(graph_attention("Attend"), Measure.PER_FOUR_EDGES, NVIDIA, at_most=350),
    Target(graph_attention("BackwardByTarget"), Measure.PER_FOUR_EDGES, NVIDIA, at_most=650),
    # These kernels wait on memory, so at least two blocks of 256 threads must fit a multiprocessor.
    Target(EDGE_LOOPS, Measure.REGISTERS, NVIDIA, at_most=128),
    # A compiler can cut a store into narrower ones, which the emulator would not see. In attention
    # four lanes share a row, so each needs 8 bytes to fill a sector.
    Target(ATTENTION, Measure.STORE_BYTES, at_least=8 * SECTOR_USE / 100),
    Target(GATE, Measure.STORE_BYTES, at_least=16),
    # On every architecture the hot loop must be found, and its trip must be counted in full.
    Target(ATTENTION + DUAL_GEMM, Measure.MATRIX, at_least=1),
    Target(EDGE_LOOPS, Measure.PER_FOUR_EDGES, at_least=1),
    Target(ATTENTION + DUAL_GEMM + EDGE_LOOPS, Measure.INNER_LOOPS, at_most=0),
)

GRAPH_OPS = ("gatv2", "transformer", "mean", "max")
OUTPUTS = (
    *(f"attention forward {size}: out" for size in (64, 128)),
    *(f"attention backward {size}: {name}" for size in (64, 128) for name in ("dq", "dk", "dv")),
    *(f"{op} forward: out" for op in GRAPH_OPS),
    *(f"{op} backward: grad_x" for op in GRAPH_OPS),
    "gate backward: h",
    "gate backward: grad_pre",
)

TRAFFIC_TARGETS = (
    Target(OUTPUTS, Measure.SEEN, at_least=100),
    Target(OUTPUTS, Measure.STORE_SHARE, at_least=SECTOR_USE),
    Target(("norm backward",), Measure.PASSES, at_most=3),
)


def fault(figures: Figures | None, target: Target) -> str | None:
    if figures is None:
        return "was not found"
    heading, value = target.measure.value, figures.get(target.measure)
    if value is None:
        return f'has no figure for "{heading}"'
    if value > target.at_most:
        return f'has {value:.4g} for "{heading}"; the target is at most {target.at_most:g}'
    if value < target.at_least:
        return f'has {value:.4g} for "{heading}"; the target is at least {target.at_least:g}'
    return None


def verdicts(
    results: Results, targets: tuple[Target, ...], wanted: str = ""
) -> Iterator[str | None]:
    """For each check that applies to these architectures and names, what is wrong or else None."""
    for architecture, rows in results.items():
        compiled = tuple(name for name, row in rows.items() if Measure.SPILLED_BYTES in row)
        for target in (*targets, Target(compiled, Measure.SPILLED_BYTES, at_most=SPILL_BUDGET)):
            for subject in target.subjects:
                if architecture in target.on and wanted in subject:
                    wrong = fault(rows.get(subject), target)
                    yield wrong and f"{architecture}: {subject} {wrong}"
