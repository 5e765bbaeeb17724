"""What netCDF can hold: its names, its variants, and the limits of its classic data model."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.file_formats.base import Plan
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.netcdf.classic import types_of
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass

_LONGEST = 255
_LEGAL = re.compile(r"[^\x00-/:-@\[-^`{-\x7f]([^\x00-\x1f/\x7f]*[^\x00-\x20/\x7f])?")


def check_names(plan: Plan, path: str) -> None:
    """Check the name of every group, variable, dimension and attribute that `plan` brings.

    The library refuses other names when it writes, and trusts them when it reads: a long one
    overruns its buffer, and one in another Unicode form cannot be looked up.
    """
    known = plan.existing.groups if plan.existing else {}
    for group, attrs in plan.groups.items():
        for name in (*(group.split("/") if group and group not in known else ()), *attrs):
            check_name(name, f"{path}: {group}" if group else path)
    for variable, schema in plan.created.items():
        for name in (*variable.split("/"), *schema.dims, *schema.attrs):
            check_name(name, f"{path}: {variable:.300}")


def check_name(name: Any, what: str = "") -> None:
    if not isinstance(name, str) or re.search(r"[\ud800-\udfff]", name):
        rule = "a name is Unicode text"
    elif len(name.encode()) > _LONGEST:
        rule = f"it has {len(name.encode())} bytes, and the limit is {_LONGEST}"
    elif not _LEGAL.fullmatch(name):
        rule = (
            "a name starts with a letter, a digit or '_', has no '/' or control character, and "
            "does not end with a space"
        )
    elif not unicodedata.is_normalized("NFC", name):
        rule = "it must be in Unicode's NFC form; see unicodedata.normalize"
    else:
        return
    problem = f"netCDF does not allow the name {name!r:.300}: {rule}"
    raise ValueError(f"{what}: {problem}" if what else problem)


RECODED = "bMm"
"""The dtype kinds that are stored as numbers: booleans, dates and durations."""
_TIME_UNITS = re.compile(r".* since |\w*seconds$|minutes$|hours$|days$")


def label_type(schema: Schema, version: int | None) -> np.dtype[Any]:
    """Return the type in which to store a coordinate or a time.

    Python's integers and NumPy's dates arrive as int64, which CDF-1 and CDF-2 lack. Counts of time
    soon outgrow int32, so they become float64.
    """
    dtype = schema.dtype
    if version is None or dtype.kind not in "iu" or dtype.newbyteorder(">") in types_of(version):
        return dtype
    return np.dtype("f8" if _TIME_UNITS.match(str(schema.attrs.get("units"))) else "i4")


@dataclass(frozen=True)
class ClassicModel(Capacity):
    """The limits of netCDF's classic data model: few types, no groups, one unlimited dimension.

    CDF-1, 2 and 5 follow it, and so does a netCDF-4 file with the attribute ``_nc3_strict``. The
    library cannot read such a file once it holds anything more.
    """

    has_enums = False
    label: str
    """The name of the format in messages, such as "CDF-1"."""
    version: int
    """The version of CDF whose types it has."""
    remedy: str
    """What the user can do to get a file without these limits, in the imperative."""

    def check(self, plan: Plan, path: str) -> None:
        """Refuse the plan's groups, and name all its new variables whose types are missing."""
        if groups := [g for g in plan.groups if g] + [n for n in plan.created if "/" in n]:
            raise ValueError(f"{path}: {self.label} has no groups for {groups[0]!r}; {self.remedy}")
        wrong = [
            f"{'text' if schema.dtype.kind in 'OUT' else schema.dtype} ({name!r})"
            for name, schema in plan.created.items()
            if not self.has(schema.dtype)
        ]
        if wrong:
            names = ", ".join(
                "S1" if dtype.kind == "S" else dtype.name for dtype in types_of(self.version)
            )
            raise TypeError(
                f"{path}: {self.label} has no type for {', '.join(wrong)}; cast the values to one "
                f"of {names}, or {self.remedy}"
            )

    def not_unlimited(self, dim: str, what: str) -> ValueError:
        """Return the error for a second unlimited dimension, or one that is not the first axis."""
        return ValueError(
            f"{what}: {self.label} has one unlimited dimension, which comes first, so {dim!r} "
            f"cannot be unlimited or empty here; {self.remedy}"
        )

    def stored_attrs(self, attrs: Attrs, what: str) -> dict[str, Array]:
        """Convert each attribute to a big-endian 1-D array. Text becomes an array of bytes."""
        return {
            name: self._stored(value, f"{what}: the attribute {name!r}")
            for name, value in attrs.items()
        }

    def narrowed(self, attrs: Attrs, what: str) -> dict[str, Any]:
        """Return attributes in the model's types, as a netCDF-4 file takes them."""
        return {
            key: value.tobytes() if value.dtype.kind == "S" else value.astype(value.dtype.type)
            for key, value in self.stored_attrs(attrs, what).items()
        }

    def has(self, dtype: np.dtype[Any]) -> bool:
        return dtype.kind in "iufS" and dtype.newbyteorder(">") in types_of(self.version)

    def _stored(self, value: Any, what: str) -> Array:
        if value is None or isinstance(value, Mapping):
            import json

            value = json.dumps(value, ensure_ascii=False)
        try:
            if isinstance(value, str | bytes):
                return np.frombuffer(
                    value.encode(errors="surrogateescape") if isinstance(value, str) else value,
                    "S1",
                )
            values = np.asarray(value)
        except ValueError as error:
            raise TypeError(f"{what} cannot be stored: {error}") from None
        if values.dtype.kind == "b":
            values = values.astype(np.int8)
        # Python's integers arrive as int64, however small they are.
        is_missing_integer = values.dtype.kind in "iu" and not self.has(values.dtype)
        if is_missing_integer and np.all(values == values.astype(np.int32)):
            values = values.astype(np.int32)
        if values.dtype.kind == "S" or not self.has(values.dtype) or values.ndim > 1:
            raise TypeError(
                f"{what} cannot be stored in {self.label}: it is {value!r:.60}; {self.remedy}"
            )
        return values.astype(values.dtype.newbyteorder(">")).reshape(-1)

    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        dtype = schema.dtype
        if "/" in name:
            self.check_group(name)
        for part in (name, *schema.dims):
            check_name(part)
        # Coordinates and times take another type of number, if that is exact.
        may_change = is_label or " since " in str(schema.attrs.get("units"))
        if not (dtype.kind in RECODED + "iu" * may_change or self.has(dtype)):
            kind = "cells of any length" if dtype.kind in "OUT" else dtype
            raise TypeError(f"{self.label} has no type for {kind}")

    def check_group(self, name: str) -> None:
        raise ValueError(f"{self.label} has no groups")

    def check_attribute(self, name: str, value: Any) -> None:
        check_name(name)
        self.stored_attrs({name: value}, self.label)
