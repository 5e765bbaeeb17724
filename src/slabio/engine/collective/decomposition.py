"""The ranks' own parts of a grid, and their way to and from the slabs of a partition.

The engine reads and writes by a `Partition`: a grid with at most one block for each rank. If the
cells that the ranks own form a grid, they are that partition. Otherwise a partition is made with
slabs in proportion to the parts, and cells are exchanged between the parts and the slabs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from slabio.engine.collective.reading import SlabRead
from slabio.engine.collective.rearrangement import (
    MOST_FORMS,
    FieldArrays,
    FieldForm,
    Passage,
    Rearrangement,
)
from slabio.engine.source import Source, allocate
from slabio.geometry.index import Array, Box, Shape
from slabio.geometry.partition import Partition
from slabio.geometry.parts import Part
from slabio.geometry.pieces import check_cover
from slabio.parallel.comm import Team
from slabio.parallel.scratch import Scratch


class _Report(NamedTuple):
    """What each rank tells all others of its part."""

    hull: Box
    owned_cells: int
    boxes: int
    is_one_box: bool
    loads_what_it_owns: bool
    scattered_axis: int | None
    cut_axes: set[int]


class FieldGeometry(NamedTuple):
    """Where the cells of the fields with some dimensions and shape lie on this rank."""

    form: FieldForm
    partition: Partition
    slab_shape: Shape
    block_shapes: list[Shape]
    bare_shapes: list[Shape]
    """Those of the blocks without their ghost cells."""
    owned: Box
    """Where the part is one box: its owned cells in the block."""
    bare_owned: Box

    def has_halo(self, blocks: Sequence[Array]) -> bool:
        """Tell whether the blocks have their ghost cells. `ValueError` if they do not fit."""
        shapes, full, bare = [block.shape for block in blocks], self.block_shapes, self.bare_shapes
        if shapes == full:
            return True
        if shapes != bare:
            expected = bare if shapes[0] == bare[0] else full
            n = next(n for n, shape in enumerate(shapes) if shape != expected[n])
            raise ValueError(
                f"{f'block {n}' if len(shapes) > 1 else 'the block'} has shape {shapes[n]}, but "
                f"its part has {bare[n]}, and {full[n]} with its ghost cells"
            )
        return False

    def slab_in(self, block: Array) -> Array:
        """Return the slab as a view of the block, where the parts are the partition."""
        has_halo = block.shape == self.block_shapes[0] or self.has_halo([block])
        slab = block[self.owned if has_halo else self.bare_owned]
        return slab if slab.size else slab.reshape(self.slab_shape)


class Decomposition:
    """The parts of all ranks, checked and planned. Making one is collective.

    `balanced` is the partition that the parts were taken from, if there is one. Unless `gaps` are
    allowed, every cell must have an owner.
    """

    def __init__(
        self, team: Team, part: Part, dims: Sequence[str], balanced: Partition | None, *, gaps: bool
    ) -> None:
        self._team, self._part, self._dims, shape = team, part, tuple(dims), part.shape
        reports = team.from_all(self._report)
        scattered = team.agree(partial(self._scattered_axis, {r.scattered_axis for r in reports}))
        grid = balanced or team.agree(partial(Partition.of_boxes, shape, [r.hull for r in reports]))
        cut = set(balanced.axes if balanced else ()).union(*(report.cut_axes for report in reports))
        scattered = scattered if scattered in cut else None
        choices = sorted(cut or range(len(shape))) if scattered is None else [scattered]
        slabs = grid or Partition.weighted(shape, [r.owned_cells for r in reports], choices)
        self._partition = slabs
        self._cut = cut | {axis for axis, count in enumerate(slabs.grid.counts) if count != 1}
        self._loads_what_it_owns = all(report.loads_what_it_owns for report in reports)
        self._rearrange = partial(Rearrangement, team, part, slabs, scattered)
        self._loaded: Rearrangement | None = None
        self.busy_ranks = [rank for rank, report in enumerate(reports) if report.boxes]
        """The ranks that have a block."""
        is_view = grid and all(report.is_one_box for report in reports)
        self.saved = saved = None if is_view else self._rearrange(owned=True)
        """The way of the owned cells into the slabs. None if they are the slabs."""
        self.slab_has_gaps = saved is not None and team.agree(
            lambda: check_cover(slabs.box(team.rank), saved.in_slab, scattered, gaps=gaps)
        )
        self.geometry = functools.lru_cache(MOST_FORMS)(self._geometry)

    def _report(self) -> _Report:
        part, cells = self._part, int(self._part.owned_sizes.prod(1).sum())
        kind = part.is_one_box, part.loads_what_it_owns
        return _Report(
            part.hull(), cells, len(part.cells), *kind, part.scattered_axis, part.cut_axes()
        )

    def _scattered_axis(self, found: set[int | None]) -> int | None:
        axes = sorted(axis for axis in found if axis is not None)
        names = [self._dims[axis] for axis in axes]
        if len(axes) > 1:
            raise ValueError(f"the parts have scattered indices along {names}; only one axis can")
        if axes and any(self._part.halo[axes[0]]):
            raise ValueError(
                f"{names[0]!r} has scattered indices, so it cannot have a halo; list the ghost "
                "cells in the part, and leave them out of owned="
            )
        return min(axes, default=None)

    def _geometry(self, dims: tuple[str, ...], shape: Shape) -> FieldGeometry:
        """Work out the geometry of a field, and refuse one that does not fit. Not collective."""
        part, names = self._part, self._dims
        axes = tuple(names.index(dim) if dim in names else None for dim in dims)
        if lacking := [names[axis] for axis in sorted(self._cut) if axis not in axes]:
            raise ValueError(f"the ranks divide {lacking[0]!r}, which is not among {dims}")
        if not set(dims) & set(names) or len(set(dims)) < len(dims):
            raise ValueError(f"{dims} must have one of {names} or more, and no name twice")
        form, partition = FieldForm(axes, shape), self._partition.for_axes(axes, shape)

        def owned(starts: Array) -> Box:
            if not part.is_one_box:
                return ()
            stops = form.shapes_of(starts + part.owned_sizes)[0]
            return tuple(map(slice, [0 if a is None else int(starts[0, a]) for a in axes], stops))

        return FieldGeometry(
            form,
            partition,
            partition.local_shape(self._team.rank),
            form.shapes_of(part.block_sizes),
            form.shapes_of(part.sizes),
            owned(part.owned_starts + np.array(part.halo)[:, 0]),
            owned(part.owned_starts),
        )

    def read(
        self,
        stored: Source,
        order: list[int],
        geometry: FieldGeometry,
        make_blocks: Callable[[], list[Array]],
    ) -> list[Array]:
        """Make blocks and fill them. Their axis ``i`` is ``order[i]`` of `stored`. Collective."""
        team, schema, back = self._team, stored.schema, np.argsort(order).tolist()

        def start() -> tuple[FieldArrays, SlabRead]:
            blocks, partition = make_blocks(), geometry.partition.for_axes(back, schema.shape)
            if self.saved is None:
                slab = geometry.slab_in(blocks[0])
            else:
                slab = allocate(geometry.slab_shape, schema.dtype)
            (reading := SlabRead(team, stored, partition, slab.transpose(back))).read()
            return FieldArrays(geometry.form, blocks, slab), reading

        field, reading = team.agree(start)
        reading.finish(Scratch())
        if not (self._loads_what_it_owns or self._loaded):
            self._loaded = self._rearrange(owned=False)
        if plan := self._loaded or self.saved:
            pairs = zip(geometry.form.axes, geometry.owned, strict=False)
            own = None if self.saved else (*(slice(None) if a is None else c for a, c in pairs),)
            team.agree(lambda: Passage(plan, [field], to_slab=False, in_place=own)).finish()
        return [*field.blocks]

    def masked_slabs(self, fields: list[FieldArrays], *, exchange: bool) -> list[Array]:
        """Return the filled slabs, those of integers with a mask over gaps and masked cells.

        With `exchange`, some rank has masked cells, and the call is collective.
        """
        plan, slabs, masks = self.saved, [field.slab for field in fields], {}
        assert plan is not None
        for number, (form, blocks, slab) in enumerate(fields):
            if slab.dtype.kind in "iu" and (exchange or self.slab_has_gaps):
                own = [*map(np.ma.getmaskarray, blocks)] if exchange else []
                masks[number] = FieldArrays(form, own, plan.gaps(form, slab.shape).copy())
        if exchange:
            self._team.agree(lambda: Passage(plan, [*masks.values()], to_slab=True)).finish()
        for number, (_, _, mask) in masks.items():
            slabs[number] = np.ma.MaskedArray(slabs[number], mask) if mask.any() else slabs[number]
        return slabs
