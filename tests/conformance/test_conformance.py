"""What every format must do: types x splits x selections, against NumPy and its own library."""

import numpy as np
import pytest

import slabio
from tests.conformance.cases import CASES
from tests.support import SOAK, assert_holds, assert_same, on_root, orthogonal, sample, snapshot

pytestmark = pytest.mark.collective

SHAPES = {0: (), 1: (11,), 2: (11, 10), 3: (5, 7, 8), 4: (2, 3, 4, 5)}
SELECTIONS = [
    (2,),
    (-1, ...),
    (..., -3),
    (slice(1, 4), slice(2, None)),
    (slice(None, None, 2), ..., slice(1, None, 3)),
    (slice(None, None, -1), ..., slice(6, 0, -4)),
    (slice(3, 3),),
    ([4, 0, 0, -2], ..., [1, 2, 6]),
    (np.array([0, 3, 4]), np.array([True, False] * 5)),
    (..., [5, 1, 7, 1]),
    (1, 2, 3),
]


def is_due(number, case):
    """Outside the soak, 2 and 4 ranks take each format's first case, and share the others."""
    ranks = slabio.world().size
    is_first = case is next(other for other in CASES if other.suffix == case.suffix)
    return SOAK or is_first or ranks % 2 or number % 2 == (ranks == 4)


def cases(keep=lambda case: True):
    chosen = [case for number, case in enumerate(CASES) if keep(case) and is_due(number, case)]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.id)


def usual_shape(case):
    return SHAPES[max(n for n in case.ndims if n <= 3)]


def splits(ndim):
    return [None, *range(ndim), *([(0, ndim - 1), (1, 0)] if ndim > 1 else [])]


def fitted(select, shape):
    """A selection cut down to the axes that the format has."""
    items = [item for item in select if item is not Ellipsis] if len(shape) < 3 else list(select)
    return tuple(
        item[: shape[axis]] if getattr(item, "dtype", None) == np.bool_ else item
        for axis, item in enumerate(items[: len(shape)])
    )


def written(case, folder, values):
    path = folder / f"theirs{case.suffix}"
    on_root(lambda: case.write(path, values))
    return path


def check_saved(case, path, expected):
    on_root(lambda: assert_same(case.read(path).astype(expected.dtype, casting="equiv"), expected))


@pytest.mark.sweep
@cases()
def test_every_type_both_ways(case, folder):
    for number, dtype in enumerate(case.dtypes):
        values = sample(usual_shape(case), dtype, number)
        array = slabio.load(written(case, folder, values), "v", split=number % values.ndim)
        assert_holds(array, values)
        path = folder / f"{number}{case.suffix}"
        slabio.save(array, path, "v", **case.options)
        check_saved(case, path, values)


@cases()
def test_every_split_both_ways(case, folder):
    for ndim in case.ndims:
        values = sample(SHAPES[ndim])
        source = written(case, folder, values)
        for number, split in enumerate(splits(ndim)):
            array = slabio.load(source, "v", split=split)
            assert_holds(array, values)
            assert array.split == split
            assert array.is_balanced
            path = folder / f"{ndim}-{number}{case.suffix}"
            slabio.save(array, path, "v", **case.options)
            check_saved(case, path, values)


@cases()
def test_every_selection(case, folder):
    values = sample(usual_shape(case))
    path = written(case, folder, values)
    variable = next(v for v in slabio.open(path).values() if v.shape == values.shape)
    for number, select in enumerate(SELECTIONS):
        select = fitted(select, values.shape)
        expected = orthogonal(values, select)
        assert_same(variable[select], expected)
        for split in splits(expected.ndim)[number % 2 :: 2]:
            assert_holds(slabio.load(path, "v", select=select, split=split), expected)


@cases()
def test_uneven_slabs_and_empty_ranks(case, folder, comm):
    values = sample(usual_shape(case))
    for axis in (0, values.ndim - 1):
        counts = [0] * comm.size
        counts[-1] += values.shape[axis] - 1
        counts[0] += 1
        array = slabio.distribute(values, axis).redistribute(counts)
        slabio.save(array, path := folder / f"{axis}{case.suffix}", "v", **case.options)
        check_saved(case, path, values)


@cases(lambda case: case.empty)
def test_zero_length_axes(case, folder):
    for shape in [(0, 4), (3, 0)]:
        values, path = np.empty(shape, "f4"), folder / f"{shape[0]}{case.suffix}"
        slabio.save(slabio.distribute(values), path, "v", **case.options)
        check_saved(case, path, values)
        assert_holds(slabio.load(path, "v", split=1), values)


@cases()
def test_large_enough_for_threads_rounds_and_shared_reads(case, folder, monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "2")
    shape = (37, 50, 61) if 3 in case.ndims else (1850, 61)
    values = sample(shape)
    options = {**case.options, **({"chunks": (9, 20, 61)} if "chunks" in case.options else {})}
    for axis in (0, -1):
        path = folder / f"{axis}{case.suffix}"
        slabio.save(slabio.distribute(values, axis), path, "v", **options)
        check_saved(case, path, values)
        assert_holds(slabio.load(path, "v", split=-1 - axis), values)
    select = (slice(None, None, -1), ..., np.random.default_rng(1).integers(0, 61, 80))
    assert_holds(slabio.load(path, "v", split=-1, select=select), orthogonal(values, select))


@cases()
def test_convert_to_and_from(case, folder):
    values = sample(usual_shape(case))
    slabio.convert(written(case, folder, values), folder / "between.npy", memory=1024)
    on_root(lambda: assert_same(np.load(folder / "between.npy"), values))
    path = folder / f"back{case.suffix}"
    slabio.convert(folder / "between.npy", path, rename="v", memory=1024, **case.options)
    check_saved(case, path, values)


