import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Data

from benchmarks.library import DATA_DIR, ROOT
from examples.export_pyg import export


def test_learns_the_generated_graph_and_repeats(programs):
    first, second = (programs.result("train_gat", "--epochs", 30) for _ in range(2))
    assert first["test_accuracy"] > 0.8
    assert first["generated_data"]
    assert first["path"] != "composite"
    assert first["validation_loss"] == second["validation_loss"]


@pytest.mark.skipif(not (DATA_DIR / "cora").is_dir(), reason="no data; set HEARTH_DATA_DIR")
def test_learns_cora(programs):
    assert programs.result("train_gat", "--data", DATA_DIR / "cora")["test_accuracy"] > 0.81


def test_trains_on_an_exported_pyg_data_set(programs, tmp_path):
    script = ROOT / "examples" / "export_pyg.py"
    subprocess.run([sys.executable, script, tmp_path, "KarateClub", "--random-split"], check=True)
    assert programs.result("train_gat", "--data", tmp_path, "--epochs", 200)["test_accuracy"] > 0.5


def test_dense_features_and_edge_weights_survive_the_export(programs, tmp_path):
    # The features tell the class, and only the zero weights keep random edges from blurring them.
    labels = torch.arange(300) % 3
    data = Data(
        x=torch.eye(3)[labels] + 0.05 * torch.randn(300, 3),
        y=labels,
        edge_index=torch.randint(300, (2, 3000)),
        edge_weight=torch.zeros(3000),
    )
    export(data, tmp_path, random_split=True)
    result = programs.result(
        "train_gat", "--data", tmp_path, "--epochs", 300, "--dropout", 0, "--lr", 0.05
    )
    assert result["test_accuracy"] > 0.95


def test_bad_input_is_one_line(programs, tmp_path):
    assert "the folder has no nodes.csv" in programs.error("train_gat", "--data", tmp_path)
    assert "not a folder" in programs.error("train_gat", "--data", tmp_path / "absent")
    assert "--epochs" in programs.error("train_gat", "--epochs", 0)


def test_an_unknown_flag_names_the_program_once(programs):
    message = programs.run("train_gat", "--bogus").stderr
    assert "--bogus" in message
    assert message.count("train_gat") == 1
