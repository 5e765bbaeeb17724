"""`load`: reading one variable into a distributed array."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from slabio.array import DistArray, Split
from slabio.dataset.slabs import load_variables
from slabio.loading.catalogs import agree_on, read_latest
from slabio.loading.paths import Sources
from slabio.loading.request import Concat, Request
from slabio.parallel.comm import collective_call
from slabio.parallel.launch import as_comm
from slabio.views.labelled import Labelled


def load(
    source: Sources,
    name: str | None = None,
    *,
    split: Split = 0,
    select: Any = None,
    sel: Mapping[str, Any] | None = None,
    points: Mapping[str, Any] | None = None,
    dtype: Any = None,
    decode: bool | Literal["mask"] = True,
    concat: Concat = None,
    stack: str | None = None,
    format: str | None = None,
    comm: Any = None,
    **options: Any,
) -> DistArray:
    """Read a variable, each rank its own slab. Collective.

    Parameters
    ----------
    source
        A file or store, a URL, or a zarr-python ``Store``; or many, as a list (in its order), a
        glob or a folder (in the order of the coordinate that they are joined along, or else of
        their names).
    name
        The variable, ``group/name`` for a nested one, or a wildcard over several. It may be left
        out where there is one data variable.
    split
        The axis or dimension of the result to spread over the ranks, a tuple of them for a
        process grid, or None for a full copy on each rank.
    select
        Integers, slices, ``...`` and 1-D integer or boolean arrays, each applied to its own axis:
        as a tuple, or as a dict by dimension name. Of a ragged variable, such as particles,
        ``{"time": 3}`` takes one step's share.
    sel
        Cells by the values of their coordinates, applied before `select`. A slice includes both
        ends, whichever way the coordinate runs, and wraps round for a longitude. Dates are text in
        the file's calendar, and ``"2000-06"`` is all of June. A number takes the nearest cell and
        drops the dimension, and a list takes the nearest to each. Slices of a 2-D latitude and
        longitude give the smallest box of cells that holds them.
    points
        Lists of equal length by coordinate, such as ``{"lat": [...], "lon": [...]}``. The nearest
        cell to each point is taken, along a new last dimension ``point``. Further keys, such as
        ``"name"``, become its coordinates.
    dtype
        By default the stored type. A cast may round, but one that would wrap, overflow or turn
        NaN into an integer is an error.
    decode
        Apply ``scale_factor``, ``add_offset`` and ``_Unsigned``, and mark missing cells: those
        that hold ``_FillValue``, ``missing_value`` or netCDF's default fill value. Floats get NaN,
        and integers that have any become a masked array. With ``"mask"``, cells outside the
        valid range are missing too.
    concat, stack
        For many sources: the existing axis or dimension to join along, or the name of a new one.
        A tuple of dimensions, such as ``("y", "x")``, joins tiles: by their coordinates, or by
        their places in a nested list of sources.
    format
        By default from the file's signature, then its extension.
    comm
        An mpi4py communicator, `SELF`, or None for `world()`.
    **options
        Those of the format, and for many sources: ``order``, which is ``"coords"`` or a sort key
        for the paths; ``duplicates``, ``"first"`` or ``"last"``, to keep one of the steps with
        the same coordinate; and ``join="override"``, to take what is not joined from the first
        file unchecked.

    Examples
    --------
    >>> slabio.save(np.arange(12.0).reshape(3, 4), "field.npy")
    >>> slabio.load("field.npy", split=1, select=(slice(1, None), [0, 3])).gather()
    array([[ 4.,  7.],
           [ 8., 11.]])
    >>> lon = {"lon": [0.0, 90.0, 180.0, 270.0]}
    >>> slabio.save(slabio.distribute([5, 6, 7, 8], dims=["lon"], coords=lon), "ring.nc", "n")
    >>> part = slabio.load("ring.nc", sel={"lon": slice(-100, 100)})
    >>> part.gather(), part.coords["lon"].values
    (array([8, 5, 6]), array([-90.,   0.,  90.]))
    >>> slabio.load("ring.nc", points={"lon": [-80, 100]}).gather()
    array([8, 6])
    """
    communicator = as_comm(comm)
    with collective_call("load", source, communicator) as team:
        options |= {"sel": sel, "points": points}
        make = partial(Request.of, source, name, dtype, decode, concat, stack, format, options)
        request = agree_on(team, make, split=split, select=select)

        def read(choose: Callable[[], Labelled]) -> DistArray:
            return load_variables(communicator, lambda: [(choose(), split)], request.label)[0]

        return read_latest(team, request, select, read)
