"""One save: a `Session` with one write, on which ``save`` and ``convert`` rest.

Programs append in a loop, and inspecting and planning would be most of each call. So after a small
append the session is only paused, if the format allows it. It then holds no lock, descriptor or
data. The next append to the path resumes it if its steps are like the last and nobody has touched
the file, and otherwise begins from nothing.
"""

from __future__ import annotations

import atexit
import enum
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass

from slabio.engine.collective.routing import ROUND_BYTES
from slabio.loading.catalogs import warn
from slabio.loading.digest import summary
from slabio.parallel.comm import Steps
from slabio.saving.bulk import Progress
from slabio.saving.items import Contents
from slabio.saving.repeating import Form, Pattern, Steady
from slabio.saving.session import Session
from slabio.saving.settings import Settings
from slabio.saving.stepwise import Budget
from slabio.saving.updates import with_static_variables

_MOST_PAUSED = 8
_MOST_BYTES, _MOST_VARIABLES = 8 * 2**20, 256
"""Of a step on one rank. A larger session would hold too many buffers and HDF5 objects."""


class _Way(enum.IntEnum):
    """How a rank wants to write. The greatest counts."""

    RESUMED, PLANNED, METERED = range(3)


@dataclass(frozen=True)
class _Paused:
    session: Session
    settings: str
    """Their summary, which does not change with the caller's dicts."""
    form: Form
    pattern: Pattern


_paused: dict[str, _Paused] = {}
"""By path, the oldest first. A save takes its session out while it uses it."""
_turn = threading.Lock()


def store(
    steps: Steps, contents: Contents, settings: Settings, progress: Progress | None = None
) -> None:
    paused = _paused.pop(settings.path, None)

    def choose() -> tuple[Steady | None, int, int]:
        if progress is not None or settings.losses is not None:
            return None, _Way.METERED, 0
        if paused is None or (steady := _follow(paused, steps, contents, settings)) is None:
            return None, _Way.PLANNED, 0
        return steady, _Way.RESUMED, steady.fingerprint ^ zlib.crc32(paused.settings.encode())

    try:
        steady, way, is_alike = steps.vote(choose)
        if way == _Way.RESUMED and is_alike and paused and steady and paused.session.resume():
            paused.session.prepare(steady.blocks, steady.length, lambda: warn(steady.warnings))
            paused.pattern.advance(steady)
            paused.session.append(steady.blocks, steady.length, drain=True)
            if paused.session.commit_and_pause():
                _keep(paused)
                paused = None
            return
    finally:
        if paused is not None:
            paused.session.abandon()
    session = Session(steps, settings)
    budget = (
        None if way == _Way.METERED else Budget(min(settings.round_bytes, ROUND_BYTES), ROUND_BYTES)
    )
    session.begin(contents, budget, progress=progress, drain=True)
    stepper = session.stepper
    if stepper is None or stepper.slab_bytes > _MOST_BYTES or len(stepper.tracks) > _MOST_VARIABLES:
        session.commit()
    elif session.commit_and_pause():
        _remember(session, contents)
    if settings.losses is not None:
        settings.losses.gather(steps, contents, session.jobs)


def _follow(paused: _Paused, steps: Steps, contents: Contents, settings: Settings) -> Steady | None:
    """The steps, ready for the paused session. None if they need a plan of their own."""
    if steps is paused.session.steps and summary(vars(settings)) == paused.settings:
        # The file may have been replaced, so only a new plan can tell whether they are wrong.
        with suppress(ValueError, TypeError, OverflowError):
            contents = with_static_variables(contents, settings.append)
            return paused.pattern.follow(contents, paused.form.check(contents))
    return None


def _remember(session: Session, contents: Contents) -> None:
    settings = session.settings
    # The save is committed, so it must not fail any more.
    with suppress(MemoryError):
        contents = with_static_variables(contents, settings.append)
        form = Form(contents, str(settings.append), settings.path)
        return _keep(_Paused(session, summary(vars(settings)), form, Pattern(contents, session)))
    session.abandon()


def _keep(paused: _Paused) -> None:
    with _turn:
        dropped = [_paused.pop(paused.session.settings.path, None)]
        _paused[paused.session.settings.path] = paused
        dropped += [_paused.pop(path, None) for path in list(_paused)[:-_MOST_PAUSED]]
    for other in filter(None, dropped):
        other.session.abandon()


@atexit.register
def _forget_all() -> None:
    """HDF5 would otherwise close its files through an interpreter that is gone."""
    while _paused:
        _paused.popitem()[1].session.abandon()
