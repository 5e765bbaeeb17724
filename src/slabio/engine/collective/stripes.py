"""Few, large, aligned writes, where ranks on several hosts share a file.

A parallel file system locks a file stripe by stripe, so it is slow when many clients write into one
stripe. Therefore only a few ranks of each host, the *writers*, open the file for writing, and they
own its stripes in turn. All ranks encode their units as ever, and send the bytes to those owners at
the end of each round.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from slabio.engine.collective.schedule import ROUND_BYTES
from slabio.engine.storage.files import Buffer
from slabio.engine.storage.output import Output, OutputFile, Outputs, _Posix
from slabio.geometry.index import Array
from slabio.parallel.comm import Team
from slabio.parallel.exchange import Transfer
from slabio.parallel.scratch import Scratch

_WRITERS_A_HOST = 2


def choose_writers(team: Team) -> list[int]:
    """Return the ranks that write for all, or none if each writes its own units. Collective."""

    def is_writer() -> bool:
        setting = os.environ.get("SLABIO_WRITERS") or str(_WRITERS_A_HOST)
        if not setting.isdecimal():
            raise ValueError(f"SLABIO_WRITERS takes the number of writers a host, not {setting!r}")
        return team.rank_on_host < int(setting)

    if team.hosts == 1:
        return []
    return [rank for rank, writes in enumerate(team.from_all(is_writer)) if writes]


class _Extent(NamedTuple):
    """Bytes of a file, all in one stripe."""

    output: Output
    offset: int
    size: int

    @property
    def stripe(self) -> int:
        return self.offset // self.output.stripe


class RelayedOutputs(Outputs):
    """A rank's files where `writers` write for all. What it writes waits here for `deliver`."""

    def __init__(self, team: Team, writers: Sequence[int]) -> None:
        super().__init__()
        self._team, self._writers = team, writers
        self._handles: dict[str, _Relayed] = {}
        self._waiting: list[tuple[_Extent, Array]] = []
        self._scratch = Scratch()

    def get(self, output: Output) -> OutputFile:
        with self._turn:
            if output.path not in self._handles:
                self._handles[output.path] = _Relayed(output, self._waiting)
                self._closing.callback(self._handles[output.path].abandon)
            return self._handles[output.path]

    def abandon(self) -> None:
        super().abandon()
        for handle in self._handles.values():
            handle.abandon()

    def deliver(self) -> None:
        """Send what waits to the owners of its stripes, which write it. Collective.

        A writer serves many ranks, so it takes its stripes in turns that each fit in a round.
        """
        team, writers = self._team, self._writers
        waiting, self._waiting[:] = self._waiting[:], []
        outgoing: dict[int, list[tuple[_Extent, Array]]] = defaultdict(list)
        announced, runs, turns = dict[int, list[_Extent]](), list[tuple[_Extent, Array]](), 1
        transfer = Transfer(team, {}, {}, self._scratch)

        def announce() -> dict[int, list[_Extent]]:
            for extent, data in waiting:
                outgoing[writers[extent.stripe % len(writers)]].append((extent, data))
            return {rank: [extent for extent, _ in some] for rank, some in outgoing.items()}

        def prepare(turn: int) -> None:
            def is_due(extent: _Extent) -> bool:
                return extent.stripe // len(writers) % turns == turn

            nonlocal transfer, runs
            due = {rank: list(filter(is_due, extents)) for rank, extents in announced.items()}
            places, runs = _laid_out([e for some in due.values() for e in some], self._scratch)
            sent = {r: [data for e, data in some if is_due(e)] for r, some in outgoing.items()}
            received = {rank: [places[extent] for extent in some] for rank, some in due.items()}
            (transfer := Transfer(team, sent, received, self._scratch)).pack(0, 1)

        def count_turns(extents: Mapping[int, list[_Extent]]) -> int:
            announced.update(extents)
            nbytes = sum(extent.size for some in extents.values() for extent in some)
            if nbytes <= ROUND_BYTES:  # If one turn is enough for all, this spares a message.
                prepare(0)
            return -(-nbytes // ROUND_BYTES)

        def write(turn: int) -> None:
            for (output, offset, _), data in runs:
                Outputs.get(self, output).write(data, offset)
            if turn + 1 < turns:
                prepare(turn + 1)

        if (turns := team.route(announce, count_turns)) > 1:
            team.agree(partial(prepare, 0))
        for turn in range(turns):
            transfer.send(1)
            team.agree(partial(write, turn))


def _laid_out(
    extents: list[_Extent], scratch: Scratch
) -> tuple[dict[_Extent, Array], list[tuple[_Extent, Array]]]:
    """Give each extent a place in a buffer, and list the runs that are contiguous in the file."""
    extents.sort(key=lambda extent: (extent.output.path, extent.offset))
    buffer = scratch.bytes("stripes", sum(extent.size for extent in extents))
    places, runs, at = {}, list[tuple[_Extent, Array]](), 0
    for extent in extents:
        places[extent], run = buffer[at : (at := at + extent.size)], extent
        if runs and (last := runs[-1][0])[:2] == (extent.output, extent.offset - last.size):
            run = runs.pop()[0]._replace(size=last.size + extent.size)
        runs.append((run, buffer[at - run.size : at]))
    return places, runs


class _Relayed(OutputFile):
    """A handle whose writes are copied into `waiting`. It opens the file only if it must read."""

    def __init__(self, output: Output, waiting: list[tuple[_Extent, Array]]) -> None:
        self.output, self._waiting = output, waiting
        self._descriptor, self._turn = -1, threading.Lock()

    def read_some(self, buffer: Buffer, offset: int) -> int:
        with self._turn:
            if self._descriptor < 0:
                self._descriptor = os.open(self.output.path, os.O_RDONLY)
                self._transport = _Posix(self._descriptor)
        return super().read_some(buffer, offset)

    def write(self, buffer: Buffer, offset: int) -> None:
        self._waiting += self._by_stripe(np.frombuffer(buffer, np.uint8).copy(), offset)

    def write_parts(self, parts: Sequence[Buffer], offset: int) -> None:
        self._waiting += self._by_stripe(
            np.concatenate([np.frombuffer(p, np.uint8) for p in parts]), offset
        )

    def overwrite(self, offsets: Sequence[int], buffer: Buffer) -> None:
        rows = np.frombuffer(buffer, np.uint8).reshape(len(offsets), -1)
        for offset, data in zip(offsets, rows, strict=True):
            self.write(data, offset)

    def _by_stripe(self, data: Array, offset: int) -> Iterator[tuple[_Extent, Array]]:
        while len(data):
            size = min(len(data), self.output.stripe - offset % self.output.stripe)
            yield _Extent(self.output, offset, size), data[:size]
            data, offset = data[size:], offset + size
