"""The checks of arguments that Heat's loaders and savers share."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from types import NoneType
from typing import Any

from slabio.loading.digest import summary
from slabio.parallel.comm import Steps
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


def check(steps: Steps, **arguments: Any) -> None:
    """Check the types of the arguments, and that all ranks pass the same values. Collective."""

    def facts() -> dict[str, str]:
        _check_types(**arguments)
        return {name: summary(value) for name, value in arguments.items()}

    steps.same(facts)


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
