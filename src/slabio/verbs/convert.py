"""`convert`: streaming variables from any source into any format."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from slabio.cf.casts import applicable, parse_dtype
from slabio.cf.packing import PACKING
from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef, is_file
from slabio.file_formats import registry
from slabio.file_formats.base import Ability, Catalog, Format
from slabio.loading.catalogs import agree_on, including, open_catalog
from slabio.loading.choice import renamed
from slabio.loading.paths import PathLike, Sources
from slabio.loading.request import Concat, Decoding, Names, Request, is_file_order
from slabio.parallel.comm import Team, collective_call
from slabio.parallel.launch import comm_of_writers
from slabio.saving.batches import target_of
from slabio.saving.convert import fitted, payload_of, store_copy
from slabio.saving.inputs import Payload, is_opened
from slabio.saving.options import ARGUMENTS, Settings
from slabio.schema import Attrs, leaf_of
from slabio.structs import replace
from slabio.views.closeness import same_value
from slabio.views.decoded import decoded
from slabio.views.labelled import relabelled
from slabio.views.ragged import check_counts, counts_of, with_samples

if TYPE_CHECKING:
    from slabio.dataset.dataset import Dataset, Variable

_SETTINGS = {*ARGUMENTS, "losses"} - {"dtype", "format"}
_STORAGE = "storage_options"


def convert(
    source: Sources | Dataset | Variable,
    target: PathLike,
    name: Names = None,
    *,
    drop: Names = None,
    memory: int | str = "1GiB",
    select: Any = None,
    sel: Mapping[str, Any] | None = None,
    points: Mapping[str, Any] | None = None,
    dtype: Any = None,
    decode: bool | Literal["mask"] | None = None,
    concat: Concat = None,
    stack: str | None = None,
    rename: str | Mapping[str, str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    format: str | None = None,
    source_format: str | None = None,
    source_options: Mapping[str, Any] | None = None,
    target_options: Mapping[str, Any] | None = None,
    unsupported: str = "error",
    progress: Callable[[int, int], object] | None = None,
    comm: Any = None,
    **options: Any,
) -> None:
    """Copy one variable, or all, into another file without holding them. Collective.

    Without options the copy keeps chunks and compression, and within a format all else. An option
    changes only what it names, and ``chunks=True`` asks for the default chunks.

    Parameters
    ----------
    source, select, sel, points, dtype, concat, stack, comm
        As for `load`. A `select` dict, `sel` and `points` apply to each variable that has the
        dimension. The source may also be an open `Dataset` or one of its variables.
    name, drop
        A variable or a list of them, which bring what their CF attributes name; all but these.
        By default all variables are copied.
    target, attrs, format
        As for `save`.
    memory
        The budget of each rank, in bytes or as text such as ``"256MiB"``. Peak memory grows by
        at most 1.5 times this plus 32 MiB, as long as one chunk fits into a third of it.
    decode
        By default packing and fill values are kept as they are, except where a cast, a join or
        the target's format would lose their meaning.
    rename
        The name in the target for a single variable, or a dict of old and new names. A coordinate
        takes its dimension along, and CF attributes follow. Options of the source use the old
        names, and those of the target the new.
    source_format, source_options, target_options
        For one side alone, where the two formats have options of the same name, or two stores
        need different ``storage_options``.
    unsupported
        Variables and attributes that the target cannot hold are named in one error, before any
        work. With ``"skip"`` they are left out, with a warning.
    progress
        Called after each round with the bytes written so far by all ranks, and the total.
    **options
        Any other argument of `save`, the options of a join, and those of both formats. With
        ``append="time"`` and ``duplicates="first"``, only the steps that the target lacks are
        added, and they are committed as the work goes on, so a second run resumes or does
        nothing. With ``"last"``, the steps that it has are overwritten.

    Examples
    --------
    >>> slabio.save(np.arange(6.0).reshape(2, 3), "small.npy")
    >>> slabio.convert("small.npy", "small.nc", rename="n", dtype="f4", compression="gzip")
    >>> slabio.open("small.nc")["n"]
    <Variable 'n' (dim_0: 2, dim_1: 3) float32>
    """
    with collective_call("convert", target, comm_of_writers(comm)) as team:

        def check() -> tuple[Settings, Any]:
            if unsupported not in ("error", "skip"):
                raise ValueError(f'unsupported takes "error" or "skip", not {unsupported!r}')
            joins = concat is not None or stack is not None
            settings = _settings(target, format, memory, joins, options)
            if isinstance(source, Iterator) and not hasattr(source, "read"):
                return settings, list(source)  # The first request would use its paths up.
            return settings, source

        settings, source = team.agree(check)
        choice, joining = (
            {"drop": drop, "sel": sel, "points": points},
            (concat, stack, source_format),
        )
        wanted = partial(_request, source, name, choice, joining, settings)
        access = {k: v for k, v in (options | dict(source_options or {})).items() if k == _STORAGE}
        names, format = team.from_root(partial(_formats, wanted, settings, access))
        reader, writer = map(registry.by_name, names)

        # A cast while reading would come before a variable's own dtype, and outside max_error.
        casts_late = bool(settings.variables or settings.rounding or settings.pack)
        decoding = _decoding(decode, dtype, writer)
        make = partial(wanted, None if casts_late else dtype, decoding, writer)
        reading, writing = _by_side(options, reader, writer)
        settings = replace(settings, format=format, options=writing | dict(target_options or {}))
        request = agree_on(
            team,
            lambda: make(reading | dict(source_options or {})),
            select=select,
            memory=settings.round_bytes,
            rename=rename,
            unsupported=unsupported,
        )
        if settings.updates:
            team.from_root(partial(_check_apart, request, settings.path))
        is_plain = reader is writer and select is None and rename is None and decode is None
        if (
            is_plain
            and unsupported == "error"
            and dtype is None
            and _changes_nothing(request, settings)
        ):
            catalog, unplanned = _opened_for_plain_copy(team, request, settings)
        else:
            (catalog, request, rename), unplanned = _opened(team, request, rename), {}
        stored = _packings(team, catalog, settings) if decode is None else {}

        def prepare() -> tuple[Payload, Settings]:
            if select is not None or sel or points:
                check_counts(catalog.variables, select)
            cells = with_samples(select, catalog.variables)
            named = _with_new_names(catalog, request, cells, rename)
            payload = _unpacked(payload_of(*named, attrs, writer, settings.append), stored)
            cast = _with_cast(settings, dtype if casts_late else None, payload)
            is_whole = request.name is None and not request.choice.names
            payload, cast = fitted(
                payload,
                cast,
                named[0],
                (reader, writer),
                is_whole=is_whole,
                skip=unsupported == "skip",
            )
            if unplanned and payload.origin:
                payload = replace(
                    payload, origin=replace(payload.origin, unplanned=frozenset(unplanned))
                )
            return payload, cast

        copied = sum(unplanned.values())
        report = progress and (lambda done, total: progress(copied + done, copied + total))
        store_copy(team, *team.agree(prepare), report)


def _settings(
    target: PathLike, format: str | None, memory: Any, joins: bool, options: dict[str, Any]
) -> Settings:
    """Take the arguments of the save out of `options`. A join keeps ``duplicates=`` too."""
    own = {key: options.pop(key) for key in _SETTINGS & set(options)}
    if joins:
        options["duplicates"] = own.get("duplicates")
        own |= {} if own.get("append") else {"duplicates": None}
    return Settings(target, **own, format=format, memory=memory).normalised()


def _opened(team: Team, request: Request, rename: Any) -> tuple[Catalog, Request, Any]:
    """Open the source. A ragged variable is asked for as a list, which brings its counts."""
    catalog, name = open_catalog(team, request), request.name
    if not request.companions or name is None or name not in catalog.variables:
        return catalog, request, rename
    schema = catalog.variables[name].schema
    is_ragged = bool(counts_of(name, catalog.variables))
    may_be_ragged = schema.unlimited or "featureType" in catalog.groups.get("", {})
    if is_ragged or (
        may_be_ragged and not request.joins and {*schema.dims[:1]} - {*map(leaf_of, schema.coords)}
    ):
        listed = replace(request, name=None, companions=False)
        listed = replace(listed, choice=replace(request.choice, names=(name,)))
        if counts_of(name, (found := open_catalog(team, listed)).variables):
            return found, listed, {name: rename} if isinstance(rename, str) else rename
    return catalog, request, rename


def _changes_nothing(request: Request, settings: Settings) -> bool:
    """Tell whether all variables of one file are to be stored as they are, in a new file."""
    is_whole = request.name is None and not (request.choice or request.joins or request.masks)
    is_plain = request.dtype is None and not (settings.options or settings.updates)
    return is_whole and is_plain and not settings.changes_storage


def _opened_for_plain_copy(
    team: Team, request: Request, settings: Settings
) -> tuple[Catalog, dict[str, int]]:
    """Return the catalog of the variables to plan, and the bytes of each that HDF5 will copy."""

    def complete() -> tuple[Catalog, dict[str, int]]:
        # Without mode=, a target that exists is compared with the names of all variables.
        is_free = settings.mode is not None or not is_file(settings.path)
        if is_free and isinstance(outline.file, FileRef) and outline.version is None:
            from slabio.file_formats.hdf5.original import divide

            planned, small = divide(outline.file)
            catalog = including(outline, planned, request.label)  # Coordinates come along.
            if small := {name: n for name, n in small.items() if name not in catalog.variables}:
                return replace(catalog, more=None), small
        return including(outline, None, request.label), {}

    outline = open_catalog(team, request, parts=[])
    return team.from_root(complete) if outline.more else (outline, {})


def _packings(team: Team, catalog: Catalog, settings: Settings) -> dict[str, Attrs]:
    """Return the attributes of the target's variables, if it is updated from a packed source."""

    def look() -> dict[str, Attrs]:
        return {name: s.schema.attrs for name, s in target_of(settings).variables.items()}

    is_packed = any(key in s.schema.attrs for s in catalog.variables.values() for key in PACKING)
    return team.from_root(look) if settings.updates and is_packed else {}


