import datetime
from unittest.mock import ANY

import pytest
import torch

from benchmarks.library import DATA_DIR

DAILY = DATA_DIR / "ohlcv-daily"


def write_stocks(folder, returns):
    folder.mkdir()
    for stock, closes in enumerate((0.01 * returns).cumsum(1).exp().tolist()):
        days = (datetime.date(2020, 1, 1) + datetime.timedelta(i) for i in range(len(closes)))
        rows = [f"{day},1,1,1,{close}" for day, close in zip(days, closes, strict=True)]
        # The first stock is listed late, and the second too late to train on.
        rows = rows[{0: 50, 1: 390}.get(stock, 0) :]
        (folder / f"S{stock}.csv").write_text("\n".join(["date,open,high,low,close", *rows]))
    return folder


def test_beats_no_change_where_neighbours_foretell_a_return(programs):
    result = programs.result("train_stock_gnn", "--threads", 1)
    assert result["generated_data"]
    assert result["test_loss"] < 0.97 * result["baseline_loss"]


def test_the_test_period_changes_neither_the_graph_nor_the_training(programs, tmp_path):
    returns = torch.randn(12, 401)
    run = ("train_stock_gnn", "--epochs", 3, "--threads", 1, "--data")
    first = programs.result(*run, write_stocks(tmp_path / "a", returns))
    returns[:, 341:] = 10 * torch.randn(60)
    second = programs.result(*run, write_stocks(tmp_path / "b", returns))
    assert first["stocks"] == 11
    assert first["test_loss"] == pytest.approx(first["baseline_loss"], rel=0.02)
    assert second["validation_loss"] == first["validation_loss"]
    assert second["baseline_loss"] > 10 * first["baseline_loss"]


def test_daily_bars_from_different_zones_align_by_their_dates(programs, tmp_path):
    folder = write_stocks(tmp_path / "stocks", torch.randn(6, 401))
    run = ("train_stock_gnn", "--epochs", 1, "--threads", 1, "--data", folder)
    plain = programs.result(*run)
    for file, zone in zip(sorted(folder.iterdir()), ("+09:00", "-05:00") * 3, strict=True):
        file.write_text(file.read_text().replace(",1,1,1,", f" 00:00{zone},1,1,1,"))
    assert programs.result(*run) == plain | {"epoch_ms": ANY}


@pytest.mark.skipif(not DAILY.exists(), reason="no data; set HEARTH_DATA_DIR")
def test_on_real_stocks_it_is_close_to_no_change(programs):
    result = programs.result("train_stock_gnn", "--data", DAILY, "--epochs", 2, "--threads", 1)
    assert result["stocks"] >= 85
    assert result["test_loss"] == pytest.approx(result["baseline_loss"], rel=0.05)


def test_bad_input_is_one_line(programs, tmp_path):
    assert "has no .csv" in programs.error("train_stock_gnn", "--data", tmp_path)
    one = write_stocks(tmp_path / "one", torch.randn(1, 200))
    assert "needs at least 2" in programs.error("train_stock_gnn", "--data", one)
