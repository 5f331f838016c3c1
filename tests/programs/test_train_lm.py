import math
import random

import pytest

from benchmarks.library import DATA_DIR

SHAKESPEARE = DATA_DIR / "tinyshakespeare" / "input.txt"
SMALL = (
    "--layers",
    2,
    "--width",
    32,
    "--context",
    48,
    "--warmup",
    10,
    "--lr",
    0.01,
    "--threads",
    1,
)


def test_learns_the_generated_text_within_a_window_and_repeats(programs):
    first, second = (
        programs.result("train_lm", *SMALL, "--steps", 150, "--window", 16) for _ in range(2)
    )
    assert first["generated_data"]
    assert first["validation_loss"] < 0.6
    assert first["validation_loss"] == second["validation_loss"]


def test_cannot_see_the_character_that_it_predicts(programs, tmp_path):
    (tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("aé火🔥", k=20_000)))
    result = programs.result("train_lm", *SMALL, "--steps", 100, "--text", tmp_path / "noise.txt")
    assert result["vocabulary"] == 4
    assert result["validation_loss"] == pytest.approx(math.log(4), abs=0.02)


def test_writes_a_sample(programs):
    done = programs.run("train_lm", *SMALL, "--steps", 150, "--sample", 200)
    assert " says " in done.stdout


@pytest.mark.skipif(not SHAKESPEARE.exists(), reason="no data; set HEARTH_DATA_DIR")
def test_the_default_model_starts_to_learn_shakespeare(programs):
    result = programs.result(
        "train_lm", "--text", SHAKESPEARE, "--steps", 120, "--sample", 0, "--threads", 1
    )
    assert result["parameters"] <= 850_000
    assert result["validation_loss"] < 2.7


def test_bad_input_is_one_line(programs, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "wide.txt").write_text("x" * 1000, encoding="utf-16")
    assert "short.txt: 10 characters are too few" in programs.error(
        "train_lm", "--text", tmp_path / "short.txt"
    )
    assert "UTF-16" in programs.error("train_lm", "--text", tmp_path / "wide.txt")
    assert "absent: cannot open" in programs.error("train_lm", "--text", tmp_path / "absent")
    assert "multiple of the 3 heads" in programs.error("train_lm", "--text", __file__, "--heads", 3)
