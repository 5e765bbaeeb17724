"""Converting Heat's arrays to `DistArray` objects that are ready to be saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from slabio.array import DistArray
from slabio.construct import from_local
from slabio.geometry.index import Array
from slabio.heat.casts import HeatCast
from slabio.labels import as_numpy
from slabio.parallel.comm import Comm, steps_of
from slabio.parallel.launch import as_comm
from slabio.tensors import import_heat

DNDarray: TypeAlias = Any
"""Heat's array, which cannot be named without importing PyTorch and starting MPI."""

_DIFFERENT_CASTS = ("fi", "fu", "ci", "cu", "ib", "ub", "fb", "cb")
"""The pairs of old and new dtype kinds for which Heat's cast differs from slabio's."""


def comm_for(heat_comm: Any) -> Comm:
    """Return slabio's communicator for one of Heat's. None stands for Heat's default."""
    return as_comm(import_heat().sanitize_comm(heat_comm).handle)


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """Return the NumPy type for Heat's ``dtype=``, in which ``float`` and ``int`` have 32 bits."""
    kind = import_heat().canonical_heat_type(dtype).torch_type()
    result: np.dtype[Any] = np.dtype(str(kind).removeprefix("torch."))
    return result


def unwrap(data: DNDarray, comm: Any = None) -> DistArray:
    """Return a Heat array as a `DistArray`, without a copy on the CPU. Collective."""
    heat = import_heat()
    if not isinstance(data, heat.DNDarray):
        raise TypeError(f"data must be a Heat array, not {type(data).__name__}")
    communicator = comm_for(data.comm if comm is None else comm)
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


def truncated(array: DistArray, dtype: np.dtype[Any] | None, what: str) -> DistArray:
    """Cast the array to `dtype` where Heat's rules differ from those of `save`. Collective.

    Heat truncates floats to integers, where `save` rounds, and turns any nonzero number into True.
    """
    if dtype is None or array.dtype.kind + dtype.kind not in _DIFFERENT_CASTS:
        return array
    steps = steps_of(array.comm)
    return array.with_local(steps.agree(lambda: HeatCast(what).to(array.local, dtype)))


def squeezed(array: DistArray, axes: Sequence[int]) -> DistArray:
    """Return the array without these axes, each of which has length one. Collective."""
    if not axes:
        return array
    kept = [axis for axis in range(array.ndim) if axis not in axes]
    if array.split in axes:
        array = array.resplit(kept[0] if kept else None)
    split = kept.index(array.split) if isinstance(array.split, int) else None
    return from_local(array.local.squeeze(tuple(axes)), split, comm=array.comm)
