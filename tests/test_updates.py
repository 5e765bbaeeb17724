"""Appends and regions: what is refused, and what a step costs."""

import h5py
import numpy as np
import pytest

import slabio
from tests.counting import io_counters
from tests.support import assert_holds, assert_same, on_root, sample, snapshot

each_format = pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])


def step(values=None, time=1.0, since="s", x=(1, 2, 3), dims=("x",), **attrs):
    values = np.zeros(len(x), "f4") if values is None else values
    coords = {dims[0]: list(x)} | ({} if time is None else {"time": (time, {"units": since})})
    return slabio.distribute(values, dims=dims, coords=coords, attrs={"units": "m", **attrs})


@pytest.mark.collective
@each_format
def test_refused_updates_leave_the_file_as_it_was(folder, suffix):
    path = folder / f"a{suffix}"
    slabio.save({"u": step(), "v": step()}, path, append="time", compression="gzip")
    before = on_root(lambda: snapshot(path))
    for odd, message in [
        (step(units="cm"), "units 'm' in the file"),
        (step(since="h"), "units 's' in the file"),
        (step(x=(1, 2, 4)), "coordinate 'x' differs"),
        (step(np.zeros((3, 2), "f4"), dims=("x", "n")), "does not fit"),
        (step(time=None), "'time' runs along 'time' too"),
        (step(np.array([0, 0, 0.1])), "0.1 would change"),
    ]:
        with pytest.raises(ValueError, match=message):
            slabio.save({"u": odd, "v": odd}, path, append="time")
    with pytest.raises(ValueError, match="'v' runs along 'time' too"):
        slabio.save(step(), path, "u", append="time")
    with pytest.raises(ValueError, match="does not fit a region"):
        slabio.save(np.zeros(2), path, "u", region={"time": 0})
    with pytest.raises(IndexError, match="index 1"):
        slabio.save(step(), path, "u", region={"time": 1})
    with pytest.raises(KeyError, match="no variable 'w'"):
        slabio.save(step(), path, "w", region=0)
    with pytest.raises(FileNotFoundError):
        slabio.save(step(), folder / f"absent{suffix}", "u", region=0)
    assert on_root(lambda: snapshot(path)) == before
    tenth = step(np.array([0, 0, 0.1]), time=2.0)
    slabio.save({"u": tenth, "v": tenth}, path, append="time", dtype="f4")
    assert_holds(slabio.load(path, "v"), np.array([[0, 0, 0], [0, 0, 0.1]], "f4"))


@each_format
def test_steps_taken_from_a_file_append_with_their_coordinates(tmp_path, suffix):
    coords = {"time": np.arange(3) * 0.5, "number": ("time", [7, 8, 9])}
    slabio.save(
        slabio.distribute(sample((2, 3)), dims=("x", "time"), coords=coords), tmp_path / "a.nc", "v"
    )
    for number in range(3):
        one = slabio.load(tmp_path / "a.nc", select={"time": number})
        slabio.save(one, tmp_path / f"first{suffix}", append="time")
        slabio.convert(
            tmp_path / "a.nc", tmp_path / f"last{suffix}", select={"time": [number]}, append="time"
        )
    for name, expected in (("first", sample((2, 3)).T), ("last", sample((2, 3)))):
        array = slabio.load(tmp_path / f"{name}{suffix}")
        assert_same(array.local, expected)
        assert array.coords["number"].values.tolist() == [7, 8, 9]


def test_appending_to_datasets_of_h5py(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("open", data=[[1, 2]], maxshape=(None, 2), compression="lzf")
        file["fixed"] = [[1, 2]]
    slabio.save(np.array([3, 4]), path, "open", append="time")
    with pytest.raises(ValueError, match="cannot grow"):
        slabio.save(np.array([3, 4]), path, "fixed", append="time")
    with h5py.File(path) as file:
        assert (file["open"][...].tolist(), len(file["fixed"])) == ([[1, 2], [3, 4]], 1)


@each_format
def test_a_step_does_not_read_more_after_many(tmp_path, suffix):
    def bytes_read_by_a_step_after(steps):
        path = tmp_path / f"{steps}{suffix}"
        history = slabio.distribute(
            np.ones((steps, 4)), dims=("t", "x"), coords={"t": np.arange(steps)}
        )
        slabio.save(history, path, "v", append="t", chunks=(2, 1), compression="gzip")
        with io_counters() as counted:
            slabio.save(
                slabio.distribute(np.ones(4), dims=["x"], coords={"t": steps}),
                path,
                "v",
                append="t",
            )
        return counted["rchar"]

    bytes_read_by_a_step_after(3)  # Imports count as reading too.
    assert bytes_read_by_a_step_after(1001) < 2 * bytes_read_by_a_step_after(101)
