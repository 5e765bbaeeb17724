"""The command ``slabio plot``: a map or a line, drawn by Matplotlib without a display."""

from __future__ import annotations

import io
import math
import os
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.cf.dates import format_values
from slabio.cli import output, process
from slabio.cli.arguments import Wanted, require_cells
from slabio.cli.cells import is_missing
from slabio.engine.commit.transaction import Stage
from slabio.engine.source import read
from slabio.engine.storage.output import OutputFile
from slabio.errors import naming, require
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array, Index, as_array
from slabio.geometry.selection import parse_selection
from slabio.parallel.comm import team_of
from slabio.schema import Attrs, Coordinate, Schema
from slabio.structs import dataclass
from slabio.views.labelled import Labelled

_KINDS = ("png", "svg", "pdf", "jpg", "jpeg")
# The most cells along an axis of a line and of a map. More would fall between the pixels.
_MOST_CELLS = {1: 100_000, 2: 1200}
_MISSING_COLOUR = "0.85"
_ACROSS = ("x", "lon", "longitude", "time")
"""The dimensions that belong on the horizontal axis."""
# Names and units are text: a dollar sign in them starts no formula.
_STYLE = {"text.parse_math": False, "text.usetex": False, "date.converter": "concise"}


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a picture."""

    dim: str
    label: str
    centres: Array
    units: str = ""
    downwards: bool = False
    ticks: Sequence[str] = ()
    """A label for each cell, if the centres are only cell numbers."""
    widths: Array | None = None
    time_attrs: Attrs | None = None
    """The units and calendar of centres that are times which Matplotlib has no dates for."""

    @property
    def edges(self) -> Array:
        """The cells' edges: from their widths if they then touch, else halfway between centres."""
        centres = self.centres if self.centres.dtype.kind == "M" else self.centres.astype(float)
        steps = np.diff(centres)
        if self.widths is not None and np.allclose(steps, (self.widths[1:] + self.widths[:-1]) / 2):
            return np.append(centres - self.widths / 2, centres[-1] + self.widths[-1] / 2)
        before = np.append(steps[:1], steps)
        return np.append(centres - before / 2, centres[-1] + steps[-1] / 2)


@dataclass(frozen=True, eq=False)
class Picture:
    values: np.ma.MaskedArray[Any, Any]
    axes: Sequence[Axis]
    label: str
    title: str


@dataclass(frozen=True)
class Scale:
    """The range of values that a picture shows, and its colour map."""

    lowest: float | None = None
    highest: float | None = None
    colours: str = "viridis"

    def check(self) -> None:
        if self.colours not in require("matplotlib", "plot").colormaps:
            raise ValueError(f"there is no colour map {self.colours!r}; try viridis or RdBu_r")
        ends = [end for end in (self.lowest, self.highest) if end is not None]
        if not all(map(math.isfinite, ends)) or ends != sorted(set(ends)):
            raise ValueError("--vmin and --vmax must be finite, and --vmin the smaller")


def _render(picture: Picture, scale: Scale, kind: str) -> bytes:
    """Return the picture as the bytes of a file of the type `kind`, such as ``"png"``."""
    matplotlib, data = require("matplotlib", "plot"), io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|The input coordinates to pcolormesh")
        draw(picture, scale).savefig(data, format=kind, dpi=150, bbox_inches="tight")
    return data.getvalue()


def draw(picture: Picture, scale: Scale) -> Any:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 5.5), layout="compressed")
    plot = figure.add_subplot()
    (_line if picture.values.ndim == 1 else _map)(plot, picture, scale)
    missing = np.count_nonzero(picture.values.mask)
    note = f"\n{missing:,} of {picture.values.size:,} cells missing" if missing else ""
    plot.set_title(_wrapped(picture.title, 80) + note, fontsize="medium")
    return figure


