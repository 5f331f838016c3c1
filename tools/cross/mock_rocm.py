"""A ROCm PyTorch and a ROCm SDK in miniature, around the CMake files of a real PyTorch.

As in PyTorch's wheels up to ROCm 7.2, the wheel may hold the HIP runtime under the file name
libamdhip64.so while its SONAME stays that of the SDK's. Each runtime says when it is loaded.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

RUNTIME_SONAME = "libamdhip64.so.7"

RUNTIME = """#include <cstdio>
static const int loaded = std::puts("runtime of the %s");
extern "C" int hipInit(unsigned) { return 0; }
"""
USES_RUNTIME = 'extern "C" int hipInit(unsigned); int %s() { return hipInit(0); }'

HIP_TARGET = """if(NOT TARGET hip::amdhip64)
  add_library(hip::amdhip64 SHARED IMPORTED)
  set_target_properties(hip::amdhip64 PROPERTIES IMPORTED_LOCATION "{sdk}/lib/{soname}")
endif()
"""
# What the export of a ROCm build says of these targets, up to PyTorch 2.10.
TORCH_TARGETS = """if(TARGET torch)
  return()
endif()
foreach(name c10 c10_hip torch_hip torch)
  add_library(${name} SHARED IMPORTED)
  set_property(TARGET ${name} PROPERTY
               IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/../../../lib/lib${name}.so")
endforeach()
add_library(torch_library INTERFACE IMPORTED)
set_property(TARGET c10 PROPERTY INTERFACE_COMPILE_DEFINITIONS USE_DISTRIBUTED USE_C10D_GLOO)
set_property(TARGET c10_hip PROPERTY INTERFACE_LINK_LIBRARIES c10 hip::amdhip64)
set_property(TARGET torch_hip PROPERTY INTERFACE_LINK_LIBRARIES c10_hip hip::amdhip64)
set_property(TARGET torch_hip PROPERTY INTERFACE_COMPILE_OPTIONS
             -D__HIP_PLATFORM_AMD__=1 -DUSE_ROCM -DTORCH_HIP_VERSION=700 -std=c++17)
set_property(TARGET torch PROPERTY INTERFACE_LINK_LIBRARIES -Wl,--no-as-needed torch_hip)
"""


def write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def library(file: Path, code: str, *link: object, soname: str = "") -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    command = [
        os.environ.get("CXX", "c++"),
        "-shared",
        "-fPIC",
        f"-o{file}",
        "-xc++",
        "-",
        "-xnone",
    ]
    options = [f"-Wl,-soname,{soname or file.name},-rpath,$ORIGIN", *link]
    subprocess.run([*command, *map(str, options)], input=code, text=True, check=True)


def runtime_library(file: Path, owner: str, soname: str = "") -> None:
    """Its symbols have a version, as HIP's do."""
    versions = file.with_name("hip.map")
    write(versions, "hip_4.2 { global: hipInit; };")
    library(file, RUNTIME % owner, f"-Wl,--version-script={versions}", soname=soname)


def make_sdk(sdk: Path, real_configs: Path) -> None:
    """It has each package that PyTorch's files in `real_configs` look for."""
    runtime_library(sdk / "lib" / RUNTIME_SONAME, "SDK")
    search = (real_configs / "Caffe2/public/LoadHIP.cmake").read_text()
    for name in re.findall(r"find_package_and_print_version\(([a-z][\w-]+)", search):
        config = f'set({name}_INCLUDE_DIR "{sdk}/include")\nset({name}_VERSION 7.0)\n'
        config += HIP_TARGET.format(sdk=sdk, soname=RUNTIME_SONAME) if name == "hip" else ""
        write(sdk / "lib/cmake" / name / f"{name}-config.cmake", config)
    parts = {"MAJOR": 7, "MINOR": 0, "PATCH": 0}
    found = "set(HIP_FOUND TRUE)\nset(HIP_VERSION 7.0.0)\n"
    found += "".join(f"set(HIP_VERSION_{part} {n})\n" for part, n in parts.items())
    write(sdk / "lib/cmake/hip/FindHIP.cmake", found)
    version = "".join(f"#define ROCM_VERSION_{part} {n}\n" for part, n in parts.items())
    write(sdk / "include/rocm-core/rocm_version.h", version)


def add_fake_compiler(sdk: Path) -> list[str]:
    """Later versions of PyTorch enable HIP as a language. Returns what makes CMake trust this."""
    write(sdk / "lib/llvm/bin/clang++", "")
    language = "add_library(hip-lang::device INTERFACE IMPORTED)"
    write(sdk / "lib/cmake/hip-lang/hip-lang-config.cmake", language)
    values = {"ID_RUN": 1, "FORCED": 1, "ID": "Clang", "ROCM_ROOT": sdk}
    return [f"-DCMAKE_HIP_COMPILER_{name}={value}" for name, value in values.items()]


def make_torch(root: Path, sdk: Path, real_configs: Path, holds_runtime: bool = True) -> None:
    lib = root / "lib"
    (root / "include/torch/csrc/api/include").mkdir(parents=True, exist_ok=True)
    for name in ("c10", "torch_cpu", "torch"):
        library(lib / f"lib{name}.so", "")
    runtime = lib / "libamdhip64.so" if holds_runtime else sdk / "lib" / RUNTIME_SONAME
    if holds_runtime:
        runtime_library(runtime, "wheel")  # so that the others ask for it by its file's name
    for name in ("c10_hip", "torch_hip"):
        library(lib / f"lib{name}.so", USES_RUNTIME % name, runtime, f"-Wl,-rpath,{runtime.parent}")
    if holds_runtime:
        runtime_library(runtime, "wheel", soname=RUNTIME_SONAME)

    configs = root / "share/cmake"
    for name in ("Torch", "Caffe2"):
        shutil.copytree(real_configs / name, configs / name)
    write(configs / "Caffe2/Caffe2Targets.cmake", TORCH_TARGETS)
    # The build has written each of its options into this file, as a condition.
    config = configs / "Caffe2/Caffe2Config.cmake"
    text = re.sub(r"^if ?\((ON|OFF|1|0)\)", "if(OFF)", config.read_text(), flags=re.M)
    text = text.replace("public/protobuf.cmake", "public/utils.cmake")
    text = text.replace("if(NOT TARGET protobuf::libprotobuf)", "if(OFF)")
    text, count = re.subn(r"if\(OFF\)(\s*include\(.*LoadHIP)", r"if(ON)\1", text)
    assert count == 1
    config.write_text(text)
    config = configs / "Torch/TorchConfig.cmake"  # That of a CUDA build looks for its libraries.
    config.write_text(re.sub(r"if\((?:ON|1)\)(\s*if\(MSVC\))", r"if(OFF)\1", config.read_text()))
