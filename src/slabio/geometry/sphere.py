"""Finding the cell that is nearest to a point on the sphere."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from slabio.geometry.index import Array

_NEIGHBOURS = 3
"""In a mesh without rows, a cell's spacing is the distance within which it has so many others."""


def nearest_cells(lat: Array, lon: Array, point_lat: Array, point_lon: Array) -> Array:
    """Return for each point the flat index of the nearest cell, or -1 if it is outside the grid.

    All are in degrees. A point is outside if it is further from that cell than the cell's spacing.
    Cells whose position is NaN or a marker such as 1e20 are passed over.
    """
    is_placed = (np.abs(lat) <= 90.001) & (np.abs(lon) <= 720)
    grid = _vectors(np.where(is_placed, lat, np.nan), np.where(is_placed, lon, np.nan))
    numbers = np.flatnonzero(is_placed)
    found = np.full(len(point_lat), -1, np.int64)
    if not len(numbers):
        return found
    # Sorted by height above the equator, all cells within a distance lie in one short run.
    numbers = numbers[np.argsort(grid[..., 2].ravel()[numbers], kind="stable")]
    cells = grid.reshape(-1, 3)[numbers]
    heights = cells[:, 2].copy()
    sample = cells[np.random.default_rng(0).integers(len(cells), size=8 * math.isqrt(len(cells)))]

    def run_near(centre: Array, distance: float) -> slice:
        ends = centre[2] + np.array([-1, 1]) * (distance + 1e-12)
        return slice(*np.searchsorted(heights, ends))

    for n, point in enumerate(_vectors(point_lat, point_lon)):
        run = run_near(point, math.dist(point, sample[np.argmax(sample @ point)]))
        best = run.start + int(np.argmin(_squares(cells[run] - point)))
        cell, distance = cells[best], math.dist(point, cells[best])
        if lat.ndim > 1:
            is_inside = distance <= _spacing(grid, int(numbers[best])) + 1e-7
        else:
            others = cells[run_near(point, 4 * distance)]
            is_close = int(np.count_nonzero(_squares(others - cell) < distance**2)) <= _NEIGHBOURS
            offsets = others[_squares(others - point) <= 16 * distance**2] - point
            is_between = bool((offsets @ (cell - point) < 0).any())
            is_inside = distance < 1e-7 or is_between or (is_close and len(cells) > _NEIGHBOURS)
        found[n] = numbers[best] if is_inside else -1
    return found


def _vectors(lat: Array, lon: Array) -> Array:
    lat, lon = np.radians(lat, dtype=np.float64), np.radians(lon, dtype=np.float64)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def _squares(vectors: Array) -> Array:
    squares: Array = np.einsum("...i,...i", vectors, vectors)
    return squares


def _spacing(grid: Array, number: int) -> float:
    """Return the distance from a cell to the furthest of those next to it along an axis."""
    at: Any = np.unravel_index(number, grid.shape[:-1])
    lines = [grid[(*at[:a], slice(max(i - 1, 0), i + 2), *at[a + 1 :])] for a, i in enumerate(at)]
    return math.sqrt(np.nanmax(_squares(np.concatenate(lines) - grid[at])))
