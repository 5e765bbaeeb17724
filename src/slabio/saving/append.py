"""The driver of sessions: for one ``save`` or ``convert``, and for the life of a `Writer`.

Every call begins with one vote. In it each rank checks and converts its data, so a step that cannot
be stored is refused before any of it is written. Steps that fit the `Signature` of the last plan
are appended by that plan, and anything else begins a new session.

Between its calls a writer keeps its session open. A loop of ``save(append=)`` has its session
paused instead, without a lock, a descriptor or data, and resumes it if nobody has touched the file.

All writers of one group of ranks vote on one communicator. So a rank that leaves one writer because
of an exception, or flushes it in a signal handler, meets the others in their next call of any.
"""

from __future__ import annotations

import atexit
import enum
import math
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from slabio import activity
from slabio.engine.collective.schedule import ROUND_BYTES
from slabio.engine.collective.stepper import Stepper
from slabio.engine.collective.values import Blocks
from slabio.engine.collective.write import Progress
from slabio.engine.commit.lineage import Witness
from slabio.engine.storage.files import exists, status
from slabio.errors import FileChangedError
from slabio.geometry.index import Array
from slabio.labels import step_coordinate
from slabio.loading.catalogs import warn
from slabio.loading.digest import summary
from slabio.lru import LRU
from slabio.parallel import interrupts
from slabio.parallel.comm import SELF, Comm, Team, team_of
from slabio.saving import background
from slabio.saving.background import MOST_WAITING, SAVES, Queue, overlap
from slabio.saving.inputs import Contents, at_step, collect, copied
from slabio.saving.jobs import Budget
from slabio.saving.options import Settings
from slabio.saving.rewind import continued
from slabio.saving.session import Session, facts_of
from slabio.saving.signature import Fitted, Signature, count_steps
from slabio.saving.update import with_static_variables
from slabio.schema import Attrs

T = TypeVar("T")

COMMIT_SECONDS = 2.0
LEAVING_SECONDS = 10.0
"""How long a rank that leaves by an exception waits for the others."""
_MOST_KEPT = 2**28
"""The bytes of steps that a rank keeps back for unfinished chunks, before it asks for a commit."""
_VIEWED_BYTES_A_SECOND = 2**26
"""A commit that would have to copy a file for a viewer is put off in proportion to its size."""
_SMALL_BYTES = 8 * 2**20
"""On a rank: the steps that are gathered, and a step whose session may be paused."""
_FEWEST_GATHERED, _MOST_GATHERED = 4, 256
_MOST_PAUSED, _MOST_VARIABLES = 8, 256
"""A session with more variables would hold too many buffers and HDF5 objects to be paused."""


class _Need(enum.IntEnum):
    """What a rank asks for in a vote. The greatest counts."""

    GATHER, STEPS, PLAN, METER, MAKE_WAY, FLUSH, CLOSE, FLUSH_IN_HANDLER, LEAVE = range(9)


class _Paused(NamedTuple):
    session: Session
    signature: Signature
    settings: str
    """Their summary, which does not change with the caller's dicts."""
    process: int

    def fit(self, team: Team, contents: Contents, settings: Settings) -> Fitted | None:
        is_own = team is self.session.team and self.process == os.getpid()
        if is_own and summary(vars(settings)) == self.settings:
            # The file may have been replaced, so only a new plan can tell whether they are wrong.
            with suppress(ValueError, TypeError, OverflowError):
                contents = with_static_variables(contents, settings.append)
                self.signature.check(contents)
                return self.signature.fit(contents, count_steps(contents, settings))
        return None


_paused: LRU[str, _Paused] = LRU(_MOST_PAUSED, on_evict=lambda paused: paused.session.abandon())
"""By path. A save takes its session out while it uses it."""
atexit.register(_paused.clear)  # HDF5 would close its files through an interpreter that is gone.
_unstarted: weakref.WeakValueDictionary[int, Appender] = weakref.WeakValueDictionary()
_started: dict[tuple[Team, int], Appender] = {}
"""The open writers that have been given steps, by their communicator and their path's number."""
_votes: dict[Hashable, Team] = {}
"""The communicator of the writers of each group of ranks, until a rank gives up waiting on it."""


