"""Variables that are added to a netCDF-4 file leave it valid for the netCDF library."""

import h5py
import netCDF4
import numpy as np
import pytest

import slabio
from tests.file_formats.netcdf.support import ncdump
from tests.support import on_root


def along(*dims, dtype="f4", **labels):
    return slabio.distribute(np.ones((2,) * len(dims), dtype), dims=dims, **labels)


def structure(path):
    """Each group's dimensions in order, and the dimensions and shape of each variable."""
    found = {}
    with netCDF4.Dataset(path) as file:
        for group in (file, *file.groups.values()):
            found[group.path] = list(group.dimensions)
            found |= {(group.path, n): (v.dimensions, v.shape) for n, v in group.variables.items()}
    return found


def write_with_few_ids(path, numbered=()):
    """As older libraries wrote it: only the scales in `numbered` state their ids."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("y", 2)
        file.createDimension("x", 5)
        file.createVariable("v", "f4", ("y", "x"))[:] = 1
        file.createGroup("g").createDimension("k", 7)
        file["g"].createVariable("w", "f4", ("k", "x"))[:] = 2
    with h5py.File(path, "r+") as file:
        for name in ("y", "x", "g/k", "v", "g/w"):
            for key in ("_Netcdf4Dimid", "_Netcdf4Coordinates"):
                if name not in numbered:
                    file[name].attrs.pop(key, None)
    return path


@pytest.mark.parametrize("numbered", [(), ("y",), ("x",), ("g/k",)])
def test_a_new_dimension_leaves_those_without_ids_as_they_were(folder, numbered):
    before = structure(path := write_with_few_ids(folder / "a.nc", numbered))
    slabio.save(along("member", "y", coords={"y": [3, 4]}), path, "weight", mode="a")
    assert structure(path) == before | {
        "/": ["y", "x", "member"],
        ("/", "y"): (("y",), (2,)),
        ("/", "weight"): (("member", "y"), (2, 2)),
    }
    with h5py.File(path) as file:
        ids = [file[name].attrs["_Netcdf4Dimid"] for name in ("y", "x", "g/k", "member")]
    assert ids == [0, 1, 2, 3]
    assert "float w(k, x)" in ncdump(path)


def test_ids_that_clash_already_are_set_apart(folder):
    before = structure(path := write_with_few_ids(folder / "a.nc"))
    with h5py.File(path, "r+") as file:
        file.create_dataset("n", (3,), "f4").make_scale("n")
        file["n"].attrs["_Netcdf4Dimid"] = np.int32(0)
    slabio.save(along("member"), path, "weight", mode="a")
    after = structure(path)
    assert all(after[key] == before[key] for key in [("/", "v"), ("/g", "w")])
    assert after["/", "n"] == (("n",), (3,))


@pytest.fixture
def classic(folder):
    with netCDF4.Dataset(path := folder / "a.nc", "w", format="NETCDF4_CLASSIC") as file:
        file.createDimension("t", None)
        file.createVariable("t", "f8", ("t",))[:] = [0, 1]
    return path


def test_the_classic_model_takes_attributes_in_its_own_types(classic):
    attrs = {"n": 3, "flags": [1, 2], "on": True, "units": "°C", "none": ""}
    slabio.save(
        along("t", "x", attrs=attrs), classic, "v", mode="a", attrs=attrs, compression="gzip"
    )
    with netCDF4.Dataset(classic) as file:
        assert (file.data_model, file["v"].filters()["zlib"]) == ("NETCDF4_CLASSIC", True)
        for owner in (file, file["v"]):
            np.testing.assert_equal({key: owner.getncattr(key) for key in attrs}, attrs)
            assert (owner.n.dtype, owner.flags.dtype) == ("i4", "i4")
    assert "v:flags = 1, 2 ;" in ncdump(classic)


@pytest.mark.parametrize(
    ("array", "name", "options", "message"),
    [
        (lambda: along("x"), "g/v", {}, "no groups"),
        (lambda: along("x", dtype="u1"), "v", {}, "no type for uint8"),
        (lambda: along("x", dtype="S3"), "v", {}, "no type for .S3"),
        (lambda: along("x", dtype="U3"), "v", {}, "no type for text"),
        (lambda: along("x", attrs={"a": ["b", "c"]}), "v", {}, "attribute 'a'"),
        (lambda: along("x"), "v", {"attrs": {"a": 2**40}}, "attribute 'a'"),
        (lambda: along("x"), "v", {"unlimited": "x"}, "one unlimited dimension"),
        (lambda: along("x", "t"), "v", {}, "which comes first"),
    ],
)
def test_the_classic_model_refuses_the_rest(classic, array, name, options, message):
    before = classic.read_bytes()
    with pytest.raises((TypeError, ValueError), match=rf"a\.nc.*{message}"):
        slabio.save(array(), classic, name, mode="a", **options)
    assert classic.read_bytes() == before


@pytest.mark.collective
def test_byte_strings_become_netcdf_strings(folder):
    labels = {
        "coords": {"id": np.array([b"north", b"s"])},
        "attrs": {"tags": np.array([b"a", b"bc"])},
    }
    for words in ([b"abc", b"de"], ["é".encode(), b""]):
        array = slabio.distribute(np.array(words), dims=["id"], **labels)
        slabio.save(array, path := folder / "a.nc", "s", append="time")

    def edit():
        with netCDF4.Dataset(path, "a") as file:
            assert (file["s"].dtype, file["s"].tags) == (str, ["a", "bc"])
            assert file["id"][:].tolist() == ["north", "s"]
            file["s"][0, 0] = "longer than before"

    on_root(edit)
    assert slabio.load(path, "s").gather().tolist() == [["longer than before", "de"], ["é", ""]]
    assert "string s(time, id)" in ncdump(path)
