"""Opening a source collectively: from a request to the same catalog on every rank."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from slabio.cf.casts import applicable
from slabio.cf.references import data_variables
from slabio.engine.commit.recovery import settled
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.files import FileVersion, file_changed, is_file
from slabio.errors import FileChangedError, naming, user_stacklevel
from slabio.file_formats.base import Catalog, Survey, finish_alone
from slabio.geometry.grid import even_edges
from slabio.geometry.index import whole
from slabio.geometry.selection import Selection
from slabio.loading.choice import Choice, nothing_left
from slabio.loading.digest import summary
from slabio.loading.paths import is_local
from slabio.loading.request import Parts, Request, find_variable
from slabio.parallel.comm import Team
from slabio.structs import replace
from slabio.views.decoded import cast
from slabio.views.labelled import Labelled, selected
from slabio.views.ragged import with_samples

T = TypeVar("T")
_Origin: TypeAlias = tuple[str, FileVersion] | None
"""The path of a single local file that is to be followed, and its version when it was inspected."""

_PAUSES = (0, *(2**n / 250 for n in range(9)))
"""The seconds to wait before each retry of a load. They grow, so that a burst of saves can end."""


def agree_on(team: Team, make: Callable[[], Request], **others: Any) -> Request:
    """Make the request, and check that it and `others` are the same on all ranks. Collective."""
    request = team.agree(make)
    if team.size > 1:
        team.same(partial(_facts, request, others))
    return request


def _facts(request: Request, others: Mapping[str, Any]) -> dict[str, str]:
    """Summarise a request that several ranks make."""
    for path in [request.source] if isinstance(request.source, str) else request.source:
        if isinstance(path, OpenFileName):
            raise TypeError(
                f"{path} is an open file, which ranks cannot share; pass its path or URL, or "
                "comm=slabio.SELF"
            )
    facts = {**vars(request), "choice": None, **vars(request.choice), **others}
    return {key: summary(value) for key, value in facts.items()}


def open_catalog(
    team: Team, request: Request, *, follow: bool = False, parts: Parts = None
) -> Catalog:
    """Return the source's catalog, joined, decoded and cast as requested. Collective.

    With `follow`, the variables of a single local file stay readable while it grows. With `parts`,
    the catalog of a single file may hold only those, and `including` adds others.
    """
    # Catalogs travel between processes, and an option that is a function may not pickle.
    can_travel = not any(map(callable, request.options.values()))
    # What dtype= and masks do to a variable depends on whether another has it as a coordinate.
    needs_all = request.dtype is not None or request.masks or request.choice
    if request.name is not None or needs_all or not can_travel:
        parts = None
    found, origin = team.from_root(partial(_start, request, parts, follow))
    if isinstance(found, list):
        from slabio.loading import many  # A single file needs none of the code that joins.

        # Each rank builds this survey itself, since ``order=`` may be a function.
        catalog = replace(finish_together(team, many.Files(request, found)), more=None)
    else:
        request = replace(request, order=None) if request.order else request
        single = finish_together(team, found)
        catalog = team.agree(partial(_interpret, request, single, parts is not None))
        is_cheap = isinstance(found, Catalog) and catalog.plain is None
        if can_travel and is_cheap and origin is not None:
            from slabio.loading.following import followed

            catalog = followed(catalog, *origin, partial(_inspect_again, request, origin[0]))
    if catalog.warnings:
        # A filter may turn warnings into errors on some ranks only.
        team.agree(partial(warn, catalog.warnings))
    if request.choice.sel or request.choice.points:
        return team.from_root(partial(_chosen_cells, request, catalog))
    return catalog


def _chosen_cells(request: Request, catalog: Catalog) -> Catalog:
    with naming_errors(request.label):
        if request.name is not None:
            find_variable(catalog, request.name, request.label)
            with suppress(KeyError):
                return request.choice.cells_of(catalog, request.name)
            # The variable may not list the coordinate that is meant.
            catalog = _with_the_rest(replace(request, choice=Choice()), catalog)
        return request.choice.cells_of(catalog, request.name)


def _with_the_rest(request: Request, catalog: Catalog) -> Catalog:
    """Add the source's other variables to the catalog of one, if they open. Not collective."""
    if request.name is not None:
        with suppress(KeyError, OSError, ValueError):
            rest = open_catalog(Team(), replace(request, name=None, dtype=None))
            return replace(catalog, variables={**rest.variables, **catalog.variables})
    return catalog


def including(catalog: Catalog, parts: Parts, path: str) -> Catalog:
    """Return `Catalog.including`, and issue the warnings about what is new. Not collective.

    If the file has grown, new variables end where the coordinates that the catalog has do.
    """
    found, known = catalog.including(parts), catalog.variables
    if found is catalog:
        return catalog
    variables = dict(found.variables)
    for name in variables.keys() - known.keys():
        schema = variables[name].schema
        coords = [known[coord].schema for coord in schema.coords if coord in known]
        ends = {dim: n for coord in coords for dim, n in zip(coord.dims, coord.shape, strict=True)}
        if (shape := tuple(map(ends.get, schema.dims, schema.shape))) != schema.shape:
            if any(map(int.__gt__, shape, schema.shape)):
                raise file_changed(path)
            variables[name] = selected(
                variables[name], Selection(whole(shape), (True,) * len(shape))
            )
    warn(found.warnings[len(set(catalog.warnings)) :])
    return replace(found, variables=variables)