@cases()
def test_many_files(case, folder):
    parts = [sample(usual_shape(case), seed=number) for number in range(3)]
    for number, part in zip((1, 2, 10), parts, strict=True):
        slabio.save(part, folder / f"f{number}{case.suffix}", "v", **case.options)
    pattern = folder / f"f*{case.suffix}"
    assert_holds(slabio.load(pattern, "v", concat=0, split=1), np.concatenate(parts))
    stack = slabio.load(folder, "v", stack="run", select=([2, 0], slice(1, None)))
    assert_holds(stack, np.stack(parts)[[2, 0], 1:])


@cases()
def test_modes(case, folder):
    old, new = (sample(usual_shape(case), seed=seed) for seed in (1, 2))
    path = folder / f"a b [é]{case.suffix.upper()}"
    slabio.save(old, path, "v", mode="x", **case.options)
    with pytest.raises(FileExistsError, match="exists"):
        slabio.save(new, path, "v", mode="x", **case.options)
    assert_holds(slabio.load(path, "v"), old)
    slabio.save(slabio.distribute(new), path, "v", durable=True, **case.options)
    assert_holds(slabio.load(path, "v"), new)


@cases()
def test_bad_input_leaves_the_target(case, folder):
    values = sample(usual_shape(case))
    path = written(case, folder, values)
    before = on_root(lambda: snapshot(path))
    array = slabio.distribute(values)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        slabio.load(folder / f"nowhere{case.suffix}")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        slabio.save(array, folder / "nowhere" / path.name, "v")
    with pytest.raises(IndexError, match=r"theirs.*index 99"):
        slabio.load(path, "v", select=(99,))
    with pytest.raises(ValueError, match=r"theirs.*split=9"):
        slabio.load(path, "v", split=9)
    with pytest.raises(TypeError, match="no option 'colour'"):
        slabio.load(path, "v", colour="red")
    with pytest.raises(TypeError, match="no option 'colour'"):
        slabio.save(array, path, "v", colour="red")
    with pytest.raises(ValueError, match="cannot cast to int32"):
        slabio.save(array, path, "v", dtype="i4", **case.options)
    assert on_root(lambda: snapshot(path)) == before


@cases(lambda case: case.region)
def test_regions(case, folder):
    expected = sample(SHAPES[3])
    ours = folder / f"ours{case.suffix}"
    slabio.save(expected, ours, "v", **case.options)
    paths = [ours, written(case, folder, expected)]
    cells = np.arange(expected.size).reshape(expected.shape)
    for number, select in enumerate(SELECTIONS):
        select = fitted(select, expected.shape)
        where = orthogonal(cells, select)
        shape = where.shape if number % 3 else where.shape[1:]  # Every third is broadcast.
        values = sample(shape, seed=number + 1)
        expected.flat[where.ravel()] = np.broadcast_to(values, where.shape).ravel()
        for path in paths:
            slabio.save(slabio.distribute(values, -(number % 2)), path, "v", region=select)
            check_saved(case, path, expected)
    slabio.save(7, ours, "v", region=(slice(1, 3), ..., 0))
    expected[1:3, :, 0] = 7
    check_saved(case, ours, expected)


@cases(lambda case: case.append)
def test_appends(case, folder, comm):
    values = sample((7, 2, 9), "f4")
    path = folder / f"steps{case.suffix}"
    for steps in (0, 1, slice(2, 5), slice(5, 5), slice(5, 7)):
        dims = ("t", "y", "x")[isinstance(steps, int) :]
        coords = {"t": (np.arange(7.0)[steps], {"units": "s"}), "y": [10, 20]}
        array = slabio.distribute(values[steps], dims[-2], dims=dims, coords=coords)
        slabio.save({"v": array, "w": array}, path, append="t", **case.options)
    check_saved(case, path, values)
    array = slabio.load(path, "w")
    assert_holds(array, values)
    assert_same(array.coords["t"].values, np.arange(7.0))


@cases(lambda case: case.labels)
def test_labels_survive_and_follow_selections(case, folder):
    values, path = sample((4, 6)), folder / f"labels{case.suffix}"
    coords = {
        "x": (np.arange(6) * 2.5, {"units": "km"}),
        "lat": (("y", "x"), sample((4, 6), "f4"), {"units": "degrees_north"}),
        "height": 2,
    }
    attrs = {"units": "°C", "count": 3, "range": [1.5, 2.5], "note": ""}
    array = slabio.distribute(values, dims=("y", "x"), attrs=attrs, coords=coords)
    slabio.save(array, path, "group/v", attrs={"title": "tëst"}, **case.options)
    slabio.save(array, path, "group/w", mode="a", **case.options)
    assert slabio.open(path).attrs["title"] == "tëst"
    for name in ("group/v", "group/w"):
        back = slabio.load(path, name, split="x", select={"y": 1, "x": slice(1, None, 2)})
        assert_holds(back, values[1, 1::2])
        assert (back.name, back.dims) == (name, ("x",))
        np.testing.assert_equal({key: back.attrs[key] for key in attrs}, attrs)
        assert_same(back.coords["x"].values, coords["x"][0][1::2])
        assert_same(back.coords["lat"].values, coords["lat"][1][1, 1::2])
        assert (back.coords["x"].attrs["units"], back.coords["height"].values) == ("km", 2)
    with pytest.raises(KeyError, match="group/v"):
        slabio.load(path, "absent")
    with pytest.raises(ValueError, match=r"several variables.*group/w"):
        slabio.load(path)
    with pytest.raises(ValueError, match="already has a variable"):
        slabio.save(array, path, "group/w", mode="a")
