"""PyG with pyg-lib's sampler, in their own environment: FOLDER THREADS.

Each input line names what to run once: "sample", or the layer of a sampled epoch.
"""

import sys
from pathlib import Path

import pyg_lib
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader


def main() -> None:
    folder = Path(sys.argv[1])
    torch.set_num_threads(int(sys.argv[2]))
    given = torch.load(folder / "inputs")
    index, seeds, fanout, batch = (given[key] for key in ("edges", "seeds", "fanout", "batch"))
    starts = torch.searchsorted(index[1], torch.arange(len(given["x"]) + 1))
    data = Data(x=given["x"], y=given["y"], edge_index=index)
    loader = NeighborLoader(data, fanout, seeds, batch_size=batch, is_sorted=True)
    models = {
        name: torch.nn.ModuleList(
            getattr(torch_geometric.nn, name)(**each) for each in given["layers"]
        )
        for name in ("GATConv", "GATv2Conv")
    }
    optimizers = {name: torch.optim.Adam(m.parameters(), fused=True) for name, m in models.items()}

    def sample() -> list[tuple[int, int]]:
        """The nodes and the edges of each batch."""
        draw = pyg_lib.sampler.neighbor_sample
        batches = (
            draw(starts, index[0], part, fanout, csc=True, return_edge_id=False)
            for part in seeds.split(batch)
        )
        return [(len(nodes), len(sources)) for sources, _, nodes, *_ in batches]

    def epoch(name: str) -> None:
        for each in loader:
            x = each.x
            for depth, conv in enumerate(models[name]):
                hops = len(fanout) - depth
                edges = each.edge_index[:, : sum(each.num_sampled_edges[:hops])]
                x = torch.relu(x) if depth > 0 else x
                x = conv((x, x[: sum(each.num_sampled_nodes[:hops])]), edges)
            torch.nn.functional.cross_entropy(x, each.y[: each.batch_size]).backward()
            optimizers[name].step()
            optimizers[name].zero_grad()

    torch.save(sample(), folder / "sizes")
    print("ready", flush=True)
    for line in sys.stdin:
        if line.strip() == "sample":
            sample()
        else:
            epoch(line.strip())
        print("done", flush=True)


if __name__ == "__main__":
    main()
