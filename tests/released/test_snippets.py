"""Runs the snippets of the released manual. snippets.cpp holds the checks that need C++."""

import json
import shutil

import pytest
import torch

from benchmarks.library import BUILD_DIR, ROOT

MANUAL = ROOT / "tests" / "released" / "manual"
SNIPPETS = {file.stem for file in MANUAL.glob("*-[0-9].inc")}
WITH_A_TEST_BELOW = {"benchmarking-1", "data-1", "getting-started-1", "readme-1", "saving-2"}


@pytest.fixture
def run(programs, tmp_path):
    def snippet(name, status=0):
        done = programs.run("hearth_released_snippets", name, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return snippet


def test_none_is_lost():
    assert len(SNIPPETS) == 16


@pytest.mark.parametrize("name", sorted(SNIPPETS - WITH_A_TEST_BELOW))
def test_a_snippet_passes_its_own_checks(run, name):
    run(name)


def test_the_readme_program_learns(run):
    losses = [float(line) for line in run("readme-1").split()]
    assert len(losses) == 100
    assert losses[-1] < 0.8 * losses[0]


def test_the_first_program_learns_and_resumes(run):
    losses = [float(line.removeprefix("loss ")) for line in run("getting-started-1").splitlines()]
    assert len(losses) == 4
    assert losses[-1] < 0.25  # Predicting zero gives 0.5.
    assert run("getting-started-1") == ""


def test_weights_load_from_a_checkpoint(run, tmp_path):
    run("saving-1")
    run("saving-2")
    assert (tmp_path / "model.safetensors").exists()


def test_bars_and_trades_are_read(run, tmp_path):
    bars = "Date,Open,High,Low,Close,Volume\n2024-01-02,1,4,1,2,10\n2024-01-03,2,4,1,3,10\n"
    (tmp_path / "prices").write_text(bars)
    shutil.copy(ROOT / "tests/fuzz/cases/market-dbn/v3.dbn.zst", tmp_path / "trades.dbn.zst")
    assert sum(map(int, run("data-1").split())) == 1


def test_a_benchmark_saves_a_baseline_and_fails_against_a_faster_one(run, tmp_path):
    printed = run("benchmarking-1")
    assert "each of 500 steps" in printed
    assert "step_ms" in printed
    baseline = json.loads((tmp_path / "baseline.json").read_text())
    baseline["figures"]["step_ms"] = {"value": 1e-9, "low": 1e-9, "high": 1e-9}
    (tmp_path / "baseline.json").write_text(json.dumps(baseline))
    run("benchmarking-1", status=1)


def test_the_ops_run_from_python(monkeypatch):
    monkeypatch.chdir(BUILD_DIR / "lib")
    x = torch.randn(3, 2, 4)
    given = {"torch": torch, "x": x, "num_nodes": 3, "edge_index": torch.tensor([[0, 1], [2, 2]])}
    given |= {"score_src": torch.zeros(3, 2), "score_dst": torch.zeros(3, 2)}
    exec((MANUAL / "ops-python.inc").read_text(), given)
    torch.testing.assert_close(given["out"][2], (x[0] + x[1]) / 2)
