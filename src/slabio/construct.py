"""Making a `DistArray` from arrays in memory."""

from __future__ import annotations

import math
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, overload

import numpy as np

from slabio.array import DistArray, Split
from slabio.dtensors import box_of, comm_of, is_dtensor, partition_of, plainly_sharded
from slabio.geometry.index import Array, Box, Shape, view
from slabio.geometry.partition import Partition, parse_split, process_grid
from slabio.labels import Labels, as_block, as_numpy, is_xarray, labels_of, make_labels
from slabio.parallel.comm import Team, team_of
from slabio.parallel.launch import as_comm, comm_of_parts
from slabio.schema import Coordinate
from slabio.structs import replace


def from_local(
    block: Any,
    split: Split = 0,
    *,
    name: str | None = None,
    dims: Sequence[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    comm: Any = None,
    grid: Sequence[int] | None = None,
) -> DistArray:
    """Join each rank's block, of any length, in the order of the ranks. Collective.

    Parameters
    ----------
    block
        A NumPy, PyTorch, CuPy, JAX or xarray array. A C-ordered one on the CPU is not copied.
        For a DTensor, `split`, `grid` and the ranks follow from its placements.
    split
        The axis, or the axes of a process grid. None means that every rank holds it all.
    name, dims, attrs
        The array's name, the names of its axes, and its attributes. Rank 0's are used.
    coords
        By name: values, ``(values, attrs)``, ``(dims, values)`` or ``(dims, values, attrs)``.
        The values are those of the whole array, or those of this rank's block. A
        `DistArray` is a coordinate that stays split over the ranks, and is saved with the array.
    comm
        An mpi4py communicator, a process group of ``torch.distributed``, `SELF`, or None for
        `world()`.
    grid
        How many ranks lie along each split axis, the last varying fastest. By default the shape
        of a Cartesian communicator; or else counts as equal as can be, the larger first, as
        ``MPI_Dims_create`` gives them.

    Examples
    --------
    >>> rank = slabio.world().rank
    >>> slabio.from_local(np.full((2, 3), rank), dims=("y", "x"), name="rank")
    <DistArray 'rank' (y: 2, x: 3) int64, split=0; rank 0 of 1 holds [0:2, 0:3]>
    """
    if is_dtensor(block):
        return _from_dtensor(block, comm, name=name, dims=dims, attrs=attrs, coords=coords)
    communicator = comm_of_parts(comm)
    team = team_of(communicator)

    prepared: list[tuple[Array, Labels, tuple[int, ...]]] = []

    def facts() -> dict[str, Any]:
        ((local, labels, axes),) = prepared
        kind = local.dtype.kind if local.dtype.kind in "SU" else local.dtype
        found = {"the type": kind, "dims": labels.dims, "split": axes, "grid": grid}
        return {**found, "coords": sorted({*labels.coords, *labels.split_coords})}

    def report() -> tuple[Shape, int, dict[str, Any] | None]:
        """A solver may call for every field at every step, so one message tells all."""
        values, own = labels_of(block)
        local = as_block(values, contiguous=True)
        labels = make_labels(local.shape, own, name, dims, attrs, coords, checked=False)
        prepared.append((local, labels, parse_split(split, labels.dims)))
        named = None if team.rank else {"name": labels.name, "attrs": labels.attrs}
        return local.shape, zlib.crc32(repr(facts()).encode()) if team.size > 1 else 0, named

    with team.together() if team.size > 1 else nullcontext():
        shapes, codes, (named, *_) = zip(*team.from_all(report), strict=True)
        if len(set(codes)) > 1:
            team.same(facts)
        ((local, labels, axes),) = prepared
        if local.dtype.kind in "SU":  # Each rank's text is as wide as its own longest.
            widest = np.result_type(*team.from_all(lambda: local.dtype))
            local = local.astype(widest, copy=False)
        default = process_grid(team.size, len(axes), team.topology)
        parts = default if grid is None else tuple(grid)
        if axes and (len(parts) != len(axes) or math.prod(parts) != team.size or min(parts) < 1):
            raise ValueError(f"grid={parts} does not arrange {team.size} ranks along {axes}")
        partition = Partition.of_blocks(shapes, axes, parts)
        if labels.coords or labels.split_coords:
            boxes = [partition.box(rank) for rank in range(team.size)]
            labels = replace(
                labels, coords=joined_coordinates(team, labels, partition.shape, boxes)
            )
        labels = replace(labels, **named) if team.rank else labels
        return DistArray(local, partition, labels, communicator)


def _from_dtensor(tensor: Any, comm: Any, **given: Any) -> DistArray:
    communicator, shape = comm_of(tensor, comm), tuple(tensor.shape)
    team, tensor = team_of(communicator), plainly_sharded(tensor)

    def prepare() -> tuple[Array, Labels]:
        local = as_numpy(tensor.to_local(), contiguous=True)
        return local, make_labels(shape, None, **given, checked=False)

    with team.together():
        local, labels = team.agree(prepare)
        team.same(lambda: {"shape": shape, "the type": local.dtype, "dims": labels.dims})
        boxes = team.from_all(lambda: box_of(tensor))
        partition = team.agree(lambda: partition_of(shape, boxes))
        if local.shape != (slab := partition.local_shape(team.rank)):
            local = np.empty(slab, local.dtype)  # The slab of a replica is empty.
        coords = joined_coordinates(team, labels, shape, boxes)
        name, attrs = team.from_root(lambda: (labels.name, labels.attrs))
        labels = replace(labels, name=name, attrs=dict(attrs), coords=coords)
        return DistArray(local, partition, labels, communicator)


def with_distarrays(data: Any, comm: Any) -> Any:
    """Convert each DTensor in the data of a save to a `DistArray`. Collective if there is one."""
    if "torch.distributed.tensor" not in sys.modules:
        return data
    if is_dtensor(data):
        return _from_dtensor(data, comm)
    if isinstance(data, dict) and any(is_dtensor(v) or isinstance(v, dict) for v in data.values()):
        return {name: with_distarrays(value, comm) for name, value in data.items()}
    return data


def joined_coordinates(
    team: Team, labels: Labels, shape: Shape, boxes: Sequence[Box]
) -> dict[str, Coordinate]:
    """Return the global coordinates, where ranks may have only those of their box. Collective."""
    # Numbers in different units cannot be joined; xarray picks those of dates by the block.
    facts = {
        f"the units of {key!r}": str(coord.attrs.get("units"))
        for key, coord in labels.coords.items()
    }
    team.same(lambda: {**facts, "coords": sorted({*labels.coords, *labels.split_coords})})
    if labels.split_coords:
        team.agree(lambda: make_labels(shape, None, dims=labels.dims, coords=labels.split_coords))
    whole, joined = dict(zip(labels.dims, shape, strict=True)), dict(labels.coords)
    partial = [k for k, c in joined.items() if c.values.shape != tuple(map(whole.get, c.dims))]
    for key in sorted(set().union(*team.from_all(lambda: partial))) if joined else ():
        joined[key] = _join_coordinate(team, key, joined[key], labels.dims, shape, boxes)
    return joined


def _join_coordinate(
    team: Team,
    name: str,
    coord: Coordinate,
    dims: tuple[str, ...],
    whole: Shape,
    boxes: Sequence[Box],
) -> Coordinate:
    """Assemble one global coordinate from the values that each rank has for its box."""
    axes = [dims.index(dim) for dim in coord.dims]
    parts = team.from_all(lambda: coord.values)

    def join() -> Coordinate:
        shape = tuple(whole[axis] for axis in axes)
        values = np.empty(shape, np.result_type(*(part for part in parts if part.size), parts[0]))
        is_given = np.zeros(shape, bool)
        for rank, part in enumerate(parts):
            box = [] if part.shape == shape else [boxes[rank][axis] for axis in axes]
            place = view(values, box)
            if part.shape != place.shape:
                raise ValueError(
                    f"the coordinate {name!r} has shape {part.shape} on rank {rank}; it needs "
                    f"{shape} for the whole array, or {place.shape} for that rank's block"
                )
            place[...], view(is_given, box)[...] = part, True
        if not is_given.all():
            raise ValueError(
                f"no rank has all of the coordinate {name!r}, and their blocks leave gaps; give "
                "the values of the whole array"
            )
        return replace(coord, values=values)

    return team.agree(join)


@overload
def distribute(
    whole: Mapping[Any, Any], split: Split = ..., *, comm: Any = ...
) -> dict[str, DistArray]: ...
@overload
def distribute(
    whole: Any,
    split: Split = ...,
    *,
    name: str | None = ...,
    dims: Sequence[str] | None = ...,
    attrs: Mapping[str, Any] | None = ...,
    coords: Mapping[str, Any] | None = ...,
    comm: Any = ...,
) -> DistArray: ...
def distribute(
    whole: Any,
    split: Split = 0,
    *,
    name: str | None = None,
    dims: Sequence[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    comm: Any = None,
) -> DistArray | dict[str, DistArray]:
    """Split an array that every rank holds; each keeps a copy of its slab. Collective.

    The arguments are those of `from_local`. A `xarray.DataArray` brings its own labels, and
    only the slab of a lazy one is read. A `xarray.Dataset` gives a dict of its data variables,
    of which those that lack the split dimension are copied to every rank.

    Examples
    --------
    >>> a = slabio.distribute(np.zeros(3), dims=["x"], coords={"x": ([0, 5, 10], {"units": "m"})})
    >>> a.coords["x"].values
    array([ 0,  5, 10])
    """
    communicator = as_comm(comm)
    team = team_of(communicator)
    if is_xarray(whole, "Dataset"):
        splits = team.agree(lambda: _splits_in(whole, split, name or dims or attrs or coords))
        team.same(lambda: {"the variables": list(splits)})
        return {
            key: distribute(whole[key], axes, name=key, comm=communicator)
            for key, axes in splits.items()
        }

    def cut() -> DistArray:
        values, own = labels_of(whole)
        values = values if len(getattr(values, "shape", ())) else as_block(values)
        shape = tuple(values.shape)
        labels = make_labels(shape, own, name, dims, attrs, coords)
        partition = team.balanced(shape, parse_split(split, labels.dims))
        slab = values[partition.box(team.rank)] if shape else values
        return DistArray(as_block(slab).copy(), partition, labels, communicator)

    array = team.agree(cut)
    team.same(
        lambda: {
            "shape": array.shape,
            "type": array.dtype,
            "dims": array.dims,
            "split": array.split,
        }
    )
    return array


def _splits_in(dataset: Any, split: Split, labels: object) -> dict[str, Split]:
    """Return for each variable of an `xarray.Dataset` those of the split axes that it has."""
    if labels:
        raise TypeError("a Dataset has its own labels; pass no name, dims, attrs or coords")
    wanted = split if isinstance(split, tuple | list) else () if split is None else (split,)
    if unknown := [dim for dim in wanted if isinstance(dim, str) and dim not in dataset.dims]:
        raise ValueError(f"split={unknown[0]!r} is not among the dimensions {tuple(dataset.dims)}")
    return {
        key: [a for a in wanted if (a in v.dims if isinstance(a, str) else -v.ndim <= a < v.ndim)]
        for key, v in dataset.items()
    }
