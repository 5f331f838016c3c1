"""hearth.patch on PyG's layers, against the same layers without it."""

import copy
import io

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader, RandomNodeLoader
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv
from torch_geometric.utils import to_torch_csr_tensor

import hearth
from tests.package.support import assert_same, kernels_in, leaves, patched_copy, random_edges
from tests.parity.test_graph_layers import CASES, make_peer, without_repeated_loops

NODES, TARGETS = 40, 25
OPS = {
    GATConv: "gat_aggregate",
    GATv2Conv: "gatv2_aggregate",
    TransformerConv: "transformer_aggregate",
    SAGEConv: "neighbor_aggregate",
    GCNConv: "neighbor_aggregate",
}
MORE_CASES = [
    (GATConv, {}),
    (GATConv, {"heads": 4, "concat": False, "residual": True, "negative_slope": 0.05}),
    (GATConv, {"heads": 2, "bias": False, "add_self_loops": False, "edge_dim": 1}),
    (GATConv, {"in_channels": (12, 5), "heads": 2, "residual": True, "edge_dim": 3}),
    *((GATConv, {"edge_dim": 3, "fill_value": fill}) for fill in ("add", "max", 0.5)),
    (GATv2Conv, {"in_channels": (12, 5), "heads": 2, "edge_dim": 3}),
    (GCNConv, {"cached": True}),
]


def assert_same_call(ours, peer, arguments, inputs, **options):
    with hearth.record_paths() as reports:
        actual = ours(*arguments, **options)
    assert kernels_in(reports) & set(OPS.values())
    expected = peer(*arguments, **options)
    if isinstance(expected, tuple):
        assert_close(actual[1], expected[1])
        actual, expected = actual[0], expected[0]
    assert_same(actual, expected, [*inputs, *ours.parameters()], [*inputs, *peer.parameters()])


@pytest.mark.parametrize(
    ("kind", "options"), CASES + MORE_CASES, ids=lambda v: getattr(v, "__name__", str(v))
)
def test_a_layer_gives_what_it_gave(kind, options):
    options = dict(options)
    weighted = options.pop("weighted", False)
    peer = make_peer(kind, "cpu", **options)
    ours = patched_copy(peer)
    assert_close(ours.state_dict(), peer.state_dict(), rtol=0, atol=0)
    widths = peer.in_channels
    is_pair = isinstance(widths, tuple)
    x = leaves((NODES, widths[0]), (TARGETS, widths[1])) if is_pair else leaves((NODES, widths))
    index = random_edges(NODES, len(x[-1]))
    per_edge = leaves((900, peer.edge_dim)) if getattr(peer, "edge_dim", None) else []
    if weighted:
        index = without_repeated_loops(index)
        per_edge = [(0.5 + torch.rand(index.size(1))).requires_grad_()]
    arguments = tuple(x) if is_pair else x[0], index, *per_edge
    assert_same_call(ours, peer, arguments, x + per_edge)
    if kind not in (SAGEConv, GCNConv):
        assert_same_call(ours, peer, arguments, x + per_edge, return_attention_weights=True)


@pytest.mark.parametrize("kind", [GATConv, GATv2Conv, TransformerConv, SAGEConv])
@pytest.mark.parametrize(("sources", "targets"), [(NODES, TARGETS), (TARGETS, NODES)])
def test_bipartite_input_gets_pygs_self_loops(kind, sources, targets):
    peer, (x,) = make_peer(kind, "cpu"), leaves((NODES, 12))
    arguments = (x[:sources], x[:targets]), random_edges(sources, targets)
    assert_same_call(patched_copy(peer), peer, arguments, [x])


@pytest.mark.parametrize("kind", [GATConv, SAGEConv])
def test_targets_without_features(kind):
    peer, (x,) = make_peer(kind, "cpu"), leaves((NODES, 12))
    arguments = (x, None), random_edges(NODES, TARGETS)
    assert_same_call(patched_copy(peer), peer, arguments, [x], size=(NODES, TARGETS))


@pytest.mark.parametrize("kind", OPS)
def test_other_forms_of_edges(kind):
    peer, (x,) = make_peer(kind, "cpu"), leaves((NODES, 12))
    ours, index = patched_copy(peer), random_edges(NODES, NODES)
    for edges in EdgeIndex(index), index.T.contiguous().T, index[:, :0]:
        assert_same_call(ours, peer, (x, edges), [x])


@pytest.mark.parametrize("kind", OPS)
def test_autocast_gives_pygs_type(kind):
    peer = make_peer(kind, "cpu")
    arguments = torch.randn(NODES, 12), random_edges(NODES, NODES, 100)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(patched_copy(peer)(*arguments), peer(*arguments), rtol=5e-2, atol=5e-2)


@pytest.mark.parametrize("kind", [GATConv, GATv2Conv, TransformerConv])
def test_dropout_follows_the_mode(kind):
    peer = make_peer(kind, "cpu", dropout=0.5).eval()
    ours, arguments = patched_copy(peer), (torch.randn(NODES, 12), random_edges(NODES, NODES))
    assert_close(ours(*arguments), peer(*arguments))
    assert not torch.allclose(ours.train()(*arguments), peer(*arguments), atol=1e-2)


@pytest.mark.parametrize("kind", OPS)
def test_a_lazy_layer_makes_its_weights_first(kind):
    ours, (x,) = patched_copy(kind(-1, 6)), leaves((NODES, 12))
    index = random_edges(NODES, NODES)
    first = ours(x, index)
    with hearth.record_paths() as reports:
        assert_close(ours(x, index), first)
    assert OPS[kind] in kernels_in(reports)


