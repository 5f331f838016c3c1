"""Loads Hearth into Python's PyTorch, for the benchmarks and the parity tests."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
BUILD_DIR = Path(os.environ.get("HEARTH_BUILD_DIR") or ROOT / "build" / "cpu")
DATA_DIR = Path(os.environ.get("HEARTH_DATA_DIR") or ROOT.parent / "shared" / "data")

sys.path.insert(0, str(BUILD_DIR / "python"))  # The package of this build, and no installed one.
import hearth as hearth  # noqa: E402

# The bridge adds the C++ modules as torch.classes.hearth_bridge.
torch.ops.load_library(str(BUILD_DIR / "lib" / "libhearth_bridge.so"))
ops: Any = torch.ops.hearth
bridge: Any = torch.classes.hearth_bridge

LOOP_FILLS = ("mean", "add", "min", "max", "mul")
REDUCTIONS = ("sum", "mean", "max")
LAYER_OPTIONS = (
    *("add_self_loops", "beta", "concat", "dropout", "edge_dim", "fill_value", "heads", "improved"),
    *("negative_slope", "normalize", "out_channels", "project", "residual", "root_weight"),
    "share_weights",
)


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


def layer_like(peer: Any, **changed: object) -> Any:
    """Hearth's graph layer with the options and weights of PyG's."""
    settings = {name: getattr(peer, name) for name in LAYER_OPTIONS if hasattr(peer, name)}
    channels = peer.in_channels
    settings["in_channels"] = [channels] if isinstance(channels, int) else list(channels)
    settings["bias"] = any(
        name.endswith("bias") for name, _ in peer.named_parameters() if name != "lin.bias"
    )
    settings["aggr"] = REDUCTIONS.index(peer.aggr.replace("add", "sum"))
    settings["dropout"] = float(settings.get("dropout", 0))
    if isinstance(fill := settings.get("fill_value"), str):
        settings["fill_value"] = LOOP_FILLS.index(fill)
    return copy_weights(getattr(bridge, type(peer).__name__)(settings | changed), peer)
