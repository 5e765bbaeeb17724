"""What lies behind a `Writer`: sessions that follow one another, and when to commit them.

Every call begins with one vote. In it each rank checks and converts its data, so a step that cannot
be stored is refused before any of it is written. The vote also tells the ranks whether the current
plan still serves, and whether one of them is leaving because of an exception.
"""

from __future__ import annotations

import enum
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from slabio import activity
from slabio.engine.collective.routing import ROUND_BYTES
from slabio.engine.collective.stepping import Blocks
from slabio.loading.catalogs import warn
from slabio.parallel import interrupts
from slabio.parallel.comm import Steps
from slabio.saving.background import MOST_WAITING, Queue, can_work_in_background
from slabio.saving.gathering import Gathering
from slabio.saving.items import Contents, copied
from slabio.saving.repeating import Form, Pattern, Steady
from slabio.saving.session import Session, facts_of
from slabio.saving.settings import Settings
from slabio.saving.stepwise import Budget

COMMIT_SECONDS = 2.0
LEAVING_SECONDS = 10.0
"""How long a rank that leaves by an exception waits for the others."""
_MOST_KEPT = 2**28
"""The bytes of steps that a rank keeps back for unfinished chunks, before it asks for a commit."""
_VIEWED_BYTES_A_SECOND = 2**26
"""A commit that would have to copy a file for a viewer is put off in proportion to its size."""


class _Need(enum.IntEnum):
    """What a rank asks for in a vote. The greatest counts."""

    GATHER, STEPS, PLAN, FLUSH, CLOSE, LEAVE = range(6)


