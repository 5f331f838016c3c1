"""Attention masks. They only list their rules, and the library checks and plans them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from hearth._library import ops

Alignment = Literal["bottom_right", "top_left"]
Border = Literal["clip", "shift"]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# The codes of src/ops/attention/encoded_mask.cpp.
WINDOW, DILATED, STRIDED, GLOBAL_TOKENS, DOCUMENTS, KEY_PADDING, BLOCKS, AND, OR = range(9)
NEIGHBORHOOD = 9
NO_BOUND = 2**62


class AttentionMask:
    """Which keys each query sees. Masks combine with `&` and `|`.

    Below, `p` is a query's position among the keys, and `j` a key. A mask is a rule, and fits any
    lengths that its own tensors allow. It copies its tensors, and never changes.
    """

    def __init__(self, keep: Tensor | None = None) -> None:
        """`keep` is bool: [Lq, Lk], or [B, H, Lq, Lk] where any of the first three may be 1.

        Without it, the mask keeps everything.
        """
        self._steps: tuple[int, ...] = (WINDOW, NO_BOUND, NO_BOUND, 0)
        self._tensors: tuple[Tensor, ...] = ()
        if keep is not None:
            self._set((BLOCKS, 1), (_copy_of("keep", keep),))

    def _set(self, steps: tuple[int, ...], tensors: tuple[Tensor, ...] = ()) -> AttentionMask:
        if not torch.compiler.is_compiling():
            steps = tuple(map(_whole_number, steps))
            ops._mask_declare(steps, tensors)
        self._steps, self._tensors = steps, tensors
        return self

    @staticmethod
    def causal(alignment: Alignment = "bottom_right") -> AttentionMask:
        """j <= p."""
        return AttentionMask.window(None, 0, alignment)

    @staticmethod
    def window(
        left: int | None, right: int | None, alignment: Alignment = "bottom_right"
    ) -> AttentionMask:
        """p - left <= j <= p + right, where None means no bound.

        At the bottom right, the last query is at the last key, as when decoding. At the top left,
        the first query is at the first key, as with PyTorch's `is_causal`.
        """
        if alignment not in ("bottom_right", "top_left"):
            raise ValueError(
                f"AttentionMask: alignment is {alignment!r}; expected 'bottom_right' or 'top_left'"
            )
        bounds = [NO_BOUND if bound is None else bound for bound in (left, right)]
        return AttentionMask()._set((WINDOW, *bounds, int(alignment == "top_left")))

    @staticmethod
    def dilated(step: int) -> AttentionMask:
        """p - j is a multiple of `step`."""
        return AttentionMask()._set((DILATED, step))

    @staticmethod
    def strided(stride: int, width: int = 1) -> AttentionMask:
        """The last `width` keys of every `stride`, for all queries."""
        return AttentionMask()._set((STRIDED, stride, width))

    @staticmethod
    def neighborhood_2d(
        grid_width: int, window_height: int, window_width: int, border: Border = "clip"
    ) -> AttentionMask:
        """A query sees the `window_height` by `window_width` cells around its own.

        The tokens are the cells of a grid, row by row, as an image's patches are. Near an edge
        the rectangle is cut off, or with "shift" moved inwards, as in NATTEN. The window's sizes
        must be odd, the keys must fill whole rows, and there must be no more queries than keys.
        """
        if border not in ("clip", "shift"):
            raise ValueError(f"AttentionMask: border is {border!r}; expected 'clip' or 'shift'")
        steps = (NEIGHBORHOOD, grid_width, window_height, window_width, int(border == "shift"))
        return AttentionMask()._set(steps)

    @staticmethod
    def global_tokens(positions: Sequence[int] | Tensor) -> AttentionMask:
        """The tokens at these positions see all keys, and all queries see them."""
        if isinstance(positions, Tensor):
            positions = positions.tolist()
        return AttentionMask()._set((GLOBAL_TOKENS, len(positions), *positions))

    @staticmethod
    def documents(ids: Tensor) -> AttentionMask:
        """p and j have the same id. `ids` holds integers: [Lk] or [B, Lk]."""
        return AttentionMask()._set((DOCUMENTS,), (_copy_of("ids", ids),))

    @staticmethod
    def key_padding(lengths: Tensor) -> AttentionMask:
        """j < lengths[b]. `lengths` holds integers: [B]."""
        return AttentionMask()._set((KEY_PADDING,), (_copy_of("lengths", lengths),))

    @staticmethod
    def blocks(layout: Tensor, size: int) -> AttentionMask:
        """Like a mask from a tensor, where each entry stands for a square of `size` by `size`."""
        return AttentionMask()._set((BLOCKS, size), (_copy_of("layout", layout),))

    @staticmethod
    def from_mask_mod(
        mask_mod: MaskMod,
        batch: int | None,
        heads: int | None,
        q_len: int,
        k_len: int,
        device: torch.device | str = "cpu",
    ) -> AttentionMask:
        """Evaluates FlexAttention's `mask_mod(b, h, q_index, k_index)` once, for these sizes.

        As in `create_block_mask`, None says that the mask is the same for all samples or heads.
        """
        keep = create_mask(mask_mod, batch, heads, q_len, k_len, device)
        return AttentionMask()._set((BLOCKS, 1), (keep,))

    def __and__(self, other: AttentionMask) -> AttentionMask:
        return self._joined(other, AND)

    def __or__(self, other: AttentionMask) -> AttentionMask:
        return self._joined(other, OR)

    def __bool__(self) -> bool:
        raise TypeError("AttentionMask: a mask has no truth value; combine masks with & and |")

    def _joined(self, other: object, code: int) -> AttentionMask:
        if not isinstance(other, AttentionMask):
            raise TypeError(
                f"AttentionMask: cannot combine with a {type(other).__name__}; make that a mask "
                "first, with AttentionMask(tensor) or AttentionMask.from_mask_mod"
            )
        steps = (*self._steps, *other._steps, code)
        return AttentionMask()._set(steps, self._tensors + other._tensors)

    def density(self, q_len: int, k_len: int) -> float:
        """The share of entries kept, from 0 to 1."""
        return ops._mask_density(self._steps, self._tensors, q_len, k_len)

    def picture(self, q_len: int, k_len: int, size: int = 32) -> str:
        """The density, and a drawing of the first head, at most `size` characters a side."""
        return ops._mask_picture(self._steps, self._tensors, q_len, k_len, size)

    def to_dense(self, q_len: int, k_len: int) -> Tensor:
        """Bool [B, H, q_len, k_len] on the CPU, with 1 where B or H makes no difference."""
        return ops._mask_array(self._steps, self._tensors, q_len, k_len)


def _whole_number(value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"AttentionMask: {value!r} is no size or position; expected an integer")
    return operator.index(value)


def _copy_of(name: str, tensor: object) -> Tensor:
    """What `expand` made stays as small as it was."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"AttentionMask: {name} is a {type(tensor).__name__}; expected a tensor")
    distinct = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    return tensor[distinct].clone().expand_as(tensor)
