"""Laying out PFB files, each with its ``.dist``, for a process topology.

A name with a placeholder, such as ``press.%05d.pfb``, stands for a series: one file for each step.
"""

from __future__ import annotations

import errno
import math
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from slabio.engine.commit.transaction import Stage
from slabio.engine.sink import Batch, DirectSink, Sink
from slabio.engine.source import read
from slabio.engine.storage.output import Output, OutputFile, Outputs
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.sink import RawSink
from slabio.errors import FormatError
from slabio.file_formats.base import FileWriter, Plan
from slabio.file_formats.pfb.headers import (
    FILE_HEADER,
    MOST_SUBGRIDS,
    SUBGRID_HEADER,
    VALUE,
    Headers,
)
from slabio.file_formats.pfb.planes import STEP_NUMBER
from slabio.file_formats.pfb.reader import open_field
from slabio.geometry.grid import Grid, block_of, even_edges, outer_of, regular_edges
from slabio.geometry.index import Array, Shape, cells_of, view
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema, leaf_of
from slabio.structs import dataclass

AXES = {"z": 0, "y": 1, "x": 2, "z_face": 0, "y_face": 1, "x_face": 2}
NUMBER = re.compile(r"%(0\d{1,2})?d")
"""The placeholder for the step number in the name of a series, such as ``%05d``."""
_CELLS_PER_OPENING = 2**19


class FieldSink(DirectSink):
    """Writes each unit to every copy of the field."""

    task_bytes = RawSink.task_bytes

    def __init__(self, output: Output, layouts: Sequence[RawLayout]) -> None:
        self._copies = [RawSink(output, layout) for layout in layouts]
        self.grid = self._copies[0].grid

    def cut_at(self, axis: int, cells: Array) -> None:
        for copy in self._copies:
            copy.cut_at(axis, cells)
        self.grid = self._copies[0].grid

    def write(self, batch: Batch, files: Outputs, scratch: Scratch) -> None:
        for copy in self._copies:
            copy.write(batch, files, scratch)


def spatial_axes(dims: tuple[str, ...], path: str) -> tuple[int, ...]:
    """Return, for each axis of an array, its position in the file's (z, y, x)."""
    if len(dims) not in (2, 3):
        raise ValueError(f"{path}: a PFB file holds a 2-D or 3-D array, not {len(dims)}-D")
    if not set(dims) <= set(AXES):
        return (0, 1, 2)[-len(dims) :]
    axes = tuple(AXES[dim] for dim in dims)
    if list(axes) != sorted(set(axes)):
        raise ValueError(f"{path}: PFB stores (z, y, x) in this order, not {dims}; transpose it")
    return axes


