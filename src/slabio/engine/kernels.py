"""The byte shuffle, in a compiled form where a compiler built it, and in NumPy.

Strided copies and byte swaps need no kernel: NumPy's are as fast. No source may overlap its target.
"""

from __future__ import annotations

from slabio.geometry.index import Array

try:
    from slabio.engine import _kernels

    compiled = True
except ImportError:
    compiled = False


def shuffle(target: Array, source: Array, itemsize: int) -> None:
    """Gather the first byte of every item, then the second, and so on."""
    if compiled and _kernels.shuffle(target, source, itemsize, True):
        return
    items = len(source) // itemsize
    for plane in range(itemsize if items else 0):
        target[plane * items : (plane + 1) * items] = source[plane : items * itemsize : itemsize]
    target[items * itemsize :] = source[items * itemsize :]


def unshuffle(target: Array, source: Array, itemsize: int) -> None:
    if compiled and _kernels.shuffle(target, source, itemsize, False):
        return
    items = len(source) // itemsize
    for plane in range(itemsize if items else 0):
        target[plane : items * itemsize : itemsize] = source[plane * items : (plane + 1) * items]
    target[items * itemsize :] = source[items * itemsize :]
