"""The byte-to-byte codecs of HDF5 and Zarr. All release the GIL."""

from slabio.engine.chunked.filters.base import Filter, bound
from slabio.engine.chunked.filters.blosc import Blosc
from slabio.engine.chunked.filters.blosc2 import Blosc2
from slabio.engine.chunked.filters.checksums import Crc32c, Fletcher32
from slabio.engine.chunked.filters.deflate import Gzip, Zlib
from slabio.engine.chunked.filters.instruments import (
    Bitshuffle,
    ForeignChunkError,
    Lz4Blocks,
    Lzf,
    Szip,
)
from slabio.engine.chunked.filters.numcodecs import Bz2, Lz4, Lzma
from slabio.engine.chunked.filters.shuffle import Shuffle
from slabio.engine.chunked.filters.zstd import Zstd

__all__ = [
    "Bitshuffle",
    "Blosc",
    "Blosc2",
    "Bz2",
    "Crc32c",
    "Filter",
    "Fletcher32",
    "ForeignChunkError",
    "Gzip",
    "Lz4",
    "Lz4Blocks",
    "Lzf",
    "Lzma",
    "Shuffle",
    "Szip",
    "Zlib",
    "Zstd",
    "bound",
]