def store(
    team: Team, contents: Contents, settings: Settings, progress: Progress | None = None
) -> None:
    """Write and commit one save. Collective."""
    paused = _paused.pop(settings.path)
    is_metered = progress is not None or settings.losses is not None

    def choose() -> tuple[Fitted | None, int, int]:
        if _in_the_way(team, settings.path):
            return None, _Need.MAKE_WAY, 0
        if is_metered or not paused or not (fitted := paused.fit(team, contents, settings)):
            return None, _Need.METER if is_metered else _Need.PLAN, 0
        return fitted, _Need.STEPS, fitted.fingerprint ^ zlib.crc32(paused.settings.encode())

    try:
        fitted, need, is_alike = team.vote(choose)
        if need == _Need.STEPS and is_alike and paused and fitted and paused.session.resume():
            paused.session.prepare(fitted.blocks, fitted.length, lambda: warn(fitted.warnings))
            paused.signature.advance(fitted)
            paused.session.append(fitted.blocks, fitted.length, drain=True)
            if paused.session.commit_and_pause():
                _paused.put(settings.path, paused)
                paused = None
            _overtake(settings)
            return
    finally:
        if paused is not None:
            paused.session.abandon()
    if need == _Need.MAKE_WAY:
        make_way(team, settings.path)
    budget = Budget(min(settings.round_bytes, ROUND_BYTES), ROUND_BYTES)
    session = Session(team, settings)
    session.begin(contents, None if need > _Need.PLAN else budget, progress=progress, drain=True)
    stepper = session.stepper
    if not stepper or stepper.slab_bytes > _SMALL_BYTES or len(stepper.tracks) > _MOST_VARIABLES:
        session.commit()
    elif session.commit_and_pause():
        try:
            signature = Signature(with_static_variables(contents, settings.append), session)
            paused = _Paused(session, signature, summary(vars(settings)), os.getpid())
            _paused.put(settings.path, paused)
        except MemoryError:  # The save is committed, so it must not fail any more.
            session.abandon()
    _overtake(settings)
    if settings.losses is not None:
        settings.losses.gather(team, contents, session.jobs)


def make_way(team: Team, path: str, new: Appender | None = None) -> None:
    """Have this process's writers of `path` commit and let go of it. Collective.

    They go on afterwards, unless the file was replaced. A `new` writer closes that of its path.
    """
    found, most, _ = team.vote(lambda: (own := _in_the_way(team, path, new), len(own), 0))
    if most:
        team.same(lambda: {"the open writers": [writer.path for writer in found]})
        for writer in found:
            writer.let_go(for_good=new is not None and writer.is_at(path))


def _in_the_way(team: Team, path: str, new: Appender | None = None) -> list[Appender]:
    found = [
        writer
        for writer in list(_started.values())
        if writer is not new and not writer.is_inherited
        if (writer.has_path and overlap(writer.path, path)) or (new and writer.is_at(path))
    ]
    if any(writer.group != team.group for writer in found):
        raise ValueError(f"{path} has an open Writer on other ranks than this call; close it first")
    return found


def _overtake(settings: Settings) -> None:
    """After a write, mark the writers of its path that have not begun, or whose file is gone."""
    path, unstarted = settings.path, filter(None, (ref() for ref in _unstarted.valuerefs()))
    for writer in [*unstarted, *(() if settings.updates else _started.values())]:
        if writer.is_at(path) or path.startswith(f"{writer.path}/"):
            writer.is_overtaken = True


class _Gathering:
    """This rank's slabs of up to `capacity` small steps, of which it holds `count`.

    Messages, system calls and the format's index cost as much for a small step as for a large one.
    Beside them, one more copy of a small step is cheap.
    """

    def __init__(self, stepper: Stepper) -> None:
        fitting = _SMALL_BYTES // max(stepper.slab_bytes, 1)
        self.capacity = min(fitting, stepper.most_at_once, _MOST_GATHERED)
        self._tracks, self.count = stepper.tracks, 0
        self._buffers: dict[str, Array] = {}

    def offer(self, blocks: Blocks) -> None:
        """Copy one step to the first free place. It is kept only if `count` is then raised."""
        if not self._buffers:
            self._buffers = {
                t.name: np.empty(t.with_steps(blocks[t.name].shape, self.capacity), t.dtype)
                for t in self._tracks
            }
        place = slice(self.count, self.count + 1)
        for track in self._tracks:
            self._buffers[track.name][(*track.before_steps, place)] = blocks[track.name]

    def take(self, *, for_good: bool) -> Blocks:
        """Remove and return the steps. Unless it is `for_good`, the next ones overwrite them."""
        some = slice(self.count)
        blocks = {t.name: self._buffers[t.name][(*t.before_steps, some)] for t in self._tracks}
        self._buffers, self.count = {} if for_good else self._buffers, 0
        return blocks


