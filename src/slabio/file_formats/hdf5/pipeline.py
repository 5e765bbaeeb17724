"""A dataset's filter pipeline, and the engine's filters that do the same work."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from h5py import h5z

from slabio.engine.chunked import filters
from slabio.file_formats.encodings import codec_fields
from slabio.geometry.index import Shape
from slabio.schema import Encoding, Schema
from slabio.structs import dataclass

_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD, _BLOSC2 = 307, 32001, 32004, 32008, 32015, 32026
_COMPRESSION = {h5z.FILTER_DEFLATE: "gzip", _BLOSC: "blosc", _ZSTD: "zstd"}
_BLOSC_COMPRESSORS = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd"}
_BITSHUFFLE_COMPRESSORS = {0: None, 2: "lz4", 3: "zstd"}
_NO_COMPRESSION = {h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
_ENCODED = {*_NO_COMPRESSION, *_COMPRESSION}
_LOSSLESS = {*_ENCODED, h5z.FILTER_LZF, _BZIP2, _LZ4, _BITSHUFFLE}
_BUILT_IN = {*_NO_COMPRESSION, h5z.FILTER_DEFLATE, h5z.FILTER_LZF}
_CHOSEN = {
    h5z.FILTER_SHUFFLE: slice(0),
    h5z.FILTER_NBIT: slice(0),
    h5z.FILTER_SZIP: slice(2),
    h5z.FILTER_SCALEOFFSET: slice(2),
    _BITSHUFFLE: slice(3, None),
    _BLOSC2: slice(7),
}
"""Which values of a filter a creator gives. The filter works out the others for each dataset."""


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
    def needs_plugins(self) -> bool:
        return any(entry.code not in _BUILT_IN for entry in self.entries)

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

    def encoding_fields(self, itemsize: int) -> dict[str, Any]:
        """Return the fields of an `Encoding` that describe this pipeline."""
        chain = [_filter(entry.code, entry.values, itemsize) for entry in self.entries]
        lossy = tuple(entry[::2] for entry in self.entries if entry.code not in _LOSSLESS)
        return {"exact": self, "value_filters": lossy} | (codec_fields(chain) if chain else {})

    def can_repeat(self, dtype: np.dtype[Any], chunks: Shape) -> bool:
        """Tell whether values that came through these filters pass them again unchanged."""
        blocks = [entry.values[1] for entry in self.entries if entry.code == h5z.FILTER_SZIP]
        if math.prod(chunks) < max(blocks, default=0):
            return False  # szip refuses a chunk that has fewer cells than one of its blocks.
        exact = {*_LOSSLESS, _BLOSC2, h5z.FILTER_SZIP, h5z.FILTER_NBIT}
        exact |= {h5z.FILTER_SCALEOFFSET} if dtype.kind in "iu" else set()
        return all(entry.code in exact for entry in self.entries)

    def set_in(self, properties: Any) -> None:
        """Make this the pipeline of a creation property list that has none."""
        if self.needs_plugins:
            plugins()
        for code, flags, values, _ in self.entries:
            properties.set_filter(code, flags, values[_CHOSEN.get(code, slice(None))])

    def lossy(self) -> str | None:
        """Return the name of a filter that is not known to be lossless, if there is one."""
        return next((entry.label for entry in self.entries if entry.code not in _LOSSLESS), None)

    def unavailable(self) -> str | None:
        """Return the name of a filter that HDF5 cannot load, if there is one."""
        return next(
            (entry.label for entry in self.entries if not h5z.filter_avail(entry.code)), None
        )


NO_FILTERS = FilterPipeline(())


def pipeline_for(schema: Schema, options: Mapping[str, Any], *, is_exact: bool) -> FilterPipeline:
    """Return the filters of a new dataset: its source's, as far as no option names others.

    Unless `is_exact`, only filters that the engine encodes are taken over as they are.
    """
    if not (schema.encoding or options) and schema.compression in (None, "none"):
        return NO_FILTERS
    encoding = schema.encoding or Encoding(schema.dtype, (), shuffle=None)
    old = encoding.exact if encoding.keeps_codec else None
    if isinstance(old, FilterPipeline) and (is_exact or old.can_encode):
        entries = list(old.entries)
    else:
        entries = _compressor(schema, encoding)
    shuffle = schema.compression == "gzip" if encoding.shuffle is None else encoding.shuffle
    for code, flags, is_wanted in (
        (h5z.FILTER_SHUFFLE, h5z.FLAG_OPTIONAL, options.get("shuffle", shuffle)),
        (h5z.FILTER_FLETCHER32, h5z.FLAG_MANDATORY, options.get("fletcher32", encoding.checksum)),
    ):
        if not is_wanted:
            entries = [entry for entry in entries if entry.code != code]
        elif all(entry.code != code for entry in entries):
            place = 0 if code == h5z.FILTER_SHUFFLE else len(entries)
            entries.insert(place, _PipelineEntry(code, flags, (), b""))
    return FilterPipeline(tuple(entries))


def _compressor(schema: Schema, encoding: Encoding) -> list[_PipelineEntry]:
    level, values = schema.level, tuple[int, ...]()
    if schema.compression in (None, "none"):
        return []
    if schema.compression == "gzip":
        code, values = h5z.FILTER_DEFLATE, (4 if level is None else level,)
    elif schema.compression == "lzf":
        code = h5z.FILTER_LZF
    elif schema.compression == "zstd":
        code, values = _ZSTD, (ctypes.c_uint32(3 if level is None else level).value,)
    else:
        numbers = {name: number for number, name in _BLOSC_COMPRESSORS.items()}
        compressor, shuffle = encoding.blosc
        chosen = 5 if level is None else level, shuffle, numbers.get(compressor, numbers["lz4"])
        code, values = _BLOSC, (0, 0, 0, 0, *chosen)
    return [_PipelineEntry(code, h5z.FLAG_OPTIONAL, tuple(map(int, values)), b"")]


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
    from slabio.engine.chunked import decoders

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

    for name in hdf5plugin.FILTERS:
        with suppress(RuntimeError):  # HDF5 keeps a filter that an open dataset uses.
            hdf5plugin.register(name, force=True)
    return hdf5plugin
