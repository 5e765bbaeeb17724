"""Indexes that slabio writes, read back by fsspec with xarray and by slabio."""

import json
import os

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.errors import FileChangedError
from tests.references.support import (
    FORMS,
    GZIP,
    assert_like_sources,
    with_fsspec,
    with_netcdf4,
    write_month,
    write_months,
)
from tests.support import assert_holds, assert_same, on_root, sample, snapshot

both_forms = pytest.mark.parametrize("form", FORMS)


@pytest.mark.collective
@both_forms
@pytest.mark.parametrize("storage", [GZIP, {"format": "NETCDF3_64BIT_OFFSET"}], ids=["4", "3"])
def test_a_join_reads_as_its_files_do(folder, form, storage):
    paths, index = on_root(lambda: write_months(folder, (2, 3, 1), **storage)), folder / f"i{form}"
    calls = []
    slabio.index(folder / "m*.nc", index, concat="time", progress=lambda *call: calls.append(call))
    assert calls[0] == (0, 3) and calls[-1] == (3, 3) and calls == sorted(calls)
    expected = with_netcdf4(paths)
    assert_holds(slabio.load(index, "T", split=2), expected["T"].values)
    assert_like_sources(index, paths, concat="time")
    on_root(lambda: xr.testing.assert_equal(with_fsspec(index), expected))


@pytest.mark.collective
@both_forms
def test_one_file_with_groups(folder, form):
    values = {"a": sample((7, 9), ">f4"), "g/b": sample((4,), "u2"), "g/h/c": sample((3, 5), "c16")}

    def write():
        with h5py.File(folder / "a.h5", "w", userblock_size=512) as file:
            file.create_dataset("a", data=values["a"], chunks=(2, 4), compression="gzip")
            file["g/b"], file["g/h/c"] = values["g/b"], values["g/h/c"]
            file["wide"], file["empty"] = np.ones((2, 3)), np.ones((0, 3))
            file["g"].attrs["note"] = "inner"

    on_root(write)
    slabio.index(folder / "a.h5", index := folder / f"i{form}")
    for name, expected in values.items():
        assert_holds(slabio.load(index, name), expected.astype(expected.dtype.newbyteorder("=")))
    assert slabio.open(index)["empty"].shape == (0, 3)
    assert_same(with_fsspec(index)["a"].values.astype("f4"), values["a"].astype("f4"))
    if form == ".json":
        assert with_fsspec(index, group="g").attrs == {"note": "inner"}


@pytest.mark.parametrize(
    "filters",
    [
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        dict(hdf5plugin.Zstd()),
        dict(hdf5plugin.Blosc(cname="zstd")),
        {},
    ],
    ids=["gzip", "zstd", "blosc", "none"],
)
def test_filters_become_codecs(folder, filters):
    values = np.arange(6000.0).reshape(60, 100)
    hdf5plugin.register(force=True)  # In place of those that netCDF4 has brought.
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("v", data=values, chunks=(25, 40), **filters)
    slabio.index(folder / "a.h5", index := folder / "i.json")
    assert json.loads(index.read_text())["refs"]["v/2.2"][0] == str(folder / "a.h5")
    assert_same(with_fsspec(index)["v"].values, values)
    assert_holds(slabio.load(index, "v"), values)


@pytest.mark.parametrize("order", "CF")
def test_uncompressed_files_are_cut_to_fit(folder, order):
    parts, axis = [sample((n, 700, 400), seed=n) for n in (4, 6)], 0
    if order == "F":
        parts, axis = [part.T for part in parts], 2
    for number, part in enumerate(parts):
        np.save(folder / f"p{number}.npy", part)
    slabio.index(folder / "p*.npy", index := folder / "i.json", "v", concat=axis)
    assert_same(with_fsspec(index)["v"].values, np.concatenate(parts, axis))
    assert np.prod(slabio.open(index)["v"].chunks) * 8 <= 4 * 2**20
    np.save(folder / "p1.npy", np.asarray(np.delete(parts[0], 0, 2 - axis), order=order))
    with pytest.raises(ValueError, match=r"rows of 400 cells in \S*p0.npy, and of 399 in"):
        slabio.index(folder / "p*.npy", index, concat=2 - axis)


