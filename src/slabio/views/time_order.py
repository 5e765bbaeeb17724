"""Detecting times that repeat or run backwards, as they do after a restart from a checkpoint."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from slabio.geometry.index import Array
from slabio.schema import Schema, leaf_of

_NAME = re.compile(r"t|step|date|year|month|day|hour|.*time.*", re.IGNORECASE)


def is_time_name(name: str) -> bool:
    return _NAME.fullmatch(leaf_of(name)) is not None


def is_time(name: str, schema: Schema) -> bool:
    """Tell whether a coordinate holds times, going by its type, its CF attributes or its name."""
    attrs = schema.attrs
    return schema.dtype.kind in "Mm" or (
        schema.dtype.kind in "iuf"
        and (
            " since " in str(attrs.get("units"))
            or str(attrs.get("axis")) == "T"
            or str(attrs.get("standard_name")) == "time"
            or is_time_name(name)
        )
    )


def time_order_warning(last: Any, times: Array, what: str) -> str | None:
    """Return a warning if `times` do not rise strictly from `last`, and else None.

    `last` is the time before them, in the same units, or None. `what` names the coordinate. NaN and
    NaT are ignored.
    """
    times = np.ravel(times) if last is None else np.append(last, times)
    times = times[times == times]
    wrong = np.flatnonzero(times[1:] <= times[:-1])
    if not len(wrong):
        return None
    before, after = times[wrong[0] : wrong[0] + 2]
    problem = (
        f"the time {after} is repeated"
        if before == after
        else f"the time runs backwards, from {before} to {after}"
    )
    more = f" ({len(wrong)} times in all are out of order)" if len(wrong) > 1 else ""
    return f"{what}: {problem}{more}"
