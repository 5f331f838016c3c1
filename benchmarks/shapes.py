"""Every op on awkward shapes, tiny to huge, against the same work in plain LibTorch calls."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gat import gather_floor, make_graph
from benchmarks.harness import Setup, Table, Work, check_same, with_gradients
from benchmarks.library import hearth, ops
from benchmarks.transformer import EPS, packed_ffn

Forward = Callable[[], Tensor]
Case = tuple[str, Forward, Forward, list[Tensor]]


def leaves(setup: Setup, *shapes: tuple[int, ...], scale: float = 1) -> list[Tensor]:
    return [(torch.randn(shape, device=setup.device) * scale).requires_grad_() for shape in shapes]


def plain_gat(x: Tensor, source: Tensor, target: Tensor, index: Tensor) -> Tensor:
    j, i = index
    scores = F.leaky_relu(source.index_select(0, j) + target.index_select(0, i), 0.2)
    rows = i[:, None].expand_as(scores)
    top = torch.full_like(target, -math.inf).scatter_reduce_(0, rows, scores.detach(), "amax")
    weights = (scores - top.index_select(0, i)).exp()
    weights = weights / torch.zeros_like(target).index_add(0, i, weights).index_select(0, i)
    messages = weights[..., None] * x.index_select(0, j)
    return torch.zeros_like(x).scatter_add(0, i[:, None, None].expand_as(messages), messages)


def gat(setup: Setup) -> Iterator[Case]:
    for nodes, edges, heads, width in [
        (500, 5000, 8, 8),
        (3000, 3100, 2, 300),
        (100_000, 110_000, 1, 1),
        (30_000, 100_000, 33, 1),
        (20_000, 200_000, 5, 7),
        (300, 80_000, 4, 64),
    ]:
        graph = make_graph(setup, nodes, edges, power_law=True)
        n, index = graph.nodes, graph.edge_index
        inputs = leaves(setup, (n, heads, width), (n, heads), (n, heads))
        ours = partial(ops.gat_aggregate, *inputs, ops.graph_plan(index, n, n))
        name = f"{n} nodes, {index.size(1)} edges, {heads} x {width}"
        yield name, ours, partial(plain_gat, inputs[0], inputs[1], inputs[2], index), inputs


def attention(setup: Setup) -> Iterator[Case]:
    for kind, batch, heads, queries, keys, width in [
        ("dense", 256, 4, 8, 8, 32),
        ("dense", 64, 4, 17, 17, 16),
        ("causal", 12, 4, 64, 64, 32),
        ("dense", 8, 6, 197, 197, 64),
        ("dense", 8, 8, 1, 2048, 64),
        ("dense", 4, 8, 5, 1024, 128),
        ("dense", 4, 8, 9, 1024, 64),
        ("dense", 2, 4, 1024, 7, 64),
        ("dense", 1, 1, 2048, 2048, 64),
        ("dense", 2, 4, 512, 512, 7),
        ("dense", 1, 2, 512, 512, 256),
        ("causal", 1, 2, 300, 300, 512),
        ("random", 2, 4, 500, 500, 40),
        ("dilated", 2, 4, 512, 512, 64),
        ("bias", 4, 4, 256, 256, 32),
    ]:
        batch = setup.size(batch)
        inputs = leaves(setup, *((batch, heads, n, width) for n in (queries, keys, keys)))
        with setup.device:
            distance = torch.arange(queries)[:, None] - torch.arange(keys)
            masks = {"random": torch.rand(queries, keys) < 0.5, "dilated": distance % 3 == 0}
            bias = torch.randn(1, heads, queries, keys) if kind == "bias" else None
        mask, causal = masks.get(kind), kind == "causal"
        rule = hearth.AttentionMask.causal() if causal else hearth.AttentionMask(mask)
        q, k, v = inputs
        extra = bias if mask is None else mask
        peer = partial(F.scaled_dot_product_attention, q, k, v, extra, is_causal=causal)
        name = f"{kind}, {batch} x {heads} x {queries} x {keys}, head size {width}"
        yield name, partial(hearth.sparse_attention, q, k, v, rule, bias=bias), peer, inputs


def ffn(setup: Setup) -> Iterator[Case]:
    for tokens, width, hidden in [
        (1, 1024, 2816),
        (8, 512, 1376),
        (64, 256, 512),
        (520, 256, 512),
        (100, 768, 2048),
        (768, 128, 352),
        (2100, 256, 688),
        (5000, 100, 270),
        (30_000, 8, 24),
        (20_000, 16, 48),
        (1000, 32, 4096),
        (1000, 1024, 64),
    ]:
        tokens = setup.size(tokens)
        x, norm = leaves(setup, (tokens, width), (width,))
        gate_up, down = leaves(setup, (2 * hidden, width), (width, hidden), scale=width**-0.5)
        ours = partial(hearth.gated_ffn, x, gate_up, down, norm, residual=True)
        peer = partial(packed_ffn, x, gate_up, down, norm)
        yield f"{tokens} x {width} x {hidden}", ours, peer, [x, gate_up, down, norm]


def norm(setup: Setup) -> Iterator[Case]:
    for rows, width in [(200_000, 3), (4096, 130), (16, 65_536)]:
        x, weight = leaves(setup, (setup.size(rows), width), (width,))
        peer = partial(F.rms_norm, x, (width,), weight, EPS)
        yield f"{len(x)} x {width}", partial(hearth.fused_rms_norm, x, weight), peer, [x, weight]


def race(setup: Setup, case: Case, training: bool) -> dict[str, float]:
    _, ours, peer, inputs = case
    with torch.set_grad_enabled(training):
        if not training:
            check_same([ours()], [peer()])
            return setup.time({"hearth": ours, "plain": peer})
        grad = torch.randn_like(peer())
        runs = {
            "hearth": with_gradients(ours, inputs, grad),
            "plain": with_gradients(peer, inputs, grad),
        }
        check_same(runs["hearth"]()[:2], runs["plain"]()[:2])
        return setup.time(runs)


def run(setup: Setup) -> None:
    """Each cell is Hearth's milliseconds and its speed-up."""
    most = torch.get_num_threads()
    settings = [(threads, training) for threads in sorted({1, most}) for training in (True, False)]
    columns = [
        f"{'Forward and backward' if both else 'Forward'}, {n} thread(s)" for n, both in settings
    ]
    brief = Setup(setup.device, setup.seconds / 15, setup.quick, setup.compile)
    for cases in (gat, attention, ffn, norm):
        table = Table(f"{cases.__name__} against plain LibTorch", "Shape", *columns)
        for case in cases(setup):
            cells = []
            for threads, training in settings:
                torch.set_num_threads(threads)
                t = race(brief, case, training)
                slow = t["hearth"] > max(1.0, 1.1 * t["plain"])
                cells.append(f"{t['hearth']:.3g}: {t['plain'] / t['hearth']:.2f}x{' SLOW' * slow}")
            table.row(case[0], *cells)


