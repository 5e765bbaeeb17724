"""Heat's savers, with the keywords of h5py, netCDF4 and zarr translated for `slabio.save`."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from slabio.array import DistArray
from slabio.cf.casts import parse_dtype
from slabio.cf.packing import Packing
from slabio.engine.commit.recovery import settled
from slabio.errors import naming
from slabio.file_formats import registry
from slabio.file_formats.base import finish_alone
from slabio.file_formats.netcdf.classic import is_classic
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape
from slabio.geometry.selection import _expand_ellipsis, parse_selection
from slabio.heat.bridge import (
    DNDarray,
    HeatCast,
    check,
    check_zarr_call,
    checked_dims,
    comm_for,
    numpy_type,
    squeezed,
    truncated,
    unwrap,
)
from slabio.labels import Labels
from slabio.loading.paths import PathLike, as_path
from slabio.parallel.comm import Team, team_of
from slabio.saving.options import GrowingRegion, UnmarkedFill
from slabio.schema import Schema, group_of, leaf_of
from slabio.tensors import import_heat
from slabio.verbs.save import save

_EVERYTHING = slice(None)
_DIGITS = "least_significant_digit"


def save_hdf5(
    data: DNDarray, path: PathLike, dataset: str, mode: str = "w", dtype: Any = None, **kwargs: Any
) -> None:
    """Write an array, balanced or not, as an HDF5 dataset. Collective.

    Parameters
    ----------
    mode
        ``"w"`` replaces the file, ``"a"`` adds to it, and ``"r+"`` adds to one that must exist.
    dtype
        The type to store. A cast to integers cuts fractions off, and one that would wrap or
        overflow is an error.
    **kwargs
        h5py's ``chunks``, ``compression`` (gzip or lzf), ``compression_opts``, ``shuffle``,
        ``fletcher32``, ``maxshape`` and ``fillvalue``.

    Examples
    --------
    >>> import heat as ht
    >>> slabio.heat.save_hdf5(ht.ones((4, 3), split=0), "ones.h5", "x", compression="gzip")
    >>> slabio.open("ones.h5")["x"].compression
    'gzip'
    """
    array = unwrap(data)
    team = team_of(array.comm)
    check(team, path=path, dataset=dataset, mode=mode)

    def translate() -> dict[str, Any]:
        if mode == "r+":
            os.stat(as_path(path))
        stored = array.dtype if dtype is None else numpy_type(dtype)
        given = for_hdf5(str(path), kwargs, array.shape, array.dims, stored)
        return {"mode": _mode(mode, path), "dtype": stored, **given}

    _save(array, path, dataset, format="hdf5", **team.agree(translate))


def save_netcdf(
    data: DNDarray,
    path: PathLike,
    variable: str,
    mode: str = "w",
    dimension_names: Sequence[str] | str | None = None,
    is_unlimited: bool = False,
    file_slices: Any = _EVERYTHING,
    **kwargs: Any,
) -> None:
    """Write an array, balanced or not, into a netCDF variable that is made if need be. Collective.

    Parameters
    ----------
    mode
        ``"w"`` replaces the file; ``"a"`` and ``"r+"`` update it.
    dimension_names
        Those of a new variable, by default ``<variable>_dim_<axis>``.
    is_unlimited
        Whether the dimensions that this call creates can grow.
    file_slices
        The cells to write, in any form that indexes a netCDF4 variable. The data is broadcast
        to them, even with extra axes of length one, and unlimited dimensions grow to reach them.
    **kwargs
        For a new variable, netCDF4's ``zlib``, ``compression`` (zlib, zstd or blosc_lz4),
        ``complevel``, ``shuffle``, ``fletcher32``, ``chunksizes``, ``fill_value`` and
        ``least_significant_digit``.

    Examples
    --------
    >>> import heat as ht
    >>> for hour in range(3):
    ...     step = ht.full((1, 4), hour, split=1)
    ...     slabio.heat.save_netcdf(step, "run.nc", "rain", "a", ("time", "x"), True, hour)
    >>> slabio.open("run.nc")["rain"]
    <Variable 'rain' (time: 3, x: 4) float32>
    """
    array = unwrap(data)
    team = team_of(array.comm)
    check(
        team,
        path=path,
        variable=variable,
        mode=mode,
        dimension_names=dimension_names,
        is_unlimited=is_unlimited,
        file_slices=file_slices,
        keywords=kwargs,
    )
    if dimension_names is None:
        dimension_names = [f"{leaf_of(variable)}_dim_{axis}" for axis in range(array.ndim)]
    dims = [dimension_names] if isinstance(dimension_names, str) else dimension_names

    def translate() -> tuple[list[int], dict[str, Any]]:
        target, name, arguments = as_path(path), variable.strip("/"), for_netcdf(str(path), kwargs)
        is_fresh = _mode(mode, path) == "w" or not os.path.exists(target)
        known = {} if is_fresh else settled(target, lambda: _in_file(target, name))
        if isinstance(known, Schema):
            stored, arguments = known, {_DIGITS: arguments[_DIGITS]}
        else:
            names = checked_dims(dims, array.ndim, target)
            stored = _new_variable(array, names, is_unlimited, known)
        dropped, cells, needed, is_whole = _assignment(
            f"{target}: {name}", stored, file_slices, array.shape
        )
        if stored is not known:
            arguments["unlimited"] = sorted(stored.unlimited)
            # HDF5 reads unwritten chunks as the fill value, but not unwritten contiguous bytes.
            needs_chunks = arguments["chunks"] is None and (stored.unlimited or not is_whole)
            if needs_chunks and (is_fresh or not is_classic(target)):
                growing = [dim in stored.unlimited for dim in stored.dims]
                arguments["chunks"] = chunks_for(needed, stored.dtype, growing)
        # A scaled variable packs the data itself.
        packing = Packing.of(stored, f"{target}: {name}")
        dtype = stored.dtype if packing is None else None if packing.is_scaled else packing.signed
        region = GrowingRegion(cells, needed, stored.dims, stored.shape)
        return dropped, {**arguments, "region": region, "dtype": dtype}

    dropped, arguments = team.from_root(translate)
    data = squeezed(array, dropped)
    _save(data, path, variable, format="netcdf", mode=_mode(mode, path), **arguments)


def save_csv(
    data: DNDarray,
    path: PathLike,
    header_lines: Iterable[str] | None = None,
    sep: str = ",",
    decimals: int = -1,
    encoding: str = "utf-8",
    comm: Any = None,
    truncate: bool = True,
) -> None:
    """Write a table or a column, balanced or not, as text. Collective.

    Parameters
    ----------
    header_lines
        Lines to put first, as they are.
    sep, encoding
        The character between two cells, and the file's text encoding.
    decimals
        The digits of a float after the point; -1 for as few as give the same value back.
    comm
        The ranks that make the call; by default those of the array.
    truncate
        Has no effect: an old file is always replaced as a whole.

    Examples
    --------
    >>> import heat as ht
    >>> slabio.heat.save_csv(ht.array([[0.1, 2]]), "row.csv", ["# in metres"])
    >>> open("row.csv").read().splitlines()
    ['# in metres', '0.1,2.0']
    """
    array = unwrap(data, comm)
    team = team_of(array.comm)
    check(team, path=path, sep=sep, decimals=decimals, encoding=encoding)
    # An iterator can be neither compared among the ranks nor read twice.
    is_many = isinstance(header_lines, Iterable) and not isinstance(header_lines, str)
    lines = team.from_root(lambda: list(header_lines or ()) if is_many else header_lines)
    digits = None if decimals == -1 else decimals
    save(array, path, format="csv", preamble=lines, sep=sep, decimals=digits, encoding=encoding)


def save_zarr(dndarray: DNDarray, path: PathLike, overwrite: bool = False, **kwargs: Any) -> None:
    """Write an array, balanced or not, as a Zarr array. Collective.

    Parameters
    ----------
    overwrite
        Whether a store that is there may be replaced.
    **kwargs
        zarr's ``chunks``, ``shards``, ``compressor`` (Blosc, GZip, Zstd or None), ``dtype``,
        ``fill_value``, ``attributes``, ``dimension_names`` and ``zarr_format``.

    Examples
    --------
    >>> import heat as ht
    >>> slabio.heat.save_zarr(ht.ones((4, 3), split=0), "ones.zarr", chunks=(2, 3))
    >>> slabio.heat.load_zarr("ones.zarr").shape
    (4, 3)
    """
    is_array = isinstance(dndarray, import_heat().DNDarray)
    team = team_of(comm_for(dndarray.comm)) if is_array else Team()
    team.agree(lambda: check_zarr_call(path))
    array = unwrap(dndarray)

    def translate() -> tuple[tuple[str, ...], dict[str, Any]]:
        if not overwrite and os.path.lexists(target := as_path(path)):
            raise RuntimeError(f"{target} exists; overwrite=True would replace it")
        names, dtype = kwargs.get("dimension_names"), kwargs.get("dtype")
        dims = array.dims if names is None else checked_dims(names, array.ndim, str(path))
        stored = array.dtype if dtype is None else parse_dtype(dtype)
        return dims, {"dtype": stored, **for_zarr(str(path), kwargs, stored)}

    dims, arguments = team.agree(translate)
    labels = Labels(None, dims, dict(kwargs.get("attributes") or {}), {})
    labelled = DistArray(array.local, array._partition, labels, array.comm)
    _save(labelled, path, None, format="zarr", mode="w" if overwrite else "x", **arguments)


def _mode(mode: str, path: PathLike) -> str:
    if mode not in ("w", "a", "r+"):
        raise ValueError(f'{path}: mode must be "w", "a" or "r+", not {mode!r}')
    return "w" if mode == "w" else "a"


def _save(
    array: DistArray, path: PathLike, name: str | None, dtype: np.dtype[Any] | None, **given: Any
) -> None:
    """Call `slabio.save`, after casting to `dtype` by Heat's rules."""
    what = f"{path}: {name}" if name else str(path)
    save(truncated(array, dtype, what), path, name, dtype=dtype, **given)


