"""Switches the modules of PyG and `transformers` models to Hearth's kernels."""

import sys
from importlib import import_module
from typing import Any

from torch import nn

from hearth._patch import forwards
from hearth._patch.report import PatchReport

# A model can hold a library's modules only if that is imported, so no other one is imported here.
PATCHERS = {"torch_geometric": "hearth._patch.pyg", "transformers": "hearth._patch.language_models"}


def patch(model: nn.Module, *, keep_logits: bool = False) -> PatchReport:
    """Switches `model` to Hearth's kernels, in place. Print the result to see what changed.

    This covers PyG's GATConv, GATv2Conv, TransformerConv, SAGEConv and GCNConv, and the attention,
    MLP, norms and loss of `transformers`' Llama, Mistral, Qwen2 and Qwen3. The `state_dict` and the
    results stay as they were, up to rounding and dropout's random draws. What Hearth cannot do
    exactly is left alone, and the report gives the reason.

    There is one exception: in training mode with labels, a language model returns no logits, since
    the fused loss never makes them. With `keep_logits` it does, and the loss stays the model's own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: the model is a {type(model).__name__}; expected a torch.nn.Module")
    unpatch(model)
    report = PatchReport()
    for patcher in _patchers():
        for name, module, verdict in patcher.examine(model, keep_logits):
            if isinstance(verdict, str):
                report.left[name] = verdict
            elif reason := _common_obstacle(module) or verdict.obstacle(module):
                report.left[name] = reason
            else:
                forwards.install(module, verdict)
                report.replaced[name] = verdict.description
        report.notes += patcher.finish(model)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, for `model` and all its submodules."""
    for module in model.modules():
        if forwards.MARK in vars(module):
            forwards.remove(module)
    for patcher in _patchers():
        patcher.finish(model)


def _patchers() -> list[Any]:
    return [import_module(ours) for library, ours in PATCHERS.items() if library in sys.modules]


def _common_obstacle(module: nn.Module) -> str | None:
    if forwards.has_foreign_forward(module) and not forwards.wraps_our_forward(module):
        return "it has a forward of its own, as Accelerate's hooks give it; patch before those"
    return forwards.class_obstacle(module)
