"""GATv2, the graph transformer, GraphSAGE and GCN against PyG, forward plus backward in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GATv2Conv, GCNConv, SAGEConv, TransformerConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from benchmarks.gat import IN_CHANNELS, Graph, leaf, make_graph, named_cases
from benchmarks.harness import Setup, Table, Work, check_same, speedup, with_gradients
from benchmarks.library import bridge, layer_like, ops

PEERS = ("eager", "compiled", "csr")
TIME_COLUMNS = ("Hearth ms", "PyG eager", "PyG compiled", "PyG with CSR", "Speed-up")

# The graphs have their loops in place, and GCN keeps its normalisation, so PyG repeats neither.
LAYERS: dict[str, Callable[[int, int], Any]] = {
    "GATv2": lambda heads, width: GATv2Conv(IN_CHANNELS, width, heads, add_self_loops=False),
    "Transformer": lambda heads, width: TransformerConv(IN_CHANNELS, width, heads),
    "SAGE": lambda heads, width: SAGEConv(IN_CHANNELS, heads * width),
    "GCN": lambda heads, width: GCNConv(
        IN_CHANNELS, heads * width, add_self_loops=False, cached=True
    ),
}


def csr_of(graph: Graph, values: Tensor | None = None) -> Tensor:
    """A row for each target. Repeated edges stay apart, so that they count as in an edge list."""
    sources, targets = graph.edge_index
    starts = torch.searchsorted(targets, torch.arange(graph.nodes + 1, device=targets.device))
    values = torch.ones(len(sources), device=sources.device) if values is None else values
    return torch.sparse_csr_tensor(starts, sources, values, (graph.nodes, graph.nodes))


def with_weights_joined(results: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of the keys' bias is only rounding, so the weights count as one vector."""
    return [*results[:2], torch.cat([grad.flatten() for grad in results[1:]])]


def checked(
    setup: Setup,
    forwards: dict[str, Callable[[], Tensor]],
    inputs: Sequence[Tensor],
    grad: Tensor,
    expected: list[Tensor],
) -> dict[str, Work]:
    """The peers' runs, with a compiled one beside "eager". Each must give `expected`."""
    if setup.compile:
        torch.compiler.reset()
        forwards = forwards | {"compiled": torch.compile(forwards["eager"], dynamic=False)}
    runs = {name: with_gradients(forward, inputs, grad) for name, forward in forwards.items()}
    for run in runs.values():
        check_same(with_weights_joined(expected), with_weights_joined(run()))
    return dict(runs)


def times_of(t: dict[str, float]) -> list[object]:
    return [t["hearth"], *(t.get(peer) for peer in PEERS), speedup(t, *PEERS)]


def layer(setup: Setup, name: str, graph: Graph, heads: int, channels: int, table: Table) -> None:
    x = leaf(setup, graph.nodes, IN_CHANNELS)
    grad = torch.randn(graph.nodes, heads * channels, device=setup.device)
    peer = LAYERS[name](heads, channels).to(setup.device)
    ours = layer_like(peer)
    parameters = [ours.parameters()[key] for key, _ in peer.named_parameters()]
    planned = bridge.Graph(graph.edge_index, graph.nodes)
    hearth = with_gradients(partial(ours.forward, x, planned), [x, *parameters], grad)
    forwards: dict[str, Callable[[], Tensor]] = {"eager": partial(peer, x, graph.edge_index)}
    if name == "GCN":
        on_csr = GCNConv(IN_CHANNELS, heads * channels, normalize=False)
        on_csr.lin, on_csr.bias = peer.lin, peer.bias
        weights = gcn_norm(graph.edge_index, None, graph.nodes, add_self_loops=False)[1]
        forwards["csr"] = partial(on_csr, x, csr_of(graph, weights))
    else:
        forwards["csr"] = partial(peer, x, csr_of(graph))
    contestants = checked(setup, forwards, [x, *peer.parameters()], grad, hearth())
    t = setup.time(contestants | {"hearth": hearth})
    memory, eager_memory = setup.peak_mib(hearth), setup.peak_mib(contestants["eager"])
    table.row(name, graph.name, *times_of(t), memory, f"1/{eager_memory / memory:.1f}")


