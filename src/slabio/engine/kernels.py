"""The loops that move bytes: strided copies, byte swaps and byte shuffles."""

from __future__ import annotations

from slabio.geometry.index import Array


def copy(target: Array, source: Array) -> None:
    """``target[...] = source``, for equal shapes and types that differ at most in byte order."""
    target[...] = source


def shuffle(target: Array, source: Array, itemsize: int) -> None:
    """Gather the first byte of every item, then the second, and so on."""
    items = len(source) // itemsize
    for plane in range(itemsize):
        target[plane * items : (plane + 1) * items] = source[plane : items * itemsize : itemsize]
    target[items * itemsize :] = source[items * itemsize :]


def unshuffle(target: Array, source: Array, itemsize: int) -> None:
    items = len(source) // itemsize
    for plane in range(itemsize):
        target[plane : items * itemsize : itemsize] = source[plane * items : (plane + 1) * items]
    target[items * itemsize :] = source[items * itemsize :]
