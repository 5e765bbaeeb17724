"""Merging ``valid_range`` and the like, for a variable that is joined from many files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.schema import Attrs

LIMITS = ("valid_range", "valid_min", "valid_max", "actual_range")


def with_widest_limits(parts: Sequence[Attrs]) -> Attrs:
    """Return the first part's attributes, with limits that admit whatever any part admits.

    Readers mask the cells outside a valid range, so the first part's range would hide good values
    of the others. A side on which some part has no limit gets none.
    """
    first = parts[0]
    if not any(key in first for key in LIMITS) or all(
        part is first or all(np.array_equal(part.get(k, ()), first.get(k, ())) for k in LIMITS)
        for part in parts
    ):
        return first
    attrs = {key: value for key, value in first.items() if key not in LIMITS}
    low = _extreme(min, [_limit(part, "valid_range", 0, "valid_min") for part in parts], first)
    high = _extreme(max, [_limit(part, "valid_range", 1, "valid_max") for part in parts], first)
    if "valid_range" in first and low is not None and high is not None:
        attrs["valid_range"] = np.array([low, high])
    else:
        attrs |= {k: v for k, v in (("valid_min", low), ("valid_max", high)) if v is not None}
    low = _extreme(min, [_limit(part, "actual_range", 0) for part in parts], first)
    high = _extreme(max, [_limit(part, "actual_range", 1) for part in parts], first)
    if low is not None and high is not None:
        attrs["actual_range"] = np.array([low, high])
    return attrs


def _limit(attrs: Attrs, pair: str, side: int, single: str = "") -> Any:
    """Return one end of the range attribute `pair`, or else the attribute `single`, or None."""
    limits = np.ravel(attrs.get(pair, ()))
    limits = limits[side : side + 1] if limits.size == 2 else np.ravel(attrs.get(single, ()))
    return limits[0] if limits.size == 1 and limits.dtype.kind in "iuf" else None


def _extreme(choose: Any, limits: Sequence[Any], attrs: Attrs) -> Any:
    """Return ``choose(limits)``, or None if a limit is missing or they are not comparable."""
    if any(limit is None for limit in limits) or "_Unsigned" in attrs:
        return None
    # The limits of packed integers are packed if they are integers, and unpacked if floats.
    is_packed = "scale_factor" in attrs or "add_offset" in attrs
    if is_packed and len({limit.dtype.kind == "f" for limit in limits}) > 1:
        return None
    return choose(limits)
