"""Reads the CPU kernels' machine code for Arm, and fails unless their hot loops use NEON well."""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

OBJDUMP = "aarch64-linux-gnu-objdump"
INSTRUCTION = re.compile(r"^\s*([0-9a-f]+):\t(\S+)\s*(.*)$", re.MULTILINE)
BRANCH = re.compile(r"b(\.\w+)?|[ct]bn?z")
FLOAT_ARITHMETIC = re.compile(r"f(ml[as]|mul|add|sub|n?madd|n?msub|max\w*|min\w*)")

# The families that multiply matrices in register tiles. Six rows of four vectors are 24
# accumulators, which 16 registers could not hold.
TILED_FAMILIES = ("attention", "product")
TILE_ACCUMULATORS = 24
# These functions hold the tiles. On the stack, an accumulator costs a load and a store each step.
TILE_FUNCTION = re.compile(r"gemm_microkernel<|::multiply(_copied_panel)?<float")
LEAST_VECTOR_SHARE = 0.75  # of the float arithmetic in a family's busiest loop


@dataclass(frozen=True)
class Loop:
    function: str
    code: list[tuple[str, str]]  # each instruction's name and operands

    def arithmetic(self) -> list[str]:
        """The operands of each instruction that computes with float32."""
        return [
            operands
            for name, operands in self.code
            if FLOAT_ARITHMETIC.fullmatch(name) and not operands.startswith("d")
        ]

    def vector_share(self) -> float:
        return sum(".4s" in operands for operands in self.arithmetic()) / len(self.arithmetic())

    def values_computed(self) -> int:
        return sum(4 if ".4s" in operands else 1 for operands in self.arithmetic())

    def accumulators(self) -> int:
        return len({operands.partition(".")[0] for name, operands in self.code if name == "fmla"})

    def vector_spills(self) -> int:
        return sum(
            name in ("str", "stp") and bool(re.match(r"q\d+.*\[sp", operands))
            for name, operands in self.code
        )


def innermost_loops(file: Path) -> Iterator[Loop]:
    """The code from the target of a backward branch to that branch, if it holds no other such."""
    command = [OBJDUMP, "--disassemble", "--demangle", "--no-show-raw-insn", str(file)]
    _, *pieces = re.split(r"\n[0-9a-f]+ <(.*)>:\n", subprocess.check_output(command, text=True))
    for function, text in zip(pieces[::2], pieces[1::2], strict=True):
        code = [(int(at, 16), name, operands) for at, name, operands in INSTRUCTION.findall(text)]
        previous_end = -1
        for address, name, operands in code:
            target = BRANCH.fullmatch(name) and re.search(r"([0-9a-f]+) <", operands)
            if not target or not code[0][0] <= (start := int(target[1], 16)) <= address:
                continue
            if start > previous_end:
                yield Loop(function, [each[1:] for each in code if start <= each[0] <= address])
            previous_end = address


def faults_of(family: str, loops: list[Loop]) -> Iterator[str]:
    busiest = max(loops, key=Loop.values_computed)
    share = busiest.vector_share()
    print(f"{family}: {share:.0%} of the arithmetic in its busiest loop is on vectors")
    if share < LEAST_VECTOR_SHARE:
        yield f"{family}: the busiest loop, in {busiest.function}, is not vectorised"
    if family not in TILED_FAMILIES:
        return
    tiles = [loop for loop in loops if TILE_FUNCTION.search(loop.function)]
    most = max((loop.accumulators() for loop in tiles), default=0)
    print(f"{family}: its largest tile has {most} accumulators")
    if most < TILE_ACCUMULATORS:
        yield f"{family}: no tile has {TILE_ACCUMULATORS} accumulators"
    for loop in tiles:
        if loop.accumulators() and loop.vector_spills():
            yield f"{family}: a tile in {loop.function} spills {loop.vector_spills()} vectors"


def main(objects: Path) -> None:
    files = {file.parent.name: file for file in sorted(objects.glob("*/cpu.cpp.o"))}
    faults = [f"{objects} lacks {family}" for family in TILED_FAMILIES if family not in files]
    for family, file in files.items():
        faults += faults_of(family, list(innermost_loops(file)))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
