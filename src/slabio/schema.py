"""Immutable descriptions of variables and coordinates, and helpers for their names."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabio.geometry.index import Array, Shape
from slabio.structs import dataclass

Attrs: TypeAlias = Mapping[str, Any]
_IMMUTABLE = (str, float, int, np.number)


@functools.cache
def default_dims(ndim: int) -> tuple[str, ...]:
    """Return ``dim_0``, ``dim_1``, ...: the names of dimensions that have none."""
    return tuple(f"dim_{axis}" for axis in range(ndim))


def native(dtype: Any) -> np.dtype[Any]:
    """Return `dtype` in this machine's byte order."""
    result: np.dtype[Any] = np.dtype(dtype)
    return result if result.isnative else result.newbyteorder("=")


def own_copy(attrs: Attrs) -> dict[str, Any]:
    """Return a deep copy of attributes for a user, since schemas are shared and must not change."""
    return {key: _own(value) for key, value in attrs.items()}


def _own(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_own, value))
    return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)


def group_of(name: str) -> str:
    """Return the path of the group that holds the variable `name`; the root is ``""``."""
    return name.rpartition("/")[0]


def leaf_of(name: str) -> str:
    """Return a variable's name without the path of its group."""
    return name.rpartition("/")[2]


MOST_DIMS = 32
"""The most dimensions of a variable.

It is HDF5's limit, and holds for all formats, so that any saved array can be converted.
"""
DEEPEST_GROUP = 64
"""The deepest nesting of groups that is read or written."""


class Encoding(NamedTuple):
    """How a variable is stored in the file that it comes from, so that a copy can do likewise.

    Joins, selections and casts pass it on unchanged, so it may describe other axes and another
    type than the variable now has.
    """

    dtype: np.dtype[Any]
    """The stored type, byte order included."""
    dims: tuple[str, ...]
    """The dimensions that `chunks` and `shards` run along, under the names that they have now."""
    chunks: Shape | None = None
    compression: str | None = None
    """The nearest value of ``compression=``. None leaves it to the default of a copy's format."""
    level: int | None = None
    shuffle: bool | None = False
    """Whether the bytes are shuffled first. In a plan, None leaves it to the format's default."""
    checksum: bool = False
    blosc: tuple[str, int] = ("lz4", 1)
    """If the codec is Blosc: its compressor, and its shuffle (0 none, 1 bytes, 2 bits)."""
    shards: Shape | None = None
    name: str | None = None
    """The variable's path in an HDF5 or netCDF file."""
    stored_dims: tuple[str, ...] = ()
    """The names of its dimensions there."""
    exact: Any = None
    """The format's own description: HDF5's filter pipeline, or the metadata of a Zarr array."""
    value_filters: object = ()
    """The filters of `exact` that may hold only some values, in a form that can be compared."""
    opaque_attrs: tuple[str, ...] = ()
    """The attributes that only a file of the same format can hold, such as HDF5's references."""
    keeps_codec: bool = True
    """False in a plan whose options name another codec or level, which `exact` does not have."""

    def joined_with(self, others: Iterable[Encoding | None]) -> Encoding:
        """Return the encoding of a join, without filters that may not hold the others' values."""
        if not self.value_filters or all(
            other is not None and other.value_filters == self.value_filters for other in others
        ):
            return self
        return self._replace(exact=None, value_filters=())


@dataclass(frozen=True, eq=False)
class Schema:
    """A variable without its values: as found in a file, or as it is to be stored.

    Text of any length has the type ``object`` and holds `str`.
    """

    shape: Shape
    dtype: np.dtype[Any]
    """The type of a cell, in native byte order."""
    dims: tuple[str, ...]
    attrs: Attrs = field(default_factory=dict)
    coords: tuple[str, ...] = ()
    """The full names of the variable's coordinates."""
    chunks: Shape | None = None
    compression: str | None = None
    level: int | None = None
    unlimited: frozenset[str] = frozenset()
    """The dimensions along which the variable can grow."""
    fill_value: Any = None
    """The value of cells that were never written.

    It does not mark them as missing; `slabio.cf.missing` says what does.
    """
    type_name: str | None = None
    """netCDF's name for a user-defined type: an enum, a compound or a variable-length array."""
    implied_fill: Any = None
    """A value that marks missing cells by the rule of the file's format, with no attribute.

    It is netCDF's default fill value, or ParFlow's value for inactive cells.
    """
    is_decoded: bool = False
    """Whether the CF attributes have been applied, so that missing integers are to be masked."""
    encoding: Encoding | None = None
    """How its source stores it. In a plan, this is set only if the new variable is to follow it."""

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


@dataclasses.dataclass(frozen=True, eq=False)
class Coordinate:
    """The labels along some dimensions of an array. Every rank holds all of them.

    Attributes
    ----------
    values : numpy.ndarray
        The labels of the whole array.
    dims : tuple of str
        The dimensions that they run along; none for a scalar coordinate.
    attrs : dict
        Their attributes, such as ``units``.

    Examples
    --------
    >>> labels = {"x": ([0, 5], {"units": "m"})}
    >>> x = slabio.distribute(np.zeros(2), dims=["x"], coords=labels).coords["x"]
    >>> x.values, x.dims, x.attrs
    (array([0, 5]), ('x',), {'units': 'm'})
    """

    __module__ = "slabio"

    values: Array
    dims: tuple[str, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    _dropped: frozenset[str] = field(default=frozenset(), repr=False)
    """The dimensions that an integer selection removed.

    An append along one extends the coordinate.
    """
    _implied_fill: Any = field(default=None, repr=False)
    """The `Schema.implied_fill` of the variable that it was read from."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)
