"""Cells that netCDF4-python masks although no attribute names their value as missing.

These are cells outside the valid range, and, in a variable without ``_FillValue``, cells that hold
netCDF's default fill value. One-byte types have no default fill value.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.engine.source import Source
from slabio.file_formats.conventions import DEFAULT_FILLS
from slabio.geometry.index import Array
from slabio.schema import Attrs
from slabio.views.cast import Cast
from slabio.views.cf import declared_fill, meant_type
from slabio.views.labelled import relabelled
from slabio.views.mapped import Mapped


@dataclass(frozen=True)
class ValidRange:
    """The limits of a variable's stored values. None stands for no limit."""

    low: Any
    high: Any

    @classmethod
    def of(cls, attrs: Attrs, dtype: np.dtype[Any]) -> ValidRange | None:
        """Return the range that the attributes declare, if any.

        As in netCDF4-python, a limit counts only if the stored type holds it exactly.
        """
        meant = meant_type(attrs, dtype)

        def limits(key: str, count: int) -> list[Any]:
            given = np.ravel(attrs.get(key, ()))
            for held in (dtype, meant) if given.size == count else ():
                with suppress(TypeError, ValueError):
                    return list(Cast(key, exact=True).to(given, held).view(meant))
            return [None] * count

        low, high = limits("valid_range", 2)
        if low is None:
            (low,), (high,) = limits("valid_min", 1), limits("valid_max", 1)
        return None if low is None and high is None else cls(low, high)

    def excludes(self, values: Array) -> Any:
        """Return a mask of the values outside the range."""
        below = False if self.low is None else values < self.low
        return below | (False if self.high is None else values > self.high)


@dataclass(frozen=True, eq=False)
class _Marking:
    """Replaces the values outside a valid range with the missing value."""

    valid: ValidRange
    meant: np.dtype[Any]
    marker: Any

    def __call__(self, values: Array, out: Array) -> None:
        out[...] = np.where(self.valid.excludes(values.view(self.meant)), self.marker, values)


def with_invalid_marked(source: Source) -> Source:
    """Return the source with ``_FillValue`` in every cell that netCDF4-python would mask."""
    attrs, dtype = source.schema.attrs, source.schema.dtype
    if dtype.kind not in "iuf" or dtype.str[1:] not in DEFAULT_FILLS:
        return source
    meant, valid = meant_type(attrs, dtype), ValidRange.of(attrs, dtype)
    marker = declared_fill({"_FillValue": attrs.get("_FillValue", ())}, dtype)
    if marker is None and meant == dtype and dtype.itemsize > 1:
        marker = dtype.type(DEFAULT_FILLS[dtype.str[1:]])
    elif marker is None and valid is not None:
        # In bytes and under _Unsigned the default fill value is data, so take an invalid value.
        ends = np.array([np.iinfo(meant).max, np.iinfo(meant).min], meant)
        marker = next(iter(ends[valid.excludes(ends)].view(dtype)), None)
    if marker is None:
        return source
    attrs = {**attrs, "_FillValue": marker}
    if valid is None:
        return relabelled(source, attrs=attrs)
    return Mapped(replace(source.schema, attrs=attrs), source, _Marking(valid, meant, marker))
