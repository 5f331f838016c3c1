"""GAT's aggregation and whole layer against PyG, forward plus backward in float32."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch_geometric.nn import GATConv
from torch_geometric.utils import add_self_loops, remove_self_loops

from benchmarks.harness import Setup, Table, Work, check_same, speedup, with_gradients
from benchmarks.library import bridge, layer_like, ops

IN_CHANNELS = 128
# Two layers round their scores differently. Of millions of edges, a few then fall on different
# sides of leaky_relu's kink, which alone moves a gradient by up to about 1e-3.
TOLERANCE = 5e-3


@dataclass
class Graph:
    name: str
    nodes: int
    edge_index: torch.Tensor


def make_graph(setup: Setup, nodes: int, edges: int, power_law: bool) -> Graph:
    """Random edges with no locality. PyG gets its best case: loops in place, sorted by target."""
    nodes, edges = setup.size(nodes), setup.size(edges)
    weights = torch.arange(1, nodes + 1, dtype=torch.float64) ** (-0.6 if power_law else 0)
    ranks = torch.multinomial(weights, 2 * (edges - nodes), replacement=True).view(2, -1)
    index = add_self_loops(remove_self_loops(torch.randperm(nodes)[ranks])[0], num_nodes=nodes)[0]
    index = index[:, (index[1] * nodes + index[0]).argsort()].contiguous()
    name = f"{nodes:,} nodes, {edges / 1e6:.2g}M {'power-law' if power_law else 'uniform'} edges"
    return Graph(name, nodes, index.to(setup.device))


def leaf(setup: Setup, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=setup.device, requires_grad=True)


def peers(
    setup: Setup,
    forward: Callable[[], torch.Tensor],
    inputs: list[torch.Tensor],
    grad: torch.Tensor,
    expected: list[torch.Tensor],
) -> dict[str, Work]:
    runs = {"eager": with_gradients(forward, inputs, grad)}
    if setup.compile:
        torch.compiler.reset()
        runs["compiled"] = with_gradients(torch.compile(forward, dynamic=False), inputs, grad)
    for run in runs.values():
        check_same(expected, run(), TOLERANCE)
    return dict(runs)


def gather_floor(graph: Graph, x: torch.Tensor, grad: torch.Tensor) -> Work:
    """Merely reads a row for each edge: of `x` as forward must, and of `grad` as backward must."""
    index = graph.edge_index
    sources, targets = index[0].int(), index[1, index[0].argsort(stable=True)].int()
    touch = torch.ops.hearth_bridge.touch_rows
    return lambda: (touch(x, sources), touch(grad, targets))


def aggregation(setup: Setup, graph: Graph, heads: int, channels: int, table: Table) -> None:
    nodes, index = graph.nodes, graph.edge_index
    inputs = [leaf(setup, nodes, heads, channels), *(leaf(setup, nodes, heads) for _ in range(2))]
    x, source, target = inputs
    grad = torch.randn_like(x)
    plan = ops.graph_plan(index, nodes, nodes)
    conv = GATConv(1, channels, heads, add_self_loops=False)

    def pyg() -> torch.Tensor:
        alpha = conv.edge_updater(index, alpha=(source, target), edge_attr=None, size=None)
        out: torch.Tensor = conv.propagate(index, x=(x, x), alpha=alpha, size=None)
        return out

    def hearth(p: float) -> Callable[[], list[torch.Tensor]]:
        return with_gradients(lambda: ops.gat_aggregate(*inputs, plan, dropout_p=p), inputs, grad)

    contestants = peers(setup, pyg, inputs, grad, hearth(0)())
    contestants |= {"hearth": hearth(0), "dropout": hearth(0.6)}
    contestants["plan"] = lambda: ops.graph_plan(index, nodes, nodes)
    if setup.device.type == "cpu":
        contestants["floor"] = gather_floor(graph, x, grad)
    t = setup.time(contestants)
    table.row(
        graph.name,
        f"{heads} x {channels}",
        t["hearth"],
        t["eager"],
        t.get("compiled"),
        speedup(t, "eager", "compiled"),
        f"{t['dropout'] / t['hearth']:.2f}x",
        f"{t['hearth'] / t['floor']:.2f}x" if "floor" in t else None,
        t["plan"],
    )


def layer(setup: Setup, graph: Graph, heads: int, channels: int, table: Table) -> None:
    x = leaf(setup, graph.nodes, IN_CHANNELS)
    grad = torch.randn(graph.nodes, heads * channels, device=setup.device)
    peer = GATConv(IN_CHANNELS, channels, heads, add_self_loops=False).to(setup.device)
    ours = layer_like(peer)
    planned = bridge.Graph(graph.edge_index, graph.nodes)
    parameters = [ours.parameters()[name] for name, _ in peer.named_parameters()]
    hearth = with_gradients(lambda: ours.forward(x, planned), [x, *parameters], grad)
    theirs = [x, *peer.parameters()]
    contestants = peers(setup, lambda: peer(x, graph.edge_index), theirs, grad, hearth())
    t = setup.time(contestants | {"hearth": hearth})
    memory, eager_memory = setup.peak_mib(hearth), setup.peak_mib(contestants["eager"])
    table.row(
        graph.name,
        f"{heads} x {channels}",
        t["hearth"],
        t["eager"],
        t.get("compiled"),
        speedup(t, "eager", "compiled"),
        memory,
        f"1/{eager_memory / memory:.1f}",
    )


COLUMNS = ("Graph", "Heads x width", "Hearth ms", "PyG eager", "PyG compiled", "Speed-up")
AGGREGATION_COLUMNS = (
    *COLUMNS,
    "Time with dropout ÷ without",
    "Time ÷ memory-bound time",
    "Planning ms",
)


def named_cases(setup: Setup) -> list[tuple[Graph, int, int]]:
    return [
        (make_graph(setup, 169_343, 2_300_000, power_law=True), 8, 16),
        (make_graph(setup, 20_000, 2_000_000, power_law=False), 4, 32),
    ]


def named_shapes(setup: Setup) -> None:
    cases = named_cases(setup)
    table = Table("GAT aggregation", *AGGREGATION_COLUMNS)
    for case in cases:
        aggregation(setup, *case, table)
    table = Table(f"GAT layer, {IN_CHANNELS} inputs", *COLUMNS, "Peak MiB", "Peak ÷ eager PyG's")
    for case in cases:
        layer(setup, *case, table)


def sweep(setup: Setup) -> None:
    sparse = make_graph(setup, 70_000, 1_000_000, power_law=True)
    dense = make_graph(setup, 10_000, 1_000_000, power_law=False)
    table = Table("GAT aggregation at other shapes", *AGGREGATION_COLUMNS)
    for heads, channels in [(1, 8), (1, 128), (3, 40), (8, 8), (16, 12)]:
        aggregation(setup, sparse, heads, channels, table)
    for heads, channels in [(1, 16), (2, 64), (6, 24)]:
        aggregation(setup, dense, heads, channels, table)