def ten_times(setup: Setup) -> None:
    """The named shapes and ten times as much, where the peers no longer fit or finish."""
    table = Table(
        "At ten times the size", "Work", "ms", "ms at ten times the size", "Scaling ratio"
    )
    floors: dict[str, Work] = {}

    def graph(times: int) -> tuple[Forward, list[Tensor]]:
        g = make_graph(setup, 169_343 * times, 2_300_000 * times, power_law=True)
        inputs = leaves(setup, (g.nodes, 8, 16), (g.nodes, 8), (g.nodes, 8))
        if setup.device.type == "cpu":
            floors[str(times)] = gather_floor(g, inputs[0], torch.randn_like(inputs[0]))
        return partial(
            ops.gat_aggregate, *inputs, ops.graph_plan(g.edge_index, g.nodes, g.nodes)
        ), inputs

    def row(name: str, runs: Mapping[str, Work]) -> None:
        t = setup.time(runs)
        table.row(name, t["1"], t["10"], f"{t['10'] / t['1'] / 10:.2f}x")

    def window(times: int) -> tuple[Forward, list[Tensor]]:
        length = setup.size(4096) * times
        inputs = leaves(setup, *[(2, 8, length, 64)] * 3)
        mask = hearth.AttentionMask.window(255, 0)
        q, k, v = inputs
        return partial(hearth.sparse_attention, q, k, v, mask), inputs

    def tokens(times: int) -> tuple[Forward, list[Tensor]]:
        inputs = leaves(setup, (setup.size(4096) * times, 128), (768, 128), (128, 384), (128,))
        return partial(hearth.gated_ffn, *inputs, residual=True), inputs

    for name, make in {"GAT": graph, "Attention": window, "FFN": tokens}.items():
        runs = {}
        for times in (1, 10):
            forward, inputs = make(times)
            runs[str(times)] = with_gradients(forward, inputs, torch.randn_like(inputs[0]))
        row(name, runs)
    if floors:
        row("GAT's memory-bound time", floors)
