"""GAT's aggregation against DGL, which needs an older PyTorch and so a process of its own."""

import os
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.gat import leaf, named_cases
from benchmarks.harness import Setup, Table, check_same, speedup, with_gradients
from benchmarks.library import ops
from benchmarks.peer_process import peer_process


def run(setup: Setup) -> None:
    python = os.environ.get("HEARTH_DGL_PYTHON")
    if not python or setup.device.type != "cpu":
        print("\nDGL is skipped. `./dev bench dgl` sets it up, for the CPU.")
        return
    table = Table("GAT aggregation against DGL", "Graph", "Hearth ms", "DGL", "Speed-up")
    for graph, heads, width in named_cases(setup):
        n = graph.nodes
        inputs = [leaf(setup, n, heads, width), leaf(setup, n, heads), leaf(setup, n, heads)]
        grad = torch.randn_like(inputs[0])
        plan = ops.graph_plan(graph.edge_index, n, n)
        ours = with_gradients(partial(ops.gat_aggregate, *inputs, plan), inputs, grad)
        with tempfile.TemporaryDirectory() as folder:
            torch.save([graph.edge_index, grad, *inputs], Path(folder) / "inputs")
            with peer_process(python, "dgl_peer.py", folder, DGLBACKEND="pytorch") as ask:
                check_same(ours(), torch.load(Path(folder) / "outputs"))
                t = setup.time({"hearth": ours, "dgl": partial(ask, "")})
        table.row(graph.name, t["hearth"], t["dgl"], speedup(t, "dgl"))
