"""Frozen descriptions of variables."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from slabio.geometry.index import Array, Shape

Attrs: TypeAlias = Mapping[str, Any]


@functools.cache
def default_dims(ndim: int) -> tuple[str, ...]:
    """The names of dimensions that nobody has named."""
    return tuple(f"dim_{axis}" for axis in range(ndim))


def native(dtype: Any) -> np.dtype[Any]:
    result: np.dtype[Any] = np.dtype(dtype)
    return result if result.isnative else result.newbyteorder("=")


def own_copy(attrs: Attrs) -> dict[str, Any]:
    """Attributes for a user, who may change them; schemas are shared."""
    return copy.deepcopy(dict(attrs))


def group_of(name: str) -> str:
    """The group that holds the variable `name`; the root is ``""``."""
    return name.rpartition("/")[0]


def leaf_of(name: str) -> str:
    return name.rpartition("/")[2]


MOST_DIMS = 32
"""HDF5's limit, kept in all formats so that any saved array can be converted."""
DEEPEST_GROUP = 64


@dataclass(frozen=True, eq=False)
class Schema:
    """A variable without its values: as found in a file, or as it is to be stored.

    Text of any length has the type ``object`` and holds `str`.
    """

    shape: Shape
    dtype: np.dtype[Any]
    """In native byte order."""
    dims: tuple[str, ...]
    attrs: Attrs = field(default_factory=dict)
    coords: tuple[str, ...] = ()
    """The full names of the variables that are its coordinates."""
    chunks: Shape | None = None
    compression: str | None = None
    level: int | None = None
    unlimited: frozenset[str] = frozenset()
    """The dimensions along which it can grow."""
    fill_value: Any = None
    """What unwritten cells read as. Only the attribute ``_FillValue`` marks cells as missing."""
    type_name: str | None = None
    """The name that netCDF has for its type, if that is an enum, a record or a ragged array."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_masked(self) -> bool:
        """Whether missing cells read as NaN, as they do after decoding."""
        return isinstance(self.fill_value, float | np.floating) and math.isnan(self.fill_value)

    @property
    def has_named_dims(self) -> bool:
        return self.dims != default_dims(self.ndim)


@dataclass(frozen=True, eq=False)
class Coordinate:
    """The labels along some dimensions of an array. Every rank holds all of them."""

    __module__ = "slabio"

    values: Array
    dims: tuple[str, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    _dropped: frozenset[str] = field(default=frozenset(), repr=False)
    """The dimensions that it ran along before a selection, so an append can extend it."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)
