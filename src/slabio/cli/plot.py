"""The command ``slabio plot``: choosing and reading the cells to draw."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from slabio.cli import drawing, output, running
from slabio.cli.drawing import Axis, Picture, Scale
from slabio.cli.measures import is_missing, markers_of
from slabio.cli.sources import Wanted
from slabio.engine.commit.staging import Stage
from slabio.engine.source import read
from slabio.engine.storage.output import OutputFile
from slabio.errors import naming
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array, Index, as_array
from slabio.geometry.selection import parse_selection
from slabio.loading.request import find_variable
from slabio.parallel.comm import steps_of
from slabio.schema import Attrs, Coordinate, Schema
from slabio.views.labelled import Labelled

_KINDS = ("png", "svg", "pdf", "jpg", "jpeg")
# The most cells along an axis of a line and of a map. More would fall between the pixels.
_MOST_CELLS = {1: 100_000, 2: 1200}


def run(wanted: Wanted, path: str, select: Any, scale: Scale, missing: Sequence[float]) -> int:
    steps = steps_of(running.ranks())
    kind = os.path.splitext(path)[1][1:].lower()

    def check() -> None:
        if kind not in _KINDS:
            raise ValueError(f"{path}: the picture's extension must be one of {', '.join(_KINDS)}")
        scale.check()

    steps.from_root(check)
    catalog = wanted.open(steps)

    def render() -> tuple[str, bytes]:
        try:
            picture = picture_of(catalog, wanted, select, missing)
        except (IndexError, KeyError) as error:
            raise naming(wanted.label, error) from None
        cells = " x ".join(map(str, picture.values.shape))
        return f"{picture.title}; {cells} cells", drawing.render(picture, scale, kind)

    caption, data = steps.from_root(render)
    steps.from_root(partial(_write, path, data))
    output.say(f"wrote {path}: {caption}")
    return 0


def _write(path: str, data: bytes) -> None:
    with Stage(path) as stage:
        with OutputFile(stage.new_file()) as file:
            file.write(data, 0)
        stage.commit()


def picture_of(catalog: Catalog, wanted: Wanted, select: Any, missing: Sequence[float]) -> Picture:
    name, source = find_variable(catalog, wanted.request().name, wanted.label)
    schema = source.schema
    what = f"{wanted.label}: {name or 'the array'}"
    if schema.dtype.kind not in "biuf":
        raise TypeError(f"{what} holds {schema.dtype}; only real numbers can be drawn")
    picks, thinned = _cells_to_draw(schema, select, what)
    variable = Labelled.of(catalog, name, source)
    drawn = variable.select(tuple(p if isinstance(p, int) else as_array(p) for p in picks))
    values, coords = read(drawn.source), drawn.read_coords()
    mask = is_missing(values, markers_of(schema, missing)) | np.isinf(values)
    kept = [(dim, p) for dim, p in zip(schema.dims, picks, strict=True) if not isinstance(p, int)]
    places = [
        _place(dim, pick, coords.get(dim))
        for dim, pick, n in zip(schema.dims, picks, schema.shape, strict=True)
        if isinstance(pick, int) and (n > 1 or dim == "time")
    ]
    title = ", ".join([os.path.basename(wanted.label.rstrip("/")), *places, *thinned])
    return Picture(
        np.ma.array(values.astype(np.float64), mask=mask),
        _axes(kept, coords),
        _label(name or "value", schema.attrs),
        title,
    )


def _cells_to_draw(schema: Schema, select: Any, what: str) -> tuple[list[Index | int], list[str]]:
    """Return for each axis the cells to draw, or the one cell at which it is cut.

    Also return a note for the title on each axis that is thinned out.
    """
    indices = parse_selection(select, schema.shape, schema.dims).indices
    if not all(map(len, indices)):
        raise ValueError(f"{what} has no cells{' in this selection' if select else ''}")
    axes = [axis for axis, index in enumerate(indices) if len(index) > 1][-2:]
    if not axes:
        raise ValueError(f"{what}: a single cell makes no picture; select a line or a plane")
    picks: list[Index | int] = [int(index[-1]) for index in indices]
    notes = []
    for axis in axes:
        step = -(-len(indices[axis]) // _MOST_CELLS[len(axes)])
        picks[axis] = indices[axis][::step]
        notes += [f"1 in {step} along {schema.dims[axis]}"] if step > 1 else []
    return picks, notes


def _axes(kept: list[tuple[str, Any]], coords: dict[str, Coordinate]) -> list[Axis]:
    if not any(dim in coords for dim, _ in kept) and (geographic := _geographic(coords)):
        return geographic
    return [_axis(dim, as_array(index), coords) for dim, index in kept]


def _axis(dim: str, cells: Array, coords: dict[str, Coordinate]) -> Axis:
    """Return an axis placed by its coordinate if that is monotonic, and else by cell numbers."""
    coord = coords.get(dim)
    if coord is not None and coord.values.ndim == 1:
        if coord.values.dtype.kind in "OSUT":
            return Axis(dim, dim, np.arange(len(cells)), ticks=[_text(v) for v in coord.values])
        if coord.values.dtype.kind in "iufM" and _is_monotonic(coord.values):
            if (dates := _dates(coord)) is not None:
                return Axis(dim, dim, dates)
            downwards = str(coord.attrs.get("positive")).lower() == "down"
            units = _text(coord.attrs.get("units", ""))
            widths = _widths(coords.get(f"d{dim}"), coord)
            return Axis(dim, _label(dim, coord.attrs), coord.values, units, downwards, (), widths)
    if _is_monotonic(cells):
        return Axis(dim, f"{dim} (index)", cells, downwards=dim == "row")
    return Axis(dim, f"{dim} (index)", np.arange(len(cells)), ticks=[str(n) for n in cells])


def _widths(thickness: Coordinate | None, coord: Coordinate) -> Array | None:
    """Return the cells' widths along a dimension ``z`` from a coordinate named ``dz``."""
    fits = thickness and thickness.dims == coord.dims and thickness.values.dtype.kind == "f"
    return thickness.values if thickness and fits else None


