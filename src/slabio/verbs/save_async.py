"""Saving while the caller goes on."""

from __future__ import annotations

import atexit
import os
from concurrent.futures import Future
from functools import partial
from typing import Any

from slabio import activity
from slabio.construct import with_distarrays
from slabio.loading.paths import PathLike
from slabio.parallel.comm import Team, team_of
from slabio.saving import background
from slabio.saving.background import MOST_WAITING, SAVES
from slabio.saving.driver import store
from slabio.saving.inputs import Payload, collect, copied
from slabio.saving.options import Settings
from slabio.saving.writers import make_way
from slabio.verbs.save import check_communicators, communicator_of

_unseen_errors: dict[Future[None], str] = {}
"""The failed saves whose `wait` nobody has called, each with its path."""
os.register_at_fork(after_in_child=_unseen_errors.clear)


class PendingSave:
    """A save that `save_async` has begun. Its methods are not collective."""

    def __init__(self, future: Future[None], path: str) -> None:
        self._future, self._path, self._is_awaited = future, path, False
        future.add_done_callback(self._note_error)

    def __repr__(self) -> str:
        return f"<{'finished' if self.done() else 'running'} save of {self._path}>"

    def done(self) -> bool:
        """Whether the save has ended on this rank, with or without an error."""
        return self._future.done()

    def wait(self) -> None:
        """Wait for the end of the save, and raise its error, which every rank gets."""
        self._is_awaited = True
        try:
            self._future.result()
        finally:
            _unseen_errors.pop(self._future, None)

    def _note_error(self, future: Future[None]) -> None:
        if future.exception() is not None and not self._is_awaited:
            _unseen_errors[future] = self._path


def save_async(data: Any, path: PathLike, name: str | None = None, **options: Any) -> PendingSave:
    """Copy the data, and `save` it in the background. Collective.

    Saves happen in the order of their calls. At most two are unfinished at a time: a third call
    first waits for the oldest. The process waits for all of them before it exits. Lazy xarray and
    dask objects are not copied, but computed in the background.

    Parameters
    ----------
    data, path, name, **options
        As for `save`.

    Returns
    -------
    handle
        ``handle.done()`` tells whether the save has ended. ``handle.wait()`` waits for that and
        raises the save's error. An error for which nobody has waited is logged at exit, and makes
        the exit status 1.

    Examples
    --------
    >>> state = np.zeros(4)
    >>> checkpoint = slabio.save_async(state, "checkpoint.h5", "state")
    >>> state += 1
    >>> checkpoint.wait()
    >>> slabio.load("checkpoint.h5").local
    array([0., 0., 0., 0.])
    """
    comm, attrs = options.pop("comm", None), options.pop("attrs", None)
    data = with_distarrays(data, comm)
    communicator = communicator_of(data, comm)

    def check() -> tuple[Payload, Settings]:
        check_communicators(data, comm, communicator)
        settings = Settings.given(path, **options)
        SAVES.shorten(MOST_WAITING - 1)
        return copied(collect(data, name, attrs)), settings

    team = team_of(communicator)
    with team.together():
        payload, settings = team.agree(check)
        make_way(team, settings.path)
        if background.is_possible(team):
            team.before_finalize(_finish_all)
            task = partial(_save, team.duplicate(), payload, settings, is_duplicate=True)
            return PendingSave(SAVES.add(settings.path, task), settings.path)
    future: Future[None] = Future()
    try:
        _save(team, payload, settings, is_duplicate=False)
        future.set_result(None)
    except Exception as error:
        future.set_exception(error)
    return PendingSave(future, settings.path)


def _save(team: Team, payload: Payload, settings: Settings, *, is_duplicate: bool) -> None:
    try:
        with activity.call("save_async", settings.path, team), team.together():
            store(team, payload, settings)
    finally:
        if is_duplicate:
            team.free()


@atexit.register
def _finish_all() -> None:
    SAVES.shorten(0)
    while _unseen_errors:
        future, path = _unseen_errors.popitem()
        background.fail_at_exit(f"the save of {path} has failed: {future.exception()!r}")
