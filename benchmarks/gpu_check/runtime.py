"""The C++ tests that use HEARTH_TEST_DEVICE, each in a process of its own.

The manager's settings and cuBLAS's workspaces last as long as a process, and would reach the
budgets of later tests.
"""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.gpu_check.report import Deadline, Failure

# At least one test must pass for each of these.
PATTERNS = [
    "HardwareManager.*",
    "Autocast.*",
    "TrainStep.*",
    "GradScaler.*",
    "Checkpoint.*",
    "FusedAdam.*",
    "TrainingState.*",
    "BatchSize.*",
    "Prefetcher.*",
    "CompiledStep.*",
    "CompiledModel.*",
    "OneRank.*",
    "DataParallel.*",
    "*OnAGpu.*",
]
OPS_ON_A_CARD = "*/gpu"


def list_tests(deadline: Deadline, program: Path, patterns: list[str], file: Path) -> list[str]:
    options = [f"--gtest_filter={':'.join(patterns)}", f"--gtest_output=json:{file}"]
    deadline.run("Listing the tests", program, "--gtest_list_tests", *options)
    return [f"{suite}.{test['name']}" for suite, test in read_tests(file)]


def read_tests(file: Path) -> list[tuple[str, dict[str, object]]]:
    """The suite's name and the record of each test in GoogleTest's output."""
    suites = json.loads(file.read_text())["testsuites"] if file.exists() else []
    return [(suite["name"], test) for suite in suites for test in suite["testsuite"]]


def run_test(deadline: Deadline, program: Path, name: str, file: Path) -> str:
    """Returns "passed", "skipped" or what went wrong. A status of 0 does not show that it ran."""
    try:
        deadline.run(name, program, f"--gtest_filter={name}", f"--gtest_output=json:{file}")
    except Failure as failure:
        return str(failure)
    results = [test.get("result") for _, test in read_tests(file)]
    if results == ["COMPLETED"]:
        return "passed"
    return "skipped" if results == ["SKIPPED"] else f"{name} did not run to its end."


def run_tests(deadline: Deadline, program: Path, device: str) -> str:
    patterns = PATTERNS if device == "cpu" else [*PATTERNS, OPS_ON_A_CARD]
    with tempfile.TemporaryDirectory() as folder:
        names = list_tests(deadline, program, patterns, Path(folder) / "list.json")

        def run(index: int) -> str:
            return run_test(deadline, program, names[index], Path(folder) / f"{index}.json")

        # A few at a time: each holds a context on the card.
        with ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 8)) as pool:
            outcomes = dict(zip(names, pool.map(run, range(len(names))), strict=True))

    passed = [name for name in names if outcomes[name] == "passed"]
    skipped = [name for name in names if outcomes[name] == "skipped"]
    faults = [outcome for outcome in outcomes.values() if outcome not in ("passed", "skipped")]
    lines = [f"Tests: {len(passed)} passed, {len(faults)} failed, {len(skipped)} skipped"]
    lines += [f"Skipped: {', '.join(skipped)}"] if skipped else []
    if idle := [p for p in patterns if not any(fnmatchcase(name, p) for name in passed)]:
        faults.append(f"No test passed among {', '.join(idle)}")
    if faults:
        raise Failure("\n\n".join(lines + faults))
    return "\n\n".join(lines)
