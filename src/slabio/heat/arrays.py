"""Heat's arrays and communicators as slabio's, and back."""

from __future__ import annotations

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from slabio.array import DistArray
from slabio.construct import from_local
from slabio.errors import require
from slabio.geometry.index import Array
from slabio.labels import Labels, as_numpy
from slabio.parallel.comm import Comm, steps_of
from slabio.parallel.launch import as_comm
from slabio.views.cast import Cast

DNDarray: TypeAlias = Any
"""Heat's array, which cannot be named without importing PyTorch and starting MPI."""

_HEAT_TYPES = ("b1", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16")
_WIDER = {"u2": "i4", "u4": "i8", "u8": "i8"}


def library() -> ModuleType:
    return require("heat", "heat")


def holding_type(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    """The type in which Heat can hold values of `dtype`."""
    code = _WIDER.get(dtype.str[1:], dtype.str[1:])
    if code not in _HEAT_TYPES:
        raise TypeError(f"{what}: Heat has no type for {dtype}")
    return np.dtype(code)


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """What Heat takes a ``dtype=`` argument for; its ``float`` and ``int`` have 32 bits."""
    kind = library().canonical_heat_type(dtype).torch_type()
    result: np.dtype[Any] = np.dtype(str(kind).removeprefix("torch."))
    return result


def wrap(array: DistArray, device: Any = None, comm: Any = None) -> DNDarray:
    """A Heat array around the slabs. `comm` is Heat's name for the array's communicator."""
    heat = library()
    device = heat.sanitize_device(device)
    if isinstance(array.split, tuple):
        array = array.resplit(array.split[0])
    what = array.name or "the array"
    dtype = holding_type(array.dtype, what)

    def widen() -> Array:
        return Cast(what).to(array.local, dtype)

    if dtype != array.dtype:
        # Only these values can fail to fit, and they may do so on some ranks only.
        local = steps_of(array.comm).agree(widen) if array.dtype == np.uint64 else widen()
        array = DistArray(local, array._partition, Labels(None, array.dims, {}, {}), array.comm)
    tensor = array.to_torch(device.torch_device)
    return heat.DNDarray(
        tensor,
        array.shape,
        heat.canonical_heat_type(tensor.dtype),
        array.split,
        device,
        _heat_comm(array.comm) if comm is None else comm,
        array.is_balanced,
    )


def _heat_comm(comm: Comm) -> Any:
    heat = library()
    # Heat's own communicators are duplicates of MPI's.
    if comm.mpi == heat.MPI.COMM_WORLD or (comm.mpi is None and heat.MPI_WORLD.size == 1):
        return heat.MPI_WORLD
    if comm.mpi is None or comm.mpi == heat.MPI.COMM_SELF:
        return heat.MPI_SELF
    known = (c for c in (heat.get_comm(), heat.MPI_WORLD, heat.MPI_SELF) if c.handle == comm.mpi)
    return next(known, None) or heat.MPICommunication(comm.mpi)


def unwrap(data: DNDarray, comm: Any = None) -> DistArray:
    """Collective: the blocks as they are, balanced or not, without a copy on the CPU."""
    heat = library()
    if not isinstance(data, heat.DNDarray):
        raise TypeError(f"data must be a Heat array, not {type(data).__name__}")
    communicator = as_comm((data.comm if comm is None else heat.sanitize_comm(comm)).handle)
    steps = steps_of(communicator)

    def block() -> Array:
        local = as_numpy(data.larray, contiguous=True)
        if local.size or data.split is None or 0 in data.shape:
            return local
        # Indexing can leave an empty block with other axes, or another type, than the rest.
        shape = [0 if axis == data.split else n for axis, n in enumerate(data.shape)]
        return np.empty(shape, numpy_type(data.dtype))

    def check() -> None:
        if array.shape != tuple(data.shape):
            raise ValueError(
                f"the array has shape {data.shape}, but its blocks on these {steps.size} ranks "
                f"add up to {array.shape}"
            )

    array = from_local(steps.agree(block), data.split, comm=communicator)
    steps.agree(check)
    return array