def _geographic(coords: dict[str, Coordinate]) -> list[Axis]:
    """Return longitude and latitude as the axes of a curvilinear grid without holes or a wrap."""
    axes = [
        Axis(name, _label(name, coord.attrs), coord.values, _text(coord.attrs["units"]))
        for direction in "ne"
        for name, coord in coords.items()
        if coord.values.ndim == 2
        and coord.values.dtype.kind == "f"
        and _text(coord.attrs.get("units", "")).lower().partition("_")[2][:1] == direction
        and all((np.abs(np.diff(coord.values, axis=a)) < 90).all() for a in (0, 1))
    ]
    return axes if len(axes) == 2 else []


def _is_monotonic(values: Array) -> bool:
    in_order = (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()
    return bool(in_order and np.isfinite(values).all())


def _dates(coord: Coordinate) -> Array | None:
    """Convert CF times to ``datetime64``; return None for other values and model calendars."""
    if coord.values.dtype.kind == "M":
        return coord.values.astype("M8[ms]")
    if " since " not in (units := _text(coord.attrs.get("units", ""))):
        return None
    import cftime

    calendar = _text(coord.attrs.get("calendar", "standard"))
    try:
        return np.array(cftime.num2date(coord.values, units, calendar, False, True), "M8[ms]")
    except (ValueError, OverflowError, TypeError):
        return None


def _place(dim: str, cell: int, coord: Coordinate | None) -> str:
    """Describe for the title the cell at which a dimension is cut."""
    if coord is None or coord.values.ndim:
        return f"{dim}[{cell}]"
    if coord.values.dtype.kind not in "iufM":
        return f"{dim}[{cell}] = {_text(coord.values[()])}"
    if (date := _dates(coord)) is not None:
        return f"{dim}[{cell}] = {np.datetime_as_string(date, 'auto')}"
    return f"{dim}[{cell}] = {coord.values[()]:g} {_text(coord.attrs.get('units', ''))}".rstrip()


def _label(name: str, attrs: Attrs) -> str:
    label, units = _text(attrs.get("long_name", name)), _text(attrs.get("units", ""))
    return f"{label} [{units}]" if units not in ("", "1") else label


def _text(value: Any) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
