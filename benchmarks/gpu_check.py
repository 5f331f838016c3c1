"""Builds Hearth's kernels for this machine's GPU, tests and times them, and writes a report.

It works offline, with the PyTorch of this Python, the vendor's compiler and CMake.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUDGET_SECONDS = 570

# Each suite of ./dev bench, and the package that its peer needs.
SUITES = {"gat": "torch_geometric", "ffn": "torch", "attention": "torch"}

RUNTIME_TESTS = "*/gpu:HardwareManager.*:Autocast.*:TrainStep.*:GradScaler.*:Checkpoint.*"
RUNTIME_TESTS += ":FusedAdam.*:TrainingState.*:BatchSize.*:Prefetcher.*:Compiled*"


class Report:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.path = path
        self.failed: list[str] = []
        self.deadline = time.monotonic() + BUDGET_SECONDS

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)

    def step(self, name: str, *command: object, show: bool = False, optional: bool = False) -> bool:
        """An optional step may fail, and any but a build or a test may run out of time."""
        start = time.monotonic()
        limit = max(self.deadline - start, 1) if optional or name.startswith("Timing") else None
        try:
            done = subprocess.run(
                [str(word) for word in command],
                cwd=ROOT,
                text=True,
                check=False,
                timeout=limit,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except subprocess.TimeoutExpired as cut:
            self.write(f"\n**{name}**: out of time\n{(cut.output or b'').decode() if show else ''}")
            return False
        outcome = "ok" if done.returncode == 0 else "not possible here" if optional else "FAILED"
        self.write(f"\n**{name}**: {outcome}, {time.monotonic() - start:.0f} s")
        if outcome == "FAILED":
            self.failed.append(name)
        if show or outcome == "FAILED":
            self.write(done.stdout if show else f"```\n{done.stdout[-4000:]}```")
        return done.returncode == 0


def cmake_arguments(device: str) -> tuple[str, list[str]]:
    """A description of the device, and what configures a build for it alone."""
    import torch

    arguments = [f"-DTorch_DIR={torch.utils.cmake_prefix_path}/Torch", "-DHEARTH_BUILD_TESTS=ON"]
    arguments += [f"-DPython3_EXECUTABLE={sys.executable}", "-DHEARTH_BUILD_PROGRAMS=OFF"]
    if device == "cpu":
        return f"the CPU, PyTorch {torch.__version__}", [*arguments, "-DHEARTH_GPU=NONE"]
    if not torch.cuda.is_available():
        sys.exit(
            "gpu-check: this Python's PyTorch sees no GPU; --device cpu checks the CPU instead"
        )
    card = torch.cuda.get_device_properties(device)
    target = card.gcnArchName.split(":")[0] if torch.version.hip else f"{card.major}{card.minor}"
    arguments += [f"-DHEARTH_GPU={'HIP' if torch.version.hip else 'CUDA'}"]
    arguments += [f"-DHEARTH_GPU_ARCHITECTURES={target}"]
    return f"{card.name} ({target}), PyTorch {torch.__version__}", arguments


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cuda:N (for ROCm too), or cpu")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check" / "report.md")
    parser.add_argument("--built", type=Path, help="use this build folder as it is")
    parser.add_argument("--quick", action="store_true", help="time tiny sizes, to try this command")
    args = parser.parse_args()
    if not importlib.util.find_spec("torch") or not shutil.which("cmake"):
        sys.exit(f"gpu-check: needs cmake on the PATH, and PyTorch in {sys.executable}")

    description, configure = cmake_arguments(args.device)
    report = Report(args.report)
    report.write(f"# Hearth on {description}")
    folder = (args.built or ROOT / "build" / "gpu-check").resolve()
    os.environ |= {"HEARTH_BUILD_DIR": str(folder), "HEARTH_TEST_DEVICE": args.device}
    jobs = os.environ.get("HEARTH_JOBS", os.cpu_count())
    build = ["cmake", "--build", folder, "--parallel", jobs, "--target"]
    setup = ["cmake", "-S", ROOT, "-B", folder, *configure]

    if args.built or (
        report.step("Configure", *setup, "-DHEARTH_OPS_ONLY=ON")
        and report.step("Build hearth::ops", *build, "hearth_bridge")
    ):
        report.step("Parity", sys.executable, "-m", "benchmarks.parity", args.device, show=True)
        bench = [sys.executable, "-m", "benchmarks", "--device", args.device, "--heap", "default"]
        bench += ["--seconds", "0.1", "--quick"] if args.quick else ["--seconds", "1"]
        bench += ["--no-compile"] if args.device == "cpu" else []
        for suite, package in SUITES.items():
            if importlib.util.find_spec(package):
                report.step(f"Timing of {suite}", *bench, suite, show=True)
            else:
                report.write(f"\n**Timing of {suite}**: skipped, since {package} is not installed")
        if args.built or (
            report.step(
                "Find hwloc, spdlog, nlohmann_json, GoogleTest and Boost",
                *setup,
                "-DHEARTH_OPS_ONLY=OFF",
                optional=True,
            )
            and report.step("Build the runtime tests", *build, "hearth_tests", optional=True)
        ):
            report.step(
                "Runtime tests", folder / "bin" / "hearth_tests", f"--gtest_filter={RUNTIME_TESTS}"
            )

    report.write(f"\nFailed: {', '.join(report.failed)}" if report.failed else "\nNothing failed.")
    print(f"The report is in {report.path}")
    sys.exit(1 if report.failed else 0)


if __name__ == "__main__":
    main()
