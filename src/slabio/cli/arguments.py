"""What a command line gives: the values of options, and the source that it names.

Each parser raises `ValueError` for text that it cannot parse.
"""

from __future__ import annotations

import ast
import csv
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

from slabio.engine.source import Source
from slabio.engine.storage.urls import shown
from slabio.file_formats.base import Catalog, Format
from slabio.geometry.index import Shape
from slabio.geometry.selection import Selection, parse_selection
from slabio.loading.catalogs import agree_on, open_catalog
from slabio.loading.paths import natural
from slabio.loading.request import Concat, Decoding, Names, Request, find_variable
from slabio.parallel.comm import Team
from slabio.structs import dataclass, replace

T = TypeVar("T")
Pick: TypeAlias = int | slice | list[int] | EllipsisType
Select: TypeAlias = dict[str, Pick] | tuple[Pick, ...]

_INTEGER = re.compile(r"\s*[+-]?[0-9]{1,18}\s*")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[\]]*\])")
_DECIMAL = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})(\.[0-9]*)?")
_TEXT_COLUMNS = ("id", "name", "station", "time")
"""The columns of ``--points`` that are passed on as text, even if all their cells are digits."""


def parse_select(text: str) -> Select:
    """Parse ``time=0:48:2,z=-1,x=[1,5]`` by dimension, or ``0,...,::2`` by position."""
    select = _by_name_or_position(text, _pick)
    if isinstance(select, tuple) and select.count(...) > 1:
        raise ValueError("a selection can hold only one '...'")
    return select


def parse_sel(text: str) -> dict[str, str | slice | list[str]]:
    """Parse ``time=2000-06..2001-08,lat=30..,lev=[850,500]``.

    Values stay text, since only the coordinate can tell a date from a number or a label.
    """
    sel: dict[str, str | slice | list[str]] = {}
    for item in _COMMA_OUTSIDE_BRACKETS.split(text):
        name, _, value = (part.strip() for part in item.partition("="))
        if not (name and value) or "..." in value or value.count("..") > 1:
            raise ValueError(f"{item!r} is not NAME=VALUE, NAME=FIRST..LAST or NAME=[A,B]")
        if value.startswith("[") and value.endswith("]"):
            set_once(sel, name, [cell.strip() for cell in value[1:-1].split(",")])
        else:
            first, is_range, last = (part.strip() for part in value.partition(".."))
            set_once(sel, name, slice(first or None, last or None) if is_range else value)
    return sel


def read_points(path: str) -> dict[str, list[Any]]:
    """Read the columns of a CSV file that has a header, and a row for each point."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            lines = [line for line in file if not line.startswith("#")]
        separator = max(",;\t", key=next(filter(str.strip, lines), "").count)
        cells = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        table = [row for row in ([cell.strip() for cell in row] for row in cells) if any(row)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a CSV file in UTF-8: {error}") from None
    if (
        len(table) < 2
        or len(set(table[0])) < len(table[0])
        or any(map(_DECIMAL.fullmatch, table[0]))
    ):
        raise ValueError(f"{path} needs a header such as name,lat,lon, and a row for each point")
    for row in table:
        if len(row) != len(table[0]):
            raise ValueError(f"{path}: the header has {len(table[0])} fields, unlike the row {row}")
    # pandas gives no name to the column of its row numbers.
    return {
        name: _column(name, texts, separator) for name, *texts in zip(*table, strict=True) if name
    }


def _column(name: str, texts: list[str], separator: str) -> list[Any]:
    # Spreadsheets separate fields by semicolons where the comma is the decimal mark.
    has_commas = separator == ";" and not any("." in text for text in texts)
    numbers = [text.replace(",", ".") for text in texts] if has_commas else texts
    if name.lower() in _TEXT_COLUMNS or not all(map(_DECIMAL.fullmatch, numbers)):
        return texts
    return [float(text) if "." in text else int(text) for text in numbers]


def parse_renames(items: Iterable[str]) -> dict[str, str]:
    """Parse items such as ``t=tas`` or ``t=tas,lat=y``."""
    names: dict[str, str] = {}
    for pair in (pair for item in items for pair in item.split(",")):
        old, _, new = (part.strip() for part in pair.partition("="))
        if not (old and new):
            raise ValueError(f"{pair!r} is not OLD=NEW")
        set_once(names, old, new)
    return names


def parse_chunks(text: str) -> int | tuple[int, ...] | dict[str, int]:
    """Parse ``64`` for every axis, ``1,64,64`` by position, or ``time=1,y=64`` by dimension."""
    chunks = _by_name_or_position(text, _integer)
    return chunks[0] if isinstance(chunks, tuple) and len(chunks) == 1 else chunks


def parse_topology(text: str) -> tuple[int, int, int]:
    """Parse ``4,2,1`` or ``4x2x1``: ParFlow's ranks along x, y and z."""
    parts = re.split("[,x]", text)
    if len(parts) != 3 or not all(_INTEGER.fullmatch(n) and int(n) > 0 for n in parts):
        raise ValueError(f"{text!r} is not three positive integers P,Q,R, such as 4,2,1")
    p, q, r = map(int, parts)
    return p, q, r


