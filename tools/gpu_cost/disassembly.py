"""Reads the text of cuobjdump, llvm-objdump and llvm-readelf."""

import re
import subprocess
from dataclasses import dataclass, field
from enum import Enum
from functools import cache


class Kind(Enum):
    """What an instruction does. Each value matches the names that NVIDIA and AMD give it."""

    MATRIX = r"HMMA|v_mfma|v_wmma"
    BARRIER = r"BAR|s_barrier"
    ASYNC_COPY = r"LDGSTS"
    GLOBAL_LOAD = r"LDG?(\.|$)|(global|buffer|flat)_load"
    GLOBAL_STORE = r"STG?(\.|$)|(global|buffer|flat)_store"
    SHARED_READ = r"LDS|ds_read|ds_load"
    SHARED_WRITE = r"STS|ds_write|ds_store"
    SHUFFLE = r"SHFL|ds_b?permute|ds_swizzle"
    EXPONENTIAL = r"MUFU\.EX2|v_exp_f32"
    MULTIPLY_ADD = r"FFMA|v_(dual_|pk_)?fmac?_f32"
    OTHER = ""


WIDTH_MARKS = {
    16: r"\.128|x4$|b128",
    12: r"x3$|b96",
    8: r"\.64|x2$|b64",
    2: r"\.[US]16|short|_[biu]16",
    1: r"\.[US]8|byte|_[biu]8",
}


@cache
def kind_of(name: str) -> Kind:
    return next(kind for kind in Kind if re.match(kind.value, name))


@dataclass(frozen=True, slots=True)
class Instruction:
    address: int
    name: str
    operands: str
    kind: Kind
    predicated: bool = False
    jumps_to: int | None = None
    falls_through: bool = True

    @property
    def lane_bytes(self) -> int:
        """What one lane moves in a load or a store."""
        return next((size for size, mark in WIDTH_MARKS.items() if re.search(mark, self.name)), 4)

    @property
    def ldmatrix_bytes(self) -> int:
        """For the whole warp, which reads one, two or four matrices of 128 bytes."""
        if not self.name.startswith("LDSM"):
            return 0
        return 128 * {".4": 4, ".2": 2}.get(self.name[-2:], 1)


@dataclass
class Kernel:
    name: str
    registers: int
    spilled_bytes: int
    code: list[Instruction] = field(repr=False)


NVIDIA_KERNEL = re.compile(r"^\s*Function : (\S+)$", re.MULTILINE)
NVIDIA_LINE = re.compile(r"^ +/\*([0-9a-f]+)\*/ +(@\S+ +)?([\w.]+) *([^;]*?) *;", re.MULTILINE)
NVIDIA_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")
AMD_KERNEL = re.compile(r"^[0-9a-f]+ <(\S+)>:$", re.MULTILINE)
AMD_LINE = re.compile(r"^\t(\w+) *([^/\n]*)// ([0-9A-F]+):", re.MULTILINE)
AMD_USAGE = re.compile(
    r"^    \.name: +(\S+).*?\.private_segment_fixed_size: +(\d+).*?\.vgpr_count: +(\d+)",
    re.MULTILINE | re.DOTALL,
)


def nvidia_code(text: str) -> list[Instruction]:
    code = []
    for address, predicate, name, operands in NVIDIA_LINE.findall(text):
        family = name.partition(".")[0]
        # BRA.DIV leaves for a slow copy of a shuffle, and only when the warp has diverged.
        jumps = family == "BRA" and ".DIV" not in name
        conditional = bool(predicate) or "," in operands or name.endswith((".DIV", ".CONV"))
        code.append(
            Instruction(
                int(address, 16),
                name,
                operands,
                kind_of(name),
                predicated=bool(predicate),
                jumps_to=int(operands.split()[-1], 16) if jumps else None,
                falls_through=conditional or family not in ("BRA", "EXIT", "RET"),
            )
        )
    return code


def amd_code(text: str) -> list[Instruction]:
    code: list[Instruction] = []
    for name, operands, at in AMD_LINE.findall(text):
        address, jumps_to = int(at, 16), None
        if name.startswith(("s_branch", "s_cbranch")):
            words = int.from_bytes(int(operands).to_bytes(2, "little"), "little", signed=True)
            jumps_to = address + 4 + 4 * words
        elif name == "s_setpc_b64":
            jumps_to = far_jump_target(code)
        falls_through = name not in ("s_branch", "s_setpc_b64", "s_endpgm")
        code.append(
            Instruction(
                address, name, operands.strip(), kind_of(name), False, jumps_to, falls_through
            )
        )
    return code


def far_jump_target(before: list[Instruction]) -> int | None:
    """A jump of more than 128 KiB reads the program counter, adds a distance and sets it."""
    recent = {instruction.name: instruction for instruction in before[-6:]}
    if not {"s_getpc_b64", "s_add_u32"} <= recent.keys():
        return None
    distance = int(recent["s_add_u32"].operands.split()[-1], 0)
    return (recent["s_getpc_b64"].address + 4 + distance) % 2**32


def short_name(name: str) -> str:
    """A kernel's type without the entry point round it, and without the project's namespaces."""
    if entry := re.fullmatch(r"void \S+?::entry<(.*?) ?>\(.*, long\)", name):
        name = entry[1]
    namespaces = r"hearth::kernels::(gpu::(device::|emulated_\w+::)?)?|\(anonymous namespace\)::"
    return re.sub(namespaces, "", name).strip()


def read_kernels(text: str, wanted: str = "") -> list[Kernel]:
    """`text` holds a disassembly and its resource usage. Names must contain `wanted`."""
    if NVIDIA_KERNEL.search(text):
        parts, read_code = NVIDIA_KERNEL.split(text), nvidia_code
        usage = {name: (registers, stack) for name, registers, stack in NVIDIA_USAGE.findall(text)}
    else:
        parts, read_code = AMD_KERNEL.split(text), amd_code
        usage = {name: (registers, stack) for name, stack, registers in AMD_USAGE.findall(text)}
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
    demangled = subprocess.check_output(["c++filt"], input="\n".join(usage), text=True)
    names = map(short_name, demangled.splitlines())
    return [
        Kernel(name, int(registers), int(stack), read_code(bodies[symbol]))
        for name, (symbol, (registers, stack)) in zip(names, usage.items(), strict=True)
        if wanted in name
    ]
