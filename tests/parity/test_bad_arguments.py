"""Each op gets each of its tensors spoiled in each way. A crash would end the whole test run."""

import pytest
import torch

from benchmarks.library import ops


def graph_plan(nodes=6, edges=9):
    return ops.graph_plan(torch.randint(nodes, (2, edges)), nodes, nodes)


def gat(plan=None):
    x = [torch.randn(6, 2, 4), torch.randn(6, 2), torch.randn(6, 2)]
    return [*x, plan or graph_plan(), torch.randn(9, 2), torch.randn(9)]


def attention(plan=None):
    x = [torch.randn(2, 4, 70, 8), torch.randn(2, 2, 90, 8), torch.randn(2, 2, 90, 8)]
    return [*x, plan or ops.mask_plan(torch.rand(70, 90) < 0.5), torch.randn(2, 4, 70, 90)]


def ffn():
    x = [torch.randn(5, 8), torch.randn(12, 8), torch.randn(8, 6), torch.randn(8)]
    return [*x, True, "silu", 1e-6, False, torch.randn(12), torch.randn(8)]


def loss():
    return [torch.randn(5, 8), torch.randn(7, 8), torch.randint(7, (5,)), torch.randn(7)]


def rotary():
    return [torch.randn(2, 5, 3, 8), torch.rand(4), "halves", torch.randint(9, (2, 5))]


CALLS = {
    "gat_aggregate": gat,
    "gat_aggregate_with_attention": gat,
    "sparse_attention": attention,
    "gated_ffn": ffn,
    "linear_cross_entropy": loss,
    "rotary_embedding": rotary,
    "add_rms_norm": lambda: [torch.randn(5, 8), torch.randn(5, 8), torch.randn(8)],
}

SPOILERS = {
    "longer": lambda t: torch.cat([t, t.new_zeros(3, *t.shape[1:])]),
    "wider": lambda t: torch.cat([t, t.new_zeros(*t.shape[:-1], 3)], -1),
    "empty": lambda t: t[:0] if t.numel() else t.new_zeros(1),
    "deeper": lambda t: t[None, None],
    "elsewhere": lambda t: t.to("meta"),
    "complex": lambda t: t.to(torch.complex64),
    "int8": lambda t: t.to(torch.int8),
    "sparse": lambda t: t.to_sparse(),
}

# The first argument alone decides the channels of GAT, and the tokens of the FFN.
HARMLESS = {
    "gat": [(0, 0, "wider")],
    "gated": [(0, 0, how) for how in ("longer", "empty", "deeper")],
    "rotary": [(1, 0, "empty")],  # No channel turns.
}


@pytest.mark.parametrize("name", CALLS)
def test_a_spoiled_tensor_is_an_error(name, path):
    op, good = getattr(ops, name), CALLS[name]()
    op(*good)
    accepted = []
    for place, argument in enumerate(good):
        for how, spoil in SPOILERS.items():
            bad = []
            if isinstance(argument, torch.Tensor):
                bad = [spoil(argument)]
            elif isinstance(argument, list):
                bad = [
                    [*argument[:i], spoil(t), *argument[i + 1 :]] for i, t in enumerate(argument)
                ]
            for part, value in enumerate(bad):
                try:
                    op(*good[:place], value, *good[place + 1 :])
                    accepted.append((place, part, how))
                except RuntimeError:
                    continue
    assert accepted == HARMLESS.get(name.partition("_")[0], [])


def test_a_plan_for_other_sizes_or_another_op_is_an_error(path):
    mask = ops.window_plan(70, 90, 3, 0)
    for plan in (graph_plan(7), graph_plan(5), graph_plan(6, 10), graph_plan()[:-1], mask):
        with pytest.raises(RuntimeError):
            ops.gat_aggregate(*gat(plan))
    others = [ops.window_plan(q, k, 3, 0) for q, k in [(71, 90), (70, 89), (700, 900), (0, 0)]]
    others += [
        ops.mask_plan(torch.ones(b, h, 70, 90, dtype=torch.bool).tril())
        for b, h in [(3, 1), (1, 3)]
    ]
    for plan in (*others, mask[:-1], graph_plan()):
        with pytest.raises(RuntimeError):
            ops.sparse_attention(*attention(plan))