def aggregation(setup: Setup, name: str, graph: Graph, width: int, table: Table) -> None:
    index = graph.edge_index
    x, grad = leaf(setup, graph.nodes, width), torch.randn(graph.nodes, width, device=setup.device)
    plan = ops.graph_plan(index, graph.nodes, graph.nodes)
    ours: Callable[[], Tensor]
    if name == "GCN":
        weights = gcn_norm(index, None, graph.nodes, add_self_loops=False)[1]
        propagate = partial(GCNConv(1, 1).propagate, x=x)
        forwards = {
            "eager": partial(propagate, index, edge_weight=weights),
            "csr": partial(propagate, csr_of(graph, weights), edge_weight=None),
        }
        scale = index[1].bincount(minlength=graph.nodes).float().rsqrt()
        ours = partial(ops.neighbor_aggregate, x, plan, "sum", None, scale, scale)
    else:
        reduce = name.removeprefix("SAGE ")
        propagate = partial(SAGEConv(1, 1, reduce).propagate, x=(x, x))
        forwards = {"eager": partial(propagate, index)}
        # The CSR product has no maximum on a GPU.
        if reduce != "max" or setup.device.type == "cpu":
            forwards["csr"] = partial(propagate, csr_of(graph))
        ours = partial(ops.neighbor_aggregate, x, plan, reduce)
    hearth = with_gradients(ours, [x], grad)
    contestants = checked(setup, dict(forwards), [x], grad, hearth()) | {"hearth": hearth}
    if setup.device.type == "cpu":
        sources, targets = index[0].int(), index[1, index[0].argsort(stable=True)].int()
        touch = torch.ops.hearth_bridge.touch_rows
        contestants["floor"] = lambda: (touch(x, sources), touch(grad, targets))
    t = setup.time(contestants)
    floor = f"{t['hearth'] / t['floor']:.2f}x" if "floor" in t else None
    table.row(name, graph.name, width, *times_of(t), floor)


def layers(setup: Setup) -> None:
    columns = ("Layer", "Graph", *TIME_COLUMNS, "Peak MiB", "Peak ÷ eager PyG's")
    table = Table(f"Graph layers, {IN_CHANNELS} inputs", *columns)
    for case in named_cases(setup):
        for name in LAYERS:
            layer(setup, name, *case, table)


def aggregations(setup: Setup) -> None:
    columns = ("Aggregation", "Graph", "Width", *TIME_COLUMNS, "Time ÷ memory-bound time")
    table = Table("Sums and maxima over neighbours", *columns)
    for graph, heads, channels in named_cases(setup):
        for name in ("SAGE mean", "SAGE max", "GCN"):
            aggregation(setup, name, graph, heads * channels, table)
    graph = make_graph(setup, 70_000, 1_000_000, power_law=True)
    for width in (16, 100, 256):
        aggregation(setup, "GCN", graph, width, table)


def ten_times(setup: Setup) -> None:
    """The first named graph, and ten times its edges on the same nodes and on ten times those."""
    columns = ("Layer", "Graph", "ms", "Time ÷ proportional", "Peak MiB", "Peak ÷ proportional")
    table = Table("Graph layers at ten times the edges", *columns)
    sizes = [(1, 1), (1, 10), (10, 10)]
    graphs = [make_graph(setup, 169_343 * n, 2_300_000 * e, power_law=True) for n, e in sizes]
    cases = {
        g.name: (leaf(setup, g.nodes, IN_CHANNELS), bridge.Graph(g.edge_index, g.nodes))
        for g in graphs
    }
    small, *large = cases
    for name, make in LAYERS.items():
        ours = layer_like(make(8, 16).to(setup.device))
        runs = {
            key: with_gradients(
                partial(ours.forward, x, graph), [x, *ours.parameters().values()], x.detach()
            )
            for key, (x, graph) in cases.items()
        }
        t, peaks = setup.time(runs), {key: setup.peak_mib(run) for key, run in runs.items()}
        for key in large:
            time, peak = (f"{of[key] / of[small] / 10:.2f}x" for of in (t, peaks))
            table.row(name, key, t[key], time, peaks[key], peak)
