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
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabio.engine.native import kernels

Addresses: TypeAlias = tuple[int, ...]

TESTED = {
    "imagecodecs": (
        *("2025.3.30", "2025.8.2", "2025.11.11", "2026.1.1", "2026.1.14", "2026.3.6"),
        *("2026.5.10", "2026.6.6", "2026.6.26", "2026.8.16", "2026.10.10", "2026.11.11"),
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


def _public(function: str, data: Any, **options: Any) -> bytes:
    return bytes(getattr(importlib.import_module("imagecodecs"), function)(data, **options))


def _lz4_block(data: bytes) -> bytes:
    """Frame data as HDF5's filters LZ4 and bitshuffle frame a chunk of one block."""
    block = _public("lz4_encode", data, header=False)
    return struct.pack(">QII", len(data), len(data), len(block)) + block


def _through_bitshuffle(functions: Addresses) -> bytes:
    bits = _public("bitshuffle_encode", _SAMPLE, itemsize=2, blocksize=len(_SAMPLE) // 2)
    return _run("unbitshuffle_lz4", _lz4_block(bits), addresses("lz4 decoding"), functions, 2)


def _through_isal(functions: Addresses) -> bytes:
    """With so wide a tolerance ISA-L takes the whole sample, and an empty block ends the stream."""
    stream = _run("deflate", _SAMPLE, addresses("zlib encoding"), functions, False, 4, 1, 10.0)
    return zlib.decompress(stream) if stream[-6:-4] == b"\3\0" else b""


class _Loan(NamedTuple):
    module: str
    """The extension module that links to the functions."""
    functions: str
    round_trip: Callable[[Addresses], bytes]
    """Takes `_SAMPLE` one way through the C routine, and the other through a public call."""


_DEFLATE = "libdeflate_alloc_compressor libdeflate_deflate_compress libdeflate_free_compressor"
_INFLATE = "libdeflate_alloc_decompressor libdeflate_{} libdeflate_free_decompressor"
_JOBS = {
    "bitshuffle decoding": _Loan(
        "imagecodecs._bitshuffle", "bshuf_untrans_bit_elem", _through_bitshuffle
    ),
    "blosc decoding": _Loan(
        "imagecodecs._blosc",
        "blosc_decompress_ctx",
        lambda f: _run("unblosc", _public("blosc_encode", _SAMPLE, numthreads=1), f),
    ),
    "blosc encoding": _Loan(
        "imagecodecs._blosc",
        "blosc_compress_ctx",
        lambda f: _public(
            "blosc_decode", _run("blosc", _SAMPLE, f, 2, 5, "lz4", 1, 0), numthreads=1
        ),
    ),
    "deflating floats": _Loan(
        "isal.igzip_lib", "isal_deflate_stateless_init isal_deflate_stateless", _through_isal
    ),
    "gzip decoding": _Loan(
        "imagecodecs._deflate",
        _INFLATE.format("gzip_decompress_ex"),
        lambda f: _run("gunzip", zlib.compress(_SAMPLE, wbits=31), f),
    ),
    "gzip encoding": _Loan(
        "imagecodecs._deflate",
        f"{_DEFLATE} libdeflate_crc32",
        lambda f: zlib.decompress(_run("deflate", _SAMPLE, f, NO_ISAL, True, 4, 1, 0.0), 31),
    ),
    "lz4 decoding": _Loan(
        "imagecodecs._lz4",
        "LZ4_decompress_safe",
        lambda f: _run("unlz4_blocks", _lz4_block(_SAMPLE), f),
    ),
    "lzf decoding": _Loan(
        "imagecodecs._lzf",
        "lzf_decompress",
        lambda f: _run("unlzf", _public("lzf_encode", _SAMPLE, header=False), f),
    ),
    "zlib decoding": _Loan(
        "imagecodecs._deflate",
        _INFLATE.format("zlib_decompress"),
        lambda f: _run("inflate", zlib.compress(_SAMPLE), f),
    ),
    "zlib encoding": _Loan(
        "imagecodecs._deflate",
        f"{_DEFLATE} libdeflate_adler32",
        lambda f: zlib.decompress(_run("deflate", _SAMPLE, f, NO_ISAL, False, 4, 1, 0.0)),
    ),
    "zstd decoding": _Loan(
        "imagecodecs._zstd",
        "ZSTD_createDCtx ZSTD_decompressDCtx ZSTD_freeDCtx",
        lambda f: _run("unzstd", _public("zstd_encode", _SAMPLE), f),
    ),
    "zstd encoding": _Loan(
        "imagecodecs._zstd",
        "ZSTD_createCCtx ZSTD_compressCCtx ZSTD_freeCCtx",
        lambda f: _public("zstd_decode", _run("zstd", _SAMPLE, f, 3)),
    ),
}


@functools.cache
def _borrow(job: str) -> Addresses | str:
    """Return the addresses of a job's functions, or the reason why they are not used."""
    module, names, round_trip = _JOBS[job]
    name = module.partition(".")[0]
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
