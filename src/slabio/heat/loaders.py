"""Heat's loaders. Each finds its sources, joins them, and reads them into a Heat array."""

from __future__ import annotations

import errno
import glob
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from slabio.array import DistArray
from slabio.cf.packing import Packing
from slabio.construct import from_local
from slabio.engine.collective.reading import read_slab
from slabio.engine.source import Source
from slabio.errors import FormatError, naming, require, user_stacklevel
from slabio.file_formats.base import finish_alone
from slabio.geometry.grid import even_edges
from slabio.geometry.index import Array
from slabio.geometry.partition import Partition, parse_split
from slabio.geometry.selection import find_axis
from slabio.heat.bridge import (
    Default,
    DNDarray,
    HeatCast,
    WatchedCast,
    as_slices,
    check,
    check_zarr_call,
    comm_for,
    numpy_type,
)
from slabio.join.variables import concatenated
from slabio.labels import make_labels
from slabio.loading.catalogs import open_catalog
from slabio.loading.paths import PathLike, as_path, is_pattern, natural
from slabio.loading.request import Request, find_variable
from slabio.parallel.comm import team_of
from slabio.parallel.protocol import describe
from slabio.schema import default_dims
from slabio.structs import replace
from slabio.tensors import as_dndarray, holding_type, import_heat
from slabio.views.labelled import Labelled, relabelled
from slabio.views.mapped import Mapped


def load_hdf5(
    path: PathLike,
    dataset: str,
    dtype: Any = None,
    slices: Iterable[slice | None] | None = None,
    split: int | None = None,
    device: Any = None,
    comm: Any = None,
) -> DNDarray:
    """Read an HDF5 dataset as it is stored, without decoding. Collective.

    Parameters
    ----------
    path, dataset
        The file, and the dataset's name in it.
    dtype
        None keeps the stored type. A cast to integers cuts fractions off, and one that would
        wrap or overflow is an error.
    slices
        A slice with any step, or None, for each of the leading axes.
    split
        The axis to spread over the ranks, or None for a full copy on each.
    device, comm
        Heat's device and communicator; by default those that are set in Heat.

    Examples
    --------
    >>> slabio.save(np.arange(10), "count.h5", "n")
    >>> slabio.heat.load_hdf5("count.h5", "n", slices=[slice(1, None, 4)], split=0).numpy()
    array([1, 5, 9])
    """
    select = team_of(comm_for(comm)).agree(lambda: as_slices(slices))
    reading = Reading(path, dtype, split, device, comm, dataset=dataset, slices=select)
    with _raising({FormatError: OSError}):
        source = reading.one("hdf5", dataset)
        return reading.read(source, select[: source.schema.ndim])


def load_multiple_hdf5(
    folder: PathLike,
    dataset: str,
    dtype: Any = None,
    sorting_func: Callable[[list[Path]], list[Path]] | None = None,
) -> DNDarray:
    """Join a dataset of a folder's ``.h5`` and ``.hdf5`` files along split axis 0. Collective.

    Parameters
    ----------
    dtype
        None takes the smallest type that holds the values of all files.
    sorting_func
        Gets the paths on rank 0, and returns those to read, in order. By default they are sorted
        as text, so ``f10`` comes before ``f2``.

    Examples
    --------
    >>> for day in (1, 2):
    ...     slabio.save(np.full(2, day), f"day{day}.h5", "n")
    >>> slabio.heat.load_multiple_hdf5(".", "n").numpy()
    array([1, 1, 2, 2])
    """
    reading = Reading(folder, dtype, 0, None, None, dataset=dataset, sorting_func=sorting_func)

    def find() -> list[str]:
        if not os.path.isdir(reading.path):
            raise ValueError(f"{reading.path} is not a folder")
        paths = [Path(folder, os.path.basename(p)) for p in _files(reading.path, ".h5", ".hdf5")]
        if not (chosen := list(map(os.path.abspath, (sorting_func or list)(sorted(paths))))):
            raise ValueError(f"sorting_func kept none of the files in {reading.path}")
        return chosen

    with _raising({FormatError: OSError}):
        return reading.read(reading.many(reading.team.from_root(find), "hdf5", dataset))


def load_netcdf(
    path: PathLike,
    variable: str,
    dtype: Any = Default.FLOAT32,
    split: int | None = None,
    device: Any = None,
    comm: Any = None,
) -> DNDarray:
    """Read a netCDF variable. Collective.

    Packed values are unpacked, and missing cells hold the file's fill value. The arguments are
    as for `load_hdf5`; the default `dtype` warns if it drops fractions or integer digits.

    Examples
    --------
    >>> slabio.save(np.array([0.5, 1.5]), "level.nc", "h")
    >>> slabio.heat.load_netcdf("level.nc", "h").numpy()
    array([0.5, 1.5], dtype=float32)
    """
    reading = Reading(path, dtype, split, device, comm, variable=variable)
    with _raising({FormatError: OSError, KeyError: IndexError}):
        source = reading.one("netcdf", variable)
        return reading.read(reading.team.agree(lambda: unpacked(source, reading.path)))


