"""Finds the tile loads that block.

A global load blocks when its result is stored to shared memory with no matrix instruction between,
since the wave then has nothing to do while it waits. The result is followed through the registers,
along every branch of the loop that does all of its matrix instructions.
"""

import re
from collections.abc import Iterator

from tools.gpu_cost.disassembly import Instruction, Kind
from tools.gpu_cost.loops import FlowGraph, Loop

# For each register, the addresses of the loads that its value may come from.
Origins = dict[str, frozenset[int]]

REGISTER = re.compile(r"\b([Rva])(?:(\d+)\b|\[(\d+):(\d+)\])")
WRITES_NO_REGISTER = re.compile(r"ST[GL]?(\.|$)|LDGSTS|RET|\w+_store")


def is_matrix(instruction: Instruction) -> bool:
    return instruction.kind is Kind.MATRIX


def registers(operand: str, width: int = 1) -> list[str]:
    """NVIDIA names only the first of `width` registers, and AMD writes ranges."""
    names = []
    for file, single, first, last in REGISTER.findall(operand):
        start = int(single or first)
        names += [f"{file}{n}" for n in range(start, int(last) + 1 if last else start + width)]
    return names


def data_width(instruction: Instruction) -> int:
    name = instruction.name
    if name.startswith(("LDSM", "STSM")):
        return {".4": 4, ".2": 2}.get(name[-2:], 1)
    return 4 if ".128" in name else 2 if ".64" in name or ".WIDE" in name or name == "CS2R" else 1


def assignments(instruction: Instruction) -> Iterator[tuple[list[str], list[str]]]:
    """The registers written and read. An RDNA instruction may hold two operations."""
    for operation in instruction.operands.split("::"):
        written, _, read = re.sub(r"^P\w, ", "", operation).partition(",")
        yield registers(written, data_width(instruction)), registers(read)


def step(instruction: Instruction, origins: Origins, blocking: set[int]) -> None:
    if is_matrix(instruction):
        origins.clear()
    elif instruction.kind is Kind.SHARED_WRITE:
        for register in registers(instruction.operands.partition(",")[2], data_width(instruction)):
            blocking.update(origins.get(register, ()))
    elif not WRITES_NO_REGISTER.match(instruction.name):
        keeps_old_value = instruction.predicated or "d16" in instruction.name
        changes = {}
        for written, read in assignments(instruction):
            loads: frozenset[int] = frozenset()
            if instruction.kind is Kind.GLOBAL_LOAD:
                loads = frozenset([instruction.address])
            elif instruction.kind is not Kind.SHARED_READ:
                loads = loads.union(*(origins.get(register, ()) for register in read))
            for register in written:
                changes[register] = loads.union(
                    origins.get(register, ()) if keeps_old_value else ()
                )
        origins.update(changes)


def blocking_loads(graph: FlowGraph, loop: Loop) -> int:
    edges = graph.working_edges(loop, is_matrix)
    blocking: set[int] = set()
    on_entry: dict[int, Origins] = {loop.head: {}}
    waiting = {loop.head}
    while waiting:
        block = min(waiting)
        waiting.remove(block)
        origins = dict(on_entry[block])
        for instruction in graph.blocks[block]:
            if origins or instruction.kind is Kind.GLOBAL_LOAD:
                step(instruction, origins, blocking)
        for successor in edges[block]:
            known = on_entry.get(successor, {})
            merged = known | {
                register: loads.union(known.get(register, ()))
                for register, loads in origins.items()
                if loads
            }
            if on_entry.get(successor) != merged:
                on_entry[successor] = merged
                waiting.add(successor)
    return len(blocking)
