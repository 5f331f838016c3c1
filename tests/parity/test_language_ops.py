import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.library import ops


def leaves(*shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


TARGET = torch.tensor([[1, -100, 4], [0, 0, 3]])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_gradcheck(path, device, reduction):
    if device.type != "cpu":
        pytest.skip("needs float64")

    def run(x, projection, head, bias):
        turned = ops.rotary_embedding(x, torch.tensor([1, 0.1]), "halves", None, 5, 1)
        hidden = ops.gated_activation(ops.mixed_linear(turned.flatten(2), projection))
        return ops.linear_cross_entropy(hidden, head, TARGET, bias, -100, 0.1, reduction)

    inputs = leaves((2, 3, 2, 4), (6, 8), (5, 3), (5,), dtype=torch.float64)
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    loss = run(*inputs).sin().sum()
    assert_close(
        torch.autograd.grad(loss, inputs, create_graph=True), torch.autograd.grad(loss, inputs)
    )


def test_the_loss_follows_autocast(path, device):
    inputs = leaves((2, 3, 16), (5, 16), (5,), device=device)
    target = TARGET.to(device)
    with torch.autocast(device.type, torch.bfloat16):
        ours = ops.linear_cross_entropy(*inputs[:2], target, inputs[2])
        theirs = F.cross_entropy(F.linear(*inputs).flatten(0, 1).float(), target.flatten())
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in (ours, theirs)), atol=1e-2, rtol=0)
    assert not torch.allclose(ours, ops.linear_cross_entropy(*inputs[:2], target, inputs[2]))


def test_the_loss_of_one_token_has_no_dimensions():
    x, weight = leaves((4,), (5, 4))
    target = torch.tensor(2)
    ours = ops.linear_cross_entropy(x, weight, target, reduction="none")
    assert_close(ours, F.cross_entropy(F.linear(x, weight), target, reduction="none"))


def test_opcheck(device):
    x, weight, bias, heads = leaves((2, 3, 4), (5, 4), (5,), (2, 3, 2, 4), device=device)
    target = TARGET.to(device)
    for op, arguments in [
        (ops.linear_cross_entropy, (x, weight, target)),
        (ops.linear_cross_entropy, (x, weight, target, bias, -100, 0.1, "none")),
        (ops.rotary_embedding, (heads, torch.rand(2, device=device), "neighbors", target)),
        (ops.gated_activation, (x, "gelu")),
        (ops.mixed_linear, (x, weight.detach().bfloat16(), bias)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
