"""Batches of reads, copies and filter calls: in C with the GIL released, or else in NumPy.

No source may overlap its target.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from slabio import activity
from slabio.geometry.index import Array, Key, put, take

if TYPE_CHECKING:
    from slabio.engine.storage.ranges import RangeReader

try:
    from slabio.engine.native import _copies, _kernels

    compiled = True
except ImportError:
    compiled = False
    warnings.warn(
        "slabio was built without its C routines, and is several times slower; install it from a "
        "wheel, or where there is a C compiler",
        RuntimeWarning,
        stacklevel=1,
    )

Copy: TypeAlias = tuple[Array, tuple[Key, ...] | None, Array, tuple[Key, ...] | None]
"""``(target, keys, source, keys)``, for ``target[keys] = source[keys]``. None selects all."""
Read: TypeAlias = tuple[Array, int, list[int]]
"""``(buffer, offset, starts)``: runs of equal size at ``offset + start`` fill the buffer."""


def copy_all(copies: list[Copy]) -> None:
    """Make the copies in order. It is fast if all targets have one type, and all sources one."""
    if not (copies and _copy_compiled(copies)):
        for copy in copies:
            _copy(*copy)


def read_all(reader: RangeReader, reads: list[Read], copies: list[Copy | None]) -> None:
    """Make each read and then its copy, if any, so that all reads may share one buffer."""
    if not _read_compiled(reader, reads, copies):
        for (buffer, offset, starts), copy in zip(reads, copies, strict=True):
            size = len(buffer) // len(starts)
            for number, start in enumerate(starts):
                reader.read_into(buffer[number * size : (number + 1) * size], offset + start)
            if copy is not None:
                _copy(*copy)


def scatter(reader: RangeReader, offset: int, rows: int, buffers: list[Array]) -> bool:
    """Read one extent of `rows` rows, dealing a piece of each row to each buffer in turn.

    Return False, having done nothing, if the C routine cannot be used.
    """
    if not compiled or reader.descriptor is None:
        return False
    with activity.phase("reading", sum([buffer.nbytes for buffer in buffers])):
        return _copies.scatter(reader.descriptor, reader.base + offset, rows, buffers)


def _read_compiled(reader: RangeReader, reads: list[Read], copies: list[Copy | None]) -> bool:
    if reader.descriptor is None:
        return False
    if reader.base:
        reads = [(buffer, reader.base + offset, starts) for buffer, offset, starts in reads]
    with activity.phase("reading"):
        is_done = _copy_compiled(copies, reader.descriptor, reads)
    activity.count("reading", is_done and sum([len(read[0]) for read in reads]))
    return is_done


def _copy_compiled(copies: list[Copy] | list[Copy | None], *reading: Any) -> bool:
    # The C routine sees only bytes, and swaps those of all copies or of none.
    types, swap = [(copy[0].dtype, copy[2].dtype) for copy in copies if copy], False
    if types:
        target, source = types[0]
        if target.hasobject or target.kind == "T" or types.count(types[0]) < len(types):
            return False
        swap = target != source
        if swap and not (target.kind in "iuf" and target == source.newbyteorder()):
            return False
    return compiled and _copies.copy_all(copies, swap, *reading)


def _copy(
    target: Array, places: tuple[Key, ...] | None, source: Array, picks: tuple[Key, ...] | None
) -> None:
    put(target, places or (), source if picks is None else take(source, picks))


def round_bits(values: Array, keepbits: int) -> Array:
    """Return a copy of floats, rounded to `keepbits` bits of mantissa with ties to even.

    A float that is not finite or would overflow stays as it is. So does a subnormal one, whose
    mantissa has leading zeros and would keep too few digits.
    """
    info, rounded = np.finfo(values.dtype), np.array(values, order="C")
    dropped = int(info.nmant) - keepbits
    if dropped > 0 and compiled and values.itemsize in (4, 8):
        _kernels.round_bits(rounded, values.itemsize, dropped)
    elif dropped > 0:
        bits = rounded.view(f"u{values.itemsize}")
        low = bits.dtype.type((1 << dropped) - 1)
        bits += (bits >> dropped & 1) + low // 2
        bits &= ~low
        fit = (np.abs(values) >= info.smallest_normal) & np.isfinite(values) & np.isfinite(rounded)
        np.copyto(rounded, values, where=~fit)
    return rounded


def may_hold(values: Array, number: Any) -> bool:
    """Return False only if no cell equals `number`. That is quicker than making a mask."""
    # The C routine compares bytes, and those of zero and minus zero differ.
    is_alike = type(number) is values.dtype.type and values.dtype.isnative
    if not (compiled and is_alike and values.flags.c_contiguous and number):
        return True
    return _kernels.may_hold(values, number)


def run_filter(name: str, chunks: list[Array], buffers: Array, *settings: Any) -> list[Array]:
    """Pass each chunk through a filter of ``_kernels.c``, into a row of `buffers`.

    Return the filled part of each row. The list is empty if the C routine declines, is not
    compiled, or a setting is None.
    """
    if not compiled or None in settings:
        return []
    sizes = getattr(_kernels, name)(chunks, buffers, *settings)
    return [buffers[number, :size] for number, size in enumerate(sizes)]
