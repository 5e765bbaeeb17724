"""Moving cells between ranks as raw bytes, in rounds of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from slabio.geometry.index import Array
from slabio.parallel.comm import Runs, Steps
from slabio.parallel.scratch import Scratch

ROUND_BYTES = 8 * 2**20
"""The most bytes that a rank sends, and the most that it receives, in one round."""
_FARTHEST = 2**30
"""The largest offset into a message buffer. Before MPI 4, offsets have 32 bits."""

Streams: TypeAlias = Mapping[int, Sequence[Array]]
"""For each other rank, the arrays whose cells go to it or come from it, in C order."""


def transfer(
    steps: Steps,
    dtype: np.dtype[Any],
    plan: Callable[[], tuple[Streams, Streams]],
    scratch: Scratch,
) -> None:
    """Copy arrays between ranks. Collective.

    `plan` returns this rank's outgoing and incoming streams. What rank a lists as outgoing to b
    must have as many cells as what b lists as incoming from a.
    """
    outgoing: Streams = {}
    incoming: Streams = {}

    def count_rounds() -> int:
        nonlocal outgoing, incoming
        outgoing, incoming = plan()
        for source, target in zip(
            outgoing.get(steps.rank, ()), incoming.get(steps.rank, ()), strict=True
        ):
            if target is not source:
                target[...] = source
        outgoing, incoming = (
            {rank: arrays for rank, arrays in sorted(side.items()) if rank != steps.rank}
            for side in (outgoing, incoming)
        )
        busier = max(
            sum(a.nbytes for s in side.values() for a in s) for side in (outgoing, incoming)
        )
        return -(-busier // ROUND_BYTES)

    rounds = steps.most(count_rounds)
    send = _send_objects if dtype.hasobject else partial(_send_bytes, scratch=scratch)
    for turn in range(rounds):
        send(steps, _share(outgoing, turn, rounds), _share(incoming, turn, rounds))


def _share(streams: Streams, turn: int, rounds: int) -> dict[int, list[Array]]:
    """Return one round's fraction of every stream. Sender and receiver cut at the same cells."""
    shares: dict[int, list[Array]] = {}
    for rank, arrays in streams.items():
        cells = sum(array.size for array in arrays)
        start, stop = cells * turn // rounds, cells * (turn + 1) // rounds
        shares[rank] = []
        for array in arrays:
            shares[rank] += _flat_run(array, max(start, 0), min(stop, array.size))
            start, stop = start - array.size, stop - array.size
    return shares


def _flat_run(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Yield views that together are ``array.flat[start:stop]``."""
    if start >= stop:
        return
    if stop - start == array.size:
        yield array
        return
    if array.flags.c_contiguous:
        yield array.reshape(-1)[start:stop]
        return
    row = array.size // len(array)
    first, last = -(-start // row), stop // row
    if first > last:
        yield from _flat_run(array[last], start - last * row, stop - last * row)
        return
    if start % row:
        yield from _flat_run(array[first - 1], start % row, row)
    if first < last:
        yield array[first:last]
    if stop % row:
        yield from _flat_run(array[last], 0, stop % row)


def _packed(buffer: Array, streams: Streams) -> Iterator[tuple[Array, Array]]:
    """Yield each array of the streams with its place in a buffer that holds them back to back."""
    start = 0
    for arrays in streams.values():
        for array in arrays:
            yield array, np.ndarray(array.shape, array.dtype, buffer, start)
            start += array.nbytes


def _sizes(streams: Streams, ranks: int) -> Array:
    sizes = np.zeros(ranks, np.int64)
    sizes[list(streams)] = [sum(array.nbytes for array in arrays) for arrays in streams.values()]
    return sizes


def _without_packing(streams: Streams, ranks: int) -> Runs | None:
    """Return the streams as a message buffer without copying, or None if that is impossible.

    It is possible if each stream is one contiguous range of the same array.
    """
    runs = {rank: arrays[0] for rank, arrays in streams.items() if arrays}
    if not runs or any(len(streams[r]) > 1 or not runs[r].flags.c_contiguous for r in runs):
        return None
    first, *others = runs.values()
    whole = first.base if others else first
    if not (
        isinstance(whole, np.ndarray)
        and whole.flags.c_contiguous
        and not whole.dtype.hasobject
        and all(run.base is whole for run in others)
    ):
        return None
    places = np.array([run.ctypes.data for run in runs.values()]) - whole.ctypes.data
    starts, sizes = np.zeros(ranks, np.int64), _sizes(streams, ranks)
    starts[list(runs)] = places - places.min()
    end = int((starts + sizes).max())
    buffer = whole.reshape(-1).view(np.uint8)[places.min() :][:end]
    return Runs(buffer, sizes, starts) if end <= _FARTHEST else None


def _send_bytes(steps: Steps, outgoing: Streams, incoming: Streams, scratch: Scratch) -> None:
    def buffer_for(name: str, streams: Streams) -> Runs:
        sizes = _sizes(streams, steps.size)
        return Runs.in_turn(scratch.bytes(name, int(sizes.sum())), sizes)

    def pack() -> tuple[Runs, Runs, Streams]:
        if (sent := _without_packing(outgoing, steps.size)) is None:
            sent = buffer_for("sent", outgoing)
            for array, place in _packed(sent.buffer, outgoing):
                place[...] = array
        if (received := _without_packing(incoming, steps.size)) is None:
            return sent, buffer_for("received", incoming), incoming
        return sent, received, {}

    sent, received, to_unpack = steps.agree(pack)
    steps.swap(sent, received)
    for array, place in _packed(received.buffer, to_unpack):
        array[...] = place


def _send_objects(steps: Steps, outgoing: Streams, incoming: Streams) -> None:
    """Send cells that have no fixed size, such as text, as pickled Python objects."""
    received = steps.route(
        lambda: {r: [cell for a in arrays for cell in a.flat] for r, arrays in outgoing.items()}
    )
    for rank, arrays in incoming.items():
        cells = iter(received[rank])
        for array in arrays:
            for position in np.ndindex(array.shape):
                array[position] = next(cells)
