"""Loads Hearth's language models into Python's PyTorch, for the benchmarks and the tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.library import BUILD_DIR

torch.ops.load_library(str(BUILD_DIR / "lib" / "libhearth_models_bridge.so"))

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
REDUCTIONS = ("none", "mean", "sum")


class CausalLM:
    """hearth::models::CausalLM, from a Hugging Face folder. With dtype None it stays as stored."""

    def __init__(
        self, folder: Path, dtype: torch.dtype | None = torch.float32, device: str = "cpu"
    ) -> None:
        self.bridged: Any = torch.classes.hearth_models_bridge.CausalLM(str(folder), dtype, device)

    def parameters(self) -> dict[str, torch.Tensor]:
        return dict(self.bridged.parameters())

    def trainable_parameters(self) -> list[torch.Tensor]:
        return [p for p in self.parameters().values() if p.requires_grad]

    def train(self, on: bool = True) -> None:
        self.bridged.train(on)

    def set_checkpointing(self, on: bool = True) -> None:
        self.bridged.set_checkpointing(on)

    def set_ffn_recompute(self, on: bool = True) -> None:
        self.bridged.set_ffn_recompute(on)

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.bridged.logits(ids)
        return logits

    def loss(
        self,
        ids: torch.Tensor,
        targets: torch.Tensor,
        documents: torch.Tensor | None = None,
        reduction: str = "mean",
    ) -> torch.Tensor:
        """targets[b, i] follows ids[b, i]: they are not shifted."""
        loss: torch.Tensor = self.bridged.loss(ids, targets, documents, REDUCTIONS.index(reduction))
        return loss

    def cached_logits(self, pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The logits after each piece of a sequence, through one KV cache."""
        return list(self.bridged.cached_logits(list(pieces)))

    def generate(
        self,
        prompt: list[int],
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_ids: list[int] | None = None,
    ) -> list[int]:
        """With stop_ids=[] it always makes max_new_tokens."""
        sampling = (temperature, top_k, top_p, seed)
        return list(self.bridged.generate(prompt, max_new_tokens, *sampling, stop_ids))

    def add_lora(
        self,
        rank: int = 8,
        alpha: float = 8.0,
        dropout: float = 0.0,
        targets: Sequence[str] = PROJECTIONS,
    ) -> None:
        self.bridged.add_lora(rank, alpha, dropout, list(targets))

    def merge_lora(self) -> None:
        self.bridged.merge_lora()

    def load_lora(self, folder: Path) -> None:
        self.bridged.load_lora(str(folder))

    def save_lora(self, folder: Path) -> None:
        self.bridged.save_lora(str(folder))

    def save(
        self, folder: Path, dtype: torch.dtype = torch.float32, max_shard_bytes: int = 2**62
    ) -> None:
        self.bridged.save(str(folder), dtype, max_shard_bytes)
