"""The codecs that the C routines borrow from the libraries that imagecodecs and isal have loaded.

Neither package promises to export these functions, and our C code declares their arguments, and
one struct of ISA-L, by hand. So a job borrows them only from a release in `TESTED`, and only after
they have passed a self-test. Otherwise its filter makes the package's public call for each chunk,
which is slower and gives the same values.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from slabio.engine.native import kernels

Addresses: TypeAlias = tuple[int, ...]
RoundTrip: TypeAlias = Callable[[Addresses], bytes]
"""Takes `_SAMPLE` one way through a C routine, and the other way through a public call."""

TESTED = {
    "imagecodecs": (
        *("2025.3.30", "2025.8.2", "2025.11.11", "2026.1.1", "2026.1.14", "2026.3.6"),
        *("2026.5.10", "2026.6.6", "2026.6.26", "2026.8.16", "2026.10.10", "2026.11.11"),
        "2027.1.1",
    ),
    "isal": ("1.7.0", "1.7.1", "1.7.2", "1.8.0", "1.9.0", "1.9.1"),
}
"""The releases against which ``.ci/codecs`` runs the tests of the filters."""
_TESTED_ISA_L = ("2.31.0", "2.31.1", "2.32.1")
"""The library in those wheels of isal. Other builds, such as conda's, may link to another."""
NO_ISAL = (0, 0)
_SAMPLE = (np.arange(4096, dtype="<u2") // 7).tobytes()


def _run(routine: str, data: bytes, *settings: Any) -> bytes:
    chunks, buffers = [np.frombuffer(data, np.uint8)], np.empty((1, 2 * len(_SAMPLE)), np.uint8)
    return b"".join(map(bytes, kernels.run_filter(routine, chunks, buffers, *settings)))


def _public(function: str, data: bytes, **options: Any) -> bytes:
    return bytes(getattr(importlib.import_module("imagecodecs"), function)(data, **options))


def _decodes(routine: str, encoder: str) -> RoundTrip:
    return lambda functions: _run(routine, _public(encoder, _SAMPLE), functions)


def _encodes(routine: str, decoder: str, *settings: Any) -> RoundTrip:
    """Without a size, imagecodecs enlarges its buffer for a broken stream until memory runs out."""
    size = len(_SAMPLE)
    return lambda functions: _public(
        decoder, _run(routine, _SAMPLE, functions, *settings), out=size
    )


def _through_bitshuffle(functions: Addresses) -> bytes:
    """Bitshuffle frames its blocks as HDF5's LZ4 filter does."""
    bits = _public("bitshuffle_encode", _SAMPLE, itemsize=2, blocksize=len(_SAMPLE) // 2)
    chunk = _public("lz4h5_encode", bits, blocksize=len(bits))
    return _run("unbitshuffle_lz4", chunk, addresses("lz4 decoding"), functions, 2)


def _through_isal(functions: Addresses) -> bytes:
    """With so wide a tolerance ISA-L takes the whole sample, and an empty block ends the stream."""
    stream = _run("deflate", _SAMPLE, addresses("zlib encoding"), functions, False, 4, 1, 10.0)
    return _public("deflate_decode", stream) if stream[-6:-4] == b"\3\0" else b""


_DEFLATE = "libdeflate_alloc_compressor libdeflate_deflate_compress libdeflate_free_compressor"
_INFLATE = "libdeflate_alloc_decompressor libdeflate_{}_decompress_ex libdeflate_free_decompressor"
_JOBS: dict[str, tuple[str, str, RoundTrip]] = {
    "bitshuffle decoding": ("_bitshuffle", "bshuf_untrans_bit_elem", _through_bitshuffle),
    "blosc decoding": ("_blosc", "blosc_decompress_ctx", _decodes("unblosc", "blosc_encode")),
    "blosc encoding": (
        "_blosc",
        "blosc_compress_ctx",
        _encodes("blosc", "blosc_decode", 2, 5, "lz4", 1, 0),
    ),
    "deflating floats": (
        "igzip_lib",
        "isal_deflate_stateless_init isal_deflate_stateless",
        _through_isal,
    ),
    "gzip decoding": ("_deflate", _INFLATE.format("gzip"), _decodes("inflate", "gzip_encode")),
    "gzip encoding": (
        "_deflate",
        f"{_DEFLATE} libdeflate_crc32",
        _encodes("deflate", "gzip_decode", NO_ISAL, True, 4, 1, 0.0),
    ),
    "lz4 decoding": ("_lz4", "LZ4_decompress_safe", _decodes("unlz4_blocks", "lz4h5_encode")),
    "lzf decoding": ("_lzf", "lzf_decompress", _decodes("unlzf", "lzf_encode")),
    "zlib decoding": ("_deflate", _INFLATE.format("zlib"), _decodes("inflate", "deflate_encode")),
    "zlib encoding": (
        "_deflate",
        f"{_DEFLATE} libdeflate_adler32",
        _encodes("deflate", "deflate_decode", NO_ISAL, False, 4, 1, 0.0),
    ),
    "zstd decoding": (
        "_zstd",
        "ZSTD_createDCtx ZSTD_decompressDCtx ZSTD_freeDCtx",
        _decodes("unzstd", "zstd_encode"),
    ),
    "zstd encoding": (
        "_zstd",
        "ZSTD_createCCtx ZSTD_compressCCtx ZSTD_freeCCtx",
        _encodes("zstd", "zstd_decode", 3),
    ),
}
"""For each job: an extension module, the functions that it links to, and their self-test."""


@functools.cache
def _borrow(job: str) -> Addresses | str:
    """Return the addresses of a job's functions, or the reason why they are not used."""
    module, names, round_trip = _JOBS[job]
    name = "isal" if names.startswith("isal") else "imagecodecs"
    module = f"{name}.{module}"
    if name == "isal" and isinstance(reason := _borrow("zlib encoding"), str):
        return reason  # ISA-L only takes some planes of libdeflate's stream.
    try:
        package = importlib.import_module(name)
        if package.__version__ not in TESTED[name]:
            return (
                f"{name} {package.__version__} is untested; the newest tested is {TESTED[name][-1]}"
            )
        if name == "isal" and package.ISAL_VERSION not in _TESTED_ISA_L:
            return f"isal is built on ISA-L {package.ISAL_VERSION}, which is untested"
        library = ctypes.CDLL(importlib.import_module(module).__file__)
        functions = [getattr(library, function) for function in names.split()]
    except (AttributeError, ImportError, OSError):
        return f"{module} is missing or does not export its C functions"
    found = tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    with suppress(RuntimeError, ValueError, zlib.error):
        if round_trip(found) == _SAMPLE:
            return found
    return f"the C functions of {module} fail the self-test"


def addresses(job: str) -> Addresses | None:
    """Return the addresses of the functions for a job, or None if they must not be used."""
    return None if not kernels.compiled or isinstance(found := _borrow(job), str) else found


def lost_fast_paths() -> list[str]:
    """Return a sentence for each reason why jobs cannot borrow their functions."""
    jobs: dict[str, list[str]] = {}
    for job in _JOBS if kernels.compiled else ():
        if isinstance(reason := _borrow(job), str):
            jobs.setdefault(reason, []).append(job)
    return [f"{', '.join(lost)}: slower, since {reason}" for reason, lost in jobs.items()]