_CHUNK_BYTES = 2**20


def chunks_for(shape: Shape, dtype: np.dtype[Any], unlimited: Sequence[bool]) -> Shape | None:
    """Return the default chunks for a new array, given which of its axes are unlimited.

    Heat makes all axes unlimited or none, so only those of length one are taken for time steps.
    """
    steps = [can_grow and n <= 1 for can_grow, n in zip(unlimited, shape, strict=True)]
    return default_chunks(shape, dtype.itemsize, steps, _CHUNK_BYTES) if shape else None


def for_hdf5(
    path: str, given: Mapping[str, Any], shape: Shape, dims: tuple[str, ...], dtype: np.dtype[Any]
) -> dict[str, Any]:
    """Translate the keywords of h5py's ``create_dataset`` into arguments of `save`."""
    rest = {key: value for key, value in given.items() if value is not None}
    compression, level = rest.pop("compression", False), rest.pop("compression_opts", None)
    if isinstance(compression, bool):
        compression = "gzip" if compression is True else None
    elif compression in range(10):
        compression, level = "gzip", compression
    elif compression not in ("gzip", "lzf"):
        raise ValueError(f'{path}: slabio does not write compression={compression!r}; use "gzip"')
    chunks = rest.pop("chunks", None)
    limits = rest.pop("maxshape", ())
    limits = (limits,) if isinstance(limits, int) else limits
    if limits and len(limits) != len(dims):
        raise ValueError(f"{path}: maxshape={limits} does not have {len(dims)} axes")
    if limits and (chunks is None or isinstance(chunks, bool)):
        chunks = chunks_for(shape, dtype, [True] * len(shape))
    settings = {
        "compression": compression,
        "level": level,
        "chunks": chunks,
        "fill_value": _fill(path, rest.pop("fillvalue", None), dtype),
        "shuffle": bool(rest.pop("shuffle", False)),
        "fletcher32": bool(rest.pop("fletcher32", False)),
        "unlimited": dims if limits else (),
    }
    _refuse(path, "save_hdf5", rest, "track_times", "track_order")
    return settings


