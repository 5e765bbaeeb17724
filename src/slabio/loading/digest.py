"""Hashes and summaries of values, for checking that ranks or files agree without sending them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.engine.storage.files import bytes_of
from slabio.geometry.grid import Grid, row_block
from slabio.geometry.index import Array, view


def digest(values: Array, *, by_value: bool = False) -> int:
    """Hash an array's shape and bytes. With `by_value`, equal numbers of any type hash alike."""
    import xxhash

    state = xxhash.xxh3_64(repr(values.shape).encode())
    for box in Grid.regular(values.shape, row_block(values.shape, 2**17)).boxes():
        part = view(values, box)
        # Records and long doubles have padding, which may hold anything.
        if part.dtype.kind in "OUTV":
            state.update(ascii(part.tolist()).encode())
            continue
        if part.dtype.char in "gG" or (by_value and part.dtype.kind in "iuf"):
            part = part.astype(np.complex128 if part.dtype.kind == "c" else np.float64)
        state.update(bytes_of(np.ascontiguousarray(part)).data)
    return state.intdigest()


def _hidden(value: Any) -> str:
    """Summarise an argument that may hold credentials."""
    return f"settings with digest {digest(np.array(summary(value))) % 2**32:x}"


def summary(value: Any) -> str:
    """Return short text for an argument, which is equal on ranks that passed equal arguments."""
    if value is None or type(value) in (str, bool, int):
        return repr(value)
    if isinstance(value, Mapping):
        items = [
            f"{k!r}: {(_hidden if k == 'storage_options' else summary)(v)}"
            for k, v in value.items()
        ]
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, np.ndarray):
        return (
            summary(value.tolist())
            if value.size <= 8
            else f"an array with digest {digest(value):x}"
        )
    if isinstance(value, list | tuple):
        items = [summary(item) for item in value]
        return f"({', '.join(items)})" if len(items) <= 8 else summary(np.array(items, object))
    if isinstance(value, np.dtype):
        return str(value)  # Unlike `repr`, this is the same before and after pickling.
    if callable(value) and not isinstance(value, type):
        return getattr(value, "__qualname__", type(value).__name__)
    if isinstance(value, set | frozenset):
        return summary(sorted(value))
    return repr(value.item() if isinstance(value, np.generic) else value)
