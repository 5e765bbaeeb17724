"""The catalog of a run: its fields, their coordinates in space and time, and its mask."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from slabio.engine.commit.recovery import recover_series
from slabio.engine.composite import end_to_end
from slabio.engine.source import MemorySource, Source, View, read
from slabio.errors import FormatError
from slabio.file_formats.base import Catalog, Survey
from slabio.file_formats.parflow.fields import Finder, RunField
from slabio.file_formats.parflow.metadata import Metadata, read_metadata, read_times
from slabio.file_formats.pfb.planes import CLM_PLANES, INACTIVE, Planes, clm_planes, step_numbers
from slabio.file_formats.pfb.reader import Positions, open_field
from slabio.geometry.index import Array, Index, Indices, Shape, as_array, simplify
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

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


@dataclass(eq=False)
class Run(Survey):
    """The survey of a run, whose parts are its PFB files."""

    path: str
    metadata: Metadata
    fields: list[RunField]
    time_axes: Mapping[str, TimeAxis]
    times: Mapping[int, float]
    time_units: str | None
    warnings: list[str]
    mask: str | None
    """The path of the mask file, if the run has one and it is to be applied."""

    @classmethod
    def of(cls, path: str, name: str | None, time_units: Any, masked: bool) -> Run:
        """Read a run's metadata and log, and find the files of the field `name`, or of all."""
        if time_units is not None:
            check_time_units(time_units, path)
        metadata = read_metadata(path)
        recover_series(os.path.dirname(path))
        fields, warnings = Finder(path, metadata).fields()
        if not fields:
            raise FormatError(f"{path}: none of the run's files is in its folder")
        time_axes = time_axes_of(fields)
        written = {steps for field in fields if not field.is_forcing for steps in field.steps}
        mask = next((f.files.get(None) for f in fields if f.name == "mask" and masked), None)
        if wanted := [field for field in fields if field.name == name]:
            fields, warnings = wanted, []
        log = os.path.splitext(path)[0] + ".log"
        dated = {time_axes[f.name] for f in fields if f.steps and not f.is_forcing}
        times = read_times(log) if dated else {}
        undated = {number for axis in dated for number in axis.numbers if number not in times}
        if times and undated and max(undated) < metadata.first_step:
            times |= dict.fromkeys(undated, np.nan)
            warnings.append(
                f"{log} starts with the restart at step {metadata.first_step}, so the times of "
                f"steps {min(undated)} to {max(undated)} are NaN"
            )
        elif undated:
            problem = f"{log} gives no time for step {min(undated)}"
            if time_units is not None:
                raise FormatError(f"{problem}, so time_units= cannot be applied; leave it out")
            warnings.append(f"{problem}, so the time axis holds step numbers")
        for field in fields:
            if field.entry is not None and field.steps:
                warnings += _absent_steps(
                    path, field, time_axes[field.name], written, metadata.first_step
                )
        return cls(path, metadata, fields, time_axes, times, time_units, warnings, mask)

    @property
    def parts(self) -> list[str]:
        paths = [path for field in self.fields for path in field.files.values()]
        return list(dict.fromkeys([*paths, self.mask] if self.mask else paths))

    @cached_property
    def _dispensable(self) -> set[str]:
        """The files of unlisted fields. They are checked in full, since they may be anything."""
        unlisted = [field for field in self.fields if field.entry is None and len(self.fields) > 1]
        return {path for field in unlisted for path in field.files.values()}

    def scan(self, part: str) -> Source | FormatError:
        try:
            return open_field(part, in_series=part not in self._dispensable)[0]
        except FormatError as error:
            return error  # Whether that spoils the run depends on the field.

    def finish(self, results: Sequence[Source | FormatError]) -> Catalog:
        blocks = dict(zip(self.parts, results, strict=True))
        warnings = list(self.warnings)
        variables: dict[str, Source] = {}
        for field in self.fields:
            try:
                variables[field.name] = self._variable(field, blocks)
            except FormatError as error:
                if field.entry is not None or len(self.fields) == 1:
                    raise
                warnings.append(f"{self.path}: {field.name!r} is left out: {error}")
        if not variables:
            raise FormatError(warnings[-1])
        if self.mask:
            self._apply_mask(variables, blocks[self.mask])
        coords = self._coordinates(variables)
        if self.metadata.multipliers is None and len(self.fields) > 1:
            if (factor := variables.get("dz_multiplier")) is not None:
                schema = replace(factor.schema, attrs={**factor.schema.attrs, **THICKNESS})
                variables["dz"] = _Thickness(schema, factor, self.metadata.spacing[2])
            else:
                warnings.append(
                    f"{self.path}: 'dz' is left out: neither the run's keys nor a dz_mult file "
                    "give the layers' thickness"
                )
        run = os.path.splitext(os.path.basename(self.path))[0].removesuffix(".out")
        attrs = {
            "Conventions": "CF-1.8",
            "title": run,
            "source": f"ParFlow {self.metadata.version}".strip(),
        }
        details = {"files": len(blocks)}
        return Catalog(variables | coords, {"": attrs}, details=details, warnings=tuple(warnings))

    def _apply_mask(self, variables: dict[str, Source], mask: Source | FormatError) -> None:
        """Mark the inactive cells of all other fields."""
        if isinstance(mask, Source) and mask.schema.shape != self.metadata.shape:
            mask = _misfit(str(self.mask), mask.schema.shape, self.metadata.shape)
        if isinstance(mask, FormatError):
            raise FormatError(
                f"{mask}; without it the inactive cells are unknown, and mask=False gives the "
                "stored values"
            )
        for name in variables.keys() - {"mask"}:
            variables[name] = Masked(variables[name].schema, variables[name], mask)

    def _coordinates(self, variables: Mapping[str, Source]) -> dict[str, Source]:
        """Return the coordinates that the variables use, and list them in their schemas."""
        known = space_coordinates(self.metadata)
        for axis in {self.time_axes[name] for name in variables if name in self.time_axes}:
            known |= time_coordinates(axis, self.times, self.time_units)
        if clash := sorted(set(variables) & {*known, "dz"}):
            raise FormatError(f"{self.path}: the field {clash[0]!r} has the name of a coordinate")
        used: dict[str, Source] = {}
        for source in variables.values():
            own = {
                name: coord
                for dim in source.schema.dims
                for name, coord in known.items()
                if coord.schema.dims == (dim,)
            }
            source.schema = replace(source.schema, coords=tuple(own))
            used |= own
        return used

    def _variable(self, field: RunField, blocks: Mapping[str, Source | FormatError]) -> Source:
        """Return a field as one source, from the stored blocks of its files."""
        found = {steps: blocks[path] for steps, path in field.files.items()}
        sources = {steps: one for steps, one in found.items() if isinstance(one, Source)}
        damaged = {steps: one for steps, one in found.items() if isinstance(one, FormatError)}
        if damaged and (field.entry is not None or not sources):
            raise next(iter(damaged.values()))
        first, block = next(iter(sources.items()))
        stored = block.schema.shape
        dims, shape, planes = self._cut(field, field.files[first], stored)
        for steps, source in sources.items():
            expected = (len(steps), *stored[1:]) if steps and field.is_forcing else stored
            if source.schema.shape != expected:
                raise _misfit(field.files[steps], source.schema.shape, expected)
        attrs = {**field.attrs, "origin": self.metadata.origin, "spacing": self.metadata.spacing}
        if not field.steps:
            return Planes(Schema(shape, _FLOAT, dims, attrs), block, planes)
        axis = self.time_axes[field.name]
        dims, parts = (axis.dim, *dims), list[Source]()
        schemas = {n: Schema((n, *shape), _FLOAT, dims) for n in set(map(len, axis.steps))}
        for steps in axis.steps:
            if steps in sources:
                held = range(len(steps)) if field.is_forcing else planes
                parts.append(Planes(schemas[len(steps)], sources[steps], held))
            else:
                fill = attrs.get("_FillValue", np.nan)
                parts.append(_Absent(schemas[len(steps)], fill, damaged.get(steps)))
        return end_to_end(Schema((len(axis.numbers), *shape), _FLOAT, dims, attrs), parts, 0)

    def _cut(
        self, field: RunField, path: str, stored: Shape
    ) -> tuple[tuple[str, ...], Shape, range]:
        """Return the dimensions and shape of one step, and its planes in a file."""
        entry, grid = field.entry, self.metadata.shape
        place = entry.place if entry else "cell"
        dims = tuple(f"{dim}_face" if place == f"{dim}-face" else dim for dim in "zyx")
        full = tuple(n + dim.endswith("_face") for n, dim in zip(grid, dims, strict=True))
        planes = range(stored[0])
        if field.in_clm_files:
            if stored[0] <= len(CLM_PLANES):
                raise FormatError(f"{path} has {stored[0]} planes, too few for CLM's variables")
            planes = clm_planes(field.name, stored[0])
        if entry is None and field.name == "t_soil":
            dims, full = ("soil_layer", *dims[1:]), (len(planes), *full[1:])
        elif field.is_forcing or (
            len(planes) == 1
            and (entry.on_surface if entry else field.name in CLM_PLANES or grid[0] > 1)
        ):
            dims, full = dims[1:], full[1:]
        if stored[1:] != full[-2:] or (len(full) == 3 and len(planes) != full[0]):
            raise _misfit(path, stored, full)
        return dims, full, planes


