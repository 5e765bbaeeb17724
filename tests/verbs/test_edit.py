"""`edit`, on files that the formats' own libraries wrote, and checked with those."""

import os
import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from slabio import edit
from slabio.errors import FileChangedError
from tests.support import on_root

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
NETCDF = ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"]
KINDS = [*NETCDF, 2, 3]


def climate():
    attrs = {"units": "K", "cell_methods": "lat: mean", "cell_measures": "area: area"}
    return xr.Dataset(
        {
            "tas": (("time", "lat", "x"), np.arange(24, dtype="f4").reshape(2, 3, 4), attrs),
            "count": (("time", "lat"), np.arange(6, dtype="i2").reshape(2, 3)),
            "area": (("lat", "x"), np.arange(12.0).reshape(3, 4)),
            "lat_bnds": (("lat", "nv"), np.arange(6.0).reshape(3, 2)),
            "easting": ("x", [5.0, 6, 7, 8]),
        },
        {"time": [0.0, 1], "lat": ("lat", [10.0, 20, 30], {"bounds": "lat_bnds"})},
        {"title": "old", "comment": "wrong"},
    )


def write(folder, kind):
    if kind in NETCDF:
        path = folder / "a.nc"
        climate().to_netcdf(path, format=kind, engine="netcdf4", unlimited_dims=["time"])
    else:
        climate().to_zarr(path := folder / "a.zarr", zarr_format=kind)
    return path


def check(path, expected):
    """Compare through netCDF-C, or through zarr-python with and without consolidated metadata."""
    ways = [{"consolidated": True}, {"consolidated": False}] if path.is_dir() else [{}]
    for options in ways:
        xr.testing.assert_identical(xr.load_dataset(path, **options), expected)
    xr.testing.assert_equal(xr.load_dataset(path, engine="slabio"), expected)
    if path.is_file():
        with netCDF4.Dataset(path, "a") as file:  # The library can go on writing it.
            file.createVariable("later", "f4", next(iter(file.dimensions)))
    assert not list(path.parent.glob(".*"))


