import shutil

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from benchmarks import ranks
from benchmarks.library import BUILD_DIR, DATA_DIR
from examples.export_pyg import export

MODELS = ("gat", "gatv2", "transformer", "sage", "gcn")
SAMPLED = ("--fanout", "5,5", "--batch", 32)
SCORES = ("validation_loss", "test_accuracy", "best_epoch")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Two classes, and weighted edges that all join different ones. The features tell little."""
    torch.manual_seed(0)
    labels = torch.arange(400) % 2
    sources = torch.randint(400, (4000,))
    targets = torch.randint(200, (4000,)) * 2 + 1 - sources % 2
    x = 50 * (labels[:, None] + 2 * torch.randn(400, 4))
    data = Data(x, torch.stack([sources, targets]), y=labels, edge_weight=torch.rand(4000) + 0.5)
    folder = tmp_path_factory.mktemp("pairs")
    export(data, folder, random_split=True)
    return folder, x


@pytest.mark.parametrize("model", MODELS)
def test_learns_the_generated_graph_whole_and_sampled(programs, model):
    for flags in ("--epochs", 25), (*SAMPLED, "--epochs", 12, "--dropout", 0.2):
        result = programs.result("train_gnn", "--model", model, *flags)
        assert result["test_accuracy"] > 0.7
        assert result["epoch_ms"] > 0
        assert not result["residual"]
        assert "test_roc_auc" not in result


@pytest.mark.parametrize("model", MODELS)
def test_chooses_residual_blocks_where_neighbours_differ(programs, pairs, model):
    flags = ("--data", pairs[0], "--model", model, "--fanout", "-1,4,4", "--epochs", 15)
    result = programs.result("train_gnn", *flags)
    assert (result["residual"], result["layers"]) == (True, 3)
    assert result["test_roc_auc"] > 0.85


def test_mapped_features_give_the_same_run(programs, pairs, tmp_path):
    folder, x = pairs
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.mtx"))
    np.save(tmp_path / "features.npy", x.numpy())
    flags = ("--model", "sage", *SAMPLED, "--epochs", 2)
    read, mapped = (programs.result("train_gnn", "--data", d, *flags) for d in (folder, tmp_path))
    assert mapped["first_losses"] == pytest.approx(read["first_losses"], rel=1e-4)


def test_the_form_and_the_scale_of_the_input_change_nothing(programs, pairs, tmp_path):
    folder, x = pairs
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    entries = [f"{i + 1} {j + 1} {value:.9g}" for (i, j), value in np.ndenumerate(x.numpy())]
    header = ["%%MatrixMarket matrix coordinate real general", f"400 4 {len(entries)}"]
    (tmp_path / "features.mtx").write_text("\n".join(header + entries))
    header, *edges = (folder / "edges.csv").read_text().splitlines()
    (tmp_path / "edges.csv").write_text("\n".join([header, *(edge + "e4" for edge in edges)]))
    flags = ("--model", "transformer", "--epochs", 3, "--layers", 2)
    plain, other = (programs.result("train_gnn", "--data", d, *flags) for d in (folder, tmp_path))
    assert other["first_losses"] == pytest.approx(plain["first_losses"], rel=1e-3)


def test_refuses_other_features_on_resume_and_names_a_nan(programs, pairs, tmp_path):
    folder, x = pairs
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.mtx"))
    run = (
        "train_gnn",
        "--model",
        "sage",
        "--epochs",
        1,
        "--checkpoint",
        tmp_path / "run",
        "--data",
    )
    programs.result(*run, folder)
    other = x.flip(0).numpy()
    np.save(tmp_path / "features.npy", other)
    assert "another graph" in programs.run(*run, tmp_path).stderr
    other[7, 2] = np.nan
    np.save(tmp_path / "features.npy", other)
    assert "feature 2 of node 7 is not finite" in programs.error(*run, tmp_path)


@pytest.mark.parametrize("flags", [SAMPLED, ("--residual", "--layers", 2)])
def test_resumes_exactly(programs, tmp_path, flags):
    run = ("train_gnn", "--model", "gatv2", *flags)
    whole = programs.result(*run, "--epochs", 4)
    programs.result(*run, "--epochs", 2, "--checkpoint", tmp_path)
    resumed = programs.result(*run, "--epochs", 4, "--checkpoint", tmp_path)
    assert resumed["resumed_from_step"] > 0
    assert [resumed[key] for key in SCORES] == [whole[key] for key in SCORES]
    assert (
        "another graph, model" in programs.run(*run, "--seed", 1, "--checkpoint", tmp_path).stderr
    )


# The last batch of 139 leaves one rank without a node.
@pytest.mark.parametrize("flags", [("--fanout=-1,-1", "--batch", 139), ()])
def test_two_ranks_train_as_one(programs, flags):
    run = ("--model", "gcn", *flags, "--epochs", 3, "--dropout", 0, "--threads", 1)
    one = programs.result("train_gnn", *run)
    two = ranks.result(2, [BUILD_DIR / "bin" / "train_gnn", *run, "--json"])
    assert two["world_size"] == 2
    assert two["validation_loss"] == pytest.approx(one["validation_loss"], rel=1e-4)


@pytest.mark.skipif(not (DATA_DIR / "cora").is_dir(), reason="no data; set HEARTH_DATA_DIR")
def test_learns_cora(programs):
    result = programs.result("train_gnn", "--data", DATA_DIR / "cora", "--model", "gcn")
    assert result["test_accuracy"] > 0.81


def test_bad_input_is_one_line(programs):
    for flags, cause in [
        (("--fanout", "10,0"), "'0' is no fan-out"),
        (("--fanout", "10,ten"), "'ten' is no fan-out"),
        (("--fanout", "10,,10"), "'' is no fan-out"),
        (("--batch", 8), "--batch requires --fanout"),
        (("--seed", -3), "-3"),
        (("--fanout", "5,5", "--layers", 3), "--layers is 3, but --fanout has 2"),
    ]:
        assert cause in programs.error("train_gnn", "--model", "gat", *flags)
    assert "gin" in programs.error("train_gnn", "--model", "gin")
