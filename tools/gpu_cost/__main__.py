"""Counts what each GPU kernel costs, from its machine code and in the emulator. Needs no GPU."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tools.gpu_cost import machine_code, toolchain, traffic
from tools.gpu_cost.disassembly import read_kernels
from tools.gpu_cost.figures import Figures, Measure, Results
from tools.gpu_cost.report import table
from tools.gpu_cost.targets import ARCHITECTURES, CODE_TARGETS, TRAFFIC_TARGETS, verdicts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev gpu-cost", description=__doc__)
    add = parser.add_argument
    add(
        "name", nargs="?", default="", help="only the machine code of kernels with this in the name"
    )
    add("--target", action="append", choices=ARCHITECTURES, help="only this one; may be repeated")
    add("--only", choices=("code", "emulator"), help="only this source of figures")
    add("--all", action="store_true", help="list every kernel, and not only the main ones")
    add(
        "--check", action="store_true", help="fail if a main kernel misses a target or is not found"
    )
    origin = parser.add_mutually_exclusive_group().add_argument
    origin("--from-build", action="store_true", help="read build/cuda and build/hip as they are")
    origin(
        "--kernels",
        type=Path,
        default=toolchain.ROOT / "kernels",
        metavar="FOLDER",
        help="compile another checkout's kernels; needs a name or --only code",
    )
    arguments = parser.parse_args()
    if arguments.name and arguments.only == "emulator":
        parser.error("a name selects machine code, so it cannot go with --only emulator")
    if arguments.name:
        arguments.only = "code"
    if not arguments.kernels.is_dir():
        parser.error(f"--kernels: there is no folder {arguments.kernels}")
    if arguments.kernels != parser.get_default("kernels") and arguments.only != "code":
        parser.error("the emulator runs this checkout's kernels, so --kernels needs --only code")
    return arguments


def measure_unit(
    source: Path | None, kernels: Path, architecture: str, wanted: str
) -> dict[str, Figures]:
    """Without a source, the unit is the built library."""
    if source is None:
        text = toolchain.built(architecture)
    else:
        text = toolchain.compiled(source, kernels, architecture)
    return {kernel.name: machine_code.measure(kernel) for kernel in read_kernels(text, wanted)}


def measure_code(arguments: argparse.Namespace, architectures: list[str]) -> Results:
    kernels, wanted = arguments.kernels.resolve(), arguments.name
    sources = [None] if arguments.from_build else toolchain.sources_for(wanted, kernels)
    results: Results = {architecture: {} for architecture in architectures}
    with ProcessPoolExecutor(int(os.environ["HEARTH_JOBS"])) as pool:
        jobs = [
            (architecture, pool.submit(measure_unit, source, kernels, architecture, wanted))
            for source in sources
            for architecture in architectures
        ]
        for architecture, job in jobs:
            results[architecture] |= job.result()
    if not any(results.values()):
        raise toolchain.ToolError(f'no kernel has "{wanted}" in its name; --all lists them')
    return results


def report(arguments: argparse.Namespace) -> list[str | None]:
    """Prints the tables, and returns the verdict of each check."""
    architectures = arguments.target or list(ARCHITECTURES)
    checks: list[str | None] = []
    if arguments.only != "emulator":
        code = measure_code(arguments, architectures)
        main_kernels = {name for target in CODE_TARGETS for name in target.subjects}
        every = arguments.all or bool(arguments.name)
        print(table(code, "Kernel", lambda name, _: every or name in main_kernels), flush=True)
        checks += verdicts(code, CODE_TARGETS, arguments.name)
    if arguments.only != "code":
        traffic.build_tests()
        moved = {each: traffic.measure(traffic.recorded(each)) for each in architectures}
        by_card = {traffic.CARDS[each]: rows for each, rows in moved.items()}
        main_tensors = {name for target in TRAFFIC_TARGETS for name in target.subjects}

        def shows_tensor(name: str, row: Figures) -> bool:
            return Measure.THREADS not in row and (arguments.all or name in main_tensors)

        def shows_kernel(_: str, row: Figures) -> bool:
            return Measure.THREADS in row and (arguments.all or row[Measure.SHARED_BYTES] > 0)

        print(table(by_card, "Call and kernel", shows_kernel))
        print(table(by_card, "Call and tensor", shows_tensor))
        checks += verdicts(moved, TRAFFIC_TARGETS)
    return checks


def main() -> None:
    arguments = parse_arguments()
    try:
        checks = report(arguments)
    except toolchain.ToolError as error:
        sys.exit(f"gpu-cost: {error}")
    misses = [check for check in checks if check]
    for miss in dict.fromkeys(misses):
        print(miss, file=sys.stderr)
    summary = f"gpu-cost: {len(checks) - len(misses)} of {len(checks)} checks passed"
    if arguments.check and misses:
        sys.exit(summary)
    print(summary, file=sys.stderr)


if __name__ == "__main__":
    main()
