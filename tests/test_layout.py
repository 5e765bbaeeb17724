"""The caller's own decomposition: parts, ghost cells, and the way back into a file."""

import itertools
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import slabio
from slabio.engine.collective import rearrangement
from slabio.parallel.comm import team_of
from tests.counting import io_counters
from tests.support import SOAK, assert_holds, assert_same, from_all, on_root, orthogonal, sample

pytestmark = pytest.mark.collective
ALL, DIMS = slice(None), ("z", "y", "x")


def cuts(random, length, count):
    """`count` slices that tile an axis, some perhaps empty."""
    edges = [0, *sorted(random.integers(0, length + 1, count - 1).tolist()), length]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def grid(random, shape, ranks):
    """Blocks in any order, with a rank to spare if their number is odd."""
    rows, columns = (2, ranks // 2) if ranks > 1 else (1, 1)
    ys, xs = cuts(random, shape[1], rows), cuts(random, shape[2], columns)
    return [(ALL, y, x) for y in ys for x in xs] + [(ALL, slice(1, 1), ALL)] * (
        ranks - rows * columns
    )


def bisection(random, shape, ranks):
    boxes = [tuple(slice(0, n) for n in shape)]
    while len(boxes) < ranks:
        box, axis = boxes.pop(random.integers(len(boxes))), len(boxes) % 3
        at = int(random.integers(box[axis].start, box[axis].stop + 1))
        for half in (slice(box[axis].start, at), slice(at, box[axis].stop)):
            boxes.append((*box[:axis], half, *box[axis + 1 :]))
    return boxes


def scattered(random, shape, ranks):
    """Indices along y. The last two ranks share theirs, and divide x."""
    ids = random.permutation(shape[1])
    parts = [(ALL, ids[some], ALL) for some in cuts(random, shape[1], max(ranks - 1, 1))]
    if ranks > 1:
        shared = parts.pop()[1]
        parts += [(ALL, shared, slice(0, 2)), (ALL, shared[::-1], slice(2, None))]
    return parts


def cyclic(random, shape, ranks):
    return [(ALL, slice(rank, None, ranks), ALL) for rank in range(ranks)]


def runs(random, shape, ranks):
    """Indices that happen to form a grid."""
    return [(ALL, np.arange(shape[1])[some], ALL) for some in cuts(random, shape[1], ranks)]


def with_ghosts(whole, layout, fill):
    """The block that NumPy's padding gives."""
    keys = []
    for axis, (dim, key) in enumerate(zip(layout.dims, layout.part, strict=True)):
        widths = [layout.halo[dim] if a == axis else (0, 0) for a in range(whole.ndim)]
        how = {"mode": "wrap"} if dim in layout.periodic else {"constant_values": fill}
        whole = np.pad(whole, widths, **how)
        is_slice = isinstance(key, slice)
        keys.append(slice(key.start, key.stop + sum(widths[axis])) if is_slice else key)
    return orthogonal(whole, tuple(keys))


@pytest.mark.parametrize("divide", [grid, bisection, scattered, cyclic, runs])
def test_any_parts_load_with_their_ghosts_and_save_in_place(folder, comm, monkeypatch, divide):
    monkeypatch.setattr(rearrangement, "ROUND_BYTES", 256)
    whole = np.arange(3 * 7 * 5.0).reshape(3, 7, 5)
    on_root(lambda: np.save(folder / "a.npy", whole))
    for seed in range(200 if SOAK else 4):
        random = np.random.default_rng(seed)
        part = divide(random, whole.shape, comm.size)[random.permutation(comm.size)[comm.rank]]
        dims = DIMS if divide in (grid, bisection) else ("z", "x")
        halo = {dim: tuple(random.choice([0, 1, 2, 8], 2).tolist()) for dim in dims}
        periodic = [dim for dim in DIMS if random.random() < 0.5]
        layout = slabio.Layout(whole.shape, part, dims=DIMS, halo=halo, periodic=periodic)
        assert layout.halo == {"y": (0, 0), **halo} and layout.periodic == tuple(periodic)
        block = layout.load(folder / "a.npy", fill=-1)
        assert_same(block[layout.interior], orthogonal(whole, part))
        assert_same(block, with_ghosts(whole, layout, -1))
        out = np.full(layout.local_shape, -2, "f4", order="F")
        assert layout.load(folder / "a.npy", out=out) is out
        assert_same(out, with_ghosts(whole.astype("f4"), layout, -2))
        array = layout.wrap(block)
        assert_same(array.gather(), whole)
        assert_holds(array.resplit("x"), whole)
        slabio.save(layout.wrap(orthogonal(whole, part)), folder / "b.npy")
        assert_same(on_root(lambda: np.load(folder / "b.npy")), whole)


def read_by_library(path):
    if path.suffix == ".zarr":
        return zarr.open_array(path / "v")[...]
    if path.suffix == ".csv":
        return np.loadtxt(path, delimiter=",")
    if path.suffix == ".pfb":
        return slabio.load(path, comm=slabio.SELF).local
    with h5py.File(path) as file:
        return file["v"][...]


@pytest.mark.parametrize("is_scattered", [False, True])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".h5", {}),
        (".nc", {"compression": "gzip", "chunks": (2, 64, 50)}),
        (".zarr", {"chunks": (1, 30, 128)}),
        (".pfb", {}),
        (".csv", {}),
    ],
)
def test_every_format(folder, comm, suffix, options, is_scattered):
    shape = (80, 128) if suffix == ".csv" else (2, 80, 128)
    whole, path = np.random.default_rng(0).normal(size=shape), folder / f"a{suffix}"
    ids = np.random.default_rng(1).permutation(128) if is_scattered else np.arange(128)
    mine = np.array_split(ids, comm.size)[-1 - comm.rank]
    part = (*[ALL] * (len(shape) - 1), mine if is_scattered else slice(mine[0], mine[-1] + 1))
    halo = {-2: 2} if is_scattered else 2
    layout = slabio.Layout(shape, part, dims=DIMS[-len(shape) :], halo=halo, periodic="x")
    block = with_ghosts(whole, layout, 0)
    slabio.save(layout.wrap(block), path, "v", **options)
    assert_same(on_root(lambda: read_by_library(path)), whole)
    assert_same(layout.load(path, "v"), block)


