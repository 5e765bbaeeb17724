"""Arrays inside zip and gzip files. All are read only, by the readers of what they hold."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from slabio.engine.sizes import parse_size
from slabio.engine.storage.ranges import File
from slabio.errors import FormatError
from slabio.file_formats import registry
from slabio.file_formats.base import Catalog, Survey
from slabio.file_formats.single import FileFormat

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")


class _Archived(FileFormat):
    read_options = frozenset({"max_inflated"})
    is_incidental = True

    @staticmethod
    def _limit(options: Mapping[str, Any]) -> int:
        from slabio.engine.storage.inflated import MAX_INFLATED

        return parse_size(options.get("max_inflated", MAX_INFLATED), "max_inflated")


class Npz(_Archived):
    name = "npz"
    suffixes = (".npz",)

    def recognises(self, path: str, head: bytes) -> bool:
        """By the name of the first member."""
        length = int.from_bytes(head[26:28], "little")
        return head.startswith(_ZIP) and (
            head[30 : 30 + length].endswith(b".npy") or path.lower().endswith(self.suffixes)
        )

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        from slabio.file_formats.archives.npz import inspect

        return inspect(file, name, self._limit(options))


class ZippedZarr(_Archived):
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
        from slabio.file_formats.archives.zipped_zarr import inspect

        return inspect(file, name, self._limit(options))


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
