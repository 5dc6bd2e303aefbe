"""Trains one model under each of torch's wrappers on a GPU, and prints the losses.

It knows nothing of memwatch.
"""

import os
from collections import OrderedDict

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)


class Checkpointed(nn.Sequential):
    def forward(self, batch):
        return checkpoint(super().forward, batch, use_reentrant=False)


def fully_sharded(model):
    mesh = distributed.device_mesh.init_device_mesh("cuda", [1])
    fsdp.fully_shard(model[0], mesh=mesh)
    return fsdp.fully_shard(model, mesh=mesh)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": fsdp.FullyShardedDataParallel,
    "fully_shard": fully_sharded,
    "checkpoint": lambda model: Checkpointed(OrderedDict(model.named_children())),
    "graphed": lambda model: torch.cuda.make_graphed_callables(model, (torch.ones(32, 64).cuda(),)),
    "compiled": lambda model: torch.compile(model, mode="reduce-overhead"),
}

if __name__ == "__main__":
    torch.cuda.set_device(0)
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    for name, wrap in WRAPPERS.items():
        torch.manual_seed(0)
        model = nn.Sequential()
        model.add_module(name, nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True)))
        model.append(nn.Linear(64, 1))
        model = wrap(model.cuda())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            (loss := model(torch.randn(32, 64).cuda()).square().mean()).backward()
            optimizer.step()
            print(name, loss.item().hex())
    distributed.destroy_process_group()