def contents(path):
    return {p: p.read_bytes() for p in [path, *path.rglob("*")] if p.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_attributes_are_set_and_deleted(tmp_path, kind):
    path, expected = write(tmp_path, kind), climate()
    edit(path, attrs={"title": "new, größer " * 20, "comment": None, "run": 3})
    edit(path, "tas", attrs={"units": "degC", "cell_methods": None})
    expected.attrs = {"title": "new, größer " * 20, "run": 3}
    expected.tas.attrs = {"units": "degC", "cell_measures": "area: area"}
    check(path, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_references_and_dimensions_follow_a_rename(tmp_path, kind):
    path = write(tmp_path, kind)
    names = {"lat": "latitude", "lat_bnds": "b", "area": "count", "count": "area", "time": "t"}
    edit(path, rename=names)
    expected = climate().rename(names)
    expected.latitude.attrs["bounds"] = "b"
    expected.tas.attrs |= {"cell_methods": "latitude: mean", "cell_measures": "area: count"}
    if kind in NETCDF:
        with netCDF4.Dataset(path) as file:
            assert list(file.variables) == [names.get(n, n) for n in climate().variables]
            assert list(file.dimensions) == ["t", "latitude", "x", "nv"]
            assert file.dimensions["t"].isunlimited()
    check(path, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names", [["area", "lat_bnds"], ["count"], ["lat", "time"]])
def test_dropped_variables_leave_their_dimensions_and_no_reference(tmp_path, kind, names):
    path, expected = write(tmp_path, kind), climate().drop_vars(names)
    edit(path, drop=names)
    if "area" in names:
        del expected.tas.attrs["cell_measures"], expected.lat.attrs["bounds"]
    check(path, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_variable_becomes_the_coordinate_of_its_dimension(tmp_path, kind):
    path, expected = write(tmp_path, kind), climate()
    edit(path, rename={"easting": "x"})
    check(path, expected.drop_vars("easting").assign_coords(x=expected.easting.values))


@pytest.mark.parametrize("kind", KINDS)
def test_markers_take_the_type_of_the_variable(tmp_path, kind):
    path, key = write(tmp_path, kind), "missing_value" if kind == 2 else "_FillValue"
    edit(path, "count", attrs={key: 4.0, "valid_range": [0, 9]})
    np.testing.assert_equal(xr.load_dataset(path)["count"].values[1], [3, np.nan, 5])
    assert slabio.load(path, "count").local.mask.sum() == 1
    if kind in NETCDF:
        with netCDF4.Dataset(path) as file:
            assert file["count"].valid_range.dtype == file["count"]._FillValue.dtype == "i2"


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", 3])
def test_a_new_fill_value_unmasks_no_cell(tmp_path, kind):
    path = write(tmp_path, kind)
    edit(path, "count", attrs={"_FillValue": 4})
    with pytest.raises(ValueError, match="would unmask them"):
        edit(path, "count", attrs={"_FillValue": 1})
    edit(path, "count", attrs={"_FillValue": 1, "missing_value": 4})
    assert slabio.load(path, "count").local.compressed().tolist() == [0, 2, 3, 5]
    with netCDF4.Dataset(path := tmp_path / "unwritten.nc", "w") as file:
        file.createVariable("v", "i2")
    with pytest.raises(ValueError, match="that -32767 marks as missing"):
        edit(path, "v", attrs={"_FillValue": 1})


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", 2, 3])
def test_bad_requests_change_nothing(tmp_path, kind):
    path = write(tmp_path, kind)
    before = contents(path)
    for arguments, message in [
        ({"drop": ["tos"]}, "no variable 'tos'; it has .*tas"),
        ({"name": "tos", "attrs": {"a": 1}}, "no variable 'tos'"),
        ({"attrs": {"title": "new", "titel": None}}, "no attribute 'titel' to delete; it has"),
        ({"rename": {"tas": "area"}}, "taken"),
        ({"rename": {"tas": "a", "area": "a"}}, "taken"),
        ({"rename": {"tas": "x"}}, "dimension of that name"),
        ({"rename": {"lat": "nv"}}, "dimension of that name"),
        ({"rename": {"tas": "g/tas"}}, "cannot leave its group"),
        ({"rename": {"tas": ".."}}, "does not allow the name"),
        ({"rename": {"tas": "a"}, "drop": "tas"}, "both renamed and dropped"),
        ({"rename": "tas"}, "takes a dict"),
        ({"name": "tas", "attrs": {"a": 1}, "drop": "tas"}, "takes no attributes"),
        ({"name": "count", "attrs": {"_FillValue": 1e5}}, "must be a value of int16"),
        ({"attrs": {"title": "new", "bad": object()}}, "cannot be stored"),
    ]:
        with pytest.raises((KeyError, TypeError, ValueError), match=message):
            edit(path, **arguments)
        assert contents(path) == before and os.listdir(tmp_path) == [path.name]


def test_what_cannot_be_edited(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    with pytest.raises(ValueError, match="only HDF5, netCDF and Zarr"):
        edit(tmp_path / "a.npy", attrs={"a": 1})
    with pytest.raises(FileNotFoundError):
        edit(tmp_path / "absent.nc", attrs={"a": 1})
    with pytest.raises(ValueError, match="keeps the attribute 'NAME' for itself"):
        edit(write(tmp_path, "NETCDF4"), "lat", attrs={"NAME": None})
    with pytest.raises(ValueError, match="every chunk that is not stored"):
        edit(write(tmp_path, 2), "tas", attrs={"_FillValue": 0})


def test_a_classic_file_is_rewritten_once_for_a_growing_header(tmp_path):
    path, inodes = write(tmp_path, "NETCDF3_CLASSIC"), []
    for attrs in [{}, {"title": "new"}, {"history": "a" * 100}, {"history": "a" * 1000}]:
        edit(path, attrs=attrs)
        inodes.append(path.stat().st_ino)
    assert inodes[0] == inodes[1] != inodes[2] == inodes[3]
    check(path, climate().assign_attrs(title="new", history="a" * 1000))


@pytest.mark.parametrize("version", [2, 3])
def test_groups_of_a_store_and_chunks_that_stay_in_place(tmp_path, version):
    climate().to_zarr(path := tmp_path / "a.zarr", group="g/h", zarr_format=version)
    chunk = "c/0/0/0" if version == 3 else "0.0.0"
    inode = (path / "g/h/tas" / chunk).stat().st_ino
    edit(path, "g", attrs={"a": [1, {"b": 2}]}, rename={"g/h/tas": "t"})
    edit(path / "g/h", drop="count")
    edit(path / "g/h/t", attrs={"units": "degC"})
    root = zarr.open_consolidated(path)
    assert root["g"].attrs["a"] == [1, {"b": 2}] and root["g/h/t"].attrs["units"] == "degC"
    assert set(root["g/h"]) == {"t", "area", "lat_bnds", "easting", "time", "lat"}
    assert (path / "g/h/t" / chunk).stat().st_ino == inode


def test_in_a_store_without_renames_only_attributes_change():
    climate().to_zarr(store := zarr.storage.MemoryStore())
    edit(store, "tas", attrs={"units": "degC"})
    with pytest.raises(ValueError, match="only attributes can be edited"):
        edit(store, drop="tas")
    assert zarr.open_consolidated(store)["tas"].attrs["units"] == "degC"


@pytest.mark.parametrize("version", [2, 3])
def test_in_a_bucket_only_attributes_change(bucket, version):
    climate().to_zarr(store := bucket.store("a.zarr"), zarr_format=version)
    edit(bucket.url("a.zarr"), "tas", attrs={"units": "degC"})
    with pytest.raises(ValueError, match="only attributes can be edited"):
        edit(bucket.url("a.zarr"), attrs={"title": "new"}, rename={"tas": "t"})
    for root in (zarr.open_consolidated(store), zarr.open_group(store, use_consolidated=False)):
        assert (root.attrs["title"], root["tas"].attrs["units"]) == ("old", "degC")


def test_links_scales_and_text_of_plain_hdf5(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name in ("x", "y", "g/a", "g/b"):
            file[name] = np.ones((2, 2) if "/" in name else 2)
        for axis, dim in enumerate("yx"):
            file[dim].make_scale(dim)
            for name in ("g/a", "g/b"):
                file[name].dims[axis].attach_scale(file[dim])
        file["g/a"].dims[1].label = "x"
        file["g/soft"], file["hard"] = h5py.SoftLink("a"), file["g/a"]
        file["g"].attrs["kind"] = np.bytes_("old")
        layout = h5py.VirtualLayout((2,), "f8")
        file["source"] = [1.0, 2]
        layout[:] = h5py.VirtualSource(".", "source", (2,))
        file.create_virtual_dataset("virtual", layout)
    for arguments in ({"drop": "g/a"}, {"rename": {"source": "s"}}):
        with pytest.raises(ValueError, match="takes its values from"):
            edit(path, **arguments)
    names = {"g/a": "g/é", "x": "lon"}
    edit(path, "g", attrs={"kind": "newer"}, rename=names, drop=["y", "g/b", "hard"])
    with h5py.File(path, "a") as file:
        assert file["g/soft"] == file["g/é"] and set(file["g"]) == {"é", "soft"}
        assert [(d.label, d.keys()) for d in file["g/é"].dims] == [("y", []), ("lon", ["lon"])]
        assert file["g"].attrs["kind"] == b"newer"
        file["g/é"].dims[1].detach_scale(file["lon"])
        assert "REFERENCE_LIST" not in file["lon"].attrs


def test_a_variable_in_another_file_is_left_alone(tmp_path):
    for name in ("other.h5", "a.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["v"], file["link"] = [1], h5py.ExternalLink("other.h5", "v")
    with pytest.raises(ValueError, match="lies in another file"):
        edit(tmp_path / "a.h5", "link", attrs={"a": 1})
    edit(tmp_path / "a.h5", rename={"link": "far"})
    with h5py.File(tmp_path / "a.h5") as file:
        assert file.get("far", getlink=True).filename == "other.h5"


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", 2, 3])
def test_open_datasets_and_writers_notice(tmp_path, monkeypatch, kind):
    path = write(tmp_path, kind)
    with slabio.open(path) as dataset:
        area = dataset["area"]
        edit(path, rename={"area": "tas", "tas": "area"})
        with pytest.raises(FileChangedError):
            area[...]
    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "0.01")
    path, step = path.with_stem("steps"), slabio.distribute(np.ones((1, 2)), dims=("time", "x"))
    options = {"netcdf_format": "cdf1"} if kind == "NETCDF3_CLASSIC" else {}
    # A writer keeps an HDF5 file locked between its commits. Other formats it looks at again.
    error = BlockingIOError if kind == "NETCDF4" else FileChangedError
    with pytest.raises(error), slabio.Writer(path, **options) as writer:
        writer.write({"v": np.ones(2)})
        writer.flush()
        edit(path, rename={"v": "w"})
        writer.write({"v": np.ones(2)})
    assert xr.load_dataset(path)["v" if kind == "NETCDF4" else "w"].shape == (1, 2)
    path = path.with_stem("saves")
    for number in range(5):
        slabio.save(step, path, "v", append="time", **options)
        if number == 3:
            edit(path, "v", attrs={"comment": "long " * 50})
    found = xr.load_dataset(path).v
    assert found.shape == (5, 2) and found.comment == "long " * 50


@pytest.mark.collective
def test_ranks_edit_and_fail_together(folder):
    on_root(lambda: write(folder, "NETCDF4"))
    edit(folder / "a.nc", rename={"tas": "t"})
    assert slabio.load(folder / "a.nc", "t").shape == (2, 3, 4)
    with pytest.raises(KeyError, match="no variable 'tas'"):
        edit(folder / "a.nc", drop="tas")
    if slabio.world().size > 1:
        with pytest.raises(ValueError, match="attrs"):
            edit(folder / "a.nc", attrs={"rank": slabio.world().rank})


def stored(path):
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        return [(n, v.dimensions, np.asarray(v[...]).tolist()) for n, v in file.variables.items()]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_real_files_are_renamed_there_and_back(data, tmp_path):
    paths = [path for path in sorted(data.rglob("*.nc")) if path.stat().st_size < 2**20]
    assert paths
    for path in paths:
        copy, before = shutil.copyfile(path, tmp_path / "copy.nc"), stored(path)
        names = {name: f"{name}_new" for name, _, _ in before}
        edit(copy, attrs={"note": "edited"}, rename=names)
        assert [name for name, _, _ in stored(copy)] == list(names.values()), path
        edit(copy, attrs={"note": None}, rename={new: old for old, new in names.items()})
        assert repr(stored(copy)) == repr(before), path
        edit(copy, drop=list(names)[::2])
        assert repr(stored(copy)) == repr(before[1::2]), path
        if shutil.which("ncdump"):
            subprocess.run(["ncdump", "-hs", copy], check=True, capture_output=True)


def objects(path):
    found = {}

    def note(name, node):
        found[name] = sorted(node.attrs), isinstance(node, h5py.Dataset) and repr(node[()])

    with h5py.File(path) as file:
        file.visititems(note)
        return found, path.read_bytes()[: file.userblock_size]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_files_of_other_fields_are_renamed_there_and_back(data, tmp_path):
    paths = list(filter(h5py.is_hdf5, sorted((data.parent / "samples/formats").iterdir())))
    assert paths
    for path in paths:
        copy = shutil.copyfile(path, tmp_path / path.name)
        names = {name: f"{name}_new" for name in slabio.open(path)}
        edit(copy, attrs={"note": "edited"}, rename=names)
        assert set(slabio.open(copy)) == set(names.values()), path
        edit(copy, attrs={"note": None}, rename={new: old for old, new in names.items()})
        assert objects(copy) == objects(path), path
