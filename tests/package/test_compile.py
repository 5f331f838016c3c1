"""torch.compile with one graph for all sizes, through each op and through patched models."""

import pytest
import torch
import torch_geometric.nn as pyg

import hearth
from benchmarks.library import ops
from hearth import AttentionMask
from tests.models import tiny
from tests.package.support import assert_same, leaves, patched_copy, random_edges

# No two sizes of a call are equal, since PyTorch would take those to be equal in all calls.
LENGTHS = (41, 150, 67)


def attention(mask_of):
    def run(q, k, bias, ids):
        return hearth.sparse_attention(q, k, k, mask_of(ids), bias=bias)

    return run, lambda n: [*leaves((2, 4, n, 8), (2, 2, n, 8), (n, n)), torch.arange(n) // 30]


def planned_attention(plan_of):
    def run(q, keep):
        return ops.sparse_attention(q, q, q, plan_of(keep))

    return run, lambda n: [*leaves((2, 3, n, 8)), torch.rand(n, n) < 0.3]


def graph(run, *widths):
    """The second size has a hub, and the others have none."""
    return run, lambda n: [*leaves(*((n, *each) for each in widths)), random_edges(n, n, 7 * n)]


def tokens(run, *shapes):
    return run, lambda n: leaves((2, n, 8), *shapes)


def with_edge_features(aggregate):
    def run(a, b, c, index):
        third = c[0] if aggregate is hearth.gatv2_aggregate else c
        attr = a.flatten(1).index_select(0, index[0])
        return aggregate(a, b, third, index, edge_attr=attr, edge_projection=b.flatten(1)[:10] / 4)

    return graph(run, (2, 5), (2, 5), (2, 5))


CALLS = {
    "window": attention(lambda ids: AttentionMask.window(20, 0) | AttentionMask.global_tokens([1])),
    "a mask that follows the length": attention(
        lambda ids: (
            AttentionMask.window(len(ids) // 2, 0) | AttentionMask.global_tokens([len(ids) - 1])
        )
    ),
    "documents": attention(lambda ids: AttentionMask.causal() & AttentionMask.documents(ids)),
    "bool tensor": attention(lambda ids: ids[:, None] >= ids),
    "mask_mod": attention(lambda ids: lambda b, h, i, j: ids[i] >= ids[j]),
    "mask_plan": planned_attention(ops.mask_plan),
    "window_plan": planned_attention(lambda keep: ops.window_plan(*keep.shape, 9, None)),
    "graph_plan": graph(
        lambda x, e: ops.neighbor_aggregate(x, ops.graph_plan(e, len(x), len(x))), (5,)
    ),
    "gat": graph(hearth.gat_aggregate, (2, 5), (2,), (2,)),
    "gat's weights": graph(
        lambda *a: hearth.gat_aggregate_with_attention(*a)[1], (2, 5), (2,), (2,)
    ),
    "gatv2": with_edge_features(hearth.gatv2_aggregate),
    "transformer": with_edge_features(hearth.transformer_aggregate),
    "mean": graph(lambda x, e: hearth.neighbor_aggregate(x, e, "mean"), (5,)),
    "max": graph(lambda x, e: hearth.neighbor_aggregate(x, e, "max"), (5,)),
    "gcn": graph(hearth.gcn_aggregate, (5,)),
    "weighted gcn": graph(
        lambda x, w, e: hearth.gcn_aggregate(x, e, edge_weight=w[e[0]].exp()), (5,), ()
    ),
    "ffn": tokens(lambda *a: hearth.gated_ffn(*a, residual=True), (12, 8), (8, 6), (8,)),
    "activation": tokens(hearth.gated_activation),
    "norm": tokens(hearth.fused_rms_norm, (8,)),
    "add and norm": tokens(lambda x, w: sum(hearth.add_rms_norm(x, x.sin(), w)), (8,)),
    "linear": tokens(hearth.mixed_linear, (5, 8), (5,)),
    "rotary": tokens(lambda x: hearth.rotary_embedding(x[:, :, None], "halves", offset=x.size(1))),
    "loss": tokens(lambda x, w: hearth.linear_cross_entropy(x, w, x.argmax(-1)), (11, 8)),
}


@torch._dynamo.config.patch(error_on_recompile=True)
def assert_compiles_once(run, arguments_for, weights=(), backend="aot_eager"):
    compiled = torch.compile(run, backend=backend, fullgraph=True, dynamic=True)
    for length in LENGTHS:
        arguments = arguments_for(length)
        inputs = [*(each for each in arguments if each.requires_grad), *weights]
        assert_same(compiled(*arguments), run(*arguments), inputs)


@pytest.mark.parametrize("name", CALLS)
def test_each_function(name):
    assert_compiles_once(*CALLS[name])


def test_inductor():
    def run(x, index, keep):
        x = hearth.gcn_aggregate(hearth.neighbor_aggregate(x, index, "max"), index)[None, None]
        x = ops.sparse_attention(x, x, x, ops.mask_plan(keep))
        x = ops.sparse_attention(x, x, x, ops.window_plan(*keep.shape, 9, 0))
        return hearth.sparse_attention(x, x, x, keep)

    def arguments_for(n):
        return [*leaves((n, 8)), random_edges(n, n, 7 * n), torch.rand(n, n) < 0.3]

    assert_compiles_once(run, arguments_for, backend="inductor")


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GATConv(12, 5, heads=2, edge_dim=3, residual=True),
        lambda: pyg.GATv2Conv(12, 5, heads=2, edge_dim=3),
        lambda: pyg.TransformerConv(12, 5, heads=2, edge_dim=3, beta=True),
        lambda: pyg.GraphSAGE(12, 16, num_layers=2, out_channels=5),
        lambda: pyg.GCN(12, 16, num_layers=2, out_channels=5),
    ],
    ids=["gat", "gatv2", "transformer", "sage", "gcn"],
)
def test_a_patched_graph_model(make):
    model = patched_copy(make())

    def arguments_for(n):
        attr = leaves((7 * n, 3)) if getattr(model, "edge_dim", None) else []
        return [*leaves((n, 12)), random_edges(n, n, 7 * n), *attr]

    assert_compiles_once(lambda *arguments: model(*arguments), arguments_for, [*model.parameters()])


def test_a_patched_language_model(tmp_path):
    model = patched_copy(tiny.make("qwen3", tmp_path)).train()
    assert_compiles_once(
        lambda ids: model(ids, labels=ids, use_cache=False).loss,
        lambda n: [tiny.token_ids(n)],
        [*model.parameters()],
    )


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("graph_plan", (random_edges(9, 7), 9, 7)),
        ("mask_plan", (torch.ones(70, 90).tril(3).bool(),)),
        ("mask_plan", (torch.ones(70, 90).tril(3).bool().expand(2, 3, -1, -1),)),
        ("window_plan", (70, 90, 9, None)),
    ],
)
def test_opcheck_passes_for_the_planners(op, arguments):
    assert set(torch.library.opcheck(getattr(ops, op).default, arguments).values()) == {"SUCCESS"}
