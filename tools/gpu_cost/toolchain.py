"""Disassembles the kernels, compiled here or by the GPU builds. gpu_cost.sh finds the tools."""

import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from tools import split_bundles

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


class ToolError(Exception):
    """A program failed, or its input is missing."""


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    if done.returncode != 0:
        raise ToolError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}".rstrip())
    return done.stdout


def is_nvidia(architecture: str) -> bool:
    return architecture.startswith("sm_")


def cuda_tool(name: str) -> Path:
    return Path(os.environ["HEARTH_CUDA_ROOT"], "bin", name)


def hip_tool(name: str) -> Path:
    return Path(os.environ["HEARTH_HIP_COMPILER"]).with_name(name)


def compiler(architecture: str) -> list[str]:
    """The flags of kernels/CMakeLists.txt in a release build, for the device's code alone."""
    flags = ["-std=c++20", "-O3", "-DNDEBUG"]
    if is_nvidia(architecture):
        host = f"-ccbin={cuda_tool('x86_64-conda-linux-gnu-c++')}"
        return [str(cuda_tool("nvcc")), host, *flags, f"-arch={architecture}", "-cubin"]
    flags += shlex.split(os.environ["HEARTH_HIP_FLAGS"])
    device = [f"--offload-arch={architecture}", "--offload-device-only", "--no-gpu-bundle-output"]
    return [str(hip_tool("clang++")), "-x", "hip", *flags, *device, "-c"]


def disassemble(binary: Path, architecture: str) -> str:
    if is_nvidia(architecture):
        dump = ["--gpu-architecture", architecture, "--dump-resource-usage", "--dump-sass"]
        return run(cuda_tool("cuobjdump"), *dump, binary)
    notes = run(hip_tool("llvm-readelf"), "--notes", binary)
    return notes + run(hip_tool("llvm-objdump"), "--disassemble", binary)


def text_with_headers(source: Path, kernels: Path) -> str:
    texts, waiting = {}, [source]
    while waiting:
        file = waiting.pop()
        if file not in texts and file.exists():
            texts[file] = file.read_text()
            for name in INCLUDE.findall(texts[file]):
                waiting += [(folder / name).resolve() for folder in (file.parent, kernels)]
    return "".join(texts.values())


def sources_for(wanted: str, kernels: Path) -> list[Path]:
    """Those that can hold a kernel with `wanted` in its name, since they spell out its words."""
    words = re.findall(r"[A-Z]\w+", wanted.partition("<")[0])
    family = kernels / wanted.partition("::")[0]
    sources = sorted((family if "::" in wanted and family.is_dir() else kernels).rglob("*.cu"))
    return [s for s in sources if all(word in text_with_headers(s, kernels) for word in words)]


def compiled(source: Path, kernels: Path, architecture: str) -> str:
    """The disassembly of one source, which is cached by its content and its compiler's version."""
    command = compiler(architecture)
    inputs = [*command, run(command[0], "--version"), text_with_headers(source, kernels)]
    cache = Path(os.environ["HEARTH_CACHE_DIR"], "gpu-cost")
    cached = cache / hashlib.sha256("\n".join(inputs).encode()).hexdigest()
    if not cached.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            binary, text = Path(work, "binary"), Path(work, "text")
            run(*command, f"-I{kernels}", source, "-o", binary)
            text.write_text(disassemble(binary, architecture))
            text.replace(cached)
    return cached.read_text()


def built(architecture: str) -> str:
    """The disassembly of what the last CUDA or HIP build made."""
    build = "cuda" if is_nvidia(architecture) else "hip"
    library = ROOT / "build" / build / "lib" / "libhearth_ops.so"
    if not library.exists():
        raise ToolError(f"there is no {library}; run ./dev build {build}")
    return library_code(library, architecture)


def library_code(library: Path, architecture: str) -> str:
    if is_nvidia(architecture):
        return disassemble(library, architecture)
    with tempfile.TemporaryDirectory() as work:
        bundles = Path(work, "bundles")
        section = f"--dump-section=.hip_fatbin={bundles}"
        run(hip_tool("llvm-objcopy"), section, library, Path(work, "copy"))
        split_bundles.main(bundles, Path(work))
        objects = sorted(Path(work).glob(f"{architecture}.*.co"))
        return "".join(disassemble(each, architecture) for each in objects)
