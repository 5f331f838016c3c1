"""Builds Hearth for this machine's GPU, tests it and then times it, and writes a report.

It works offline, with the PyTorch of this Python, the vendor's compiler and CMake.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import ROOT, bundle
from benchmarks.gpu_check.build import Build, describe
from benchmarks.gpu_check.report import Report, on_signal
from benchmarks.gpu_check.stages import STAGES, Check

FOLDER = ROOT / "build" / "gpu-check"
STAGE_SECONDS = 450  # With the time to stop what is running, this is under eight minutes.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    add("--device", default="cuda:0", help="cuda:N (for ROCm too), or cpu")
    add("--report", type=Path, default=FOLDER / "report.md")
    add("--built", type=Path, help="use this build folder as it is")
    add("--quick", action="store_true", help="time tiny sizes, to try this command")
    add("--limit", type=float, default=STAGE_SECONDS, help="seconds after which a stage fails")
    add("--make-bundle", type=Path, metavar="FILE", help="only pack the libraries that it needs")
    add("--bundle", type=Path, metavar="FILE", help="take those libraries from such a file")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"unknown stage {unknown[0]}; expected {', '.join(STAGES)}")
    args.device = "cuda:0" if args.device == "cuda" else args.device
    if not re.fullmatch(r"cpu|cuda:\d+", args.device):
        parser.error(f"unknown device {args.device}; expected cuda:N or cpu")
    return args


def main() -> None:
    args = parse_arguments()
    data = Path(os.environ.get("HEARTH_DATA_DIR") or ROOT.parent / "shared" / "data").resolve()
    if args.make_bundle:
        bundle.pack(args.make_bundle, data)
        return
    report = Report(args.report, args.limit)  # first, so that no earlier verdict outlives an error
    if not importlib.util.find_spec("torch") or not shutil.which("cmake"):
        sys.exit(f"gpu-check: needs cmake on the PATH, and PyTorch in {sys.executable}")

    description, configure = describe(args.device)
    if args.bundle:
        configure += bundle.unpack(args.bundle, FOLDER / "bundle")
        data = data if data.is_dir() else FOLDER / "bundle" / "data"
    build = Build(args.built.resolve(), None) if args.built else Build(FOLDER, configure)
    os.environ |= {"HEARTH_BUILD_DIR": str(build.folder), "HEARTH_TEST_DEVICE": args.device}
    os.environ["PYTHONUNBUFFERED"] = "1"  # A stage that is stopped still shows what it found.

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    report.write(f"# Hearth on {description}")
    check = Check(args.device, build, data, args.quick)
    for name, stage in STAGES.items():
        if name in (args.stages or STAGES):
            report.stage(name, partial(stage, check))
    status = report.finish(STAGES)
    print(f"The report is in {report.path}")
    sys.exit(status)


if __name__ == "__main__":
    main()
