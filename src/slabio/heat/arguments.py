"""The checks of arguments that many of the functions share."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable
from numbers import Integral
from types import NoneType
from typing import Any

from slabio.heat.arrays import library
from slabio.loading.digest import summary
from slabio.parallel.comm import Steps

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
    """A default type. Heat's own would need its import, and could not be told from a choice."""

    FLOAT32 = "float32"
    INT32 = "int32"

    @property
    def heat_type(self) -> Any:
        return getattr(library(), self.value)

    def __repr__(self) -> str:
        return f"ht.{self.value}"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, type) and other is self.heat_type)

    __hash__ = enum.Enum.__hash__


def check(steps: Steps, **arguments: Any) -> None:
    """Collective: each argument has the type that its name calls for, and all ranks pass it."""

    def facts() -> dict[str, str]:
        for name, value in arguments.items():
            wanted, kinds = _EXPECTED.get(name, ("", (object,)))
            if not isinstance(value, kinds):
                raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
        return {name: summary(value) for name, value in arguments.items()}

    steps.same(facts)


def as_slices(slices: Any) -> tuple[slice, ...]:
    """One slice for each of the leading axes; None takes a whole axis."""
    items = tuple(slices) if isinstance(slices, Iterable) else () if slices is None else (slices,)
    if not all(isinstance(item, slice | None) for item in items):
        raise TypeError(f"slices takes a slice or None for each axis, not {slices!r}")
    return tuple(slice(None) if item is None else item for item in items)


def check_zarr_path(path: str) -> None:
    if not path.lower().rstrip("/").endswith(".zarr"):
        raise ValueError(f"{path} does not end in .zarr")
