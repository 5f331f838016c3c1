"""The flags of the CPU build, for the tools that compile its sources with Clang."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "cpu"
CLANG = "clang-22"  # Of clang-tidy's version. Only the conda environment has it.

# Built by a project of its own, so it takes the flags of another program.
BORROWED_FLAGS = {"tests/consumer/main.cpp": "examples/train_gat.cpp"}


class Unit(NamedTuple):
    file: str  # what the compiler is given: the source, or a file that includes its whole target
    command: tuple[str, ...]
    precompiled: str | None = None  # the header that the build precompiles for it


def compile_units() -> dict[str, Unit]:
    """How each source is compiled. Of several builds of one file, the last is the widest."""
    units: dict[str, Unit] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        sources = [file]
        if file.parent.name == "Unity":
            included = re.findall(r'#include "(.+)"', file.read_text())
            sources = [(file.parent / name).resolve() for name in included]
        words = shlex.split(entry["command"])
        flags = words[: words.index("-o")]
        precompiled = None
        if "-include" in flags:  # Clang cannot read what GCC made of it.
            precompiled = flags[flags.index("-include") + 1]
            del flags[flags.index("-include") : flags.index("-include") + 2]
        flags = [flag for flag in flags if not flag.startswith(("-Werror", "-fsanitize"))]
        unit = Unit(str(file.relative_to(ROOT)), tuple(flags), precompiled)
        units |= {str(s.relative_to(ROOT)): unit for s in sources if not s.is_relative_to(BUILD)}
    borrowed = {name: Unit(name, units[other].command) for name, other in BORROWED_FLAGS.items()}
    return units | borrowed


def standard_library(compiler: str) -> list[str]:
    """Points Clang at the headers of the compiler that builds the project."""

    def ask(flag: str) -> str:
        return subprocess.check_output([compiler, flag], text=True).strip()

    sysroot = ask("-print-sysroot")
    gcc = Path(ask("-print-libgcc-file-name")).parent
    return [f"--gcc-install-dir={gcc}", f"-idirafter{gcc}/include"] + (
        [f"--sysroot={sysroot}"] if sysroot else []
    )
