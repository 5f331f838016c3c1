"""One rank of Python's DistributedDataParallel on an MLP: WIDTH BATCH STEPS [GRADIENTS_FILE]."""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn


def main() -> None:
    width, batch, steps = map(int, sys.argv[1:4])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # A file, since Python's TCP store would listen on every interface.
    dist.init_process_group(
        "gloo", f"file://{os.environ['STORE_FILE']}", rank=rank, world_size=size
    )
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    model = nn.Sequential()
    for _ in range(4):
        model.extend([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)])
    x = torch.randn(batch, width)
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(ddp(x), x)
        loss.backward()
        if len(sys.argv) == 5:
            grads = {k: p.grad.clone() for k, p in model.named_parameters() if p.grad is not None}
            save_file(grads, f"{sys.argv[4]}{rank}")
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"step_ms": 1000 * statistics.median(times), "loss": loss.item()}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
