"""Drawing a map or a line with Matplotlib, without a display."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.cli.output import printable
from slabio.errors import require
from slabio.geometry.index import Array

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


def render(picture: Picture, scale: Scale, kind: str) -> bytes:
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
    if any(axis.ticks or axis.centres.dtype.kind == "M" for axis in (up, across)):
        return False
    alike = up.units.partition("_")[0] == across.units.partition("_")[0]
    height, width = (np.ptp(axis.centres.astype(float)) for axis in (up, across))
    return bool(alike and "time" not in (up.dim, across.dim) and width / 4 <= height <= width * 2)


def _annotate(side: Any, axis: Axis) -> None:
    side.set_label_text(_wrapped(axis.label))
    if axis.ticks:
        shown = range(0, len(axis.ticks), -(-len(axis.ticks) // 20))
        slant = {"rotation": 45, "ha": "right"} if side.axis_name == "x" else {}
        side.set_ticks(list(shown), [printable(axis.ticks[n])[:24] for n in shown], **slant)
    elif axis.centres.dtype.kind in "iu":
        side.get_major_locator().set_params(integer=True)


def _wrapped(text: str, width: int = 50) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...")
