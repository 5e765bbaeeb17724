"""Where the shards of a PyTorch DTensor lie in the global array."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from slabio.geometry.index import Box, Shape
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Comm
from slabio.parallel.launch import as_comm


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def comm_of(tensor: Any, comm: Any) -> Comm:
    """Return the communicator for a DTensor: `comm`, or by default the ranks of its device mesh."""
    from slabio.parallel.gloo import TorchComm

    members = sorted(tensor.device_mesh.mesh.flatten().tolist())
    found = TorchComm(members) if comm is None else as_comm(comm)
    if found.size != len(members):
        raise ValueError(f"the DTensor lies on {len(members)} ranks, but comm has {found.size}")
    return found


def plainly_sharded(tensor: Any) -> Any:
    """Reduce a DTensor's partial sums and gather its strided shards. Collective in PyTorch."""
    from torch.distributed.tensor import Replicate, Shard

    plain = tuple(p if type(p) is Shard else Replicate() for p in tensor.placements)
    return tensor.detach().redistribute(placements=plain)


def box_of(tensor: Any) -> Box:
    """Return the box of this rank's shard. Each mesh axis in turn splits like ``torch.chunk``."""
    cells, mesh = [range(n) for n in tensor.shape], tensor.device_mesh
    for placement, count, at in zip(
        tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if placement.is_shard():
            size = -(-len(cells[placement.dim]) // count)
            cells[placement.dim] = cells[placement.dim][at * size : (at + 1) * size]
    if (found := tuple(tensor.to_local().shape)) != (expected := tuple(map(len, cells))):
        raise ValueError(
            f"the DTensor's shard has shape {found}, but its placements call for {expected}; "
            "for blocks of any length, pass them to from_local as plain tensors"
        )
    return tuple(slice(index.start, index.stop) for index in cells)


def partition_of(shape: Shape, boxes: Sequence[Box]) -> Partition:
    """Return the partition of the ranks' shards. Of several replicas, the first holds the slab."""
    if all(box == tuple(slice(0, n) for n in shape) for box in boxes):
        return Partition.balanced(shape, (), len(boxes))
    nothing = (slice(0, 0),) * len(shape)
    first = {repr(box): rank for rank, box in reversed(list(enumerate(boxes)))}
    held = [box if first[repr(box)] == rank else nothing for rank, box in enumerate(boxes)]
    if (partition := Partition.of_boxes(shape, held)) is None:
        raise ValueError(f"the shards of these ranks do not make up a DTensor of shape {shape}")
    return partition