def parse_concat(text: str) -> int | str | tuple[int | str, ...]:
    """Parse a dimension or an axis number, or for tiles several with commas between them."""
    axes = tuple(int(item) if _INTEGER.fullmatch(item) else item for item in text.split(","))
    if "" in axes:
        raise ValueError(f"{text!r} is not a dimension, or several such as y,x")
    return axes if len(axes) > 1 else axes[0]


def combined(items: Iterable[str], **flags: Any) -> dict[str, Any]:
    """Parse ``KEY=VALUE`` pairs, and add the values of those flags that were given.

    A value is a Python literal if it is valid as one, and else text.
    """
    options = {key: value for key, value in flags.items() if value is not None}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals or not key.isidentifier():
            raise ValueError(f"{item!r} is not KEY=VALUE")
        set_once(options, key, _literal(value))
    return options


def parse_pack(text: str) -> str | tuple[str, float, float]:
    """Parse ``int16``, or ``int16,0.01,273.15`` with a scale and an offset."""
    name, *factors = text.split(",")
    if len(factors) not in (0, 2):
        raise ValueError(f"{text!r} is not TYPE or TYPE,SCALE,OFFSET")
    return (name, float(factors[0]), float(factors[1])) if factors else name


def parse_variables(items: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Parse ``NAME:KEY=VALUE`` items. A value is written as for the flag ``--KEY``, or ``None``."""
    parsers: dict[str, Callable[[str], Any]] = {"chunks": parse_chunks, "pack": parse_pack}
    parsers["fill_value"] = lambda text: float(text) if text == "nan" else _literal(text)
    variables: dict[str, dict[str, Any]] = {}
    for item in items:
        if not (match := re.fullmatch(r"([^=]+):([\w-]+)=(.*)", item)):
            raise ValueError(f"{item!r} is not NAME:KEY=VALUE")
        name, key, text = match[1], match[2].replace("-", "_"), match[3]
        parse = _literal if text == "None" else parsers.get(key, _literal)
        set_once(variables.setdefault(name, {}), key, parse(text))
    return variables


def set_once(values: dict[str, T], key: str, value: T) -> None:
    if key in values:
        raise ValueError(f"{key!r} is given twice")
    values[key] = value


def _literal(text: str) -> Any:
    words = {"true": True, "false": False, r"\t": "\t"}
    try:
        with warnings.catch_warnings(action="ignore"):
            return words[text] if text in words else ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def _by_name_or_position(text: str, parse: Callable[[str], T]) -> dict[str, T] | tuple[T, ...]:
    items = [item.rpartition("=") for item in _COMMA_OUTSIDE_BRACKETS.split(text)]
    if not any(equals for _, equals, _ in items):
        return tuple(parse(value) for _, _, value in items)
    named: dict[str, T] = {}
    for name, equals, value in items:
        if not name.strip():
            raise ValueError(f"{name + equals + value!r} names no dimension; name all or none")
        set_once(named, name.strip(), parse(value))
    return named


def _pick(text: str) -> Pick:
    text = text.strip()
    if text == "...":
        return ...
    if text.startswith("[") and text.endswith("]"):
        return [_integer(cell) for cell in text[1:-1].split(",")] if text[1:-1].strip() else []
    parts = text.split(":")
    if len(parts) == 1 and _INTEGER.fullmatch(text):
        return _integer(text)
    if len(parts) not in (2, 3):
        raise ValueError(f"{text!r} is not an index, START:STOP:STEP or a list such as [1,5,7]")
    picked = slice(*(_integer(part) if part.strip() else None for part in parts))
    if picked.step == 0:
        raise ValueError(f"the step of {text!r} is zero")
    return picked


def _integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise ValueError(f"{text.strip()!r} is not an integer")
    return int(text.strip())


@dataclass(frozen=True)
class Wanted:
    """A source as the command line gives it: paths, a variable, and how to read and join them."""

    paths: Sequence[str]
    variable: str | None = None
    stack: str | None = None
    concat: Concat = None
    format: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options of the format and of a join."""
    several: Sequence[str] = ()
    """The variables, if more than one is named. `variable` is then None."""
    choice: Mapping[str, Any] = field(default_factory=dict)
    """The library's ``drop``, ``sel`` and ``points``, as far as they are given."""

    def of(self, paths: Sequence[str], names: Sequence[str], target: str = "") -> Wanted:
        """Return these options with paths, which are checked unless ``--order given`` says so."""
        options = dict(self.options)
        if options.get("order") == "given":
            del options["order"]
        elif len(paths) > 1:
            in_turn = "order" not in options and (self.stack or isinstance(self.concat, int | str))
            _check_expansion(list(paths), target, bool(in_turn))
        one, several = (names[0], ()) if len(names) == 1 else (None, names)
        return replace(self, paths=paths, variable=one, several=several, options=options)

    @property
    def names(self) -> Names:
        """The ``name`` argument for the library."""
        return self.variable or list(self.several) or None

    @property
    def source(self) -> str | list[str]:
        """The ``source`` argument for the library. A single path may be a glob or a folder."""
        return self.paths[0] if len(self.paths) == 1 else list(self.paths)

    @property
    def label(self) -> str:
        return shown(self.paths[0]) + (", ..." if len(self.paths) > 1 else "")

    def files(self) -> list[str]:
        found = self.request().paths()
        return found if isinstance(found, list) else [found]

    def find_format(self) -> Format:
        return self.request().format_of(self.files()[0])

    def request(self, decoding: Decoding = Decoding.ALL) -> Request:
        joining, options = (self.concat, self.stack), {**self.options, **self.choice}
        return Request.of(self.source, self.names, None, decoding, *joining, self.format, options)

    def open(self, team: Team, decoding: Decoding = Decoding.ALL, **changes: Any) -> Catalog:
        """Return the catalog. `changes` are further fields of the `Request`. Collective."""
        request = agree_on(team, lambda: replace(self.request(decoding), **changes))
        return open_catalog(team, request)

    def variable_in(self, catalog: Catalog) -> tuple[str | None, Source]:
        """Return the name and source of `variable`, or without it of the only one."""
        return find_variable(catalog, self.variable and self.variable.strip("/"), self.label)


def _check_expansion(paths: Sequence[str], target: str, is_order_kept: bool) -> None:
    """Raise `ValueError` for the two mistakes that a shell makes when it expands a pattern."""
    # Shells sort by character, or in many locales without regard to punctuation and case.
    collated = sorted(paths, key=lambda path: re.sub(r"[\W_]", "", path).lower())
    if os.path.abspath(target) in map(os.path.abspath, paths):
        problem = f"the target {target} is among the files to join"
    elif (
        is_order_kept and paths in (sorted(paths), collated) and paths != sorted(paths, key=natural)
    ):
        problem = "the files are listed in alphabetical order (10 before 2)"
    else:
        return
    raise ValueError(f"{problem}; quote the pattern, or if this is meant, pass --order given")


def require_cells(select: Select | None, shape: Shape, dims: tuple[str, ...]) -> Selection:
    """Return what ``--select`` picks of a variable, or raise `ValueError` if it leaves no cells."""
    if isinstance(select, dict):
        select = {dim: pick for dim, pick in select.items() if dim in dims}
    selection = parse_selection(select, shape, dims)
    for dim, n, index in zip(dims, shape, selection.indices, strict=True):
        if n and not len(index):
            raise ValueError(
                f"--select leaves no cells along {dim!r}; it takes the numbers of cells, here "
                f"from 0 to {n - 1}, and not the values of a coordinate, as --sel does"
            )
    return selection
