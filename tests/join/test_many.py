"""Many sources as one array."""

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import slabio
from slabio.engine.storage.files import FileRef
from tests.support import assert_holds, assert_same, from_all, on_root, sample


def day(values, start=0, units="days since 2000-01-01", x=(1, 2, 3), **attrs):
    coords = {"time": (np.arange(len(values)) + start, {"units": units}), "x": list(x)}
    return slabio.distribute(values, dims=("time", "x"), coords=coords, attrs=attrs)


@pytest.mark.collective
@pytest.mark.parametrize("count", [2, 11])
def test_any_split_whichever_axis_is_joined(folder, count):
    parts = [sample((3, n % 3, 2), seed=n) for n in range(1, count + 1)]
    for number, part in enumerate(parts):
        on_root(
            lambda number=number, part=part: np.save(
                folder / f"f{number}.npy", np.asfortranarray(part) if number % 2 else part
            )
        )
    for split in (0, 1, (2, 1), None):
        assert_holds(slabio.load(folder, concat=-2, split=split), np.concatenate(parts, 1))


def test_orders(tmp_path):
    (folder := tmp_path / "run [1]").mkdir()
    for number in (1, 2, 10):
        np.save(folder / f"f{number}.npy", number)
    (folder / "README").write_text("not an array")

    def values(source, **options):
        return slabio.load(source, stack="n", **options).local.tolist()

    assert values(folder) == values(folder / "f*.npy") == [1, 2, 10]
    assert values([folder / "f2.npy", folder / "f1.npy", folder / "f2.npy"]) == [2, 1, 2]
    assert values(folder, order=lambda path: -np.load(path)) == [10, 2, 1]
    np.save(folder / "f[12].npy", 7)
    assert values(folder / "f[12].npy") == [7]
    with pytest.raises(ValueError, match=r"4 files.*concat=.*stack="):
        slabio.load(folder)
    with pytest.raises(FileNotFoundError, match="matches"):
        slabio.load(folder / "g*.npy", stack="n")


@pytest.mark.collective
def test_each_file_keeps_its_format_packing_and_time_origin(folder):
    slabio.save(
        day(np.full((2, 3), 10, "i2"), scale_factor=0.5), folder / "a.nc", "v", compression="gzip"
    )
    slabio.save(
        day(np.full((1, 3), 10, "i1"), 12, "hours since 2000-01-03", add_offset=1.0),
        folder / "b.h5",
        "v",
    )
    paths = [folder / "a.nc", folder / "b.h5"]
    expected = np.array([[5.0] * 3, [5.0] * 3, [11.0] * 3])
    array = slabio.load(paths, concat="time", split="x")
    assert_holds(array, expected)
    assert array.coords["time"].values.tolist() == [0, 1, 2.5]
    with pytest.raises(ValueError, match=r"b\.h5 does not fit: its scale_factor"):
        slabio.load(paths, concat="time", decode=False)
    slabio.convert(paths, folder / "joined.nc", concat="time")
    assert_holds(slabio.load(folder / "joined.nc"), expected)


def test_types_are_promoted_without_loss(tmp_path):
    def joined(*parts):
        for number, part in enumerate(parts):
            np.save(tmp_path / f"{number}.npy", part)
        return slabio.load(tmp_path, concat=0).local

    assert_same(joined(np.array([-1], "i1"), np.array([255], "u1")), np.array([-1, 255], "i2"))
    assert_same(joined(np.array([3]), np.array([0.5], "f4")), [3, 0.5])
    with pytest.raises(ValueError, match=r"0\.npy.*would change"):
        joined(np.array([2**53 + 1]), np.array([0.5]))


@pytest.mark.collective
def test_a_file_that_does_not_fit_is_named(folder):
    slabio.save(day(np.zeros((2, 3)), units_="K"), folder / "a.nc", "v")
    for odd, message in [
        (day(np.zeros((2, 4)), x=range(4)), r"b\.nc does not fit.*\(2, 4\).*a\.nc is \(2, 3\)"),
        (day(np.zeros((2, 3)), x=(1, 2, 4)), r"coordinate 'x' of .*b\.nc differs"),
    ]:
        slabio.save(odd, folder / "b.nc", "v")
        with pytest.raises(ValueError, match=message):
            slabio.load(folder, concat="time")
    slabio.save({"v": np.zeros(2), "other": np.zeros(2)}, folder / "a.nc", mode="w")
    slabio.save(np.zeros(2), folder / "b.nc", "other", mode="w")
    with pytest.raises(KeyError, match=r"b\.nc has no variable 'v'"):
        slabio.load(folder, "v", stack="run")


@pytest.mark.collective
def test_a_wildcard_over_variables(folder):
    def write():
        with h5py.File(folder / "a.h5", "w") as file:
            for number in (10, 1, 2):
                file[f"RECEIVER_{number}/DATA"] = np.full(4, number)
                file[f"RECEIVER_{number}/deeper/DATA"] = [0]

    on_root(write)
    array = slabio.load(folder / "a.h5", "RECEIVER_*/DATA", stack="receiver", split=1)
    assert_holds(array, np.repeat([[1], [2], [10]], 4, axis=1))
    with pytest.raises(ValueError, match="matches 3 variables"):
        slabio.load(folder / "a.h5", "RECEIVER_*/DATA")
    with pytest.raises(KeyError, match="SENDER"):
        slabio.load(folder / "a.h5", "SENDER_*/DATA", concat=0)


