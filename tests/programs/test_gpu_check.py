import subprocess

import pytest
import torch

from benchmarks import parity
from benchmarks.library import BUILD_DIR, ROOT


def test_the_cpu_mode_writes_a_report(tmp_path):
    report = tmp_path / "report.md"
    options = ["--device", "cpu", "--quick", "--built", BUILD_DIR, "--report", report]
    subprocess.run([ROOT / "dev", "gpu-check", *options], check=True)
    for text in (" passed, 0 failed", "### GAT layer", "**Runtime tests**: ok", "Nothing failed."):
        assert text in report.read_text()


def test_a_wrong_result_is_a_failure(monkeypatch):
    monkeypatch.setitem(parity.TOLERANCES, torch.bfloat16, 1e-9)
    _, case = next(parity.read_cases("gat"))
    with pytest.raises(AssertionError, match="is off by"):
        parity.check_case("gat", case, torch.bfloat16, torch.device("cpu"), "cpu")
