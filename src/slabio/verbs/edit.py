"""Changing a file's attributes and the names of its variables, without rewriting values."""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from slabio.engine.commit.recovery import recover
from slabio.engine.commit.transaction import Stage, Transaction
from slabio.file_formats import registry
from slabio.file_formats.base import OUTLINE, UNNAMED, Catalog, Format, finish_alone
from slabio.file_formats.edits import Edit
from slabio.loading.digest import summary
from slabio.loading.paths import PathLike, as_path
from slabio.loading.request import no_such_variable
from slabio.parallel import interrupts
from slabio.parallel.comm import collective_call
from slabio.parallel.launch import comm_of_writers
from slabio.saving.target import naming_errors
from slabio.schema import group_of
from slabio.structs import dataclass


def edit(
    path: PathLike,
    name: str | None = None,
    *,
    attrs: Mapping[str, Any] | None = None,
    rename: Mapping[str, str] | None = None,
    drop: str | Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    comm: Any = None,
) -> None:
    """Set and delete attributes, and rename and drop variables, in place. Collective.

    It works on HDF5, netCDF and Zarr, in one transaction: after an error or a kill, the file has
    all the changes or none. No value is rewritten, except in a classic netCDF file whose
    header outgrows its space or that loses a record variable. In a bucket, only attributes can be
    edited. All names are those from before the call.

    An open `Dataset` raises ``FileChangedError`` at its next read. A running `Writer` makes this
    wait, or raises that error itself if its variables have been renamed or its file replaced.

    Parameters
    ----------
    path
        A file or a store.
    name
        The variable or group that `attrs` go to. By default the root group.
    attrs
        The attributes to set. None as a value deletes one. ``_FillValue`` and ``missing_value``
        get the variable's type, and so do valid ranges and flags that are given as Python numbers.
        A new ``_FillValue`` is refused if cells hold the former one, unless ``missing_value`` is
        given too. To find out, the variable is read.
    rename
        New names by old name, such as ``{"ocean/t": "temp"}``; a variable stays in its group.
        CF attributes that name it follow, and so does the dimension of a coordinate variable.
    drop
        The variables to remove. CF attributes cease to name them, and their dimensions stay. An
        HDF5 or netCDF file may keep their bytes until it is copied with `convert`.
    storage_options
        For a Zarr store in a bucket, as for `open`.
    comm
        As for `save`.

    Examples
    --------
    >>> slabio.save({"t": np.zeros(3), "scratch": np.ones(3)}, "mend.nc")
    >>> slabio.edit("mend.nc", "t", attrs={"units": "K"}, rename={"t": "tas"}, drop=["scratch"])
    >>> slabio.load("mend.nc").name, slabio.load("mend.nc").attrs["units"]
    ('tas', 'K')
    """
    with collective_call("edit", path, comm_of_writers(comm)) as team:
        wish = team.agree(partial(_EditRequest.of, path, name, attrs, rename, drop))
        if team.size > 1:
            team.same(lambda: {key: summary(value) for key, value in vars(wish).items()})
        options = {"storage_options": storage_options} if storage_options else {}
        with interrupts.held():
            team.from_root(naming_errors(wish.path, partial(_run, wish, options)))


@dataclass(frozen=True)
class _EditRequest:
    """The validated arguments of `edit`."""

    path: str
    name: str
    attrs: dict[str, Any]
    names: dict[str, str | None]
    """As `Edit.names`."""

    @classmethod
    def of(cls, path: Any, name: Any, attrs: Any, rename: Any, drop: Any) -> _EditRequest:
        for key, value in {"attrs": attrs, "rename": rename}.items():
            if not isinstance(value, Mapping | None):
                raise TypeError(f"{key} takes a dict, not {value!r:.60}")
        if name is not None and attrs is None:
            raise ValueError(f"{name!r} is the variable or group for attrs=, but none are given")
        for key in attrs or ():
            if not isinstance(key, str):
                raise TypeError(f"the name of an attribute is a str, not {key!r}")
        names: dict[str, str | None] = {}
        for old, new in (map(_name, pair) for pair in (rename or {}).items()):
            names[old] = new if "/" in new else posixpath.join(group_of(old), new)
        for old in map(_name, [drop] if isinstance(drop, str) else drop or ()):
            if names.setdefault(old, None) is not None:
                raise ValueError(f"{old!r} cannot be both renamed and dropped")
        name = "" if name in (None, "", "/") else _name(name)
        return cls(as_path(path), name, dict(attrs or {}), names)


def _name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of a variable is a str, not {name!r}")
    if not name.strip("/"):
        raise ValueError(f"{name!r} cannot be the name of a variable")
    return name.strip("/")


def _run(wish: _EditRequest, options: Mapping[str, Any]) -> None:
    format = _format_of(wish.path)
    with format.stage(wish.path, options, update=True, exclusive=False, durable=True) as stage:
        if not stage.exists():
            raise FileNotFoundError(errno.ENOENT, f"there is no file or store {wish.path}")
        catalog = finish_alone(format.inspect(stage.path, OUTLINE, options))
        name = UNNAMED if catalog.nameless else wish.name
        catalog = _with_all_named(catalog, name, wish)
        names = {old: new for old, new in wish.names.items() if old != new}
        if wish.attrs or names:
            _apply(format, stage, catalog, Edit.of(catalog, name, wish.attrs, names, wish.path))
            stage.commit()


def _format_of(path: str) -> Format:
    if not registry.is_url(path):
        recover(path)
    elif registry.by_suffix(path) not in (None, registry.by_name("zarr")):
        raise ValueError(f"{path} is a URL, at which only a Zarr store can be edited")
    format = registry.choose(path, None, existing=True)
    if format.name not in ("hdf5", "netcdf", "zarr"):
        raise ValueError(f"{path} is {format.name}; only HDF5, netCDF and Zarr can be edited")
    return format


def _with_all_named(catalog: Catalog, name: str, wish: _EditRequest) -> Catalog:
    """Return a catalog that has all that the edit touches, or raise for a name that it lacks."""
    if catalog.nameless and wish.names:
        raise ValueError(f"{wish.path} is a bare array; to rename or drop it, edit its group")
    catalog = catalog.including([name] if name else [])
    if wish.names or (name and name not in catalog.variables):
        catalog = catalog.including(None)
    for wanted in [*wish.names, *([] if name in catalog.groups else [name])]:
        if wanted in catalog.groups:
            raise ValueError(f"{wish.path}: {wanted!r} is a group, and not a variable")
        if wanted not in catalog.variables and wanted not in catalog.unreadable:
            raise no_such_variable(catalog, wanted, wish.path)
    return catalog


def _apply(format: Format, stage: Transaction, catalog: Catalog, changes: Edit) -> None:
    if format.name == "zarr":
        from slabio.file_formats.zarr import edits as zarr
        from slabio.file_formats.zarr.stages import StoreStage

        assert isinstance(stage, StoreStage)
        return zarr.apply(stage, changes, is_bare=catalog.nameless)
    assert isinstance(stage, Stage)
    if catalog.version is not None:
        from slabio.file_formats.netcdf import edits as classic

        return classic.apply(stage, changes)
    from slabio.file_formats.hdf5 import edits as hdf5

    return hdf5.apply(stage, changes, netcdf=catalog.is_netcdf4 or format.name == "netcdf")