@dataclass(frozen=True)
class Field:
    """The grid and process topology of a file to be written, from which its headers follow."""

    shape: Shape
    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    topology: Shape
    """The number of ranks along x, y and z: ParFlow's (P, Q, R)."""
    faces: int | None = None
    """For a velocity, the axis whose values lie on cell faces. Adjacent subgrids share a face."""

    @classmethod
    def of(cls, plan: Plan, schema: Schema, axes: tuple[int, ...], path: str, like: str) -> Field:
        """Check a save's options. `axes` maps the last axes of `schema` to the file's three.

        If there is a file at `like`, the topology and the faces default to its own.
        """
        sizes = dict(zip(axes, schema.shape[-len(axes) :], strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(3))
        if not all(0 < n < 2**31 for n in shape):
            raise ValueError(
                f"{path}: a PFB file holds 1 to {2**31 - 1} cells along each axis, not the shape "
                f"{schema.shape}"
            )
        old = None if {"topology", "faces"} <= plan.options.keys() else _headers_at(like)
        topology = plan.options.get("topology", (old and old.topology) or (1, 1, 1))
        try:
            p, q, r = map(operator.index, topology)
        except (TypeError, ValueError):
            p = q = r = 0
        if min(p, q, r) < 1 or p * q * r > MOST_SUBGRIDS:
            raise ValueError(
                f"{path}: topology takes three positive integers (P, Q, R) for at most "
                f"{MOST_SUBGRIDS} ranks, not {topology!r}"
            )
        faces = plan.options.get("faces", old.faces if old and old.shape == shape else None)
        if faces not in (None, *(dim for dim, n in zip("zyx", shape, strict=True) if n > 1)):
            raise ValueError(
                f'{path}: faces takes "x", "y" or "z", an axis of two or more, not {faces!r}'
            )
        nz, ny, nx = (n - (dim == faces) for dim, n in zip("zyx", shape, strict=True))
        if p > nx or q > ny or (r > nz and shape[0] > 1):
            raise ValueError(
                f"{path}: the topology {(p, q, r)} has more blocks than the "
                f"{nx} x {ny} x {nz} cells"
                + (
                    ""
                    if "topology" in plan.options
                    else f"; it is that of {like}, so pass topology="
                )
            )
        given = {key: plan.options.get(key, schema.attrs.get(key)) for key in ("origin", "spacing")}
        if any(value is None for value in given.values()):
            found = _from_coordinates(plan, schema, path, given["spacing"])
            given = {key: found[key] if value is None else value for key, value in given.items()}
        origin, spacing = (_triple(value, key, path) for key, value in given.items())
        return cls(shape, origin, spacing, (p, q, r), faces and "zyx".index(faces))

    @property
    def copies(self) -> int:
        """The number of times the field is stored. Each layer of ranks reads its own 2-D copy."""
        return self.topology[2] if self.shape[0] == 1 else 1

    @cached_property
    def subgrids(self) -> list[tuple[Shape, Shape]]:
        """The corner and shape of each rank's subgrid, as the simulator cuts them."""
        grid, found = self._blocks.grid, []
        for cell in np.ndindex(grid.counts):
            box = grid.box(cell)
            corner = [part.start for part in box]
            if self.copies > 1:
                corner[0] = 0
            if self.faces is not None:
                corner[self.faces] -= cell[self.faces]
            found.append((tuple(corner), tuple(part.stop - part.start for part in box)))
        return found

    @cached_property
    def _blocks(self) -> RawLayout:
        """The subgrids side by side: copies of a 2-D field as layers, and shared faces twice."""
        lengths, parts = (self.shape[0] * self.copies, *self.shape[1:]), self.topology[::-1]
        edges = list(map(even_edges, lengths, parts))
        if (axis := self.faces) is not None:
            edges[axis] = even_edges(lengths[axis] - 1 + parts[axis], parts[axis])
        grid = Grid(tuple(int(e[-1]) for e in edges), tuple(edges))
        return RawLayout.packed(grid, VALUE, FILE_HEADER.size, SUBGRID_HEADER.size)

    def layouts(self, axes: tuple[int, ...]) -> list[RawLayout]:
        """Return where the cells of an array with these axes go: a layout for each stored copy."""
        blocks = self._blocks
        edges = (even_edges(1, 1), *blocks.grid.edges[1:]) if self.copies > 1 else blocks.grid.edges
        grid = Grid(tuple(int(edges[a][-1]) for a in axes), tuple(edges[a] for a in axes))
        offsets = blocks.offsets.reshape(self.copies, *grid.counts)
        strides = blocks.strides[..., axes].reshape(self.copies, *grid.counts, len(axes))
        copies = [RawLayout(grid, VALUE, *copy) for copy in zip(offsets, strides, strict=True)]
        if self.faces is None or self.topology[2 - self.faces] == 1:
            return copies
        return [side for copy in copies for side in _sharing_faces(copy, axes.index(self.faces))]

    def create(self, stage: Stage, target: str) -> Output:
        """Create a file of full size with its headers, and the ``.dist`` beside it."""
        blocks = self._blocks
        starts = (blocks.offsets.ravel() - SUBGRID_HEADER.size).tolist()
        output = stage.new_file(target)
        with OutputFile(output) as file:
            file.allocate(
                0,
                FILE_HEADER.size
                + SUBGRID_HEADER.size * len(starts)
                + VALUE.itemsize * math.prod(blocks.grid.shape),
            )
            file.write(
                FILE_HEADER.pack(*self.origin, *self.shape[::-1], *self.spacing, len(starts)), 0
            )
            for start, (corner, shape) in zip(starts, self.subgrids, strict=True):
                file.write(SUBGRID_HEADER.pack(*corner[::-1], *shape[::-1], 0, 0, 0), start)
        with OutputFile(stage.new_file(f"{target}.dist", companion=True)) as file:
            # The first rank reads the file's header too.
            file.write("".join(f"{start}\n" for start in [0, *starts[1:]]).encode(), 0)
        return output


def _headers_at(path: str) -> Headers | None:
    """Return the headers of a file that is to be replaced, or None if it is absent or damaged."""
    with suppress(FormatError):
        return open_field(path)[1] if os.path.isfile(path) else None
    return None


def _sharing_faces(stored: RawLayout, axis: int) -> Iterator[RawLayout]:
    """Yield two layouts, which put each shared face into its lower and into its upper subgrid."""
    firsts = np.asarray(stored.grid.edges[axis]) - np.arange(stored.grid.counts[axis] + 1)
    shared, edges = firsts[1:-1], list(stored.grid.edges)
    edges[axis] = cuts = np.unique([0, *shared, *(shared + 1), firsts[-1] + 1])
    grid = Grid(tuple(int(e[-1]) for e in edges), tuple(edges))
    for owners in (shared.searchsorted(cuts[:-1]), shared.searchsorted(cuts[:-1], "right")):
        strides = stored.strides.take(owners, axis)
        inside = (cuts[:-1] - firsts[owners]).reshape(-1, *[1] * (len(edges) - axis - 1))
        offsets = stored.offsets.take(owners, axis) + inside * strides[..., axis]
        yield RawLayout(grid, VALUE, offsets, strides)


def _triple(value: Any, key: str, path: str) -> tuple[float, ...]:
    try:
        x, y, z = np.array(value, float).reshape(3).tolist()
    except (TypeError, ValueError):
        raise ValueError(f"{path}: {key} takes three numbers (x, y, z), not {value!r}") from None
    return x, y, z


def _from_coordinates(plan: Plan, schema: Schema, path: str, given_spacing: Any) -> dict[str, Any]:
    """Derive origin and spacing from the cell centres x, y and z; without them, 0 and 1."""
    origin, spacing = [0.0] * 3, [1.0] * 3
    if given_spacing is not None:
        spacing = list(_triple(given_spacing, "spacing", path))
    for name in schema.coords:
        coordinate = plan.coordinates[name]
        if (
            leaf_of(name) not in ("x", "y", "z")
            or coordinate.schema.ndim > 1
            or coordinate.schema.dtype.kind not in "iuf"
        ):
            continue
        axis, values = "xyz".index(leaf_of(name)), read(coordinate).astype(float).ravel()
        if given_spacing is None and len(values) > 1:
            spacing[axis] = (values[-1] - values[0]) / (len(values) - 1)
            if spacing[axis] < 0 or not np.allclose(np.diff(values), spacing[axis], rtol=1e-3):
                raise ValueError(
                    f"{path}: PFB describes evenly rising coordinates only, which {name} is not; "
                    "pass origin= and spacing="
                )
        origin[axis] = values[0] - spacing[axis] / 2
    return {"origin": origin, "spacing": spacing}


def is_series(path: str) -> bool:
    return NUMBER.search(os.path.basename(path)) is not None


def files_of(path: str) -> dict[int, list[str]]:
    """The existing files of a series by number, each with its ``.dist`` if it has one."""
    folder, pattern = os.path.split(path)
    before, _, after = NUMBER.split(pattern, 1)
    numbered = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}")
    names = set(os.listdir(folder))
    numbers = [int(match[1]) for match in map(numbered.fullmatch, names) if match]
    return {
        number: [os.path.join(folder, n) for n in (f"{name}.dist", name) if n in names]
        for number in sorted(numbers)
        if (name := _numbered(pattern, number)) in names
    }


