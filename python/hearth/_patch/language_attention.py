"""Hearth's attention as one of `transformers`' attention functions.

An attention module picks its function by a name in its config. Only these modules get a config
with Hearth's name. The model keeps its own, so it makes the masks for SDPA and saves as before.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hearth._attention import sparse_attention
from hearth._mask import AttentionMask
from hearth._patch.forwards import input_obstacle, warn_of

NAME = "hearth"
CAUSAL = AttentionMask.causal("top_left")
EVERYTHING = AttentionMask()


def _has_stock_sdpa() -> bool:
    return ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward


class AttentionConfig:
    """A view of a config, which names Hearth's function for as long as that names SDPA."""

    def __init__(self, original: Any) -> None:
        vars(self)["original"] = original

    @property
    def _attn_implementation(self) -> str:
        name: str = self.original._attn_implementation
        return NAME if name == "sdpa" and _has_stock_sdpa() else name

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):  # Asked for by pickle and deepcopy.
            raise AttributeError(name)
        return getattr(self.original, name)


def attention_obstacle(module: Any) -> str | None:
    name = module.config._attn_implementation
    if name == "sdpa":
        return None if _has_stock_sdpa() else "the attention function 'sdpa' was replaced"
    return f"the model's attn_implementation is {name!r}, and Hearth stands in for 'sdpa' alone"


def attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The module's own forward calls `attend`."""
    return type(module).forward(module, *args, **kwargs)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    reason = input_obstacle(module, query)
    for option in ("softcap", "position_bias", "output_attentions"):
        if kwargs.get(option) is not None and kwargs[option] is not False:
            reason = f"it was given {option}"
    if reason:
        warn_of(module, reason)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, **options, **kwargs
        )
    mask: AttentionMask | Tensor = EVERYTHING
    bias = None
    if attention_mask is None:
        if (module.is_causal if is_causal is None else is_causal) and query.size(2) > 1:
            mask = CAUSAL
    elif attention_mask.dtype == torch.bool:
        mask = attention_mask
    else:
        bias = attention_mask
    out = sparse_attention(query, key, value, mask, bias=bias, scale=scaling, dropout_p=dropout)
    return out.transpose(1, 2), None


AttentionInterface.register(NAME, attend)
