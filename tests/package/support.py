import copy

import torch
from torch.testing import assert_close

import hearth


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def random_edges(sources, targets, count=900):
    """With repeats, loops, a hub and a target that no edge reaches."""
    index = torch.stack([torch.randint(sources, (count,)), torch.randint(1, targets, (count,))])
    index[1, ::3] = 2
    return index


def with_gradients(out, inputs):
    """The direction depends on the shape alone, so two calls can be compared."""
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad(out, inputs, direction, materialize_grads=True)]


def assert_same(actual, expected, inputs, other_inputs=None):
    assert_close(
        with_gradients(actual, inputs),
        with_gradients(expected, other_inputs or inputs),
        rtol=1e-3,
        atol=5e-4,
    )


def patched_copy(model, **options):
    ours = copy.deepcopy(model)
    assert hearth.patch(ours, **options).replaced
    return ours


def kernels_in(reports):
    return {report.op for report in reports if report.path == "cpu"}
