"""train_gat on Cora: its accuracy over ten seeds, and its epoch against PyG's."""

import csv
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric.nn import GATConv
from torch_geometric.utils import add_self_loops

from benchmarks.harness import Setup, Table, speedup
from benchmarks.library import BUILD_DIR, DATA_DIR

CORA = DATA_DIR / "cora"
EPOCHS = 40


def train_gat(setup: Setup, *flags: object) -> Any:
    command = [BUILD_DIR / "bin" / "train_gat", "--json", "--data", CORA, "--precision", "fp32"]
    command += ["--device", setup.device, "--threads", torch.get_num_threads(), *flags]
    done = subprocess.run([str(word) for word in command], capture_output=True, check=True)
    return json.loads(done.stdout)


def pyg_epoch(setup: Setup, dense: bool, compiled: bool) -> Callable[[], None]:
    """A training step of train_gat's network on the same input."""
    nodes = list(csv.DictReader((CORA / "nodes.csv").read_text().splitlines()))
    edges = list(csv.DictReader((CORA / "edges.csv").read_text().splitlines()))
    lines = [line for line in (CORA / "features.mtx").read_text().splitlines() if line[0] != "%"]
    with setup.device:
        labels = torch.tensor([int(node["label"]) for node in nodes])
        train = torch.tensor([int(node["id"]) for node in nodes if node["split"] == "train"])
        index = torch.tensor([[int(edge[end]) for edge in edges] for end in ("source", "target")])
        entries = torch.tensor([[int(n) - 1 for n in line.split()[:2]] for line in lines[1:]]).t()
        x = F.normalize(
            torch.sparse_coo_tensor(entries, torch.ones(len(lines) - 1)).to_dense(), p=1
        )
        first = GATConv(x.size(1), 8, heads=8, dropout=0.6, add_self_loops=False)
        second = GATConv(64, 7, concat=False, dropout=0.6, add_self_loops=False)
    index, sparse = add_self_loops(index)[0], x.to_sparse()
    optimizer = torch.optim.Adam(
        [*first.parameters(), *second.parameters()], 5e-3, weight_decay=5e-4
    )

    def loss() -> torch.Tensor:
        if dense:
            dropped = F.dropout(x, 0.6)
        else:
            values = F.dropout(sparse.values(), 0.6)
            dropped = torch.sparse_coo_tensor(sparse.indices(), values, x.shape, is_coalesced=True)
        logits = second(F.dropout(F.elu(first(dropped, index)), 0.6), index)
        return F.cross_entropy(logits[train], labels[train])

    compute = torch.compile(loss) if compiled else loss

    def epoch() -> None:
        optimizer.zero_grad()
        compute().backward()
        optimizer.step()
        setup.synchronize()

    return epoch


def median_ms(epoch: Callable[[], None]) -> float:
    times = []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        epoch()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def run(setup: Setup) -> None:
    if not CORA.is_dir():
        print(f"\nCora is skipped: there is no {CORA}. Set HEARTH_DATA_DIR.")
        return
    table = Table(
        "An epoch on Cora", "Features", "Hearth ms", "PyG eager", "PyG compiled", "Speed-up"
    )
    for dense in (False, True):
        peers = {"eager": pyg_epoch(setup, dense, compiled=False)}
        if setup.compile and dense:  # torch.compile does not take sparse tensors.
            peers["compiled"] = pyg_epoch(setup, dense, compiled=True)
        flags = ["--epochs", EPOCHS, *(["--dense"] if dense else [])]
        rounds = [
            {"hearth": train_gat(setup, *flags)["epoch_ms"]}
            | {name: median_ms(epoch) for name, epoch in peers.items()}
            for _ in range(1 if setup.quick else 3)
        ]
        t = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
        name = "dense" if dense else "sparse"
        table.row(name, t["hearth"], t["eager"], t.get("compiled"), speedup(t, *peers))
    seeds = range(2 if setup.quick else 10)
    scores = [100 * train_gat(setup, "--seed", seed)["test_accuracy"] for seed in seeds]
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    print(f"\nTest accuracy over {len(scores)} seeds: {mean:.2f} +- {deviation:.2f}%")