def test_steps_regions_and_labels(folder, comm):
    path, width = folder / "run.nc", 2 * comm.size
    whole, mine = (
        sample((3, width), "i2") * 1.0,
        slice(width - 2 * comm.rank - 2, width - 2 * comm.rank),
    )
    coords = {"x": np.arange(width)[mine] * 10, "y": [5, 6, 7]}
    layout = slabio.Layout(whole.shape, {"x": mine}, dims=("y", "x"), coords=coords, halo=1)
    block = with_ghosts(whole, layout, 0)
    for time in (0.0, 0.5):
        field = layout.wrap(block * time, name="h", attrs={"units": "m"}, coords={"time": time})
        slabio.save(field, path, append="time")
    unlabelled = slabio.Layout(whole.shape, {"x": mine}, dims=("y", "x"), halo=1)
    slabio.save(unlabelled.wrap(block), path, "h", region=(0, ALL, slice(None, None, -1)))

    def check():
        with netCDF4.Dataset(path) as file:
            assert (file["h"].dimensions, file["h"].units) == (("time", "y", "x"), "m")
            assert file["x"][:].tolist() == list(range(0, 10 * width, 10))
            assert_same(file["h"][:].data, [whole[:, ::-1], whole * 0.5])

    on_root(check)
    assert_same(layout.load(path, "h", select={"time": -1}), block * 0.5)


def test_without_a_part_the_array_is_balanced(folder):
    slabio.save(whole := sample((5, 4)), folder / "a.npy")
    for split in (0, 1, (1, 0), None):
        layout = slabio.Layout(whole.shape, split=split, halo=1, periodic=1)
        assert layout.part == slabio.distribute(whole, split).region
        block = layout.load(folder / "a.npy", fill=np.nan)
        assert_same(block, with_ghosts(whole, layout, np.nan))
        assert_same(layout.wrap(block).gather(), whole)


def test_text_and_arrays_without_cells(folder, comm):
    names = np.array([f"station {n}" for n in range(9)], object)
    slabio.save(names, folder / "a.h5", "v")
    layout = slabio.Layout(9, ids := np.arange(9)[::-1][comm.rank :: comm.size])
    assert_same(block := layout.load(folder / "a.h5"), names[ids])
    assert_same(layout.wrap(block).gather(), names)
    assert from_all(slabio.Layout(9, halo=1).load(folder / "a.h5")[0])[0] == ""
    empty = slabio.Layout((0, 3), (ALL, ALL), halo=1, periodic=True)
    slabio.save(empty.wrap(np.zeros((0, 3))), folder / "b.npy")
    assert_same(empty.load(folder / "b.npy", fill=7), np.full((2, 5), 7.0))


