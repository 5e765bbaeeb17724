"""The open writers of this process, and how other calls on their paths get along with them.

A `Writer` holds the lock of its path between its calls. A save of that path in the same process
would wait for the lock for ever, so it first has the writer commit and let go.
"""

from __future__ import annotations

import atexit
import weakref
from typing import TYPE_CHECKING

from slabio.parallel import interrupts
from slabio.parallel.comm import Team
from slabio.saving.background import fail_at_exit, overlap
from slabio.saving.options import Settings

if TYPE_CHECKING:
    from slabio.saving.append import Appender

unstarted: weakref.WeakValueDictionary[int, Appender] = weakref.WeakValueDictionary()
started: dict[tuple[Team, int], Appender] = {}
"""The open writers that have been given steps, by their communicator and their path's number."""


def make_way(team: Team, path: str, new: Appender | None = None) -> None:
    """Have this process's writers of `path` commit and let go of it. Collective.

    They go on afterwards, unless the file was replaced. A `new` writer closes that of its path.
    """
    found, most, _ = team.vote(lambda: (own := in_the_way(team, path, new), len(own), 0))
    if most:
        team.same(lambda: {"the open writers": [writer.path for writer in found]})
        for writer in found:
            writer.let_go(for_good=new is not None and writer.is_at(path))


def in_the_way(team: Team, path: str, new: Appender | None = None) -> list[Appender]:
    """Return the writers that hold the lock of `path`, or that the writer `new` supersedes."""
    found = [
        writer
        for writer in list(started.values())
        if writer is not new and not writer.is_inherited
        if (writer.has_path and overlap(writer.path, path)) or (new and writer.is_at(path))
    ]
    if any(writer.group != team.group for writer in found):
        raise ValueError(f"{path} has an open Writer on other ranks than this call; close it first")
    return found


def overtake(settings: Settings) -> None:
    """After a write, mark the writers of its path that have not begun, or whose file is gone."""
    path, waiting = settings.path, filter(None, (ref() for ref in unstarted.valuerefs()))
    for writer in [*waiting, *(() if settings.updates else started.values())]:
        if writer.is_at(path) or path.startswith(f"{writer.path}/"):
            writer.is_overtaken = True


@atexit.register
def close_all() -> None:
    """Commit the writers that the program has not closed."""
    with interrupts.postponed():
        for writer in reversed(list(started.values())):
            try:
                writer.close(alone=True)
            except Exception as error:
                fail_at_exit(f"{writer.path} has lost its last steps: {error}")