def load_csv(
    path: PathLike,
    header_lines: int = 0,
    sep: str = ",",
    dtype: Any = Default.FLOAT32,
    encoding: str = "utf-8",
    split: int | None = None,
    device: Any = None,
    comm: Any = None,
) -> DNDarray:
    """Read a table of numbers. Collective.

    Parameters
    ----------
    header_lines
        How many lines to skip.
    sep, encoding
        What stands between two cells, and the file's text encoding.
    dtype, split, device, comm
        As for `load_netcdf`.

    Examples
    --------
    >>> slabio.save(np.eye(2), "eye.csv", header=["a", "b"])
    >>> slabio.heat.load_csv("eye.csv", header_lines=1, split=0).shape
    (2, 2)
    """
    from slabio.file_formats.csv.dialect import check_separator

    options: dict[str, Any] = {"header_lines": header_lines, "sep": sep, "encoding": encoding}
    reading = Reading(path, dtype, split, device, comm, splits=(0, 1, None), **options)
    try:
        check_separator(sep)
    except ValueError:
        return reading.from_blocks(lambda: _rows_between(reading, **options), axis=0)
    return reading.read(reading.one("csv", decimal=".", index=False, empty_rows=True, **options))


def _rows_between(reading: Reading, header_lines: int, sep: str, encoding: str) -> list[Array]:
    """Read this rank's rows, for separators that the CSV reader does not take, such as ``::``."""

    def lines() -> Iterator[str]:
        with open(reading.path, encoding=encoding) as file:
            yield from filter(str.strip, itertools.islice(file, header_lines, None))

    count = sum(1 for _ in lines())
    rows = reading.share(range(count))
    if not rows:
        return [] if count else [np.empty((0, 0))]
    mine = itertools.islice(lines(), rows[0], rows[-1] + 1)
    try:
        return [np.array([line.split(sep) for line in mine], np.float64)]
    except ValueError as error:
        raise naming(reading.path, error) from None


def load_csv_from_folder(
    path: PathLike,
    dtype: Any = Default.INT32,
    split: int | None = 0,
    device: Any = None,
    comm: Any = None,
    func: Callable[[Any], Any] | None = None,
) -> DNDarray:
    """Join a folder's ``.csv`` files, below their first lines, along the split axis. Collective.

    Parameters
    ----------
    dtype, split, device, comm
        As for `load_npy_from_path`.
    func
        Gets each file once, on one of the ranks, as a pandas DataFrame, and returns the table to
        use in its place.

    Examples
    --------
    >>> for day in (1, 2):
    ...     slabio.save(np.array([[day, 7]]), f"day{day}.csv", header=["day", "level"])
    >>> slabio.heat.load_csv_from_folder(".", func=lambda table: table[["day"]]).numpy().T
    array([[1, 2]], dtype=int32)
    """
    reading = Reading(path, dtype, split, device, comm, func=func)
    paths = reading.team.from_root(lambda: _files(reading.path, ".csv"))
    if func is None:
        options = {"sep": ",", "decimal": ".", "header_lines": 1, "index": False}
        return reading.read(reading.many(paths, "csv", None, empty_rows=True, **options))
    return reading.from_blocks(lambda: [_transformed(p, func) for p in reading.share(paths)])


def _transformed(path: str, func: Callable[[Any], Any]) -> Array:
    """Read one CSV file with pandas, and return the numbers that `func` makes of it."""
    try:
        values = np.asarray(func(require("pandas", "heat").read_csv(path)))
    except Exception as error:
        raise naming(path, error) from None
    # pandas turns a table into Python objects if it has booleans beside numbers.
    if values.dtype.kind == "O":
        values = np.array(values.ravel().tolist()).reshape(values.shape)
    if values.dtype.kind not in "biufc":
        raise TypeError(f"{path}: func must return a table of numbers; drop the other columns")
    return values


def load_npy_from_path(
    path: PathLike,
    dtype: Any = Default.INT32,
    split: int | None = 0,
    device: Any = None,
    comm: Any = None,
) -> DNDarray:
    """Join a folder's ``.npy`` files, ``f2`` before ``f10``, along the split axis. Collective.

    With ``split=None`` they are joined along axis 0. The other arguments are as for
    `load_hdf5`; the default `dtype` warns if it drops fractions.

    Examples
    --------
    >>> np.save("a.npy", [1, 2]); np.save("b.npy", [3])
    >>> slabio.heat.load_npy_from_path(".").numpy()
    array([1, 2, 3], dtype=int32)
    """
    reading = Reading(path, dtype, split, device, comm)
    return reading.read(
        reading.many(reading.team.from_root(lambda: _files(reading.path, ".npy")), "npy")
    )


