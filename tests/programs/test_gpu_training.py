"""Both trainers follow the CPU's losses with the GPU kernels: in the emulator, and on a card."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.gpu_check import trainers
from benchmarks.gpu_check.report import Deadline
from benchmarks.library import BUILD_DIR, DATA_DIR

CORA = DATA_DIR / "cora"
SHAKESPEARE = DATA_DIR / "tinyshakespeare" / "input.txt"
STEPS = trainers.STEPS

# The precision to ask for, and the tolerance. A card's own choice is bf16, on its matrix units.
in_both_precisions = pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("fp32", trainers.TOLERANCES["fp32"]), ("bf16", trainers.TOLERANCES["auto"])],
)


def emulate(
    programs: Any, trainer: str, arguments: list[object], precision: str, tolerance: float
) -> dict[str, int]:
    """Checks the losses, and returns how many calls of each op launched a kernel.

    Both runs draw from the CPU's generator, so dropout can stay on.
    """
    if sys.platform != "linux":
        pytest.skip("the emulated trainers need a linker with --wrap")
    arguments = [*arguments, "--device", "cpu"]
    expected = trainers.losses_of(programs.result(trainer, *arguments, "--precision", "fp32"))
    assert len(expected) == STEPS + 1
    done = programs.run(f"{trainer}_emulated", *arguments, "--precision", precision, "--json")
    assert done.returncode == 0, done.stderr
    result, launching_calls = map(json.loads, done.stdout.splitlines())
    trainers.expect_to_follow(trainers.losses_of(result), expected, tolerance)
    return launching_calls


@in_both_precisions
def test_train_gat_in_the_emulator(programs: Any, precision: str, tolerance: float) -> None:
    arguments = trainers.gat_arguments(CORA if CORA.is_dir() else None, STEPS)
    calls = emulate(programs, "train_gat", arguments, precision, tolerance)
    layers = 2
    assert calls["hearth::_gat_forward"] == 2 * layers * STEPS  # Each epoch also validates.
    assert calls["hearth::_gat_backward"] == layers * STEPS


@in_both_precisions
def test_train_lm_in_the_emulator(
    programs: Any, tmp_path: Path, precision: str, tolerance: float
) -> None:
    # Only the start of the text, since the trainer evaluates a whole tenth of it.
    generated = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(500))
    text = SHAKESPEARE.read_text() if SHAKESPEARE.exists() else generated
    (tmp_path / "text").write_text(text[:4000])
    arguments = trainers.lm_arguments(tmp_path / "text", STEPS)
    arguments += ["--layers", 1, "--width", 128, "--heads", 2, "--context", 160, "--batch", 2]
    arguments += ["--dropout", 0.1]
    calls = emulate(programs, "train_lm", arguments, precision, tolerance)
    for op in ("attention", "ffn", "norm"):
        assert calls[f"hearth::_{op}_forward"] > calls[f"hearth::_{op}_backward"] >= STEPS


def test_both_on_a_card(programs: Any, device: torch.device) -> None:
    cards = [card["device"] for card in programs.result("hearth", "info")["accelerators"]]
    if not cards:
        pytest.skip("this build finds no GPU")
    chosen = str(device) if str(device) in cards else cards[0]
    trainers.compare_with_cpu(Deadline(time.monotonic() + 600), BUILD_DIR / "bin", chosen, DATA_DIR)