def read_latest(
    team: Team, request: Request, select: Any, read: Callable[[Callable[[], Labelled]], T]
) -> T:
    """Open the source and read from it, retrying if the file changes in between. Collective.

    `read` is called with a function that returns the selected variable. A running simulation may
    replace or extend the file after it was opened; then it is opened and read again.
    """

    def choose(catalog: Catalog) -> Labelled:
        if request.choice.names:
            raise TypeError("name must be a str; slabio.open takes several, and has a load method")
        with naming_errors(request.label):
            found = find_variable(catalog, request.name, request.label)
            variable = Labelled.of(catalog, *found)
            if isinstance(select, Mapping) and select.keys() - set(found[1].schema.dims):
                # The steps of a ragged variable are told by another, which counts their samples.
                near = _with_the_rest(request, catalog).variables
                return variable.select(with_samples(select, near, found[0]))
            return variable.select(select)

    def attempt(follow: bool) -> T:
        return read(partial(choose, open_catalog(team, request, follow=follow)))

    for pause in _PAUSES:
        with suppress(FileChangedError):
            return attempt(follow=pause > 0)  # Few files change, so the first attempt goes without.
        team.agree(partial(time.sleep, pause))
    return attempt(follow=True)


@contextmanager
def naming_errors(path: str) -> Iterator[None]:
    """Put the path in front of the message of an error about a name, a selection or a split."""
    try:
        yield
    except (IndexError, KeyError, ValueError) as error:
        raise naming(path, error) from None


def warn(messages: Iterable[str]) -> None:
    """Issue each distinct message as a warning that points at the user's call."""
    for message in dict.fromkeys(messages):
        warnings.warn(message, UserWarning, stacklevel=user_stacklevel())


def _start(
    request: Request, parts: Parts, follow: bool
) -> tuple[list[str] | Catalog | Survey, _Origin]:
    """Return the paths to join, or else the result of inspecting the single file."""
    paths = request.paths()
    paths = paths if isinstance(paths, list) else [paths]
    if request.joins or len(paths) > 1:
        return paths, None
    if not is_local(path := paths[0]):
        return request.inspect_once(path, parts=parts), None

    def look() -> tuple[Catalog | Survey, _Origin]:
        origin = (path, FileVersion.of(path)) if follow and is_file(path) else None
        return request.inspect_once(path, parts=parts), origin

    return settled(path, look)


def _inspect_again(request: Request, path: str, parts: Parts) -> Catalog:
    return _interpret(request, finish_alone(request.inspect_once(path, parts=parts)))


def _interpret_more(request: Request, more: Callable[[Parts], Catalog], parts: Parts) -> Catalog:
    return _interpret(request, more(parts))


def finish_together(team: Team, found: Catalog | Survey) -> Catalog:
    """Run a survey, with its parts divided among the ranks, until it gives a catalog."""
    while isinstance(found, Survey):
        found = team.agree(partial(found.finish, scan_together(team, found, found.parts)))
    return found


def scan_together(team: Team, survey: Survey, parts: Sequence[Any]) -> list[Any]:
    """Divide some parts of a survey among the ranks, and give every rank all results."""
    start, stop = even_edges(len(parts), team.size)[team.rank : team.rank + 2]
    shares = team.from_all(partial(survey.scan_all, parts[start:stop]))
    return [result for share in shares for result in share]


def _interpret(request: Request, catalog: Catalog, is_lazy: bool = True) -> Catalog:
    """Choose, decode and cast the variables of a single file. Only a lazy result has `more`."""
    if request.choice.names or request.choice.drop:
        request.choice.check_names([*catalog.variables, *catalog.unreadable], request.label)
        catalog = request.choice.variables_of(catalog)
        if not (catalog.variables or catalog.unreadable):
            raise nothing_left(request.label)
    variables: Mapping[str, Any] = catalog.variables
    if matches := request.wildcard_matches(catalog):
        if len(matches) > 1:
            from slabio.loading.many import needs_a_join

            raise needs_a_join(
                f"{request.name!r} matches {len(matches)} variables of {request.label}"
            )
        variables = {**variables, str(request.name): variables[matches[0]]}
    data, label = set[str | None](), request.label
    if request.dtype is not None or request.masks:  # Nothing else treats data and labels apart.
        data = {request.name} if request.name in variables else {*data_variables(catalog)}

    def interpreted(name: str, source: Any, is_data: bool) -> Any:
        source = request.decoded(source, what := f"{label}: {name}", is_data=is_data)
        if not is_data:
            return source
        return cast(source, applicable(request.dtype, source.schema.dtype, len(data)), what)

    return replace(
        catalog,
        variables={name: interpreted(name, s, name in data) for name, s in variables.items()},
        plain=catalog.plain and interpreted("data", catalog.plain, True),
        more=partial(_interpret_more, request, catalog.more) if is_lazy and catalog.more else None,
    )
