"""What keeps a PyG layer, or one call of it, from Hearth's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import Linear, SAGEConv, aggr

from hearth._patch.forwards import (
    bypass_obstacle,
    foreign_source,
    has_hooks,
    input_obstacle,
    is_plain_tensor,
)

REDUCTIONS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean", aggr.MaxAggregation: "max"}
STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
METHODS = ("message", "aggregate", "message_and_aggregate", "edge_update", "update")
# PyG generates these, and may set them on a layer itself.
GENERATED = ("propagate", "edge_updater")


def layer_obstacle(conv: Any) -> str | None:
    if conv.flow != "source_to_target":
        return f"its flow is {conv.flow}"
    reduction = REDUCTIONS.get(type(conv.aggr_module))
    if reduction is None or (reduction != "sum" and not isinstance(conv, SAGEConv)):
        return f"its aggr is {conv.aggr}"
    if conv.node_dim not in (0, -2):
        return f"its node_dim is {conv.node_dim}"
    if conv.explain:
        return "it is being explained"
    if has_hooks(conv.aggr_module):
        return "its aggr_module has a hook"
    for step in STEPS:
        for when in ("forward_pre", "forward"):
            if len(getattr(conv, f"_{step}_{when}_hooks")) > 0:
                return f"it has a hook on {step}"
    for method in METHODS:
        if method in conv.__dict__:
            return f"its {method} was replaced"
    if not torch.compiler.is_compiling():
        for method in (*METHODS, *GENERATED):
            if source := foreign_source(getattr(conv, method), type(conv)):
                return f"its {method} was replaced by {source}"
    for name, child in conv._modules.items():
        if child is None or name == "aggr_module" or is_lazy(child):
            continue
        if reason := bypass_obstacle(name, child, Linear):
            return reason
    return None


def is_lazy(child: nn.Module) -> bool:
    """Whether this projection makes its weight in its first call."""
    return type(child) is Linear and hasattr(child, "_hook")


def must_initialize(conv: nn.Module) -> bool:
    """A projection that the layer never calls stays lazy."""
    unused = "lin_skip" if not getattr(conv, "root_weight", True) else None
    return any(
        is_lazy(child)
        for name, child in conv._modules.items()
        if child is not None and name != unused
    )


def call_obstacle(
    conv: Any, sides: tuple[Tensor, Tensor | None], edge_index: object, size: Any = None
) -> str | None:
    for x in sides:
        if x is None:
            continue
        if reason := input_obstacle(conv, x):
            return reason
        if x.dim() != 2:
            return f"its input has {x.dim()} dimensions"
    is_plain = isinstance(edge_index, Tensor) and is_plain_tensor(edge_index)
    if not is_plain and not isinstance(edge_index, EdgeIndex):
        return "its graph is a sparse matrix, and no edge_index"
    if isinstance(edge_index, EdgeIndex) and sides[1] is None:
        return "its targets are known only to an EdgeIndex"
    if size is not None and (None in size or not _fits(size, sides)):
        return "its size is incomplete, or not that of its input"
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return "it is traced by TorchScript"
    return layer_obstacle(conv)


def _fits(size: tuple[int, int], sides: tuple[Tensor, Tensor | None]) -> bool:
    return all(x is None or x.size(0) == count for x, count in zip(sides, size, strict=True))
