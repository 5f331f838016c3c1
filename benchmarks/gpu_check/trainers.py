"""Short runs of the example trainers, whose losses must follow those of the same run on the CPU."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.report import Deadline, Failure

# What a loss may be off by, relative to the CPU's in fp32.
TOLERANCES = {"fp32": 2e-4, "auto": 2e-2}
STEPS = 10
# High enough that the loss falls within a few steps. At three times as much, the rounding of
# bfloat16 alone sets a run apart by more than its tolerance.
GAT_RATE, LM_RATE = 0.02, 0.001


def gat_arguments(data: Path | None, steps: int) -> list[object]:
    return ["--epochs", steps, "--lr", GAT_RATE, *(["--data", data] if data else [])]


def lm_arguments(text: Path | None, steps: int) -> list[object]:
    rate = ["--lr", LM_RATE, "--warmup", 0]
    rest = ["--steps", steps, "--window", 24, "--sample", 0]
    return [*rate, *rest, *(["--text", text] if text else [])]


def losses_of(result: dict[str, Any]) -> list[float]:
    """The training losses and then the validation loss. JSON holds a NaN as null."""
    losses = [*result["first_losses"], result["validation_loss"]]
    return [float("nan") if loss is None else loss for loss in losses]


def expect_to_follow(actual: Sequence[float], expected: Sequence[float], tolerance: float) -> float:
    """Returns the largest relative difference."""
    both = f"{list(actual)} against {list(expected)} on the CPU"
    if len(actual) != len(expected) or len(expected) < 2:
        raise Failure(f"Losses are missing: {both}")
    if not expected[-1] < expected[0] * (1 - 2 * tolerance):
        raise Failure(f"The CPU's run learns too little to compare with: {both}")
    errors = [abs(a - b) / b for a, b in zip(actual, expected, strict=True)]
    if not all(error <= tolerance for error in errors):
        raise Failure(f"The losses differ by more than {tolerance}: {both}")
    return max(errors)


def train(
    deadline: Deadline, name: str, command: list[object], device: str, precision: str
) -> list[float]:
    # Each device draws its own random numbers, so dropout would set the runs apart.
    options = ["--device", device, "--precision", precision, "--dropout", 0, "--json"]
    what = f"{name} on {device}"
    output = deadline.run(what, *command, *options)
    results = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    if not results or results[-1]["device"] != device:
        raise Failure(f"{what} gave no result for that device:\n{output}")
    if "composite path" in output:
        raise Failure(f"{what} did not use the kernels:\n{output}")
    if "--compile" in command and device != "cpu" and "replayed as one graph" not in output:
        raise Failure(f"{what} did not record a graph:\n{output}")
    return losses_of(results[-1])


def compare_with_cpu(deadline: Deadline, programs: Path, device: str, data: Path) -> str:
    """Uses generated data in place of what the folder `data` lacks."""
    cora, text = (
        path if path.exists() else None
        for path in (data / "cora", data / "tinyshakespeare" / "input.txt")
    )
    gat = [programs / "train_gat", *gat_arguments(cora, STEPS)]
    lm = [programs / "train_lm", *lm_arguments(text, STEPS), "--layers", 2]
    lm_data = "Tiny Shakespeare" if text else "generated"
    runs = [("train_gat", "Cora" if cora else "generated", gat), ("train_lm", lm_data, lm)]
    # Only this run is sure to keep attention on Hearth's kernels, and not hand it to LibTorch.
    runs.append(("train_lm, deterministic", lm_data, ["env", "HEARTH_DETERMINISTIC=1", *lm]))
    if device != "cpu":
        runs.append(("train_lm --compile", lm_data, [*lm, "--compile"]))
    lines = ["| Run | Data | Precision | Largest relative difference from the CPU's losses |"]
    lines += ["|---|---|---|---|"]
    for name, source, command in runs:
        expected = train(deadline, name, command, "cpu", "fp32")
        for precision, tolerance in TOLERANCES.items():
            actual = train(deadline, name, command, device, precision)
            try:
                error = expect_to_follow(actual, expected, tolerance)
            except Failure as failure:
                raise Failure(f"{name} with precision {precision}: {failure}") from None
            lines.append(f"| {name} | {source} | {precision} | {error:.1e} |")
    return "\n".join(lines)
