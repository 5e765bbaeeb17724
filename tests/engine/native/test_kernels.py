"""The compiled kernels and their NumPy forms, against plain NumPy and numcodecs."""

import functools
import itertools
from unittest import mock

import numcodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabio import FormatError
from slabio.engine.chunked import filters
from slabio.engine.native import kernels
from slabio.engine.storage.files import FileRef
from tests.strategies import shapes
from tests.support import assert_same, sample


@pytest.fixture(autouse=True, params=["compiled", "numpy"])
def implementation(request, monkeypatch):
    if request.param == "compiled" and not kernels.compiled:
        pytest.skip("slabio was installed without a compiler")
    monkeypatch.setattr(kernels, "compiled", request.param == "compiled")


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16])
def test_shuffle_matches_numcodecs(itemsize):
    for items, tail in [(1, 0), (31, 0), (100_000, 0), (77, itemsize - 1)]:
        data = sample(items * itemsize + tail, "u1")
        body = items * itemsize
        expected = np.append(numcodecs.Shuffle(itemsize).encode(data[:body]), data[body:])
        codec, buffers = filters.Shuffle(itemsize), np.empty((2, 1, len(data)), np.uint8)
        (shuffled,) = codec.encode([data], buffers[0])
        (back,) = codec.decode([shuffled], buffers[1])
        assert_same(shuffled, expected)
        assert_same(back, data)


@functools.cache
def key_of(count, length):
    """`count` distinct cells of `length`."""
    ends = [None, *range(length)]
    slices = itertools.starmap(slice, itertools.product(ends, ends, [1, 2, -1, -3]))
    lists = [np.array(cells, np.int64) for cells in itertools.permutations(range(length), count)]
    fitting = [key for key in slices if len(range(length)[key]) == count]
    return st.sampled_from(fitting) | st.sampled_from(lists)


@given(st.data(), st.sampled_from(["u1", "i2", "f4", "f8", "c16"]), st.booleans())
def test_copies_match_numpy(data, kind, swapped):
    counts = data.draw(shapes(fewest=1, longest=3))
    stored = np.dtype(kind).newbyteorder("S" if swapped else "=")
    source = np.asarray(sample((4,) * len(counts), kind), stored, data.draw(st.sampled_from("CF")))
    target = sample((3,) * len(counts), kind, seed=1)
    expected, copies = target.copy(), []
    for _ in range(2):
        places, picks = (tuple(data.draw(key_of(n, size)) for n in counts) for size in (3, 4))
        copies.append((target, places, source, picks))
        cells = [np.ix_(*(np.arange(n)[k] for k in keys)) for n, keys in ((3, places), (4, picks))]
        expected[cells[0]] = source[cells[1]]
    is_common = kernels.compiled and not (swapped and kind == "c16")
    with mock.patch.object(kernels, "_copy", wraps=kernels._copy) as fallback:
        kernels.copy_all(copies)
    assert_same(target, expected)
    assert fallback.called != is_common


@pytest.mark.parametrize("kind", ["i2", "f4", "f8"])
def test_long_rows_are_swapped_at_any_alignment(kind):
    values = sample((2, 1001), kind)
    stored = values.astype(values.dtype.newbyteorder("S"))
    source = np.frombuffer(b"?" + stored.tobytes(), stored.dtype, offset=1).reshape(2, -1)
    target = np.zeros_like(values)
    kernels.copy_all([(row, None, cells, None) for row, cells in zip(target, source, strict=True)])
    assert_same(target, values)


@pytest.mark.parametrize("picks", [np.array([0, 4]), np.array([0, -5]), slice(3)])
def test_a_copy_that_does_not_fit_raises(picks):
    memory = np.zeros(4)
    with pytest.raises((IndexError, ValueError)):
        kernels.copy_all([(memory[1:3], None, np.ones(4), (picks,))] * 2)
    assert not memory.any()


def test_reads_share_their_room_and_are_whole_or_raise(tmp_path):
    (path := tmp_path / "cells").write_bytes(np.arange(10, dtype=">i4").tobytes())
    room, out = np.empty(16, np.uint8), np.zeros((2, 4), "i4")
    copies = [(row, None, room.view(">i4"), None) for row in out]
    with FileRef.of(str(path)).open() as reader:
        kernels.read_all(reader, [(room, 4, [0, 16]), (room, 24, [0])], copies)
        assert out.tolist() == [[1, 2, 5, 6], [6, 7, 8, 9]]
        with pytest.raises(FormatError, match="cut short"):
            kernels.read_all(reader, [(room, 0, [0]), (room, 25, [0])], copies)


def test_an_extent_is_scattered_whole_or_reported(tmp_path):
    rows = sample((700, 12), "u1")  # More runs than one system call takes.
    (path := tmp_path / "rows").write_bytes(b"head" + rows.tobytes())
    rooms = [np.zeros(700 * width, np.uint8) for width in (5, 3, 4)]
    with FileRef.of(str(path)).open() as reader:
        assert not kernels.scatter(reader, 5, 700, rooms)
        assert not kernels.scatter(reader, 4, 699, rooms)
        assert kernels.scatter(reader, 4, 700, rooms) == kernels.compiled
    if kernels.compiled:
        assert_same(np.hstack([room.reshape(700, -1) for room in rooms]), rows)


@pytest.mark.parametrize("dtype", ["f4", ">f4", "f8", ">i8", "i2"])
@pytest.mark.parametrize("shape", [(130, 21), (19, 3, 140), (2, 17, 1, 35)])
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_copies_between_c_and_fortran_order(dtype, shape, orders):
    source = np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=orders[1])
    for key in [None, (slice(1, None), *[slice(None)] * (len(shape) - 2), slice(None, 1, -1))]:
        target = np.zeros(shape, source.dtype.newbyteorder("="), order=orders[0])
        expected = target.copy()
        expected[key or ...] = source[key or ...]
        kernels.copy_all([(target, key, source, key)])
        assert np.array_equal(target, expected)
