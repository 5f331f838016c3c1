"""linear_cross_entropy against the head and the loss apart, and against PyTorch's own fused op."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Setup, Table, check_same, speedup, with_gradients
from benchmarks.library import hearth

IGNORED = -100


def eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def pytorch_ops() -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
    """F.linear_cross_entropy with and without its chunks, in the versions that have it."""
    if not hasattr(F, "linear_cross_entropy"):
        return {}
    chunked = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    return {"whole": F.linear_cross_entropy, "chunked": chunked}


def compare(setup: Setup, shape: tuple[int, int, int], ignored: float, table: Table) -> None:
    """Float32 on the CPU, and half precision on a GPU."""
    tokens, width, classes = shape
    dtype = torch.float32
    if setup.device.type != "cpu":
        dtype = torch.bfloat16 if setup.has_bfloat16() else torch.float16
    x = torch.randn(tokens, width, device=setup.device, dtype=dtype).requires_grad_()
    weight = torch.randn(classes, width, device=setup.device, dtype=dtype) * width**-0.5
    weight.requires_grad_()
    target = torch.randint(classes, (tokens,), device=setup.device)
    target[torch.randperm(tokens)[: round(ignored * tokens)]] = IGNORED

    fused = pytorch_ops()
    losses = {"hearth": hearth.linear_cross_entropy, "eager": eager, **fused}
    if setup.compile:
        torch.compiler.reset()
        losses["compiled"] = torch.compile(eager, dynamic=False)
    # A sum's gradients are large enough for float16.
    grad = torch.tensor(float(tokens), device=setup.device)

    def in_float32(loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        return loss(x, weight, target).float()

    runs = {
        name: with_gradients(partial(in_float32, loss), [x, weight], grad)
        for name, loss in losses.items()
    }
    ours = runs["hearth"]()
    for run in runs.values():
        check_same(ours, run(), 1e-4 if dtype == torch.float32 else 2e-2)
    t = setup.time(runs)
    gradients = (x.nbytes + weight.nbytes) / 2**20
    held = {name: setup.peak_mib(runs[name]) - gradients for name in ("hearth", "eager")}
    table.row(
        " x ".join(f"{size:,}" for size in shape),
        f"{ignored:.0%}",
        t["hearth"],
        speedup(t, "eager"),
        speedup(t, *fused) if fused else None,
        speedup(t, "compiled") if setup.compile else None,
        held["hearth"],
        f"1/{held['eager'] / held['hearth']:.1f}",
    )


def run(setup: Setup) -> None:
    table = Table(
        "The output head and its loss",
        "Tokens x width x vocabulary",
        "Ignored",
        "Hearth ms",
        "Speed-up over eager",
        "Over F.linear_cross_entropy",
        "Over torch.compile",
        "Peak MiB beside the gradients",
        "That ÷ eager's",
    )
    for tokens, width, classes, ignored in [
        (2048, 576, 49152, 0.0),
        (2048, 576, 49152, 0.2),
        (700, 896, 151936, 0.0),
        (6000, 256, 8000, 0.0),
    ]:
        compare(setup, (setup.size(tokens), width, setup.size(classes)), ignored, table)