def test_scalar_coordinates_run_along_a_stack(tmp_path):
    for hour in range(3):
        coords = {"time": hour * 6.0, "height": 2}
        slabio.save(
            slabio.distribute(np.zeros(2), dims=["x"], coords=coords), tmp_path / f"{hour}.nc", "v"
        )
    coords = slabio.open(tmp_path, stack="time")["v"].coords
    assert (coords["time"].values.tolist(), coords["time"].dims, coords["height"].dims) == (
        [0, 6, 12],
        ("time",),
        (),
    )


def test_time_bounds_move_with_their_time(tmp_path):
    for number in (1, 2):
        time = ([0.5], {"units": f"days since 2000-01-0{number}", "bounds": "ends"})
        v = slabio.distribute([1], dims=["time"], coords={"time": time})
        data = {"v": v, "ends": slabio.distribute([[0.0, 1.0]], dims=("time", "end"))}
        slabio.save(data, tmp_path / f"{number}.nc")
    dataset = slabio.open(tmp_path, concat="time")
    assert (dataset["time"][:].tolist(), dataset["ends"][:].tolist()) == (
        [0.5, 1.5],
        [[0, 1], [1, 2]],
    )


def files_with(folder, name, *coords):
    paths = [folder / f"{number}.nc" for number in range(len(coords))]
    for path, coord in zip(paths, coords, strict=True):
        array = slabio.distribute(np.ones((2, 2)), dims=("time", "x"), coords={name: coord})
        slabio.save(array, path, "v")
    return paths


@pytest.mark.parametrize(
    ("dtype", "unit", "year"), [("f4", "seconds", 31536000), ("i8", "nanoseconds", 31536 * 10**12)]
)
def test_times_from_another_origin_keep_their_digits(tmp_path, dtype, unit, year):
    coords = [(np.array([0, 1], dtype), {"units": f"{unit} since {y}-01-01"}) for y in (2001, 2002)]
    time = slabio.load(files_with(tmp_path, "time", *coords), concat="time").coords["time"]
    assert time.values.tolist() == [0, 1, year, year + 1]


def test_equal_numbers_in_other_units_are_not_equal_labels(tmp_path):
    days = [{"units": f"days since 2000-01-0{day}"} for day in (1, 3)]
    paths = files_with(tmp_path, "start", (0, days[0]), (0, days[1]))
    assert slabio.load(paths, stack="run").coords["start"].values.tolist() == [0, 2]
    paths = files_with(tmp_path, "x", ([1, 2], {"units": "m"}), ([1, 2], {"units": "km"}))
    with pytest.raises(ValueError, match=r"coordinate 'x' of .* differs"):
        slabio.load(paths, concat="time")
    noleap = {**days[0], "calendar": "noleap"}
    with pytest.raises(ValueError, match="noleap calendar"):
        slabio.load(files_with(tmp_path, "time", ([0, 1], days[0]), ([2, 3], noleap)), concat=0)


def test_marked_integers_join_floats_as_nan(tmp_path):
    slabio.save(np.int16([1, -1]), tmp_path / "a.nc", "v", fill_value=-1)
    slabio.save(np.float32([-1, np.nan]), tmp_path / "b.nc", "v")
    assert_same(slabio.load(tmp_path, concat=0).local, np.float32([1, np.nan, -1, np.nan]))


@pytest.mark.collective
def test_ranks_share_the_headers_and_open_only_the_files_they_need(folder, comm, monkeypatch):
    paths, opened, real = [folder / f"{n}.npy" for n in range(3 * comm.size)], set(), FileRef.open
    on_root(lambda: [np.save(path, np.full(4, n)) for n, path in enumerate(paths)])
    monkeypatch.setattr(FileRef, "open", lambda file: opened.add(file.path) or real(file))
    dataset = slabio.open(folder, stack="n", order=lambda path: -int(np.load(path)[0]))
    shares = from_all(opened)
    assert list(map(len, shares)) == [3] * comm.size
    assert set.union(*shares) == set(map(str, paths))
    opened.clear()
    array = dataset["data"].load(select=slice(None, None, -3))
    assert_holds(array, np.repeat(np.arange(0, len(paths), 3)[:, None], 4, axis=1))
    assert opened == {str(paths[3 * comm.rank])}


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_wildcard_in_the_other_formats_with_groups(folder, suffix):
    path, parts = folder / f"a{suffix}", {f"r{n}/v": np.full(2, n) for n in (10, 1, 2)}

    def write():
        if suffix == ".zarr":
            for name, values in parts.items():
                zarr.create_array(path, name=name, data=values)
            return
        with netCDF4.Dataset(path, "w") as file:
            file.createDimension("x", 2)
            for name, values in parts.items():
                file.createVariable(name, "i8", ("x",))[:] = values

    on_root(write)
    assert_holds(slabio.load(path, "r*/v", concat=0), np.repeat([1, 2, 10], 2))
