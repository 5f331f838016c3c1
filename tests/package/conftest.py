import warnings

import pytest
import torch

import hearth


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", hearth.FallbackWarning)
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    """PyTorch's caches on disk would serve a graph that an older build of Hearth traced."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
