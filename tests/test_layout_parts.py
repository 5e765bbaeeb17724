"""Layouts of real models: several boxes a rank, gaps, shared cells, and fields of many shapes."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import slabio
from slabio.engine.collective import rearrangement
from slabio.parallel.comm import team_of
from tests.counting import io_counters
from tests.support import SOAK, assert_same, on_root

pytestmark = pytest.mark.collective
ALL, DIMS, OUTSIDE = slice(None), ("z", "y", "x"), -1


class Case(NamedTuple):
    shape: tuple
    parts: list
    """For each rank, its boxes: pairs of the cells along each axis and of the owned positions."""
    is_mesh: bool
    halo: dict
    periodic: list
    dims: tuple
    """Those of the field."""


@st.composite
def cases(draw, ranks):
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=3, max_size=3)))
    cut = draw(st.lists(st.sampled_from(range(3)), min_size=1, unique=True))
    is_mesh, parts = draw(st.booleans()), [[] for _ in range(ranks)]
    holders = st.sampled_from([*range(ranks)] * 2 + [None] * draw(st.booleans()))
    if is_mesh:
        axis = cut[0]
        owners = draw(st.lists(holders, min_size=shape[axis], max_size=shape[axis]))
        for rank, part in enumerate(parts):
            ghosts = draw(st.lists(st.sampled_from(range(shape[axis])), max_size=3))
            nodes = [(n, True) for n, owner in enumerate(owners) if owner == rank]
            nodes = draw(st.permutations(nodes + [(n, False) for n in ghosts]))
            cells, owned = [slice(0, n) for n in shape], [ALL] * 3
            cells[axis] = np.array([n for n, _ in nodes], int)
            owned[axis] = np.array([is_owned for _, is_owned in nodes], bool)
            part.append((tuple(cells), tuple(owned)))
        cut = [axis]
    else:
        boxes = [[(0, n) for n in shape]]
        for _ in range(draw(st.integers(0, 8))):
            box, axis = boxes.pop(draw(st.integers(0, len(boxes) - 1))), draw(st.sampled_from(cut))
            at = draw(st.integers(*box[axis]))
            for half in ((box[axis][0], at), (at, box[axis][1])):
                boxes.append([*box[:axis], half, *box[axis + 1 :]])
        for box in boxes:
            shared = [draw(st.integers(0, 1)) * (axis in cut) for axis in range(3)]
            wide = [slice(max(a - n, 0), b + n) for (a, b), n in zip(box, shared, strict=True)]
            owned = [slice(a - w.start, b - w.start) for (a, b), w in zip(box, wide, strict=True)]
            if (rank := draw(holders)) is not None:
                parts[rank].append((tuple(wide), tuple(owned)))
    widths = st.tuples(*[st.sampled_from([0, 0, 1, 2, 7])] * 2)
    halo = {d: draw(widths) for a, d in enumerate(DIMS) if not (is_mesh and a in cut)}
    dims = [d for a, d in enumerate(DIMS) if a in cut or draw(st.booleans())]
    dims = draw(st.permutations(dims + ["tracer"] * draw(st.booleans())))
    periodic = draw(st.lists(st.sampled_from(DIMS), unique=True))
    return Case(shape, parts, is_mesh, halo, periodic, tuple(dims))


def numpy_block(whole, case, box, *, halo):
    """The block of `box`, taken from the field `whole` axis by axis."""
    for axis, dim in enumerate(case.dims):
        if dim == "tracer":
            continue
        length, cells = whole.shape[axis], box[DIMS.index(dim)]
        if isinstance(cells, slice):
            low, high = case.halo[dim] if halo else (0, 0)
            cells = np.arange(cells.start - low, min(cells.stop, length) + high)
        if dim in case.periodic:
            whole = whole.take(cells, axis, mode="wrap")
        else:
            whole = whole.take(cells, axis, mode="clip")
            np.moveaxis(whole, axis, 0)[(cells < 0) | (cells >= length)] = OUTSIDE
    return whole


def test_any_layout_and_field_agree_with_numpy(folder, comm, monkeypatch):
    monkeypatch.setattr(rearrangement, "ROUND_BYTES", 128)
    team, path = team_of(comm), folder / "a.h5"

    # Every rank draws the same cases, and each check fails on all ranks or on none.
    @settings(max_examples=2000 if SOAK else 60)
    @given(cases(comm.size), st.booleans())
    def check(case, has_halo):
        lengths = {"tracer": 2, **dict(zip(DIMS, case.shape, strict=True))}
        shape = tuple(lengths[dim] for dim in case.dims)
        whole = np.arange(np.prod(shape), dtype="i4").reshape(shape)
        is_owned = np.zeros(whole.size, bool)
        for box, owned in (pair for part in case.parts for pair in part):
            keys = [owned[DIMS.index(dim)] if dim in DIMS else ALL for dim in case.dims]
            is_owned[numpy_block(whole, case, box, halo=False)[tuple(keys)]] = True
        assume(is_owned.any())
        boxes, owned = ([pair[n] for pair in case.parts[comm.rank]] for n in (0, 1))
        is_list = not case.is_mesh and not (len(boxes) == 1 and has_halo)
        layout = slabio.Layout(
            case.shape,
            boxes if is_list else boxes[0],
            owned=owned if is_list else owned[0],
            dims=DIMS,
            halo=case.halo,
            periodic=case.periodic,
            gaps=not is_owned.all(),
        )
        slabio.save(slabio.distribute(whole, dims=case.dims), path, "v", mode="w")
        # A variable of the layout's shape is taken for the grid, whatever its dimensions' names.
        loaded = layout.load(path, fill=OUTSIDE, dims=case.dims if shape == case.shape else None)
        expected = [numpy_block(whole, case, box, halo=True) for box in boxes]
        pairs = zip(loaded if is_list else [loaded], expected, strict=True)
        team.agree(lambda: [assert_same(*pair) for pair in pairs])
        blocks = [numpy_block(whole, case, box, halo=has_halo) for box in boxes]
        found = layout.wrap(blocks if is_list else blocks[0], dims=case.dims).gather()
        saved = np.where(is_owned.reshape(shape), whole, -5)
        team.agree(lambda: assert_same(np.ma.filled(found, -5), saved))

    check()


def tiles(comm, shape, edge, land=()):
    """This rank's square boxes, dealt out in turn, without those whose numbers are `land`."""
    corners = [(y, x) for y in range(0, shape[0], edge) for x in range(0, shape[1], edge)]
    sea = [corner for number, corner in enumerate(corners) if number not in land]
    return [(slice(y, y + edge), slice(x, x + edge)) for y, x in sea[comm.rank :: comm.size]]


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_gaps_are_missing_for_other_readers_in_every_step(folder, comm, suffix):
    path, boxes = folder / f"sea{suffix}", tiles(comm, (4, 6), 2, land=[0, 4])
    layout = slabio.Layout((4, 6), boxes, dims=("y", "x"), gaps=True)
    whole = np.arange(24).reshape(4, 6)
    with slabio.Writer(path) as out:
        for step in range(3):
            types = {"h": "f4", "count": "i4", "flag": "u1"}
            fields = {n: [(whole[box] + step).astype(t) for box in boxes] for n, t in types.items()}
            out.write(layout.wrap(fields), at=step)
    expected = whole + np.arange(3.0)[:, None, None]
    expected[:, :2, :2] = expected[:, 2:, 2:4] = np.nan
    found = on_root(lambda: xr.load_dataset(path))
    for name in types:
        assert_same(found[name].values.astype("f8"), expected)
    wide = slabio.Layout((4, 6), [(slice(0, 2), slice(2, 4))][comm.rank :], halo=1, gaps=True)
    for block in wide.load(path, "count", select=0):
        assert np.argwhere(block.mask).tolist() == [[1, 0], [2, 0], [3, 1], [3, 2]]


