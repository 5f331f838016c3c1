"""Builds Hearth for one device, with the PyTorch of this Python."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.report import Deadline, Failure

MISSING_LIBRARIES = (
    "This needs hwloc, fmt, spdlog, nlohmann_json, zlib, zstd, ICU, fast_float, CLI11, "
    "GoogleTest and Boost.Context. "
    "docs/gpu-check.md shows how to bring them to a machine without a network."
)


def describe(device: str) -> tuple[str, list[str]]:
    """A description of the device, and what configures a build for it alone."""
    import torch

    arguments = [f"-DTorch_DIR={torch.utils.cmake_prefix_path}/Torch", "-DHEARTH_BUILD_TESTS=ON"]
    arguments += [f"-DPython3_EXECUTABLE={sys.executable}", "-DHEARTH_BUILD_PROGRAMS=ON"]
    if device == "cpu":
        return f"the CPU, PyTorch {torch.__version__}", [*arguments, "-DHEARTH_GPU=NONE"]
    if int(device.removeprefix("cuda:")) >= torch.cuda.device_count():
        sys.exit(
            f"gpu-check: this Python's PyTorch sees no GPU as {device}; "
            "--device cpu checks the CPU instead"
        )
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        backend, target = "HIP", card.gcnArchName.split(":")[0]
    else:
        backend, target = "CUDA", f"{card.major}{card.minor}-real"
    arguments += [f"-DHEARTH_GPU={backend}", f"-DHEARTH_GPU_ARCHITECTURES={target}"]
    return f"{card.name} ({target.removesuffix('-real')}), PyTorch {torch.__version__}", arguments


@dataclass(frozen=True)
class Build:
    folder: Path
    arguments: list[str] | None  # for CMake; None for a folder that is used as it is

    def ops(self, deadline: Deadline) -> None:
        """The library that Python loads. It needs nothing but LibTorch."""
        self.make(deadline, ["hearth_bridge"], ops_only=True)

    def make(self, deadline: Deadline, targets: list[str], ops_only: bool = False) -> None:
        if self.arguments is None:
            return
        # Going back to the ops alone would make Ninja forget the rest, and later build it again.
        whole = self.folder / ".configured-whole"
        ops_only = ops_only and not whole.exists()
        configure: list[object] = ["cmake", "-S", ROOT, "-B", self.folder, *self.arguments]
        if shutil.which("ninja") and not (self.folder / "CMakeCache.txt").exists():
            configure += ["-G", "Ninja"]
        try:
            deadline.run("Configuring", *configure, f"-DHEARTH_OPS_ONLY={ops_only}")
        except Failure as failure:
            whole.unlink(missing_ok=True)
            raise failure if ops_only else Failure(f"{failure}\n{MISSING_LIBRARIES}") from None
        if not ops_only:
            whole.touch()
        jobs = os.environ.get("HEARTH_JOBS", os.cpu_count())
        build = ["cmake", "--build", self.folder, "--parallel", jobs, "--target", *targets]
        deadline.run(f"Building {', '.join(targets)}", *build)
