"""DGL's GAT aggregation, in DGL's own environment: FOLDER THREADS. Each input line runs it once."""

import sys
from pathlib import Path

import dgl
import torch


def main() -> None:
    folder = Path(sys.argv[1])
    torch.set_num_threads(int(sys.argv[2]))
    index, grad, *inputs = torch.load(folder / "inputs")
    x, source, target = inputs
    graph = dgl.graph((index[0], index[1]), num_nodes=len(x), idtype=torch.int32)
    graph.create_formats_()

    def run() -> list[torch.Tensor]:
        scores = dgl.ops.u_add_v(graph, source[..., None], target[..., None])
        weights = dgl.ops.edge_softmax(graph, torch.nn.functional.leaky_relu(scores, 0.2))
        out = dgl.ops.u_mul_e_sum(graph, x, weights)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    torch.save(run(), folder / "outputs")
    print("ready", flush=True)
    for _ in sys.stdin:
        run()
        print("done", flush=True)


if __name__ == "__main__":
    main()