def _unpacked(payload: Payload, stored: Mapping[str, Attrs]) -> Payload:
    """Decode the variables that are packed otherwise than the `stored` ones that they update."""
    items = dict(payload.items)
    for name in items.keys() & stored.keys():
        item, attrs = items[name], items[name].schema.attrs
        is_alike = all(same_value(attrs.get(key), stored[name].get(key)) for key in PACKING)
        if not is_alike and isinstance(item.data, Source):
            source = decoded(relabelled(item.data, **vars(item.schema)), name)
            items[name] = replace(item, schema=source.schema, data=source)
    return replace(payload, items=items)


def _with_new_names(
    catalog: Catalog, request: Request, select: Any, rename: Any
) -> tuple[Catalog, Request, Any, str | None]:
    """Apply a ``rename=`` dict. Return the other arguments as they are then, and a single name."""
    if not isinstance(rename, Mapping):
        return catalog, request, select, rename
    if catalog.nameless and request.name in rename:
        return catalog, request, select, rename[request.name]
    result, names, dims = renamed(catalog, rename, request.label)
    if isinstance(select, Mapping):
        select = {dims.get(dim, dim): cells for dim, cells in select.items()}
    name = request.name and names.get(request.name, request.name)
    return result, replace(request, name=name), select, None


def _request(
    source: Any,
    name: Names,
    choice: Mapping[str, Any],
    joining: tuple[Concat, str | None, str | None],
    settings: Settings,
    dtype: Any,
    decoding: Any,
    writer: Format | None,
    options: Mapping[str, Any],
) -> Request:
    """Return what to read. `joining` is ``concat``, ``stack`` and ``source_format``."""
    if not (is_opened(source, "Dataset") or is_opened(source, "Variable")):
        request = Request.of(source, name, dtype, decoding, *joining, {**options, **choice})
    elif joining != (None, None, None) or options.keys() - {_STORAGE}:
        raise ValueError("an open dataset is read as it was opened; pass such options to open")
    else:
        request = _reopened(source, name, choice, dtype, decoding)
    companions = request.name is not None and (not writer or Ability.LABELS in writer.abilities)
    chosen = replace(request.choice, kept=settings.append)
    return replace(request, companions=companions, target=settings.path, choice=chosen)


