"""SmolLM2-135M's training step, LoRA step and generated token, against transformers and PEFT."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor

from benchmarks.harness import Setup, Table, Work, check_same, speedup
from benchmarks.models_library import PROJECTIONS, CausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M"
SIZES: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
QUICK_SIZES = SIZES | {"vocab_size": 512, "num_hidden_layers": 1}
LEARNING_RATE = 1e-5
LORA_RANK = 8
PEERS = ("eager", "compiled")


@contextmanager
def model_folder(setup: Setup) -> Iterator[Path]:
    """The real model, or where it cannot be had, random weights of its shapes."""
    transformers.logging.disable_progress_bar()
    folder = None
    if not setup.quick:
        try:
            folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safe*"])
        except OSError:
            print(f"\n{MODEL} could not be downloaded, so its weights are random here.")
    with tempfile.TemporaryDirectory() as temporary:
        if folder is None:
            config = transformers.LlamaConfig(**(QUICK_SIZES if setup.quick else SIZES))
            transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(temporary)
        yield Path(folder or temporary)


def load_peer(setup: Setup, folder: Path) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="sdpa"
    )
    return model.to(setup.device)


def compile_parts(peer: Any) -> None:
    """The layers share one compiled graph, which takes a thirtieth of the whole model's time."""
    for layer in peer.get_decoder().layers:
        layer.compile(dynamic=False)
    peer.loss_function = torch.compile(peer.loss_function, dynamic=False)


