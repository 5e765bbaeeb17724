"""What lies behind a `Writer`: sessions that follow one another, and when to commit them.

Every call begins with one vote. In it each rank checks and converts its data, so a step that cannot
be stored is refused before any of it is written. Steps that fit the `Signature` of the last plan
are appended by that plan, and anything else begins a new session.

A writer may have steps along several dimensions, each a *stream* with a plan of its own. One
session takes the steps of all, so they are committed together.

All writers of one group of ranks vote on one communicator. So a rank that leaves one writer because
of an exception, or flushes it in a signal handler, meets the others in their next call of any.
"""

from __future__ import annotations

import atexit
import enum
import math
import os
import sys
import threading
import time
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from slabio import activity
from slabio.engine.collective.schedule import ROUND_BYTES
from slabio.engine.collective.stepper import Stepper, Steps
from slabio.engine.commit.lineage import Witness
from slabio.engine.storage.files import exists, status
from slabio.errors import FileChangedError, user_stacklevel
from slabio.geometry.index import Array
from slabio.labels import step_coordinate
from slabio.loading.catalogs import warn
from slabio.parallel import interrupts
from slabio.parallel.comm import SELF, Comm, Team, team_of
from slabio.saving import background, ragged, writers
from slabio.saving.background import MOST_WAITING, SAVES, Queue
from slabio.saving.batches import some_steps
from slabio.saving.inputs import Payload, check_same_values, collect, copied
from slabio.saving.jobs import Budget
from slabio.saving.numbered import NumberedFiles, with_inherited_attrs
from slabio.saving.options import Settings
from slabio.saving.rewind import Ending, continued
from slabio.saving.session import Session, facts_of
from slabio.saving.signature import Fitted, Signature, count_steps
from slabio.saving.survey import surveyed
from slabio.saving.target import After
from slabio.saving.update import check_own_cells, with_static_variables
from slabio.schema import Attrs, leaf_of
from slabio.structs import dataclass, replace

T = TypeVar("T")

COMMIT_SECONDS = 2.0
LEAVING_SECONDS = 10.0
"""How long a rank that leaves by an exception waits for the others."""
_MOST_KEPT = 2**28
"""The bytes of steps that a rank keeps back for unfinished chunks, before it asks for a commit."""
_VIEWED_BYTES_A_SECOND = 2**26
"""A commit that would have to copy a file for a viewer is put off in proportion to its size."""
_GATHERED_BYTES = 8 * 2**20
"""The bytes of the steps that a rank gathers for one write."""
_FEWEST_GATHERED, _MOST_GATHERED = 4, 256


class _Need(enum.IntEnum):
    """What a rank asks for in a vote. The greatest counts."""

    GATHER, STEPS, PLAN, FLUSH, CLOSE, FLUSH_IN_HANDLER, LEAVE = range(7)


_votes: dict[Hashable, Team] = {}
"""The communicator of the writers of each group of ranks, until a rank gives up waiting on it."""


class _Gathering:
    """This rank's slabs of up to `capacity` small steps, of which it holds `count`.

    Messages, system calls and the format's index cost as much for a small step as for a large one.
    Beside them, one more copy of a small step is cheap.
    """

    def __init__(self, stepper: Stepper) -> None:
        fitting = _GATHERED_BYTES // max(stepper.slab_bytes, 1)
        self.capacity = min(fitting, stepper.most_at_once, _MOST_GATHERED)
        self._tracks, self.count = stepper.tracks, 0
        self._buffers: dict[str, Array] = {}

    def offer(self, blocks: Mapping[str, Array]) -> None:
        """Copy one step to the first free place. It is kept only if `count` is then raised."""
        if not self._buffers:
            self._buffers = {
                t.name: np.empty(t.with_steps(blocks[t.name].shape, self.capacity), t.dtype)
                for t in self._tracks
            }
        place = slice(self.count, self.count + 1)
        for track in self._tracks:
            self._buffers[track.name][(*track.before_steps, place)] = blocks[track.name]

    def take(self, *, for_good: bool) -> Steps:
        """Remove and return the steps. Unless it is `for_good`, the next ones overwrite them."""
        some = slice(self.count)
        blocks = {t.name: self._buffers[t.name][(*t.before_steps, some)] for t in self._tracks}
        self._buffers, self.count = {} if for_good else self._buffers, 0
        return Steps(blocks, some.stop)