def test_masked_cells_and_gaps_and_text_in_one_call(comm):
    boxes = tiles(comm, (4, 6), 2, land=[5])
    layout = slabio.Layout((4, 6), boxes, gaps=True)
    numbers = np.ma.masked_equal(np.arange(24).reshape(4, 6), 3)
    words = np.arange(24).reshape(4, 6).astype(str).astype(object)
    fields = {"n": numbers, "w": words, "f": numbers / 2}
    arrays = layout.wrap({name: [v[box] for box in boxes] for name, v in fields.items()})
    numbers[2:, 4:], words[2:, 4:] = np.ma.masked, ""
    assert_same(arrays["n"].gather().filled(-1), numbers.filled(-1))
    assert_same(arrays["w"].gather(), words)
    assert_same(arrays["f"].gather(), (numbers / 2).filled(np.nan))


def test_a_rank_without_boxes_learns_the_types_and_lengths(folder, comm):
    boxes = tiles(slabio.SELF, (4, 4), 2) if comm.rank == comm.size - 1 else []
    layout = slabio.Layout((4, 4), boxes, dims=("y", "x"), halo=1)
    for levels, dtype in [(3, "f4"), (2, "i2"), (3, "f4")]:
        whole = np.arange(16 * levels, dtype=dtype).reshape(levels, 4, 4)
        array = layout.wrap([whole[:, y, x] for y, x in boxes], dims=("z", "y", "x"))
        assert_same(array.gather(), whole)
    slabio.save(array, folder / "a.nc", "v")
    out = np.zeros((len(boxes), 4, 4, 3))
    assert len(layout.load(folder / "a.nc", dims=("x", "y", "z"), out=out)) == len(boxes)
    for block, (y, x), interior in zip(out, boxes, layout.interior, strict=True):
        assert_same(block[interior], whole[:, y, x].T.astype("f8"))
    assert layout.part == boxes and layout.local_shape == [(4, 4)] * len(boxes)


