"""A dataset's filter pipeline, and the engine's filters that do the same work."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from h5py import h5z

from slabio.engine.chunked import decoders, filters

_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD, _BLOSC2 = 307, 32001, 32004, 32008, 32015, 32026
_COMPRESSION = {h5z.FILTER_DEFLATE: "gzip", _BLOSC: "blosc", _ZSTD: "zstd"}
_BLOSC_COMPRESSORS = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd"}
_BITSHUFFLE_COMPRESSORS = {0: None, 2: "lz4", 3: "zstd"}
_NO_COMPRESSION = {h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
_ENCODED = {*_NO_COMPRESSION, *_COMPRESSION}
_LOSSLESS = {*_ENCODED, h5z.FILTER_LZF, _BZIP2, _LZ4, _BITSHUFFLE}


class _PipelineEntry(NamedTuple):
    """One filter of a pipeline, as HDF5 describes it."""

    code: int
    flags: int
    values: tuple[int, ...]
    name: bytes

    @property
    def label(self) -> str:
        return self.name.decode(errors="replace").split(";")[0] or str(self.code)


@dataclass(frozen=True)
class FilterPipeline:
    """The filters of a chunked dataset."""

    entries: tuple[_PipelineEntry, ...]
    """The filters, in the order of encoding."""

    @classmethod
    def of(cls, properties: Any) -> FilterPipeline:
        """Read the pipeline from a dataset's creation property list."""
        count = properties.get_nfilters()
        return cls(tuple(_PipelineEntry(*properties.get_filter(n)) for n in range(count)))

    @property
    def compression(self) -> str | None:
        entries = (entry for entry in self.entries if entry.code not in _NO_COMPRESSION)
        return next((_COMPRESSION.get(entry.code, entry.label) for entry in entries), None)

    @property
    def can_encode(self) -> bool:
        """Whether the engine's filters also encode. Otherwise h5py writes the chunks."""
        return all(entry.code in _ENCODED for entry in self.entries)

    @property
    def may_be_skipped(self) -> bool:
        """Whether a filter may give up on a chunk, which HDF5 then notes in the chunk's mask."""
        return any(
            entry.code not in {*_NO_COMPRESSION, h5z.FILTER_DEFLATE} for entry in self.entries
        )

    def filters(self, itemsize: int) -> tuple[filters.Filter, ...] | None:
        """Return the engine's filter for each entry, or None if it lacks one."""
        chain = [_filter(entry.code, entry.values, itemsize) for entry in self.entries]
        return None if None in chain else tuple(filter(None, chain))

    def lossy(self) -> str | None:
        """Return the name of a filter that is not known to be lossless, if there is one."""
        return next((entry.label for entry in self.entries if entry.code not in _LOSSLESS), None)

    def unavailable(self) -> str | None:
        """Return the name of a filter that HDF5 cannot load, if there is one."""
        return next(
            (entry.label for entry in self.entries if not h5z.filter_avail(entry.code)), None
        )


def _filter(code: int, values: tuple[int, ...], itemsize: int) -> filters.Filter | None:
    if code == h5z.FILTER_DEFLATE:
        return filters.Zlib(*values[:1])
    if code == h5z.FILTER_SHUFFLE:
        return filters.Shuffle(values[0] if values and values[0] else itemsize)
    if code == h5z.FILTER_FLETCHER32:
        return filters.Fletcher32()
    if code == _ZSTD:
        return filters.Zstd(ctypes.c_int32(values[0]).value if values else 3)
    if code == _BLOSC:
        level, shuffle, compressor = (*values[4:7], *(5, 1, 0)[len(values[4:7]) :])
        if compressor in _BLOSC_COMPRESSORS:
            return filters.Blosc(itemsize, level, _BLOSC_COMPRESSORS[compressor], shuffle)
    # The engine decodes these, but leaves their encoding to HDF5.
    if code == h5z.FILTER_LZF:
        return decoders.Lzf()
    if code == h5z.FILTER_SZIP and len(values) == 4:
        return decoders.Szip(*values)
    if code == _LZ4:
        return decoders.Lz4Blocks()
    if code == _BLOSC2:
        return decoders.Blosc2()
    if code == _BITSHUFFLE:
        # The first two values are the filter's version.
        itemsize, block_items, compressor = (*values[2:], 0, 0, 0)[:3]
        if itemsize and compressor in _BITSHUFFLE_COMPRESSORS:
            return decoders.Bitshuffle(itemsize, block_items, _BITSHUFFLE_COMPRESSORS[compressor])
    return None


@functools.cache
def plugins() -> Any:
    """Import hdf5plugin, register its filters in h5py's HDF5, and return it.

    They replace those already registered, because importing netCDF4 first points HDF5 at filters
    that were built for that wheel's own HDF5.
    """
    import hdf5plugin

    hdf5plugin.register(force=True)
    return hdf5plugin
