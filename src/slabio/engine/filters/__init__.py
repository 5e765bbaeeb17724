"""The byte-to-byte codecs of HDF5 and Zarr. All release the GIL."""

from slabio.engine.filters.base import Filter, bound
from slabio.engine.filters.blosc import Blosc
from slabio.engine.filters.checksums import Crc32c, Fletcher32
from slabio.engine.filters.deflate import Gzip, Zlib
from slabio.engine.filters.numcodecs import Bz2, Lz4, Lzma
from slabio.engine.filters.shuffle import Shuffle
from slabio.engine.filters.zstd import Zstd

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