def test_shared_faces_on_a_grid_are_still_views(folder, comm):
    faces, is_last = slice(2 * comm.rank, 2 * comm.rank + 3), comm.rank == comm.size - 1
    owned = {"x": slice(0, None if is_last else -1)}
    whole = np.arange(3.0 * (2 * comm.size + 1)).reshape(-1, 3)
    layout = slabio.Layout(whole.shape[::-1], {"x": faces}, dims=("y", "x"), owned=owned)
    block = whole[faces].copy()
    block[-1] += not is_last  # Only the owner's value counts.
    array = layout.wrap(block, dims=("x", "y"))
    assert array.local.base is block and layout.owned == (slice(0, 3), slice(0, 2 + is_last))
    slabio.save(array, folder / "u.nc", "u")
    assert_same(layout.load(folder / "u.nc"), whole[faces])
    assert_same(layout.load(folder / "u.nc", dims=("y", "x")), whole[faces].T)


def test_no_indices_beside_other_ranks_indices_is_not_a_list_of_boxes(comm):
    mesh = slabio.Layout(3, [] if comm.rank else [2, 0, 1])
    assert mesh.local_shape == (0 if comm.rank else 3,)
    assert mesh.wrap(np.array([2, 0, 1])[: mesh.local_shape[0]]).gather().tolist() == [0, 1, 2]