def _line(plot: Any, picture: Picture, scale: Scale) -> None:
    (axis,) = picture.axes
    # A cell between two missing ones has no line segment, so it needs a marker.
    gaps = np.pad(np.ma.getmaskarray(picture.values), 1, constant_values=True)
    marked = (gaps[:-2] & gaps[2:]) | (picture.values.size <= 60)
    plot.plot(axis.centres, picture.values, linewidth=1, marker=".", markevery=marked)
    plot.set_ylabel(_wrapped(picture.label))
    plot.set_ylim(scale.lowest, scale.highest)
    plot.grid(alpha=0.3)
    _annotate(plot.xaxis, axis)


def _map(plot: Any, picture: Picture, scale: Scale) -> None:
    values, (up, across) = picture.values, picture.axes
    if up.dim in _ACROSS and (across.dim not in _ACROSS or up.dim == "time"):
        values, up, across = values.T, across, up
    colours = require("matplotlib", "plot").colormaps[scale.colours]
    mesh = plot.pcolormesh(
        *(axis.edges if axis.centres.ndim == 1 else axis.centres for axis in (across, up)),
        values,
        shading="auto",
        cmap=colours.with_extremes(bad=_MISSING_COLOUR),
        vmin=scale.lowest,
        vmax=scale.highest,
        rasterized=True,
    )
    below = scale.lowest is not None and bool((values < scale.lowest).any())
    above = scale.highest is not None and bool((values > scale.highest).any())
    extend = ("neither", "min", "max", "both")[below + 2 * above]
    plot.figure.colorbar(mesh, label=_wrapped(picture.label), extend=extend)
    _annotate(plot.xaxis, across)
    _annotate(plot.yaxis, up)
    plot.yaxis.set_inverted(up.downwards)
    if _is_to_scale(up, across):
        plot.set_aspect("equal")


def _is_to_scale(up: Axis, across: Axis) -> bool:
    """Tell whether to draw with equal aspect: the units agree, and the map is not too narrow."""
    if any(
        axis.ticks or axis.time_attrs or axis.centres.dtype.kind == "M" for axis in (up, across)
    ):
        return False
    alike = up.units.partition("_")[0] == across.units.partition("_")[0]
    height, width = (np.ptp(axis.centres.astype(float)) for axis in (up, across))
    return bool(alike and "time" not in (up.dim, across.dim) and width / 4 <= height <= width * 2)