@dataclass
class PfbWriter(FileWriter):
    """Writes one array to a file, or each step along its first dimension to a file of a series."""

    stage: Stage
    plan: Plan

    def lay_out(self) -> Mapping[str, Sink]:
        path = self.stage.path
        if len(NUMBER.findall(os.path.basename(path))) > 1:
            raise ValueError(f"{path}: the name of a series has one place for the number")
        name, schema = self.plan.only
        if schema.ndim == 4 and not is_series(path):
            raise ValueError(
                f"{path}: a PFB file holds a 2-D or 3-D array, not the shape {schema.shape}; "
                'for one file a step, put the number in the name, as in "press.%05d.pfb"'
            )
        has_steps = is_series(path) and schema.ndim > 2 and schema.dims[0] not in AXES
        dim = schema.dims[0] if has_steps else None
        axes = spatial_axes(schema.dims[has_steps:], path)
        numbers = self._numbers(schema, dim) if is_series(path) else []
        targets = [_numbered(path, number) for number in numbers] or [path]
        like = (
            self._model(numbers[0])
            if numbers and "topology" not in self.plan.options
            else targets[0]
        )
        field = Field.of(self.plan, schema, axes, path, like)
        outputs = [field.create(self.stage, target) for target in targets]
        if self.plan.first_step == 0 or (self.plan.first_step is None and has_steps):
            self._remove_all_but(numbers)
        layouts = field.layouts(axes)
        return {name: _SeriesSink(outputs, layouts) if dim else FieldSink(outputs[0], layouts)}

    def _model(self, number: int) -> str:
        """Return the file whose topology is kept: that of `number` or before it, else the last."""
        near = [_numbered(self.stage.path, n) for n in (number, number - 1)]
        if found := next(filter(os.path.exists, near), None):
            return found
        old = files_of(self.stage.path)
        return old[max(old)][-1] if old else near[0]

    def _remove_all_but(self, numbers: Sequence[int]) -> None:
        """Have the commit remove the old series' other files, so that two runs are never mixed."""
        mode, old = "w" if self.plan.first_step == 0 else self.plan.mode, files_of(self.stage.path)
        others = sorted(old.keys() - set(numbers))
        if mode == "a" or not others:
            return
        # Steps that begin later than the old series may be meant to continue it.
        if mode == "x" or (mode is None and others[0] < min(numbers)):
            raise FileExistsError(
                errno.EEXIST,
                f"{self.stage.path} has {len(others)} other steps, from {old[others[0]][-1]} on; "
                'mode="w" would remove them, and mode="a" would keep them',
            )
        for path in (path for number in others for path in old[number]):
            self.stage.check_target(path)
            self.stage.move(None, path)

    def _numbers(self, schema: Schema, dim: str | None) -> list[int]:
        """Return the numbers of the files along `dim`, or that of a single step's file."""
        path = self.stage.path
        if dim is not None and not schema.shape[0]:
            raise ValueError(f"{path}: there is no step to write; the shape is {schema.shape}")
        name = self._step_coordinate(schema, dim)
        if name is None and dim is None:
            raise ValueError(
                f"{path}: an array with the dimensions {schema.dims} is one step, and it has no "
                "step coordinate; put the number in the name"
            )
        if name is None:
            first = self.plan.first_step or 0
            return list(range(first, first + schema.shape[0]))
        values = read(self.plan.coordinates[name]).ravel()
        if (
            values.dtype.kind not in "iuf"
            or not np.all(np.isfinite(values) & (values >= 0) & (values == np.floor(values)))
            or len(np.unique(values)) < len(values)
        ):
            raise ValueError(
                f"{path}: the coordinate {name!r} numbers the files, so it must hold whole "
                f"numbers from 0 up, each once, not {values}"
            )
        return [int(value) for value in values]

    def _step_coordinate(self, schema: Schema, dim: str | None) -> str | None:
        """Return the name of the coordinate that numbers the files, if there is one."""
        # A writer gives a single step its axis, but the step's coordinates stay scalars.
        is_one = dim is None or (self.plan.first_step is not None and schema.shape[0] == 1)
        along = {
            name: coord
            for name in schema.coords
            if (coord := self.plan.coordinates[name].schema).dims == (dim,)
            or (is_one and not coord.dims)
        }
        named = [name for name in along if leaf_of(name) == "step"]
        marked = [name for name, c in along.items() if c.attrs.get("long_name") == STEP_NUMBER]
        # Integers with units are times, and do not number files.
        counts = [
            name
            for name, c in along.items()
            if leaf_of(name) == (dim or "time") and c.dtype.kind in "iu" and "units" not in c.attrs
        ]
        return next(iter(named + marked + counts), None)


def _numbered(path: str, number: int) -> str:
    folder, pattern = os.path.split(path)
    return os.path.join(folder, NUMBER.sub(lambda place: place[0] % number, pattern))


class _SeriesSink(DirectSink):
    """The sink of a series. A unit is a small file or a band of a large one.

    Each unit opens and closes its file, so that a long series needs few descriptors.
    """

    def __init__(self, outputs: Sequence[Output], layouts: Sequence[RawLayout]) -> None:
        self._outputs, self._layouts = outputs, layouts
        bands = FieldSink(outputs[0], layouts).grid.coarsened(_CELLS_PER_OPENING)
        steps = regular_edges(len(outputs), 1)
        self.grid = Grid((len(outputs), *bands.shape), (steps, *bands.edges))

    def write(self, batch: Batch, files: Outputs, scratch: Scratch) -> None:
        for unit, block in batch:
            sink = FieldSink(self._outputs[unit[0].block], self._layouts)
            parts = sink.grid.overlaps(cells_of(self.grid.box(block_of(unit))[1:]))
            with Outputs() as own:
                sink.write([(part, view(block[0], outer_of(part))) for part in parts], own, scratch)
