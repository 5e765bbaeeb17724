"""Arrays inside zip and gzip files. All are read only, by the readers of what they hold."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.engine.sizes import parse_size
from slabio.engine.source import Source, View
from slabio.engine.storage.files import bytes_of
from slabio.engine.storage.ranges import File, RequestReader, Window
from slabio.engine.strided.source import RawSource
from slabio.engine.threads import run
from slabio.errors import FormatError
from slabio.file_formats import npy, registry
from slabio.file_formats.base import Catalog, Survey
from slabio.file_formats.single import FileFormat
from slabio.file_formats.zarr import MARKS
from slabio.geometry.index import Array, Box, Indices, lengths
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema, group_of, leaf_of
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.engine.storage.inflated import Inflated
    from slabio.engine.storage.zips import Archive

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")


class _Archived(FileFormat):
    read_options = frozenset({"max_inflated"})
    is_incidental = True

    @staticmethod
    def _limit(options: Mapping[str, Any]) -> int:
        from slabio.engine.storage.inflated import MAX_INFLATED

        return parse_size(options.get("max_inflated", MAX_INFLATED), "max_inflated")

    def _archive(self, file: File, options: Mapping[str, Any]) -> Archive:
        from slabio.engine.storage.zips import Archive

        return Archive.of(file, self._limit(options))


class Npz(_Archived):
    """NumPy's ``.npz``: a zip file with one NPY member for each array."""

    name = "npz"
    suffixes = (".npz",)

    def recognises(self, path: str, head: bytes) -> bool:
        length = int.from_bytes(head[26:28], "little")  # Of the first member's name.
        return head.startswith(_ZIP) and (
            head[30 : 30 + length].endswith(b".npy") or path.lower().endswith(self.suffixes)
        )

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        archive = self._archive(file, options)
        names = [key.removesuffix(".npy") for key in archive.members if key.endswith(".npy")]
        names = [name] if name and name in names else names
        sources: dict[str, Source] = {}
        pickled: dict[str, npy.PickledError] = {}

        def describe(name: str, _: Scratch) -> None:
            try:
                sources[name] = _array_in(archive, f"{name}.npy")
            except npy.PickledError as error:
                pickled[name] = error

        run(describe, names, workers=archive.requests or 1)
        if pickled and not sources:
            raise pickled[names[0]]
        warnings = tuple(f"{n!r} is left out: {pickled[n]}" for n in names if n in pickled)
        return Catalog({n: sources[n] for n in names if n in sources}, {"": {}}, warnings=warnings)


def _array_in(archive: Archive, key: str) -> Source:
    member = archive.member(key)
    head = member if isinstance(member, Window) else _Head(member)
    (source,) = npy.FORMAT.inspect_file(head, None, {}).variables.values()
    assert isinstance(source, RawSource)
    if isinstance(member, Window):
        return _Verified(source.schema, source, source, archive.members[key].crc)
    return replace(source, file=member)


class _Head(RequestReader):
    """A deflated member as a file and its own reader, which inflates only as far as it reads."""

    def __init__(self, member: Inflated) -> None:
        self._stored, self.check = member.outer, member.check
        self.path, self.size, self.version = member.path, member.size, member.version

    def open(self) -> _Head:
        return self

    def request(self, ranges: Sequence[tuple[int, int]]) -> list[Array]:
        from slabio.engine.storage.inflated import inflate

        count = max(stop for _, stop in ranges)
        with self._stored.open() as reader:
            data = reader.read(0, min(2 * count + 1024, self._stored.size))
        head = next(inflate(self.path, [data], count), b"")[: self.size]
        return [np.frombuffer(head[start:stop], np.uint8) for start, stop in ranges]


