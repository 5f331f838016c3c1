import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import GATConv

from benchmarks.library import bridge, hearth, layer_like, ops

NODES, EDGES = 40, 900


def random_edges(sources, targets):
    """With repeats, loops, a hub and a target that no edge reaches."""
    index = torch.stack([torch.randint(sources, (EDGES,)), torch.randint(1, targets, (EDGES,))])
    index[1, ::3] = 2
    return index


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 3, "negative_slope": 0.05},
        {"heads": 4, "concat": False, "residual": True},
        {"heads": 2, "bias": False, "add_self_loops": False},
        {"in_channels": 70},
        {"in_channels": (12, 12), "heads": 2},
        {"in_channels": (12, 5), "heads": 2, "residual": True, "edge_dim": 3, "bipartite": True},
        {"heads": 2, "bipartite": True},
        *(
            {"heads": 2, "edge_dim": 3, "fill_value": fill}
            for fill in ("mean", "add", "min", "max", "mul", 0.5, torch.tensor([1.0, 2.0, 3.0]))
        ),
    ],
    ids=str,
)
def test_layer_matches_pyg(options, path, device):
    options = {"in_channels": 12, "out_channels": 6} | options
    widths = options["in_channels"]
    widths = widths if isinstance(widths, tuple) else (widths, widths)
    bipartite = options.pop("bipartite", False)
    # PyG invents loops between the two sides of a bipartite graph; Hearth leaves them out itself.
    peer = GATConv(**options | ({"add_self_loops": False} if bipartite else {})).to(device)
    if peer.bias is not None:
        torch.nn.init.normal_(peer.bias)
    ours = layer_like(peer, add_self_loops=bipartite or peer.add_self_loops)
    counts = (NODES, 25) if bipartite else (NODES,)
    x = [
        torch.randn(n, w).to(device).requires_grad_() for n, w in zip(counts, widths, strict=False)
    ]
    index = random_edges(counts[0], counts[-1]).to(device)
    attr = (0.5 + torch.rand(EDGES, 3)).to(device).requires_grad_() if peer.edge_dim else None

    out, edges, attention = ours.call(x, index, attr, None)
    assert ops.last_path()[0] == path
    pyg_out, (pyg_edges, pyg_attention) = peer(
        tuple(x) if bipartite else x[0], index, attr, return_attention_weights=True
    )
    assert torch.equal(edges, pyg_edges)
    assert_close((out, attention), (pyg_out, pyg_attention), rtol=1e-4, atol=1e-5)

    grads = [torch.randn_like(out), torch.randn_like(attention)]
    inputs = [*x, *([attr] if attr is not None else [])]
    names, theirs = zip(*peer.named_parameters(), strict=True)
    assert_close(
        torch.autograd.grad(
            [out, attention], inputs + [ours.parameters()[n] for n in names], grads
        ),
        torch.autograd.grad([pyg_out, pyg_attention], inputs + list(theirs), grads),
        rtol=1e-3,
        atol=2e-4,
    )


def small_case(dtype, device="cpu"):
    plan = ops.graph_plan(torch.randint(4, (2, 11), device=device), 5, 4)
    shapes = [(5, 2, 3), (5, 2), (4, 2), (11, 2), (11,)]
    return plan, [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("cpu_path", ["cpu", "composite"])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradcheck(cpu_path, dropout):
    plan, inputs = small_case(torch.float64)

    def run(x, source, target, score, weight):
        torch.manual_seed(1)
        # One input that depends on another, as in a layer.
        source = source + x.sum(2)
        return ops.gat_aggregate_with_attention(
            x, source, target, plan, score, weight, 0.2, dropout
        )

    with hearth.force_path(cpu_path):
        assert torch.autograd.gradcheck(run, inputs)
        assert torch.autograd.gradgradcheck(run, inputs)
        loss = sum(result.square().sum() for result in run(*inputs))
        assert_close(
            torch.autograd.grad(loss, inputs, create_graph=True), torch.autograd.grad(loss, inputs)
        )
        assert ops.last_path()[0] == cpu_path


def test_the_layer_has_second_derivatives():
    layer = layer_like(GATConv(3, 2, heads=2).double())
    graph = bridge.Graph(torch.randint(5, (2, 12)), 5)
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer.forward(x, graph), [x])


@pytest.mark.parametrize("name", ["gat_aggregate", "gat_aggregate_with_attention"])
@pytest.mark.parametrize("edge_terms", [False, True])
def test_opcheck(name, edge_terms, device):
    plan, (x, source, target, score, weight) = small_case(torch.float32, device)
    extra = (score, weight, 0.1, 0.5) if edge_terms else ()
    report = torch.library.opcheck(getattr(ops, name).default, (x, source, target, plan, *extra))
    assert set(report.values()) == {"SUCCESS"}


def test_autocast_gathers_in_half_precision(device):
    plan, (x, source, target, _, _) = small_case(torch.float32, device)
    with torch.autocast(device.type, torch.float16):
        out, attention = ops.gat_aggregate_with_attention(x, source, target, plan)
    assert (out.dtype, attention.dtype) == (torch.float16, torch.float32)
    assert_close(out.float(), ops.gat_aggregate(x, source, target, plan), rtol=1e-2, atol=1e-2)


def test_a_plan_that_does_not_fit_is_refused():
    plan, (x, source, target, _, _) = small_case(torch.float32)
    for broken, message in [
        (plan[:-1], "the plan has 13 tensors"),
        ([plan[0].float(), *plan[1:]], "wrong type"),
        ([*plan[:-2], plan[-2][:3], plan[-1]], "disagree"),
        (ops.graph_plan(torch.zeros(2, 1, dtype=torch.long), 9, 4), "one row per source node"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.gat_aggregate(x, source, target, broken)
