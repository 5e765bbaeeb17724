"""The coordinates of a run, in space and time."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource, Source
from slabio.file_formats.parflow.fields import RunField
from slabio.file_formats.parflow.metadata import Metadata
from slabio.file_formats.pfb.planes import step_numbers
from slabio.file_formats.pfb.reader import Positions
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema

THICKNESS = {"long_name": "layer thickness", "units": "m"}
_FLOAT = np.dtype(np.float64)


@dataclass(frozen=True)
class TimeAxis:
    """A time dimension, and the steps along it."""

    dim: str
    steps: tuple[range, ...]
    """For each file in turn, the step numbers that it holds."""
    is_forcing: bool = False

    @property
    def numbers(self) -> list[int]:
        return [number for steps in self.steps for number in steps]


def time_axes_of(fields: Sequence[RunField]) -> dict[str, TimeAxis]:
    """Return each varying field's time axis. Outputs share ``time`` if it has all their steps."""
    series = [field for field in fields if field.steps]
    outputs = [field for field in series if not field.is_forcing]
    listed = [field for field in outputs if field.entry] or outputs
    shared = {steps for field in listed for steps in field.steps}
    time = TimeAxis("time", tuple(sorted(shared, key=lambda steps: steps.start)))
    others: dict[tuple[tuple[range, ...], bool], TimeAxis] = {}
    time_axes = {}
    for field in series:
        key = field.steps, field.is_forcing
        if not field.is_forcing and shared.issuperset(field.steps):
            time_axes[field.name] = time
            continue
        if key not in others:
            kind = "forcing" if field.is_forcing else "clm" if field.in_clm_files else field.name
            taken = any(axis.dim == f"{kind}_time" for axis in others.values())
            others[key] = TimeAxis(f"{field.name if taken else kind}_time", *key)
        time_axes[field.name] = others[key]
    return time_axes


def time_coordinates(
    axis: TimeAxis, times: Mapping[int, float], units: str | None
) -> dict[str, Source]:
    """Return the times and the step numbers; if `times` lacks a step, numbers serve as both."""
    dim, numbers = axis.dim, axis.numbers
    if axis.is_forcing:
        return {dim: step_numbers(dim, numbers)}
    coords = dict.fromkeys([dim, dim.removesuffix("time") + "step"], step_numbers(dim, numbers))
    if all(number in times for number in numbers):
        attrs = {"long_name": "simulation time", "axis": "T"}
        if units is not None:
            attrs |= {"standard_name": "time", "units": units, "calendar": "standard"}
        coords[dim] = _along(dim, np.array([times[number] for number in numbers]), attrs)
    return coords


def check_time_units(units: Any, path: str) -> None:
    import cftime

    try:
        if not isinstance(units, str) or not re.match(r"\w+ since \d", units):
            raise ValueError("it has another form")
        cftime.num2date(0, units, "standard")
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(
            f'{path}: time_units takes text such as "hours since 2020-10-01", not {units!r}: '
            f"{error}"
        ) from None


def space_coordinates(metadata: Metadata) -> dict[str, Source]:
    """Return the cell centres and faces; also ``dz``, if each layer has one thickness."""
    coords: dict[str, Source] = {}
    axes = zip("xyz", metadata.shape[::-1], metadata.origin, metadata.spacing, strict=True)
    for axis, count, origin, spacing in axes:
        nominal = "nominal " if axis == "z" and metadata.multipliers is None else ""
        attrs = {"units": "m", "axis": axis.upper()} | ({"positive": "up"} if axis == "z" else {})
        for dim, what, n in ((axis, "centres", count), (f"{axis}_face", "faces", count + 1)):
            labels = {"long_name": f"{nominal}{axis} of cell {what}", **attrs}
            schema = Schema((n,), _FLOAT, (dim,), labels)
            coords[dim] = Positions(schema, origin, spacing, 0.5 if dim == axis else 0)
    if metadata.multipliers is None:
        return coords
    if not metadata.multipliers:
        schema = Schema(metadata.shape[:1], _FLOAT, ("z",), THICKNESS)
        return coords | {"dz": Positions(schema, metadata.spacing[2], 0, 0)}
    with np.errstate(all="ignore"):
        dz = metadata.spacing[2] * np.array(metadata.multipliers)
        faces = metadata.origin[2] + np.append(0, np.cumsum(dz))
        for dim, values in (("z", faces[:-1] + dz / 2), ("z_face", faces)):
            coords[dim] = _along(dim, values, coords[dim].schema.attrs)
    return coords | {"dz": _along("z", dz, THICKNESS)}


def _along(dim: str, values: Array, attrs: Attrs) -> Source:
    return MemorySource(Schema(values.shape, values.dtype, (dim,), attrs), values)