def test_on_a_grid_wrap_copies_nothing_and_sends_nothing(comm):
    rows = slice(2 * (comm.size - comm.rank) - 2, 2 * (comm.size - comm.rank))
    layout = slabio.Layout((2 * comm.size, 3), (rows, ALL), halo=1)
    block = np.zeros(layout.local_shape)
    # Ranks that communicated here would make unequal numbers of calls, and fail.
    first, *others = [layout.wrap(block) for _ in range(2 + comm.rank)]
    assert first.region == (rows, slice(0, 3))
    assert first.local.base is block and first._partition is others[0]._partition
    team_of(comm).agree(lambda: None)


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_bytes_read_and_memory_follow_the_part(folder, comm, monkeypatch, suffix):
    monkeypatch.setattr(rearrangement, "ROUND_BYTES", 2**17)
    whole, path = np.arange(2.0**19).reshape(-1, 4), folder / f"a{suffix}"
    ids = np.random.default_rng(0).permutation(len(whole))[comm.rank :: comm.size]
    share = whole.nbytes / comm.size
    slabio.save(whole, path, "v")
    slabio.load(path, select=0)  # The imports are not counted.
    tracemalloc.start()
    try:
        layout = slabio.Layout(whole.shape, (ids, ALL))
        with io_counters() as counted:
            block = layout.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(block, whole[ids])
    # The block and the slab, and three indices that each take a quarter of the block.
    assert peak < 2.75 * share + 2**20
    assert counted["rchar"] < share + 2**17


def test_parts_that_do_not_tile_the_array_are_refused_on_every_rank(comm):
    n, last = 2 * comm.size, comm.rank == comm.size - 1
    start, ids = 2 * comm.rank, [comm.rank + comm.size, comm.rank]
    refused = [
        ((slice(start, start + 2 - last), ALL), rf"no rank's part has the cell \({n - 1}, 0\)"),
        ((slice(start, start + 2), slice(last, 3)), rf"has the cell \({n - 2}, 0\)"),
        ((ids[last:], ALL), rf"has the cell \({n - 1}, 0\)"),
        ((ids + ids[:last], ALL), rf"rank {comm.size - 1} has the cell \({n - 1}, 0\) twice"),
        (([], ALL), r"has the cell \(0, 0\)"),
        ((ids, [0, 2, 1]), "only one axis"),
        ((ALL,), "each of the 2 axes"),
    ]
    if comm.size > 1:
        refused += [
            ((slice(start - last, start + 2), ALL), rf"both have the cell \({n - 3}, 0\)"),
            ((ids + [0] * last, ALL), rf"ranks 0 and {comm.size - 1} both have the cell \(0, 0\)"),
            ((ALL, [0]) if last else (ids, ALL), "only one axis"),
            (None if last else (ALL, ALL), "disagree"),
        ]
    for part, message in refused:
        with pytest.raises(ValueError, match=message):
            slabio.Layout((n, 3), part)
    with pytest.raises(IndexError, match=f"index {n} is out of range"):
        slabio.Layout(n, [i + 1 for i in ids])
    with pytest.raises(ValueError, match="cannot have a halo"):
        slabio.Layout(n, ids, halo=1)
    with pytest.raises(ValueError, match="negative"):
        slabio.Layout(n, halo={0: (1, -1)})
    with pytest.raises(ValueError, match="periodic='t' is not among"):
        slabio.Layout(n, periodic="t")


def test_loads_and_blocks_that_do_not_fit_are_refused_on_every_rank(folder, comm):
    path, last = folder / "a.nc", comm.rank == comm.size - 1
    slabio.save(slabio.distribute(np.full((4, 4), 300), dims=("y", "x")), path, "v")
    layout = slabio.Layout((4, 4), dims=("y", "x"), halo=1)
    for options, message in [
        ({"select": 0}, r"a\.nc: v has the dimensions \('x',\) and shape \(4,\)"),
        ({"out": np.zeros((1, 1) if last else layout.local_shape)}, "not the local_shape"),
        ({"out": np.zeros(layout.local_shape), "dtype": "f4"}, "out has the type float64"),
        ({"out": np.zeros(layout.local_shape, "i1")}, "out of its range"),
        ({"fill": np.nan}, "fill: cannot cast"),
    ]:
        with pytest.raises(ValueError, match=message):
            layout.load(path, **options)
    with pytest.raises(ValueError, match=r"the layout has \('x', 'y'\).*differ along 'x'"):
        slabio.Layout((5, 4), dims=("x", "y")).load(path)
    mesh = slabio.Layout(2 * comm.size, [comm.rank + comm.size, comm.rank])
    with pytest.raises(ValueError, match=r"the block has shape \(3,\)"):
        mesh.wrap(np.zeros(2 + last))
    if comm.size > 1:
        with pytest.raises(ValueError, match="disagree on the type"):
            mesh.wrap(np.zeros(2, "i8" if last else "f8"))
