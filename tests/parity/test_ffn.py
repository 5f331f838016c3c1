import pytest
import torch
from torch.testing import assert_close

from benchmarks.library import hearth, ops
from benchmarks.transformer import Block, block_like, plain_ffn, window_mask


def inputs(tokens=(2, 3), width=4, hidden=3, **options):
    shapes = [
        (*tokens, width),
        (2 * hidden, width),
        (width, hidden),
        (width,),
        (2 * hidden,),
        (width,),
    ]
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def test_the_op_matches_plain_pytorch(path, device):
    leaves = inputs((5, 100), 32, 48, device=device)[:4]
    outs = (
        ops.gated_ffn(*leaves, residual=True),
        plain_ffn(leaves[0], *leaves[1].chunk(2), *leaves[2:]),
    )
    grad = torch.randn_like(outs[0])
    assert_close(
        *([out, *torch.autograd.grad(out, leaves, grad)] for out in outs), rtol=1e-3, atol=2e-2
    )
    assert ops.last_path()[0] == path


def test_the_block_matches_plain_pytorch(path, device):
    peer = Block(32, 4, 48).to(device)
    ours = block_like(peer)
    x = torch.randn(2, 90, 32, device=device, requires_grad=True)
    names, theirs = zip(*peer.named_parameters(), strict=True)
    actual, expected = ours.forward(x, 20), peer(x, window_mask(90, 20, device))
    grad = torch.randn_like(x)
    assert_close(
        [actual, *torch.autograd.grad(actual, [x, *(ours.parameters()[n] for n in names)], grad)],
        [expected, *torch.autograd.grad(expected, [x, *theirs], grad)],
        rtol=1e-3,
        atol=1e-4,
    )
    assert ops.last_path()[0] == path


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("recompute", [False, True])
def test_gradcheck(activation, recompute):
    def run(x, gate_up, down, weight, b_gate_up, b_down):
        out = ops.gated_ffn(
            x, gate_up, down, weight, True, activation, 1e-3, recompute, b_gate_up, b_down
        )
        return *ops.add_rms_norm(out, x, weight), ops.fused_rms_norm(out, weight)

    leaves = inputs(dtype=torch.float64)
    with hearth.force_path("cpu"):
        assert torch.autograd.gradcheck(run, leaves)
        assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)
        loss = sum(result.sin().sum() for result in run(*leaves))
        assert_close(
            torch.autograd.grad(loss, leaves, create_graph=True), torch.autograd.grad(loss, leaves)
        )


def test_opcheck(device):
    x, gate_up, down, weight, *biases = inputs(device=device)
    for op, arguments in [
        (ops.gated_ffn, (x, gate_up, down)),
        (ops.gated_ffn, (x, gate_up, down, weight, True, "gelu", 1e-3, True, *biases)),
        (ops.fused_rms_norm, (x, weight)),
        (ops.add_rms_norm, (x, torch.randn_like(x, requires_grad=True), weight)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
    with pytest.raises(RuntimeError, match="expected one of silu, gelu"):
        ops.gated_ffn(x, gate_up, down, activation="swish")