@dataclass(eq=False)
class _Verified(View):
    """The array of a stored member, whose CRC is checked when all of it is read.

    Where ranks or tiles share such a read, whoever has the first cell reads the member once more.
    """

    schema: Schema
    base: Source
    stored: RawSource
    crc: int
    is_all_wanted: bool = False
    is_transparent = True

    def located(self, indices: Indices) -> Source:
        return replace(self, is_all_wanted=lengths(indices) == self.schema.shape)

    def read(self, indices: Indices, out: Array) -> None:
        self.base.read(indices, out)
        if out.shape == self.schema.shape:
            self._verify(out)
        elif self.is_all_wanted and not any(index[0] for index in indices):
            self._verify(None)

    def deal(
        self, box: Box, parts: Sequence[tuple[Box, Array | None]], scratch: Scratch
    ) -> list[Array]:
        if self.is_all_wanted and not any(part.start for part in box):
            self._verify(None)
        return self.base.deal(box, parts, scratch)

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        found = self.base.pick(key, stacked, out)
        if found is not None and found.size >= math.prod(self.schema.shape):
            self._verify(None)
        return found

    def _verify(self, values: Array | None) -> None:
        """Check the member's CRC, from its `values` where they are its bytes."""
        from slabio.engine.storage.inflated import blocks_of
        from slabio.engine.storage.zips import verify

        file, layout = self.stored.file, self.stored.layout
        contents: Iterable[bytes | memoryview] = blocks_of(file)
        if values is not None and values.flags.c_contiguous and values.dtype == layout.dtype:
            start = layout.offset_of(tuple(slice(0, n) for n in values.shape))
            if start is not None and start + values.nbytes == file.size:
                with file.open() as reader:
                    contents = [reader.read(0, start), bytes_of(values).data]
        verify(file, self.crc, contents)


class ZippedZarr(_Archived):
    """A Zarr store in a zip file: at its top, or in the one folder that was zipped."""

    name = "zip"
    suffixes = (".zip",)
    libraries = ("zarr", "imagecodecs")
    wraps = ("zarr",)

    def recognises(self, path: str, head: bytes) -> bool:
        if not head.startswith(_ZIP):
            return False
        # A workbook is a zip file too, and the reader of tables says more about one.
        is_table = registry.by_suffix(path) is registry.by_name("csv")
        return not (is_table or NPZ.recognises(path, head))

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        from slabio.file_formats.zarr.catalog import inspect_store
        from slabio.file_formats.zarr.nodes import parents

        archive = self._archive(file, options)
        nodes = {group_of(key) for key in archive.members if leaf_of(key) in MARKS}
        roots = sorted(node for node in nodes if nodes.isdisjoint(parents(node)))
        if not roots:
            raise FormatError(f"{file.path} holds no Zarr store: no zarr.json, .zarray or .zgroup")
        # Several stores side by side are read as the members of one group, if they share a folder.
        if len(set(map(group_of, roots))) > 1:
            raise FormatError(f"{file.path} holds several stores, such as {roots[0]}; unpack it")
        top = roots[0] if len(roots) == 1 else group_of(roots[0])
        return inspect_store(archive.within(top), name)


class Gzipped(_Archived):
    name = "gzip"
    wraps = ("netcdf", "hdf5", "npy")
    suffixes = tuple(
        f".{inner}.gz" for inner in ("nc", "nc4", "cdf", "netcdf", "h5", "hdf5", "npy")
    )

    def recognises(self, path: str, head: bytes) -> bool:
        if not head.startswith(b"\x1f\x8b"):
            return False
        try:
            inner = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, len(head))
        except zlib.error:
            return False
        return any(registry.by_name(name).recognises(path, inner) for name in self.wraps)

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog | Survey:
        from slabio.engine.storage.inflated import Inflated

        inflated = Inflated.of_gzip(file, self._limit(options))
        with inflated.open() as reader:
            head = reader.read(0, min(inflated.size, 4096))
        matches = [f for f in map(registry.by_name, self.wraps) if f.recognises(file.path, head)]
        inner = registry.by_suffix(file.path[:-3], matches) if matches else None
        if not isinstance(inner := inner or next(iter(matches), None), FileFormat):
            raise FormatError(f"{file.path} holds neither netCDF, HDF5 nor NPY")
        return inner.inspect_file(inflated, name, {}, in_series=in_series)


NPZ, ZIP, GZIP = Npz(), ZippedZarr(), Gzipped()
