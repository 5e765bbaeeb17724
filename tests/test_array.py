"""DistArray, from_local and distribute."""

import pickle

import numpy as np
import pytest
import xarray

import slabio
from slabio.parallel import exchange
from tests.support import assert_holds, assert_same, from_all, sample

pytestmark = pytest.mark.collective


def test_from_local_joins_blocks_of_any_length(comm):
    lengths = [(3 * rank + 2) % 5 for rank in range(comm.size)]
    values, start = sample((4, sum(lengths))), sum(lengths[: comm.rank])
    mine = slice(start, start + lengths[comm.rank])
    block, x = values[:, mine].copy(), np.arange(sum(lengths)) * 10
    coords = {"x": (x[mine], {"units": "m"}), "y": [1, 2, 3, 4]}
    array = slabio.from_local(block, "x", dims=("y", "x"), coords=coords, attrs={"rank": comm.rank})
    assert array.local is block
    assert (array.shape, array.split, array.region) == (values.shape, 1, (slice(0, 4), mine))
    assert list(array.regions) == from_all(array.region)
    assert (array.is_balanced, array.attrs) == (comm.size == 1, {"rank": 0})
    assert_same(array.coords["x"].values, x)
    assert_same(array.gather(), values)
    assert array.balance().is_balanced
    assert_holds(array.balance(), values)


def test_from_local_on_a_process_grid(comm):
    values = sample((5, 6, 7))
    array = slabio.distribute(values, (2, 0))
    assert slabio.from_local(array.local, (2, 0)).regions == array.regions
    along_one = slabio.distribute(values, 1)
    assert (
        slabio.from_local(along_one.local, (0, 1), grid=(1, comm.size)).regions == along_one.regions
    )


@pytest.mark.parametrize("dtype", ["?", "f2", "c16", "U3", "M8[s]", "i2,f8", object])
def test_respreading_keeps_every_cell(dtype, comm, monkeypatch):
    monkeypatch.setattr(exchange, "ROUND_BYTES", 200)
    numbers = np.arange(3 * 5 * 7).reshape(3, 5, 7)
    values = numbers.astype(str).astype(object) if dtype is object else numbers.astype(dtype)
    array = slabio.distribute(values, 0)
    for split in (2, (0, 1), None, 1):
        array = array.resplit(split)
        assert array.split == split
        assert_holds(array, values)
    array = array.redistribute([0] * (comm.size - 1) + [5])
    assert_holds(array, values)
    whole = array.gather(root=0)
    assert whole is None if comm.rank else (whole == values).all()


def test_zero_dimensions_and_zero_lengths():
    scalar = slabio.distribute(2.5)
    assert (scalar.split, scalar.region, scalar.gather(), scalar.resplit(0).local) == (
        None,
        (),
        2.5,
        2.5,
    )
    assert slabio.from_local(np.empty((0, 3))).resplit(1).gather().shape == (0, 3)


def test_with_local_keeps_layout_and_labels():
    array = slabio.distribute(np.arange(7), name="n", dims=["x"], attrs={"units": "m"})
    halves = array.with_local(array.local / 2)
    halves.attrs["units"] = "km"
    halves.local *= 4
    assert_same(halves.gather(), np.arange(7) * 2.0)
    assert (halves.name, halves.dims, array.attrs) == ("n", ("x",), {"units": "m"})


def test_masked_floats_become_nan_and_masked_booleans_an_error():
    assert_same(slabio.distribute(np.ma.masked_equal([1.0, 2.0], 2)).gather(), [1.0, np.nan])
    with pytest.raises(TypeError, match="masked"):
        slabio.distribute(np.ma.masked_equal([True, False], True))


def test_masked_integers_stay_masked_wherever_they_move(comm):
    whole = np.ma.masked_equal(np.arange(24, dtype="i2").reshape(6, 4), 1)
    array = slabio.distribute(whole, attrs={"_FillValue": np.int16(-9)})
    assert np.ma.isMaskedArray(array.local) == (comm.rank == 0)
    for moved in (
        array,
        array.resplit(1),
        array.resplit(None),
        array.with_local(array.local.copy()),
    ):
        assert moved.dtype == "i2" and moved.gather().tolist() == whole.tolist()
    labelled = array.resplit(None).to_xarray()
    assert labelled.mean() == pytest.approx(whole.mean()) and "_FillValue" not in labelled.attrs
    with pytest.raises(TypeError, match="missing cells"):
        array.resplit(None).to_torch()


def test_new_values_take_a_name_and_attributes():
    rain = slabio.distribute([25.4], name="rain", attrs={"units": "mm", "long_name": "rain"})
    inches = rain.with_local(rain.local / 25.4, name="inches", attrs={"units": "in"})
    assert (inches.name, inches.attrs) == ("inches", {"units": "in", "long_name": "rain"})
    assert (rain.name, rain.attrs["units"]) == ("rain", "mm")


