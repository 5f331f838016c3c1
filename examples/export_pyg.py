"""Writes a PyG node-classification data set as a folder that train_gat reads.

python examples/export_pyg.py out/citeseer Planetoid root=downloads name=CiteSeer
python examples/export_pyg.py out/karate KarateClub --random-split
"""

import argparse
import ast
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
import torch_geometric
from torch_geometric.data import Batch, Data

SPLITS = ("train", "val", "test")


def write_lines(path: Path, header: str, lines: Iterable[str]) -> None:
    with path.open("w") as file:
        file.write(header + "\n")
        file.writelines(line + "\n" for line in lines)


def write_features(path: Path, x: torch.Tensor) -> None:
    size = f"{x.size(0)} {x.size(1)}"
    if x.layout == torch.strided and x.count_nonzero() > x.numel() / 4:
        header = f"%%MatrixMarket matrix array real general\n{size}"
        write_lines(path, header, (f"{v:.9g}" for column in x.t() for v in column.tolist()))
        return
    x = x.to_sparse_coo().coalesce()
    header = f"%%MatrixMarket matrix coordinate real general\n{size} {x.values().numel()}"
    entries = zip((x.indices().t() + 1).tolist(), x.values().tolist(), strict=True)
    write_lines(path, header, (f"{row} {column} {v:.9g}" for (row, column), v in entries))


def split_names(data: Data, labels: torch.Tensor, random_split: bool) -> list[str]:
    if random_split:
        rank = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) / len(labels)
        masks = [rank < 0.6, (rank >= 0.6) & (rank < 0.8), rank >= 0.8]
    elif all(f"{name}_mask" in data for name in SPLITS):
        # Some sets hold several splits, one in each column.
        masks = [data[f"{name}_mask"].view(len(labels), -1)[:, 0] for name in SPLITS]
    else:
        raise ValueError("it lacks a train, val or test mask; pass --random-split")
    names = ["none"] * len(labels)
    for name, mask in zip(SPLITS, masks, strict=True):
        for node in (mask.bool() & (labels >= 0)).nonzero().flatten().tolist():
            names[node] = name
    return names


def export(data: Data, folder: Path, random_split: bool = False) -> None:
    """Nodes without features get one-hot ones."""
    if not isinstance(data, Data):
        raise ValueError("it is not a homogeneous graph; call to_homogeneous() and then export()")
    nodes = data.num_nodes
    if data.y is None or data.y.numel() != nodes or (data.y.nan_to_num() % 1).any():
        raise ValueError("it does not have one class for each node")
    labels = data.y.flatten().nan_to_num(-1).long().clamp_min(-1)
    rows = enumerate(zip(labels.tolist(), split_names(data, labels, random_split), strict=True))
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "nodes.csv", "id,label,split", (f"{i},{y},{s}" for i, (y, s) in rows))

    header, edges = "source,target", [f"{a},{b}" for a, b in data.edge_index.t().tolist()]
    if data.edge_weight is not None:
        header += ",weight"
        edges = [f"{e},{w:.9g}" for e, w in zip(edges, data.edge_weight.tolist(), strict=True)]
    write_lines(folder / "edges.csv", header, edges)

    one_hot = torch.sparse.spdiags(torch.ones(nodes), torch.tensor([0]), (nodes, nodes))
    write_features(folder / "features.mtx", one_hot if data.x is None else data.x.float())


def parse_value(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("dataset", help="a class in torch_geometric.datasets")
    parser.add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="for its constructor")
    parser.add_argument("--random-split", action="store_true", help="split the nodes 60/20/20")
    args = parser.parse_args()
    try:
        pairs = (argument.partition("=") for argument in args.arguments)
        dataset = getattr(torch_geometric.datasets, args.dataset)(
            **{key: parse_value(value) for key, _, value in pairs}
        )
        graphs = list(dataset)
        data = graphs[0] if len(graphs) == 1 else Batch.from_data_list(graphs)
        export(data, args.folder, args.random_split)
    except (AttributeError, OSError, TypeError, ValueError) as error:
        sys.exit(f"export_pyg: {args.dataset}: {error}")


if __name__ == "__main__":
    main()
