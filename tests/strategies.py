"""Hypothesis strategies for shapes, selections and grids."""

import numpy as np
from hypothesis import strategies as st

from slabio.geometry.grid import Grid, regular_edges


def shapes(fewest=0, shortest=0, longest=9):
    return st.lists(st.integers(shortest, longest), min_size=fewest, max_size=4).map(tuple)


def _items(n):
    masks = st.lists(st.booleans(), min_size=n, max_size=n).map(lambda mask: np.array(mask, bool))
    if not n:
        return st.slices(n)
    cells = st.integers(-n, n - 1)
    return st.one_of(
        st.just(slice(None)), st.slices(n), cells, st.lists(cells, min_size=1, max_size=6), masks
    )


def selections(shape):
    return st.tuples(*map(_items, shape))


def grids(shape):
    """Regular along some axes, and along others irregular, with empty blocks."""

    def edges(n):
        cuts = st.lists(st.integers(0, n), max_size=4).map(lambda at: np.array([0, *sorted(at), n]))
        return st.one_of(st.integers(1, 5).map(lambda step: regular_edges(n, step)), cuts)

    return st.tuples(*map(edges, shape)).map(lambda axes: Grid(shape, axes))
