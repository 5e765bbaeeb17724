"""Across formats, a copy keeps chunks, codec and meaning, and names what it cannot keep."""

import warnings

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from slabio.cli import main
from tests.counting import io_counters
from tests.support import on_root
from tests.verbs.copy_sources import VARIANTS, add_many, write_netcdf

pytestmark = pytest.mark.filterwarnings("ignore:.*is left out:UserWarning")


def test_a_user_block_is_not_dropped_in_silence(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["v"] = [1.0]
    with pytest.warns(UserWarning, match="user block"):
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.zarr")


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_what_only_hdf5_holds_is_named_before_any_work(tmp_path, capsys, suffix):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["codes"], file["labels"], file["nothing"] = [1, 0], ["a", "b"], h5py.Empty("f4")
        file["codes"].attrs["categories"] = file.attrs["main"] = file["labels"].ref
    target, names = (
        tmp_path / f"b{suffix}",
        "'categories' of 'codes'.*'main' of the group.*'nothing'",
    )
    with pytest.raises(TypeError, match=names):
        slabio.convert(tmp_path / "a.h5", target)
    assert not target.exists()
    with pytest.warns(UserWarning, match=names):
        slabio.convert(tmp_path / "a.h5", target, unsupported="skip")
    assert set(slabio.open(target)) == {"codes", "labels"}
    assert main(["diff", "--attrs", str(tmp_path / "a.h5"), str(target)]) == 1
    found = capsys.readouterr().out
    assert all(name in found for name in ("attribute categories", "'main'", "'nothing'"))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"shuffle": False, "fletcher32": False},
        {"zlib": False, "compression": "zstd", "fletcher32": False},
    ],
)
def test_chunks_and_codec_cross_to_zarr_and_back(tmp_path, version, storage):
    a, store, b = (tmp_path / name for name in ("a.nc", "store.zarr", "b.nc"))
    write_netcdf(a, **storage)
    slabio.convert(a, store, "field", zarr_format=version)
    slabio.convert(store, b)
    with netCDF4.Dataset(a) as old, netCDF4.Dataset(b) as new:
        kept = old["field"].filters() | ({"fletcher32": False} if version == 2 else {})
        assert (new["field"].filters(), new["field"].chunking()) == (kept, [2, 10, 40])
        values = old["field"][:].data
    np.testing.assert_equal(xr.open_zarr(store).field.values, values)
    if version == 2 and storage:
        with h5py.File(a) as file:
            chunk = file["field"].id.read_direct_chunk((0, 0, 0))[1]
        assert (store / "field/0.0.0").read_bytes() == chunk
    tensorstore = pytest.importorskip("tensorstore")
    spec = {"driver": "zarr" if version == 2 else "zarr3", "kvstore": f"file://{store}/field"}
    np.testing.assert_equal(tensorstore.open(spec).result().read().result(), values)


