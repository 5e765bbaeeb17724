"""The C functions that the kernels borrow from libraries that other packages have loaded.

No package promises to export them, or to keep the private modules through which they are found.
Where one is missing, the filter that needs it falls back to a slower call with the same result.
"""

from __future__ import annotations

import ctypes
import functools
import importlib

_DEFLATE = "libdeflate_alloc_compressor libdeflate_deflate_compress libdeflate_free_compressor"
# For each job, an extension module and the functions that it links to.
_JOBS = {
    "bitshuffle decoding": ("imagecodecs._bitshuffle", "bshuf_untrans_bit_elem"),
    "blosc decoding": ("imagecodecs._blosc", "blosc_decompress_ctx"),
    "blosc encoding": ("imagecodecs._blosc", "blosc_compress_ctx"),
    "deflating floats": ("isal.igzip_lib", "isal_deflate_stateless_init isal_deflate_stateless"),
    "gzip decoding": (
        "imagecodecs._deflate",
        "libdeflate_alloc_decompressor libdeflate_gzip_decompress_ex libdeflate_free_decompressor",
    ),
    "gzip encoding": (
        "imagecodecs._deflate",
        f"{_DEFLATE} libdeflate_crc32",
    ),
    "lz4 decoding": ("imagecodecs._lz4", "LZ4_decompress_safe"),
    "lzf decoding": ("imagecodecs._lzf", "lzf_decompress"),
    "zlib decoding": (
        "imagecodecs._deflate",
        "libdeflate_alloc_decompressor libdeflate_zlib_decompress libdeflate_free_decompressor",
    ),
    "zlib encoding": (
        "imagecodecs._deflate",
        f"{_DEFLATE} libdeflate_adler32",
    ),
    "zstd decoding": ("imagecodecs._zstd", "ZSTD_createDCtx ZSTD_decompressDCtx ZSTD_freeDCtx"),
    "zstd encoding": ("imagecodecs._zstd", "ZSTD_createCCtx ZSTD_compressCCtx ZSTD_freeCCtx"),
}


@functools.cache
def addresses(job: str) -> tuple[int, ...] | None:
    """Return the addresses of the functions for a job, or None unless all of them are found."""
    module, names = _JOBS[job]
    try:
        library = ctypes.CDLL(importlib.import_module(module).__file__)
        functions = [getattr(library, name) for name in names.split()]
        # planes.h knows the layout of ISA-L's stream only for this major version.
        if module.startswith("isal") and importlib.import_module("isal").ISAL_MAJOR_VERSION != 2:
            return None
    except (AttributeError, ImportError, OSError):
        return None
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def lost_fast_paths() -> list[str]:
    """Return a sentence for each job whose functions are missing."""
    return [
        f"{job} is slower, since {module} is missing or does not export its C functions"
        for job, (module, _) in _JOBS.items()
        if addresses(job) is None
    ]
