"""Which of PyG's layers are patched. pyg_layers.py has their forwards."""

from collections.abc import Callable, Iterator
from typing import Any

import torch_geometric
from torch import nn
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCNConv,
    MessagePassing,
    SAGEConv,
    TransformerConv,
)

from hearth._patch import pyg_layers
from hearth._patch.forwards import Replacement
from hearth._patch.pyg_obstacles import layer_obstacle

LEAST_VERSION = (2, 7)


def _on(kind: type, op: str, forward: Callable[..., Any]) -> tuple[type, Replacement]:
    return kind, Replacement(f"{kind.__name__} on hearth.{op}", forward, layer_obstacle)


REPLACEMENTS = dict(
    [
        _on(GATConv, "gat_aggregate", pyg_layers.gat),
        _on(GATv2Conv, "gatv2_aggregate", pyg_layers.gatv2),
        _on(TransformerConv, "transformer_aggregate", pyg_layers.transformer),
        _on(SAGEConv, "neighbor_aggregate", pyg_layers.sage),
        _on(GCNConv, "gcn_aggregate", pyg_layers.gcn),
    ]
)


def examine(
    model: nn.Module, keep_logits: bool
) -> Iterator[tuple[str, nn.Module, Replacement | str]]:
    """Each graph layer, with its replacement or with the reason why it has none."""
    for name, module in model.named_modules():
        if isinstance(module, MessagePassing):
            yield name, module, _verdict(type(module))


def _verdict(kind: type) -> Replacement | str:
    known = next((base for base in kind.__mro__ if base in REPLACEMENTS), None)
    if known is None:
        return f"Hearth has no kernel for {kind.__name__}"
    if known is not kind:
        return f"{kind.__name__} is a subclass of {known.__name__}, and may compute something else"
    version = torch_geometric.__version__
    if tuple(map(int, version.split(".")[:2])) < LEAST_VERSION:
        return f"Hearth follows the layers of PyG 2.7, and this is PyG {version}"
    return REPLACEMENTS[kind]


def finish(model: nn.Module) -> list[str]:
    return []
