"""NumPy slabs as PyTorch tensors and Heat arrays. Both libraries are imported on first use."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import numpy as np

from slabio.cf.casts import Cast
from slabio.errors import require
from slabio.geometry.index import Array, Shape
from slabio.parallel.comm import Comm, team_of

_HEAT_TYPES = ("b1", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16")
_WIDER = {"u2": "i4", "u4": "i8", "u8": "i8"}


def _complete(values: Array, what: str) -> Array:
    if np.ma.is_masked(values):
        raise TypeError(
            f"{what} has missing cells, which a tensor of integers cannot mark; load it with a "
            "float dtype to get NaN, or replace them with local.filled(value)"
        )
    return np.asarray(values)


def as_tensor(values: Array, device: Any, what: str) -> Any:
    """Return a PyTorch tensor, which on the CPU shares the memory of a writable array."""
    values = _complete(values, what)
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ImportError("this needs PyTorch; install it with: pip install torch") from error
    values = values if values.flags.writeable else values.copy()
    # NumPy has two type codes for uint64, and PyTorch knows only the one that "<u8" gives.
    tensor = torch.from_numpy(values.view(values.dtype.str) if values.dtype.kind == "u" else values)
    # Moving to "cpu:0" would copy.
    return tensor if device is None or torch.device(device).type == "cpu" else tensor.to(device)


def import_heat() -> ModuleType:
    return require("heat", "heat")


def holding_type(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    """Return the type in which Heat can hold values of `dtype`. `what` names them in an error."""
    code = _WIDER.get(dtype.str[1:], dtype.str[1:])
    if code not in _HEAT_TYPES:
        raise TypeError(f"{what}: Heat has no type for {dtype}")
    return np.dtype(code)


def as_dndarray(
    slab: Array,
    shape: Shape,
    split: int | None,
    is_balanced: bool,
    comm: Comm,
    device: Any,
    what: str,
    heat_comm: Any = None,
) -> Any:
    """Wrap the ranks' slabs in a Heat array. Collective for integers only.

    `heat_comm` is Heat's object for `comm`, if the caller has it.
    """
    heat = import_heat()
    device = heat.sanitize_device(device)
    dtype = holding_type(slab.dtype, what)

    def widen() -> Array:
        return Cast(what).to(_complete(slab, what), dtype)

    # Integers may be missing or too large, and on some ranks only.
    widened = team_of(comm).agree(widen) if slab.dtype.kind in "iu" else widen()
    tensor = as_tensor(widened, device.torch_device, what)
    kind = heat.canonical_heat_type(tensor.dtype)
    ranks = _heat_comm(comm) if heat_comm is None else heat_comm
    return heat.DNDarray(tensor, shape, kind, split, device, ranks, is_balanced)


def _heat_comm(comm: Comm) -> Any:
    """Return Heat's communicator for the ranks of `comm`."""
    heat = import_heat()
    if comm.mpi is None and comm.size > 1:
        raise TypeError("Heat works over MPI, and this array lies on a PyTorch process group")
    # Heat's own communicators are duplicates of MPI's.
    if comm.mpi == heat.MPI.COMM_WORLD or (comm.mpi is None and heat.MPI_WORLD.size == 1):
        return heat.MPI_WORLD
    if comm.mpi is None or comm.mpi == heat.MPI.COMM_SELF:
        return heat.MPI_SELF
    known = (c for c in (heat.get_comm(), heat.MPI_WORLD, heat.MPI_SELF) if c.handle == comm.mpi)
    return next(known, None) or heat.MPICommunication(comm.mpi)