@dataclass
class Trainer:
    """Both sides use PyTorch's fused AdamW, whose kernel is also that of hearth::FusedAdamW."""

    loss: Callable[[], Tensor]
    weights: Sequence[Tensor]
    autocast: bool

    def __post_init__(self) -> None:
        trained = [weight for weight in self.weights if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

    def __call__(self) -> list[Tensor]:
        with torch.autocast(self.weights[0].device.type, torch.bfloat16, self.autocast):
            loss = self.loss()
        torch.autograd.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [loss.detach()]

    def peak_mib(self, setup: Setup) -> float:
        """Of all tensors: weights, the optimizer's state, gradients and activations."""
        state = [tensor for each in self.optimizer.state.values() for tensor in each.values()]
        held: int = sum(t.nbytes for t in [*self.weights, *state])
        return held / 2**20 + setup.peak_mib(self)


def trainers_for(setup: Setup, folder: Path, tokens: int, lora: bool) -> dict[str, Trainer]:
    """Float32 on the CPU, and under bfloat16 autocast on a GPU. All start from the same weights."""
    vocabulary = transformers.AutoConfig.from_pretrained(folder).vocab_size
    text = torch.randint(vocabulary, (1, tokens + 1), device=setup.device)
    ids, targets = text[:, :-1], text[:, 1:]
    autocast = setup.device.type != "cpu" and setup.has_bfloat16()

    def hearth(dtype: torch.dtype, adapters: Path, recompute: bool = False) -> Trainer:
        model = CausalLM(folder, dtype, str(setup.device))
        if lora:
            model.load_lora(adapters)
        model.set_ffn_recompute(recompute)
        model.train()
        return Trainer(partial(model.loss, ids, targets), [*model.parameters().values()], autocast)

    def peer(compiled: bool, adapters: Path) -> Trainer:
        model = load_peer(setup, folder)
        if compiled:
            compile_parts(model)
        if lora:
            import peft

            model = peft.PeftModel.from_pretrained(model, adapters, is_trainable=True)
        model.train()
        run = partial(model, ids, labels=ids, shift_labels=targets, use_cache=False)
        return Trainer(lambda: run().loss, [*model.parameters()], autocast)

    with tempfile.TemporaryDirectory() as temporary:
        adapters = Path(temporary)
        if lora:
            start = CausalLM(folder, None)
            start.add_lora(LORA_RANK, 2 * LORA_RANK, 0.0, PROJECTIONS)
            start.save_lora(adapters)
        trainers = {"hearth": hearth(torch.float32, adapters), "eager": peer(False, adapters)}
        if lora:
            trainers["frozen in bf16"] = hearth(torch.bfloat16, adapters)
        else:
            trainers["FFN recomputed"] = hearth(torch.float32, adapters, recompute=True)
        if setup.compile:
            torch.compiler.reset()
            trainers["compiled"] = peer(True, adapters)
    return trainers


def products_alone(setup: Setup, folder: Path, tokens: int, lora: bool) -> tuple[Work, float]:
    """torch.mm at the shapes of one layer and of the head, and how often a step does that much."""
    config = transformers.AutoConfig.from_pretrained(folder)
    width, hidden, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    key_width = config.num_key_value_heads * config.head_dim
    shapes = [(width + 2 * key_width, width), (width, width), (2 * hidden, width), (width, hidden)]
    shapes.append(
        (config.vocab_size // layers // 16 * 16, width)
    )  # This layer's share of the head.
    dtype = torch.float32 if setup.device.type == "cpu" else torch.bfloat16
    products = []
    for outputs, inputs in shapes:
        x, weight, out = (
            torch.randn(shape, device=setup.device, dtype=dtype)
            for shape in [(tokens, inputs), (outputs, inputs), (tokens, outputs)]
        )
        products += [(x, weight.T, out.clone()), (out, weight, x.clone())]
        products += [] if lora else [(out.T, x, weight.clone())]

    def run() -> None:
        for a, b, result in products:
            torch.mm(a, b, out=result)

    timed = sum(a.numel() * b.shape[1] for a, b, _ in products)
    attention = 6 * tokens * tokens / 2 * width  # Two causal products forward, and four backward.
    return run, layers * (timed + attention) / timed


def compare_steps(setup: Setup, folder: Path, tokens: int, lora: bool, table: Table) -> None:
    trainers = trainers_for(setup, folder, tokens, lora)
    tolerance = 2e-2 if trainers["hearth"].autocast else 1e-4
    for _ in range(2):  # The second loss shows the first step's update.
        ours, *others = (step() for step in trainers.values())
        for other in others:
            check_same(ours, other, tolerance)
    products, repeats = products_alone(setup, folder, tokens, lora)
    t = setup.time({**trainers, "products": products})
    peaks = {name: trainer.peak_mib(setup) for name, trainer in trainers.items()}
    for name in [name for name in trainers if name not in PEERS]:
        work = f"LoRA of rank {LORA_RANK}" if lora else "All weights"
        table.row(
            work if name == "hearth" else f"{work}, {name}",
            tokens,
            t[name],
            *(f"{t[peer] / t[name]:.2f}x" if peer in t else None for peer in PEERS),
            t[name] / (t["products"] * repeats),
            peaks[name],
            *(peaks[name] / peaks[peer] if peer in t else None for peer in PEERS),
        )


def steps(setup: Setup, lora: bool = False) -> None:
    table = Table(
        f"A training step of {MODEL}, against {'PEFT' if lora else 'transformers'}",
        "Trained",
        "Tokens",
        "Hearth ms",
        "Speed-up over eager",
        "Speed-up over torch.compile",
        "Time ÷ the products' time",
        "Peak MiB",
        "Peak ÷ eager's",
        "Peak ÷ torch.compile's",
    )
    with model_folder(setup) as folder:
        for tokens in (2048, 512):
            compare_steps(setup, folder, setup.size(tokens), lora, table)


def lora_steps(setup: Setup) -> None:
    steps(setup, lora=True)


def greedy_text(peer: Any, prompt: list[int], count: int, static: bool) -> list[int]:
    """A bare loop, which is faster than transformers' generate."""
    room = len(prompt) + count
    cache = transformers.StaticCache(peer.config, room) if static else None
    ids, text = torch.tensor([prompt], device=peer.device), []
    with torch.inference_mode():
        for _ in range(count):
            result = peer(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, ids = result.past_key_values, result.logits.argmax(-1)
            text.append(int(ids))
    return text


def tokens(setup: Setup) -> None:
    """A token's time is that of a longer text, less that of the prompt and the first token."""
    table = Table(
        f"A generated token of {MODEL}, against transformers",
        "Weights",
        "Prompt",
        "Hearth ms",
        "Speed-up",
        "Time ÷ that of reading the weights",
    )
    count = 3 if setup.quick else 64
    with model_folder(setup) as folder:
        peer = load_peer(setup, folder)
        models = {
            name: CausalLM(folder, dtype, str(setup.device))
            for name, dtype in [("fp32", torch.float32), ("bf16", torch.bfloat16)]
        }
    writers: dict[str, Callable[[list[int], int], list[int]]] = {
        **{name: partial(model.generate, stop_ids=[]) for name, model in models.items()},
        "dynamic cache": partial(greedy_text, peer, static=False),
        "static cache": partial(greedy_text, peer, static=True),
    }
    weights = torch.cat([weight.detach().flatten() for weight in peer.parameters()])
    for length in (16, setup.size(1024)):
        prompt = torch.randint(peer.config.vocab_size, (length,)).tolist()
        texts = [write(prompt, count) for write in writers.values()]
        if any(text != texts[0] for text in texts):
            raise AssertionError(f"the greedy texts differ: {texts}")
        runs: dict[str, Work] = {"read": weights.sum}
        for name, write in writers.items():
            runs[f"{name}, first"] = partial(write, prompt, 1)
            runs[name] = partial(write, prompt, 1 + count)
        t = setup.time(runs)
        each = {name: (t[name] - t[f"{name}, first"]) / count for name in writers}
        for name, share_of_bytes in [("fp32", 1), ("bf16", 0.5)]:
            faster = speedup(each | {"hearth": each[name]}, "dynamic cache", "static cache")
            table.row(name, length, each[name], faster, each[name] / (t["read"] * share_of_bytes))
