"""What every op gets from the skeleton, tried on the private ops that the public ones call."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.library import ops


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def gat(dtype):
    plan = ops.graph_plan(torch.randint(5, (2, 12)), 5, 5)
    x, scores = leaf(5, 2, 4, dtype=dtype), (leaf(5, 2), leaf(5, 2))
    return ops.gat_aggregate_with_attention(x, *scores, plan, leaf(12, 2), leaf(12, 1), 0.2, 0.5)


def graph_attention(dtype):
    plan = ops.graph_plan(torch.randint(5, (2, 12)), 5, 5)
    x = leaf(5, 2, 4, dtype=dtype), leaf(5, 2, 4, dtype=dtype)
    return ops.gatv2_aggregate(*x, leaf(2, 4), plan, leaf(12, 3), leaf(8, 3), 0.2, 0.5, True)


def neighbor_sum(dtype):
    plan = ops.graph_plan(torch.randint(5, (2, 12)), 5, 5)
    return (ops.neighbor_aggregate(leaf(5, 4, dtype=dtype), plan, "mean", leaf(12, 1)),)


def neighbor_max(dtype):
    plan = ops.graph_plan(torch.randint(5, (2, 12)), 5, 5)
    return (ops.neighbor_aggregate(leaf(5, 4, dtype=dtype), plan, "max"),)


def attention(dtype):
    q, k, v = (leaf(2, 9, 2, 8, dtype=dtype).transpose(1, 2) for _ in range(3))
    return (ops.sparse_attention(q, k, v, ops.window_plan(9, 9, 3, 0), leaf(9, 9), None, 0.5),)


def ffn(dtype):
    shapes = (2, 3, 8), (12, 8), (8, 6)
    return (ops.gated_ffn(*(leaf(*shape, dtype=dtype) for shape in shapes), leaf(8), True),)


def norm(dtype):
    return (ops.fused_rms_norm(leaf(3, 8, dtype=dtype), leaf(8, dtype=dtype)),)


def add_norm(dtype):
    return ops.add_rms_norm(leaf(3, 8, dtype=dtype), leaf(3, 8, dtype=dtype), leaf(8))


def gate(dtype):
    return (ops.gated_activation(leaf(3, 8, dtype=dtype)),)


def rotary(dtype):
    x, positions = leaf(2, 3, 2, 8, dtype=dtype), torch.randint(9, (2, 3))
    return (ops.rotary_embedding(x, torch.rand(4), "halves", positions),)


def loss(dtype):
    x, weight, bias = (leaf(*shape, dtype=dtype) for shape in [(4, 8), (5, 8), (5,)])
    target = torch.tensor([1, -100, 4, 0])
    return (ops.linear_cross_entropy(x, weight, target, bias, reduction="none"),)


def mean_loss(dtype):
    x, weight = leaf(4, 8, dtype=dtype), leaf(5, 8, dtype=dtype)
    return (ops.linear_cross_entropy(x, weight, torch.tensor([1, -100, 4, 0])),)


CALLS = [gat, attention, ffn, norm, add_norm, gate, rotary, loss]
CALLS += [graph_attention, neighbor_sum, neighbor_max]


def private_calls(call, dtype=torch.float32):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.name().startswith("hearth::_"):
                seen.append((op, arguments))
            return op(*arguments, **(keywords or {}))

    torch.manual_seed(0)
    with Watch():
        sum(out.float().sin().sum() for out in call(dtype)).backward()
    assert [op.name().rsplit("_")[-1] for op, _ in seen] == ["forward", "backward"]
    return [(op, [detached(each) for each in arguments]) for op, arguments in seen]


def detached(value):
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    return value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("call", [*CALLS, mean_loss])
def test_schemas_and_meta_kernels_are_true(call, dtype):
    for op, arguments in private_calls(call, dtype):
        with torch.no_grad():
            torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("call", CALLS)
def test_backward_refuses_what_forward_did_not_make(call):
    _, (op, arguments) = private_calls(call)
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, arguments, strict=True))
    results = [n for n in names if n.startswith(("saved_", "grad_")) and given[n] is not None]
    assert "grad_out" in results
    for name in results:
        for wrong, cause in [(given[name][1:], "has shape"), (given[name].double(), "has type")]:
            with pytest.raises(RuntimeError, match=f"{name} {cause}"):
                op(**given | {name: wrong})
        if name.startswith("saved_"):
            with pytest.raises(RuntimeError, match=f"{name} is missing"):
                op(**given | {name: None})
    with pytest.raises(RuntimeError, match="wanted has 9 flags"):
        op(**given | {"wanted": [True] * 9})
    with pytest.raises(RuntimeError, match="path is 9"):
        op(**given | {"path": 9})


def test_an_unused_norm_gives_its_weight_no_gradient():
    x, residual, weight = leaf(3, 8), leaf(3, 8), leaf(8)
    ops.add_rms_norm(x, residual, weight)[1].sum().backward()
    assert weight.grad is None
    assert x.grad.eq(1).all()
    assert residual.grad.eq(1).all()


def test_paths_are_forced_for_one_op_and_recorded():
    assert ops.force_path_for("gated_ffn", "composite") is None
    try:
        ops.start_recording_paths()
        with pytest.raises(RuntimeError, match="already recording"):
            ops.start_recording_paths()
        norm(torch.float32)
        ffn(torch.float32)
        rows = ops.stop_recording_paths()
    finally:
        assert ops.force_path_for("gated_ffn", None) == "composite"
    assert [row[:2] for row in rows] == [["fused_rms_norm", "cpu"], ["gated_ffn", "composite"]]
    with pytest.raises(RuntimeError, match="not recording"):
        ops.stop_recording_paths()
    with pytest.raises(RuntimeError, match="the ops that have paths are"):
        ops.force_path_for("ffn", "cpu")
