import tracemalloc
import warnings

import h5py
import netCDF4
import numpy as np
import pytest
import xarray

import slabio
from slabio.engine.collective import rechunking
from tests.support import assert_same, on_root, sample


def write_source(path):
    with netCDF4.Dataset(path, "w") as file:
        file.title = "source"
        for dim, n in (("time", None), ("x", 5), ("ends", 2)):
            file.createDimension(dim, n)
        time = file.createVariable("time", "f8", ("time",))
        time[:], time.units, time.bounds = [0, 1, 2], "days since 2001-01-01", "time_bounds"
        file.createVariable("time_bounds", "f8", ("time", "ends"))[:] = [[0, 1], [1, 2], [2, 3]]
        packed = file.createVariable("packed", "i2", ("time", "x"), fill_value=-1, zlib=True)
        packed.scale_factor, packed.units = 0.25, "K"
        packed[:] = np.ma.masked_equal(np.arange(15.0).reshape(3, 5), 7)
        group = file.createGroup("deep")
        group.purpose = "nesting"
        group.createVariable("mask", "u1", ("x",))[:] = [1, 0, 1, 1, 0]


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_everything_is_kept_there_and_back(folder, suffix):
    on_root(lambda: write_source(folder / "a.nc"))
    slabio.convert(folder / "a.nc", folder / f"b{suffix}", compression="gzip", memory="1KiB")
    slabio.convert(folder / f"b{suffix}", folder / "c.nc")

    def check():
        for group in (None, "deep"):
            a, c = (
                xarray.load_dataset(folder / name, group=group, decode_cf=False)
                for name in ("a.nc", "c.nc")
            )
            xarray.testing.assert_identical(a, c)
            assert a.dtypes == c.dtypes

    on_root(check)


@pytest.mark.collective
def test_selection_cast_and_chunks(folder):
    on_root(lambda: write_source(folder / "a.nc"))
    options = {"select": {"x": slice(1, None, 2)}, "dtype": "f4", "chunks": {"time": 2}}
    slabio.convert(folder / "a.nc", folder / "b.nc", attrs={"history": "thinned"}, **options)
    with netCDF4.Dataset(folder / "b.nc") as file:
        assert_same(file["packed"][:].data, np.arange(15, dtype="f4").reshape(3, 5)[:, 1::2])
        assert (file["packed"].chunking(), file["time"].dtype) == ([2, 2], "f8")
        assert (file.title, file.history, file["deep/mask"][:].tolist()) == (
            "source",
            "thinned",
            [0, 1],
        )
        assert file.dimensions["time"].isunlimited()


def test_a_format_without_attributes_gets_decoded_values(tmp_path):
    write_source(tmp_path / "a.nc")
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.npy", "packed", select=(1,))
    assert_same(np.load(tmp_path / "b.npy"), [5, 6, np.nan, 8, 9])
    with pytest.raises(ValueError, match="several variables"):
        slabio.convert(tmp_path / "a.nc", tmp_path / "b.npy")
    with pytest.raises(ValueError, match="memory takes a size"):
        slabio.convert(tmp_path / "b.npy", tmp_path / "c.npy", memory="lots")
    with pytest.raises(TypeError, match="no option 'colour'"):
        slabio.convert(tmp_path / "b.npy", tmp_path / "c.npy", colour="red")


@pytest.mark.collective
def test_rows_become_columns_through_a_temporary_file(folder, monkeypatch):
    values, calls, seen = sample((90, 100)), [], []
    slabio.save(values, folder / "rows.h5", "v", chunks=(1, 100), compression="gzip")
    copy_of = rechunking._copy_of
    monkeypatch.setattr(rechunking, "_copy_of", lambda *args: calls.append(args) or copy_of(*args))
    options = {"chunks": (90, 1), "memory": 30000, "progress": lambda *state: seen.append(state)}
    slabio.convert(folder / "rows.h5", folder / "columns.nc", **options)
    assert len(calls) == 1
    assert seen == sorted(seen) and len(seen) > 2
    assert (seen[0], seen[-1]) == ((0, values.nbytes), (values.nbytes, values.nbytes))
    on_root(lambda: assert_same(xarray.load_dataset(folder / "columns.nc").v.values, values))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_one_variable_takes_its_bounds_and_its_groups_attributes(tmp_path, suffix):
    write_source(tmp_path / "a.nc")
    slabio.convert(tmp_path / "a.nc", source := tmp_path / f"b{suffix}")
    slabio.convert(source, tmp_path / "c.nc", "packed", select=(slice(None, 0, -1), 0))
    slabio.convert(source, tmp_path / "c.nc", "deep/mask", mode="a")
    with netCDF4.Dataset(tmp_path / "c.nc") as file:
        assert file["time_bounds"][:].tolist() == [[2, 3], [1, 2]]
        assert file["deep"].purpose == "nesting"


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
def test_appending_a_file_leaves_its_static_variables_alone(folder, suffix):
    on_root(lambda: write_source(folder / "a.nc"))
    for select in ({"time": slice(2)}, {"time": 2}):
        slabio.convert(folder / "a.nc", folder / f"b{suffix}", select=select, append="time")
    shapes = {name: v.shape for name, v in slabio.open(folder / f"b{suffix}").items()}
    assert shapes == {"time": (3,), "time_bounds": (3, 2), "packed": (3, 5), "deep/mask": (5,)}


