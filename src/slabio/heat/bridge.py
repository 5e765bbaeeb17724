"""Heat's arguments, casts and arrays in slabio's terms, for its loaders and savers.

Casts follow Heat's rules, except that one which would wrap or overflow is an error.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from numbers import Integral
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from slabio.array import DistArray
from slabio.cf.casts import Cast, is_lossless
from slabio.construct import from_local
from slabio.geometry.index import Array
from slabio.labels import as_numpy
from slabio.loading.digest import summary
from slabio.parallel.comm import Comm, Team, team_of
from slabio.parallel.launch import as_comm
from slabio.structs import dataclass
from slabio.tensors import import_heat

_PATH = ("a str or os.PathLike", (str, os.PathLike))
_TEXT = ("a str", (str,))
_INTEGER = ("an int", (Integral,))
_FUNCTION = ("a function or None", (Callable, NoneType))
_EXPECTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "path": _PATH,
    "folder": _PATH,
    "dataset": _TEXT,
    "variable": _TEXT,
    "sep": _TEXT,
    "encoding": _TEXT,
    "header_lines": _INTEGER,
    "decimals": _INTEGER,
    "func": _FUNCTION,
    "sorting_func": _FUNCTION,
    "dimension_names": ("a list, a tuple or a str", (list, tuple, str, NoneType)),
}


class Default(enum.Enum):
    """A placeholder for a Heat type, as the default of ``dtype=``.

    It needs no import of Heat, and distinguishes the default from the same type passed by the
    caller.
    """

    FLOAT32 = "float32"
    INT32 = "int32"

    @property
    def heat_type(self) -> Any:
        return getattr(import_heat(), self.value)

    def __repr__(self) -> str:
        return f"ht.{self.value}"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, type) and other is self.heat_type)

    __hash__ = enum.Enum.__hash__


def check(team: Team, **arguments: Any) -> None:
    """Check the types of the arguments, and that all ranks pass the same values. Collective."""

    def facts() -> dict[str, str]:
        _check_types(**arguments)
        return {name: summary(value) for name, value in arguments.items()}

    team.same(facts)


def _check_types(**arguments: Any) -> None:
    for name, value in arguments.items():
        wanted, kinds = _EXPECTED.get(name, ("", (object,)))
        if not isinstance(value, kinds):
            raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def as_slices(slices: Any) -> tuple[slice, ...]:
    """Convert ``slices=`` to a slice for each leading axis. None stands for a whole axis."""
    items = tuple(slices) if isinstance(slices, Iterable) else () if slices is None else (slices,)
    if not all(isinstance(item, slice | None) for item in items):
        raise TypeError(f"slices takes a slice or None for each axis, not {slices!r}")
    return tuple(slice(None) if item is None else item for item in items)


def checked_dims(dims: Sequence[str], ndim: int, path: str) -> tuple[str, ...]:
    if len(dims) != ndim or not all(isinstance(dim, str) for dim in dims):
        raise ValueError(f"{path}: dimension_names={dims!r} must name each of the {ndim} axes")
    return tuple(dims)


def check_zarr_call(path: Any, slices: Any = None) -> tuple[slice, ...]:
    """Make the checks that come first in Heat's Zarr functions, and return the slices."""
    _check_types(path=path)
    select = as_slices(slices)
    if not os.fsdecode(path).lower().rstrip("/").endswith(".zarr"):
        raise ValueError(f"{path} does not end in .zarr")
    return select


_WHOLE_IN_FLOAT32 = 2**23
"""A float32 of at least this magnitude has no fraction. From twice this, it skips integers."""


@dataclass(frozen=True)
class HeatCast(Cast):
    """A cast that truncates floats to integers, and turns every nonzero value into True."""

    def __call__(self, values: Array, out: Array) -> None:
        self.check_types(values.dtype, out.dtype)
        if out.dtype.kind == "b":
            values = np.asarray(values != 0)
        elif out.dtype.kind in "iu" and values.dtype.kind in "fc":
            whole = np.trunc(values.real)
            values = np.asarray(whole + 1j * values.imag if values.dtype.kind == "c" else whole)
        super().__call__(values, out)


@dataclass(frozen=True)
class WatchedCast(HeatCast):
    """A cast that records the first value to lose its fraction or integer digits, for a warning.

    Ordinary rounding, such as that of 0.1 to float32, does not count.
    """

    losses: list[str] = field(default_factory=list)

    def __call__(self, values: Array, out: Array) -> None:
        super().__call__(values, out)
        if self.losses or not out.size or is_lossless(values.dtype, out.dtype):
            return
        if out.dtype.kind != "f":
            lost = out != values
        elif out.min() > -_WHOLE_IN_FLOAT32 and out.max() < _WHOLE_IN_FLOAT32:
            return
        else:
            with np.errstate(invalid="ignore"):
                back = out.astype(values.dtype)
            lost = (np.abs(out) >= _WHOLE_IN_FLOAT32) & (back != values)
        if np.any(lost):
            self.losses.append(f"{values[lost].flat[0]} into {out[lost].flat[0]:.0f}")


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
    team = team_of(communicator)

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
                f"the array has shape {data.shape}, but its blocks on these {team.size} ranks "
                f"add up to {array.shape}"
            )

    array = from_local(team.agree(block), data.split, comm=communicator)
    team.agree(check)
    return array


def truncated(array: DistArray, dtype: np.dtype[Any] | None, what: str) -> DistArray:
    """Cast the array to `dtype` where Heat's rules differ from those of `save`. Collective.

    Heat truncates floats to integers, where `save` rounds, and turns any nonzero number into True.
    """
    if dtype is None or array.dtype.kind + dtype.kind not in _DIFFERENT_CASTS:
        return array
    team = team_of(array.comm)
    return array.with_local(team.agree(lambda: HeatCast(what).to(array.local, dtype)))


def squeezed(array: DistArray, axes: Sequence[int]) -> DistArray:
    """Return the array without these axes, each of which has length one. Collective."""
    if not axes:
        return array
    kept = [axis for axis in range(array.ndim) if axis not in axes]
    if array.split in axes:
        array = array.resplit(kept[0] if kept else None)
    split = kept.index(array.split) if isinstance(array.split, int) else None
    return from_local(array.local.squeeze(tuple(axes)), split, comm=array.comm)
