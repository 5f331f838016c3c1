"""Loads libhearth_ops, but only beside the PyTorch that it was built for."""

from pathlib import Path
from typing import Any

import torch

from hearth import _build

HOW_TO_REBUILD = (
    "Build it again for this PyTorch:\n"
    "    pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps SOURCE\n"
    "where SOURCE is Hearth's checkout, its git URL or its sdist."
)

# LibTorch has no stable ABI, so with another version the library could crash as it loads.
if str(torch.__version__) != _build.TORCH_VERSION:
    raise ImportError(
        f"Hearth was built for PyTorch {_build.TORCH_VERSION}, "
        f"but this is PyTorch {torch.__version__}. {HOW_TO_REBUILD}"
    )
try:
    torch.ops.load_library(str(Path(_build.__file__).with_name(_build.LIBRARY)))
except OSError as error:
    raise ImportError(
        f"Hearth's library does not load beside this build of PyTorch {torch.__version__}: "
        f"{error.__cause__ or error}. {HOW_TO_REBUILD}"
    ) from None

ops: Any = torch.ops.hearth

# PyTorch calls AMD's cards "cuda" too.
DEVICES_WITH_KERNELS = ("cpu",) if _build.GPU_BACKEND == "NONE" else ("cpu", "cuda")