class Appender:
    """All methods are collective. `length` is the number of steps, and `error` a fatal one."""

    def __init__(
        self,
        steps: Steps,
        settings: Settings,
        length: int,
        flush_every: int | None,
        background: bool,
    ) -> None:
        self.length, self._settings, self._flush_every = length, settings, flush_every
        self.error: BaseException | None = None
        self.is_closed = False
        self._votes = self._steps = steps.duplicate()
        self._votes.same(lambda: {"flush_every": flush_every, "background": background})
        self._queue = Queue() if background and can_work_in_background(self._votes) else None
        if self._queue is not None:
            self._steps = steps.duplicate()
        self._ledger = activity.Ledger(settings.path, steps)
        self._session: Session | None = None
        self._form: Form | None = None
        self._pattern: Pattern | None = None
        self._gathering: Gathering | None = None
        self._written_whole: set[str] | None = None
        """The items of the last write, if no `Stepper` could take them, as in a series of files."""
        self._writes = 0
        self._committed, self._commit_time = length, time.monotonic()
        self._has_failed_in_background = False

    def write(self, collect: Callable[[], Contents]) -> None:
        with self._call("Writer.write"):
            self._settle(MOST_WAITING - 1)
            prepare = partial(self._prepare, collect)
            (contents, form, count, steady), need, is_alike = self._votes.vote(prepare)
            if need > _Need.PLAN:
                self._answer(_Need.STEPS, need, is_alike=False)
            if need < _Need.PLAN and not is_alike:
                self._votes.same(partial(facts_of, contents, self._settings))
                self._votes.agree(self._disagree)
            is_due = bool(self._flush_every and (self._writes + 1) % self._flush_every == 0)
            if need == _Need.PLAN:
                self._plan_anew(contents, count, is_due)
            else:
                assert self._pattern is not None and steady is not None
                self._pattern.advance(steady)
                self._take(steady, is_due, is_awaited=need == _Need.STEPS)
            self._form, self._writes = form, self._writes + 1

    def flush(self) -> None:
        with self._call("Writer.flush"):
            self._answer(_Need.FLUSH, *self._vote(_Need.FLUSH))
            self._commit_all(stay_open=True)

    def close(self) -> None:
        with self._call("Writer.close"):
            self._answer(_Need.CLOSE, *self._vote(_Need.CLOSE))
            self._finish()

    def leave(self) -> None:
        """Commit and close if all ranks turn up in time, and else give up what is not committed."""
        with self._call("Writer.close"), self._fatal():
            while True:
                try:
                    with self._votes.within(LEAVING_SECONDS):
                        self._vote(_Need.LEAVE)
                    break
                except Exception as error:
                    # Another rank's step may have been refused in this very vote.
                    if not self._votes.is_agreed(error):
                        raise
            self._follow_leaver()

    def _prepare(
        self, collect: Callable[[], Contents]
    ) -> tuple[tuple[Contents, Form, int, Steady | None], int, int]:
        contents = collect()
        form = self._form or Form(contents, str(self._settings.append), self._settings.path)
        count = form.check(contents)
        gathering = self._gathering if count == 1 else None
        copy = self._queue is not None and gathering is None
        steady = self._pattern.follow(contents, count, copy=copy) if self._pattern else None
        if steady is None:
            return (contents, form, count, None), _Need.PLAN, 0
        warn(steady.warnings)
        if gathering is not None:
            gathering.offer(steady.blocks)
        elif self._packs_in_vote:
            assert self._session is not None and self._session.stepper is not None
            self._session.stepper.pack(steady.blocks, count)
        need = _Need.STEPS if gathering is None or self._is_time_to_commit() else _Need.GATHER
        return (contents, form, count, steady), need, steady.fingerprint

    @property
    def _packs_in_vote(self) -> bool:
        """Whether the write follows the vote directly, which then spares it a message."""
        return self._queue is None and self._gathering is None

    def _take(self, steady: Steady, is_due: bool, *, is_awaited: bool) -> None:
        """Write or gather steps that all ranks have accepted."""
        if (gathering := self._gathering) is not None and steady.length == 1:
            gathering.count += 1
            self.length += 1
            if is_due or is_awaited or gathering.count == gathering.capacity:
                self._write_gathered(is_due)
        else:
            self._write_gathered()
            self.length += steady.length
            self._run(partial(self._append, steady.blocks, steady.length, is_due, self.length))

    def _write_gathered(self, is_due: bool = False) -> None:
        if (gathering := self._gathering) is not None and (count := gathering.count):
            blocks = gathering.take(for_good=self._queue is not None)
            self._run(partial(self._append, blocks, count, is_due, self.length))

    def _vote(self, need: _Need) -> tuple[int, bool]:
        return self._votes.vote(lambda: (None, need, -need))[1:]

    def _answer(self, own: _Need, need: int, is_alike: bool) -> None:
        """Go along with a rank that leaves, and refuse calls that differ among the ranks."""
        if need == _Need.LEAVE:
            with self._fatal():
                self._follow_leaver()
            if own != _Need.CLOSE:
                raise RuntimeError(
                    f"{self._settings.path}: another rank has left the writer with an exception, "
                    f"so it was closed after {self.length} steps"
                )
        elif not is_alike:
            self._votes.agree(self._disagree)

    def _disagree(self) -> None:
        raise ValueError(
            f"{self._settings.path}: the ranks disagree on this call of the writer; every rank "
            "must make the same calls, with the same scalars and coordinates"
        )

    def _follow_leaver(self) -> None:
        # A rank that has given up on the vote is gone, although its vote may still have arrived.
        with self._votes.within(LEAVING_SECONDS):
            self._votes.agree(lambda: None)
        self._finish()

    def _plan_anew(self, contents: Contents, count: int, is_due: bool) -> None:
        """Commit the session so far, so that a step which the next one refuses loses nothing."""
        if self._queue is not None and set(contents.items) == self._written_whole:
            own = self._votes.agree(partial(copied, contents))
            self._run(partial(self._store, own, self._settings, self.length + count))
            self._count(count, self.length + count)
            return
        self._commit_all(stay_open=False)
        self._pattern = self._gathering = None
        session = Session(self._steps, self._settings)
        converted = ROUND_BYTES if self._queue is None else math.inf
        session.begin(contents, Budget(math.inf, converted), drain=is_due)
        self._session = session
        with self._fatal():
            ends = [j.placement.target[j.axis] for j in session.jobs.values() if j.axis is not None]
            self._count(count, max((int(new[-1]) + 1 for new in ends if len(new)), default=0))
            self._written_whole = set(contents.items) if session.stepper is None else None
            if session.stepper is not None:
                copies = self._queue is not None
                self._pattern = self._steps.agree(lambda: Pattern(contents, session, copies=copies))
                self._gathering = None if self._flush_every == 1 else Gathering.of(session.stepper)
            if session.stepper is None or is_due or self._steps.most(self._wishes_commit):
                self._commit(self.length, stay_open=session.stepper is not None)

    def _count(self, count: int, length: int) -> None:
        """After a write by a new plan: the next session continues what this one has written."""
        settings = self._settings
        if settings.first_step is None:
            self.length = max(self.length, length)
            self._settings = replace(settings, mode="a", replaces=False)
        else:
            self.length += count
            self._settings = replace(settings, first_step=settings.first_step + count)

    def _store(self, contents: Contents, settings: Settings, length: int) -> None:
        self._session = Session(self._steps, settings)
        self._session.begin(contents, None)
        self._commit(length, stay_open=False)

    def _append(self, blocks: Blocks, count: int, is_due: bool, length: int) -> None:
        session = self._session
        assert session is not None
        if not self._packs_in_vote:
            session.prepare(blocks, count)
        if session.append(blocks, count, drain=is_due, wish=self._wishes_commit) or is_due:
            self._commit(length, stay_open=True)

    def _wishes_commit(self) -> bool:
        """Rank 0 watches the clock and the viewers, and every rank its memory."""
        session = self._session
        assert session is not None and session.stepper is not None
        if session.stepper.kept_bytes > _MOST_KEPT:
            return True
        if not self._is_time_to_commit():
            return False
        if not session.commit_would_wait():
            return True
        with suppress(OSError):
            copying = os.path.getsize(self._settings.path) / _VIEWED_BYTES_A_SECOND
            return time.monotonic() - self._commit_time > 2 * COMMIT_SECONDS + copying
        return True

    def _is_time_to_commit(self) -> bool:
        is_timed = self._flush_every is None and not self._steps.rank
        return is_timed and time.monotonic() - self._commit_time >= COMMIT_SECONDS

    def _commit_all(self, *, stay_open: bool) -> None:
        """In the foreground, since at exit the interpreter runs no more background work."""
        self._settle(0)
        with self._fatal():
            if (gathering := self._gathering) is not None and (count := gathering.count):
                self._append(gathering.take(for_good=False), count, False, self.length)
            self._commit(self.length, stay_open=stay_open)

    def _commit(self, length: int, *, stay_open: bool) -> None:
        if (session := self._session) is not None:
            has_changes, self._session = session.has_changes, session if stay_open else None
            session.commit(stay_open=stay_open)
            if has_changes:
                self._ledger.report("commit", f"steps {self._committed} to {length - 1}")
                self._committed, self._commit_time = length, time.monotonic()

    def _run(self, task: Callable[[], None]) -> None:
        """Do work after which no step can be refused any more, in the background if asked."""
        if self._queue is None:
            with self._fatal():
                return task()

        def unless_failed() -> None:
            if not self._has_failed_in_background:
                self._has_failed_in_background = True
                with self._ledger.during("Writer.write"), self._steps.together(ends_with_step=True):
                    task()
                self._has_failed_in_background = False

        self._queue.add(self._settings.path, unless_failed)
        return None

    def _settle(self, unfinished: int) -> None:
        """Wait for background work. Its errors show in the same call on every rank."""
        if self._queue is not None:
            with self._fatal(), activity.phase("waiting"):
                for future in self._queue.shorten(unfinished):
                    future.result()

    def _finish(self) -> None:
        if not self.is_closed:
            self._commit_all(stay_open=False)
            self._release()
            for steps in dict.fromkeys([self._votes, self._steps]):
                steps.free()

    def _release(self) -> None:
        self.is_closed, self._pattern, self._gathering = True, None, None
        if self._queue is not None:
            self._queue.close()

    @contextmanager
    def _call(self, name: str) -> Iterator[None]:
        with interrupts.postponed(), self._ledger.during(name):
            yield

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        """An error in this block closes the writer, and leaves the file as last committed."""
        try:
            yield
        except BaseException as error:
            if not self.is_closed:
                self._release()
                self.error, self.length = error, self._committed
                if self._session is not None:
                    self._session.abandon()
            raise
