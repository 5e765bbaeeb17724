"""One ``save`` or ``convert``: a session from its plan to its commit.

A loop of ``save(append=)`` would plan the same append again and again. So its session is *paused*
after the commit, without a lock, a descriptor or data. The next save resumes it as a `Writer` goes
on with its own, if the data fits its `Signature` and nobody has touched the file.
"""

from __future__ import annotations

import atexit
import enum
import os
import zlib
from contextlib import suppress
from typing import NamedTuple

from slabio.engine.collective.schedule import ROUND_BYTES
from slabio.engine.collective.write import Progress
from slabio.loading.catalogs import warn
from slabio.loading.digest import summary
from slabio.lru import LRU
from slabio.parallel.comm import Team
from slabio.saving import writers
from slabio.saving.inputs import Payload
from slabio.saving.jobs import Budget
from slabio.saving.options import Settings
from slabio.saving.session import Session
from slabio.saving.signature import Fitted, Signature
from slabio.saving.target import After
from slabio.saving.update import with_static_variables

_MOST_PAUSED, _MOST_VARIABLES, _MOST_STEP_BYTES = 8, 256, 8 * 2**20
"""A larger session would hold too many buffers and HDF5 objects while it is paused."""


class _Start(enum.IntEnum):
    """How a rank would begin a save. The greatest counts."""

    RESUME, PLAN, METER, MAKE_WAY = range(4)


class _Paused(NamedTuple):
    session: Session
    signature: Signature
    settings: str
    """Their summary, which does not change with the caller's dicts."""
    process: int

    def fit(self, team: Team, payload: Payload, settings: Settings) -> Fitted | None:
        is_own = team is self.session.team and self.process == os.getpid()
        if is_own and summary(vars(settings)) == self.settings:
            # The file may have been replaced, so only a new plan can tell whether they are wrong.
            with suppress(ValueError, TypeError, OverflowError):
                payload = with_static_variables(payload, settings.append)
                return self.signature.fit(payload, self.signature.count(payload))
        return None


_paused: LRU[str, _Paused] = LRU(_MOST_PAUSED, on_evict=lambda paused: paused.session.abandon())
"""By path. A save takes its session out while it uses it."""
atexit.register(_paused.clear)  # HDF5 would close its files through an interpreter that is gone.


def store(
    team: Team, payload: Payload, settings: Settings, progress: Progress | None = None
) -> None:
    """Write and commit one save. Collective."""
    if (start := _resume(team, payload, settings, progress)) != _Start.RESUME:
        if start == _Start.MAKE_WAY:
            writers.make_way(team, settings.path)
        budget = Budget(min(settings.round_bytes, ROUND_BYTES), ROUND_BYTES)
        session = Session(team, settings)
        session.begin(
            payload, budget if start == _Start.PLAN else None, progress=progress, drain=True
        )
        _commit(session, payload)
        if settings.losses is not None:
            settings.losses.gather(team, payload, session.jobs)
    writers.overtake(settings)


def _resume(team: Team, payload: Payload, settings: Settings, progress: Progress | None) -> int:
    """Append by the paused session of the path if all ranks can. Else tell how to begin."""
    paused = _paused.pop(settings.path)

    def choose() -> tuple[Fitted | None, int, int]:
        if writers.in_the_way(team, settings.path):
            return None, _Start.MAKE_WAY, 0
        if progress is not None or settings.losses is not None:
            return None, _Start.METER, 0
        if not paused or not (fitted := paused.fit(team, payload, settings)):
            return None, _Start.PLAN, 0
        return fitted, _Start.RESUME, fitted.fingerprint ^ zlib.crc32(paused.settings.encode())

    try:
        fitted, start, is_alike = team.vote(choose)
        if start or not (is_alike and paused and fitted and paused.session.resume()):
            return max(start, _Start.PLAN)
        paused.signature.advance(fitted)
        (stepper,), messages = paused.session.steppers, fitted.warnings
        paused.session.append(stepper, fitted.steps, drain=True, check=lambda: warn(messages))
        if paused.session.commit(After.PAUSE):
            _paused.put(settings.path, paused)
            paused = None
        return start
    finally:
        if paused is not None:
            paused.session.abandon()


def _commit(session: Session, payload: Payload) -> None:
    """Commit a new session, and pause it if it is a small append."""
    settings, stepper = session.settings, session.stepper
    if (
        not stepper
        or stepper.slab_bytes > _MOST_STEP_BYTES
        or len(stepper.tracks) > _MOST_VARIABLES
    ):
        session.commit(After.CLOSE)
    elif session.commit(After.PAUSE):
        try:
            dim = str(settings.append)
            signature = Signature(with_static_variables(payload, dim), session, dim)
            paused = _Paused(session, signature, summary(vars(settings)), os.getpid())
            _paused.put(settings.path, paused)
        except MemoryError:  # The save is committed, so it must not fail any more.
            session.abandon()