def test_a_stack_of_pfb_files_with_subgrids(folder):
    values = sample((3, 4, 6, 8))
    for step, field in enumerate(values):
        slabio.save(field, folder / f"run.out.press.{step:05}.pfb", topology=(2, 3 - step // 2, 1))
    slabio.index(folder, index := folder / "i.json", stack="time")
    found = with_fsspec(index)
    assert_same(found["data"].values.astype("f8"), values)
    assert found["time"].values.tolist() == [0, 1, 2]
    # The index now lies in the folder, which still stands for the series.
    assert_like_sources(index, folder, stack="time")


def test_stored_members_of_an_npz(folder):
    np.savez(folder / "a.npz", a=sample((3, 4)), b=(b := sample((30, 4), "i2")))
    slabio.index(folder / "a.npz", index := folder / "i.json", "b")
    assert json.loads(index.read_text())["refs"]["b/0.0"][0] == str(folder / "a.npz")
    assert_same(with_fsspec(index)["b"].values, b)


@pytest.mark.parametrize("storage", [{"zlib": True, "chunksizes": (2, 3)}, {}], ids=["gzip", "raw"])
def test_tiles_with_a_hole(folder, storage):
    values = np.arange(96.0).reshape(8, 12)
    for y, x in [(0, 0), (0, 6), (4, 6)]:
        coords = {"y": np.arange(y, y + 4), "x": np.arange(x, x + 6)}
        tile = xr.Dataset({"v": (("y", "x"), values[y : y + 4, x : x + 6])}, coords)
        tile.to_netcdf(folder / f"t{y}{x}.nc", encoding={"v": {**storage, "_FillValue": None}})
    slabio.index(folder / "t*.nc", index := folder / "i.json", concat=("y", "x"))
    values[4:, :6] = np.nan
    np.testing.assert_array_equal(with_fsspec(index)["v"], values)


def test_order_and_duplicates(folder):
    paths = [
        write_month(folder / f"m{n}.nc", start, 3, **GZIP) for n, start in enumerate((4, 0, 2))
    ]
    options = {"concat": "time", "order": "coords", "duplicates": "last"}
    slabio.index(paths, index := folder / "i.json", **options)
    expected = with_netcdf4([paths[1], paths[2], paths[0]]).drop_duplicates("time", keep="last")
    xr.testing.assert_equal(with_fsspec(index), expected)


def test_a_virtual_dataset_refers_to_its_sources(folder):
    values, layout = sample((3, 4, 6)), h5py.VirtualLayout((4, 4, 6), "f8")
    for number, plane in enumerate(values):
        with h5py.File(folder / f"s{number}.h5", "w") as file:
            dataset = file.create_dataset("v", data=plane, chunks=(2, 6), compression="gzip")
            layout[number] = h5py.VirtualSource(dataset)
    with h5py.File(folder / "all.h5", "w") as file:
        expected = file.create_virtual_dataset("v", layout, fillvalue=7)[...]
    slabio.index(folder / "all.h5", index := folder / "i.json")
    assert json.loads(index.read_text())["refs"]["v/2.1.0"][0] == str(folder / "s2.h5")
    assert_same(with_fsspec(index)["v"].values, expected)


@both_forms
@pytest.mark.parametrize("fill", [None, -1])
def test_unwritten_chunks_read_as_in_the_file(folder, form, fill):
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        file.createDimension("y", 4), file.createDimension("x", 6)
        storage = {"chunksizes": (2, 3), "zlib": True, "fill_value": fill}
        file.createVariable("v", "i4", ("y", "x"), **storage)[2:, :3] = 5
    slabio.index(folder / "a.nc", index := folder / f"i{form}")
    assert_like_sources(index, folder / "a.nc")
    xr.testing.assert_identical(with_fsspec(index), xr.load_dataset(folder / "a.nc"))


def test_one_variable_brings_what_it_names(folder):
    slabio.index(write_months(folder, **GZIP), index := folder / "i.json", "T", concat="time")
    assert set(with_fsspec(index).variables) == {"T", "time", "time_bnds", "x", "lat"}


@pytest.mark.collective
@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"steps": 3}, r"uneven: \S*m1.nc supplies its cells 0 to 2 along 'time', in chunks of 2"),
        ({"scale": 0.5}, r"scale_factor is 0.5 in \S*m1.nc, but 0.25 in \S*m0.nc"),
        ({"chunksizes": (2, 5, 6)}, r"chunk shape is \(2, 5, 6\) in \S*m1.nc, but \(2, 3, 4\)"),
        ({"zlib": False}, r"compression is none in \S*m1.nc, but shuffle\(2\)\+zlib"),
    ],
    ids=["uneven", "packing", "chunks", "filters"],
)
def test_what_references_cannot_express(folder, odd, reason):
    usual, index = {**GZIP, "chunksizes": (2, 3, 4)}, folder / "i.json"
    months = [usual, usual | odd, usual]
    paths = on_root(
        lambda: [write_month(folder / f"m{n}.nc", 3 * n, **m) for n, m in enumerate(months)]
    )
    with pytest.raises(ValueError, match=f"cannot express 'T': its .*{reason}"):
        slabio.index(paths, index, concat="time")
    assert not on_root(index.exists)
    with pytest.warns(UserWarning, match=f"'T' is left out of the index: its .*{reason}"):
        slabio.index(paths, index, concat="time", unsupported="skip")
    assert "T" not in slabio.open(index)
    assert_holds(slabio.load(index, "U"), with_netcdf4(paths)["U"].values)


