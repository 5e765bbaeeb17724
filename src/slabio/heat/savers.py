"""Heat's savers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from slabio.array import DistArray
from slabio.heat import options
from slabio.heat.arguments import check, check_zarr_call, checked_dims
from slabio.heat.arrays import DNDarray, comm_for, numpy_type, squeezed, truncated, unwrap
from slabio.heat.assignment import Assignment
from slabio.labels import Labels
from slabio.loading.paths import PathLike, as_path
from slabio.parallel.comm import Steps, steps_of
from slabio.schema import leaf_of
from slabio.tensors import import_heat
from slabio.verbs.save import save
from slabio.views.cast import parse_dtype

_EVERYTHING = slice(None)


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
    steps = steps_of(array.comm)
    check(steps, path=path, dataset=dataset, mode=mode)

    def translate() -> dict[str, Any]:
        if mode == "r+":
            os.stat(as_path(path))
        stored = array.dtype if dtype is None else numpy_type(dtype)
        given = options.for_hdf5(str(path), kwargs, array.shape, array.dims, stored)
        return {"mode": _mode(mode, path), "dtype": stored, **given}

    _save(array, path, dataset, format="hdf5", **steps.agree(translate))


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
        For a new variable, netCDF4's ``zlib``, ``compression``, ``complevel``, ``shuffle``,
        ``fletcher32``, ``chunksizes``, ``fill_value`` and ``least_significant_digit``.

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
    steps = steps_of(array.comm)
    check(
        steps,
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
        target = as_path(path), variable.strip("/"), _mode(mode, path)
        assignment = Assignment(*target, file_slices, dims, is_unlimited, kwargs)
        return assignment.translate(array.shape, array.dtype)

    dropped, arguments = steps.from_root(translate)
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
    steps = steps_of(array.comm)
    check(steps, path=path, sep=sep, decimals=decimals, encoding=encoding)
    # An iterator can be neither compared among the ranks nor read twice.
    is_many = isinstance(header_lines, Iterable) and not isinstance(header_lines, str)
    lines = steps.from_root(lambda: list(header_lines or ()) if is_many else header_lines)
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
    steps = steps_of(comm_for(dndarray.comm)) if is_array else Steps()
    steps.agree(lambda: check_zarr_call(path))
    array = unwrap(dndarray)

    def translate() -> tuple[tuple[str, ...], dict[str, Any]]:
        if not overwrite and os.path.lexists(target := as_path(path)):
            raise RuntimeError(f"{target} exists; overwrite=True would replace it")
        names, dtype = kwargs.get("dimension_names"), kwargs.get("dtype")
        dims = array.dims if names is None else checked_dims(names, array.ndim, str(path))
        stored = array.dtype if dtype is None else parse_dtype(dtype)
        return dims, {"dtype": stored, **options.for_zarr(str(path), kwargs, stored)}

    dims, arguments = steps.agree(translate)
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
