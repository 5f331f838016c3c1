"""The forwards of a language model's projections, norms, MLPs and loss on Hearth's kernels."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from hearth._language import (
    Activation,
    fused_rms_norm,
    gated_activation,
    gated_ffn,
    linear_cross_entropy,
    mixed_linear,
)
from hearth._patch.forwards import (
    MARK,
    bypass_obstacle,
    fall_back,
    input_obstacle,
    is_plain_tensor,
)

ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def linear_obstacle(layer: Any) -> str | None:
    return (
        None if is_plain_tensor(layer.weight) else f"its weight is a {type(layer.weight).__name__}"
    )


def linear(layer: Any, input: Tensor) -> Tensor:
    """Hearth's GEMM is for float32 on the CPU. Any other call is PyTorch's, at no loss."""
    is_ours = input.is_cpu and input.dtype == layer.weight.dtype == torch.float32
    if is_ours and not input_obstacle(layer, input) and not linear_obstacle(layer):
        return mixed_linear(input, layer.weight, layer.bias)
    return nn.Linear.forward(layer, input)


def norm(module: Any, hidden_states: Tensor) -> Tensor:
    if reason := input_obstacle(module, hidden_states) or linear_obstacle(module):
        return fall_back(module, reason, hidden_states)
    dtype = torch.promote_types(hidden_states.dtype, module.weight.dtype)
    return fused_rms_norm(hidden_states.to(dtype), module.weight.to(dtype), module.variance_epsilon)


def activation_obstacle(module: Any) -> str | None:
    if type(module.act_fn) not in ACTIVATIONS:
        return f"Hearth has no kernel for its activation, {type(module.act_fn).__name__}"
    return bypass_obstacle("act_fn", module.act_fn, type(module.act_fn))


def mlp(module: Any, x: Tensor) -> Tensor:
    if reason := input_obstacle(module, x) or activation_obstacle(module):
        return fall_back(module, reason, x)
    activation = ACTIVATIONS[type(module.act_fn)]
    gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    if not _fuses_projections(module, x):
        return down(gated_activation(torch.cat([gate(x), up(x)], -1), activation))
    b_gate_up = None if gate.bias is None else torch.cat([gate.bias, up.bias])
    w_gate_up = torch.cat([gate.weight, up.weight])
    return gated_ffn(
        x, w_gate_up, down.weight, activation=activation, b_gate_up=b_gate_up, b_down=down.bias
    )


def _fuses_projections(module: Any, x: Tensor) -> bool:
    """The fused op needs the two weights joined, which only many tokens repay."""
    width = x.size(-1)
    if torch.compiler.is_compiling() or x.numel() < 2 * width * width:
        return False
    names = "gate_proj", "up_proj", "down_proj"
    if any(bypass_obstacle(name, getattr(module, name), nn.Linear) for name in names):
        return False
    return (module.gate_proj.bias is None) == (module.up_proj.bias is None)


def loss_obstacle(model: Any) -> str | None:
    if model.loss_function is not ForCausalLMLoss:
        return "it has a loss_function of its own"
    return bypass_obstacle("lm_head", model.lm_head, nn.Linear)


def causal_lm(model: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1:
        kwargs = dict(input_ids=args[0], **kwargs)
    elif args:
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        kwargs = dict(**dict(zip(names, args, strict=False)), **kwargs)
    if not model.training or kwargs.get("labels") is None or MARK not in model.__dict__:
        return type(model).forward(model, **kwargs)
    reason = loss_obstacle(model) or input_obstacle(model, model.lm_head.weight)
    if reason := reason or _arguments_obstacle(model, kwargs):
        return fall_back(model, reason, **kwargs)
    for_head = "labels", "logits_to_keep", "return_dict"
    outputs = model.model(**{name: each for name, each in kwargs.items() if name not in for_head})
    loss = _shifted_loss(model.lm_head, outputs.last_hidden_state, **kwargs)
    others = {name: each for name, each in outputs.items() if name != "last_hidden_state"}
    return CausalLMOutputWithPast(loss=loss, **others)


def _arguments_obstacle(model: Any, kwargs: dict[str, Any]) -> str | None:
    kept = kwargs.get("logits_to_keep", 0)
    if isinstance(kept, Tensor) or kept != 0:
        return "it was given logits_to_keep"
    if kwargs.get("return_dict") is False or not model.config.return_dict:
        return "its tuple of results has a place for the logits"
    return None


def _shifted_loss(
    head: Any,
    hidden: Tensor,
    /,
    labels: Tensor,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    """What `ForCausalLMLoss` gives for the head's logits, from the same arguments."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = linear_cross_entropy(
        hidden.flatten(0, -2),
        head.weight,
        shift_labels.flatten().to(hidden.device),
        head.bias,
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    ).float()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch
