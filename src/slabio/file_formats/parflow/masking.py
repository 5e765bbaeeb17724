"""Mark the cells outside a run's domain as missing.

ParFlow writes its marker into only some of them. The others hold ordinary numbers, such as a
porosity of 1, and only the run's mask tells them from data.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from slabio.engine.source import Source, read
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Index, Indices, Shape, as_array, simplify
from slabio.schema import Schema


@dataclass(eq=False)
class Masked(Source):
    """A field with its ``_FillValue`` wherever no active cell touches it.

    A face touches the cells on its two sides, and a value on the surface all cells below it.
    """

    schema: Schema
    field: Source
    mask: Source
    """The run's mask on (z, y, x), which is above 0 in active cells."""

    def read(self, indices: Indices, out: Array) -> None:
        self.field.read(indices, out)
        if not {"z", "z_face"} & set(self.schema.dims):
            self._mark(out, range(self.mask.schema.shape[0]), indices)
            return
        # One layer at a time, so that the mask takes little memory.
        sides = [as_array(side).tolist() for side in self._cells(indices, -3)]
        for place, touched in enumerate(zip(*sides, strict=True)):
            self._mark(out[..., place, :, :], touched, indices)

    def _mark(self, out: Array, layers: Iterable[int], indices: Indices) -> None:
        """Mark the places on (y, x) at which no touching cell of these layers is active."""
        active = np.zeros((len(indices[-2]), len(indices[-1])), bool)
        for z, y, x in itertools.product(
            layers, self._cells(indices, -2), self._cells(indices, -1)
        ):
            active |= read(self.mask, (range(z, z + 1), y, x))[0] > 0
        if not active.all():
            np.copyto(out, self.schema.attrs["_FillValue"], where=~active)

    def _cells(self, indices: Indices, axis: int) -> list[Index]:
        """Return the mask's cells along an axis: for faces, those below and those above."""
        if not self.schema.dims[axis].endswith("_face"):
            return [indices[axis]]
        faces, last = as_array(indices[axis]), self.mask.schema.shape[axis] - 1
        return [simplify(cells.clip(0, last)) for cells in (faces - 1, faces)]

    def suits_tiles(self) -> bool:
        return self.field.suits_tiles()

    def file_lengths(self) -> dict[int, Shape]:
        return self.field.file_lengths()

    def grain(self) -> Grid:
        return self.field.grain()
