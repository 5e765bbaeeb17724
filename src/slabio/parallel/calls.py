"""The frame around a public collective call that concerns a file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slabio import activity
from slabio.parallel.comm import Comm, Steps, steps_of


@contextmanager
def collective_call(name: str, path: Any, comm: Comm) -> Iterator[Steps]:
    """Yield the steps of a call that is logged, and that all ranks leave alike.

    The first use of a communicator already waits for every rank, so it belongs to the call.
    """
    with activity.call(name, path, comm):
        steps = steps_of(comm)
        with steps.together():
            yield steps
