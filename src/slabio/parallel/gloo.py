"""The collectives over ``torch.distributed``.

slabio connects the ranks of a process group by a Gloo backend of its own. That works whatever the
group's backend is, NCCL included, and its messages never mix with the caller's. Only the group's
members take part in making it, which ``new_group`` does not allow in general.
"""

from __future__ import annotations

import math
import socket
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist

from slabio import activity
from slabio.geometry.index import Array
from slabio.parallel import cores
from slabio.parallel.comm import Comm, Runs, Team
from slabio.parallel.protocol import ParallelTeam

_TIMEOUT = timedelta(days=14)
"""Gloo requires a time-out, but a rank may wait for another's I/O for any length of time.

A rank that has died is noticed without it.
"""
_RELEASE_SECONDS = 1.0
_connected: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Team]]
_connected = weakref.WeakKeyDictionary()
"""For each default process group, the collectives of its subsets by their global ranks."""


class TorchComm(Comm):
    """Some processes of a PyTorch job, by their global ranks."""

    def __init__(self, members: Sequence[int]) -> None:
        self._members = tuple(members)
        if dist.get_rank() not in self._members:
            raise ValueError(f"this process, rank {dist.get_rank()}, is not among {self._members}")
        self.rank, self.size = self._members.index(dist.get_rank()), len(self._members)

    @classmethod
    def of(cls, group: Any) -> TorchComm:
        return cls(dist.get_process_group_ranks(group))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchComm) and self._members == other._members

    def __hash__(self) -> int:
        return hash(self._members)

    @cached_property
    def _team(self) -> Team:
        if self.size == 1:
            return Team()
        known = _connected.setdefault(dist.group.WORLD, {})
        if self._members not in known:
            name = "slabio/" + ",".join(map(str, self._members))
            store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
            team = known[self._members] = GlooTeam(store, self.rank, self.size)
            hosts, usable = zip(
                *team.from_all(lambda: (socket.gethostname(), cores.usable())), strict=True
            )
            team.hosts = len(set(hosts))
            team.rank_on_host = hosts[: self.rank].count(hosts[self.rank])
            cores.share_with(
                [c for h, c in zip(hosts, usable, strict=True) if h == hosts[self.rank]]
            )
        return known[self._members]


class GlooTeam(ParallelTeam):
    """The collectives over a new Gloo backend. Making one is collective.

    The ranks find each other through the key-value `store`.
    """

    def __init__(self, store: Any, rank: int, size: int, hosts: int = 1) -> None:
        self._store, self.rank, self.size, self.hosts = store, rank, size, hosts
        # Each rank counts its own connections, and all make them in the same order.
        number = store.add(f"connections of {rank}", 1)
        with activity.watched():
            self._gloo = dist.ProcessGroupGloo(
                dist.PrefixStore(str(number), store), rank, size, _TIMEOUT
            )

    @property
    def group(self) -> Hashable:
        return cast(Hashable, self._store)

    def duplicate(self) -> Team:
        copy = GlooTeam(self._store, self.rank, self.size, self.hosts)
        copy.rank_on_host = self.rank_on_host
        return copy

    def free(self) -> None:
        self.agree(lambda: None)  # No rank closes its sockets while another still receives.
        del self._gloo

    def swap(self, sent: Runs, received: Runs) -> None:
        # Gloo takes runs that follow each other in the order of the ranks.
        outgoing = sent.buffer
        if not _is_in_turn(sent):
            outgoing = np.concatenate([sent.of(rank) for rank in range(self.size)])
        packed = received
        if not _is_in_turn(received):
            packed = Runs.in_turn(np.empty(received.sizes.sum(), np.uint8), received.sizes)
        self._all_to_all(outgoing, sent.sizes.tolist(), packed.buffer, packed.sizes.tolist())
        for rank in range(self.size) if packed is not received else ():
            received.of(rank)[:] = packed.of(rank)

    def _maximum(self, numbers: Array) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        with activity.phase("waiting"):
            _run(lambda tensor: self._gloo.allreduce([tensor], options), numbers, limit=self._limit)

    def _send_from(self, root: int, data: memoryview) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        with activity.phase("exchanging"):
            _run(lambda one: self._gloo.broadcast([one], options), np.frombuffer(data, np.uint8))

    def _swap_sizes(self, sent: Array, received: Array) -> None:
        self._all_to_all(sent, [1] * self.size, received, [1] * self.size)

    def _gather(self, data: bytes, received: Runs) -> None:
        copies = np.tile(np.frombuffer(data, np.uint8), self.size)
        self.swap(Runs.in_turn(copies, np.full(self.size, len(data))), received)

    def _all_to_all(self, sent: Array, sizes: list[int], out: Array, out_sizes: list[int]) -> None:
        def start(*tensors: Any) -> Any:
            return self._gloo.alltoall_base(*tensors, out_sizes, sizes, dist.AllToAllOptions())

        with activity.phase("exchanging", sum(sizes)):
            _run(start, out[: sum(out_sizes)], sent[: sum(sizes)])


def _run(start: Callable[..., Any], *arrays: Array, limit: float = math.inf) -> None:
    """Start an operation on the arrays as tensors, and wait until Gloo has let go of them.

    Gloo's thread drops the tensors a moment after it has reported the end, and needs the GIL for
    that. If the interpreter has begun to shut down by then, the process aborts.
    """
    views = [array.view() if array.flags.writeable else array.copy() for array in arrays]
    lent = list(map(weakref.ref, views))
    _wait(start(*map(torch.from_numpy, views)), limit)
    del views
    deadline = time.monotonic() + _RELEASE_SECONDS
    while any(view() is not None for view in lent) and time.monotonic() < deadline:
        time.sleep(1e-5)


def _wait(work: Any, limit: float) -> None:
    try:
        work.wait(timedelta(seconds=min(activity.PATIENCE, limit)))
    except RuntimeError:  # A time-out leaves the operation running. A failure is raised again.
        if not work.is_completed() and limit < math.inf:
            raise TimeoutError(f"the other ranks did not join within {limit:g} s") from None
        if not work.is_completed():
            activity.warn_of_waiting()
        work.wait()


def _is_in_turn(runs: Runs) -> bool:
    return bool(((runs.starts == np.cumsum(runs.sizes) - runs.sizes) | (runs.sizes == 0)).all())
