"""The command ``slabio diff``."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from slabio.cf import times
from slabio.cf.references import bounds_of, data_variables, placing_variables
from slabio.cli import output, process
from slabio.cli.arguments import Wanted, require_cells
from slabio.cli.cells import TileScanner, is_missing
from slabio.engine.source import Source
from slabio.engine.storage.ranges import File
from slabio.errors import FormatError
from slabio.file_formats.base import UNNAMED, Catalog, Format
from slabio.geometry.index import Array, Box
from slabio.geometry.selection import Selection, parse_selection
from slabio.loading.choice import Choice, nothing_left
from slabio.loading.paths import is_pattern
from slabio.loading.request import Decoding
from slabio.parallel.comm import Team, team_of
from slabio.schema import Attrs, Schema, leaf_of
from slabio.structs import dataclass, replace
from slabio.views import closeness
from slabio.views.labelled import expanded, selected


@dataclass(frozen=True)
class _Side:
    """One of the two sources that are compared."""

    wanted: Wanted
    catalog: Catalog

    @property
    def data(self) -> list[str]:
        return data_variables(self.catalog)

    @property
    def file(self) -> File | None:
        """The one HDF5 file in which the references among its values are addresses, if any."""
        return None if self.wanted.request().joins else self.catalog.file

    def bounds(self, name: str) -> str | None:
        """Return the name of a coordinate's cell bounds, if it has any."""
        variables = self.catalog.variables
        return next((n for n in bounds_of(name, variables[name].schema) if n in variables), None)


@dataclass(frozen=True)
class _Pair:
    """Two variables to compare, one from each source."""

    name: str
    a: Source
    b: Source
    is_label: bool = False
    """Whether they are coordinates or bounds that come with the variables which were asked for."""
    is_place: bool = False
    """Whether they say where or when the data is, and so get no tolerance beyond rounding."""


def run(
    both: list[Wanted],
    select: Any,
    tolerance: Tolerance,
    *,
    attrs: bool,
    decode: bool,
    progress: bool | None,
) -> int:
    team = team_of(process.ranks())
    a, b = _open(team, both, Decoding.ALL if decode else Decoding.NONE)
    pairs, findings = team.agree(lambda: _match(a, b))
    if attrs:  # Decoding would hide those of packing and missing cells.
        stored = _open(team, both, Decoding.WHERE_NEEDED) if decode else [a, b]
        findings += team.agree(lambda: list(_different_metadata(*stored)))
    pairs = team.agree(lambda: [_aligned(pair) for pair in pairs])
    selections = team.agree(lambda: _selections(pairs, select))
    sound, errors, files = [], [], (a.file, b.file)
    for pair, selection in zip(pairs, selections, strict=True):
        if mismatch := _mismatch(pair):
            findings.append(f"{pair.name}: {mismatch}")
        else:
            sound.append((pair, selection, [selected(s, selection) for s in (pair.a, pair.b)]))
    with output.progress_bar("comparing", progress) as advance:
        stream = TileScanner(team, [s for _, _, sources in sound for s in sources], advance)
        for pair, selection, sources in sound:
            parts = stream.scan(sources, partial(_compare, pair, files, tolerance, decode))
            if (difference := sum(parts, Difference())).count:
                findings.append(_describe(pair, selection, difference))
            elif worst := difference.worst:
                place = " at ".join(filter(None, [pair.name, _place(pair, selection, worst)]))
                errors.append((worst.gap, f"; the largest error is {worst.gap:.6g}, in {place}"))
    for finding in findings:
        output.say(finding)
    if not findings:
        sizes = [math.prod(selection.shape) for pair, selection, _ in sound if not pair.is_label]
        is_exact = tolerance == Tolerance()
        output.say(
            f"no difference{'' if is_exact else ' beyond the tolerance'} in "
            f"{output.counted(sum(sizes), 'cell')} of {output.counted(len(sizes), 'variable')}"
            + (", nor in attributes" if attrs else "")
            + ("" if is_exact else max(errors, default=(0, "; the largest error is 0"))[1])
        )
    return 1 if findings else 0


