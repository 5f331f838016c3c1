"""The figures that the emulator gives, through the OpTraffic tests in tests/emulator."""

import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

from tools.gpu_cost.disassembly import short_name
from tools.gpu_cost.figures import Figures, Measure
from tools.gpu_cost.toolchain import ROOT, run

CARDS = {"sm_90": "sm80", "gfx942": "cdna", "gfx1100": "rdna3"}
SECTOR_BYTES = 32
BUILD = Path(os.environ.get("HEARTH_BUILD_DIR") or ROOT / "build" / "cpu")


def build_tests() -> None:
    if (BUILD / ".configured").exists():
        run("cmake", "--build", BUILD, "--target", "hearth_tests", "-j", os.environ["HEARTH_JOBS"])
    else:
        run(ROOT / "dev", "build", "cpu")


def recorded(architecture: str) -> dict[str, str]:
    """The properties that the tests record on the card that stands for `architecture`."""
    with tempfile.TemporaryDirectory() as work:
        report = Path(work, "report.json")
        tests = f"--gtest_filter=OpTraffic.*/{CARDS[architecture]}"
        run(BUILD / "bin" / "hearth_tests", tests, f"--gtest_output=json:{report}")
        suites = json.loads(report.read_text())["testsuites"]
    fields = [field for suite in suites for test in suite["testsuite"] for field in test.items()]
    return {key: value for key, value in fields if "|" in key}


def kernel_figures(numbers: list[int]) -> Figures:
    threads, shared_bytes, loaded, load_sectors, stored, store_sectors, *banks = numbers
    read_cycles, read_phases, write_cycles, write_phases = banks
    ratios = {
        Measure.READ_CYCLES: (read_cycles, read_phases),
        Measure.WRITE_CYCLES: (write_cycles, write_phases),
        Measure.LOAD_SHARE: (100 * loaded, SECTOR_BYTES * load_sectors),
        Measure.STORE_SHARE: (100 * stored, SECTOR_BYTES * store_sectors),
    }
    launch: Figures = {Measure.THREADS: threads, Measure.SHARED_BYTES: shared_bytes}
    return launch | {measure: a / b for measure, (a, b) in ratios.items() if b}


def tensor_figures(numbers: list[int], share: Measure) -> Figures:
    """Plain dereferences are unseen, so a tensor that was not all seen gets no other figure."""
    size, covered, moved, sectors = numbers
    figures = {Measure.SEEN: 100 * covered / size}
    if covered == size:
        figures |= {share: 100 * moved / (SECTOR_BYTES * sectors), Measure.PASSES: moved / size}
    return figures


def measure(properties: dict[str, str]) -> dict[str, Figures]:
    """A row for each kernel, for each "call: tensor", and for each call's passes in all."""
    rows: dict[str, Figures] = {}
    tensors: dict[str, list[Figures]] = defaultdict(list)
    blind_calls = set()  # One of their kernels moves memory that the emulator does not see.
    for key, value in properties.items():
        kind, call, name = key.split("|")
        numbers = [int(number) for number in value.split()]
        if kind == "kernel":
            figures = rows[f"{call}: {short_name(name)}"] = kernel_figures(numbers)
            if Measure.LOAD_SHARE not in figures:
                blind_calls.add(call)
        else:
            share = Measure.STORE_SHARE if kind == "stored" else Measure.LOAD_SHARE
            figures = rows[f"{call}: {name}"] = tensor_figures(numbers, share)
            tensors[call].append(figures)
    for call, each in tensors.items():
        reads = any(Measure.LOAD_SHARE in figures for figures in each)
        if reads and call not in blind_calls and all(Measure.PASSES in f for f in each):
            rows[call] = {Measure.PASSES: sum(figures[Measure.PASSES] for figures in each)}
    return rows
