"""Slabs that cut across rows and chunks, with rounds and tasks so small that there are many."""

import math
from functools import partial
from unittest import mock

import h5py
import numpy as np
import pytest

import slabio
from slabio.engine.collective import reading, schedule
from slabio.engine.native import kernels
from slabio.engine.strided import sink as raw_sink
from slabio.engine.strided.layout import RawLayout
from slabio.file_formats.hdf5.writer import ChunkSink
from slabio.geometry.grid import Grid
from slabio.geometry.index import whole
from slabio.parallel import exchange
from slabio.parallel.comm import team_of
from tests.counting import io_counters
from tests.support import assert_holds, assert_same, from_all, on_root, sample

pytestmark = pytest.mark.collective


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(reading, "ROUND_BYTES", 100_000)
    monkeypatch.setattr(exchange, "ROUND_BYTES", 70_000)
    monkeypatch.setattr(raw_sink, "_UNIT", 20_000)
    monkeypatch.setattr(ChunkSink, "task_bytes", 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "order", "split", "scatters"),
    [
        ((7, 11, 601), "<f8", "C", 2, True),
        ((61, 67, 9), "<f8", "C", 1, True),
        ((7, 11, 601), ">f8", "C", 2, False),
        ((601, 11, 7), "<f8", "F", 0, False),
        ((90, 101, 3), "<f8", "C", 2, False),
        ((40, 2, 601), "<f8", "C", (1, 2), None),
    ],
)
@pytest.mark.parametrize("compiled", [kernels.compiled, False])
def test_rows_are_read_once_and_dealt(folder, comm, shape, dtype, order, split, scatters, compiled):
    values, path = np.asarray(sample(shape), dtype, order), folder / "a.npy"
    on_root(lambda: np.save(path, values))
    with (
        mock.patch.object(kernels, "compiled", compiled),
        mock.patch.object(kernels, "scatter", wraps=kernels.scatter) as scatter,
    ):
        assert_holds(slabio.load(path, split=split), values)
    if scatters is not None:
        assert any(from_all(scatter.called)) == (scatters and comm.size > 1)


@pytest.mark.parametrize("chunks", [None, (2, 3, 601), (1, 5, 250), (4, 11, 400)])
@pytest.mark.parametrize("split", [2, (1, 2)])
def test_units_that_straddle_slabs_keep_their_values(folder, chunks, split):
    values, path = sample((7, 11, 601)), folder / "a.h5"

    def check():
        with h5py.File(path) as file:
            assert_same(file["v"][...], values)

    slabio.save(slabio.distribute(values, split), path, "v", chunks=chunks)
    on_root(check)
    rows, new = [6, 0, 3, 0], sample((4, 11, 601), seed=1)
    slabio.save(slabio.distribute(new, split), path, "v", region=(rows, ..., slice(None, None, -1)))
    values[rows] = new[..., ::-1]
    on_root(check)


@pytest.mark.parametrize(("split", "longest"), [(0, 8 * 400_000), (2, 400_000)])
def test_rounds_are_long_only_where_no_cell_travels(comm, monkeypatch, split, longest):
    if comm.size == 1 or team_of(comm).hosts > 1:
        pytest.skip("needs several ranks on one host")
    monkeypatch.setattr(schedule, "_UNIT_BYTES", 0)
    shape, dtype = (960, 5, 500), np.dtype("f8")
    sink = raw_sink.RawSink(None, RawLayout.packed(Grid.regular(shape, shape), dtype))
    placement = schedule.Placement(whole(shape), whole(shape))
    track = schedule.Track("v", sink, placement, dtype, team_of(comm).balanced(shape, (split,)))
    sizes = [
        8 * sum(math.prod(s.size for s in unit) for lane in one.lanes for unit in lane.units)
        for one in schedule.schedule(team_of(comm), [track], 400_000)
    ]
    assert longest / 2 < max(from_all(max(sizes))) <= longest + 20_000
    assert sum(from_all(sum(sizes))) == 8 * math.prod(shape)


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.zarr"])
@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_variables_of_all_kinds_share_their_rounds(folder, name, memory):
    shape, kinds = (9, 11, 301), ["i1", "f8", "i2", "f4", "u8"]
    values = {f"v{n}": sample(shape, kind, n) for n, kind in enumerate(kinds)}
    values["text"] = np.array([f"row {n}" * n for n in range(99)], object).reshape(9, 11)
    values |= {"small": np.arange(5.0), "scalar": np.array(2.5)}
    splits = [2, (1, 2), 0, None, 1, 1, 0, None]
    data = {k: slabio.distribute(v, s) for (k, v), s in zip(values.items(), splits, strict=True)}
    own = {"v0": {"compression": "gzip"}, "v1": {"chunks": (2, 4, 100)}, "v2": {"dtype": "i4"}}
    slabio.save(data, folder / name, variables=own, memory=memory)
    for key, expected in values.items():
        found = slabio.load(folder / name, key, split=None, decode=False).local
        np.testing.assert_array_equal(found, expected)


def counted_calls(comm, monkeypatch, work):
    """The number of collective operations that `work` makes on this rank."""
    team, calls = team_of(comm), []
    with monkeypatch.context() as patch:
        for name in ("agree", "most", "from_root", "from_all", "route", "vote", "swap"):
            method = getattr(team, name)
            patch.setattr(team, name, lambda *a, m=method: calls.append(m) or m(*a), False)
        work()
    return len(calls)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"pack": "int16"}])
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_collective_calls_do_not_grow_with_the_variables(
    folder, comm, monkeypatch, suffix, options
):
    field, counts = slabio.distribute(np.arange(600.0).reshape(20, 30), 1), []
    for n in (2, 40):
        data, path = {f"v{i}": field for i in range(n)}, folder / f"{n}{suffix}"
        save = partial(slabio.save, data, path, **options)
        convert = partial(slabio.convert, path, folder / f"{n}.h5", compression="gzip")
        counts.append([counted_calls(comm, monkeypatch, call) for call in (save, convert)])
    assert counts[0] == counts[1] and min(counts[0]) > 0


def test_the_owners_of_single_chunks_are_spread_over_the_ranks(folder, comm):
    field = slabio.distribute(np.random.default_rng(0).random((64, 128)), 1)
    with io_counters() as counted:
        slabio.save({f"v{n}": field for n in range(24)}, folder / "a.zarr")
    shares = from_all(counted["wchar"])
    assert max(shares) < 1.5 * sum(shares) / comm.size
