"""A conversion keeps what its target can hold, and names what it cannot."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from tests.support import on_root

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    pytest.mark.filterwarnings("ignore:.* fails while guessing"),
]

SHAPES = {
    "time": ("time",),
    "time_bounds": ("time", "two"),
    "lev": ("lev",),
    "ap": ("lev",),
    "ps": ("time", "x"),
    "area": ("x",),
    "quality": ("time", "lev", "x"),
    "T": ("time", "lev", "x"),
}


def write_model(path, day=0):
    """Write the variables of SHAPES and ``station``, which T needs, and one that it does not."""
    with netCDF4.Dataset(path, "w") as file:
        for dim, n in (("time", 1), ("lev", 2), ("x", 3), ("two", 2)):
            file.createDimension(dim, n)
        for name, dims in {**SHAPES, "other": ("x",)}.items():
            variable = file.createVariable(name, "i1" if name == "quality" else "f8", dims)
            variable[:] = np.arange(variable.shape[-1]) + day * ("time" in dims)
        file.createVariable("station", "S1", ("x", "two"))[:] = b"a"
        file["time"].setncatts({"units": "days since 2000-01-01", "bounds": "time_bounds"})
        file["lev"].formula_terms = "ap: ap ps:ps"
        file["T"].setncatts(
            {
                "cell_measures": "area: area other: elsewhere",
                "ancillary_variables": "quality",
                "coordinates": "station",
            }
        )
    return path


@pytest.mark.collective
@pytest.mark.parametrize("days", [1, 2])
def test_one_variable_brings_what_its_attributes_name(folder, days):
    paths = on_root(lambda: [write_model(folder / f"{day}.nc", day) for day in range(days)])
    options = {"select": {"x": slice(1, None)}, "concat": "time" if days > 1 else None}
    slabio.convert(paths, folder / "T.nc", "T", dtype="f4", **options)
    with netCDF4.Dataset(folder / "T.nc") as file:
        assert set(file.variables) == {*SHAPES, "station"}
        assert file["ps"][:].tolist() == [[1, 2], [2, 3]][:days]
        assert file["time_bounds"][:].tolist() == [[0, 1], [1, 2]][:days]
        assert [file[name].dtype for name in ("T", "ps", "quality")] == ["f4", "f8", "i1"]
        assert (file["T"].coordinates, file["station"].shape) == ("station", (2, 2))


def test_what_was_brought_along_neither_stops_an_append_nor_another_variable(tmp_path):
    first, second = (write_model(tmp_path / f"{day}.nc", day) for day in range(2))
    slabio.convert(first, tmp_path / "a.nc", "T", append="time")
    slabio.convert(first, tmp_path / "a.nc", "ps", mode="a")
    slabio.convert(second, tmp_path / "a.nc", "T", append="time")
    assert slabio.open(tmp_path / "a.nc")["ps"][:, 0].tolist() == [0, 1]
    slabio.save(slabio.load(first, "T"), tmp_path / "bare.nc", append="time")
    with netCDF4.Dataset(second, "a") as file:
        del file["time"].bounds
    slabio.convert(second, tmp_path / "bare.nc", "T", append="time")
    assert slabio.open(tmp_path / "bare.nc")["T"][:, 0, 0].tolist() == [0, 1]


def write_user_types(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("x", 2)
        kinds = file.createEnumType("u1", "cloud_t", {"clear": 0, "low cumulus": 1, "none": 9})
        file.createVariable("cloud", kinds, ("x",), fill_value=9)[:] = [0, 1]
        file.createGroup("below").createVariable("cloud", kinds, ("x",))[:] = [1, 1]
        wind = file.createCompoundType(np.dtype([("u", "f4"), ("n", "i4")]), "wind_t")
        file.createVariable("wind", wind, ("x",))[:] = np.array([(1, 2), (3, 4)], wind.dtype)
        hits = file.createVariable("hits", file.createVLType("i4", "hits_t"), ("x",))
        hits[0], hits[1] = np.int32([1, 2]), np.int32([3, 4])


@pytest.mark.collective
def test_enums_records_and_ragged_arrays_stay_such_in_netcdf(folder):
    on_root(lambda: write_user_types(folder / "a.nc"))
    slabio.convert(folder / "a.nc", folder / "b.nc")
    with netCDF4.Dataset(folder / "b.nc") as file:
        assert [*file.enumtypes, *file.cmptypes, *file.vltypes] == ["cloud_t", "wind_t", "hits_t"]
        for cloud, values in ((file["cloud"], [0, 1]), (file["below/cloud"], [1, 1])):
            assert cloud.datatype.enum_dict == {"clear": 0, "low cumulus": 1, "none": 9}
            assert cloud[:].tolist() == values
        assert file["cloud"]._FillValue == 9
        assert file["wind"][:].tolist() == [(1, 2), (3, 4)]
        assert [cell.tolist() for cell in file["hits"][:]] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("target", "options"), [("b.zarr", {}), ("b.nc", {"netcdf_format": "cdf5"})]
)
def test_enums_become_flags_where_there_are_none(tmp_path, target, options):
    write_user_types(tmp_path / "a.nc")
    slabio.convert(tmp_path / "a.nc", tmp_path / target, "cloud", **options)
    attrs = xr.load_dataset(tmp_path / target).cloud.attrs
    meanings = dict(zip(attrs["flag_meanings"].split(), attrs["flag_values"], strict=True))
    assert meanings == {"clear": 0, "low_cumulus": 1, "none": 9}


@pytest.mark.parametrize("version", [2, 3])
def test_text_keeps_its_fill_value_through_zarr(tmp_path, version):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("word", str, ("x",), fill_value="?")[0] = "a"
    for source, target in (("a.nc", "b.zarr"), ("b.zarr", "c.zarr")):
        slabio.convert(tmp_path / source, tmp_path / target, zarr_format=version)
        assert xr.load_dataset(tmp_path / target).word.isnull().values.tolist() == [False, True]
    slabio.convert(tmp_path / "c.zarr", tmp_path / "d.nc")
    with netCDF4.Dataset(tmp_path / "d.nc") as file:
        assert (file["word"]._FillValue, file["word"][:].tolist()) == ("?", ["a", "?"])


def test_attributes_that_are_not_utf8(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        attrs = file.create_dataset("v", data=[1.0]).attrs
        attrs["fixed"] = np.bytes_(b"\xb0C")
        attrs.create("any", b"\xb0F", dtype=h5py.string_dtype())
        attrs["list"] = np.array([b"m", b"\xb5m"])
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.zarr")
    assert dict(zarr.open(tmp_path / "b.zarr/v").attrs) == {
        "fixed": "°C",
        "any": "°F",
        "list": ["m", "µm"],
    }
    for target, text in (("b.h5", "\udcb0F"), ("b.nc", b"\xb0F")):
        slabio.convert(tmp_path / "a.h5", tmp_path / target)
        with h5py.File(tmp_path / target) as file:
            assert (file["v"].attrs["fixed"], file["v"].attrs["any"]) == (b"\xb0C", text)


def test_a_group_is_copied_under_all_its_names(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["entry/detector/counts"] = [1, 2]
        file["entry/hard"], file["soft"] = file["entry/detector"], h5py.SoftLink("/entry/detector")
        file["entry/detector/loop"] = file["entry"]
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.zarr")
    for group in ("entry/detector", "entry/hard", "soft"):
        assert zarr.open(tmp_path / "b.zarr")[f"{group}/counts"][:].tolist() == [1, 2]


@pytest.mark.parametrize(("version", "fill"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, np.nan)])
def test_zarr_keeps_its_fill_value_and_sparseness(tmp_path, version, fill):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=version)
    array = group.create_array("v", shape=(8, 8), chunks=(2, 8), dtype="f4", fill_value=fill)
    array[3, 3] = 5
    slabio.convert(tmp_path / "a.zarr", tmp_path / "b.zarr", chunks=(8, 2), zarr_format=version)
    copy = zarr.open(tmp_path / "b.zarr/v")
    np.testing.assert_equal((copy.fill_value, copy.nchunks_initialized), (fill, 1))
    np.testing.assert_equal(slabio.load(tmp_path / "b.zarr").local, array[:])


@pytest.mark.parametrize("version", [2, 3])
def test_an_ome_pyramid_stays_valid(tmp_path, version):
    image = {"axes": [{"name": "y"}, {"name": "x"}], "datasets": [{"path": "0"}, {"path": "1"}]}
    attrs = {"multiscales": [{**image, "version": "0.4"}]}
    if version == 3:
        attrs = {"ome": {"version": "0.5", "multiscales": [image]}}
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=version, attributes=attrs)
    names = ("y", "x") if version == 3 else None
    for level, side in enumerate((8, 4)):
        group.create_array(str(level), data=np.eye(side, dtype="u2"), dimension_names=names)
    slabio.convert(tmp_path / "a.zarr", tmp_path / "b.zarr", chunks=(4, 4))
    copy = zarr.open_group(tmp_path / "b.zarr")
    assert (copy.metadata.zarr_format, dict(copy.attrs)) == (version, attrs)
    for level, side in enumerate((8, 4)):
        array = copy[str(level)]
        np.testing.assert_equal(array[:], np.eye(side))
        assert (getattr(array.metadata, "dimension_names", None), dict(array.attrs)) == (names, {})
        assert (tmp_path / "b.zarr" / str(level) / ("c/0/0" if version == 3 else "0.0")).is_file()
    slabio.convert(tmp_path / "a.zarr", tmp_path / "one.zarr", "1")
    alone = dict(zarr.open_group(tmp_path / "one.zarr").attrs)
    assert alone.get("ome", alone)["multiscales"][0]["datasets"] == [{"path": "1"}]
    with pytest.raises(ValueError, match=f"valid only with zarr_format={version}"):
        slabio.convert(tmp_path / "a.zarr", tmp_path / "c.zarr", zarr_format=5 - version)


def write_odd(path):
    with h5py.File(path, "w") as file:
        file["numbers"], file["half"] = np.ones(3), np.ones(2, "f2")
        file["numbers"].attrs["phase"] = 1j
        file.create_dataset("cell", (1,), h5py.ref_dtype)[0] = file["numbers"].ref
        file.create_dataset("ragged", (1,), h5py.vlen_dtype("c8"))[0] = [1j]


@pytest.mark.collective
@pytest.mark.parametrize(
    ("suffix", "refused"),
    [
        (".zarr", ["cell", "ragged", "phase"]),
        (".nc", ["cell", "half", "ragged", "phase"]),
    ],
)
def test_all_that_the_target_cannot_hold_is_named_at_once(folder, suffix, refused):
    on_root(lambda: write_odd(folder / "a.h5"))
    target, names = folder / f"b{suffix}", ".*".join(map(repr, refused))
    with pytest.raises(TypeError, match=f'{names}.*unsupported="skip"'):
        slabio.convert(folder / "a.h5", target)
    assert not on_root(target.exists)
    with pytest.warns(UserWarning, match=f"{names}.*left out"):
        slabio.convert(folder / "a.h5", target, unsupported="skip")
    assert set(slabio.open(target)) == {"numbers", "half", "ragged"} - set(refused)
    with pytest.raises(TypeError, match="cannot hold 'cell'"):
        slabio.convert(folder / "a.h5", target, "cell", unsupported="skip")


def test_groups_are_skipped_in_classic_netcdf(tmp_path):
    write_user_types(tmp_path / "a.nc")
    with pytest.warns(UserWarning, match="'below/cloud'.*no groups.*'wind'.*'hits'"):
        slabio.convert(
            tmp_path / "a.nc", tmp_path / "b.nc", netcdf_format="cdf5", unsupported="skip"
        )
    assert list(xr.load_dataset(tmp_path / "b.nc")) == ["cloud"]
