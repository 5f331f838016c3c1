import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import parity, targets
from benchmarks.gpu_check import bundle, runtime
from benchmarks.gpu_check.build import Build
from benchmarks.gpu_check.report import Deadline, Failure
from benchmarks.gpu_check.stages import STAGES, Check
from benchmarks.gpu_check.trainers import expect_to_follow
from benchmarks.harness import Setup, Table
from benchmarks.library import BUILD_DIR, ROOT

# A GoogleTest program with two tests in each suite. `body` runs before a test reports.
FAKE_TESTS = """
import json, sys, time
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
wanted, result = options["--gtest_filter"], "COMPLETED"
if "--gtest_list_tests" in options:
    names = [p.replace("*", name) for p in wanted.split(":") for name in ("One", "Two")]
else:
    names = [wanted]
{body}
suites = [{{"name": suite, "testsuite": [{{"name": test, "result": result}}]}}
          for suite, test in (name.split(".") for name in names)]
with open(options["--gtest_output"].removeprefix("json:"), "w") as file:
    json.dump({{"testsuites": suites}}, file)
"""


def script(file: Path, text: str, interpreter: str = "/bin/sh") -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!{interpreter}\n{text}\n")
    file.chmod(0o755)
    return file


def fake_tests(folder: Path, body: str) -> Path:
    text = FAKE_TESTS.format(body=body)
    return script(folder / "bin" / "hearth_tests", text, f"{sys.executable} -S")


def gpu_check(folder: Path, *options: object) -> tuple[int, str]:
    report = folder / "report.md"
    command = [ROOT / "dev", "gpu-check", "--device", "cpu", "--report", report, *options]
    return subprocess.call([str(word) for word in command]), report.read_text()


def ample_time() -> Deadline:
    return Deadline(time.monotonic() + 600)


def test_the_cpu_mode_writes_a_report(tmp_path: Path) -> None:
    status, report = gpu_check(tmp_path, "--quick", "--built", BUILD_DIR)
    assert status == 0
    expected = ["**parity**: ok", "**runtime**: ok", "| train_lm |"]
    expected += ["| Causal attention |", "3x compiled PyG | not judged", "### GAT layer"]
    expected += ["### The output head and its loss", "| All weights |"]
    expected += ["| 128 | causal | as built |", "Nothing failed."]
    places = [report.index(text) for text in expected]
    assert places == sorted(places)


def test_a_wrong_result_is_a_failure(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(parity.TOLERANCES, torch.bfloat16, 1e-9)
    _, case = next(parity.read_cases("gat"))
    with pytest.raises(AssertionError, match="is off by"):
        parity.check_case("gat", case, torch.bfloat16, torch.device("cpu"), "cpu")


def test_a_stage_runs_alone_and_the_report_names_the_others(tmp_path: Path) -> None:
    fake_tests(tmp_path, 'if wanted == "Autocast.Two": result = "SKIPPED"')
    status, report = gpu_check(tmp_path, "runtime", "--built", tmp_path)
    assert status == 0
    assert f"{2 * len(runtime.PATTERNS) - 1} passed, 0 failed, 1 skipped" in report
    assert "Not run: build-ops, parity, build-runtime, trainers, time-" in report


def test_running_out_of_time_fails_the_command(tmp_path: Path) -> None:
    fake_tests(tmp_path, "time.sleep(3600)")
    status, report = gpu_check(tmp_path, "runtime", "--built", tmp_path, "--limit", 0.5)
    assert status == 1
    assert "out of time" in report
    assert "Nothing failed" not in report


def test_checking_nothing_fails_the_command(tmp_path: Path) -> None:
    status, report = gpu_check(tmp_path, "build-ops", "--built", tmp_path)
    assert status == 1
    assert "Nothing was checked" in report


def test_an_earlier_verdict_does_not_outlive_an_error(tmp_path: Path) -> None:
    (tmp_path / "report.md").write_text("Nothing failed.")
    assert gpu_check(tmp_path, "--bundle", tmp_path / "absent") == (1, "")


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("names = []", "No test passed among HardwareManager"),
        ("sys.exit(0)", "No test passed among HardwareManager"),
        ('if wanted.startswith("OneRank"): result = "SKIPPED"', "No test passed among OneRank"),
        ('if wanted == "Autocast.Two": sys.exit(0)', "Autocast.Two did not run"),
        ('if wanted == "Autocast.Two": sys.exit(1)', "Autocast.Two ended with status 1"),
    ],
)
def test_runtime_tests_must_run_and_pass(tmp_path: Path, body: str, fault: str) -> None:
    with pytest.raises(Failure, match=fault):
        runtime.run_tests(ample_time(), fake_tests(tmp_path, body), "cpu")


