"""Hearth's search for LibTorch, on a ROCm build of it and on a machine with no card."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.library import ROOT
from tools.cross.mock_rocm import add_fake_compiler, make_sdk, make_torch, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ROCm is for Linux")

# A library that calls HIP, as libhearth_ops does, and a program on top of it that does so too.
PROJECT = """cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
{find}
add_library(ops SHARED ops.cpp)
target_link_libraries(ops PUBLIC {target})
add_executable(app app.cpp)
target_link_libraries(app PRIVATE ops)
"""
OPS = """#ifdef USE_ROCM
extern "C" int hipInit(unsigned);
int start() { return hipInit(0); }
#else
int start() { return 0; }
#endif
"""
APP = """#include <cstdio>
extern "C" int hipInit(unsigned);
int start();
int main() {
#ifdef USE_ROCM
  hipInit(0);
#endif
  std::printf("C++%ld\\n", __cplusplus / 100 % 100);
  return start();
}
"""
FIND_TORCH = 'set(Caffe2_DIR "${Torch_DIR}/../Caffe2")\nfind_package(Torch REQUIRED)\n'
FIND_THROUGH_HEARTH = f'include("{ROOT}/cmake/HearthTorch.cmake")\nhearth_find_torch(${{GPU}})\n'


class Machine:
    def __init__(self, folder, holds_runtime=True):
        self.folder = folder
        configs = Path(torch.utils.cmake_prefix_path)
        make_sdk(folder / "rocm", configs)
        make_torch(folder / "torch", folder / "rocm", configs, holds_runtime)
        self.compiler = add_fake_compiler(folder / "rocm")
        write(folder / "project/ops.cpp", OPS)
        write(folder / "project/app.cpp", APP)

    def configure(self, find, target, gpu="AUTO", **variables):
        write(self.folder / "project/CMakeLists.txt", PROJECT.format(find=find, target=target))
        inherited = {name: value for name, value in os.environ.items() if "ROCM" not in name}
        variables = inherited | {"ROCM_PATH": str(self.folder / "rocm")} | variables
        command = ["cmake", "project", "--fresh", "-Bbuild", "-GNinja", f"-DGPU={gpu}"]
        command += [f"-DTorch_DIR={self.folder}/torch/share/cmake/Torch"]
        command += ["-DCMAKE_IGNORE_PATH=/opt/rocm", *self.compiler]
        return subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True, check=False
        )

    def run(self, configured):
        assert configured.returncode == 0, configured.stderr
        subprocess.run(["cmake", "--build", self.folder / "build"], check=True)
        return sorted(subprocess.check_output(self.folder / "build/app", text=True).splitlines())


def test_pytorchs_files_alone_have_the_faults(tmp_path):
    machine = Machine(tmp_path)
    assert "GPU arch" in machine.configure(FIND_TORCH, "torch").stderr
    said = machine.run(machine.configure(FIND_TORCH, "torch", PYTORCH_ROCM_ARCH="gfx942"))
    assert said == ["C++17", "runtime of the SDK", "runtime of the wheel"]


@pytest.mark.parametrize(("holds_runtime", "owner"), [(True, "wheel"), (False, "SDK")])
def test_with_no_card_it_keeps_cxx20_and_loads_one_runtime(tmp_path, holds_runtime, owner):
    machine = Machine(tmp_path, holds_runtime)
    said = machine.run(machine.configure(FIND_THROUGH_HEARTH, "hearth::torch"))
    assert said == ["C++20", f"runtime of the {owner}"]


@pytest.mark.parametrize(
    "find",
    [FIND_TORCH + FIND_THROUGH_HEARTH, FIND_THROUGH_HEARTH + FIND_TORCH],
    ids=["before", "after"],
)
def test_a_project_may_find_libtorch_itself_too(tmp_path, find):
    machine = Machine(tmp_path)
    configured = machine.configure(
        find, "hearth::torch ${TORCH_LIBRARIES}", PYTORCH_ROCM_ARCH="gfx942"
    )
    assert machine.run(configured) == ["C++20", "runtime of the wheel"]


def test_without_an_sdk_it_builds_for_the_cpu_unless_hip_was_asked_for(tmp_path):
    machine = Machine(tmp_path)
    nowhere = {"ROCM_PATH": str(tmp_path / "nowhere")}
    configured = machine.configure(FIND_THROUGH_HEARTH, "hearth::torch", **nowhere)
    assert "the ROCm SDK was not found, so Hearth is built" in " ".join(configured.stderr.split())
    assert machine.run(configured) == ["C++20"]
    refused = machine.configure(FIND_THROUGH_HEARTH, "hearth::torch", "HIP", **nowhere)
    assert refused.returncode != 0
    assert "Set ROCM_PATH" in " ".join(refused.stderr.split())


def test_linking_the_sdks_runtime_too_loads_no_second_one(tmp_path):
    machine = Machine(tmp_path)
    configured = machine.configure(FIND_THROUGH_HEARTH, "hip::amdhip64 hearth::torch")
    assert machine.run(configured) == ["C++20", "runtime of the wheel"]


def test_an_empty_list_of_cards_is_none(tmp_path):
    configured = Machine(tmp_path).configure(
        FIND_THROUGH_HEARTH, "hearth::torch", PYTORCH_ROCM_ARCH=""
    )
    assert configured.returncode == 0, configured.stderr


def test_with_a_part_of_the_sdk_it_names_the_rest_and_builds_for_the_cpu(tmp_path):
    machine = Machine(tmp_path)
    for name in ("rocblas", "miopen"):
        shutil.rmtree(tmp_path / "rocm/lib/cmake" / name)
    configured = machine.configure(FIND_THROUGH_HEARTH, "hearth::torch")
    assert "lacks rocblas, miopen, so Hearth is built" in " ".join(configured.stderr.split())
    assert machine.run(configured) == ["C++20"]