def _open(team: Team, both: list[Wanted], decoding: Decoding) -> list[_Side]:
    # A variable that is left out need be in only one of the sources.
    dropped = Choice(drop=tuple(name.strip("/") for name in both[0].choice.get("drop", ())))
    sides = []
    for wanted in team.from_root(lambda: _each_with_its_options(both)):
        whole = replace(wanted, choice={**wanted.choice, "drop": None})
        sides.append(_Side(wanted, whole.open(team, decoding, companions=True)))
    present = {n: None for s in sides for n in (*s.catalog.variables, *s.catalog.unreadable)}
    dropped.check_names(present, f"{both[0].label} or {both[1].label}")
    sides = [replace(side, catalog=dropped.variables_of(side.catalog)) for side in sides]
    if dropped and not any(side.catalog.variables for side in sides):
        raise nothing_left(both[0].label)
    return sides


def _each_with_its_options(both: list[Wanted]) -> list[Wanted]:
    """Give each of the two sources only those options of the command line that apply to it."""
    formats = [_format_of(wanted) for wanted in both]
    known = formats[0].read_options | formats[1].read_options
    result = []
    for wanted, format in zip(both, formats, strict=True):
        foreign = known - format.read_options - {"storage_options"}
        wanted = replace(wanted, format=format.name)
        if isinstance(wanted.request().paths(), str) and not is_pattern(wanted.variable or ""):
            wanted = replace(wanted, stack=None, concat=None)
            foreign |= {"order", "duplicates", "join"}
        options = {key: value for key, value in wanted.options.items() if key not in foreign}
        result.append(replace(wanted, options=options))
    return result


def _format_of(wanted: Wanted) -> Format:
    """Return the source's own format, or the one that ``--format`` names if it shows none."""
    try:
        return replace(wanted, format=None).find_format()
    except ValueError:
        return wanted.find_format()


def _match(a: _Side, b: _Side) -> tuple[list[_Pair], list[str]]:
    """Return the pairs to compare, and a message for each data variable without a counterpart."""
    sides, ours, others = (a, b), a.catalog.variables, b.catalog.variables
    for side in sides:
        if side.catalog.unreadable and not side.wanted.variable:
            reason = next(iter(side.catalog.unreadable.values()))
            raise FormatError(f"{reason}; compare the other variables with --variable")
    places = placing_variables({name: source.schema for name, source in ours.items()})
    single = [len(side.data) == 1 for side in sides]
    if (
        a.wanted.variable
        or all(single)
        or any(one and side.catalog.nameless for one, side in zip(single, sides, strict=True))
        or (any(single) and any(side.catalog.plain for side in sides))
    ):
        (left, x), (right, y) = (side.wanted.variable_in(side.catalog) for side in sides)
        names = [name for name in (left, right) if name not in (None, UNNAMED)] or [UNNAMED]
        pairs = [_Pair(" and ".join(map(str, dict.fromkeys(names))), x, y, is_place=left in places)]
        theirs = {leaf_of(name): name for name in y.schema.coords}
        labels = {n: theirs[leaf_of(n)] for n in x.schema.coords if leaf_of(n) in theirs}
        asked, unmatched = [(str(left), str(right))] if left in ours and right in others else [], []
    else:
        data = dict.fromkeys(a.data + b.data)
        pairs = [
            _Pair(n, ours[n], others[n], is_place=n in places)
            for n in data
            if n in ours and n in others
        ]
        labels = {name: name for name in ours if name in others and name not in data}
        asked = []
        unmatched = [
            f"{name}: only in {(a if name in ours else b).wanted.label}"
            for name in data
            if name not in ours or name not in others
        ]
    for name, other in [*labels.items(), *asked]:
        if (bounds := a.bounds(name)) and (counterpart := b.bounds(other)):
            labels[bounds] = counterpart
    found = [_Pair(name, ours[name], others[other], True, True) for name, other in labels.items()]
    # PFB computes its coordinates, often from an unset origin, and CSV holds dates and not numbers.
    if a.catalog.has_nominal_coords == b.catalog.has_nominal_coords:
        is_mixed = a.catalog.nameless != b.catalog.nameless
        pairs += [
            p for p in found if not is_mixed or are_comparable(p.a.schema.dtype, p.b.schema.dtype)
        ]
    return pairs, unmatched


