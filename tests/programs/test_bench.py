import json
import math
from html.parser import HTMLParser

import pytest

from benchmarks.library import DATA_DIR

QUICK = ("--steps", 6, "--threads", 1)
MINUTES = DATA_DIR / "ohlcv-minute"


def write_bars(file, count, symbol="X"):
    rows = [f"{symbol},{1_700_000_000 + 60 * i},9,12,8,{10 + math.sin(i)},5" for i in range(count)]
    file.write_text("\n".join(["symbol,time,open,high,low,close,volume", *rows]))
    return file


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_runs_everything_on_generated_data(programs, precision):
    result = programs.result("hearth", "bench", *QUICK, "--batch", 1, "--precision", precision)
    assert result["generated_data"]
    assert result["stable"]
    assert len(result["workloads"]) == 7
    for found in result["workloads"].values():
        assert found["steps"] == 6
        assert found["step_ms"]["median"] > 0
        assert found["peak_memory_bytes"] > 4 * 4 * found["parameters"]


@pytest.mark.skipif(not MINUTES.exists(), reason="no data; set HEARTH_DATA_DIR")
def test_trains_on_real_bars(programs):
    (futures,) = (DATA_DIR / "dbn" / "nautilus").glob("*ohlcv*")
    for data in (MINUTES, futures):
        result = programs.result(
            "hearth", "bench", "dqn", "ppo", "mamba2", "tft", *QUICK, "--data", data
        )
        assert result["stable"]
        assert all(math.isfinite(w["test"]["value"]) for w in result["workloads"].values())


def test_reports_a_run_that_diverges(programs, tmp_path):
    result = programs.result(
        "hearth", "bench", "ppo", "--steps", 120, "--lr", 1e12, "--html", tmp_path / "page"
    )
    assert not result["stable"]
    assert result["findings"]
    assert "nan" not in (tmp_path / "page").read_text()


def test_finds_a_batch_size_within_the_memory(programs):
    budget = programs.result("hearth", "info")["settings"]["memory_budget"]
    flags = ("--find-batch-size", "--memory-fraction", 30e6 / budget)
    result = programs.result("hearth", "bench", "dqn", *QUICK, *flags)
    assert result["batch"] > 1
    assert result["peak_memory_bytes"] < 30e6


def test_the_baseline_settles_the_batch_size(programs, tmp_path):
    run, file = ("hearth", "bench", "dqn", *QUICK), tmp_path / "baseline.json"
    programs.result(*run, "--batch", 37, "--save-baseline", file)
    flags = ("--find-batch-size", "--baseline", file, "--threshold", 1000)
    assert programs.result(*run, *flags)["batch"] == 37


def test_fails_on_a_regression_and_keeps_the_baseline(programs, tmp_path):
    file = tmp_path / "baseline.json"
    run = ("hearth", "bench", "dqn", *QUICK)
    programs.result(*run, "--save-baseline", file)
    same = programs.result(*run, "--baseline", file, "--threshold", 1000)["baseline"]
    assert (same["regression"], same["warnings"]) == (False, [])

    baseline = json.loads(file.read_text())
    baseline["figures"]["dqn/batch-128/step_ms"] = {"value": 1e-6, "low": 1e-6, "high": 1e-6}
    baseline["hardware"]["threads"] = "64"
    file.write_text(json.dumps(baseline))
    done = programs.run(
        *run, "--baseline", file, "--save-baseline", file, "--output", tmp_path / "out"
    )
    assert done.returncode == 1
    assert "threads was 64" in done.stdout
    assert json.loads((tmp_path / "out").read_text())["baseline"]["regression"]
    assert json.loads(file.read_text()) == baseline


def test_the_page_stands_alone_and_users_text_stays_text(programs, tmp_path):
    symbol = "<script>alert('&')</script>"
    bars = write_bars(tmp_path / "<img src=x>.csv", 100, symbol)
    programs.result("hearth", "bench", "dqn", *QUICK, "--data", bars, "--html", tmp_path / "page")
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page").read_text())
    assert tags.count("svg") == 3
    assert not {"script", "img", "link", "src", "href"} & set(tags)
    assert f"Data: 100 bars of {symbol} from {bars}" in texts


def test_bad_input_is_one_line(programs, tmp_path):
    short = write_bars(tmp_path / "short.csv", 5)
    assert "short.csv: X has 5 bars" in programs.error("hearth", "bench", "tft", "--data", short)
    assert "no symbol Y" in programs.error("hearth", "bench", "--data", short, "--symbol", "Y")
    assert "absent: cannot open" in programs.error(
        "hearth", "bench", "--baseline", tmp_path / "absent"
    )
    assert "cannot write" in programs.error("hearth", "bench", "--html", tmp_path)
    assert "resnet" in programs.error("hearth", "bench", "resnet")
    assert "absent: cannot open" in programs.error("hearth", "data", tmp_path / "absent")
