"""A PyTorch job that saves DTensors from the device that its argument names, under torchrun."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import slabio

device = sys.argv[1]
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
group, mesh = dist.group.WORLD, init_device_mesh(device, (dist.get_world_size(),))
whole = torch.arange(35, dtype=torch.float64, device=device).reshape(5, 7)
placements = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate()}
slabio.save({k: distribute_tensor(whole, mesh, [p]) for k, p in placements.items()}, "model.h5")

slab = slabio.load("model.h5", "rows", split=1, comm=group).to_torch(device)
assert slab.device.type == device
slabio.save(slabio.from_local(slab, 1, comm=group), "model.h5", "again", mode="a")
dist.destroy_process_group()
