"""Moving cells between ranks as raw bytes, in rounds of bounded size."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from slabio.geometry.grid import inner_of, outer_of
from slabio.geometry.index import Array, Indices, Key, as_key, lengths, sort_for_reading, take
from slabio.geometry.partition import Partition
from slabio.parallel.comm import Steps
from slabio.parallel.scratch import Scratch

ROUND_BYTES = 8 * 2**20
"""The most that a rank sends, and receives, at a time."""

Streams: TypeAlias = Mapping[int, Sequence[Array]]
"""For each other rank, the arrays whose cells go to it or come from it, in C order."""


def transfer(
    steps: Steps,
    dtype: np.dtype[Any],
    plan: Callable[[], tuple[Streams, Streams]],
    scratch: Scratch,
) -> None:
    """Copy what `plan` lists as outgoing into what the other ranks list as incoming."""
    outgoing: Streams = {}
    incoming: Streams = {}

    def count_rounds() -> int:
        nonlocal outgoing, incoming
        outgoing, incoming = plan()
        for source, target in zip(
            outgoing.get(steps.rank, ()), incoming.get(steps.rank, ()), strict=True
        ):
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


def fetch(
    steps: Steps,
    partition: Partition,
    local: Array,
    wanted: Callable[[], Sequence[Indices]],
    scratch: Scratch,
) -> list[Array]:
    """Give each rank the cells that it asks for.

    Those inside its own slab come as views, and the others last until `scratch` fetches again.
    """
    blocks: list[Array] = []
    reorders: dict[int, list[Key]] = {}
    incoming: dict[int, list[Array]] = defaultdict(list)
    slab = partition.box(steps.rank)

    def ask() -> dict[int, list[tuple[Key, ...]]]:
        requests = defaultdict(list)
        asked = [(indices, _inside(indices, slab)) for indices in wanted()]
        cells = sum(math.prod(lengths(indices)) for indices, keys in asked if keys is None)
        room = scratch.array("fetched", (cells,), local.dtype)
        for indices, keys in asked:
            if keys is not None:
                blocks.append(local[keys])
                continue
            ascending, back = zip(*map(sort_for_reading, indices), strict=True)
            reorders[len(blocks)] = [as_key(index) for index in back]
            size = math.prod(lengths(ascending))
            blocks.append(room[:size].reshape(lengths(ascending)))
            room = room[size:]
            for rank, overlap in partition.holders(ascending):
                requests[rank].append(inner_of(overlap))
                incoming[rank].append(blocks[-1][outer_of(overlap)])
        return requests

    asked = steps.route(ask)
    transfer(
        steps,
        local.dtype,
        lambda: (
            {r: [take(local, keys) for keys in parts] for r, parts in asked.items()},
            incoming,
        ),
        scratch,
    )
    return steps.agree(
        lambda: [take(b, reorders[i]) if i in reorders else b for i, b in enumerate(blocks)]
    )


def _inside(indices: Indices, slab: Sequence[slice]) -> tuple[slice, ...] | None:
    keys = []
    for index, part in zip(indices, slab, strict=True):
        if not isinstance(index, range) or index.step != 1:
            return None
        if index.start < part.start or index.stop > part.stop:
            return None
        keys.append(slice(index.start - part.start, index.stop - part.start))
    return tuple(keys)


def _share(streams: Streams, turn: int, rounds: int) -> dict[int, list[Array]]:
    """One round's fraction of every stream. Both ends of a stream cut it at the same cells."""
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
    """Views that together are ``array.flat[start:stop]``."""
    if start >= stop:
        return
    if stop - start == array.size:
        yield array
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
    """Each array of the streams, with its place in a buffer that holds them back to back."""
    start = 0
    for arrays in streams.values():
        for array in arrays:
            yield array, np.ndarray(array.shape, array.dtype, buffer, start)
            start += array.nbytes


def _one_run(streams: Streams) -> Array | None:
    """The bytes of the streams, if they need no packing."""
    arrays = [array for stream in streams.values() for array in stream]
    is_run = len(arrays) == 1 and arrays[0].flags.c_contiguous
    return arrays[0].reshape(-1).view(np.uint8) if is_run else None


def _send_bytes(steps: Steps, outgoing: Streams, incoming: Streams, scratch: Scratch) -> None:
    sent_counts, counts = (
        [sum(array.nbytes for array in side.get(rank, ())) for rank in range(steps.size)]
        for side in (outgoing, incoming)
    )

    direct = _one_run(incoming)

    def pack() -> tuple[Array, Array]:
        if (sent := _one_run(outgoing)) is None:
            sent = scratch.bytes("sent", sum(sent_counts))
            for array, place in _packed(sent, outgoing):
                place[...] = array
        return sent, scratch.bytes("received", sum(counts)) if direct is None else direct

    sent, received = steps.agree(pack)
    steps.swap(sent, sent_counts, received, counts)
    if direct is None:
        for array, place in _packed(received, incoming):
            array[...] = place


def _send_objects(steps: Steps, outgoing: Streams, incoming: Streams) -> None:
    """Text of any length has no raw form; its cells travel as Python objects."""
    received = steps.route(
        lambda: {r: [cell for a in arrays for cell in a.flat] for r, arrays in outgoing.items()}
    )
    for rank, arrays in incoming.items():
        cells = iter(received[rank])
        for array in arrays:
            for position in np.ndindex(array.shape):
                array[position] = next(cells)
