"""GATv2Conv, TransformerConv, SAGEConv and GCNConv against PyG's, and all five on blocks."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv

from benchmarks.library import bridge, hearth, layer_like, ops

NODES, TARGETS, EDGES = 40, 25, 900
FIVE = [GATConv, GATv2Conv, TransformerConv, SAGEConv, GCNConv]

CASES = [
    *((GATv2Conv, options) for options in [
        {},
        {"heads": 3, "negative_slope": 0.05, "residual": True},
        {"heads": 4, "concat": False, "bias": False},
        {"heads": 2, "share_weights": True, "residual": True, "add_self_loops": False},
        {"heads": 2, "edge_dim": 3},
        {"heads": 2, "edge_dim": 1, "fill_value": 0.5},
        {"in_channels": (12, 5), "edge_dim": 3, "residual": True, "add_self_loops": False},
        {"in_channels": 32, "out_channels": 8, "heads": 2},
    ]),
    *((TransformerConv, options) for options in [
        {},
        {"heads": 3, "beta": True},
        {"heads": 4, "concat": False, "beta": True, "bias": False},
        {"heads": 2, "root_weight": False, "beta": True},
        {"in_channels": (12, 5), "heads": 2, "edge_dim": 3},
        {"in_channels": 32, "out_channels": 8, "heads": 2, "edge_dim": 5},
    ]),
    *((SAGEConv, {"aggr": aggr} | options) for aggr in ("mean", "sum", "max") for options in [
        {},
        {"out_channels": 32, "in_channels": 16, "normalize": True},
        {"in_channels": (12, 5), "bias": False},
        {"project": True, "root_weight": False},
    ]),
    *((GCNConv, {"weighted": weighted} | options) for weighted in (False, True) for options in [
        {},
        {"out_channels": 32, "in_channels": 16, "improved": True},
        {"add_self_loops": False, "bias": False},
        {"normalize": False},
    ]),
]  # fmt: skip


def random_edges(sources, targets):
    """With repeats, loops, a hub and a target that no edge reaches."""
    index = torch.stack([torch.randint(sources, (EDGES,)), torch.randint(1, targets, (EDGES,))])
    index[1, ::3] = 2
    return index


def without_repeated_loops(index):
    """PyG gives a gradient to the weight of each of a node's loops, though only the last counts."""
    others = index[:, index[0] != index[1]]
    return torch.cat([others[:, :50], torch.tensor([[2, 7], [2, 7]]), others[:, 50:]], 1)


def make_peer(kind, device, **options):
    peer = kind(**{"in_channels": 12, "out_channels": 6} | options).to(device)
    if getattr(peer, "bias", None) is not None:
        torch.nn.init.normal_(peer.bias)
    return peer


def leaf(device, *shape):
    return torch.randn(shape).to(device).requires_grad_()


def expect_same(ours, results, peer, expected, inputs):
    assert_close(results, expected, rtol=1e-4, atol=2e-5)
    grads = [torch.randn_like(result) for result in results]
    trained = {name: p for name, p in ours.parameters().items() if p.requires_grad}
    theirs = dict(peer.named_parameters())
    assert_close(
        torch.autograd.grad(results, [*inputs, *trained.values()], grads),
        torch.autograd.grad(expected, [*inputs, *(theirs[name] for name in trained)], grads),
        rtol=1e-3,
        atol=5e-4,
    )


@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda v: getattr(v, "__name__", str(v)))
def test_layer_matches_pyg(kind, options, path, device):
    options = dict(options)
    weighted = options.pop("weighted", False)
    peer = make_peer(kind, device, **options)
    ours = layer_like(peer)
    widths = peer.in_channels
    bipartite = isinstance(widths, tuple)
    shapes = [(NODES, widths[0]), (TARGETS, widths[1])] if bipartite else [(NODES, widths)]
    x = [leaf(device, *shape) for shape in shapes]
    index = random_edges(NODES, len(x[-1]))
    index = (without_repeated_loops(index) if weighted else index).to(device)
    edge_dim = getattr(peer, "edge_dim", None)
    attr = leaf(device, EDGES, edge_dim) if edge_dim else None
    weight = (0.5 + torch.rand(index.size(1))).to(device).requires_grad_() if weighted else None
    per_edge = [t for t in (attr, weight) if t is not None]

    results = ours.call(x, index, attr, weight)
    assert ops.last_path()[0] == path
    arguments = (tuple(x) if bipartite else x[0], index, *per_edge)
    if kind in (SAGEConv, GCNConv):
        expected = [peer(*arguments)]
    else:
        out, (edges, attention) = peer(*arguments, return_attention_weights=True)
        assert torch.equal(results.pop(1), edges)
        expected = [out, attention]
    expect_same(ours, results, peer, expected, x + per_edge)


