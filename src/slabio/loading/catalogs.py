"""Opening a source collectively: from a request to the same catalog on every rank."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from slabio.engine.commit.lineage import Stamp
from slabio.engine.commit.recovery import settled
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.probing import is_file
from slabio.errors import user_stacklevel
from slabio.file_formats.base import Catalog, Survey, finish_alone
from slabio.file_formats.conventions import data_variables
from slabio.geometry.grid import even_edges
from slabio.loading import many
from slabio.loading.digest import summary
from slabio.loading.following import followed
from slabio.loading.locations import is_local
from slabio.loading.request import Request
from slabio.parallel.comm import Steps
from slabio.views.cast import applicable, cast


def agree_on(steps: Steps, make: Callable[[], Request], **others: Any) -> Request:
    """Make the request, and check that it and `others` are the same on all ranks. Collective."""
    request = steps.agree(make)
    if steps.size > 1:
        steps.same(partial(_facts, request, others))
    return request


def _facts(request: Request, others: Mapping[str, Any]) -> dict[str, str]:
    """Summarise a request that several ranks make."""
    for path in [request.source] if isinstance(request.source, str) else request.source:
        if isinstance(path, OpenFileName):
            raise TypeError(
                f"{path} is an open file, which ranks cannot share; pass its path or URL, or "
                "comm=slabio.SELF"
            )
    return {key: summary(value) for key, value in {**vars(request), **others}.items()}


def open_catalog(steps: Steps, request: Request, *, follow: bool = False) -> Catalog:
    """Return the source's catalog, joined, decoded and cast as requested. Collective.

    With `follow`, the variables of a single local file stay readable while it grows.
    """
    found, origin = steps.from_root(partial(_start, request))
    if isinstance(found, list):
        # Each rank builds this survey itself, because the request may hold a function that cannot
        # be pickled.
        catalog = finish_together(steps, many.Files(request, found))
    else:
        single = finish_together(steps, found)
        catalog = steps.agree(partial(_interpret, request, single))
        # Sources travel between ranks, and an option that is a function may not pickle.
        follows = follow and not any(map(callable, request.options.values()))
        if follows and origin is not None and single is found and catalog.plain is None:
            inspect = partial(_inspect_again, replace(request, order=None), origin[0])
            catalog = followed(catalog, *origin, inspect)
    if catalog.warnings:
        # A filter may turn warnings into errors on some ranks only.
        steps.agree(partial(warn, catalog.warnings))
    return catalog


def warn(messages: Iterable[str]) -> None:
    """Issue each distinct message as a warning that points at the user's call."""
    for message in dict.fromkeys(messages):
        warnings.warn(message, UserWarning, stacklevel=user_stacklevel())


def _start(request: Request) -> tuple[list[str] | Catalog | Survey, tuple[str, Stamp] | None]:
    """Return the paths to join, or else the result of inspecting the single file.

    A local file's result comes with its path and its stamp.
    """
    paths = request.paths()
    paths = paths if isinstance(paths, list) else [paths]
    if request.joins or len(paths) > 1:
        return paths, None
    path = paths[0]
    if not is_local(path):
        return request.inspect(path), None

    def look() -> tuple[Catalog | Survey, tuple[str, Stamp] | None]:
        origin = (path, Stamp.of(path)) if is_file(path) else None
        return request.inspect_once(path), origin

    return settled(path, look)


def _inspect_again(request: Request, path: str) -> Catalog:
    return _interpret(request, finish_alone(request.inspect_once(path)))


def _needs_a_join(what: str) -> ValueError:
    return ValueError(
        f"{what}; pass concat= to join them along an existing dimension, or stack= to add a new one"
    )


def finish_together(steps: Steps, found: Catalog | Survey) -> Catalog:
    """Run a survey, with its parts divided among the ranks, until it gives a catalog.

    Collective.
    """
    while isinstance(found, Survey):
        shares = steps.from_all(partial(_scan_share, found, steps.rank, steps.size))
        found = steps.agree(partial(found.finish, [item for share in shares for item in share]))
    return found


def _scan_share(survey: Survey, rank: int, ranks: int) -> list[Any]:
    parts = survey.parts
    start, stop = even_edges(len(parts), ranks)[rank : rank + 2]
    return survey.scan_all(parts[start:stop])


def _interpret(request: Request, catalog: Catalog) -> Catalog:
    """Resolve a wildcard in the name, and decode and cast the variables of a single file."""
    variables: Mapping[str, Any] = catalog.variables
    if matches := request.wildcard_matches(catalog):
        if len(matches) > 1:
            raise _needs_a_join(
                f"{request.name!r} matches {len(matches)} variables of {request.label}"
            )
        variables = {**variables, str(request.name): variables[matches[0]]}
    data = {request.name} if request.name in variables else set(data_variables(catalog))

    def interpreted(name: str, source: Any, is_data: bool) -> Any:
        what = f"{request.label}: {name}"
        source = request.decoded(source, what, is_data=is_data)
        dtype = applicable(request.dtype, source.schema.dtype, len(data))
        return cast(source, dtype, what) if is_data else source

    return replace(
        catalog,
        variables={name: interpreted(name, s, name in data) for name, s in variables.items()},
        plain=catalog.plain and interpreted("data", catalog.plain, True),
    )