def test_layouts_and_fields_that_do_not_fit_are_refused_on_every_rank(comm):
    last, n = comm.rank == comm.size - 1, 2 * comm.size
    rows = [(slice(r, r + 1), ALL) for r in (comm.rank, comm.rank + comm.size)]
    ids = np.array([comm.rank + comm.size, comm.rank, 0])
    twice = r"(rank 0|ranks 0 and \d both) ha(s|ve) the cell \(0, 1\)"
    for part, options, message in [
        (rows + [(slice(0, 1), slice(1, 2))] * last, {"gaps": True}, twice),
        (rows[: 2 - last], {}, rf"has the cell \({n - 1}, 0\); with gaps=True"),
        (rows + [([1, 0], ALL)] * last, {}, "slices only"),
        (rows, {"owned": [(ALL, ALL)] * (2 + last)}, "3 items, but the part has 2"),
        ((ids, ALL), {"owned": [True] * (2 + (not last))}, r"shape \(2,\), but the part has 3"),
        ((ids, ALL), {"owned": [True, True, last]}, r"the cell \(0, 0\)"),
        ((ids, ALL), {"owned": np.array([0, 1])}, "mask of booleans"),
        (None, {"owned": (ALL, ALL)}, "needs part="),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            slabio.Layout((n, 3), part, **options)
    layout, row = slabio.Layout((n, 3), rows, dims=("y", "x"), halo=1), np.zeros((1, 3))
    refused = [
        ([row] * (2 + last), {}, "each of 2 boxes, not 3"),
        ([row, np.zeros((3, 5)) if last else row], {}, r"block 1 has shape \(3, 5\)"),
        ([row, row.astype("f4" if last else "f8")], {}, "differ in type"),
        ([row[0]] * 2, {"dims": "x"}, "divide 'y'"),
        ([row[None]] * 2, {}, "name its own in dims="),
        ({"v": [row] * 2}, {"coords": {"depth": [1, 2]}}, "no field has the dimensions"),
    ]
    if comm.size > 1:
        deep = [np.zeros((1, 3, 2 + last))] * 2
        refused += [(deep, {"dims": ("y", "x", "z")}, "disagree on the type, dimensions")]
        refused += [({"ab"[last]: [row] * 2}, {}, "disagree on the fields")]
    for blocks, options, message in refused:
        with pytest.raises(ValueError, match=message):
            layout.wrap(blocks, **options)
    assert not layout.wrap([row, row]).gather().any()


def test_a_file_with_other_coordinates_is_refused(folder):
    path, lat = folder / "a.nc", np.linspace(-80, 80, 7)
    days = np.arange("2000-01-01", "2000-01-03", dtype="M8[D]").astype("M8[s]")
    data = xr.DataArray(np.zeros((2, 7)), {"time": days, "lat": lat.astype("f4")}, name="v")
    on_root(lambda: data.to_netcdf(path))

    def load(select=None, **coords):
        coords = {"time": days, "lat": lat, **coords}
        return slabio.Layout((2, 7), dims=("time", "lat"), coords=coords).load(path, select=select)

    assert not load().any() and not load({"lat": slice(None, None, -1)}, lat=lat[::-1]).any()
    with pytest.raises(ValueError, match=r"lat has the values \[-80.*the layout has \[ 80"):
        load(lat=lat[::-1])
    with pytest.raises(ValueError, match="time has the values"):
        load(time=days + 3600)


def test_coordinates_are_compared_unpacked_and_where_the_file_has_them(folder):
    path, lat = folder / "a.nc", np.array([[50.0, 50.5], [51.0, np.nan]])
    data = xr.DataArray(np.ones((2, 2)), {"lat": (("y", "x"), lat)}, ("y", "x"), "v")
    encoding = {"lat": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    on_root(lambda: data.to_netcdf(path, encoding=encoding))
    layout = slabio.Layout((2, 2), dims=("x", "y"), coords={"lat": np.nan_to_num(lat.T, nan=51.5)})
    assert layout.load(path, "v").all() and layout.load(path, "v", decode=False).all()


def test_boxes_of_a_join_chosen_by_coordinate(folder, comm):
    whole, boxes = np.arange(96.0).reshape(4, 4, 6), tiles(comm, (4, 6), 2)
    for n in range(2):
        labels = {"dims": ("time", "y", "x"), "coords": {"time": [20 * n, 20 * n + 10]}}
        slabio.save(slabio.distribute(whole[2 * n :][:2], **labels), folder / f"{n}.nc", "v")
    layout = slabio.Layout((4, 6), boxes, dims=("y", "x"))
    blocks = layout.load(folder / "*.nc", concat="time", sel={"time": slice(10, 20)})
    assert_same(blocks, np.stack([whole[1:3, y, x] for y, x in boxes]))


@pytest.fixture
def messages(monkeypatch, comm):
    """The names of this rank's collective calls, and the bytes that it sent in each."""
    kind, calls = type(team_of(comm)), []

    def counting(name, real):
        def call(team, *arguments):
            calls.append((name, int(arguments[0].sizes.sum()) if name == "swap" else 0))
            return real(team, *arguments)

        return call

    for name in ("agree", "most", "vote", "from_all", "from_root", "route", "swap"):
        monkeypatch.setattr(kind, name, counting(name, getattr(kind, name)))
    return calls


def test_the_fields_of_a_dict_share_their_messages(comm, messages):
    boxes = tiles(comm, (64, 96), 4)
    layout = slabio.Layout((64, 96), boxes, halo=1)
    blocks, counts = np.ones((len(boxes), 6, 6)), []
    for fields in (1, 12):
        messages.clear()
        layout.wrap({f"v{n}": blocks for n in range(fields)})
        counts.append(len(messages))
        assert sum(size for _, size in messages) <= fields * len(boxes) * 16 * 8
    assert counts[0] == counts[1] <= 3


def test_boxes_that_fill_a_slab_send_no_cells(comm, messages):
    boxes = [(slice(y, y + 1), slice(4 * comm.rank, 4 * comm.rank + 4)) for y in range(50)]
    layout = slabio.Layout((50, 4 * comm.size), boxes)
    messages.clear()
    array = layout.wrap(np.full((50, 1, 4), comm.rank))
    assert not any(size for _, size in messages) and (array.local == comm.rank).all()


def test_memory_and_bytes_read_follow_the_boxes(folder, comm, monkeypatch):
    monkeypatch.setattr(rearrangement, "ROUND_BYTES", 2**17)
    whole, path = np.arange(2.0**20).reshape(1024, -1), folder / "a.h5"
    boxes, share = tiles(comm, whole.shape, 64), whole.nbytes / comm.size
    slabio.save(whole, path, "v")
    slabio.Layout(1).load(path, select=(0, slice(1)))  # The imports are not counted.
    tracemalloc.start()
    try:
        layout = slabio.Layout(whole.shape, boxes, halo=1, periodic=True)
        with io_counters() as counted:
            blocks = layout.load(path)
        array = layout.wrap(blocks)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.2 * share + 2**20 and counted["rchar"] < 1.02 * share + 2**17
    assert_same(array.gather(), whole)


def with_latitude(layout, whole, lat, **options):
    coords = {
        "lat": layout.wrap([lat[box] for box in layout.part], attrs={"units": "degrees_north"})
    }
    blocks = [whole[box] for box in layout.part]
    return layout.wrap({"t": blocks, "s": blocks}, coords=coords, **options)


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
def test_a_coordinate_that_no_rank_holds_whole(folder, comm, suffix):
    path, whole = folder / f"a{suffix}", np.arange(24.0).reshape(4, 6)
    layout = slabio.Layout((4, 6), tiles(comm, (4, 6), 2, land=[0]), dims=("y", "x"), gaps=True)
    lat = whole + 40
    slabio.save(with_latitude(layout, whole, lat), path, append="time")
    with slabio.Writer(path, mode="a") as out:
        fields = with_latitude(layout, whole, lat)
        for _ in range(3):
            out.write(fields)
        out.write(with_latitude(layout, whole, lat))
        for array in fields.values():
            assert set(array.resplit("x").split_coords) == {"lat"}
    engine = "zarr" if suffix == ".zarr" else "netcdf4"
    found = on_root(lambda: xr.load_dataset(path, engine=engine))
    assert found["t"].shape == (5, 4, 6) and set(found["s"].coords) == {"lat"}
    assert found["lat"].units == "degrees_north"
    lat[:2, :2] = np.nan
    assert_same(found["lat"].values, lat)


def test_split_coordinates_that_differ_are_refused(folder, comm):
    path, whole = folder / "a.nc", np.arange(24.0).reshape(4, 6)
    layout = slabio.Layout((4, 6), tiles(comm, (4, 6), 2), dims=("y", "x"))
    lat, other = whole + 40, whole + 40 + (whole == 23)
    first, second = (with_latitude(layout, whole, values) for values in (lat, other))
    with pytest.raises(ValueError, match="disagree on the coordinate 'lat'"):
        slabio.save({"t": first["t"], "s": second["s"]}, path)
    with slabio.Writer(path) as out:
        out.write(first)
        out.write(first)
        with pytest.raises(ValueError, match="'lat' differs"):
            out.write(second)
    for options in ({"append": "time"}, {"region": 0}):
        with pytest.raises(ValueError, match="lat"):
            slabio.save(second, path, **options)
    with pytest.raises(TypeError, match="without a tuple"):
        slabio.from_local(whole, None, dims=("y", "x"), coords={"lat": (first["t"], {})})
    with pytest.raises(ValueError, match="name of a dimension"):
        layout.wrap([whole[box] for box in layout.part], coords={"x": first["t"]})


def test_a_split_coordinate_costs_later_steps_no_message_and_no_write(folder, comm, messages):
    layout = slabio.Layout((256, 256), tiles(comm, (256, 256), 32), dims=("y", "x"))
    blocks, costs = np.ones((len(layout.part), 32, 32)), []
    for coords in ({}, {"lat": layout.wrap(blocks)}):
        with slabio.Writer(folder / f"{len(coords)}.nc", flush_every=100) as out:
            for step in range(2):
                out.write({"t": layout.wrap(blocks, coords=coords)}, at=step)
            messages.clear()
            with io_counters() as counted:
                for step in range(2, 6):
                    out.write({"t": layout.wrap(blocks, coords=coords)}, at=step)
            costs.append((list(messages), counted["wchar"] // 2**12, counted["rchar"] // 2**12))
    assert costs[0] == costs[1]


def test_from_local_makes_few_collective_calls(comm, messages):
    array = slabio.from_local(np.zeros(comm.rank), dims=["particle"], attrs={"from": comm.rank})
    assert array.attrs == {"from": 0} and len(messages) <= 4


def test_from_local_widens_text_to_the_longest_of_any_rank(comm):
    names = slabio.from_local(np.array(["é" * (comm.rank + 1)] * 2))
    assert names.gather().tolist() == ["é" * (n // 2 + 1) for n in range(2 * comm.size)]
