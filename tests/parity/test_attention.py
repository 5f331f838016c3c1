import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.library import hearth, ops


def inputs(shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def test_a_window_with_bias_matches_sdpa(path, device):
    q, k, v, bias = leaves = inputs(
        [(2, 4, 90, 32), (2, 2, 150, 32), (2, 2, 150, 32), (4, 90, 150)], device=device
    )
    distance = torch.arange(60, 150, device=device)[:, None] - torch.arange(150, device=device)
    additive = bias.masked_fill((distance > 40) | (distance < -3), -torch.inf)
    ours = ops.sparse_attention(q, k, v, ops.window_plan(90, 150, 40, 3, device), bias, 0.3)
    assert ops.last_path()[0] == path
    theirs = F.scaled_dot_product_attention(q, k, v, additive, scale=0.3, enable_gqa=True)
    grad = torch.randn_like(ours)
    assert_close(
        *([out, *torch.autograd.grad(out, leaves, grad)] for out in (ours, theirs)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("cpu_path", ["cpu", "composite"])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradcheck(cpu_path, dropout):
    leaves = inputs([(1, 2, 4, 3), (1, 1, 5, 3), (1, 1, 5, 3), (4, 5)], dtype=torch.float64)
    plan = ops.mask_plan(torch.rand(4, 5).tril(-1) > 0.2)

    def run(q, k, v, bias):
        torch.manual_seed(1)
        return ops.sparse_attention(q, k, v + k, plan, bias, None, dropout)

    with hearth.force_path(cpu_path):
        assert torch.autograd.gradcheck(run, leaves)
        assert torch.autograd.gradgradcheck(run, leaves)
        loss = run(*leaves).square().sum()
        assert_close(
            torch.autograd.grad(loss, leaves, create_graph=True), torch.autograd.grad(loss, leaves)
        )
        assert ops.last_path()[0] == cpu_path


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(extras, device):
    q, k, v, bias = inputs([(2, 70, 4, 8), (2, 2, 80, 8), (2, 2, 80, 8), (70, 80)], device=device)
    q = q.transpose(1, 2).detach().requires_grad_()
    arguments = (
        q,
        k,
        v,
        ops.window_plan(70, 80, 9, 0, device),
        *((bias, 0.5, 0.2) if extras else ()),
    )
    assert set(torch.library.opcheck(ops.sparse_attention.default, arguments).values()) == {
        "SUCCESS"
    }


def test_autocast_and_a_plan_that_does_not_fit(device):
    (x,) = inputs([(1, 2, 70, 8)], device=device)
    plan = ops.window_plan(70, 70, 9, 0, device)
    with torch.autocast(device.type, torch.float16):
        out = ops.sparse_attention(x, x, x, plan)
    assert_close(out, ops.sparse_attention(x, x, x, plan).half(), rtol=1e-2, atol=1e-2)
    for broken, message in [
        (ops.window_plan(70, 71, 9, 0, device), "the mask is for"),
        (plan[:-1], "the plan has 8 tensors"),
        ([plan[0][:1], *plan[1:]], "disagree"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.sparse_attention(x, x, x, broken)