def for_netcdf(path: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the keywords of netCDF4's ``createVariable`` into arguments of `save`."""
    rest = {key: value for key, value in given.items() if value is not None}
    zlib = rest.pop("zlib", False)
    name = rest.pop("compression", False) or ("zlib" if zlib else None)
    names = {None: None, "zlib": "gzip", "zstd": "zstd", "blosc_lz4": "blosc"}
    if name not in names:
        raise ValueError(f'{path}: slabio does not write compression={name!r}; use "zlib"')
    level, shuffle = rest.pop("complevel", 4), rest.pop("shuffle", True)
    compression = names[name] if level else None
    fill = rest.pop("fill_value", None)
    settings = {
        "compression": compression,
        "level": level if compression else None,
        "shuffle": bool(shuffle) and compression == "gzip",
        "fletcher32": bool(rest.pop("fletcher32", False)),
        "chunks": rest.pop("chunksizes", None),
        "fill_value": None if fill is False else fill,
        _DIGITS: rest.pop(_DIGITS, None),
    }
    _refuse(path, "save_netcdf", rest, "contiguous", "chunk_cache", "endian", "blosc_shuffle")
    return settings


def for_zarr(path: str, given: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Translate the keywords of ``zarr.create``, except the labels, into arguments of `save`."""
    rest = dict(given)
    chunks = rest.pop("chunks", None)
    chunks = rest.pop("chunk_shape", chunks)
    settings = {"chunks": -1 if chunks is False else None if chunks is True else chunks}
    settings |= {key: rest.pop(key) for key in ("zarr_format", "shards") if key in rest}
    settings["fill_value"] = _fill(path, rest.pop("fill_value", None), dtype)
    if "compressor" in rest:
        settings |= _compressor(path, rest.pop("compressor"))
    _refuse(path, "save_zarr", rest, "attributes", "dimension_names", "dtype")
    return settings


def _fill(path: str, value: Any, dtype: np.dtype[Any]) -> UnmarkedFill | None:
    if value is None:
        return None
    return UnmarkedFill(HeatCast(f"{path}: the fill value").to(np.asarray(value), dtype)[()])


def _compressor(path: str, codec: Any) -> dict[str, Any]:
    if codec is None:
        return {"compression": "none"}
    if codec in ("auto", "default"):
        return {}
    name = getattr(codec, "codec_id", None)
    if name not in ("blosc", "gzip", "zstd"):
        raise ValueError(f"{path}: slabio does not write {codec!r}; use Blosc, GZip or Zstd")
    return {"compression": name, "level": codec.clevel if name == "blosc" else codec.level}


def _refuse(path: str, function: str, rest: Mapping[str, Any], *accepted: str) -> None:
    """Raise `TypeError` for any keyword left in `rest`, unless it is `accepted` and ignored."""
    if unknown := sorted(set(rest) - set(accepted)):
        raise TypeError(f"{path}: slabio's {function} has no option {unknown[0]!r}")


def _in_file(path: str, name: str) -> Schema | Mapping[str, tuple[int, bool]]:
    """Return the schema of a netCDF variable, or if it is absent the dimensions that it can use."""
    from slabio.file_formats.netcdf.dimensions import visible_dimensions

    format = registry.choose(path, "netcdf", existing=True)
    variables = finish_alone(format.inspect(path, name, {})).variables
    return variables[name].schema if name in variables else visible_dimensions(path, group_of(name))


def _new_variable(
    data: DistArray, dims: tuple[str, ...], can_grow: bool, known: Mapping[str, tuple[int, bool]]
) -> Schema:
    """Return the schema of a new variable, before anything is written to it.

    `known` has the length of each of the file's dimensions, and whether it is unlimited.
    """
    found = dict(known)
    for dim, n in zip(dims, data.shape, strict=True):
        found.setdefault(dim, (0, True) if can_grow else (n, False))
    dtype = np.dtype(np.uint8) if data.dtype.kind == "b" else data.dtype
    unlimited = frozenset(dim for dim in dims if found[dim][1])
    return Schema(tuple(found[dim][0] for dim in dims), dtype, dims, unlimited=unlimited)


def _assignment(
    what: str, variable: Schema, key: Any, data: Shape
) -> tuple[list[int], tuple[Any, ...], Shape, bool]:
    """Work out netCDF4-python's ``variable[key] = data``, which may lengthen unlimited dimensions.

    Return the axes of length one to drop from the data, the cells to write, the shape that the
    variable needs for them, and whether they fill it.
    """
    try:
        items = _items_of(key, variable.ndim)
        dropped = _extra_axes(items, variable, data)
        remaining = tuple(n for axis, n in enumerate(data) if axis not in dropped)
        cells, needed = _reach(items, variable, remaining)
        written = parse_selection(cells, needed, variable.dims).indices
    except (IndexError, TypeError, ValueError) as error:
        raise naming(what, error) from None
    return dropped, cells, needed, tuple(map(len, written)) == needed


def _items_of(key: Any, ndim: int) -> list[Any]:
    """Expand an index to one item for each axis of the variable."""
    # As in netCDF4, a list of integers picks cells of the first axis, and any other is a tuple.
    is_mixed = isinstance(key, list) and not all(np.isscalar(item) for item in key)
    items = tuple(key) if isinstance(key, tuple) or is_mixed else (key,)
    return _expand_ellipsis(() if not ndim and isinstance(key, slice) else items, ndim)


def _extra_axes(items: Sequence[Any], variable: Schema, data: Shape) -> list[int]:
    """Return the data's axes of length one to drop, so that it fits the selected cells.

    As in NumPy, leading axes go first. If that is not enough, as for (1, 2, 1) into (2,), all go.
    """
    single = [_selects_one_cell(item, variable, axis) for axis, item in enumerate(items)]
    kept = [single[axis] for axis, item in enumerate(items) if _keeps_axis(item)]

    def fits(lengths: Shape, singles: Sequence[bool]) -> bool:
        return all(n == 1 for n, is_single in zip(lengths, singles, strict=True) if is_single)

    surplus = len(data) - len(kept)
    if surplus <= 0 or (len(data) == len(items) and fits(data, single)):
        return []
    if set(data[:surplus]) == {1} and fits(data[surplus:], kept):
        return list(range(surplus))
    return [axis for axis, n in enumerate(data) if n == 1]


def _reach(items: Sequence[Any], variable: Schema, data: Shape) -> tuple[tuple[Any, ...], Shape]:
    """Return the cells to write, and the shape that the variable needs to hold them."""
    cells = list(items)
    for axis, item in enumerate(items):
        # Data without this axis must not be broadcast along it, but line up with the others.
        is_lacking = len(data) < sum(map(_keeps_axis, cells))
        if is_lacking and isinstance(item, slice) and _selects_one_cell(item, variable, axis):
            is_unlimited = variable.dims[axis] in variable.unlimited
            cells[axis] = item.start or 0 if is_unlimited else range(variable.shape[axis])[item][0]
    kept = [axis for axis, item in enumerate(cells) if _keeps_axis(item) or len(data) == len(cells)]
    counts = dict(zip(kept[::-1], data[::-1], strict=False))
    shape = list(variable.shape)
    for axis, dim in enumerate(variable.dims):
        if dim in variable.unlimited:
            cells[axis], end = _on_unlimited(cells[axis], shape[axis], counts.get(axis))
            shape[axis] = max(shape[axis], end)
    return tuple(cells), tuple(shape)


def _keeps_axis(item: Any) -> bool:
    return isinstance(item, slice) or np.ndim(item) > 0


def _selects_one_cell(item: Any, variable: Schema, axis: int) -> bool:
    """Tell whether an item selects one cell of the axis, however long the data is."""
    if not isinstance(item, slice):
        return not np.ndim(item)
    if variable.dims[axis] not in variable.unlimited:
        return len(range(variable.shape[axis])[item]) == 1
    start = item.start or 0
    return item.step in (None, 1) and start >= 0 and item.stop == start + 1


def _on_unlimited(item: Any, length: int, count: int | None) -> tuple[Any, int]:
    """Resolve negative and open ends of an unlimited axis's index; also return the length needed.

    The axis has `length` cells so far. `count` is the data's length along it, which closes a slice
    that has no stop.
    """
    if not isinstance(item, slice):
        cells = np.asarray(item)
        if cells.dtype.kind not in "iu" or not cells.size:
            return item, cells.size
        if cells.min() < -length:
            raise IndexError(f"index {cells.min()} is out of range for a length of {length}")
        return np.where(cells < 0, cells + length, cells), int(cells.max()) + 1
    step = operator.index(1 if item.step is None else item.step)
    if step < 0:
        return item, (length or count or 0) if item.start is None else item.start + 1
    start, stop = (
        n if n is None or n >= 0 else max(n + length, 0) for n in (item.start, item.stop)
    )
    start = start or 0
    if stop is None:
        stop = max(length, start + 1) if count is None else start + count * step
    run = range(start, stop, step)
    return slice(start, stop, step), run[-1] + 1 if run else 0
