"""One object that cannot be read costs only itself, and a sound file is never called damaged."""

import h5py
import netCDF4
import numpy as np
import pytest

import slabio


def wipe(path, address):
    with path.open("r+b") as file:
        file.seek(address)
        file.write(bytes(8))


@pytest.mark.parametrize("space", ["intact", "wiped", "reused"])
@pytest.mark.parametrize("has_coordinate", [False, True])
def test_a_dimension_that_still_lists_a_deleted_variable(tmp_path, space, has_coordinate):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        for name in ["time"] * has_coordinate + ["gone", "kept"]:
            values = np.arange(5 if name == "gone" else 2)
            file.createVariable(name, "f8", "time")[: len(values)] = values
    with h5py.File(path, "r+") as file:
        address = h5py.h5o.get_info(file["gone"].id).addr
        del file["gone"]
        if space == "reused":
            file["other"] = np.zeros(9)
    if space == "wiped":
        wipe(path, address)
    assert slabio.load(path, "kept").local.tolist() == [0, 1]
    assert slabio.load([path, path], "kept", stack="n").shape == (2, 2)
    added = slabio.from_local(np.ones(2), dims=["time"], coords={"time": [0.0, 1.0]})
    slabio.save(added, path, "new", mode="a")
    with netCDF4.Dataset(path) as file:
        assert file["kept"].dimensions == file["new"].dimensions == ("time",)
        assert file["kept"][:].tolist() == file["time"][:].tolist() == [0, 1]


def with_bad_object(path, kind):
    with h5py.File(path, "w", libver="latest") as file:
        file["a"], file["z/v"] = [1, 2], [3]
        if kind == "type":
            wide = h5py.h5t.STD_I64LE.copy()
            wide.set_size(16)
            h5py.h5d.create(file.id, b"bad", wide, h5py.h5s.create_simple((2,)))
        elif kind == "name":
            file[b"bad\xe9"] = [1]
        else:
            file["bad/v" if kind == "group" else "bad"] = [1]
            address = h5py.h5o.get_info(file["bad"].id).addr
    if kind in ("dataset", "group"):
        wipe(path, address)
    return path


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("type", "NumPy lacks"), ("name", "not UTF-8"), ("dataset", "damaged"), ("group", "damaged")],
)
def test_the_other_objects_can_be_read(tmp_path, kind, reason):
    path = with_bad_object(tmp_path / "a.h5", kind)
    assert slabio.load(path, "a").local.tolist() == [1, 2]
    with pytest.warns(UserWarning, match=f"bad.* is left out.*: .*{reason}"):
        opened = slabio.open(path)
    assert {name: opened[name][...].tolist() for name in opened} == {"a": [1, 2], "z/v": [3]}
    with pytest.raises(slabio.FormatError, match=f"bad.* cannot be read: .*{reason}"):
        opened["bad\\xe9" if kind == "name" else "bad"]


def test_a_variable_does_without_an_unreadable_coordinate(tmp_path):
    with h5py.File(path := with_bad_object(tmp_path / "a.h5", "type"), "r+") as file:
        file["a"].attrs["coordinates"] = "bad"
    with pytest.warns(UserWarning, match="bad is left out"):
        assert slabio.load(path, "a").local.tolist() == [1, 2]
    with pytest.raises(slabio.FormatError, match="NumPy lacks"):
        slabio.load(path, "bad")