class Appender:
    """What lies behind a `Writer`: sessions that follow one another, and when to commit them.

    Its calls are collective. `name` and `attrs` are those of `collect`.
    """

    def __init__(
        self,
        settings: Settings,
        name: str | None,
        attrs: Attrs | None,
        flush_every: int | None,
        in_background: bool,
    ) -> None:
        self.path: str = settings.path
        self._settings, self._name, self._attrs = settings, name, attrs
        self._flush_every, self._in_background = flush_every, in_background
        self.length = self._committed = self._writes = 0
        self.is_closed = self.is_overtaken = self.has_path = self._is_busy = False
        self._closed_by, self._process, self._turn = "", os.getpid(), threading.RLock()
        self._error: BaseException | None = None
        self._number = zlib.crc32(os.fsencode(self.path))
        self._votes = self._team = team_of(SELF)
        self._ledger = activity.Ledger(self.path, self._team)
        self.group: Hashable = None
        """The ranks, from the first call of `write` on."""
        self._duplicates: list[Team] = []
        self._rewind: Any = None
        """The value of ``rewind=``, while the file still has steps beyond it."""
        self._queue: Queue | None = None
        self._session: Session | None = None
        self._signature: Signature | None = None
        self._gathering: _Gathering | None = None
        self._witness: Witness | None = None
        self._written_whole: set[str] | None = None
        """The items of the last write, if no `Stepper` could take them, as in a series of files."""
        self._commit_time, self._has_failed_in_background = time.monotonic(), False
        _unstarted[id(self)] = self

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that the writer belongs to."""
        return self._process != os.getpid()

    def is_at(self, path: str) -> bool:
        return os.path.realpath(path) == os.path.realpath(self.path)

    def continue_file(self, team: Team, rewind: Any) -> None:
        """For ``mode="a"``: find out how many steps there are, but for those beyond `rewind`."""
        make_way(team, self.path, self)
        look = partial(continued, self._settings, rewind, drop=False)
        self._settings, self.length, has_later = team.from_root(look)
        self._team, self._committed = team, self.length
        self._rewind = rewind if has_later else None

    def write(self, comm: Comm, data: Any, at: Any, check: Callable[[], None]) -> None:
        """`check` may refuse the call on any rank."""
        if self.group is None and not self.is_closed:
            self._join(team_of(comm))
        with self._call("Writer.write"):
            self._check_open()
            self._settle(MOST_WAITING - 1)
            prepare = partial(self._prepare, data, at, check)
            (contents, fitted), need, is_alike = self._vote(_Need.STEPS, prepare)
            if need < _Need.PLAN and not is_alike:
                self._votes.same(lambda: facts_of(self._collect(data, at), self._settings))
            if need > _Need.PLAN or not (is_alike or need == _Need.PLAN):
                self._votes.agree(self._disagree)
            is_due = bool(self._flush_every and (self._writes + 1) % self._flush_every == 0)
            if need == _Need.PLAN:
                contents = self._votes.agree(lambda: contents or self._collect(data, at))
                self._plan_anew(contents, is_due)
            else:
                assert self._signature is not None and fitted is not None
                self._signature.advance(fitted)
                self._take(fitted, is_due, is_awaited=need == _Need.STEPS)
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
            self._ledger = activity.Ledger(self.path, team)
            team.before_finalize(_close_all)

    def _check_open(self) -> None:
        if self._error is not None:
            raise ValueError(
                f"the writer of {self.path} was closed by an error, and the file has "
                f"{self.length} steps"
            ) from self._error
        if self.is_closed:
            raise ValueError(f"the writer of {self.path} is closed{self._closed_by}")

    def _collect(self, data: Any, at: Any) -> Contents:
        dim = str(self._settings.append)
        contents = with_static_variables(collect(data, self._name, self._attrs), dim)
        return contents if at is None else at_step(contents, dim, step_coordinate(dim, at))

    def _prepare(
        self, data: Any, at: Any, check: Callable[[], None]
    ) -> tuple[tuple[Contents | None, Fitted | None], int, int]:
        """This rank's work in the vote of a write."""
        check()
        signature, contents, fitted = self._signature, None, None
        if signature is not None:
            coordinate = None if at is None else step_coordinate(str(self._settings.append), at)
            fitted = signature.fit_dict(data, coordinate)
        if fitted is None:
            contents = self._collect(data, at)
            if signature is not None:
                signature.check(contents)
            count = count_steps(contents, self._settings)
            if signature is None or (fitted := signature.fit(contents, count)) is None:
                return (contents, None), _Need.PLAN, 0
            signature.remember(data, self._name or "", contents, count, at is not None)
        warn(fitted.warnings)
        need = _Need.STEPS
        if self._gathering is not None and fitted.length == 1:
            self._gathering.offer(fitted.blocks)
            need = _Need.STEPS if self._is_time_to_commit() else _Need.GATHER
        elif self._queue is not None:
            fitted = fitted.detached()
        elif self._gathering is None:
            assert self._session is not None and self._session.stepper is not None
            self._check_file()
            self._session.stepper.pack(fitted.blocks, fitted.length)  # This spares a message.
        return (contents, fitted), need, fitted.fingerprint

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
            writer = _started.get((votes, number), self if number == self._number else None)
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

    def _take(self, fitted: Fitted, is_due: bool, *, is_awaited: bool) -> None:
        """Write or gather steps that all ranks have accepted."""
        if (gathering := self._gathering) is not None and fitted.length == 1:
            gathering.count += 1
            self.length += 1
            if is_due or is_awaited or gathering.count == gathering.capacity:
                self._write_gathered(is_due)
        else:
            self._write_gathered()
            self.length += fitted.length
            self._run(partial(self._append, fitted.blocks, fitted.length, is_due, self.length))

    def _write_gathered(self, is_due: bool = False) -> None:
        if (gathering := self._gathering) is not None and (count := gathering.count):
            blocks = gathering.take(for_good=self._queue is not None)
            self._run(partial(self._append, blocks, count, is_due, self.length))

    def _plan_anew(self, contents: Contents, is_due: bool) -> None:
        """Commit the session so far, so that a step which the next one refuses loses nothing."""
        facts = {"flush_every": self._flush_every, "background": self._in_background}
        self._votes.same(lambda: {"path": self.path, **facts})
        count = count_steps(contents, self._settings)
        if self._queue is not None and self.has_path and set(contents.items) == self._written_whole:
            own = self._votes.agree(partial(copied, contents))
            self._run(partial(self._store, own, self._settings, self.length + count))
            return self._count(count, self.length + count)
        self._commit_all(stay_open=False)
        self._votes.agree(self._check_start)
        make_way(self._votes, self.path, None if self._writes else self)
        if self._in_background and self._queue is None and background.is_possible(self._votes):
            self._queue, self._team = Queue(), self._votes.duplicate()
            self._duplicates.append(self._team)
        budget = Budget(math.inf, ROUND_BYTES if self._queue is None else math.inf)
        if self._rewind is not None:
            self._try_after_rewind(contents, budget)
        size = self._team.agree(self._size_before)
        session = Session(self._team, self._settings)
        session.begin(contents, budget, drain=is_due)
        self._session, self.has_path, _started[self._votes, self._number] = session, True, self
        _unstarted.pop(id(self), None)
        _overtake(self._settings)
        self.is_overtaken = False
        with self._fatal():
            ends = [j.placement.target[j.axis] for j in session.jobs.values() if j.axis is not None]
            self._count(count, max((int(new[-1]) + 1 for new in ends if len(new)), default=0))
            self._team.agree(partial(self._note_plan, contents, session, size))
            if session.stepper is None or is_due or self._team.most(self._wishes_commit):
                self._commit(self.length, stay_open=session.stepper is not None)
        return None

    def _check_start(self) -> None:
        SAVES.wait_for(self.path)
        if self.is_overtaken and self._writes:
            raise FileChangedError(f"{self.path} was replaced while its Writer was open")
        if self.is_overtaken and (self._settings.mode == "w" or self._rewind is not None):
            raise ValueError(
                f"{self.path} has been written since this Writer was made, and its first step "
                'would erase that; make the Writer afterwards, with mode="a" to keep the file'
            )

    def _size_before(self) -> int | None:
        """On rank 0: the size of the file that the next session adds to, if there is one."""
        self._check_file()
        found = None if self._team.rank else status(self.path, follow=True)
        return found.st_size if found and self._settings.updates else None

    def _note_plan(self, contents: Contents, session: Session, size: int | None) -> None:
        self._signature = Signature(contents, session, self._signature, self._queue is not None)
        self._watch(size is not None, size)
        is_whole = session.stepper is None and self._settings.duplicates is None
        self._written_whole = set(contents.items) if is_whole else None
        if session.stepper is not None and self._flush_every != 1:
            gathering = _Gathering(session.stepper)
            self._gathering = gathering if gathering.capacity >= _FEWEST_GATHERED else None
        if any(item.schema.dtype.kind in "OSUTV" for item in contents.items.values()):
            # h5py, which may have been imported just now, can store no text after its exit handler.
            atexit.unregister(_close_all)
            atexit.register(_close_all)

    def _try_after_rewind(self, contents: Contents, budget: Budget) -> None:
        """Drop the steps beyond ``rewind=``, once the new ones have been appended on trial."""
        mode = "a" if self._settings.first_step is None else "w"
        trial = Session(self._team, replace(self._settings, mode=mode, rewound=self.length))
        trial.begin(contents, budget)
        try:  # Rank 0 cuts the file back, so it is the last to let go.
            self._team.agree(lambda: trial.abandon() if self._team.rank else None)
        finally:
            self._team.agree(trial.abandon)
        self._drop_later_steps()

    def _drop_later_steps(self) -> None:
        if self._rewind is not None:
            with self._team.together(ends_with_collective=True):
                drop = partial(continued, self._settings, self._rewind, drop=True)
                self._settings, self.length, _ = self._team.from_root(drop)
            self._rewind, self._committed = None, self.length

    def _count(self, count: int, length: int) -> None:
        """After a write by a new plan: the next session continues what this one has written."""
        if (first := self._settings.first_step) is None:
            self.length = max(self.length, length)
            self._settings = replace(self._settings, mode="a", replaces=False)
        else:
            self.length += count
            self._settings = replace(self._settings, mode="x", first_step=first + count)

    def _store(self, contents: Contents, settings: Settings, length: int) -> None:
        self._session = Session(self._team, settings)
        self._session.begin(contents, None)
        self._commit(length, stay_open=False)

    def _append(self, blocks: Blocks, count: int, is_due: bool, length: int) -> None:
        session = self._session
        assert session is not None
        if self._queue is not None or self._gathering is not None:
            session.prepare(blocks, count, self._check_file)
        if session.append(
            blocks, count, drain=is_due, wish=lambda: is_due or self._wishes_commit()
        ):
            self._commit(length, stay_open=True)

    def _check_file(self) -> None:
        if self._witness is not None:
            self._witness.check()

    def _wishes_commit(self) -> bool:
        """Rank 0 watches the clock, the viewers and the file, and every rank its memory."""
        session = self._session
        assert session is not None and session.stepper is not None
        self._check_file()
        if session.stepper.kept_bytes > _MOST_KEPT:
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
            if (gathering := self._gathering) is not None and (count := gathering.count):
                self._append(gathering.take(for_good=False), count, False, self.length)
            elif self._session is not None and self._session.has_changes:
                self._team.agree(self._check_file)
            self._commit(self.length, stay_open=stay_open)
        if not stay_open:
            self.has_path, self._gathering = False, None
            if self._signature is not None:
                self._signature.retire()
            if self._witness is not None:
                self._witness.allow_changes()

    def _commit(self, length: int, *, stay_open: bool) -> None:
        if (session := self._session) is not None:
            has_changes, self._session = session.has_changes, session if stay_open else None
            session.commit(stay_open=stay_open)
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
        self.is_closed, self._signature, self._gathering = True, None, None
        _unstarted.pop(id(self), None)
        if _started.get(key := (self._votes, self._number)) is self:
            del _started[key]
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


@atexit.register
def _close_all() -> None:
    """Commit the writers that the program has not closed."""
    with interrupts.postponed():
        for writer in reversed(list(_started.values())):
            try:
                writer.close(alone=True)
            except Exception as error:
                background.fail_at_exit(f"{writer.path} has lost its last steps: {error}")
