"""Sizes of memory, as users write them."""

from __future__ import annotations

import re

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: int | str, option: str = "memory") -> int:
    """Return the bytes of an option that is a number, or text such as ``"256MiB"``."""
    if (nbytes := _bytes_in(size)) is None or nbytes < 1024:
        raise ValueError(f'{option} takes a size of at least 1 KiB, such as "256MiB", not {size!r}')
    return nbytes


def parse_cache(size: int | str) -> int:
    """Return the bytes of ``cache=``, which may be 0."""
    if (nbytes := _bytes_in(size)) is None:
        raise ValueError(f'cache takes a size, such as "64MiB", or 0 for none, not {size!r}')
    return min(nbytes, 2**62)


def _bytes_in(size: int | str) -> int | None:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmgt]i?)?b?", str(size).strip().lower())
    return int(float(match[1]) * _UNITS[match[2] or ""]) if match else None
