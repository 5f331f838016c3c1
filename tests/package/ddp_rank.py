"""One of two ranks. A patched model under DDP must get the gradients of the unpatched one."""

import copy
import sys

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GAT

from benchmarks.library import hearth
from tests.models.tiny import SIZES, assert_close

rank, store = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
torch.manual_seed(rank)
ids, graph = torch.randint(97, (2, 40)), (torch.randn(30, 6), torch.randint(30, (2, 90)))
for peer, loss_of in [
    (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
        lambda m: m(ids, labels=ids).loss,
    ),
    (GAT(6, 8, num_layers=2), lambda m: m(*graph).square().mean()),
]:
    peer = DistributedDataParallel(peer)
    ours = DistributedDataParallel(copy.deepcopy(peer.module))
    assert hearth.patch(ours).replaced
    with hearth.record_paths() as reports:
        for model in [ours, peer] * 2:
            loss_of(model).backward()
    assert {report.op for report in reports} & {"linear_cross_entropy", "gat_aggregate"}
    for actual, expected in zip(ours.parameters(), peer.parameters(), strict=True):
        assert_close(actual.grad, expected.grad)
torch.distributed.destroy_process_group()
