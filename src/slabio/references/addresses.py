"""Where the chunks of a variable lie, on one regular grid over all the files that it is made of.

References describe a Zarr array, so all chunks have one shape and one chain of codecs, and only
those at the array's end may be partly used. Compressed parts must fit such a grid as they are.
Uncompressed ones can be cut anywhere, so their grid is chosen to fit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from slabio.engine.chunked import filters
from slabio.engine.chunked.chunks import ChunkCodec
from slabio.engine.composite import Axes, Component, Composite, Ranges
from slabio.engine.source import Source, View, read
from slabio.engine.storage.inflated import Inflated
from slabio.engine.storage.ranges import File, Window
from slabio.engine.strided.layout import RawLayout
from slabio.engine.strided.source import RawSource
from slabio.file_formats.hdf5.sources import ChunkedDataset, Flushed
from slabio.file_formats.kerchunk.store import References
from slabio.file_formats.pfb.planes import Planes
from slabio.file_formats.zarr.nodes import Json
from slabio.file_formats.zarr.source import ZarrArray
from slabio.geometry.index import (
    Array,
    Index,
    Indices,
    Shape,
    as_array,
    c_strides,
    cells_of,
    lengths,
    whole,
)
from slabio.schema import Schema
from slabio.structs import dataclass, replace
from slabio.views.labelled import Selected

_RAW_CHUNK = 4 * 2**20
_SMALLEST_RAW_CHUNK = 2**16
_MOST_CHUNKS = 10**9


@dataclass(eq=False)
class Indexed(View):
    """A variable of an index, with the addresses of all its chunks."""

    schema: Schema
    base: Source
    codec: ChunkCodec
    files: list[File]
    rows: Array
    """For each stored chunk: its number in C order, the number of its file, offset and size."""
    fills: list[Array]
    """What the other chunks read as."""
    marks: Mapping[str, str]
    """The fingerprints that the index has of its files, by their present paths."""

    @property
    def file(self) -> File:
        """The file that messages name."""
        return self.files[0]

    def read(self, indices: Indices, out: Array) -> None:
        self.base.read(indices, out)

    def raw_parts(self) -> list[Component]:
        """Return each chunk, which must be uncompressed, as a variable of its own."""
        codec, grid, parts = self.codec, self.base.grain(), []
        step = 1 if codec.axes is None else -1
        strides = c_strides(codec.shape[::step], codec.dtype.itemsize)[::step]
        schema = Schema(codec.shape, self.schema.dtype, self.schema.dims)
        for number, file, offset, _ in self.rows.tolist():
            layout = RawLayout.single(codec.shape, codec.dtype, offset, strides)
            place = tuple(range(cells.start, cells.stop) for cells in grid.nth_box(number))
            origin, source = whole(lengths(place)), RawSource(schema, self.files[file], layout)
            parts.append(Component(source, origin, place, tuple(range(len(place)))))
        return parts


def with_addresses(source: Source) -> Source:
    """Return a variable of an index as `Indexed`, if a new index can refer to its chunks.

    It cannot if the index itself holds the values, or if `Addresses` would lose a step of their
    encoding: shards, a codec that only zarr-python runs, or a transposition other than Fortran
    order without compression.
    """
    if not (isinstance(source, ZarrArray) and isinstance(store := source.store, References)):
        return source
    grid, codec = source.grain(), source.form.codec
    is_fortran = codec.axes == tuple(reversed(range(len(codec.shape)))) and not codec.filters
    if source.form.sharding or not source.form.is_direct or (codec.axes and not is_fortran):
        return source
    paths: dict[str, int] = {}
    rows, held = [], dict[bytes | None, int]()
    for number, cell in enumerate(np.ndindex(grid.counts)):
        reference = store.table.get(source.keys % cell)
        if isinstance(reference, tuple):
            path, offset, size = store.targets.extent(*reference)
            rows.append((number, paths.setdefault(path, len(paths)), offset, size))
        else:
            held.setdefault(reference, number)
    # An index holds one chunk of fill values for all that were never written.
    blanks = [read(source, cells_of(grid.nth_box(number))).ravel() for number in held.values()]
    if not rows or any(b.tobytes() != b[:1].tobytes() * math.prod(b.shape) for b in blanks):
        return source
    files, marks = list(map(store.targets.file, paths)), store.table.notes.get("marks", {})
    known = {
        file.path: marks[path] for path, file in zip(paths, files, strict=True) if path in marks
    }
    fills = [blank[:1].reshape(()) for blank in blanks]
    return Indexed(source.schema, source, codec, files, np.array(rows, np.int64), fills, known)


def stored_parts(source: Source, fills: list[Any]) -> list[Component]:
    """Return a variable as boxes of stored variables. `fills` gains the values between them."""
    cells = whole(source.schema.shape)
    same: Axes = tuple(range(len(cells)))
    match source:
        case _ if not all(cells):
            return []
        case Flushed() | View(is_transparent=True):
            return stored_parts(source.base, fills)
        case Composite():
            fills += [source.fill] if source.holes else []
            return [
                found
                for part in source.parts
                for box in part.owned or [part.place]
                for found in _moved(stored_parts(part.source, fills), _within(part, box))
            ]
        case Selected() if all(source.selection.kept):
            return list(_selected(source, stored_parts(source.base, fills), same))
        case Planes():
            own = (0, 1, 2) if len(source.planes) > 1 else (1, 2)
            axes = (None,) * (len(cells) - len(own)) + own
            part = Component(source.base, (source.planes, *cells[-2:]), cells, axes)
            return _moved(stored_parts(part.source, fills), part)
    return [Component(located(source), cells, cells, same)]


def _selected(source: Selected, parts: Sequence[Component], axes: Axes) -> Iterator[Component]:
    corners = np.array([[(r.start, r.stop) for r in part.place] for part in parts])
    starts, stops = corners.reshape(-1, len(axes), 2).transpose(2, 0, 1)
    for runs in itertools.product(*map(_runs, source.selection.indices)):
        origin, place = zip(*runs, strict=True)
        near = (starts < [r.stop for r in origin]) & (stops > [r.start for r in origin])
        touched = [parts[number] for number in np.flatnonzero(near.all(axis=1)).tolist()]
        yield from _moved(touched, Component(source.base, origin, place, axes))


def located(source: Source) -> Source:
    """The source with the addresses of all its values, where finding them needs its file."""
    cells = whole(source.schema.shape)
    if isinstance(source, RawSource) and type(source) is not RawSource:
        with source.file.open() as reader:
            return RawSource(source.schema, source.file, source.layout_for(reader, cells))
    return source.located(cells) if isinstance(source, ChunkedDataset) else with_addresses(source)


def _runs(index: Index) -> list[tuple[range, range]]:
    """The runs of consecutive cells in an index, each with its positions there."""
    cells = as_array(index)
    cuts = [0, *(np.flatnonzero(np.diff(cells) != 1) + 1).tolist(), len(cells)]
    return [(range(cells[a], cells[b - 1] + 1), range(a, b)) for a, b in itertools.pairwise(cuts)]


def _within(part: Component, box: Ranges) -> Component:
    """Return what a part supplies of a box inside its place."""
    origin = list(part.origin)
    for own, old, new in zip(part.axes, part.place, box, strict=True):
        if own is not None:
            origin[own] = _shifted(new, origin[own].start - old.start)
    return Component(part.source, tuple(origin), box, part.axes)


def _moved(parts: Iterable[Component], outer: Component) -> list[Component]:
    """Return the `parts` of the source of `outer` as parts of the array that `outer` lies in."""
    moved = []
    for part in parts:
        pairs = zip(part.place, outer.origin, strict=True)
        if all(kept := tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)):
            place = tuple(
                to if axis is None else _shifted(kept[axis], to.start - outer.origin[axis].start)
                for to, axis in zip(outer.place, outer.axes, strict=True)
            )
            axes = tuple(None if axis is None else part.axes[axis] for axis in outer.axes)
            moved.append(Component(part.source, _within(part, kept).origin, place, axes))
    return moved


def _shifted(cells: range, distance: int) -> range:
    return range(cells.start + distance, cells.stop + distance)


class InexpressibleError(ValueError):
    """References cannot describe a variable. The message names the file and the reason."""


@dataclass(frozen=True, eq=False)
class Addresses:
    """The chunks of one variable, and how they are encoded."""

    chunks: Shape
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    order: str
    codecs: list[Json]
    """As numcodecs describes them, in the order of encoding."""
    files: list[File]
    rows: Array
    """For each stored chunk: its number in C order, the number of its file, offset and size."""
    fills: list[Any]
    """What the chunks that were never written read as."""


def has_addresses(part: Component) -> bool:
    source = part.source
    is_known = isinstance(source, RawSource | ChunkedDataset | Indexed)
    return is_known and not isinstance(_file(part), Inflated)


def addresses_of(parts: Sequence[Component], shape: Shape) -> Addresses:
    """Lay a grid over parts that all have addresses, or raise `InexpressibleError`."""
    earlier = [part.source for part in parts if isinstance(part.source, Indexed)]
    if earlier and _need_a_new_grid(parts):
        parts = [raw for part in parts for raw in _as_raw(part)]
    _check_alike(parts, "storage", lambda p: "chunked" if _is_chunked(p) else "contiguous")
    found = (_chunked if _is_chunked(parts[0]) else _contiguous)(parts, shape)
    found = replace(found, fills=found.fills + [fill for one in earlier for fill in one.fills])
    # A member of an archive is referred to as a part of the archive.
    starts = np.array([file.start if isinstance(file, Window) else 0 for file in found.files])
    found.rows[:, 2] += starts[found.rows[:, 1]]
    return replace(found, files=[f.outer if isinstance(f, Window) else f for f in found.files])


def _need_a_new_grid(parts: Sequence[Component]) -> bool:
    """Tell whether the chunks of earlier indexes are uncompressed, and must be cut to fit."""
    sources = [part.source for part in parts if not isinstance(part.source, RawSource)]
    codecs = [source.codec for source in sources if isinstance(source, Indexed)]
    if len(codecs) < len(sources) or any(codec.filters for codec in codecs):
        return False
    is_mixed = len(sources) < len(parts) or len(set(map(_chunk_shape, parts))) > 1
    return is_mixed or any(codec.axes for codec in codecs)


def _as_raw(part: Component) -> list[Component]:
    return _moved(part.source.raw_parts(), part) if isinstance(part.source, Indexed) else [part]


def _is_chunked(part: Component) -> bool:
    return isinstance(part.source, ChunkedDataset | Indexed)


def _file(part: Component) -> File:
    return cast(RawSource | ChunkedDataset | Indexed, part.source).file


def _check_alike(parts: Sequence[Component], what: str, fact: Callable[[Any], object]) -> None:
    first = fact(parts[0])
    for part in parts:
        if (other := fact(part)) != first:
            raise InexpressibleError(
                f"its {what} is {other} in {_file(part).path}, but {first} in "
                f"{_file(parts[0]).path}"
            )


def _grid_strides(shape: Shape, chunks: Shape, path: str) -> Shape:
    """Return the factors that turn a chunk's position in the grid into its number in C order."""
    counts = [-(-n // c) for n, c in zip(shape, chunks, strict=True)]
    if math.prod(counts) > _MOST_CHUNKS:
        raise InexpressibleError(
            f"chunks of the shape {chunks}, as in {path}, would be more than {_MOST_CHUNKS:,}"
        )
    return c_strides(tuple(counts), 1)


def _chunk_shape(part: Any) -> Shape:
    return tuple(1 if axis is None else part.source.codec.shape[axis] for axis in part.axes)


def _chain(part: Any) -> str:
    """The filters, with only those of their settings that decoding needs."""
    names = [
        f"shuffle({step.itemsize})" if isinstance(step, filters.Shuffle) else type(step).__name__
        for step in part.source.codec.filters
    ]
    return "+".join(names).lower() or "none"


def _chunked(parts: Sequence[Component], shape: Shape) -> Addresses:
    _check_alike(parts, "stored type", lambda part: part.source.codec.dtype.str)
    _check_alike(parts, "chunk shape", _chunk_shape)
    _check_alike(parts, "compression", _chain)
    _check_alike(parts, "order", lambda part: "F" if len(part.source.codec.axes or ()) > 1 else "C")
    first, chunks = cast(ChunkedDataset, parts[0].source), _chunk_shape(parts[0])
    codecs, strides = _codecs(first), _grid_strides(shape, chunks, first.file.path)
    tables, fills, files = [], [], list[File]()
    for part in parts:
        _check_even(part, shape)
        tables.append(rows := _chunk_rows(part, strides))
        rows[:, 1] += len(files)
        if isinstance(part.source, Indexed):
            files += part.source.files
            continue
        files.append(_file(part))
        if len(rows) < math.prod(-(-len(r) // c) for r, c in zip(part.place, chunks, strict=True)):
            fills.append(cast(ChunkedDataset, part.source).codec.fill)
    return Addresses(chunks, first.codec.dtype, "C", codecs, files, np.vstack(tables), fills)


def _check_even(part: Component, shape: Shape) -> None:
    source = cast(ChunkedDataset, part.source)
    for axis, (cells, step) in enumerate(zip(part.origin, source.codec.shape, strict=True)):
        if axis in part.axes:
            place = part.place[outer := part.axes.index(axis)]
            is_cut = place.start % step or (place.stop % step and place.stop < shape[outer])
        else:
            is_cut = step > 1
        if is_cut or cells.start % step:
            raise InexpressibleError(
                f"its chunks would be uneven: {source.file.path} supplies its cells {cells.start} "
                f"to {cells.stop - 1} along {source.schema.dims[axis]!r}, in chunks of {step}, and "
                "only the last chunk of the whole may be used in part"
            )


def _stored_rows(source: ChunkedDataset | Indexed) -> tuple[Array, Array | Shape]:
    """Return the rows of all chunks as in `Addresses`, and the strides of the chunks' numbers."""
    if isinstance(source, Indexed):
        return source.rows.copy(), c_strides(source.grain().counts, 1)
    assert source.index is not None
    numbers, offsets, sizes, masks = source.index.entries[:, :-1]
    if masks.any():
        raise InexpressibleError(
            f"some of its chunks in {source.file.path} were stored without one of its filters"
        )
    return np.stack([numbers, 0 * numbers, offsets, sizes], 1, dtype=np.int64), source.index.strides


def _chunk_rows(part: Component, strides: Sequence[int]) -> Array:
    source = cast(ChunkedDataset | Indexed, part.source)
    rows, own_strides = _stored_rows(source)
    numbers, wanted = rows[:, 0].copy(), np.ones(len(rows), bool)
    corner = zip(part.place, _chunk_shape(part), strides, strict=True)
    rows[:, 0] = sum(cells.start // step * stride for cells, step, stride in corner)
    for axis, (cells, step) in enumerate(zip(part.origin, source.codec.shape, strict=True)):
        along, numbers = np.divmod(numbers, own_strides[axis])
        if len(cells) < source.schema.shape[axis]:
            along -= cells.start // step
            wanted &= (along >= 0) & (along * step < len(cells))
        if axis in part.axes:
            rows[:, 0] += along * strides[part.axes.index(axis)]
    return rows[wanted]


def _codecs(source: ChunkedDataset) -> list[Json]:
    configs: list[Json] = []
    for step in source.codec.filters:
        match step:
            case filters.Zlib():
                configs.append({"id": "zlib", "level": step.level})
            case filters.Zstd():
                configs.append({"id": "zstd", "level": step.level})
            case filters.Blosc():
                settings = {"cname": step.compressor, "clevel": step.level, "shuffle": step.shuffle}
                configs.append({"id": "blosc", **settings})
            case filters.Fletcher32():
                configs.append({"id": "fletcher32"})
            case filters.Shuffle():
                # HDF5 leaves a remainder unshuffled, whereas numcodecs refuses one.
                ids = [config["id"] for config in configs]
                if ids and (ids != ["fletcher32"] or 4 % step.itemsize):
                    raise InexpressibleError(
                        f"{source.file.path} shuffles it after {ids[-1]}, which Zarr cannot undo"
                    )
                configs.append({"id": "shuffle", "elementsize": step.itemsize})
            case _:
                raise InexpressibleError(
                    f"Zarr has no codec for its filter {source.schema.compression} in "
                    f"{source.file.path}"
                )
    return configs


def _contiguous(parts: Sequence[Component], shape: Shape) -> Addresses:
    _check_alike(parts, "stored type", lambda part: part.source.layout.dtype.str)
    _check_alike(parts, "order", _order)
    first, order = cast(RawSource, parts[0].source), _order(parts[0])
    chunks = _raw_chunks(parts, shape, order)
    strides = _grid_strides(shape, chunks, first.file.path)
    nbytes = math.prod(chunks) * first.layout.dtype.itemsize
    tables = []
    for number, part in enumerate(parts):
        numbers, offsets = _raw_rows(part, chunks, strides)
        tables.append(rows := np.empty((len(numbers), 4), np.int64))
        rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3] = numbers, number, offsets, nbytes
    files = list(map(_file, parts))
    return Addresses(chunks, first.layout.dtype, order, [], files, np.vstack(tables), [])


def _order(part: Any) -> str:
    strides = part.source.layout.largest_strides
    return "F" if len(strides) > 1 and strides[0] < strides[-1] else "C"


def _raw_chunks(parts: Sequence[Component], shape: Shape, order: str) -> Shape:
    """The largest chunks, within reason, that are each one extent of one part."""
    chunks = [1] * len(shape)
    nbytes = cast(RawSource, parts[0].source).layout.dtype.itemsize
    for axis in (axes := range(len(shape))[:: -1 if order == "C" else 1]):
        length, is_dense, widths = shape[axis], True, {}
        for part in parts:
            cuts = _cuts(part, axis)
            length = math.gcd(length, *cuts)
            widths.update(dict.fromkeys(np.diff(cuts).tolist(), _file(part).path))
            if is_dense and (inner := part.axes[axis]) is not None:
                layout = cast(RawSource, part.source).layout
                is_dense = bool((layout.strides[..., inner] == nbytes).all())
        if len(widths) > 1 and len(shape) > 1 and axis == axes[0]:
            (a, here), (b, there), *_ = widths.items()
            raise InexpressibleError(
                f"its chunks would be uneven: it has rows of {a} cells in {here}, and of {b} in "
                f"{there}"
            )
        chunks[axis] = _divisor(length, nbytes) if is_dense else 1
        nbytes *= chunks[axis]
    return tuple(chunks)


def _cuts(part: Component, axis: int) -> list[int]:
    """Where the part and its blocks begin and end along an axis of the whole."""
    place, inner = part.place[axis], part.axes[axis]
    if inner is None:
        return [place.start, place.stop]
    cells, edges = part.origin[inner], cast(RawSource, part.source).layout.grid.edges[inner]
    within = [int(e) - cells.start + place.start for e in edges if cells.start < e < cells.stop]
    return [place.start, *within, place.stop]


def _divisor(length: int, nbytes: int) -> int:
    """How many of `length` rows of `nbytes` make a chunk. It divides `length`."""
    if length * nbytes <= _RAW_CHUNK:
        return length
    small = np.flatnonzero(length % np.arange(1, math.isqrt(length) + 1) == 0) + 1
    divisors = np.union1d(small, length // small).tolist()
    fitting = [n for n in divisors if _SMALLEST_RAW_CHUNK <= n * nbytes <= _RAW_CHUNK]
    return int(fitting[-1] if fitting else next(n for n in divisors if n * nbytes > _RAW_CHUNK))


def _raw_rows(part: Component, chunks: Shape, strides: Sequence[int]) -> tuple[Array, Array]:
    """The numbers and offsets of a part's chunks."""
    layout = cast(RawSource, part.source).layout
    numbers: Any = sum(
        cells.start // step * stride
        for cells, step, stride in zip(part.place, chunks, strides, strict=True)
    )
    blocks, within = [], []
    for axis, cells in enumerate(part.origin):
        outer = part.axes.index(axis) if axis in part.axes else None
        starts = as_array(cells[:: 1 if outer is None else chunks[outer]])
        starts = starts.reshape(-1, *[1] * (len(part.origin) - 1 - axis))
        edges = as_array(layout.grid.edges[axis])
        blocks.append(block := np.searchsorted(edges, starts, "right") - 1)
        within.append(starts - edges[block])
        along = np.arange(starts.size).reshape(starts.shape)
        numbers = numbers + along * (0 if outer is None else strides[outer])
    offsets, steps = layout.offsets[tuple(blocks)], layout.strides[tuple(blocks)]
    offsets = offsets + sum(cells * steps[..., axis] for axis, cells in enumerate(within))
    return np.ravel(numbers), np.ravel(offsets)