def _annotate(side: Any, axis: Axis) -> None:
    side.set_label_text(_wrapped(axis.label))
    slant = {"rotation": 45, "ha": "right"} if side.axis_name == "x" else {}
    if axis.time_attrs:
        times = axis.centres[:: -(-len(axis.centres) // 8)]
        side.set_ticks(times, format_values(times, axis.time_attrs), **slant)
    elif axis.ticks:
        shown = range(0, len(axis.ticks), -(-len(axis.ticks) // 20))
        side.set_ticks(list(shown), [output.printable(axis.ticks[n])[:24] for n in shown], **slant)
    elif axis.centres.dtype.kind in "iu":
        side.get_major_locator().set_params(integer=True)


def _wrapped(text: str, width: int = 50) -> str:
    return textwrap.fill(output.printable(text), width, max_lines=3, placeholder=" ...")


def run(wanted: Wanted, path: str, select: Any, scale: Scale, missing: Sequence[float]) -> int:
    team = team_of(process.ranks())
    kind = os.path.splitext(path)[1][1:].lower()

    def check() -> None:
        if kind not in _KINDS:
            raise ValueError(f"{path}: the picture's extension must be one of {', '.join(_KINDS)}")
        scale.check()

    team.from_root(check)
    catalog = wanted.open(team)

    def render() -> str:
        try:
            picture = picture_of(catalog, wanted, select, missing)
        except (IndexError, KeyError) as error:
            raise naming(wanted.label, error) from None
        _write(path, _render(picture, scale, kind))
        return f"{picture.title}; {' x '.join(map(str, picture.values.shape))} cells"

    output.say(f"wrote {path}: {team.from_root(render)}")
    return 0


def _write(path: str, data: bytes) -> None:
    with Stage(path) as stage:
        with OutputFile(stage.new_file()) as file:
            file.write(data, 0)
        stage.commit()


def picture_of(catalog: Catalog, wanted: Wanted, select: Any, missing: Sequence[float]) -> Picture:
    name, source = wanted.variable_in(catalog)
    schema = source.schema
    what = f"{wanted.label}: {name or 'the array'}"
    if schema.dtype.kind not in "biuf":
        raise TypeError(f"{what} holds {schema.dtype}; only real numbers can be drawn")
    picks, thinned = _cells_to_draw(schema, select, what)
    variable = Labelled.of(catalog, name, source)
    drawn = variable.select(tuple(p if isinstance(p, int) else as_array(p) for p in picks))
    values, coords = read(drawn.source), drawn.read_coords()
    mask = is_missing(values, schema, missing) | np.isinf(values)
    kept = [(dim, p) for dim, p in zip(schema.dims, picks, strict=True) if not isinstance(p, int)]
    places = [
        _place(dim, pick, _coordinate(dim, coords))
        for dim, pick, n in zip(schema.dims, picks, schema.shape, strict=True)
        if isinstance(pick, int) and (n > 1 or dim == "time" or dim in wanted.choice.get("sel", ()))
    ]
    places += [  # Those that --sel has dropped.
        f"{name} = {_value(coord)}"
        for name, coord in coords.items()
        if name in wanted.choice.get("sel", ()) and name not in schema.dims and not coord.dims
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
    if not math.prod(require_cells(select, schema.shape, schema.dims).shape):
        raise ValueError(f"{what} has no cells")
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


def _coordinate(dim: str, coords: dict[str, Coordinate]) -> Coordinate | None:
    """Return the coordinate of a dimension. The points of ``--points`` go by their names."""
    return coords.get(dim, coords.get("name") if dim == "point" else None)


def _axes(kept: list[tuple[str, Any]], coords: dict[str, Coordinate]) -> list[Axis]:
    if not any(dim in coords for dim, _ in kept) and (geographic := _geographic(coords)):
        return geographic
    return [_axis(dim, as_array(index), coords) for dim, index in kept]


def _axis(dim: str, cells: Array, coords: dict[str, Coordinate]) -> Axis:
    """Return an axis placed by its coordinate if that is monotonic, and else by cell numbers."""
    coord = _coordinate(dim, coords)
    if coord is not None and coord.values.ndim == 1:
        if coord.values.dtype.kind in "OSUT":
            return Axis(dim, dim, np.arange(len(cells)), ticks=[_text(v) for v in coord.values])
        if coord.values.dtype.kind in "iufM" and _is_monotonic(coord.values):
            if (dates := _dates(coord)) is not None:
                return Axis(dim, dim, dates)
            if _is_date(coord):
                label = f"{dim} [{_text(coord.attrs.get('calendar', 'standard'))} calendar]"
                return Axis(dim, label, coord.values, time_attrs=coord.attrs)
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
    return f"{dim}[{cell}] = {_value(coord)}"


def _value(coord: Coordinate) -> str:
    """Return a scalar coordinate as a date, or with its units."""
    units = "" if _is_date(coord) else _text(coord.attrs.get("units", ""))
    return f"{format_values(coord.values, coord.attrs)[0]} {units}".rstrip()


def _is_date(coord: Coordinate) -> bool:
    """Tell whether the values show as dates, which times in units such as months do not."""
    first = coord.values.ravel()[:1]
    return format_values(first, coord.attrs) != format_values(first, {})


def _label(name: str, attrs: Attrs) -> str:
    label, units = _text(attrs.get("long_name", name)), _text(attrs.get("units", ""))
    return f"{label} [{units}]" if units not in ("", "1") else label


def _text(value: Any) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
