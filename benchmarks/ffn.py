"""gated_ffn against eager and compiled PyTorch, and the language model that is built on it."""

import copy
import json
import subprocess
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Setup, Table, Work, check_same, speedup, with_gradients
from benchmarks.library import BUILD_DIR, DATA_DIR, ops
from benchmarks.transformer import Block, block_like, packed_ffn, plain_ffn, window_mask


def saved_bytes(forward: Callable[[], Tensor], weights: Sequence[Tensor]) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(size for at, size in storages.items() if at not in {w.data_ptr() for w in weights})


def compare(setup: Setup, tokens: int, width: int, hidden: int, table: Table) -> None:
    """Float32 on the CPU, float16 on a GPU. Eager is the faster of packed and separate weights."""
    dtype = torch.float32 if setup.device.type == "cpu" else torch.float16

    def leaf(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, device=setup.device, dtype=dtype) * scale).requires_grad_()

    x, norm = leaf(tokens, width), leaf(width)
    gate_up, down = (
        leaf(2 * hidden, width, scale=width**-0.5),
        leaf(width, hidden, scale=hidden**-0.5),
    )
    packed = [x, gate_up, down, norm]
    apart = [x, *(half.detach().clone().requires_grad_() for half in gate_up.chunk(2)), down, norm]
    grad = torch.randn_like(x)
    hearth = partial(ops.gated_ffn, *packed, residual=True)
    forwards = {
        "hearth": hearth,
        "recompute": partial(hearth, recompute=True),
        "packed": partial(packed_ffn, *packed),
    }
    if setup.device.type != "cpu":
        forwards["dual"] = partial(hearth, gemm="dual")
    runs = {name: with_gradients(forward, packed, grad) for name, forward in forwards.items()}
    runs["apart"] = with_gradients(partial(plain_ffn, *apart), apart, grad)
    if setup.compile:
        torch.compiler.reset()
        runs["compiled"] = with_gradients(
            partial(torch.compile(plain_ffn, dynamic=False), *apart), apart, grad
        )
    for run in runs.values():
        check_same(runs["hearth"]()[:2], run()[:2], 1e-3 if dtype == torch.float32 else 2e-2)
    t = setup.time(runs)
    eager = saved_bytes(partial(plain_ffn, *apart), apart[1:])
    less = [
        f"{eager / saved_bytes(forwards[name], packed[1:]):.1f}x"
        for name in ("hearth", "recompute")
    ]
    table.row(
        tokens,
        width,
        hidden,
        t["hearth"],
        speedup(t, "packed", "apart"),
        speedup(t, "compiled") if setup.compile else None,
        18 * tokens * width * hidden / t["hearth"] / 1e6,
        less[0],
        f"{less[1]} for {t['recompute'] / t['hearth']:.2f}x the time",
        t.get("dual"),
    )


COLUMNS = (
    "Tokens",
    "D",
    "F",
    "Hearth ms",
    "Against eager",
    "Against compiled",
    "GFLOP/s",
    "Eager's saved activations ÷ Hearth's",
    "With recompute",
    "Dual ms",
)


def named_shapes(setup: Setup) -> None:
    table = Table("Gated FFN with norm and residual", *COLUMNS)
    for width, hidden in [(128, 384), (512, 1376)]:
        compare(setup, 256 if setup.quick else 4096, width, hidden, table)


def sweep(setup: Setup) -> None:
    table = Table("Gated FFN at other shapes", *COLUMNS)
    for tokens, width, hidden in [
        (768, 64, 176),
        (10_000, 100, 270),
        (3000, 192, 512),
        (3000, 256, 688),
    ]:
        compare(setup, setup.size(tokens), width, hidden, table)


def training_step(setup: Setup) -> None:
    """Both sides have the same embedding, head, clipping and AdamW around their four blocks."""
    batch, context, window, width = 2, 256 if setup.quick else 2048, 128, 128
    rows = torch.randint(65, (batch, context + 1), device=setup.device)
    mask = window_mask(context, window, setup.device)
    blocks = [Block(width, 4, 352).to(setup.device) for _ in range(4)]
    ends = torch.nn.ModuleList(
        [
            torch.nn.Embedding(65, width),
            torch.nn.RMSNorm(width),
            torch.nn.Linear(width, 65, bias=False),
        ]
    ).to(setup.device)

    def trainer(
        body: Callable[[Tensor], Tensor], weights: list[Tensor]
    ) -> Callable[[], list[Tensor]]:
        own = copy.deepcopy(ends)
        weights = [*weights, *own.parameters()]
        optimizer = torch.optim.AdamW(weights, 1e-4)

        def step() -> list[Tensor]:
            loss = F.cross_entropy(
                own[2](own[1](body(own[0](rows[:, :-1])))).flatten(0, 1), rows[:, 1:].flatten()
            )
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return [loss.detach()]

        return step

    def pytorch(compiled: bool) -> Callable[[], list[Tensor]]:
        own = copy.deepcopy(blocks)

        def body(x: Tensor) -> Tensor:
            for block in own:
                x = block(x, mask)
            return x

        return trainer(
            torch.compile(body, dynamic=False) if compiled else body,
            [p for block in own for p in block.parameters()],
        )

    ours = [block_like(block) for block in blocks]

    def hearth_body(x: Tensor) -> Tensor:
        for block in ours:
            x = block.forward(x, window)
        return x

    steps = {
        "hearth": trainer(hearth_body, [p for block in ours for p in block.parameters().values()]),
        "eager": pytorch(False),
    }
    steps |= {"compiled": pytorch(True)} if setup.compile else {}
    for _ in range(2):
        first, *others = (step() for step in steps.values())
        for other in others:
            check_same(first, other)
    contestants: dict[str, Work] = dict(steps)
    t = setup.time(contestants)
    table = Table(
        "A whole training step", "Model", "Hearth ms", "PyTorch eager", "Compiled", "Speed-up"
    )
    table.row(
        f"batch {batch}, context {context}, window {window}",
        t["hearth"],
        t["eager"],
        t.get("compiled"),
        speedup(t, "eager", "compiled"),
    )


def shakespeare(setup: Setup) -> None:
    text = DATA_DIR / "tinyshakespeare" / "input.txt"
    if not text.exists():
        print(f"\nTiny Shakespeare is skipped: there is no {text}. Set HEARTH_DATA_DIR.")
        return
    command = [
        BUILD_DIR / "bin" / "train_lm",
        "--json",
        "--text",
        text,
        "--device",
        setup.device,
        "--steps",
        setup.size(2000),
    ]
    result = json.loads(
        subprocess.run([str(word) for word in command], capture_output=True, check=True).stdout
    )
    table = Table("train_lm on Tiny Shakespeare", "Parameters", "Validation loss", "ms a step")
    table.row(f"{result['parameters']:,}", f"{result['validation_loss']:.3f}", result["step_ms"])