def _different_metadata(a: _Side, b: _Side) -> Iterator[str]:
    """Yield a message for each attribute that differs, and each coordinate that one side lacks."""
    owners, is_mixed = {}, a.wanted.format != b.wanted.format
    for pair in _match(a, b)[0]:
        schemas = pair.a.schema, pair.b.schema
        owners[pair.name] = _own_attrs(*schemas, is_mixed), _own_attrs(*schemas[::-1], is_mixed)
    if not a.wanted.variable:
        ours, others = a.catalog.groups, b.catalog.groups
        owners |= {f"/{g}": (ours.get(g, {}), others.get(g, {})) for g in {**ours, **others}}
        for side, other in ((a, b), (b, a)):
            labels = side.catalog.variables.keys() - other.catalog.variables.keys() - {*side.data}
            yield from (f"{name}: only in {side.wanted.label}" for name in sorted(labels))
            own, theirs = ({p for g in s.catalog.opaque.values() for p in g} for s in (side, other))
            yield from (f"{part}: only in {side.wanted.label}" for part in sorted(own - theirs))
    for owner, (x, y) in owners.items():
        for key in {**x, **y}:
            if key not in x or key not in y:
                holder = a if key in x else b
                yield f"{owner}: the attribute {key} is only in {holder.wanted.label}"
            elif contrast := _attribute_contrast(x[key], y[key]):
                yield f"{owner}: the attribute {key} differs: {contrast}"


def _own_attrs(schema: Schema, other: Schema, is_mixed: bool) -> Attrs:
    """Return the attributes to compare. Of those without a plain value, only the name counts.

    If the formats are mixed, a ``_FillValue`` that says what the `other` side implies is left out:
    a copy states NaN, or netCDF's default fill value, to keep their meaning.
    """
    opaque = schema.encoding.opaque_attrs if schema.encoding else ()
    attrs = {**dict.fromkeys(opaque, "a reference, or a type that NumPy lacks"), **schema.attrs}
    implied = "NaN", _plain_attribute(other.implied_fill)
    is_unmatched = is_mixed and "_FillValue" in attrs.keys() - other.attrs.keys()
    if is_unmatched and _plain_attribute(attrs["_FillValue"]) in implied:
        del attrs["_FillValue"]
    return attrs


def _attribute_contrast(a: Any, b: Any) -> str | None:
    """Say how two attributes differ. Types count only where both formats keep them."""
    x, y = _plain_attribute(a), _plain_attribute(b)
    if x != y:
        return f"{x!r:.80} against {y!r:.80}"
    types = {
        v.dtype.name: None for v in (a, b) if getattr(v, "dtype", np.dtype("O")).kind in "biufc"
    }
    return " against ".join(types) if len(types) > 1 else None