@dataclass
class _Stream:
    """The steps of a writer along one dimension."""

    signature: Signature | None = None
    stepper: Stepper | None = None
    """Set as long as steps that fit the signature need no new plan."""
    gathering: _Gathering | None = None


class WriterOptions(NamedTuple):
    """What a `Writer` takes beyond the settings of a save. The first two are those of `collect`."""

    name: str | None
    attrs: Attrs | None
    flush_every: int | None
    in_background: bool
    ragged: tuple[str, ...]
    files: NumberedFiles | None


class Appender:
    """The state of a `Writer`. Its calls are collective. `static` goes into each new file."""

    def __init__(self, settings: Settings, options: WriterOptions, static: Payload | None) -> None:
        self.name: str = settings.path
        """The path as the caller gave it, which for numbered files is their pattern."""
        self._options, self._static, self._dim = options, static, str(settings.append)
        self._files, self._flush_every = options.files, options.flush_every
        self._settings = replace(settings, path=self._files.path(0)) if self._files else settings
        self._file_number = self._steps_before = 0
        """Among numbered files: that of the current one, and the steps in those before it."""
        self._streams: dict[str, _Stream] = defaultdict(_Stream)
        self._unused = _named_in(settings)
        """What options are given for, although no step has had it yet."""
        self.length = self._committed = self._writes = 0
        self.is_closed = self.is_overtaken = self.has_path = self.has_begun = self._is_busy = False
        self._closed_by, self._process, self._turn = "", os.getpid(), threading.RLock()
        self._error: BaseException | None = None
        self._number = zlib.crc32(os.fsencode(self.name))
        self._votes = self._team = team_of(SELF)
        self._ledger = activity.Ledger(self.name, self._team)
        self.group: Hashable = None
        """The ranks, from the first call of `write` on."""
        self._duplicates: list[Team] = []
        self._rewind: Any = None
        """The value of ``rewind=``, while the file still has steps beyond it."""
        self._rewound: dict[str, int] = {}
        self._unrewound: set[str] = set()
        """The dimensions in ``rewind=`` without steps: not yet begun, or misspelt."""
        self._queue: Queue | None = None
        self._session: Session | None = None
        self._witness: Witness | None = None
        self._written_whole: set[str] | None = None
        """The items of the last write, if no `Stepper` could take them, as in a series of files."""
        self._commit_time, self._has_failed_in_background = time.monotonic(), False
        writers.unstarted[id(self)] = self

    @property
    def path(self) -> str:
        """The file that takes the steps now."""
        return str(self._settings.path)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that the writer belongs to."""
        return self._process != os.getpid()

    def is_at(self, path: str) -> bool:
        return os.path.realpath(path) in map(os.path.realpath, {self.name, self.path})

    def continue_file(self, team: Team, rewind: Any) -> None:
        """For ``mode="a"``: find out how many steps there are, but for those beyond `rewind`."""
        writers.make_way(team, self.name, self)
        look = partial(continued, self._settings, rewind, self._files, drop=False)
        self._go_on_from(ending := team.from_root(look))
        self._unrewound = {dim for dim, length in ending.lengths.items() if not length}
        self._team, self._rewind = team, rewind if ending.has_later else None

    def write(
        self, comm: Comm, data: Any, at: Any, along: str | None, check: Callable[[], None]
    ) -> None:
        """`check` may refuse the call on any rank."""
        if self.group is None and not self.is_closed:
            self._join(team_of(comm))
        dim = self._dim if along is None else along
        with self._call("Writer.write"):
            self._check_open()
            self._settle(MOST_WAITING - 1)
            prepare = partial(self._prepare, data, at, dim, check)
            (payload, fitted), need, is_alike = self._vote(_Need.STEPS, prepare)
            if need < _Need.PLAN and not is_alike:
                settings = replace(self._settings, append=dim)
                self._votes.same(lambda: facts_of(self._collect(data, at, dim), settings))
            if need > _Need.PLAN or not (is_alike or need == _Need.PLAN):
                self._votes.agree(self._disagree)
            is_due = bool(self._flush_every and (self._writes + 1) % self._flush_every == 0)
            if need == _Need.PLAN:
                payload = self._votes.agree(lambda: payload or self._collect(data, at, dim))
                self._plan_file_by_file(payload, dim, is_due)
            else:
                assert fitted is not None
                self._take(dim, fitted, is_due, is_awaited=need == _Need.STEPS)
            self._writes += 1

    def flush(self) -> None:
        in_handler = interrupts.is_called_by_handler()
        with self._call("Writer.flush"):
            if in_handler and (self.group is None or (self.is_closed and not self._error)):
                return  # The signal has come before the first step, or after the last.
            self._check_open()
            if self.group is None:
                self._drop_later_steps()
            elif self._agree_to(_Need.FLUSH_IN_HANDLER if in_handler else _Need.FLUSH):
                self._commit_all(stay_open=True)

    def close(self, *, alone: bool = False) -> None:
        """With `alone`, give up what is not committed unless the other ranks turn up in time."""
        if self.is_inherited:  # HDF5 would write what it holds when the child exits.
            return self._abandon()
        alone = alone or interrupts.is_called_by_handler()
        with self._call("Writer.close"):
            if self.group is None and not (alone or self.is_closed or self.is_overtaken):
                self._drop_later_steps()
            if self.group is None or self.is_closed:
                self._release()
            elif self._agree_to(_Need.LEAVE if alone else _Need.CLOSE):
                self._finish()
                if self._unused and self._writes:
                    warnings.warn(
                        f"{self.name}: an option names {min(self._unused)!r}, which no step had",
                        stacklevel=user_stacklevel(),
                    )
        return None

    def let_go(self, *, for_good: bool) -> None:
        """Commit, and leave the path to another call of this process."""
        with self._call("Writer.flush"):
            self._commit_all(stay_open=False)
            self._watch(False)
            if for_good:
                self._closed_by = " by a later Writer of its path"
                self._finish()

    def _join(self, team: Team) -> None:
        """Take the communicator to vote on. Only the main thread's writers share one."""
        with interrupts.postponed():
            is_shared = threading.current_thread() is threading.main_thread()
            votes = _votes.get(team.group) if is_shared else None
            if votes is None or votes.is_broken:
                votes = team.duplicate()
                if is_shared:
                    _votes[team.group] = votes
                else:
                    self._duplicates.append(votes)
            self._votes = self._team = votes
            self.group, self._process = team.group, os.getpid()
            self._ledger = activity.Ledger(self.name, team)
            team.before_finalize(writers.close_all)

    def _check_open(self) -> None:
        if self._error is not None:
            raise ValueError(
                f"the writer of {self.path} was closed by an error, and the file has "
                f"{self.length} steps"
            ) from self._error
        if self.is_closed:
            raise ValueError(f"the writer of {self.path} is closed{self._closed_by}")

    def _collect(self, data: Any, at: Any, dim: str) -> Payload:
        payload = collect(data, self._options.name, self._options.attrs)
        if samples := self._options.ragged:
            payload = ragged.with_counts(payload, dim, samples)
        payload = with_static_variables(payload, dim)
        if at is None:
            return payload
        return ragged.at_step(payload, dim, step_coordinate(dim, at))

    def _prepare(
        self, data: Any, at: Any, dim: str, check: Callable[[], None]
    ) -> tuple[tuple[Payload | None, Fitted | None], int, int]:
        """This rank's work in the vote of a write."""
        check()
        stream, payload, fitted = self._streams[dim], None, None
        signature, stepper, gathering = stream.signature, stream.stepper, stream.gathering
        if signature and stepper:
            fitted = signature.fit_dict(data, None if at is None else step_coordinate(dim, at))
        if fitted is None:
            payload = self._collect(data, at, dim)
            count = signature.count(payload) if signature else count_steps(payload, dim, self.name)
            if not (signature and stepper) or (fitted := signature.fit(payload, count)) is None:
                return (payload, None), _Need.PLAN, 0
            signature.remember(data, self._options.name or "", payload, count, at is not None)
        warn(fitted.warnings)
        need = _Need.STEPS
        if gathering is not None and fitted.steps.length == 1:
            gathering.offer(fitted.steps.blocks)
            need = _Need.STEPS if self._is_time_to_commit() else _Need.GATHER
        elif self._queue is not None:
            fitted = fitted.detached()
        elif gathering is None:
            assert stepper is not None
            self._check_file()
            stepper.pack(fitted.steps)  # This spares a message.
        return (payload, fitted), need, fitted.fingerprint ^ zlib.crc32(dim.encode())

    def _vote(self, own: _Need, work: Callable[[], tuple[T, int, int]]) -> tuple[T, int, bool]:
        """`Team.vote`, which goes along with ranks that leave a writer or flush one in a handler.

        If that does what this rank came for, the result is their need. Otherwise it votes again.
        """
        is_urgent, votes = own >= _Need.FLUSH_IN_HANDLER, self._votes

        def ballot() -> tuple[T, int, int]:
            result, need, fingerprint = work()
            return result, need * 2**32 + self._number, fingerprint ^ self._number

        while True:
            try:
                with votes.within(LEAVING_SECONDS) if is_urgent else nullcontext():
                    result, greatest, is_alike = votes.vote(ballot)
                need, number = divmod(greatest, 2**32)
                if need < _Need.FLUSH_IN_HANDLER:
                    return result, need, is_alike
                # A rank that has given up on the vote is gone, although its vote may have arrived.
                with votes.within(LEAVING_SECONDS):
                    votes.agree(lambda: None)
            except Exception as error:
                if not votes.is_agreed(error):
                    with self._fatal():
                        raise
                if is_urgent:  # Another rank's step was refused in this very vote.
                    continue
                raise
            writer = writers.started.get((votes, number), self if number == self._number else None)
            if writer is not None and need == _Need.LEAVE:
                writer._finish()
            elif writer is not None:
                writer._commit_all(stay_open=True)
            if writer is self and (need == own or (need == _Need.LEAVE and own >= _Need.CLOSE)):
                return result, need, is_alike
            if need == _Need.LEAVE and own not in (_Need.CLOSE, _Need.LEAVE):
                if not self._writes:  # The rank that has left does not know of this writer.
                    self._release()
                left = writer or self
                raise RuntimeError(
                    f"{left.path}: another rank has left the writer with an exception, so it was "
                    f"closed after {left.length} steps"
                )

    def _agree_to(self, own: _Need) -> bool:
        """Vote on a flush or a close. False if the vote has seen to it already."""
        _, need, is_alike = self._vote(own, lambda: (None, own, own))
        if need < _Need.FLUSH_IN_HANDLER and not is_alike:
            self._votes.agree(self._disagree)
        return need < _Need.FLUSH_IN_HANDLER

    def _disagree(self) -> None:
        raise ValueError(
            f"{self.path}: the ranks disagree on this call of the writer; every rank must make the "
            "same calls, with the same scalars and coordinates"
        )

    def _take(self, dim: str, fitted: Fitted, is_due: bool, *, is_awaited: bool) -> None:
        """Write or gather steps that all ranks have accepted."""
        stream, steps = self._streams[dim], fitted.steps
        assert stream.signature is not None
        stream.signature.advance(fitted)
        gathering = stream.gathering if steps.length == 1 else None
        if gathering is None or not gathering.count:  # A commit must not pass over older steps.
            self._write_gathered()
        self.length += steps.length * (dim == self._dim)
        if gathering is None:
            return self._run(partial(self._append, stream, steps, is_due, self.length))
        gathering.count += 1
        if is_due or is_awaited or gathering.count == gathering.capacity:
            self._write_gathered(is_due)
        return None

    def _gathered(self, *, for_good: bool) -> tuple[_Stream, Steps] | None:
        """Remove and return the steps that are gathered. They are all of one stream."""
        for stream in self._streams.values():
            if stream.gathering is not None and stream.gathering.count:
                return stream, stream.gathering.take(for_good=for_good)
        return None

    def _write_gathered(self, is_due: bool = False) -> None:
        if gathered := self._gathered(for_good=self._queue is not None):
            self._run(partial(self._append, *gathered, is_due, self.length))

    def _room(self, dim: str) -> int:
        """Return how many more steps along `dim` the current file takes."""
        if self._files is None or dim != self._dim:
            return sys.maxsize
        return max(self._steps_before + self._files.steps - self.length, 0)

    def _plan_file_by_file(self, payload: Payload, dim: str, is_due: bool) -> None:
        options = self._options._replace(attrs=None)._asdict()
        facts = {"path": self.name, "along": dim, **options}
        count, done = self._votes.agree(partial(count_steps, payload, dim, self.name)), 0
        self._votes.same(lambda: facts | {"the number of steps": count})
        if self._files is None or count <= (self._room(dim) or self._files.steps):
            return self._plan_anew(payload, count, dim, is_due)
        while done < count:
            some = slice(done, done := min(done + (self._room(dim) or self._files.steps), count))
            part = self._votes.agree(partial(some_steps, payload, dim, some, self._votes.rank))
            self._plan_anew(part, done - some.start, dim, is_due and done == count)
        return None

    def _plan_anew(self, payload: Payload, count: int, dim: str, is_due: bool) -> None:
        """Commit the session so far, so that a step which the next one refuses loses nothing."""
        is_full = not self._room(dim)
        is_plain = self._queue is not None and self.has_path and list(self._streams) == [dim]
        if is_plain and set(payload.items) == self._written_whole:
            own = self._votes.agree(partial(copied, payload))
            settings = self._narrowed(self._settings, payload, dim)
            self._run(partial(self._store, own, settings, self.length + count))
            return self._count(count, self.length + count)
        others = {n: replace(s) for n, s in self._streams.items() if s.stepper and n != dim}
        self._commit_all(stay_open=False)
        self._votes.agree(self._check_start)
        writers.make_way(self._votes, self.path, None if self.has_begun else self)
        in_background = self._options.in_background and self._queue is None
        if in_background and background.is_possible(self._votes):
            self._queue, self._team = Queue(), self._votes.duplicate()
            self._duplicates.append(self._team)
        budget = Budget(math.inf, ROUND_BYTES if self._queue is None else math.inf)
        settings, number = self._settings, self._file_number + is_full
        if self._files is not None and is_full:
            path = self._files.path(number)
            settings, others = replace(settings, path=path, mode="x", replaces=True), {}
        whole, repeated = self._as_written(payload, replace(settings, append=dim), number)
        if repeated:
            for step in sorted(set(range(count)) - repeated):
                some = partial(some_steps, payload, dim, slice(step, step + 1), self._votes.rank)
                self._plan_anew(self._votes.agree(some), 1, dim, is_due)
            return None
        if self._rewind is not None:
            self._try_after_rewind(whole, self._narrowed(settings, whole, dim), budget)
            settings = settings if is_full else self._settings
        size = self._team.agree(partial(self._size_before, settings))
        obsolete = self._later_files if settings.mode == "w" else list
        session = Session(
            self._team, self._narrowed(settings, whole, dim), adds=True, obsolete=obsolete
        )
        session.begin(whole, budget, drain=is_due)
        self._session, self.has_path, writers.started[self._votes, self._number] = (
            session,
            True,
            self,
        )
        self._settings, self._file_number, self.has_begun = settings, number, True
        self._steps_before = self.length if is_full else self._steps_before
        self._static = self._static if self._files else None
        if dim not in self._rewound:
            self._unused |= self._unrewound - {self._dim, *self._streams}
        self._unused -= {dim, *_named_in(session.settings)}
        writers.unstarted.pop(id(self), None)
        writers.overtake(self._settings)
        self.is_overtaken = False
        with self._fatal():
            end = _end_of(session, whole) if session.settings.append else count
            self._count(count, self._steps_before + end * (dim == self._dim))
            self._team.agree(partial(self._note_plan, payload, session, dim, size))
            if others:
                self._commit(self.length, stay_open=False)
                session.adopt([stream.stepper for stream in others.values() if stream.stepper])
                self._session = session
                self._streams.update(others)
            elif session.stepper is None or is_due or self._team.most(self._wishes_commit):
                self._commit(self.length, stay_open=session.stepper is not None)
        return None

    def _as_written(
        self, payload: Payload, settings: Settings, number: int
    ) -> tuple[Payload, set[int]]:
        """Add to the steps what is static, and check both against the numbered files before.

        Also return the steps to pass over, because those files have them.
        """
        team, files, static, repeated = self._team, self._files, self._static, set[int]()
        if files is not None and files.can_grow and number:
            attrs, repeated = team.from_root(partial(files.earlier, number, payload, settings))
            payload = with_inherited_attrs(payload, attrs)
            if static is not None and not self.has_begun:
                stored = team.from_root(partial(files.last_of, number, static, settings))
                with team.together(ends_with_collective=True):
                    static = surveyed(team, static, settings)
                    team.agree(partial(check_own_cells, static, stored, settings))
        if static is None or (self.has_begun and not settings.replaces):
            return payload, repeated
        return team.agree(partial(_with_static, payload, static)), repeated

    def _narrowed(self, settings: Settings, payload: Payload, dim: str) -> Settings:
        """Return the settings for steps along `dim`, without the options of other streams."""
        names = {*payload.items, *map(leaf_of, payload.items)}
        dims = {dim, *(own for name in payload.data for own in payload.items[name].schema.dims)}

        def only(keys: set[str], given: Any) -> Any:
            is_dict = isinstance(given, Mapping)
            return {key: given[key] for key in given if key in keys} or None if is_dict else given

        options = {k: only(dims, v) if k == "shards" else v for k, v in settings.options.items()}
        variables, chunks = only(names, settings.variables), only(dims, settings.chunks)
        along = dim if self._files is None or self._files.can_grow else None
        return replace(settings, append=along, variables=variables, chunks=chunks, options=options)

    def _later_files(self) -> list[str]:
        """Return the numbered files that a new first one makes obsolete."""
        found = self._files.existing() if self._files else {}
        return [found[number] for number in reversed(found) if number]

    def _check_start(self) -> None:
        SAVES.wait_for(self.path)
        if self.is_overtaken and self._writes:
            raise FileChangedError(f"{self.path} was replaced while its Writer was open")
        if self.is_overtaken and (self._settings.mode == "w" or self._rewind is not None):
            raise ValueError(
                f"{self.path} has been written since this Writer was made, and its first step "
                'would erase that; make the Writer afterwards, with mode="a" to keep the file'
            )

    def _size_before(self, settings: Settings) -> int | None:
        """On rank 0: the size of the file that the next session adds to, if there is one."""
        self._check_file()
        found = None if self._team.rank else status(self.path, follow=True)
        return found.st_size if found and settings.updates else None

    def _note_plan(self, payload: Payload, session: Session, dim: str, size: int | None) -> None:
        stream = self._streams[dim]
        copies, stream.stepper = self._queue is not None, session.stepper
        stream.signature = Signature(
            payload,
            session,
            dim,
            stream.signature,
            copies,
            self._room(dim),
            bool(self._file_number),
        )
        self._watch(size is not None, size)
        is_whole = session.stepper is None and not (self._settings.duplicates or self._files)
        self._written_whole = set(payload.items) if is_whole and dim == self._dim else None
        if session.stepper is not None and self._flush_every != 1:
            gathering = _Gathering(session.stepper)
            stream.gathering = gathering if gathering.capacity >= _FEWEST_GATHERED else None
        if any(item.schema.dtype.kind in "OSUTV" for item in payload.items.values()):
            # h5py, which may have been imported just now, can store no text after its exit handler.
            atexit.unregister(writers.close_all)
            atexit.register(writers.close_all)

    def _try_after_rewind(self, payload: Payload, settings: Settings, budget: Budget) -> None:
        """Drop the steps beyond ``rewind=``, once the new ones have been appended on trial."""
        mode, kept = "w" if settings.replaces else "a", self._rewound.get(str(settings.append))
        trial = Session(self._team, replace(settings, mode=mode, rewound=kept), adds=True)
        trial.begin(payload, budget)
        try:  # Rank 0 cuts the file back, so it is the last to let go.
            self._team.agree(lambda: trial.abandon() if self._team.rank else None)
        finally:
            self._team.agree(trial.abandon)
        self._drop_later_steps()

    def _drop_later_steps(self) -> None:
        if self._rewind is not None:
            with self._team.together(ends_with_collective=True):
                drop = partial(continued, self._settings, self._rewind, self._files, drop=True)
                self._go_on_from(self._team.from_root(drop))
            self._rewind = None

    def _go_on_from(self, ending: Ending) -> None:
        self._settings, self._rewound = ending.settings, ending.lengths
        self._file_number = ending.number
        self._steps_before = ending.number * self._files.steps if self._files else 0
        self.length = self._committed = self._steps_before + ending.lengths.get(self._dim, 0)

    def _count(self, count: int, length: int) -> None:
        """After a write by a new plan: the next session continues what this one has written."""
        if (first := self._settings.first_step) is None:
            self.length = max(self.length, length)
            self._settings = replace(self._settings, mode="a", replaces=False)
        else:
            self.length += count
            self._settings = replace(self._settings, mode="x", first_step=first + count)

    def _store(self, payload: Payload, settings: Settings, length: int) -> None:
        self._session = Session(self._team, settings, adds=True)
        self._session.begin(payload, None)
        self._commit(length, stay_open=False)

    def _append(self, stream: _Stream, steps: Steps, is_due: bool, length: int) -> None:
        session, stepper = self._session, stream.stepper
        assert session is not None and stepper is not None
        is_packed = self._queue is None and stream.gathering is None
        if session.append(
            stepper,
            steps,
            drain=is_due,
            check=None if is_packed else self._check_file,
            wish=lambda: is_due or self._wishes_commit(),
        ):
            self._commit(length, stay_open=True)

    def _check_file(self) -> None:
        if self._witness is not None:
            self._witness.check()

    def _wishes_commit(self) -> bool:
        """Rank 0 watches the clock, the viewers and the file, and every rank its memory."""
        session = self._session
        assert session is not None
        self._check_file()
        if sum(stepper.kept_bytes for stepper in session.steppers) > _MOST_KEPT:
            return True
        if not self._is_time_to_commit():
            return False
        if not session.commit_would_wait():
            return True
        with suppress(OSError):
            copying = os.path.getsize(self.path) / _VIEWED_BYTES_A_SECOND
            return time.monotonic() - self._commit_time > 2 * COMMIT_SECONDS + copying
        return True

    def _is_time_to_commit(self) -> bool:
        is_timed = self._flush_every is None and not self._team.rank
        return is_timed and time.monotonic() - self._commit_time >= COMMIT_SECONDS

    def _commit_all(self, *, stay_open: bool) -> None:
        """In the foreground, since at exit the interpreter runs no more background work."""
        self._settle(0)
        with self._fatal():
            if gathered := self._gathered(for_good=False):
                self._append(*gathered, False, self.length)
            elif self._session is not None and self._session.has_changes:
                self._team.agree(self._check_file)
            self._commit(self.length, stay_open=stay_open)
        if not stay_open:
            self.has_path = False
            for stream in self._streams.values():
                stream.stepper = stream.gathering = None
            if self._witness is not None:
                self._witness.allow_changes()

    def _commit(self, length: int, *, stay_open: bool) -> None:
        if (session := self._session) is not None:
            has_changes, self._session = session.has_changes, session if stay_open else None
            session.commit(After.STAY_OPEN if stay_open else After.CLOSE)
            if has_changes:
                self._ledger.report("commit", f"steps {self._committed} to {length - 1}")
                self._committed, self._commit_time = length, time.monotonic()
                is_root = not self._team.rank
                self._team.agree(lambda: self._watch(is_root and exists(self.path)))

    def _watch(self, is_wanted: bool, size: int | None = None) -> None:
        """Take a new witness of the file, or none."""
        earlier, self._witness = self._witness, None
        if earlier is not None:
            earlier.close()
        if is_wanted:
            self._witness = Witness(self.path, size)

    def _run(self, task: Callable[[], None]) -> None:
        """Do work after which no step can be refused any more, in the background if asked."""
        if self._queue is None:
            with self._fatal():
                return task()

        def unless_failed() -> None:
            if not self._has_failed_in_background:
                self._has_failed_in_background = True
                with (
                    self._ledger.during("Writer.write"),
                    self._team.together(ends_with_collective=True),
                ):
                    task()
                self._has_failed_in_background = False

        self._queue.add(self.path, unless_failed)
        return None

    def _settle(self, unfinished: int) -> None:
        """Wait for background work. Its errors show in the same call on every rank."""
        if self._queue is not None:
            with self._fatal(), activity.phase("waiting"):
                for future in self._queue.shorten(unfinished):
                    future.result()

    def _finish(self) -> None:
        self._commit_all(stay_open=False)
        self._release()
        while self._duplicates:
            self._duplicates.pop().free()

    def _release(self) -> None:
        self.is_closed, self._streams, self._static = True, {}, None
        writers.unstarted.pop(id(self), None)
        if writers.started.get(key := (self._votes, self._number)) is self:
            del writers.started[key]
        if self._queue is not None:
            self._queue.close()
        self._watch(False)

    def _abandon(self) -> None:
        self._release()
        session, self._session = self._session, None
        if session is not None:
            session.abandon()

    @contextmanager
    def _call(self, name: str) -> Iterator[None]:
        """Threads take turns, and signal handlers wait for the end of the call."""
        interrupts.refuse_within_call()
        if self.is_inherited:
            raise RuntimeError(f"the writer of {self.path} belongs to the parent of this process")
        with interrupts.postponed(), self._turn, self._ledger.during(name):
            if self._is_busy:
                raise RuntimeError(f"{name} of {self.path} was called within another of its calls")
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        """An error in this block closes the writer, and leaves the file as last committed."""
        try:
            yield
        except BaseException as error:
            if not self.is_closed:
                self._error = error
                self._abandon()
                self.length = self._committed
            raise


def _named_in(settings: Settings) -> set[str]:
    """Return the variables and dimensions that options are given for."""
    given = settings.variables, settings.chunks, settings.options.get("shards")
    return {name for own in given if isinstance(own, Mapping) for name in own}


def _with_static(payload: Payload, static: Payload) -> Payload:
    for name in payload.items.keys() & static.items.keys():
        if not payload.items[name].is_label:
            raise ValueError(f"{name!r} is static, so it cannot be in a step too")
        check_same_values(name, static.items[name], payload.items[name])
    groups = {
        name: {**static.groups.get(name, {}), **payload.groups.get(name, {})}
        for name in {**static.groups, **payload.groups}
    }
    return replace(payload, items={**static.items, **payload.items}, groups=groups, nameless=False)


def _end_of(session: Session, payload: Payload) -> int:
    """Return the position in the file after the last step that a session has begun with."""
    samples = ragged.samples_in(payload.items, session.settings.append)
    targets = [
        job.placement.target[job.axis]
        for job in session.jobs.values()
        if job.axis is not None and samples.isdisjoint(payload.items[job.item].schema.dims)
    ]
    return max((int(steps[-1]) + 1 for steps in targets if len(steps)), default=0)
