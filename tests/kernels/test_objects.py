import subprocess
import sys

import pytest

from benchmarks.library import BUILD_DIR


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
def test_no_wide_instructions_can_reach_baseline_code():
    """The linker keeps one copy of an inline function, so each build's must have its own name."""
    objects = list(BUILD_DIR.glob("kernels/CMakeFiles/hearth_kernels_*.dir/**/*.cpp.o"))
    assert objects
    for file in objects:
        isa = str(file).split("hearth_kernels_")[-1].split(".")[0]
        symbols = subprocess.check_output(["nm", "-C", "-g", "--defined-only", file], text=True)
        functions = [line for line in symbols.splitlines() if line.split()[1] in "TW"]
        assert [line for line in functions if f"::{isa}::" not in line] == []
