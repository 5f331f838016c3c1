"""Neighbour sampling against pyg-lib, and sampled epochs against PyG with the same trimming."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GATConv, GATv2Conv

from benchmarks.gat import IN_CHANNELS, make_graph
from benchmarks.harness import Setup, Table, Work, check_same, speedup
from benchmarks.library import bridge, layer_like
from benchmarks.peer_process import peer_process

FANOUT = [10, 10]
BATCH = 1024
BATCHES = 8  # in an epoch
CLASSES = 16
LAYERS: list[dict[str, Any]] = [
    {"in_channels": IN_CHANNELS, "out_channels": 16, "heads": 8},
    {"in_channels": 128, "out_channels": CLASSES, "heads": 1},
]

Layer = Callable[[Tensor, Any], Tensor]  # of the sources' features and a block


@dataclass
class Dataset:
    graph: Any
    x: Tensor
    y: Tensor
    batches: Sequence[Tensor]

    def sample(self, loops: bool = False) -> list[tuple[int, int]]:
        """The nodes and the edges of each batch."""
        drawn = (self.graph.sample(seeds, FANOUT, loops, k) for k, seeds in enumerate(self.batches))
        return [(len(nodes), blocks[0].edge_index().size(1)) for blocks, nodes in drawn]

    def logits(self, layers: Sequence[Layer], step: int, loops: bool) -> Tensor:
        blocks, nodes = self.graph.sample(self.batches[step], FANOUT, loops, step)
        x = self.x.index_select(0, nodes)
        for depth, (layer, block) in enumerate(zip(layers, blocks, strict=True)):
            x = layer(torch.relu(x) if depth > 0 else x, block)
        return x

    def epoch(self, layers: Sequence[Layer], parameters: list[Tensor], loops: bool) -> Work:
        optimizer = torch.optim.Adam(parameters, fused=True)

        def run() -> None:
            for step, seeds in enumerate(self.batches):
                logits = self.logits(layers, step, loops)
                torch.nn.functional.cross_entropy(logits, self.y[seeds]).backward()
                optimizer.step()
                optimizer.zero_grad()

        return run


def on_block(conv: Callable[..., Tensor]) -> Layer:
    return lambda x, block: conv((x, x[: block.num_dst()]), block.edge_index())


def epochs(setup: Setup, data: Dataset, ask: Callable[[str], None]) -> None:
    columns = ("Layer", "Hearth ms a batch", "PyG", "Speed-up")
    others = ("PyG on Hearth's sampler", "The same compiled", "Speed-up over those")
    table = Table("A sampled epoch, loading included", *columns, *others)
    for kind in (GATConv, GATv2Conv):
        peers = torch.nn.ModuleList(kind(**options) for options in LAYERS)
        ours = [layer_like(peer) for peer in peers]
        layers = [layer.forward for layer in ours]
        eager = [on_block(peer) for peer in peers]
        check_same([data.logits(layers, 0, True)], [data.logits(eager, 0, False)])
        parameters = [p for layer in ours for p in layer.parameters().values()]
        contestants: dict[str, Work] = {
            "hearth": data.epoch(layers, parameters, loops=True),
            "pyg": partial(ask, kind.__name__),
            "eager": data.epoch(eager, list(peers.parameters()), loops=False),
        }
        if setup.compile:
            torch.compiler.reset()
            compiled = [on_block(torch.compile(peer, dynamic=True)) for peer in peers]
            contestants["compiled"] = data.epoch(compiled, list(peers.parameters()), loops=False)
        t = {name: ms / len(data.batches) for name, ms in setup.time(contestants).items()}
        cells = [t["hearth"], t["pyg"], speedup(t, "pyg"), t["eager"], t.get("compiled")]
        table.row(kind.__name__, *cells, speedup(t, "eager", "compiled"))


def run(setup: Setup) -> None:
    python = os.environ.get("HEARTH_PYG_LIB_PYTHON")
    if not python or setup.device.type != "cpu":
        print("\nSampling is skipped. `./dev bench sampling` sets up pyg-lib, for the CPU.")
        return
    graph = make_graph(setup, 1_000_000, 20_000_000, power_law=False)
    seeds = torch.randperm(graph.nodes)[: BATCHES * BATCH]
    x, y = torch.randn(graph.nodes, IN_CHANNELS), torch.randint(CLASSES, (graph.nodes,))
    data = Dataset(bridge.Graph(graph.edge_index, graph.nodes), x, y, seeds.split(BATCH))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"fanout": FANOUT, "batch": BATCH, "layers": LAYERS}
        tensors = {"edges": graph.edge_index, "seeds": seeds, "x": x, "y": y}
        torch.save(settings | tensors, Path(folder) / "inputs")
        with peer_process(python, "pyg_lib_peer.py", folder) as ask:
            # The two draw different neighbours, but nearly as many nodes and edges.
            sizes = torch.tensor(torch.load(Path(folder) / "sizes"))
            check_same(list(torch.tensor(data.sample()).T), list(sizes.T), tolerance=0.02)
            runs: dict[str, Work] = {"hearth": data.sample, "pyg": partial(ask, "sample")}
            t = setup.time(runs | {"loops": partial(data.sample, loops=True)})
            columns = (
                "Graph",
                "Hearth ms a batch, planned",
                "With self loops",
                "pyg-lib",
                "Speed-up",
            )
            cells = [t[name] / len(data.batches) for name in ("hearth", "loops", "pyg")]
            Table("Neighbour sampling", *columns).row(graph.name, *cells, speedup(t, "pyg"))
            epochs(setup, data, ask)
