"""The GPU kernels against the speeds that they aim for: in bfloat16, forward plus backward."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.attention import WINDOW_MASK, Problem, in_window
from benchmarks.harness import Setup, Table, check_same, with_gradients
from benchmarks.library import bridge, hearth, layer_like
from benchmarks.transformer import plain_ffn

DTYPE = torch.bfloat16
TOLERANCE = 5e-2
ATTENTION_LENGTH = 8192  # Long enough that the kernels take more time than their launches.
HEAD_SIZES = (64, 128)
FFN_SHAPES = ((16_384, 512, 1376), (8192, 2048, 5632))  # tokens, width and hidden size

Run = Callable[[], list[Tensor]]
Race = tuple[str, Run, Run]  # the shape in words, Hearth's run and the peer's


class Unavailable(Exception):
    """The peer cannot run here."""


def compiled(setup: Setup, function: Callable[..., Any]) -> Callable[..., Any]:
    if not setup.compile:
        return function
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def attention_problems(setup: Setup) -> Iterator[tuple[str, Problem]]:
    for width in HEAD_SIZES:
        p = Problem(setup, ATTENTION_LENGTH, width, DTYPE)
        yield f"length {p.length}, head size {width}", p


def window(setup: Setup) -> Iterator[Race]:
    if setup.device.type == "cpu":
        raise Unavailable("it has no backward on the CPU")
    for shape, p in attention_problems(setup):
        blocks = create_block_mask(
            lambda b, h, i, j: in_window(i, j), None, None, p.length, p.length, setup.device
        )
        flex = p.both_ways(compiled(setup, flex_attention), block_mask=blocks)
        yield shape, p.both_ways(hearth.sparse_attention, WINDOW_MASK), flex


def causal_flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(q, k, v, is_causal=True)


def causal(setup: Setup) -> Iterator[Race]:
    for shape, p in attention_problems(setup):
        yield (
            shape,
            p.both_ways(hearth.sparse_attention, hearth.AttentionMask.causal()),
            p.both_ways(causal_flash),
        )


def gat_layer(setup: Setup) -> Iterator[Race]:
    """Under autocast, since PyG would otherwise sum each node's messages in bfloat16."""
    if not importlib.util.find_spec("torch_geometric"):
        raise Unavailable("it is not installed")
    from torch_geometric.nn import GATConv

    from benchmarks import gat

    autocast = torch.autocast(setup.device.type, DTYPE)
    for graph, heads, channels in gat.named_cases(setup):
        x = gat.leaf(setup, graph.nodes, gat.IN_CHANNELS)
        grad = torch.randn(graph.nodes, heads * channels, device=setup.device)
        peer = GATConv(gat.IN_CHANNELS, channels, heads, add_self_loops=False).to(setup.device)
        layer = layer_like(peer)
        ours = partial(layer.forward, x, bridge.Graph(graph.edge_index, graph.nodes))
        theirs = partial(compiled(setup, peer), x, graph.edge_index)
        yield (
            f"{graph.name}, {heads} x {channels}",
            with_gradients(autocast(ours), [x, *layer.parameters().values()], grad),
            with_gradients(autocast(theirs), [x, *peer.parameters()], grad),
        )


def ffn(setup: Setup) -> Iterator[Race]:
    def leaf(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, device=setup.device, dtype=DTYPE) * scale).requires_grad_()

    for sizes in FFN_SHAPES:
        tokens, width, hidden = map(setup.size, sizes)
        x, norm = leaf(tokens, width), leaf(width)
        gate, up = (leaf(hidden, width, scale=width**-0.5) for _ in range(2))
        down = leaf(width, hidden, scale=hidden**-0.5)
        packed = [x, torch.cat([gate, up]).detach().requires_grad_(), down, norm]
        apart = [x, gate, up, down, norm]
        grad = torch.randn_like(x)
        yield (
            f"{tokens} x {width} x {hidden}",
            with_gradients(partial(hearth.gated_ffn, *packed, residual=True), packed, grad),
            with_gradients(partial(compiled(setup, plain_ffn), *apart), apart, grad),
        )


@dataclass(frozen=True)
class Target:
    work: str
    peer: str
    speedup: float  # the least that meets it
    races: Callable[[Setup], Iterator[Race]]


TARGETS = (
    Target("Window attention", "compiled FlexAttention", 1, window),
    Target("Causal attention", "LibTorch's flash kernel", 0.75, causal),
    Target("GAT layer", "compiled PyG", 3, gat_layer),
    Target("Gated FFN", "torch.compile", 1, ffn),
)


def verdict(setup: Setup, speedup: float, target: float) -> str:
    if setup.quick or not setup.compile:
        return "not judged"
    return "met" if speedup >= target else "MISSED"


def measure(setup: Setup, target: Target, table: Table) -> None:
    wanted = f"{target.speedup:g}x {target.peer}"
    try:
        for shape, ours, peer in target.races(setup):
            # The output and the first input's gradient, which both sides lay out alike.
            check_same(ours()[:2], peer()[:2], TOLERANCE)
            t = setup.time({"hearth": ours, "peer": peer})
            speedup = t["peer"] / t["hearth"]
            cells = [t["hearth"], t["peer"], f"{speedup:.2f}x", wanted]
            table.row(target.work, shape, *cells, verdict(setup, speedup, target.speedup))
    except Unavailable as reason:
        table.row(target.work, *[None] * 4, wanted, f"not measured: {reason}")


def run(setup: Setup) -> None:
    """The path is forced, so that no call that Hearth hands to LibTorch counts as Hearth's."""
    on_cpu = setup.device.type == "cpu"
    if on_cpu and not setup.quick:
        print("\nThe targets are skipped: they are for a GPU. Give --device cuda:N.")
        return
    if not on_cpu and not setup.has_bfloat16():
        print("\nThe targets are skipped: they are for bfloat16, which this card lacks.")
        return
    columns = ("Work", "Shape", "Hearth ms", "Peer ms", "Speed-up", "Target", "Verdict")
    table = Table("Against the targets, in bfloat16", *columns)
    with hearth.force_path("cpu" if on_cpu else "gpu"):
        for target in TARGETS:
            measure(setup, target, table)
