"""How datasets, variables and arrays show themselves: as text, and as HTML in a notebook."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from slabio.cf.dates import Ends, span_of
from slabio.cf.times import is_time
from slabio.engine.source import Source, read
from slabio.geometry.index import Array, Shape
from slabio.schema import Attrs
from slabio.views.decoded import decoded

MOST_ROWS = 100
"""The variables, and the attributes of one, that are shown."""
_MOST_CELLS = 2**22
"""Of a coordinate with more cells, only the ends are read."""
_LONGEST_TEXT = 300
_CELL = "padding:2px 10px 2px 0;text-align:left;vertical-align:top;"
_FAINT = "opacity:0.65;"


def ends_of(name: str, source: Source) -> Ends | None:
    """Read a coordinate's first value, last value and step. None if they would say nothing."""
    schema, cells = source.schema, math.prod(source.schema.shape)
    is_shown = schema.ndim < 2 or (schema.dtype.kind in "iufM" and cells <= _MOST_CELLS)
    if not (cells and is_shown) or "grid_mapping_name" in schema.attrs:
        return None
    if cells <= _MOST_CELLS:
        return span_of(read(decoded(source, name)), schema.attrs)
    ends = read(decoded(source, name), (range(0, cells, cells - 1),))
    return span_of(ends, schema.attrs)._replace(step=None)


class Summary(NamedTuple):
    """What is shown of one variable or coordinate."""

    name: str
    dims: tuple[str, ...]
    shape: Shape
    dtype: np.dtype[Any]
    attrs: Attrs
    span: str = ""
    """For a coordinate: its first value, last value and step."""

    @classmethod
    def of_values(cls, name: str, dims: tuple[str, ...], values: Array, attrs: Attrs) -> Summary:
        span = str(span_of(values, attrs)) if values.size else ""
        return cls(name, dims, values.shape, values.dtype, attrs, span)

    @classmethod
    def of(cls, name: str, source: Source, *, with_span: bool = False) -> Summary:
        """A coordinate that cannot be read any more is shown without its range."""
        schema = source.schema
        summary = cls(name, schema.dims, schema.shape, schema.dtype, schema.attrs)
        with suppress(OSError, ValueError):
            return summary._replace(span=str((with_span and ends_of(name, source)) or ""))
        return summary

    @property
    def axes(self) -> str:
        pairs = zip(self.dims, self.shape, strict=True)
        return f"({', '.join(f'{_plain(dim)}: {n}' for dim, n in pairs)})"

    @property
    def units(self) -> str:
        """Dates need no units, but their calendar."""
        has_dates = is_time(self.attrs) and re.match(r"-?\d+-\d", self.span)
        return _plain(self.attrs.get("calendar" if has_dates else "units", "")).strip()

    @property
    def signature(self) -> str:
        """Such as ``(time: 3, x: 4) float32 [K]``."""
        return f"{self.axes} {self.dtype}" + (f" [{self.units}]" if self.units else "")

    def __str__(self) -> str:
        return f"{_plain(self.name)} {self.signature}" + (self.span and f" {_plain(self.span)}")


def as_html(title: str, note: str, sections: Mapping[str, Sequence[Summary]], attrs: Attrs) -> str:
    """Return a table without scripts or colours of its own, in which all text is escaped."""
    rows = []
    for heading, summaries in sections.items():
        if summaries:
            rows.append(f'<tr><th colspan="6" style="{_CELL}{_FAINT}">{heading}</th></tr>')
        for one in summaries:
            texts = (one.axes, one.dtype, one.units, one.span or one.attrs.get("long_name", ""))
            cells = [f"<b>{_escaped(one.name)}</b>", *map(_escaped, texts), _folded(one.attrs)]
            rows.append(_row(cells, unbroken=4))
    head = f'<b>{_escaped(title)}</b> <span style="{_FAINT}">{_escaped(note)}</span>'
    return f'<div class="slabio">{head}<table>{"".join(rows)}</table>{_folded(attrs)}</div>'


def _folded(attrs: Attrs) -> str:
    if not attrs:
        return ""
    rows = "".join(_row(map(_escaped, item)) for item in list(attrs.items())[:MOST_ROWS])
    label = f"{len(attrs)} attribute{'s' * (len(attrs) > 1)}"
    return f'<details><summary style="{_FAINT}">{label}</summary><table>{rows}</table></details>'


def _row(cells: Iterable[str], unbroken: int = 0) -> str:
    """The first `unbroken` cells are each kept on one line."""
    styles = [_CELL + "white-space:nowrap;"] * unbroken + [_CELL] * 2
    return "<tr>" + "".join(map('<td style="{}">{}</td>'.format, styles, cells)) + "</tr>"


def _plain(value: Any) -> str:
    """Return a value as one short line, without characters that a terminal would obey."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _escaped(value: Any) -> str:
    """Notebooks typeset what lies between dollar signs, unless it is marked like this."""
    return f'<span class="tex2jax_ignore mathjax_ignore">{html.escape(_plain(value))}</span>'
