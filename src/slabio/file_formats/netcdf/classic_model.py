"""What netCDF's classic data model can hold: few types, no groups, one unlimited dimension.

CDF-1, 2 and 5 follow it, and so does a netCDF-4 file with the attribute ``_nc3_strict``. The
library cannot read such a file once it holds anything more.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.file_formats.base import Plan
from slabio.geometry.index import Array
from slabio.schema import Attrs


@dataclass(frozen=True)
class ClassicModel:
    """The limits of one format that follows the classic data model."""

    label: str
    """The name of the format in messages, such as "CDF-1"."""
    types: tuple[np.dtype[Any], ...]
    """The format's types, in big-endian byte order."""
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
            names = ", ".join("S1" if dtype.kind == "S" else dtype.name for dtype in self.types)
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

    def has(self, dtype: np.dtype[Any]) -> bool:
        return dtype.kind in "iufS" and dtype.newbyteorder(">") in self.types

    def _stored(self, value: Any, what: str) -> Array:
        if value is None or isinstance(value, Mapping):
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