def _plain_attribute(value: Any) -> Any:
    """Return a value in Python's types, such that NaN equals itself, and a list of one its item."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = list(map(_plain_attribute, value))
        return items[0] if len(items) == 1 else items
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def _aligned(pair: _Pair) -> _Pair:
    """Give the second variable the axes of length one that the first has, and no others.

    PFB and CSV add such axes to reach their fixed number of dimensions.
    """
    a, b = pair.a.schema, pair.b.schema
    if a.shape == b.shape or [n for n in a.shape if n != 1] != [n for n in b.shape if n != 1]:
        return pair
    other = selected(
        pair.b,
        parse_selection(tuple(0 if n == 1 else slice(None) for n in b.shape), b.shape, b.dims),
    )
    for axis, n in enumerate(a.shape):
        other = expanded(other, axis, a.dims[axis]) if n == 1 else other
    return replace(pair, b=other)


def _dims(pair: _Pair) -> tuple[str, ...]:
    a, b = pair.a.schema, pair.b.schema
    return a.dims if a.has_named_dims or a.ndim != b.ndim else b.dims


def _selections(pairs: list[_Pair], select: Any) -> list[Selection]:
    data = [pair for pair in pairs if not pair.is_label]
    if isinstance(select, tuple):
        if len(data) != 1:
            raise ValueError("with several variables, --select takes dimension names, as in x=0:5")
        whole = require_cells(select, data[0].a.schema.shape, _dims(data[0]))
        picks = zip(_dims(data[0]), whole.indices, whole.kept, strict=True)
        select = {dim: np.asarray(cells, int) if kept else cells[0] for dim, cells, kept in picks}
    chosen: dict[str, Any] = select or {}
    dims = {dim for pair in pairs for dim in _dims(pair)}
    if unknown := sorted(set(chosen) - dims):
        raise KeyError(f"there is no dimension {unknown[0]!r}; the dimensions are {sorted(dims)}")
    return [require_cells(chosen, pair.a.schema.shape, _dims(pair)) for pair in pairs]


def _mismatch(pair: _Pair) -> str | None:
    """Return the reason why a pair cannot be compared cell by cell, or None if it can."""
    a, b = pair.a.schema, pair.b.schema
    shared = {dim for dim, n in zip(a.dims, a.shape, strict=True) if n != 1 and dim in b.dims}
    orders = {tuple(dim for dim in schema.dims if dim in shared) for schema in (a, b)}
    if a.has_named_dims and b.has_named_dims and len(orders) > 1:
        return f"the order of the dimensions differs: {a.dims} and {b.dims}"
    if a.shape != b.shape:
        return f"the shapes differ: {a.shape} and {b.shape}"
    x, y = ({k: str(s.attrs[k]) for k in ("units", "calendar") if k in s.attrs} for s in (a, b))
    if "units" in x and "units" in y and not times.same_times(x, y):
        key = "calendar" if x["units"] == y["units"] else "units"
        first, second = (attrs.get(key, "standard") for attrs in (x, y))
        return f"the {key.rstrip('s')}s differ: {first!r} and {second!r}"
    if not are_comparable(a.dtype, b.dtype):
        return f"the types cannot be compared: {a.dtype} and {b.dtype}"
    return None


def _compare(
    pair: _Pair,
    files: tuple[File | None, ...],
    tolerance: Tolerance,
    decode: bool,
    box: Box,
    tiles: list[Array],
) -> Difference:
    tiles = list(map(_with_names, tiles, files, (pair.a.schema, pair.b.schema)))
    if pair.is_place and all(tile.dtype.kind in "iuf" for tile in tiles):
        tolerance = replace(tolerance, most=closeness.tolerance(tiles))
    sides = zip(tiles, (pair.a.schema, pair.b.schema), strict=True)
    a, b = (_with_nan(tile, schema) if decode else tile for tile, schema in sides)
    return Difference.of(box, a, b, tolerance)


def _with_names(values: Array, file: File | None, schema: Schema) -> Array:
    """Return HDF5's references as what they point to, and other values as they are."""
    if file is None or not values.dtype.hasobject:
        return values
    import h5py

    from slabio.file_formats.hdf5.access import opened_file
    from slabio.file_formats.hdf5.types import holds_references, with_references_replaced

    def target(reference: Any) -> str:
        try:
            name = h5[reference].name
        except (KeyError, ValueError):  # It is null, or its object was deleted.
            return "nothing"
        if isinstance(reference, h5py.RegionReference):
            return f"{name}, region {h5py.h5r.get_region(reference, h5.id).encode().hex()}"
        return str(name)

    if not holds_references(schema.dtype):
        return values
    with opened_file(file) as (h5, _):
        return np.asarray(with_references_replaced(values, target))


def _with_nan(values: Array, schema: Schema) -> Array:
    """Return integers that have missing cells as floats with NaN, and other values as they are."""
    if values.dtype.kind not in "iu" or not (mask := is_missing(values, schema)).any():
        return values
    return np.where(mask, np.nan, values.astype(np.longdouble))


def _describe(pair: _Pair, selection: Selection, difference: Difference) -> str:
    worst, cells = difference.worst, math.prod(selection.shape)
    assert worst is not None
    line = f"{pair.name}: {difference.count:,} of {output.counted(cells, 'cell')} differ"
    line += "s" if difference.count == 1 else ""
    if difference.one_sided:
        line += f", {difference.one_sided:,} of them missing on one side only"
    where = _place(pair, selection, worst)
    line += f"; the worst is at {where}" if where else "; the worst"
    a, b = (repr(str(v)) if isinstance(v, str) else str(v) for v in (worst.a, worst.b))
    gap = f", off by {worst.gap:.6g}" if math.isfinite(worst.gap) else ""
    return f"{line}: {a} against {b}{gap}"


def _place(pair: _Pair, selection: Selection, worst: Worst) -> str:
    place = selection.narrow(tuple(range(n, n + 1) for n in worst.cell))
    return ",".join(f"{dim}={at[0]}" for dim, at in zip(_dims(pair), place, strict=True))


