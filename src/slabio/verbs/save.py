"""Writing arrays, each rank its own slab."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from slabio.construct import with_distarrays
from slabio.loading.paths import PathLike
from slabio.parallel.comm import Comm, collective_call
from slabio.parallel.launch import as_comm, check_sole_writer
from slabio.saving.background import SAVES
from slabio.saving.driver import store
from slabio.saving.inputs import Payload, arrays_in, collect
from slabio.saving.options import Settings


def save(
    data: Any,
    path: PathLike,
    name: str | None = None,
    *,
    mode: str | None = None,
    append: str | None = None,
    duplicates: str | None = None,
    region: Any = None,
    dtype: Any = None,
    chunks: int | Sequence[int | None] | Mapping[str, int] | None = None,
    compression: str | None = None,
    level: int | None = None,
    fill_value: Any = None,
    keepbits: int | None = None,
    max_error: float | None = None,
    pack: Any = None,
    variables: Mapping[str, Mapping[str, Any]] | None = None,
    attrs: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    durable: bool = False,
    format: str | None = None,
    comm: Any = None,
    **options: Any,
) -> None:
    """Write one array or several. If it fails or is killed, the old file stays. Collective.

    Parameters
    ----------
    data
        A `DistArray` or a DTensor; an array that every rank holds alike (NumPy, PyTorch, xarray);
        a `Variable`; the result of `empty`; or a dict of those by name, a `Dataset`, a
        `xarray.Dataset` or a `DataTree`. A dict within a dict is a group.
    path
        The file or store.
    name
        The variable, by default the array's own name. With a dict, the group to put it into.
    mode
        ``"w"`` replaces the file, ``"x"`` refuses an existing one, ``"a"`` adds variables to it.
        By default the file is replaced, unless one of its data variables would vanish.
    append
        A dimension to extend; the first call creates it. Data without it is one step.
    duplicates
        With `append`, for times that the file has already: ``"first"`` keeps the file's steps,
        and ``"last"`` overwrites them. By default such times are refused.
    region
        The cells of an existing variable to overwrite, in any form of ``select=``. The data is
        broadcast to them. Its coordinates, if it has any, must equal those of the region.
        With ``"auto"``, for all dimensions or for some in a dict, they choose it.
    dtype
        The type to store. The cast may round, but not wrap, overflow or turn NaN into an integer.
    chunks
        A length for each axis, or a dict of some by dimension. -1 and None take the whole axis.
        True asks for the default chunks.
    compression, level
        ``"gzip"``, ``"zstd"``, ``"blosc"`` or ``"none"``. By default zstd for Zarr, else none.
    fill_value
        What NaN and masked cells are stored as; it becomes ``_FillValue``. Floats in netCDF
        declare NaN by default, and nothing with False.
    keepbits, max_error
        Round floats so that they compress better: to this many bits of mantissa, or so that no
        cell is off by more than this. Coordinates are never rounded.
    pack
        Store floats as integers with ``scale_factor`` and ``add_offset``: a type such as
        ``"int16"`` to span the data's own range, or ``(type, scale, offset)``.
    variables
        Options for single variables, by name, over those of the call: `dtype`, `chunks`,
        `compression`, `level`, ``shuffle``, `fill_value`, `keepbits`, `max_error` and `pack`.
    attrs
        The file's global attributes.
    memory
        The budget of each rank for a lazy xarray or dask object, in bytes or as ``"256MiB"``.
    durable
        Sync a new file to disk too. One that replaces or updates another always is.
    format
        By default from the extension.
    comm
        For data without a `DistArray`: the ranks that hold it. By default `world()`.
    **options
        Those of the format.

    Examples
    --------
    >>> for hour in range(3):
    ...     field = slabio.from_local(np.full((2, 4), hour), dims=("y", "x"), coords={"time": hour})
    ...     slabio.save(field, "run.nc", "rain", append="time", compression="gzip")
    >>> slabio.open("run.nc")["rain"]
    <Variable 'rain' (time: 3, y: 2, x: 4) int64>
      time (time: 3) float64 0 to 2 by 1
    """
    data = with_distarrays(data, comm)
    communicator = communicator_of(data, comm)

    def check() -> tuple[Payload, Settings]:
        check_communicators(data, comm, communicator)
        settings = Settings.given(
            path,
            mode=mode,
            append=append,
            duplicates=duplicates,
            region=region,
            dtype=dtype,
            chunks=chunks,
            compression=compression,
            level=level,
            fill_value=fill_value,
            keepbits=keepbits,
            max_error=max_error,
            pack=pack,
            variables=variables,
            memory=memory,
            durable=durable,
            format=format,
            **options,
        )
        SAVES.wait_for(settings.path)
        return collect(data, name, attrs), settings

    with collective_call("save", path, communicator) as team:
        store(team, *team.agree(check))


def communicator_of(data: Any, comm: Any) -> Comm:
    """The ranks that save `data`: those of its first `DistArray`, or else those of `comm`."""
    arrays = arrays_in(data)
    communicator = arrays[0].comm if arrays else as_comm(comm)
    if comm is None:
        check_sole_writer(communicator)
    return communicator


def check_communicators(data: Any, comm: Any, communicator: Comm) -> None:
    others = [array._comm for array in arrays_in(data)] + ([] if comm is None else [as_comm(comm)])
    for other in others:
        if (
            other is not communicator
            and other.size * communicator.size > 1
            and other != communicator
        ):
            raise ValueError("the arrays of one save, and its comm=, must share one communicator")
