"""Naming a chain of filters in the terms that all formats share, for a copy into another one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slabio.engine.chunked.filters import Filter

SHUFFLED_BLOCK = 2**20
"""The block size of the Blosc that stands in Zarr for a shuffle before gzip or zstd."""


def codec_fields(chain: Iterable[Filter | None]) -> dict[str, Any]:
    """Return the fields of an `Encoding` that describe `chain`. None is an unknown codec."""
    from slabio.engine.chunked import decoders, filters  # They import the codecs' libraries.

    fast = filters.Lz4 | decoders.Lz4Blocks | decoders.Bitshuffle | decoders.Blosc2
    fields: dict[str, Any] = {}
    for step in chain:
        if isinstance(step, filters.Shuffle):
            fields["shuffle"] = True
        elif isinstance(step, filters.Checksum):
            fields["checksum"] = True
        elif isinstance(step, filters.Zlib | filters.Gzip):
            fields |= {"compression": "gzip", "level": step.level}
        elif isinstance(step, filters.Zstd):
            fields |= {"compression": "zstd", "level": step.level}
        elif isinstance(step, filters.Blosc) and step.compressor == "zlib":
            # This is how Zarr holds shuffled gzip, which needs no plug-in in HDF5.
            fields |= {"compression": "gzip", "level": step.level, "shuffle": bool(step.shuffle)}
        elif isinstance(step, filters.Blosc):
            blosc = step.compressor, step.shuffle
            fields |= {"compression": "blosc", "level": step.level, "blosc": blosc}
        elif isinstance(step, decoders.Lzf):
            fields["compression"] = "lzf"
        else:
            fields.setdefault("compression", "blosc" if isinstance(step, fast) else "gzip")
    return fields