@dataclass(frozen=True)
class Tolerance:
    relative: float = 0
    absolute: float = 0
    most: float = math.inf
    """The largest difference that is allowed, whatever the other two say."""


@dataclass(frozen=True)
class Worst:
    """The cell in which two sources differ most, and its values in both."""

    gap: float
    """The absolute difference. It is infinite for NaN against a number, and for text."""
    cell: tuple[int, ...]
    a: Any
    b: Any


@dataclass(frozen=True)
class Difference:
    """The number of cells in which two sources differ, and the worst of them."""

    count: int = 0
    one_sided: int = 0
    """How many of those cells are NaN in only one source."""
    worst: Worst | None = None
    """Without such cells, it is the worst of those that the tolerance allows."""

    @classmethod
    def of(cls, box: Box, a: Array, b: Array, tolerance: Tolerance) -> Difference:
        cells = np.flatnonzero(_unequal(a.ravel(), b.ravel()))
        left, right = a.ravel()[cells], b.ravel()[cells]
        gaps, count, one_sided = np.full(len(cells), np.inf), len(cells), 0
        if a.dtype.kind in _NUMBERS:
            gaps, beyond = _gaps(left, right, tolerance)
            one_sided = int(np.count_nonzero((left != left) | (right != right)))
            if count := int(np.count_nonzero(beyond)):
                cells, gaps, left, right = cells[beyond], gaps[beyond], left[beyond], right[beyond]
        if not len(cells):
            return cls()
        at = int(gaps.argmax())
        inner = np.unravel_index(cells[at], a.shape) if a.ndim else ()
        cell = tuple(int(part.start + n) for part, n in zip(box, inner, strict=True))
        return cls(count, one_sided, Worst(float(gaps[at]), cell, left[at], right[at]))

    def __add__(self, other: Difference) -> Difference:
        is_equal = not (self.count or other.count)
        found = [part.worst for part in (self, other) if part.worst and (part.count or is_equal)]
        return Difference(
            self.count + other.count,
            self.one_sided + other.one_sided,
            min(found, key=lambda worst: (-worst.gap, worst.cell), default=None),
        )


_NUMBERS, _TEXT = "biufc", "OSUT"


def are_comparable(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    if a.names or b.names:
        return a.names == b.names and all(
            a[name].shape == b[name].shape and are_comparable(a[name].base, b[name].base)
            for name in a.names or ()
        )
    return a == b or any(a.kind in kinds and b.kind in kinds for kinds in (_NUMBERS, _TEXT, *"Mm"))


def _unequal(a: Array, b: Array) -> Array:
    """Return a mask of the items that differ. NaN equals NaN, and text equals its UTF-8 bytes."""
    if a.dtype.names:
        unequal = np.any([_unequal(a[name], b[name]) for name in a.dtype.names], axis=0)
    elif a.dtype.kind in _TEXT and (a.dtype.hasobject or a.dtype.kind != b.dtype.kind):
        pairs = zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
        unequal = np.array([_as_plain(x) != _as_plain(y) for x, y in pairs], bool)
    else:
        if (a.dtype.kind in "fc") != (b.dtype.kind in "fc"):
            a, b = _widened(a, b)
        unequal = (a != b) & ((a == a) | (b == b))
    return np.asarray(np.reshape(unequal, (len(a), -1)).any(axis=1))


def _as_plain(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.encode("utf-8", "surrogateescape")
    return repr(cell.tolist()) if isinstance(cell, np.ndarray) else cell


def _widened(a: Array, b: Array) -> tuple[Array, Array]:
    """Cast both to one float type: long double for 64-bit integers, which float64 would round."""
    is_long = any(side.dtype.kind in "iu" and side.itemsize > 4 for side in (a, b))
    dtype = np.result_type(a, b, np.longdouble if is_long else np.float64)
    return a.astype(dtype), b.astype(dtype)


def _gaps(a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Return the absolute differences, and a mask of those beyond the tolerance."""
    a, b = _widened(a, b)
    with np.errstate(all="ignore"):
        gaps = np.abs(a - b)
        allowed = np.minimum(tolerance.absolute + tolerance.relative * np.abs(b), tolerance.most)
        within = (gaps <= allowed) & np.isfinite(gaps) & (allowed > 0)
    return np.where(np.isnan(gaps), math.inf, gaps), ~within
