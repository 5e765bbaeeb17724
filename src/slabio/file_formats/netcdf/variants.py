"""Which of netCDF's file formats a save writes: that of ``netcdf_format=``, or the file's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.file_formats.base import Catalog
from slabio.file_formats.netcdf.header import types_of
from slabio.schema import Schema

_VERSIONS = {"netcdf4": None, "cdf1": 1, "cdf2": 2, "cdf5": 5}
_TIME_UNITS = re.compile(r".* since |\w*seconds$|minutes$|hours$|days$")


def classic_version(path: str, options: Mapping[str, Any], existing: Catalog | None) -> int | None:
    """Return the version to write: 1, 2 or 5 for a classic file, and None for netCDF-4."""
    asked = options.get("netcdf_format")
    if asked not in (None, *_VERSIONS):
        raise ValueError(
            f"{path}: netcdf_format must be one of {', '.join(_VERSIONS)}, not {asked!r}"
        )
    if existing is None:
        return _VERSIONS[asked or "netcdf4"]
    own = "netcdf4" if existing.version is None else f"cdf{existing.version}"
    if asked not in (None, own):
        raise ValueError(
            f"{path} is {own}, and an update keeps that format; leave out netcdf_format={asked!r}, "
            "or make a copy in that format with slabio.convert"
        )
    return _VERSIONS[own]


def label_type(schema: Schema, version: int | None) -> np.dtype[Any]:
    """Return the type in which to store a coordinate or a time.

    Python's integers and NumPy's dates arrive as int64, which CDF-1 and CDF-2 lack. Counts of time
    soon outgrow int32, so they become float64.
    """
    dtype = schema.dtype
    if version is None or dtype.kind not in "iu" or dtype.newbyteorder(">") in types_of(version):
        return dtype
    return np.dtype("f8" if _TIME_UNITS.match(str(schema.attrs.get("units"))) else "i4")
