"""The parts of a language model beside attention: FFN, norms, rotary embedding and loss."""

from typing import Literal, NamedTuple

from torch import Tensor

from hearth._library import ops

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


def gated_ffn(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    norm_weight: Tensor | None = None,
    *,
    residual: bool = False,
    activation: Activation = "silu",
    eps: float = 1e-6,
    recompute: bool = False,
    b_gate_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> Tensor:
    """`(activation(n @ Wg.T) * (n @ Wu.T)) @ Wd.T`, plus `x` if `residual`.

    `x` and the result are [..., D]. `w_gate_up` is [2F, D] with the gate's rows first, and `w_down`
    is [D, F]. With `norm_weight`, n is the RMSNorm of `x`, and else `x` itself. `recompute` saves
    only the input for backward, which then repeats the first product.
    """
    options = residual, activation, eps, recompute, b_gate_up, b_down
    return ops.gated_ffn(x, w_gate_up, w_down, norm_weight, *options)


def gated_activation(gate_up: Tensor, activation: Activation = "silu") -> Tensor:
    """`activation(gate) * up`, where `gate_up` is [..., 2F] with the gate first."""
    return ops.gated_activation(gate_up, activation)


def fused_rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last dimension, in the type of `x`."""
    return ops.fused_rms_norm(x, weight, eps)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum. Backward reads the sum, so don't change it."""
    return ops.add_rms_norm(x, residual, weight, eps)


def mixed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as `F.linear`.

    Beside a float32 `x`, the weight and the bias may be stored in half precision. The product is
    then in float32, and no float32 copy of the weight is kept for backward.
    """
    return ops.mixed_linear(x, weight, bias)


class Llama3Scaling(NamedTuple):
    """Llama 3's stretching of the long wavelengths, for longer contexts."""

    factor: float = 8.0
    """The lowest frequencies are divided by this."""
    low_frequency_factor: float = 1.0
    """A pair that makes fewer turns than this within `original_context` is stretched fully."""
    high_frequency_factor: float = 4.0
    """A pair that makes more turns than this is left alone, and those in between are blended."""
    original_context: int = 8192
    """The length in tokens that the model was first trained on."""


def rotary_embedding(
    x: Tensor,
    pairs: Literal["neighbors", "halves"],
    *,
    base: float = 10000.0,
    scaling: Llama3Scaling | None = None,
    positions: Tensor | None = None,
    offset: int = 0,
    heads: int | None = None,
    frequencies: Tensor | None = None,
) -> Tensor:
    """Turns each pair of channels of `x` [B, L, H, D] by its frequency times the token's position.

    Args:
        pairs: Channels 2i and 2i + 1 as in the paper, or i and i + D / 2 as in `transformers`.
            Weights that were trained with one give a wrong model with the other.
        positions: int64, [L] or [B, L]. By default 0, 1, 2 and so on.
        offset: Added to each position. With a cache, this is the number of tokens that it holds.
        heads: Turns only the first so many heads, and copies the others.
        frequencies: Radians for each position, [D / 2] or fewer, in place of `base` and `scaling`.
    """
    if frequencies is None:
        factors = None if scaling is None else [float(each) for each in scaling]
        frequencies = ops._rotary_frequencies(x, base, factors)
    elif scaling is not None:
        raise ValueError("rotary_embedding: both frequencies and scaling were given")
    return ops.rotary_embedding(x, frequencies, pairs, positions, offset, heads)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["none", "mean", "sum"] = "mean",
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target)`, without the logits of all tokens at once.

    `x` is [..., D], `weight` [V, D] and `target` int64 [...]. Ignored tokens cost nothing, and
    neither does the gradient of a frozen weight.
    """
    options = ignore_index, label_smoothing, reduction
    return ops.linear_cross_entropy(x, weight, target, bias, *options)
