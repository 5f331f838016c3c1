"""Attention whose time and memory follow the entries that its mask keeps."""

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from hearth._library import ops
from hearth._mask import BLOCKS, AttentionMask, MaskMod


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask | Tensor | MaskMod | BlockMask | None = None,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`dropout(softmax(scale * q @ k.mT + bias)) @ v` over the keys that `mask` keeps.

    Args:
        q: [B, H, Lq, D]. The result has the same shape, and is zero for a query with no key.
        k: [B, Hkv, Lk, D], where Hkv divides H. Neighbouring query heads share a key head.
        v: Like `k`.
        mask: An `AttentionMask`, a bool tensor where true keeps, or FlexAttention's `mask_mod` or
            `BlockMask`. The last two are evaluated on each call, which
            `AttentionMask.from_mask_mod` avoids.
        bias: It broadcasts to [B, H, Lq, Lk], and may need a gradient.
        scale: By default 1 / sqrt(D).
        dropout_p: On the probabilities. Pass 0 for evaluation.
    """
    if isinstance(mask, Tensor):
        return ops._masked_attention(q, k, v, [BLOCKS, 1], [mask], bias, scale, dropout_p)
    rule = _as_rule(mask, q, k)
    return ops._masked_attention(q, k, v, rule._steps, rule._tensors, bias, scale, dropout_p)


def _as_rule(mask: object, q: Tensor, k: Tensor) -> AttentionMask:
    if mask is None:
        return AttentionMask()
    if isinstance(mask, AttentionMask):
        return mask
    if q.dim() != 4 or k.dim() != 4:
        return AttentionMask()  # The op names the fault.
    lengths = q.size(2), k.size(2)
    if isinstance(mask, BlockMask):
        return _from_block_mask(mask, q, *lengths)
    if not callable(mask):
        raise TypeError(
            f"sparse_attention: mask is a {type(mask).__name__}; expected an AttentionMask, a bool "
            "tensor, a mask_mod or a BlockMask"
        )
    return AttentionMask.from_mask_mod(mask, q.size(0), q.size(1), *lengths, q.device)


def _from_block_mask(mask: BlockMask, q: Tensor, q_len: int, k_len: int) -> AttentionMask:
    if tuple(mask.seq_lengths) != (q_len, k_len):
        raise ValueError(
            f"sparse_attention: the BlockMask is for the lengths {tuple(mask.seq_lengths)}; "
            f"expected {(q_len, k_len)}"
        )
    rows, columns = mask.BLOCK_SIZE
    if rows != columns:
        raise ValueError(
            f"sparse_attention: the BlockMask has blocks of {rows} x {columns}; expected squares, "
            "or pass its mask_mod"
        )
    within = AttentionMask.from_mask_mod(
        mask.mask_mod, q.size(0), q.size(1), q_len, k_len, q.device
    )
    return AttentionMask.blocks(mask.to_dense().bool(), rows) & within