def test_filters_that_zarr_lacks(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("lzf", data=np.ones((200, 200)), compression="lzf")
        file.create_dataset("scaled", data=np.ones((200, 200), "i8"), scaleoffset=0)
        masked = file.create_dataset("masked", (2, 2), "f8", chunks=(2, 2), compression="gzip")
        masked.id.write_direct_chunk((0, 0), np.ones(4).tobytes(), filter_mask=1)
    reasons = r"filter lzf in \S*a.h5.*a.h5 were stored without one.*filter scaleoffset in \S*a.h5"
    with pytest.raises(ValueError, match=reasons):
        slabio.index(folder / "a.h5", folder / "i.json")


@pytest.mark.parametrize(("suffix", "reason"), [(".csv", "text"), (".zarr", "its own index")])
def test_formats_without_extents(folder, suffix, reason):
    slabio.save(np.ones((2, 2)), folder / f"a{suffix}")
    with pytest.raises(ValueError, match=f"a{suffix} cannot be indexed: .*{reason}"):
        slabio.index(folder / f"a{suffix}", folder / "i.json")


@pytest.mark.collective
@both_forms
@pytest.mark.sweep
def test_a_changed_or_missing_source_is_noticed(folder, form):
    paths, index = on_root(lambda: write_months(folder, **GZIP)), folder / f"i{form}"
    slabio.index(paths, index, concat="time")
    first, size = slabio.load(paths[0], "U", split=None).local, os.path.getsize(paths[1])

    def change():
        with netCDF4.Dataset(paths[1], "a") as file:
            file["U"][0, 0, 0] = 1
        assert os.path.getsize(paths[1]) == size
        os.remove(paths[2])

    on_root(change)
    assert_holds(slabio.load(index, "U", select={"time": slice(2)}), first)
    with pytest.raises(FileChangedError, match=rf"m1.nc has changed since \S*i{form} was made"):
        slabio.load(index, "U", select={"time": 2})
    with pytest.raises(FileNotFoundError, match=r"refers to \S*m2.nc, which is not found"):
        slabio.load(index, "U", select={"time": 4})


@both_forms
def test_a_failure_leaves_the_old_index(folder, form, monkeypatch):
    paths, index = write_months(folder, **GZIP), folder / f"i{form}"
    slabio.index(paths[0], index)
    before = snapshot(index)
    with pytest.raises(FileExistsError):
        slabio.index(paths[1], index, mode="x")

    def fail(*_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr("slabio.file_formats.kerchunk.tables.sync_files", fail)
        slabio.index(paths[1], index)
    assert snapshot(index) == before
    slabio.index(paths[1], index)
    assert_like_sources(index, paths[1])


def test_bad_targets_and_options(folder):
    path = write_month(folder / "a.nc", 0)
    (folder / "table.parquet").write_bytes(b"PAR1")
    with pytest.raises(FileExistsError, match="is not an index"):
        slabio.index(path, folder / "table.parquet")
    with pytest.raises(ValueError, match=r"must end in \.json"):
        slabio.index(path, path)
    with pytest.raises(ValueError, match="upload"):
        slabio.index(path, "http://127.0.0.1:1/i.json")
    with pytest.raises(TypeError, match="pass dtype= when you read it"):
        slabio.index(path, folder / "i.json", dtype="f4")


def test_unwritten_netcdf_cells_stay_missing(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 4)
        for dtype in ("i2", "f4"):
            file.createVariable(dtype, dtype, ("n",), chunksizes=(2,))[0] = 1
    slabio.index(tmp_path / "a.nc", tmp_path / "a.json")
    for name in ("i2", "f4"):
        values = np.ma.masked_invalid(slabio.load(tmp_path / "a.json", name).local)
        assert values.tolist() == [1, None, None, None]


def test_a_fill_value_that_may_be_data_is_not_declared_missing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (4096, 4096), "i2", chunks=(512, 512), fillvalue=7)[0, 0] = 7
    with pytest.raises(ValueError, match="read as 7, which is not its _FillValue"):
        slabio.index(tmp_path / "a.h5", tmp_path / "a.json")


def test_variables_that_are_inspected_late_keep_their_notes(tmp_path):
    field = slabio.from_local(np.int16([2]), dims=["n"], attrs={"scale_factor": np.float32(0.5)})
    slabio.save({f"v{n}": field for n in range(70)}, tmp_path / "a.nc")
    slabio.index(tmp_path / "a.nc", tmp_path / "a.json")
    assert slabio.open(tmp_path / "a.json")["v69"].dtype == "f4"
