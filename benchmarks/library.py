"""Loads Hearth into Python's PyTorch, for the benchmarks and the parity tests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
BUILD_DIR = Path(os.environ.get("HEARTH_BUILD_DIR") or ROOT / "build" / "cpu")
DATA_DIR = Path(os.environ.get("HEARTH_DATA_DIR") or ROOT.parent / "shared" / "data")

# The bridge links libhearth_ops, and adds the C++ modules as torch.classes.hearth_bridge.
torch.ops.load_library(str(BUILD_DIR / "lib" / "libhearth_bridge.so"))
ops: Any = torch.ops.hearth
bridge: Any = torch.classes.hearth_bridge

LOOP_FILLS = ("mean", "add", "min", "max", "mul")


@contextmanager
def forced_path(path: str) -> Iterator[None]:
    previous = ops.force_path(path)
    try:
        yield
    finally:
        ops.force_path(previous)


def copy_weights(module: Any, peer: torch.nn.Module) -> Any:
    """Gives a bridged module the peer's weights, type, device and mode."""
    theirs = dict(peer.named_parameters())
    module.to(next(iter(theirs.values())))
    module.train(peer.training)
    ours = module.parameters()
    shapes = [{name: p.shape for name, p in group.items()} for group in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise AssertionError(f"the parameters differ: {shapes[0]} against {shapes[1]}")
    with torch.no_grad():
        for name, parameter in ours.items():
            parameter.copy_(theirs[name])
    return module


def gat_conv_like(peer: Any, add_self_loops: bool | None = None) -> Any:
    """Hearth's GATConv with the options and weights of PyG's."""
    channels = peer.in_channels
    fill = peer.fill_value
    module = bridge.GATConv(
        [channels] if isinstance(channels, int) else list(channels),
        peer.out_channels,
        peer.heads,
        peer.concat,
        peer.negative_slope,
        peer.dropout,
        peer.add_self_loops if add_self_loops is None else add_self_loops,
        peer.edge_dim,
        LOOP_FILLS.index(fill) if isinstance(fill, str) else fill,
        peer.bias is not None,
        peer.residual,
    )
    return copy_weights(module, peer)