def test_one_ranks_mistake_is_every_ranks_error(comm):
    last = comm.rank == comm.size - 1
    array = slabio.distribute(np.zeros((6, 2)))
    named = rf"on rank {comm.size - 1}" if comm.size > 1 else "shape"
    with pytest.raises(ValueError, match=named):
        array.with_local(np.zeros(99) if last else array.local)
    with pytest.raises(ValueError, match="counts"):
        array.redistribute([1] * comm.size)
    with pytest.raises(ValueError, match="root"):
        array.gather(root=comm.size)
    with pytest.raises(ValueError, match="coordinate 'x'"):
        slabio.from_local(np.zeros(2), dims=["x"], coords={"x": np.arange(99)})
    with pytest.raises(TypeError, match="gather"):
        np.asarray(array)
    if comm.size > 1:
        for block in (
            np.zeros((1, 2 + last)),
            np.zeros((1, 2), "f4" if last else "f8"),
            np.zeros((1,) * (2 + last)),
        ):
            with pytest.raises(ValueError, match="rank"):
                slabio.from_local(block)
        with pytest.raises(ValueError, match="disagree on split"):
            array.resplit(int(last))
    assert_same(array.gather(), np.zeros((6, 2)))


def test_a_set_of_names_loads_each_under_its_own(folder):
    names = [f"v{number}" for number in range(8)]
    slabio.save({name: np.full(3, n) for n, name in enumerate(names)}, folder / "a.h5")
    loaded = slabio.open(folder / "a.h5").load(set(names))
    assert list(loaded) == names
    for number, name in enumerate(names):
        assert_holds(loaded[name], np.full(3, number))


def test_a_save_overwrites_no_coordinate(folder):
    def along_x(units):
        return slabio.distribute([5, 6], dims=["x"], coords={"x": ([1, 2], {"units": units})})

    for data in ({"a": along_x("m"), "b": along_x("km")}, {"x": along_x("m")}):
        with pytest.raises(ValueError, match="disagree on the coordinate 'x'"):
            slabio.save(data, folder / "a.nc")


def test_a_save_keeps_references_to_its_other_variables(folder):
    u = slabio.distribute([5, 6], coords={"height": 2}, attrs={"coordinates": "lon"})
    slabio.save({"u": u, "lon": np.array([1, 2])}, folder / "a.nc")
    assert set(slabio.load(folder / "a.nc").coords) == {"lon", "height"}


def test_a_dimension_that_a_matrix_has_twice(folder):
    with pytest.warns(UserWarning, match="Duplicate dimension"):
        matrix = xarray.DataArray(np.eye(3), dims=("n", "n")).assign_coords(n=[4, 5, 6])
        slabio.save(matrix, path := folder / "a.nc", "m")
    assert slabio.load(path, select=(0, [2, 1])).coords["n"].values.tolist() == [6, 5]
    assert slabio.load(path, select={"n": [2, 1]}).coords["n"].values.tolist() == [6, 5]
    assert not slabio.load(path, select=([0, 1], [1, 2])).coords


@pytest.mark.parametrize(
    ("chunks", "stored"), [(True, (3, 4)), (False, None), (np.array([2, -1]), (2, 4))]
)
def test_chunks_as_h5py_takes_them(folder, chunks, stored):
    slabio.save(np.ones((3, 4)), folder / "a.h5", "v", chunks=chunks)
    assert slabio.open(folder / "a.h5")["v"].chunks == stored


def test_cells_travel_raw_and_in_bounded_pieces(comm, monkeypatch):
    values, pickles, pieces = sample((96, 96)), [0], [0]
    array, dumps = slabio.distribute(values), pickle.dumps
    monkeypatch.setattr(exchange, "ROUND_BYTES", 2**12)
    monkeypatch.setattr(pickle, "dumps", lambda *a: pickles.append(len(data := dumps(*a))) or data)
    if comm.size > 1:
        from slabio.parallel.mpi import MpiTeam

        def swap(steps, sent, *rest, real=MpiTeam.swap):
            pieces.append(sent.sizes.sum())
            real(steps, sent, *rest)

        monkeypatch.setattr(MpiTeam, "swap", swap)
    columns = array.resplit(1)
    assert_holds(columns, values)
    assert sum(pieces) == array.local.nbytes - array.local[:, columns.region[1]].nbytes
    assert max(pieces) <= 2**12 and sum(pickles) < 2**10


def test_an_unknown_format_is_every_ranks_error(folder):
    slabio.save(np.arange(3), path := folder / "a.npy")
    for call in (
        lambda: slabio.load(path, format="grib"),
        lambda: slabio.save(np.ones(2), path, format="grib"),
        lambda: slabio.convert(path, folder / "b.npy", format="grib"),
    ):
        with pytest.raises(ValueError, match=r"unknown format 'grib'.*hdf5.*netcdf"):
            call()
    with pytest.raises(ValueError, match=r"cannot tell the format of .*a\.grib; pass format="):
        slabio.save(np.ones(2), folder / "a.grib")
    assert_same(np.load(path), np.arange(3))