def _misfit(path: str, shape: Shape, expected: Shape) -> FormatError:
    return FormatError(f"{path} does not fit its run: its shape is {shape}, not {expected}")


def _absent_steps(
    path: str, field: RunField, axis: TimeAxis, written: set[range], first_step: int
) -> list[str]:
    """Warn of the steps that a listed field lacks, and of the first that no output has.

    CLM's files use up step numbers too, so `written` has the steps of all outputs.
    """
    assert field.entry is not None and field.entry.numbers is not None
    warnings, numbers = [], field.entry.numbers
    if lacking := [steps.start for steps in axis.steps if steps not in field.files]:
        warnings.append(
            f"{path}: {field.name!r} has no file for {len(lacking)} of its steps, first for step "
            f"{lacking[0]}; their cells are marked as missing"
        )
    expected = field.steps[0].start if field.is_forcing else max(numbers.start, first_step)
    for steps in field.steps if field.is_forcing else sorted(written, key=lambda s: s.start):
        if steps.start > expected:
            break
        expected = max(expected, steps.stop)
    if expected < numbers.stop:
        warnings.append(f"{path}: the series has a gap: {axis.dim!r} lacks step {expected}")
    return warnings


@dataclass(eq=False)
class _Absent(Source):
    """A step for which a field has no file, or only a damaged one, which is an error to read."""

    schema: Schema
    fill: float
    damage: FormatError | None

    def read(self, indices: Indices, out: Array) -> None:
        if self.damage is not None:
            raise FormatError(*self.damage.args)
        out[...] = self.fill