def load_zarr(
    path: PathLike,
    variable: str | None = None,
    split: int | None = 0,
    device: Any = None,
    comm: Any = None,
    slices: slice | Iterable[slice | None] | None = None,
    **kwargs: Any,
) -> DNDarray:
    """Read a Zarr array as it is stored, without decoding. Collective.

    Parameters
    ----------
    variable
        The array's path in a group. With wildcards, the matches are sorted as text and joined
        along the split axis, or axis 0 if there is none.
    split, device, comm, slices
        As for `load_hdf5`. The slices apply to the joined array.
    **kwargs
        ``dtype``, as for `load_hdf5`. Other keywords, which Heat hands to zarr, are ignored.

    Examples
    --------
    >>> slabio.save({"r1/n": np.array([1, 2]), "r2/n": np.array([3])}, "runs.zarr")
    >>> slabio.heat.load_zarr("runs.zarr", "r*/n").numpy()
    array([1, 2, 3])
    """
    select = team_of(comm_for(comm)).agree(lambda: check_zarr_call(path, slices))
    name = "" if variable is None else variable
    reading = Reading(path, kwargs.get("dtype"), split, device, comm, variable=name, slices=select)
    paths = reading.team.from_root(lambda: _zarr_arrays(reading.path, name.strip("/")))
    source = reading.many(paths, "zarr")
    if len(select) > source.schema.ndim:
        raise ValueError(f"{path}: {len(select)} slices for {source.schema.ndim} axes")
    return reading.read(source, select)


def _zarr_arrays(store: str, name: str) -> list[str]:
    """Return the folders of the arrays that `name` matches, with zarr's own error types."""
    import zarr

    if os.path.exists(os.path.join(store, name)) or not is_pattern(name):
        paths = [os.path.join(store, name)]
        if not os.path.isdir(paths[0]):
            raise zarr.errors.ArrayNotFoundError(f"there is no array at {paths[0]}")
        zarr.open_array(paths[0], mode="r")
        return paths
    paths = [os.path.join(store, found) for found in sorted(glob.glob(name, root_dir=store))]
    if not (paths := list(filter(os.path.isdir, paths))):
        raise FileNotFoundError(errno.ENOENT, f"no array in {store} matches {name!r}")
    return paths


def _files(folder: str, *extensions: str) -> list[str]:
    names = sorted((name for name in os.listdir(folder) if name.endswith(extensions)), key=natural)
    if not names:
        raise ValueError(f"the folder {folder} holds no {' or '.join(extensions)} files")
    return [os.path.join(folder, name) for name in names]


@contextmanager
def _raising(kinds: dict[type[Exception], type[Exception]]) -> Iterator[None]:
    """Convert errors to the types that scripts written for Heat catch."""
    try:
        yield
    except tuple(kinds) as error:
        kind = next(new for old, new in kinds.items() if isinstance(error, old))
        raise kind(describe(error)) from error


