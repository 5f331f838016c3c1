"""hearth.patch against the same model without it, forward plus backward in float32."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GATConv

from benchmarks.finetune import MODEL, load_peer, model_folder
from benchmarks.gat import IN_CHANNELS, Graph, leaf, named_cases
from benchmarks.gnn import LAYERS, with_weights_joined
from benchmarks.harness import Setup, Table, check_same, with_gradients
from benchmarks.library import bridge, hearth, layer_like

FIVE_LAYERS: dict[str, Callable[[int, int], Any]] = {
    "GAT": lambda heads, width: GATConv(IN_CHANNELS, width, heads, add_self_loops=False),
    **LAYERS,
}


def patched_copy(model: Any) -> Any:
    ours = copy.deepcopy(model)
    report = hearth.patch(ours)
    if report.left or not report.replaced:
        raise AssertionError(f"the model was not patched whole:\n{report}")
    return ours


def graph_layer(
    setup: Setup, name: str, graph: Graph, heads: int, width: int, table: Table
) -> None:
    x = leaf(setup, graph.nodes, IN_CHANNELS)
    grad = torch.randn(graph.nodes, heads * width, device=setup.device)
    peer = FIVE_LAYERS[name](heads, width).to(setup.device)
    patched, in_cpp = patched_copy(peer), layer_like(peer)
    planned = bridge.Graph(graph.edge_index, graph.nodes)
    cpp_weights = [in_cpp.parameters()[key] for key, _ in peer.named_parameters()]
    runs = {
        "pyg": with_gradients(partial(peer, x, graph.edge_index), [x, *peer.parameters()], grad),
        "patched": with_gradients(
            partial(patched, x, graph.edge_index), [x, *patched.parameters()], grad
        ),
        "c++": with_gradients(partial(in_cpp.forward, x, planned), [x, *cpp_weights], grad),
    }
    check_same(with_weights_joined(runs["patched"]()), with_weights_joined(runs["pyg"]()))
    t = setup.time(runs)
    speedups = (f"{t['pyg'] / t[ours]:.2f}x" for ours in ("patched", "c++"))
    table.row(name, graph.name, t["patched"], *speedups, f"{t['c++'] / t['patched']:.0%}")


def graph_layers(setup: Setup) -> None:
    columns = (
        "Patched ms",
        "Speed-up over eager PyG",
        "C++ layer's speed-up",
        "Speed ÷ the C++ layer's",
    )
    table = Table(f"Patched PyG layers, {IN_CHANNELS} inputs", "Layer", "Graph", *columns)
    for case in named_cases(setup):
        for name in FIVE_LAYERS:
            graph_layer(setup, name, *case, table)


def loss_and_gradients(model: Any, ids: Tensor) -> list[Tensor]:
    loss = model(ids, labels=ids, use_cache=False).loss
    return [loss.detach(), *torch.autograd.grad(loss, [*model.parameters()])]


def language_model(setup: Setup) -> None:
    """The peak counts the weights, the gradients and the activations."""
    columns = ("Patched ms", "Unpatched ms", "Speed-up", "Peak MiB", "Peak ÷ unpatched")
    table = Table(f"Patched {MODEL}", "Tokens", *columns)
    with model_folder(setup) as folder:
        peer = load_peer(setup, folder).train()
    models = {"patched": patched_copy(peer), "unpatched": peer}
    weights_mib = sum(weight.nbytes for weight in peer.parameters()) / 2**20
    for tokens in map(setup.size, (2048, 512)):
        ids = torch.randint(peer.config.vocab_size, (1, tokens), device=setup.device)
        runs = {name: partial(loss_and_gradients, model, ids) for name, model in models.items()}
        check_same(runs["patched"](), runs["unpatched"](), 1e-2)
        t = setup.time(runs)
        ours, theirs = (weights_mib + setup.peak_mib(run) for run in runs.values())
        speedup = f"{t['unpatched'] / t['patched']:.2f}x"
        table.row(tokens, t["patched"], t["unpatched"], speedup, ours, ours / theirs)
