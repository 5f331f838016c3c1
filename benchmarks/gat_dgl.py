"""GAT's aggregation against DGL, which needs an older PyTorch and so a process of its own."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.gat import leaf, named_cases
from benchmarks.harness import Setup, Table, check_same, speedup, with_gradients
from benchmarks.library import ops


def await_line(peer: subprocess.Popen[str], expected: str, request: str = "") -> None:
    if peer.stdin is None or peer.stdout is None:
        raise AssertionError("the peer has no pipes")
    print(request, end="", file=peer.stdin, flush=True)
    if not any(line.strip() == expected for line in peer.stdout):
        raise RuntimeError("DGL's process ended")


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
            script = Path(__file__).with_name("dgl_peer.py")
            command = [python, "-I", str(script), folder, str(torch.get_num_threads())]
            pipe, env = subprocess.PIPE, os.environ | {"DGLBACKEND": "pytorch"}
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as peer:
                await_line(peer, "ready")
                check_same(ours(), torch.load(Path(folder) / "outputs"))
                t = setup.time({"hearth": ours, "dgl": partial(await_line, peer, "done", "\n")})
        table.row(graph.name, t["hearth"], t["dgl"], speedup(t, "dgl"))
