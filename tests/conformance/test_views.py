"""Every view over every format: its values, the bytes that it reads, its cache and its chunks."""

import pickle
import time
from dataclasses import replace

import numpy as np
import pytest

from slabio.engine.composite import Component, Composite, padded
from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source, View, read
from slabio.file_formats.base import finish_alone
from slabio.geometry.index import as_array, cells_of, whole
from slabio.geometry.selection import parse_selection
from slabio.join.variables import concatenated, stacked
from slabio.loading.request import Request, find_variable
from slabio.parallel.scratch import Scratch
from slabio.views.decoded import cast, decoded
from slabio.views.labelled import expanded, relabelled, selected
from slabio.views.points import at_points
from tests.conformance.cases import CASES
from tests.counting import io_counters
from tests.support import assert_same

HOOKS = {name for name in vars(Source) if not name.startswith("_")} - {"read"}
NOISE = 64
"""The bytes by which reading the counters may itself vary."""


@pytest.mark.parametrize("base", [View, Composite])
def test_every_hook_is_forwarded(base):
    assert {"grain", "held"} <= HOOKS <= set(vars(base))


def chosen(source, select):
    return selected(source, parse_selection(select, source.schema.shape, source.schema.dims))


def joined(a, b):
    return concatenated([a, b], "ab", 0)


def tiled(a, b):
    """`a` and `b` on a diagonal."""
    cells, (n, m, *rest) = whole(a.schema.shape), a.schema.shape
    places = cells, (range(n, 2 * n), range(m, 2 * m), *cells[2:])
    axes = tuple(range(len(cells)))
    parts = [
        Component(source, cells, place, axes) for source, place in zip((a, b), places, strict=True)
    ]
    return Composite.of(replace(a.schema, shape=(2 * n, 2 * m, *rest), chunks=None), parts, -1)


# For each view of two sources: what it is in NumPy, and the lengths that its files supply.
VIEWS = {
    "selected": (lambda a, b: chosen(a, np.s_[:5, :4]), lambda a, b: a[:5, :4], {}),
    "cast": (lambda a, b: cast(a, "f4", "v"), lambda a, b: a.astype("f4"), {}),
    "decoded": (
        lambda a, b: decoded(relabelled(a, attrs={"scale_factor": 2.0}), "v"),
        lambda a, b: 2 * a,
        {},
    ),
    "expanded": (lambda a, b: expanded(a, 0, "new"), lambda a, b: a[None], {0: (1,)}),
    "points": (
        lambda a, b: at_points(a, {a.schema.dims[0]: np.array([0, 5, 1, 4, 2, 3])}, "point", 0),
        lambda a, b: a[[0, 5, 1, 4, 2, 3]],
        {},
    ),
    "concat": (joined, lambda a, b: np.concatenate([a, b]), {0: (6, 6)}),
    "stack": (
        lambda a, b: stacked([a, b], "ab", "new"),
        lambda a, b: np.stack([a, b]),
        {0: (1, 1)},
    ),
    "tiles": (
        tiled,
        lambda a, b: np.vstack([np.hstack([a, 0 * a - 1]), np.hstack([0 * a - 1, b])]),
        {0: (6, 6), 1: (7, 7)},
    ),
    "padded": (
        lambda a, b: padded(a, (8, *a.schema.shape[1:]), np.array(-1.0)),
        lambda a, b: np.vstack([a, 0 * a[:2] - 1]),
        {0: (6, 2)},
    ),
    "cast of a join without duplicates": (
        lambda a, b: cast(chosen(joined(a, b), [*range(6), 8, 9, 11]), "f4", "v"),
        lambda a, b: np.vstack([a, b[[2, 3, 5]]]).astype("f4"),
        {0: (6, 3)},
    ),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each case, two paths with their values."""
    folder, found = tmp_path_factory.mktemp("views"), {}
    for case in CASES:
        shape = (6, 7, 8) if 3 in case.ndims else (6, 7)
        arrays = np.random.default_rng(0).random((2, *shape))
        found[case.id] = {str(folder / f"{case.id}{n}{case.suffix}"): arrays[n] for n in range(2)}
        for path, values in found[case.id].items():
            case.write(path, values)
    time.sleep(2.1)  # The chunks of a file that has only just changed are not kept.
    return found


def source_at(path):
    request = Request.of(path, "v", None, False, None, None, None, {})
    return find_variable(finish_alone(request.inspect(path)), "v", path)[1]


def bytes_for_first_cell(source, times=1):
    cell = (range(1),) * source.schema.ndim
    for _ in range(2):
        read(source, cell)
    with io_counters() as counted:
        for _ in range(times):
            read(source, cell)
    return counted["rchar"]


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_view_keeps_what_its_source_can_do(files, case, name):
    make, in_numpy, file_lengths = VIEWS[name]
    sources, expected = list(map(source_at, files[case.id])), in_numpy(*files[case.id].values())
    view, bare, cache = make(*sources), sources[0], 2**20
    everything, held = whole(expected.shape), view.held(Holding(cache))
    some = tuple(np.array([n - 1, 0, n // 2, 0]) for n in expected.shape)
    for source in (view, held, pickle.loads(pickle.dumps(view.located(everything)))):
        assert_same(read(source), expected)
        assert_same(read(source, some), expected[np.ix_(*some)])
    assert_same(read(view.located(some), some), expected[np.ix_(*some)])
    box = (slice(0, 1), *(slice(1, 3),) * (expected.ndim - 1))
    inner = tuple(slice(0, len(cells)) for cells in cells_of(box))
    assert_same(view.deal(box, [(inner, None)], Scratch())[0], expected[box])

    assert bytes_for_first_cell(view) <= bytes_for_first_cell(bare) + NOISE
    cached = bytes_for_first_cell(bare.held(Holding(cache)), 20)
    assert bytes_for_first_cell(held, 20) <= cached + NOISE
    if bare.schema.compression not in (None, "none"):
        assert 2 * cached < bytes_for_first_cell(bare, 20)

    assert view.file_lengths() == file_lengths
    if bare.schema.chunks:
        # A block of the grain is one stored chunk, or a part of one.
        assert as_array(view.grain().edges[-1])[:2].tolist() == [0, bare.schema.chunks[-1]]
        sorted_view = (points := view.by_block()) and points.source
        assert max((sorted_view or view).grain().largest_block) == max(bare.schema.chunks)