def test_gcn_takes_the_last_of_a_nodes_loops():
    peer = make_peer(GCNConv, "cpu")
    x, index, weight = torch.randn(NODES, 12), random_edges(NODES, NODES), torch.rand(EDGES)
    index[:, [5, 50, 500]] = 9
    assert_close(layer_like(peer).call([x], index, None, weight)[0], peer(x, index, weight))


@pytest.mark.parametrize("kind", FIVE)
@pytest.mark.parametrize("as_pair", [False, True])
def test_a_block_gives_what_pyg_gives_its_first_nodes(kind, as_pair, path, device):
    has_features = kind in (GATConv, GATv2Conv, TransformerConv)
    peer = make_peer(kind, device, **{"heads": 2, "edge_dim": 3} if has_features else {})
    ours = layer_like(peer)
    x, index = leaf(device, NODES, 12), random_edges(NODES, TARGETS).to(device)
    per_edge = [leaf(device, EDGES, 3)] if has_features else []
    block = torch.ops.hearth_bridge.block(index, NODES, TARGETS)
    out = ours.call([x, x[:TARGETS]] if as_pair else [x], block, *(per_edge or [None]), None)[0]
    assert ops.last_path()[0] == path
    expect_same(ours, [out], peer, [peer(x, index, *per_edge)[:TARGETS]], [x, *per_edge])


@pytest.mark.parametrize("kind", FIVE)
def test_sparse_features_give_what_dense_ones_do(kind):
    ours = layer_like(make_peer(kind, "cpu"))
    x, index = torch.randn(NODES, 12).relu(), random_edges(NODES, TARGETS)
    for graph in bridge.Graph(index, NODES), torch.ops.hearth_bridge.block(index, NODES, TARGETS):
        for sparse in x.to_sparse(), x.to_sparse_csr():
            assert_close(ours.forward(sparse, graph), ours.forward(x, graph))


@pytest.mark.parametrize("kind", FIVE[1:])
def test_layers_have_second_derivatives(kind):
    layer = layer_like(kind(3, 2).double())
    graph = bridge.Graph(torch.randint(5, (2, 12)), 5)
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer.forward(x, graph), [x])


@pytest.mark.parametrize("kind", FIVE[1:])
def test_layers_run_under_autocast(kind, device):
    has_features = kind in (GATv2Conv, TransformerConv)
    ours = layer_like(make_peer(kind, device, **{"edge_dim": 3} if has_features else {}))
    x, index = leaf(device, NODES, 12), random_edges(NODES, NODES).to(device)
    arguments = ([x], index, leaf(device, EDGES, 3) if has_features else None, None)
    with torch.autocast(device.type, torch.float16):
        out = ours.call(*arguments)[0]
    assert out.dtype == torch.float16
    assert_close(out.float(), ours.call(*arguments)[0], rtol=2e-2, atol=2e-2)
    grads = torch.autograd.grad(out.float().sum(), [x, *ours.parameters().values()])
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)


def small_calls(dtype):
    """Each op with every option in use: a function of the differentiable inputs, and those."""
    plan = ops.graph_plan(torch.randint(4, (2, 11)), 5, 4)

    def leaves(*shapes):
        return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    sources, targets, edges = (5, 2, 3), (4, 2, 3), [(11, 2), (6, 2)]
    return {
        "gatv2_aggregate": (
            *leaves(sources, targets, (2, 3)),
            plan,
            *leaves(*edges),
            0.2,
            0.4,
            True,
        ),
        "transformer_aggregate": (
            *leaves(targets, sources, sources),
            plan,
            *leaves(*edges),
            0.7,
            0.4,
            True,
        ),
        "neighbor_aggregate": (*leaves((5, 3)), plan, "mean", *leaves((11,), (5,), (4,))),
        "neighbor_aggregate max": (*leaves((5, 3)), plan, "max"),
    }


@pytest.mark.parametrize("name", list(small_calls(torch.float64)))
def test_gradcheck_and_opcheck(name):
    op = getattr(ops, name.split()[0]).default

    def run(*arguments):
        torch.manual_seed(1)
        return op(*arguments)

    with hearth.force_path("cpu"):
        assert torch.autograd.gradcheck(run, small_calls(torch.float64)[name])
        assert torch.autograd.gradgradcheck(run, small_calls(torch.float64)[name], fast_mode=True)
        assert ops.last_path()[0] == "cpu"
    assert set(torch.library.opcheck(op, small_calls(torch.float32)[name]).values()) == {"SUCCESS"}
