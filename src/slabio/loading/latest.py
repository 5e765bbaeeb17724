"""Reading a variable of a file that another process may be changing."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from slabio.errors import FileChangedError
from slabio.file_formats.base import Catalog
from slabio.loading.catalogs import open_catalog
from slabio.loading.request import Request, find_variable
from slabio.parallel.comm import Steps
from slabio.views.labelled import Labelled

T = TypeVar("T")

_PAUSES = (0, *(2**n / 250 for n in range(9)))
"""The seconds to wait before each retry. They grow, so that a burst of saves can end."""


def read_latest(
    steps: Steps, request: Request, select: Any, read: Callable[[Callable[[], Labelled]], T]
) -> T:
    """Open the source and read from it, retrying if the file changes in between. Collective.

    `read` is called with a function that returns the selected variable. A running simulation may
    replace or extend the file after it was opened; then both steps are repeated.
    """

    def choose(catalog: Catalog) -> Labelled:
        found = find_variable(catalog, request.name, request.label)
        return Labelled.of(catalog, *found).select(select)

    def attempt() -> T:
        return read(partial(choose, open_catalog(steps, request, follow=True)))

    for pause in _PAUSES:
        with suppress(FileChangedError):
            return attempt()
        steps.agree(partial(time.sleep, pause))
    return attempt()
