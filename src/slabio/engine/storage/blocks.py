"""The block cache for the metadata of remote files.

It takes no lock. Libraries read through it while they hold locks of their own, and each of its
steps is one call that the GIL makes atomic.
"""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress

from slabio.geometry.index import Array

BLOCK = 8 * 1024
CAPACITY = 32 * 2**20

_blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
"""By file and number, from the least to the most recently used."""


def keep(token: str, start: int, data: Array) -> None:
    """Keep bytes of the file `token`. They start at a block, and end with one or with the file."""
    for at in range(0, len(data), BLOCK):
        _blocks[token, (start + at) // BLOCK] = data[at : at + BLOCK].tobytes()
    with suppress(KeyError):
        while len(_blocks) > CAPACITY // BLOCK:
            _blocks.popitem(last=False)


def find(token: str, start: int, stop: int) -> bytes | None:
    """Return a range of a file, if all of it is kept."""
    parts = []
    try:
        for number in range(start // BLOCK, -(-stop // BLOCK)):
            _blocks.move_to_end((token, number))
            parts.append(_blocks[token, number])
    except KeyError:
        return None
    data = b"".join(parts)[start % BLOCK :][: stop - start]
    return data if len(data) == stop - start else None


def missing(token: str, start: int, stop: int) -> list[int]:
    """Return the offsets of the blocks of a range that are not kept."""
    numbers = range(start // BLOCK, -(-stop // BLOCK))
    return [number * BLOCK for number in numbers if (token, number) not in _blocks]