def _reopened(
    opened: Dataset | Variable, name: Names, choice: Mapping[str, Any], dtype: Any, decoding: Any
) -> Request:
    """Return the request that reads the files of an open dataset, or one of its variables."""
    from slabio.dataset.dataset import Dataset, Variable

    dataset = opened if isinstance(opened, Dataset) else opened._dataset
    if (earlier := dataset._request) is None:
        raise ValueError("this dataset was pickled without its order=; open its files again")
    name = opened.name if isinstance(opened, Variable) else name or earlier.name
    is_default = isinstance(decoding, Decoding)
    if is_default and (earlier.masks or earlier.decoding is Decoding.NONE or earlier.dtype):
        decoding = "mask" if earlier.masks else earlier.decoding
    own = Request.of("-", name, dtype, decoding, None, None, None, choice)
    given = {key: value for key, value in vars(own.choice).items() if value}
    if twice := [key for key in given.keys() - {"names"} if vars(earlier.choice)[key]]:
        raise ValueError(f"this dataset was opened with {twice[0]}=; give it in one place")
    earlier = replace(earlier, choice=replace(earlier.choice, **given))
    cast = earlier.dtype if own.dtype is None else own.dtype
    return replace(earlier, name=own.name, dtype=cast, decoding=own.decoding, masks=own.masks)


