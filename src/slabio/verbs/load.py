"""`load`: reading one variable into a distributed array."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from slabio.array import DistArray, Split
from slabio.dataset import load_variables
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
        A file or store; or many, as a list (in its order), a glob or a folder (in the order of the
        coordinate that they are joined along, or else of their names).
    name
        The variable, ``group/name`` for a nested one, or a wildcard over several. It may be left
        out where there is one data variable.
    split
        The axis or dimension of the result to spread over the ranks, a tuple of them for a
        process grid, or None for a full copy on each rank.
    select
        Integers, slices, ``...`` and 1-D integer or boolean arrays, each applied to its own axis:
        as a tuple, or as a dict by dimension name.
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
    """
    communicator = as_comm(comm)
    with collective_call("load", source, communicator) as team:
        make = partial(Request.of, source, name, dtype, decode, concat, stack, format, options)
        request = agree_on(team, make, split=split, select=select)

        def read(choose: Callable[[], Labelled]) -> DistArray:
            return load_variables(communicator, lambda: [(choose(), split)], request.label)[0]

        return read_latest(team, request, select, read)
