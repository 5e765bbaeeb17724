"""Moving cells between ranks as raw bytes, in rounds of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from slabio.geometry.index import Array
from slabio.parallel.comm import Runs, Team
from slabio.parallel.scratch import Scratch

ROUND_BYTES = 8 * 2**20
"""The most bytes that a rank sends, and the most that it receives, in one round."""
_FARTHEST = 2**30
"""The largest offset into a message buffer. Before MPI 4, offsets have 32 bits."""

Streams: TypeAlias = Mapping[int, Sequence[Array]]
"""For each other rank, the arrays whose cells go to it or come from it, in C order."""


def transfer(
    team: Team,
    dtype: np.dtype[Any],
    plan: Callable[[], tuple[Streams, Streams]],
    scratch: Scratch,
) -> None:
    """Copy arrays between ranks. Collective. Unless `dtype` has objects, none of them may.

    `plan` returns this rank's outgoing and incoming streams. What rank a lists as outgoing to b
    must have as many cells as what b lists as incoming from a.
    """
    planned: list[Transfer] = []

    def count_rounds() -> int:
        planned.append(cells := Transfer(team, *plan(), scratch, has_objects=dtype.hasobject))
        if (rounds := rounds_for(cells.nbytes)) <= 1 < team.size:
            cells.pack(0, 1)
        return rounds

    rounds = team.most(count_rounds)
    if rounds > 1:
        team.agree(partial(planned[0].pack, 0, rounds))
    planned[0].send(rounds)


def rounds_for(nbytes: int) -> int:
    """Return the rounds of a transfer in which the busiest rank sends or receives `nbytes`."""
    return -(-nbytes // ROUND_BYTES)


class Transfer:
    """Arrays, of any types, on their way between ranks. This rank's own are copied at once.

    `has_objects` says on all ranks alike whether any may send cells without a fixed size, such as
    text. Those are pickled, and all others travel as raw bytes.
    """

    def __init__(
        self,
        team: Team,
        outgoing: Streams,
        incoming: Streams,
        scratch: Scratch,
        *,
        has_objects: bool = False,
    ) -> None:
        own = outgoing.get(team.rank, ()), incoming.get(team.rank, ())
        for source, target in zip(*own, strict=True):
            if target is not source:
                target[...] = source
        self._team, self._scratch, self._has_objects = team, scratch, has_objects
        self._sides = [
            {rank: arrays for rank, arrays in sorted(side.items()) if rank != team.rank}
            for side in (outgoing, incoming)
        ]

    @property
    def nbytes(self) -> int:
        """What this rank sends or receives, whichever is more."""
        return max(sum(a.nbytes for run in side.values() for a in run) for side in self._sides)

    def pack(self, turn: int, rounds: int) -> None:
        """Prepare the messages of a round."""
        outgoing, incoming = (_share(side, turn, rounds) for side in self._of_kind(objects=False))
        if (sent := _without_packing(outgoing, self._team.size)) is None:
            sent = self._buffer("sent", outgoing)
            for array, place in _packed(sent.buffer, outgoing):
                place[...] = array
        received = _without_packing(incoming, self._team.size)
        self._to_unpack = incoming if received is None else {}
        self._sent, self._received = sent, received or self._buffer("received", incoming)

    def send(self, rounds: int) -> None:
        """Move the cells. It must directly follow the collective call that has packed round 0."""
        for turn in range(rounds):
            if turn:
                self._team.agree(partial(self.pack, turn, rounds))
            self._team.swap(self._sent, self._received)
            for array, place in _packed(self._received.buffer, self._to_unpack):
                array[...] = place
            if self._has_objects:
                self._send_objects(turn, rounds)

    def _send_objects(self, turn: int, rounds: int) -> None:
        def cells() -> dict[int, list[Any]]:
            outgoing = _share(self._of_kind(objects=True)[0], turn, rounds)
            return {r: [cell for a in arrays for cell in a.flat] for r, arrays in outgoing.items()}

        def store(received: Mapping[int, list[Any]]) -> None:
            for rank, arrays in _share(self._of_kind(objects=True)[1], turn, rounds).items():
                cells = iter(received.get(rank, ()))
                for array in arrays:
                    array[...] = np.fromiter(cells, object, array.size).reshape(array.shape)

        self._team.route(cells, store)

    def _of_kind(self, *, objects: bool) -> Sequence[Streams]:
        return [
            {r: [a for a in arrays if a.dtype.hasobject == objects] for r, arrays in side.items()}
            for side in self._sides
        ]

    def _buffer(self, name: str, streams: Streams) -> Runs:
        sizes = _sizes(streams, self._team.size)
        return Runs.in_turn(self._scratch.bytes(name, int(sizes.sum())), sizes)


def _share(streams: Streams, turn: int, rounds: int) -> Streams:
    """Return one round's fraction of every stream. Sender and receiver cut at the same cells."""
    if rounds == 1:
        return streams
    shares: dict[int, list[Array]] = {}
    for rank, arrays in streams.items():
        nbytes = sum(array.nbytes for array in arrays)
        start, stop = nbytes * turn // rounds, nbytes * (turn + 1) // rounds
        shares[rank] = []
        for array in arrays:
            first, end = (-(-at // max(array.itemsize, 1)) for at in (start, stop))
            shares[rank] += _flat_run(array, max(first, 0), min(end, array.size))
            start, stop = start - array.nbytes, stop - array.nbytes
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
    arrays = [array for stream in streams.values() for array in stream if array.size]
    if not arrays or not all(array.flags.c_contiguous for array in arrays):
        return None
    whole = arrays[0].base if len(arrays) > 1 else arrays[0]
    if not (
        isinstance(whole, np.ndarray)
        and whole.flags.c_contiguous
        and not whole.dtype.hasobject
        and (len(arrays) == 1 or all(array.base is whole for array in arrays))
    ):
        return None
    places: dict[int, int] = {}
    for rank, stream in streams.items():
        follows = None
        for array in (array for array in stream if array.size):
            address = array.ctypes.data - whole.ctypes.data
            if follows not in (None, address):
                return None
            places.setdefault(rank, address)
            follows = address + array.nbytes
    first = min(places.values())
    starts, sizes = np.zeros(ranks, np.int64), _sizes(streams, ranks)
    starts[list(places)] = [place - first for place in places.values()]
    end = int((starts + sizes).max())
    buffer = whole.reshape(-1).view(np.uint8)[first:][:end]
    return Runs(buffer, sizes, starts) if end <= _FARTHEST else None