@dataclass(eq=False)
class _Thickness(View):
    """The thickness of each cell: the nominal DZ times the cell's multiplier."""

    schema: Schema
    base: Source
    nominal: float

    def read(self, indices: Indices, out: Array) -> None:
        self.base.read(indices, out)
        np.multiply(out, self.nominal, out=out, where=out != INACTIVE)


@dataclass(eq=False)
class Masked(View):
    """A field with its ``_FillValue`` wherever no active cell touches it.

    ParFlow writes its marker into only some cells outside the domain. The others hold ordinary
    numbers, such as a porosity of 1, and only the run's mask tells them from data.

    A face touches the cells on its two sides, and a value on the surface all cells below it.
    """

    schema: Schema
    base: Source
    mask: Source
    """The run's mask on (z, y, x), which is above 0 in active cells."""

    def read(self, indices: Indices, out: Array) -> None:
        self.base.read(indices, out)
        if not {"z", "z_face"} & set(self.schema.dims):
            self._mark(out, range(self.mask.schema.shape[0]), indices)
            return
        # One layer at a time, so that the mask takes little memory.
        sides = [as_array(side).tolist() for side in self._cells(indices, -3)]
        for place, touched in enumerate(zip(*sides, strict=True)):
            self._mark(out[..., place, :, :], touched, indices)

    def _mark(self, out: Array, layers: Iterable[int], indices: Indices) -> None:
        """Mark the places on (y, x) at which no touching cell of these layers is active."""
        active = np.zeros((len(indices[-2]), len(indices[-1])), bool)
        for z, y, x in itertools.product(
            layers, self._cells(indices, -2), self._cells(indices, -1)
        ):
            active |= read(self.mask, (range(z, z + 1), y, x))[0] > 0
        if not active.all():
            np.copyto(out, self.schema.attrs["_FillValue"], where=~active)

    def _cells(self, indices: Indices, axis: int) -> list[Index]:
        """Return the mask's cells along an axis: for faces, those below and those above."""
        if not self.schema.dims[axis].endswith("_face"):
            return [indices[axis]]
        faces, last = as_array(indices[axis]), self.mask.schema.shape[axis] - 1
        return [simplify(cells.clip(0, last)) for cells in (faces - 1, faces)]
