"""The byte-to-byte codecs of HDF5 and Zarr. All release the GIL."""

from slabio.engine.chunked.filters.base import Filter, bound
from slabio.engine.chunked.filters.blosc import Blosc
from slabio.engine.chunked.filters.checksums import Crc32c, Fletcher32
from slabio.engine.chunked.filters.deflate import Gzip, Zlib
from slabio.engine.chunked.filters.numcodecs import Bz2, Lz4, Lzma
from slabio.engine.chunked.filters.shuffle import Shuffle
from slabio.engine.chunked.filters.zstd import Zstd

__all__ = [
    "Blosc",
    "Bz2",
    "Crc32c",
    "Filter",
    "Fletcher32",
    "Gzip",
    "Lz4",
    "Lzma",
    "Shuffle",
    "Zlib",
    "Zstd",
    "bound",
]