@pytest.mark.parametrize(
    ("cmake", "fault"),
    [("exit 1", "This needs hwloc"), ('[ "$1" != --build ]', "Building hearth_tests ended")],
)
def test_runtime_tests_must_build_even_if_old_ones_pass(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, cmake: str, fault: str
) -> None:
    fake_tests(tmp_path, "")
    monkeypatch.setenv("PATH", str(script(tmp_path / "tools" / "cmake", cmake).parent))
    with pytest.raises(Failure, match=fault):
        STAGES["runtime"](Check("cpu", Build(tmp_path, []), tmp_path, True), ample_time())


def test_each_tile_shape_is_timed_on_a_build_of_its_own(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    cmake = script(tmp_path / "cmake", '[ "$1" != -S ] || { mkdir -p "$4"; echo "$*" >"$4/how"; }')
    monkeypatch.setenv("PATH", str(cmake.parent), prepend=os.pathsep)
    timer = 'echo "| $3 | $(grep -o "TILE_SHAPES=[a-z]*" "$HEARTH_BUILD_DIR/how") |"'
    monkeypatch.setattr(sys, "executable", str(script(tmp_path / "python", timer)))
    check = Check("cuda:0", Build(tmp_path / "build", ["-DHEARTH_GPU=CUDA"]), tmp_path, True)
    assert STAGES["time-tiles"](check, ample_time()).splitlines()[2:] == [
        "| narrow | TILE_SHAPES=narrow |",
        "| short | TILE_SHAPES=short |",
        "| table |  |",
    ]


def test_each_ratio_is_judged_against_its_target(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    def run(value: float) -> targets.Run:
        return lambda: [torch.tensor(value)]

    monkeypatch.setattr(Setup, "time", lambda *_: {"hearth": 5.0, "peer": 4.0})
    setup = Setup(torch.device("cpu"), seconds=0, quick=False, compile=True)

    def row(target: float, peers_result: float = 1) -> str:
        races = [("shape", run(1), run(peers_result))]
        targets.measure(setup, targets.Target("Work", "peer", target, lambda _: races), Table)
        return capsys.readouterr().out

    assert row(0.75) == "| Work | shape | 5 | 4 | 0.80x | 0.75x peer | met |\n"
    assert row(1).endswith("| 0.80x | 1x peer | MISSED |\n")
    with pytest.raises(AssertionError, match="differs from the peer's"):
        row(1, peers_result=2)


@pytest.mark.parametrize("losses", [[2, 1.1], [2, float("nan")], [2]])
def test_losses_that_part_from_the_cpus_are_a_failure(losses: list[float]) -> None:
    with pytest.raises(Failure):
        expect_to_follow(losses, [2, 1], 0.01)


def test_a_bundle_holds_each_library_and_the_data(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    script(tmp_path / "tools" / "apt-cache", 'printf "%s\\n" "$4" libc6 libudev1 libboost1.74-dev')
    script(tmp_path / "tools" / "apt-get", 'shift; for name; do touch "$name.deb"; done')
    extract = 'mkdir -p "$3/usr/lib" "$3/usr/include/x86_64-linux-gnu/autogen"; '
    extract += 'ln -sf "/usr/lib/${2##*/}.so.1" "$3/usr/lib/absolute.so"; '
    script(tmp_path / "tools" / "dpkg", extract + 'cp "$2" "$3/usr/lib/${2##*/}.so.1"')
    monkeypatch.setenv("PATH", str(tmp_path / "tools"), prepend=os.pathsep)
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    script(tmp_path / "data" / "cora" / "nodes.csv", "")
    bundle.pack(tmp_path / "bundle.tar.gz", tmp_path / "data")

    there = tmp_path / "there"
    prefixes = bundle.unpack(tmp_path / "bundle.tar.gz", there)[0]
    assert str(there / "boost" / "usr") in prefixes.split(";")
    assert str(there / "hwloc" / "usr" / "lib") in os.environ["LD_LIBRARY_PATH"].split(":")
    packed = sorted(file.name.split(".")[0] for file in (there / "hwloc").rglob("*.so.1"))
    assert packed == ["libhwloc-dev", "libudev1"]
    assert (there / "hwloc" / "usr" / "include" / "autogen").is_dir()
    assert (there / "zlib/usr/lib/absolute.so").resolve(strict=True).is_relative_to(there)
    assert (there / "data" / "cora" / "nodes.csv").exists()
    with pytest.raises(SystemExit, match="tar -xzf failed"):
        bundle.unpack(tmp_path / "tools" / "dpkg", there)


def test_the_harness_watches_the_device_that_was_named(monkeypatch: pytest.MonkeyPatch) -> None:
    asked = []

    def note(device: torch.device | None = None) -> int:
        asked.append(device)
        return 0

    monkeypatch.setattr(torch.accelerator, "synchronize", note)
    for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, note)
    setup = Setup(torch.device("cuda:1"), seconds=0, quick=True, compile=False)
    setup.synchronize()
    setup.peak_mib(lambda: None)
    assert asked == [setup.device] * 4
