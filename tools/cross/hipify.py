"""Makes a mock ROCm LibTorch and SDK with real headers: a wheel's, through its own hipify."""

import importlib
import re
import shutil
import sys
from pathlib import Path

from tools.cross.mock_rocm import make_sdk, make_torch, write

# The headers that PyTorch's own ROCm build translates.
TRANSLATED = ("aten/src/ATen/cuda/*", "c10/cuda/*", "torch/csrc/*")

# Debian's HIP headers are older than PyTorch needs. This is what it uses of later ones.
LATER_HIP = """
extern "C" hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned int flags = 0);
"""


def hipify(wheel: Path, include: Path) -> None:
    """hipify knows its files by their places in PyTorch's source, where ATen is in aten/src."""
    shutil.copytree(wheel / "torch/include", include)
    (include / "aten/src").mkdir(parents=True)
    (include / "ATen").rename(include / "aten/src/ATen")
    write(include / "c10/cuda/impl/cuda_cmake_macros.h", "#define C10_CUDA_BUILD_SHARED_LIBS\n")
    sys.path.append(str(wheel / "torch/utils"))  # The rest of that wheel is for another platform.
    importlib.import_module("hipify.hipify_python").hipify(
        str(include),
        output_directory=str(include),
        includes=[str(include / pattern) for pattern in TRANSLATED],
        show_progress=False,
    )
    (include / "aten/src/ATen").rename(include / "ATen")
    write(include / "ATen/hip/HIPConfig.h", "")  # The build writes it, with its optional libraries.


def rccl_header(nccl_header: Path) -> str:
    """Debian's RCCL is older than PyTorch accepts. RCCL's API is NCCL's, on HIP's streams."""
    text = re.sub(r"#include <cuda\w*\.h>", "", nccl_header.read_text())
    return "#include <hip/hip_runtime_api.h>\n" + text.replace("cudaStream_t", "hipStream_t")


def main(wheel: Path, rocm_headers: Path, nccl_header: Path, mock: Path) -> None:
    configs = wheel / "torch/share/cmake"
    hipify(wheel, mock / "torch/include")
    shutil.copytree(rocm_headers, mock / "rocm/include")
    runtime = mock / "rocm/include/hip/hip_runtime_api.h"
    write(runtime, f"#pragma once\n{runtime.read_text()}{LATER_HIP}")
    # Debian lacks this library, of which those headers use one type.
    write(mock / "rocm/include/hipblaslt/hipblaslt.h", "using hipblasLtHandle_t = void*;\n")
    write(mock / "rocm/include/rccl/rccl.h", rccl_header(nccl_header))
    make_sdk(mock / "rocm", configs)
    make_torch(mock / "torch", mock / "rocm", configs)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
