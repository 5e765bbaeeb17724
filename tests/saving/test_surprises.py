"""A save without options erases no variable, and writes no labelled data to the wrong place."""

import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import on_root, snapshot

pytestmark = pytest.mark.collective
SUFFIXES = [".nc", ".h5", ".zarr"]
LAT = np.array([60.0, 0.0, -60.0])
DAYS = np.arange("2001-01-01", "2001-01-05", dtype="M8[D]").astype("M8[ns]")


def field():
    values, height = np.arange(12.0).reshape(4, 3), ((), 2.0)
    return xr.DataArray(values, {"time": DAYS, "lat": LAT, "height": height}, ("time", "lat"), "a")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_variable_does_not_vanish_unless_the_mode_says_so(folder, suffix):
    path = folder / f"run{suffix}"
    slabio.save({"a": field(), "deep/b": np.ones(2)}, path)
    slabio.save({"c": np.ones(2)}, folder / "other.nc")
    before = on_root(lambda: snapshot(path))
    for call in (
        lambda: slabio.save(field(), path),
        lambda: slabio.save(np.ones(2), path),
        lambda: slabio.save_async(field(), path).wait(),
        lambda: slabio.convert(folder / "other.nc", path),
        lambda: slabio.convert(path, path, "a"),
    ):
        with pytest.raises(FileExistsError, match=r"""'deep/b'.*mode="w".*mode="a"""):
            call()
    assert on_root(lambda: snapshot(path)) == before
    slabio.save(field(), path, mode="w")
    assert slabio.open(path).data_variables == ["a"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_whose_data_variables_are_all_renewed_is_replaced(folder, suffix):
    path = folder / f"run{suffix}"
    slabio.save(field(), path)
    slabio.save({"a": np.zeros(7), "b": np.ones(7)}, path)  # Coordinates may go.
    assert {name: v.shape for name, v in slabio.open(path).items()} == {"a": (7,), "b": (7,)}


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.npy"])
@pytest.mark.parametrize("content", [b"", b"\x89HDF\r\n\x1a\n torn"])
def test_an_empty_or_broken_file_is_replaced(folder, name, content):
    on_root(lambda: (folder / name).write_bytes(content))
    slabio.save(np.ones(2), folder / name)
    assert slabio.load(folder / name, split=None).local.tolist() == [1, 1]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("data", "region", "coordinate"),
    [
        (lambda a: a[:1].sortby("lat"), {"time": slice(0, 1)}, "lat"),
        (lambda a: a[:2], {"time": slice(1, 3)}, "time"),
        (lambda a: a[0], {"time": 1}, "time"),
        (lambda a: a[0], {"time": slice(0, 2)}, "time"),
        (lambda a: a[[0, 2]], {"time": [2, 0]}, "time"),
        (lambda a: a.assign_coords(height=10.0), ..., "height"),
    ],
)
def test_a_region_refuses_data_with_other_coordinates(folder, suffix, data, region, coordinate):
    slabio.save(field(), path := folder / f"a{suffix}")
    with pytest.raises(ValueError, match=f"{coordinate} has the values .* in this region"):
        slabio.save(-data(field()), path, region=region)
    np.testing.assert_array_equal(slabio.load(path, "a", split=None).local, field())


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "region",
    [{"time": 1}, {"time": [3, 0]}, {"time": slice(2, 3), "lat": slice(None, None, -1)}],
)
def test_a_region_takes_data_with_its_own_coordinates(folder, suffix, region):
    slabio.save(field(), path := folder / f"a{suffix}")
    slabio.save(-field()[region], path, region=region)
    loaded = slabio.load(path, "a", select=region)
    slabio.save(loaded.with_local(2 * loaded.local), path, region=region)
    expected = field()
    expected[region] *= -2
    np.testing.assert_array_equal(slabio.load(path, "a", split=None).local, expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("region", ["auto", {"time": "auto", "lat": [2, 0]}])
@pytest.mark.parametrize("time", [2, [3, 1]])
def test_an_automatic_region_goes_by_the_coordinates(folder, suffix, region, time):
    slabio.save(field(), path := folder / f"a{suffix}")
    slabio.save(-field()[time, [2, 0]], path, region=region)
    expected = field()
    expected[time, [2, 0]] *= -1
    np.testing.assert_array_equal(slabio.load(path, "a", split=None).local, expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda a: a.assign_coords(lat=LAT + 1), "lat has the value 61.0 in the data"),
        (lambda a: a.values, "needs data with coordinates"),
        (lambda a: a.drop_vars("lat")[:, :2], "does not fit a region"),
    ],
)
def test_an_automatic_region_refuses_what_it_cannot_place(folder, data, message):
    slabio.save(field(), folder / "a.nc")
    with pytest.raises(ValueError, match=message):
        slabio.save(data(field()), folder / "a.nc", "a", region="auto")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_nested_dicts_are_groups(folder, suffix):
    moment, path = slabio.distribute(np.arange(5.0)), folder / f"a{suffix}"
    state = {"step": 3, "adam": {"first": {"w": moment}, "none": {}}, "run": field().to_dataset()}
    slabio.save(state, path)
    opened = slabio.open(path)
    assert sorted(opened.data_variables) == ["adam/first/w", "run/a", "step"]
    assert "adam/none" in opened.groups and opened["adam/first/w"][4] == 4
    with pytest.raises(ValueError, match="two variables of this save are named 'a/b'"):
        slabio.save({"a/b": 1, "a": {"b": 2}}, path, mode="w")
    with pytest.raises((TypeError, ValueError), match="a/b"):
        slabio.save({"a": {"b": [[1], [2, 3]]}}, path, mode="w")