def _by_side(
    options: Mapping[str, Any], reader: Format, writer: Format
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options for reading and those for writing. Some go to both sides."""
    reading, writing = {}, {}
    for key, value in options.items():
        is_known = key in reader.read_options or key == _STORAGE
        if is_known or key in ("duplicates", "join") or (key == "order" and is_file_order(value)):
            reading[key] = value
        if key not in reading or (is_known and key in writer.write_options):
            writing[key] = value
    return reading, writing


def _with_cast(settings: Settings, dtype: Any, payload: Payload) -> Settings:
    """Return the settings with `dtype` as an option of each data variable that has none."""
    if dtype is None:
        return settings
    variables, wanted = dict(settings.variables or {}), parse_dtype(dtype)
    for name in payload.data:
        cast = applicable(wanted, payload.items[name].schema.dtype, len(payload.data))
        variables[name] = {"dtype": cast, **settings.own(name)}
    return replace(settings, variables=variables)


def _decoding(decode: bool | str | None, dtype: Any, target: Format) -> bool | str | Decoding:
    """Return how far a conversion decodes: as asked, or only as far as the target needs."""
    if decode is not None:
        return decode
    if Ability.LABELS not in target.abilities:
        return Decoding.ALL
    return Decoding.WHERE_NEEDED if dtype is None else Decoding.PACKED


def _check_apart(request: Request, target: str) -> None:
    """Raise `ValueError` if the target of an update is one of the files being read."""
    if registry.is_url(target) or not is_file(target):
        return
    paths = replace(request, order=None).paths()
    for path in [paths] if isinstance(paths, str) else paths:
        if not registry.is_url(path) and os.path.samefile(path, target):
            raise ValueError(
                f"{target} cannot be updated while it is read; load the data and then save it, "
                "or convert it to another file first"
            )


def _formats(
    wanted: Callable[..., Request], settings: Settings, access: Mapping[str, Any]
) -> tuple[tuple[str, str], str | None]:
    """Return the names of the source's and the target's formats, and the ``format=`` to save with.

    A target with the source's extension, such as ``.h5ad``, is a copy in the source's format.
    """
    request = wanted(None, Decoding.NONE, None, access)
    paths = replace(request, order=None).paths()
    reader = request.format_of(first := paths if isinstance(paths, str) else paths[0]).name
    try:
        return (reader, settings.choose_format().name), settings.format
    except registry.UnknownFormatError:
        if not (suffix := os.path.splitext(first)[1]) or not settings.path.endswith(suffix):
            raise
        return (reader, reader), reader
