"""Index arithmetic against NumPy, on small arrays."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabio.geometry import index as ix
from slabio.geometry.grid import Grid, block_of, default_chunks, edges_of, inner_of, outer_of
from slabio.geometry.owners import owned_units
from slabio.geometry.partition import Partition, process_grid
from slabio.geometry.selection import parse_selection
from slabio.schema import default_dims
from tests.strategies import grids, selections, shapes
from tests.support import assert_same, orthogonal


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def taken(array, indices):
    return ix.take(array, [ix.as_key(index) for index in indices])


@given(st.data())
def test_selections_of_selections_match_numpy(data):
    array = numbered(data.draw(shapes()))
    first = data.draw(selections(array.shape))
    outer = parse_selection(first, array.shape, default_dims(array.ndim))
    expected = orthogonal(array, first)
    assert_same(taken(array, outer.indices).reshape(outer.shape), expected)
    second = data.draw(selections(outer.shape))
    inner = parse_selection(second, outer.shape, default_dims(len(outer.shape)))
    twice = taken(array, outer.narrow(inner.indices)).reshape(inner.shape)
    assert_same(twice, orthogonal(expected, second))


@given(st.data())
def test_overlaps_tile_a_selection(data):
    array = numbered(data.draw(shapes()))
    grid = data.draw(grids(array.shape))
    selection = parse_selection(
        data.draw(selections(array.shape)), array.shape, default_dims(array.ndim)
    )
    indices = [ix.sort_for_reading(index)[0] for index in selection.indices]
    out, hits = np.zeros(ix.lengths(indices), int), np.zeros(ix.lengths(indices), int)
    for overlap in grid.overlaps(indices):
        out[outer_of(overlap)] = ix.take(
            ix.view(array, grid.box(block_of(overlap))), inner_of(overlap)
        )
        hits[outer_of(overlap)] += 1
    assert (hits == 1).all()
    assert_same(out, taken(array, indices))


@given(st.data(), st.integers(1, 200))
def test_coarsening_joins_whole_blocks_within_the_budget(data, cells):
    grid = data.draw(grids(data.draw(shapes(shortest=1))))
    coarse = grid.coarsened(cells)
    assert sum(numbered(grid.shape)[box].size for box in coarse.boxes()) == math.prod(grid.shape)
    assert math.prod(coarse.largest_block) <= max(cells, math.prod(grid.largest_block))
    assert coarse.amplification(grid) == 1


@given(st.data(), st.integers(1, 7))
def test_every_unit_has_one_owner_that_holds_some_of_it(data, ranks):
    shape = data.draw(shapes(fewest=1, shortest=1))
    grid = data.draw(grids(shape))
    axes = tuple(data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, 2))])
    partition, cells = Partition.balanced(shape, axes, ranks), ix.whole(shape)
    owned = []
    for rank in range(ranks):
        units = owned_units(grid, cells, cells, partition, rank)
        for unit in itertools.chain(units.share(0, 2), units.share(1, 2)):
            assert rank in dict(partition.holders(ix.cells_of(outer_of(unit))))
            owned.append(block_of(unit))
    assert sorted(owned) == [block_of(overlap) for overlap in grid.overlaps(cells)]


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_chunks_that_straddle_all_ranks_are_shared_out_evenly(ranks):
    shape = (64, 48, 960)
    grid, cells = Grid.regular(shape, (2, 3, 960)), ix.whole(shape)
    partition = Partition.balanced(shape, (2,), ranks)
    counts = [len(owned_units(grid, cells, cells, partition, rank)) for rank in range(ranks)]
    assert max(counts) <= 1.15 * sum(counts) / ranks


def test_the_first_ranks_get_the_extra_cells():
    for n, ranks in itertools.product(range(12), range(1, 6)):
        partition = Partition.balanced((n,), (0,), ranks)
        expected = [part.shape for part in np.array_split(np.arange(n), ranks)]
        assert [partition.local_shape(rank) for rank in range(ranks)] == expected
    assert not Partition(Grid((5,), (edges_of([2, 3]),)), (0,)).is_balanced


def test_process_grids():
    cases = {
        (12, 2): (4, 3),
        (7, 2): (7, 1),
        (4096, 3): (16, 16, 16),
        (20, 3): (5, 2, 2),
        (1, 2): (1, 1),
    }
    assert {key: process_grid(*key) for key in cases} == cases


@given(st.lists(st.integers(0, 10**6), max_size=5), st.sampled_from([1, 4, 16]))
def test_default_chunks_are_near_their_size(shape, itemsize):
    chunks = default_chunks(tuple(shape), itemsize, [False] * len(shape), 2**20)
    assert all(1 <= c <= max(n, 1) for c, n in zip(chunks, shape, strict=True))
    assert min(2**18, math.prod(shape) * itemsize) <= math.prod(chunks) * itemsize <= 2**20


@pytest.mark.parametrize(
    ("select", "error"),
    [
        ((3,), IndexError),
        ((-4,), IndexError),
        ((10**30,), IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        (([0, 3],), IndexError),
        (([True, False],), IndexError),
        ((True,), IndexError),
        ((1.0,), IndexError),
        ((None,), IndexError),
        (([[0]],), IndexError),
        ((slice(0, 1, 0),), ValueError),
        ((slice(0.5, 1),), TypeError),
        ({"z": 0}, KeyError),
    ],
)
def test_bad_selections(select, error):
    with pytest.raises(error):
        parse_selection(select, (3, 4), ("y", "x"))