class Reading:
    """The state of one call of a loader. Creating it is collective, and so are its methods."""

    def __init__(
        self,
        path: PathLike,
        dtype: Any,
        split: int | None,
        device: Any,
        comm: Any,
        splits: Sequence[int | None] = (),
        **others: Any,
    ) -> None:
        heat = import_heat()
        self._heat_comm = heat.sanitize_comm(comm)
        self._comm = comm_for(self._heat_comm)
        self.team = team_of(self._comm)

        def normalise() -> tuple[str, np.dtype[Any] | None, Any]:
            if splits and split not in splits:
                raise ValueError(f"{path}: split must be one of {splits}, not {split!r}")
            if not isinstance(split, Integral | None):
                raise TypeError(f"split must be an int or None, not {type(split).__name__}")
            named = dtype.heat_type if isinstance(dtype, Default) else dtype
            kind = None if named is None else numpy_type(named)
            return as_path(path), kind, heat.sanitize_device(device)

        self.path, self._dtype, self._device = self.team.agree(normalise)
        check(self.team, path=self.path, dtype=self._dtype, split=split, **others)
        self._split = split
        self._cast = (WatchedCast if isinstance(dtype, Default) else HeatCast)(self.path)

    def one(self, format: str, name: str | None = None, **options: Any) -> Source:
        """Return the source of a variable in the file at `path`, without decoding."""
        request = Request.of(self.path, name, None, False, None, None, format, options)
        catalog = open_catalog(self.team, request)
        return self.team.agree(lambda: find_variable(catalog, request.name, self.path)[1])

    def many(
        self, paths: Sequence[str], format: str, name: str | None = None, **options: Any
    ) -> Source:
        """Return a variable of several files, joined along the split axis whatever its labels."""
        request = Request.of(self.path, name, None, False, None, None, format, options)

        def inspect(path: str) -> Source:
            source = find_variable(finish_alone(request.inspect(path)), request.name, path)[1]
            return relabelled(source, dims=default_dims(source.schema.ndim), attrs={}, coords=())

        shares = self.team.from_all(lambda: list(map(inspect, self.share(paths))))
        parts = [part for share in shares for part in share]
        if len(parts) == 1:
            return parts[0]
        return self.team.agree(
            lambda: concatenated(parts, paths, self._joined_axis(parts[0].schema.ndim))
        )

    def share(self, items: Sequence[Any]) -> Sequence[Any]:
        """Return the consecutive part of `items` that falls to this rank. Not collective."""
        start, stop = even_edges(len(items), self.team.size)[self.team.rank :][:2]
        return items[start:stop]

    def read(self, source: Source, select: tuple[slice, ...] = ()) -> DNDarray:
        """Read the selected cells of a source into a Heat array."""

        def locate() -> tuple[Source, tuple[int, ...]]:
            variable = Labelled(None, source, {}).select(select)
            return variable.located(), parse_split(self._split, variable.source.schema.dims)

        def convert() -> Source:
            schema, dtype = located.schema, self._type_for(located.schema.dtype)
            if dtype == schema.dtype:
                return located
            return Mapped(replace(schema, dtype=dtype), located, self._cast)

        located, axes = self.team.from_root(locate)
        partition = Partition.balanced(located.schema.shape, axes, self.team.size)
        local = read_slab(self.team, self.team.agree(convert), partition)
        labels = make_labels(partition.shape, None)
        return self._finish(DistArray(local, partition, labels, self._comm))

    def from_blocks(self, make: Callable[[], list[Array]], axis: int | None = None) -> DNDarray:
        """Join the blocks that `make` gives on the ranks, by default along the split axis."""
        blocks = self.team.agree(make)
        shares = self.team.from_all(lambda: [(block.shape, block.dtype) for block in blocks])

        def join() -> tuple[Array, int]:
            shapes, types = zip(*(fact for share in shares for fact in share), strict=True)
            along = self._joined_axis(len(shapes[0])) if axis is None else axis
            dtype = self._type_for(np.result_type(*set(types)))
            nothing = np.empty((*shapes[0][:along], 0, *shapes[0][along + 1 :]), dtype)
            cast = [self._cast.to(block, dtype) for block in blocks]
            try:
                return np.concatenate([nothing, *cast], along), along
            except ValueError:
                raise ValueError(
                    f"{self.path}: the shapes {sorted(set(shapes))} do not join along axis {along}"
                ) from None

        array = from_local(*self.team.agree(join), comm=self._comm)
        blocks.clear()
        return self._finish(array.resplit(self._split))

    def _joined_axis(self, ndim: int) -> int:
        return find_axis(self._split or 0, default_dims(ndim), f"{self.path}: split")

    def _type_for(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        dtype = holding_type(stored, self.path) if self._dtype is None else self._dtype
        self._cast.check_types(stored, dtype)
        return dtype

    def _finish(self, array: DistArray) -> DNDarray:
        """Warn if the default type lost digits, and wrap the slabs in a Heat array."""
        if isinstance(cast := self._cast, WatchedCast):
            losses = [loss for found in self.team.from_all(lambda: cast.losses) for loss in found]
            if losses:
                # A filter may turn warnings into errors on some ranks only.
                self.team.agree(partial(self._warn, losses[0]))
        assert not isinstance(array.split, tuple)
        slabs = array.local, array.shape, array.split, array.is_balanced
        return self.team.agree(
            lambda: as_dndarray(*slabs, self._comm, self._device, self.path, self._heat_comm)
        )

    def _warn(self, loss: str) -> None:
        warnings.warn(
            f"{self.path}: the default type, {self._dtype}, turns {loss}; pass dtype=None to keep "
            f"the stored type, or dtype=ht.{self._dtype} to accept this",
            UserWarning,
            stacklevel=user_stacklevel(),
        )


def unpacked(source: Source, what: str) -> Source:
    """Apply CF's scale and offset to a source. As in Heat, missing cells keep their value."""
    packing = Packing.of(source.schema, what)
    if packing is None or not (packing.is_scaled or packing.signed != packing.stored):
        return source
    schema = replace(source.schema, dtype=packing.result_type(wants_float=False))
    return Mapped(schema, source, partial(_unpack, packing))


def _unpack(packing: Packing, values: Array, out: Array) -> None:
    signed = values.view(packing.signed)
    missing = np.isin(signed, packing.missing)
    markers = signed[missing]
    replace(packing, missing=())(values, out)
    out[missing] = markers