class Doubled(GATConv):
    def message(self, x_j, alpha):
        return 2 * super().message(x_j, alpha)


def hooked(register):
    conv = SAGEConv(12, 6)
    register(conv)
    return conv


@pytest.mark.parametrize(
    ("conv", "reason"),
    [
        (Doubled(12, 6), "Doubled is a subclass of GATConv"),
        (pyg.GraphConv(12, 6), "no kernel for GraphConv"),
        (GCNConv(12, 6, flow="target_to_source"), "flow is target_to_source"),
        (SAGEConv(12, 6, "std"), "aggr is std"),
        (GATConv(12, 6, aggr="mean"), "aggr is mean"),
        (hooked(lambda c: c.register_message_forward_hook(lambda *a: 2 * a[2])), "hook on message"),
        (hooked(lambda c: c.lin_l.register_forward_hook(lambda *a: 2 * a[2])), "lin_l has a hook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_exactly_is_left_and_listed(conv, reason):
    model = torch.nn.ModuleDict({"odd": conv, "plain": GCNConv(12, 6)})
    arguments = torch.randn(NODES, 12), random_edges(NODES, NODES)
    before = conv(*arguments)
    report = hearth.patch(model)
    assert list(report.replaced) == ["plain"]
    assert reason in report.left["odd"]
    assert reason in str(report)
    assert torch.equal(conv(*arguments), before)


def test_a_call_that_cannot_be_done_exactly_runs_pygs_code_and_warns():
    peer = make_peer(GCNConv, "cpu")
    ours, x, index = patched_copy(peer), torch.randn(NODES, 12), random_edges(NODES, NODES)
    for arguments, reason in [
        ((x, to_torch_csr_tensor(index)), "sparse matrix"),
        ((x.expand(2, -1, -1), index), "3 dimensions"),
    ]:
        with pytest.warns(hearth.FallbackWarning, match=reason):
            assert torch.equal(ours(*arguments), peer(*arguments))
    for conv in ours, peer:
        conv.register_message_forward_hook(lambda *arguments: 2 * arguments[2])
    with pytest.warns(hearth.FallbackWarning, match="hook on message"):
        assert torch.equal(ours(x, index), peer(x, index))


@pytest.mark.parametrize("method", ["message", "propagate"])
def test_a_method_that_is_replaced_on_the_class_still_runs(monkeypatch, method):
    peer = make_peer(GCNConv, "cpu")
    ours, x, index = patched_copy(peer), torch.randn(NODES, 12), random_edges(NODES, NODES)
    original = getattr(GCNConv, method)
    monkeypatch.setattr(GCNConv, method, lambda *args, **kwargs: 2 * original(*args, **kwargs))
    with pytest.warns(hearth.FallbackWarning, match=f"its {method} was replaced"):
        assert torch.equal(ours(x, index), peer(x, index))


def test_a_hook_on_the_layer_itself_still_runs():
    peer = make_peer(GCNConv, "cpu")
    peer.register_forward_hook(lambda module, arguments, out: 2 * out)
    (x,) = leaves((NODES, 12))
    assert_same_call(patched_copy(peer), peer, (x, random_edges(NODES, NODES)), [x])


def test_a_patched_model_is_copied_saved_and_restored():
    peer = pyg.GAT(12, 8, num_layers=2, v2=True)
    ours, (x,) = patched_copy(peer), leaves((NODES, 12))
    arguments = x, random_edges(NODES, NODES)
    file = io.BytesIO()
    torch.save(ours, file)
    for other in copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same_call(other, peer, arguments, [x])
    hearth.patch(ours)
    hearth.unpatch(ours)
    assert vars(ours.convs[0]).keys() == vars(peer.convs[0]).keys()
    with hearth.record_paths() as reports:
        assert torch.equal(ours(*arguments), peer(*arguments))
    assert not reports


def test_a_heterogeneous_model():
    edges = {
        ("a", "to", "b"): random_edges(NODES, TARGETS),
        ("b", "to", "a"): random_edges(TARGETS, NODES),
    }
    x = dict(zip("ab", leaves((NODES, 12), (TARGETS, 12)), strict=True))
    peer = pyg.to_hetero(pyg.GraphSAGE(12, 8, num_layers=2), (list(x), list(edges)))
    ours = patched_copy(peer)
    with hearth.record_paths() as reports:
        assert_close(ours(x, edges), peer(x, edges))
    assert [report.op for report in reports].count("neighbor_aggregate") == 4


def small_graphs():
    return [Data(torch.randn(n, 12), torch.randint(n, (2, 3 * n))) for n in range(3, 15)]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(small_graphs(), batch_size=5),
        lambda: RandomNodeLoader(Data(torch.randn(NODES, 12), random_edges(NODES, NODES)), 3),
    ],
    ids=["many graphs", "parts of one"],
)
def test_training_with_a_loader_follows_pygs(loader):
    peer = pyg.GAT(12, 8, num_layers=2, heads=2)
    models = patched_copy(peer), peer
    optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], 0.1)
    for batch in loader():
        optimizer.zero_grad()
        sum(model(batch.x, batch.edge_index).square().mean() for model in models).backward()
        optimizer.step()
    assert_close(*(model.state_dict() for model in models))
