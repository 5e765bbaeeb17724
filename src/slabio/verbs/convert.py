"""`convert`: streaming variables from any source into any format."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal

from slabio.engine.storage.probing import is_file
from slabio.file_formats import registry
from slabio.file_formats.base import Ability, Format
from slabio.loading.catalogs import agree_on, open_catalog
from slabio.loading.paths import PathLike, Sources
from slabio.loading.request import Concat, Decoding, Request, is_file_order
from slabio.parallel.calls import collective_call
from slabio.parallel.launch import as_comm
from slabio.saving.convert import as_zarr_copy, contents_of, screened
from slabio.saving.items import Contents
from slabio.saving.options import Settings
from slabio.saving.storing import store
from slabio.views.cast import applicable, parse_dtype

_SETTINGS = {field.name for field in fields(Settings)} - {"path", "dtype", "format", "options"}
_STORAGE = "storage_options"


def convert(
    source: Sources,
    target: PathLike,
    name: str | None = None,
    *,
    memory: int | str = "1GiB",
    select: Any = None,
    dtype: Any = None,
    decode: bool | Literal["mask"] | None = None,
    concat: Concat = None,
    stack: str | None = None,
    rename: str | None = None,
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

    Parameters
    ----------
    source, name, select, dtype, concat, stack, comm
        As for `load`. Without a `name` all variables are copied, and a `select` dict applies to
        each of them that has the dimension. One variable brings what its CF attributes name.
    target, attrs, format
        As for `save`.
    memory
        The budget of each rank, in bytes or as text such as ``"256MiB"``. Peak memory grows by
        at most 1.5 times this plus 32 MiB, as long as one chunk fits into a third of it.
    decode
        By default packing and fill values are kept as they are, except where a cast, a join or
        the target's format would lose their meaning.
    rename
        The name in the target, for a single variable.
    source_format, source_options, target_options
        For one side alone, where the two formats have options of the same name, or two stores
        need different ``storage_options``.
    unsupported
        Variables and attributes that the target cannot hold are named in one error, before any
        work. With ``"skip"`` they are left out, with a warning.
    progress
        Called after each round with the bytes written so far by all ranks, and the total.
    **options
        Any other argument of `save`, the options of a join, and those of both formats.

    Examples
    --------
    >>> slabio.save(np.arange(6.0).reshape(2, 3), "small.npy")
    >>> slabio.convert("small.npy", "small.nc", rename="n", dtype="f4", compression="gzip")
    >>> slabio.open("small.nc")["n"]
    <Variable 'n' (dim_0: 2, dim_1: 3) float32>
    """
    with collective_call("convert", target, as_comm(comm)) as steps:
        given = {key: options.pop(key) for key in _SETTINGS & set(options)}
        if "duplicates" in given and (concat is not None or stack is not None):
            options["duplicates"] = given["duplicates"]
            if given.get("append") is None:
                del given["duplicates"]
        given |= {"format": format, "memory": memory}
        settings = steps.agree(lambda: Settings(target, **given).normalised())
        writer = registry.by_name(steps.from_root(lambda: settings.choose_format().name))
        # Listed once, because an iterator of paths would be used up by the first request.
        source = steps.agree(partial(_listed, source))
        # A cast while reading would come before a variable's own dtype, and outside max_error.
        casts_late = settings.variables or settings.rounding or settings.pack

        def make(options: Mapping[str, Any]) -> Request:
            cast, decoding = None if casts_late else dtype, _decoding(decode, dtype, writer)
            request = Request.of(
                source, name, cast, decoding, concat, stack, source_format, options
            )
            return replace(request, target=settings.path)

        access = {k: v for k, v in (options | dict(source_options or {})).items() if k == _STORAGE}
        source_kind = steps.from_root(lambda: _format_of(make(access)).name)
        reader = registry.by_name(source_kind).read_options | {_STORAGE}
        reading = {
            k: v
            for k, v in options.items()
            if k in reader or k in ("duplicates", "join") or (k == "order" and is_file_order(v))
        }
        writing = {
            k: v
            for k, v in options.items()
            if k not in reading or (k in reader and k in writer.write_options)
        }
        settings = replace(settings, options={**writing, **(target_options or {})})
        skip = steps.agree(partial(_skips, unsupported))
        companions = name is not None and Ability.LABELS in writer.abilities
        request = agree_on(
            steps,
            lambda: replace(make({**reading, **(source_options or {})}), companions=companions),
            select=select,
            memory=settings.round_bytes,
            rename=rename,
            unsupported=unsupported,
        )
        if settings.updates:
            steps.from_root(partial(_check_apart, request, settings.path))
        catalog = open_catalog(steps, request)

        def settings_for(contents: Contents) -> Settings:
            is_cast = casts_late and dtype is not None
            return _with_cast(settings, contents, dtype) if is_cast else settings

        def prepare() -> tuple[Contents, Settings]:
            contents = contents_of(catalog, request, select, rename, attrs, writer, settings.append)
            if source_kind == writer.name == "zarr":
                contents = as_zarr_copy(contents, catalog.version)
            contents = screened(contents, settings_for(contents), writer, skip)
            return contents, settings_for(contents)

        store(steps, *steps.agree(prepare), progress=progress)


def _skips(unsupported: Any) -> bool:
    if unsupported not in ("error", "skip"):
        raise ValueError(f'unsupported takes "error" or "skip", not {unsupported!r}')
    return bool(unsupported == "skip")


def _with_cast(settings: Settings, contents: Contents, dtype: Any) -> Settings:
    """Return the settings with `dtype` as an option of each data variable that has none."""
    variables, wanted = dict(settings.variables or {}), parse_dtype(dtype)
    for name in contents.data:
        cast = applicable(wanted, contents.items[name].schema.dtype, len(contents.data))
        variables[name] = {"dtype": cast, **settings.own(name)}
    return replace(settings, variables=variables)


def _decoding(decode: bool | str | None, dtype: Any, target: Format) -> bool | str | Decoding:
    """Return how far a conversion decodes: as asked, or only as far as the target needs."""
    if decode is not None:
        return decode
    if Ability.LABELS not in target.abilities:
        return Decoding.ALL if target.missing_as_nan else Decoding.PACKED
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


def _format_of(request: Request) -> Format:
    paths = replace(request, order=None).paths()
    return request.format_of(paths if isinstance(paths, str) else paths[0])


def _listed(source: Any) -> Any:
    return list(source) if isinstance(source, Iterator) and not hasattr(source, "read") else source
