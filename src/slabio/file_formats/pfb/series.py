"""Writing an array over time as numbered PFB files, such as ``press.%05d.pfb``."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slabio.engine.commit.staging import Stage
from slabio.engine.sink import Batch, DirectSink, Sink
from slabio.engine.source import read
from slabio.engine.storage.output import Output, Outputs
from slabio.engine.strided.layout import RawLayout
from slabio.file_formats.base import FileWriter, Plan
from slabio.file_formats.pfb.planes import STEP_NUMBER
from slabio.file_formats.pfb.writer import AXES, Field, FieldSink, spatial_axes
from slabio.geometry.grid import Grid, block_of, outer_of, regular_edges
from slabio.geometry.index import cells_of, view
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema, leaf_of

NUMBER = re.compile(r"%(0\d{1,2})?d")
"""The placeholder for the step number in the name of a series, such as ``%05d``."""
_CELLS_PER_OPENING = 2**19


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
class SeriesWriter(FileWriter):
    """Writes each step along the first dimension to a file of its own."""

    stage: Stage
    plan: Plan

    def lay_out(self) -> Mapping[str, Sink]:
        path = self.stage.path
        folder, pattern = os.path.split(path)
        if len(NUMBER.findall(pattern)) > 1:
            raise ValueError(f"{path}: the name of a series has one place for the number")
        name, schema = self.plan.only
        dim = schema.dims[0] if schema.ndim > 2 and schema.dims[0] not in AXES else None
        axes = spatial_axes(schema.dims[dim is not None :], path)
        field = Field.of(self.plan, schema, axes, path)
        outputs = [
            field.create(self.stage, os.path.join(folder, _numbered(pattern, number)))
            for number in self._numbers(schema, dim)
        ]
        layouts = field.layouts(axes)
        return {name: _SeriesSink(outputs, layouts) if dim else FieldSink(outputs[0], layouts)}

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


def _numbered(pattern: str, number: int) -> str:
    return NUMBER.sub(lambda place: place[0] % number, pattern)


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
