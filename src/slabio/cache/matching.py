"""When inputs match, and how near matches are found without a scan.

A *point* holds the float elements of an entry's inputs. Its *family* is a digest of all that must
match exactly: the names, types and shapes, and the values that are not floats.

Points are kept sorted by family and *position*, a weighted mean of ``sign(x) log(1 + |x|)``.
On that scale every tolerance is a fixed distance, whatever the magnitude of ``x``, so all
matches lie in one short range of positions.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from slabio.cache.values import Data, Value

_ROUNDING = 1e-9


class Point(NamedTuple):
    family: bytes
    position: float
    floats: bytes


def identical(a: Mapping[str, Value], b: Mapping[str, Value]) -> bool:
    """Tell whether inputs have the same names, types, shapes and bits."""
    return a.keys() == b.keys() and all(v.identity() == b[k].identity() for k, v in a.items())


def has_nan(inputs: Mapping[str, Value]) -> bool:
    joined: dict[str, list[Data]] = {}
    for value in inputs.values():
        if value.dtype[1] == "f":
            joined.setdefault(value.dtype, []).append(value.data)
    return any(1 in np.isnan(np.frombuffer(b"".join(v), k)).tobytes() for k, v in joined.items())


def point_of(inputs: Mapping[str, Value]) -> Point:
    """Return the point under which inputs are indexed for lookups with a tolerance."""
    family, arrays = xxh3_128(), [np.empty(0)]
    for name in sorted(inputs):
        value = inputs[name]
        dtype, shape, nul_ended, data = value.identity()
        family.update(ascii((name, dtype, shape, nul_ended)).encode())
        # Complex inputs are compared exactly: a complex step is smaller than any tolerance.
        if dtype[1] == "f":
            arrays.append(np.frombuffer(data, dtype))
        else:
            family.update(data)
    with np.errstate(all="ignore"):
        floats = np.concatenate(arrays, dtype="<f8")
    finite = np.where(np.isfinite(floats), floats, 0.0)
    position = np.copysign(np.log1p(np.abs(finite)), finite) @ _weights(floats.size)
    return Point(family.digest(), float(position), floats.tobytes())


def reach(tolerance: float) -> float:
    """Return how far the position of a match can lie from that of the query."""
    return -math.log1p(-tolerance) + _ROUNDING if tolerance < 0.999 else math.inf


def nearest(query: Point, rows: Sequence[tuple[int, bytes]], tolerance: float) -> tuple[float, int]:
    """Return the distance and index of the best match in `rows`; the distance may be infinite."""
    wanted = np.frombuffer(query.floats, "<f8")
    stored = np.frombuffer(b"".join([floats for _, floats in rows]), "<f8")
    stored = stored.reshape(len(rows), wanted.size)
    with np.errstate(all="ignore"):
        same = (stored.view("<u8") == wanted.view("<u8")) | (np.isnan(stored) & np.isnan(wanted))
        gap, scale = np.abs(wanted - stored), 1 + np.abs(stored)
        close = np.isfinite(gap) & (gap <= tolerance * scale) & (tolerance > 0)
        matches = np.flatnonzero((same | close).all(axis=1))
        # hypot neither overflows nor underflows where a sum of squares would.
        gaps = np.where(same[matches], 0.0, gap[matches])
        distances = np.hypot.reduce(gaps, axis=1, initial=0.0).clip(max=np.finfo(float).max)
    found = zip(distances.tolist(), [rows[row][0] for row in matches.tolist()], strict=True)
    return min(found, default=(math.inf, 0))


def _weights(count: int) -> NDArray[np.float64]:
    # Unequal weights keep the points of a regular grid from sharing positions.
    weights = 0.5 + np.arange(count) * math.sqrt(2) % 1
    return weights / math.fsum(weights) if count else weights