def test_text_and_the_references_to_it_survive(tmp_path):
    write_source(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createVariable("label", "S1", ("x", "ends"))[:] = np.full((5, 2), b"a")
        file.createVariable("note", str, ("x",), fill_value="none")[0] = "first"
        file["packed"].coordinates = "label /deep/mask"
    slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc", dtype="f4")
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert (file["packed"].dtype, file["packed"].coordinates) == ("f4", "label /deep/mask")
        assert (file["note"]._FillValue, file["label"].dtype) == ("none", "S1")
    joined = slabio.open([tmp_path / "a.nc"] * 2, concat="time", dtype="f4")
    assert (joined["packed"].dtype, joined["label"].dtype) == ("f4", "S1")


def test_memory_does_not_grow_with_the_number_of_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SLABIO_THREADS", "2")
    values, names = sample((128, 256)), [f"v{number}" for number in range(32)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(dict.fromkeys(names, values))
    slabio.convert(tmp_path / "a.h5", tmp_path / "first.h5", "v0")  # Imports take memory too.
    tracemalloc.start()
    try:
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5", memory="1MiB")
        assert tracemalloc.get_traced_memory()[1] < 1.5 * 2**20  # The values take 8 MiB.
    finally:
        tracemalloc.stop()
    with h5py.File(tmp_path / "b.h5") as file:
        for name in names:
            assert_same(file[name][...], values)


@pytest.mark.collective
def test_ranks_that_disagree_convert_nothing(folder, comm):
    if comm.size == 1:
        pytest.skip("needs several ranks")
    on_root(lambda: [np.save(folder / name, np.ones((2, 2))) for name in ("a.npy", "b.npy")])
    usual = {"source": folder / "a.npy", "target": folder / "a.h5"}
    for difference in [
        {"source": folder / "b.npy"},
        {"target": folder / "b.h5"},
        {"select": 0},
        {"dtype": "f4"},
        {"memory": "1MiB"},
        {"compression": "gzip"},
    ]:
        with pytest.raises(ValueError, match="the ranks disagree"):
            slabio.convert(**usual | (difference if comm.rank == 1 else {}))
    assert not list(folder.glob("*.h5"))


@pytest.mark.collective
@pytest.mark.parametrize("pick", [lambda opened: opened, lambda opened: opened["T"]])
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_an_open_dataset_or_variable_is_copied_with_its_labels(folder, pick, suffix):
    for day in range(2):
        time = np.array([float(day)]), {"units": "days since 2000-01-01"}
        labels = {"dims": ("time", "x"), "coords": {"time": time}, "attrs": {"units": "K"}}
        slabio.save(slabio.distribute(np.full((1, 3), day), **labels), folder / f"{day}.h5", "T")
    with slabio.open(folder / "*.h5", concat="time", dtype="f4") as opened:
        slabio.convert(pick(opened), folder / f"b{suffix}", select={"x": slice(2)})
        with pytest.raises(ValueError, match="pass such options to open"):
            slabio.convert(pick(opened), folder / f"c{suffix}", stack="run")
    copy = slabio.load(folder / f"b{suffix}", "T", split=None)
    assert (copy.dims, copy.attrs["units"], copy.dtype) == (("time", "x"), "K", "f4")
    assert copy.local.tolist() == [[0, 0], [1, 1]]
    assert copy.coords["time"].attrs["units"] == "days since 2000-01-01"


def test_an_attribute_whose_name_the_target_reserves_is_not_dropped_unasked(tmp_path):
    slabio.save({"v": np.ones(2)}, tmp_path / "a.h5", attrs={"CLASS": "GROUP", "title": "t"})
    with pytest.raises(ValueError, match=r"'CLASS'.*keeps that name.*unsupported="):
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.nc")
    with pytest.warns(UserWarning, match="'CLASS'"):
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.nc", unsupported="skip")
    assert slabio.open(tmp_path / "b.nc").attrs == {"title": "t"}


def test_an_unreadable_variable_is_not_dropped_unasked(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["good"] = [1, 2]
        wide = h5py.h5t.STD_I64LE.copy()
        wide.set_size(16)
        h5py.h5d.create(file.id, b"wide", wide, h5py.h5s.create_simple((2,)))
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(slabio.FormatError, match=r"wide cannot be read.*unsupported="):
            slabio.convert(tmp_path / "a.h5", tmp_path / "b.zarr")
        with pytest.raises(FileExistsError, match="'wide'"):
            slabio.save(np.ones(2), tmp_path / "a.h5", "good")
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.zarr", unsupported="skip")
    assert list(slabio.open(tmp_path / "b.zarr")) == ["good"]