@pytest.mark.collective
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "values",
    [
        np.arange(6000.0).reshape(60, 100),
        np.random.default_rng(0).integers(0, 2**16, (60, 100), "u2"),  # Deflate makes it longer.
        np.ones((3, 1), "i4"),
        np.arange(200, dtype="u1").reshape(50, 4),
    ],
)
def test_shuffled_gzip_moves_into_zarr_undecoded(folder, values, version):
    def write():
        with h5py.File(folder / "a.h5", "w") as file:
            chunks = (len(values) // 2, values.shape[1])
            stored = file.create_dataset(
                "v", data=values, chunks=chunks, compression=9, shuffle=True
            )
            return stored.id.read_direct_chunk((0, 0))[1]

    chunk, store = on_root(write), folder / "b.zarr"
    slabio.convert(folder / "a.h5", store, zarr_format=version)
    assert chunk in (store / ("v/0.0" if version == 2 else "v/c/0/0")).read_bytes()
    np.testing.assert_equal(zarr.open_array(store / "v")[:], values)
    np.testing.assert_equal(slabio.load(store).gather(), values)
    tensorstore = pytest.importorskip("tensorstore")
    spec = {"driver": "zarr" if version == 2 else "zarr3", "kvstore": f"file://{store}/v"}
    np.testing.assert_equal(tensorstore.open(spec).result().read().result(), values)


def test_a_chunk_that_deflates_to_its_own_length_is_not_taken_for_raw(tmp_path):
    noise = np.random.default_rng(0).integers(1, 2**16, 200, "u2")
    rows = np.tril(np.tile(noise, (200, 1)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("v", data=rows, chunks=(1, 200), compression=4, shuffle=True)
        assert 400 in {stored.id.get_chunk_info(n).size for n in range(200)}
    slabio.convert(tmp_path / "a.h5", tmp_path / "b.zarr")
    np.testing.assert_equal(zarr.open_array(tmp_path / "b.zarr/v")[:], rows)
    np.testing.assert_equal(slabio.load(tmp_path / "b.zarr").local, rows)


@pytest.mark.parametrize("target", ["b.nc", "b.zarr"])
def test_dangling_links_and_named_types_are_not_dropped_in_silence(tmp_path, target):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"], file["g/lost"], file["kind"] = [1.0], h5py.SoftLink("/gone"), np.dtype("i4")
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"g/lost.*kind"):
        slabio.convert(tmp_path / "a.h5", tmp_path / target)
    assert not (tmp_path / target).exists()


@pytest.mark.parametrize("variant", VARIANTS[:3])
@pytest.mark.parametrize("target", ["b.h5", "b.zarr"])
def test_an_unused_dimension_is_not_dropped_in_silence(tmp_path, variant, target):
    write_netcdf(tmp_path / "a.nc", variant)
    with pytest.warns(UserWarning, match="keep the dimension 'unused', which no variable has$"):
        slabio.convert(tmp_path / "a.nc", tmp_path / target)
    with warnings.catch_warnings(action="error"):
        slabio.convert(tmp_path / "a.nc", tmp_path / "b.nc", netcdf_format="netcdf4")


def test_a_checksum_is_not_dropped_in_silence(tmp_path):
    write_netcdf(tmp_path / "a.nc")
    with pytest.warns(UserWarning, match="the checksums of 'field'"):
        slabio.convert(tmp_path / "a.nc", tmp_path / "b.zarr", "field", zarr_format=2)


def test_virtual_and_external_datasets_are_stored_with_a_warning(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        add_many(file)
        layout = h5py.VirtualLayout((4,), ">i2")
        layout[:] = h5py.VirtualSource(file["many/v4"])
        file.create_virtual_dataset("view", layout)
        file.create_dataset("raw", data=[7, 8], external=[(tmp_path / "raw.bin", 0, 16)])
    with pytest.warns(UserWarning, match="the copy holds its values") as caught:
        slabio.convert(tmp_path / "a.h5", tmp_path / "b.h5")
    assert "'raw' has external storage" in str(caught[0].message)
    assert "'view' is virtual" in str(caught[1].message)
    (tmp_path / "raw.bin").unlink()
    with h5py.File(tmp_path / "b.h5") as file:
        assert (file["view"][:].tolist(), file["raw"][:].tolist()) == ([0, 1, 2, 3], [7, 8])


@pytest.mark.parametrize(("dtype", "fill"), [("f4", 0), ("f8", 7), ("i4", -1)])
def test_a_sparse_dataset_stays_sparse_in_zarr(tmp_path, dtype, fill):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, rows in (("sparse", 1), ("full", 40)):
            file.create_dataset(name, (40, 5), dtype, chunks=(2, 5), fillvalue=fill)[:rows] = 1
        expected = file["sparse"][...]
    slabio.convert(tmp_path / "a.h5", target := tmp_path / "a.zarr")
    assert [chunk.name for chunk in (target / "sparse/c").iterdir()] == ["0"]
    np.testing.assert_equal(zarr.open(target)["full"].fill_value, np.nan if "f" in dtype else 0)
    for values in (slabio.load(target, "sparse").local, xr.open_zarr(target, chunks=None).sparse):
        np.testing.assert_array_equal(values, expected, strict=True)


@pytest.mark.filterwarnings("ignore:.*cannot keep the dimension")
@pytest.mark.parametrize(("name", "target"), [("mixed.exo", "b.zarr"), ("small.mnc", "b.nc")])
def test_diff_proves_a_copy_into_another_format(data, tmp_path, name, target):
    if not (source := data.parent / "samples/formats" / name).exists():
        pytest.skip(f"there is no {source}")
    slabio.convert(source, copy := tmp_path / target)
    assert not main(["diff", "--attrs", str(source), str(copy)])
    variable = next(n for n, v in slabio.open(copy).items() if v.dtype == "f8")
    slabio.edit(copy, variable, attrs={"_FillValue": -123.0, "missing_value": -123.0})
    slabio.edit(copy, variable, attrs={"missing_value": None})
    assert main(["diff", "--attrs", "--no-decode", str(source), str(copy)]) == 1


def write_integers(path, last):
    values = np.arange(2**22, dtype="i4")
    values[-1] = last
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["v"] = values
    else:
        with netCDF4.Dataset(path, "w") as file:
            file.createDimension("x", len(values))
            file.createVariable("v", "i4", "x")[:] = values


@pytest.mark.parametrize(("source", "target"), [("a.nc", "b.zarr"), ("a.h5", "b.nc")])
def test_large_integers_are_read_once_across_formats(tmp_path, source, target):
    write_integers(tmp_path / source, 0)
    slabio.convert(tmp_path / source, tmp_path / target)  # It imports what it needs.
    with io_counters() as counted:
        slabio.convert(tmp_path / source, tmp_path / target, mode="w")
    assert counted["rchar"] < 1.2 * 2**24
    with xr.open_dataset(tmp_path / target) as copy:
        assert (copy.v.dtype, copy.v[-2:].values.tolist()) == ("i4", [2**22 - 2, 0])


@pytest.mark.collective
@pytest.mark.parametrize(("source", "target"), [("a.nc", "b.zarr"), ("a.h5", "b.nc")])
def test_a_late_default_fill_value_keeps_its_meaning(folder, source, target):
    default = netCDF4.default_fillvals["i4"]
    on_root(lambda: write_integers(folder / source, default))
    slabio.convert(folder / source, folder / target)
    last = on_root(lambda: xr.load_dataset(folder / target).v[-2:].values)
    np.testing.assert_equal(last, [2**22 - 2, np.nan if source == "a.nc" else default])
