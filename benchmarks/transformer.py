"""train_lm's model in plain PyTorch, with the parameter names of Hearth's TransformerBlock."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.library import bridge, copy_weights

EPS = 1e-6


def plain_ffn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, norm_weight: Tensor) -> Tensor:
    n = F.rms_norm(x, norm_weight.shape, norm_weight, EPS)
    return x + F.linear(F.silu(F.linear(n, gate)) * F.linear(n, up), down)


def packed_ffn(x: Tensor, gate_up: Tensor, down: Tensor, norm_weight: Tensor) -> Tensor:
    gate, up = F.linear(F.rms_norm(x, norm_weight.shape, norm_weight, EPS), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


def window_mask(length: int, window: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


def rotate(x: Tensor) -> Tensor:
    length, width = x.shape[-2:]
    with x.device:
        angles = torch.arange(length).outer(10000 ** (torch.arange(0, width, 2) / -width))
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def linears(**shapes: tuple[int, int]) -> Any:
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.shape = (width, heads, hidden)
        self.norm_weight = nn.Parameter(torch.rand(width) + 0.5)
        self.attention = linears(in_proj=(width, 3 * width), out_proj=(width, width))
        self.ffn = linears(gate_up=(width, 2 * hidden), down=(hidden, width))
        self.ffn.norm_weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        packed = self.attention.in_proj(F.rms_norm(x, x.shape[-1:], self.norm_weight, EPS))
        q, k, v = packed.unflatten(2, (3, self.shape[1], -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, mask)
        x = x + self.attention.out_proj(mixed.transpose(1, 2).flatten(2))
        return packed_ffn(x, self.ffn.gate_up.weight, self.ffn.down.weight, self.ffn.norm_weight)


def block_like(peer: Block) -> Any:
    return copy_weights(bridge.TransformerBlock(*peer.shape), peer)
