"""The engine against xarray's own engines, and xarray's objects as input."""

import os
import pickle
import shutil
import warnings

import dask.array
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from parflow.tools.io import read_pfb

import slabio
from slabio import xarray_backend
from slabio.dataset.indexer import Indexer
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore:.*[Cc]onsolidated metadata")


def weather():
    random = np.random.default_rng(0)
    tas = random.normal(280, 5, (6, 4, 5)).astype("f4")
    tas[0, 0, 0] = np.nan
    times = pd.date_range("2020-01-01", periods=6, freq="6h").as_unit("ns")
    bounds = np.column_stack([times, times + pd.Timedelta("6h")])
    dataset = xr.Dataset(
        {
            "tas": (("time", "y", "x"), tas, {"units": "K"}),
            "depth": (("y", "x"), np.arange(20).reshape(4, 5) / 4),
            "time_bounds": (("time", "two"), bounds),
            "total": 7,
        },
        {
            "time": ("time", times, {"bounds": "time_bounds"}),
            "x": ("x", np.arange(5.0), {"units": "km"}),
            "lat": (("y", "x"), random.normal(size=(4, 5))),
            "height": 2.0,
        },
        {"title": "Weather"},
    )
    dataset.time.encoding = {"units": "hours since 2020-01-01"}
    dataset.depth.encoding = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -1}
    return dataset


@pytest.fixture
def reads(monkeypatch):
    """The shapes that the engine has read."""
    shapes, read = [], Indexer.read
    monkeypatch.setattr(Indexer, "read", lambda *a: shapes.append((tile := read(*a)).shape) or tile)
    return shapes


UNWRITTEN = netCDF4.default_fillvals["f8"]
WRITERS = {
    "netcdf4": lambda data, path: data.to_netcdf(path, encoding={"tas": {"zlib": True}}),
    "classic": lambda data, path: data.to_netcdf(path, format="NETCDF3_64BIT"),
    "zarr2": lambda data, path: data.to_zarr(path, zarr_format=2),
    "zarr3": lambda data, path: data.to_zarr(path, zarr_format=3),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("options", [{}, {"decode_cf": False}, {"drop_variables": ["tas"]}])
def test_gives_what_xarrays_engines_give(tmp_path, kind, options):
    path, engine = tmp_path / "a", "zarr" if "zarr" in kind else "netcdf4"
    WRITERS[kind](weather(), path)
    with xr.open_dataset(path, engine=engine, **options) as expected:
        xr.testing.assert_identical(xr.open_dataset(path, engine="slabio", **options), expected)


def test_real_files(data):
    for path in sorted((data / "corpus").iterdir()):
        if path.suffix == ".nc":
            with xr.open_datatree(path, engine="netcdf4") as stock:
                expected = stock.load().copy()
            for node in expected.subtree:
                for variable in node.variables.values():
                    # xarray's own engine leaves unwritten cells as numbers.
                    if variable.dtype.kind == "f" and UNWRITTEN in variable.values:
                        variable.values[variable.values == UNWRITTEN] = np.nan
            xr.testing.assert_identical(xr.open_datatree(path, engine="slabio"), expected)
        elif path.suffix != ".tsv":
            groups = xr.open_groups(path, engine="slabio", decode_cf=False)
            for name, variable in slabio.open(path, decode=False).items():
                group, _, leaf = name.rpartition("/")
                support.assert_same(groups[f"/{group}"][leaf].values, variable[...])


@pytest.mark.parametrize("suffix", ["npy", "csv", "pfb", "h5", "zarr"])
def test_formats_without_labels(tmp_path, suffix):
    values, path = np.arange(12.0).reshape(3, 4), tmp_path / f"a.{suffix}"
    slabio.save(values, path)
    array = xr.open_dataarray(path, engine="slabio")
    support.assert_same(array.values.squeeze(), values)
    if suffix == "pfb":
        assert array.x.values.tolist() == [0.5, 1.5, 2.5, 3.5]
    assert xarray_backend.SlabioBackend().guess_can_open(path) == (suffix in ("npy", "pfb"))


def test_format_options_and_names(tmp_path):
    (tmp_path / "a.csv").write_text("p;q\n1,500;2\n")
    table = xr.open_dataset(tmp_path / "a.csv", engine="slabio", decimal=",", name="table").table
    assert table.sel(column="p").item() == 1.5
    with pytest.raises(TypeError, match="csv has no option 'colour'"):
        xr.open_dataset(tmp_path / "a.csv", engine="slabio", colour=1)
    with pytest.raises(FileNotFoundError):
        xr.open_dataset(tmp_path / "b.csv", engine="slabio")
    with open(tmp_path / "a.csv", "rb") as file:
        assert xr.open_dataset(file, engine="slabio", decimal=",", name="table").table.equals(table)


def test_numpy_dates(tmp_path):
    days = np.array(["2020-02-29", "NaT"], "M8[D]")
    np.save(tmp_path / "a.npy", days)
    np.testing.assert_array_equal(
        xr.open_dataarray(tmp_path / "a.npy", engine="slabio").values, days
    )


def test_groups_and_unnamed_dimensions(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["run/a"], file["run/b"], file["run/deep/c"] = [1, 2], [1, 2, 3], [4]
        file["run"].attrs["solver"] = "cg"
    run = xr.open_dataset(path, engine="slabio", group="/run")
    assert dict(run.sizes) == {"dim_0": 2, "dim_0_3": 3} and run.attrs == {"solver": "cg"}
    assert xr.open_datatree(path, engine="slabio")["run/deep/c"].item() == 4
    assert xr.open_datatree(path, engine="slabio", group="run")["deep/c"].item() == 4
    assert xr.open_dataarray(path, engine="slabio", name="run/deep/c").name == "c"
    with pytest.raises(ValueError, match=r"in groups \(run, run/deep\); pass group="):
        xr.open_dataset(path, engine="slabio")
    with pytest.raises(KeyError, match="no group 'ru'"):
        xr.open_dataset(path, engine="slabio", group="ru")


def test_reads_nothing_until_asked_and_then_only_that(tmp_path, reads):
    np.save(tmp_path / "a.npy", np.zeros((100, 200)))
    array = xr.open_dataarray(tmp_path / "a.npy", engine="slabio")
    picked = array[::10][:, [150, 3]].T
    assert not reads
    assert picked.values.shape == (2, 10) and reads == [(10, 2)]


cells = st.integers(-4, 3)
keys = cells | st.slices(4) | st.lists(cells, max_size=5).map(lambda c: np.array(c, int))


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    values, path = np.arange(64).reshape(4, 4, 4), tmp_path_factory.mktemp("cube") / "a.h5"
    slabio.save(values, path, chunks=3, compression="gzip")
    return values, xr.open_dataarray(path, engine="slabio", cache=False)


@given(st.tuples(keys, keys, keys))
def test_indexing(cube, select):
    values, lazy = cube
    support.assert_same(lazy[select].values, support.orthogonal(values, select))


def test_points(cube):
    values, lazy = cube
    points = xr.DataArray([3, 0, 3], dims="point")
    support.assert_same(lazy[points, 1, points].values, values[[3, 0, 3], 1, [3, 0, 3]])


def test_files_that_are_packed_differently(tmp_path):
    pytest.importorskip("xarray", "2026.7")  # For a glob together with chunks=.
    parts = [weather().isel(time=slice(n, n + 3))[["tas"]].round() for n in (0, 3)]
    for number, part in enumerate(parts):
        packing = {"dtype": "i2", "scale_factor": 0.5**number, "_FillValue": -1}
        part.to_netcdf(tmp_path / f"{number}.nc", encoding={"tas": packing})
    joined = xr.open_dataset(f"{tmp_path}/*.nc", engine="slabio", concat="time", chunks={})
    assert joined.tas.chunks[0] == (3, 3)
    xr.testing.assert_equal(joined, xr.concat(parts, "time"))
    many = xr.open_mfdataset(f"{tmp_path}/*.nc", engine="slabio", compat="equals", coords="minimal")
    xr.testing.assert_equal(many, joined)


def test_a_whole_parflow_run(data):
    folder = data / "parflow/run-2x2x1"
    path = folder / "LW.out.pfmetadata"
    with warnings.catch_warnings(action="ignore"):  # Some of the run's files are absent.
        run = xr.open_dataset(path, engine="slabio", chunks={}, time_units="hours since 2020-10-01")
    assert run.pressure.chunks[0] == (1, 1, 1) and run.pressure.units == "m"
    assert run.x_velocity.dims == ("time", "z", "y", "x_face") and "dz" in run.coords
    assert run.time[0] == np.datetime64("2020-10-01")
    expected = read_pfb(str(folder / "LW.out.press.00002.pfb"))
    support.assert_same(run.pressure[2].values, expected)


def test_a_changed_file_is_not_misread(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3))
    array = xr.open_dataarray(tmp_path / "a.npy", engine="slabio")
    np.save(tmp_path / "a.npy", np.ones(4))
    with pytest.raises(OSError, match="has changed since it was opened"):
        array.load()


@pytest.mark.sweep
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_closing_leaves_no_file_open_and_a_change_is_noticed(tmp_path, compression):
    values, path = np.arange(240.0).reshape(6, 5, 8), tmp_path / "a.nc"
    slabio.save(values, path, "v", compression=compression)
    array = xr.open_dataarray(path, engine="slabio", cache=False)
    for step in range(6):
        support.assert_same(array[step, 1:, ::2].values, values[step, 1:, ::2])
    array.close()
    assert str(path) not in [
        os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")
    ]
    support.assert_same(array[0].values, values[0])
    slabio.save(-values, path, "v", compression=compression)
    with pytest.raises(OSError, match="has changed"):
        array[0].load()


def test_dask_threads_and_a_cluster(tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    values = np.random.default_rng(0).integers(0, 99, (4, 6, 8, 10)).astype("f8")
    for suffix in ("nc", "zarr"):
        slabio.save(values, tmp_path / f"a.{suffix}", "v", chunks=(1, 3, 8, 5), compression="gzip")
    for step, field in enumerate(values):
        slabio.save(field, tmp_path / f"a.{step:05}.pfb", topology=(2, 2, 1))
    arrays = [
        xr.open_dataarray(tmp_path / f"a.{s}", engine="slabio", chunks={}) for s in ("nc", "zarr")
    ]
    assert arrays[0].data.chunksize == arrays[1].data.chunksize == (1, 3, 8, 5)
    monkeypatch.chdir(tmp_path)
    arrays.append(xr.open_dataarray("*.pfb", engine="slabio", stack="time", chunks={"time": 2}))
    monkeypatch.undo()
    sums = [pickle.loads(pickle.dumps(array)).data.sum(axis=0) for array in arrays]
    results = dask.compute(*sums, scheduler="threads")
    cluster = LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=tmp_path / "dask",
    )
    with cluster, Client(cluster) as client:
        results += tuple(client.compute(sums, sync=True))
    for result in results:
        support.assert_same(result, values.sum(axis=0))


@pytest.mark.collective
def test_distribute_to_xarray_and_from_local(folder):
    whole = weather().tas.drop_encoding()
    array = slabio.distribute(whole, "x")
    slab = array.to_xarray()
    xr.testing.assert_identical(slab, whole[array.region])
    assert not slab.size or np.shares_memory(slab.values, array.local)
    slabio.save(slabio.from_local(slab.assign_attrs(units="degC"), "x"), folder / "a.nc")
    del whole["time"].attrs["bounds"]  # The array does not carry that variable.
    with xr.open_dataarray(folder / "a.nc", engine="netcdf4") as stored:
        xr.testing.assert_identical(stored, whole.assign_attrs(units="degC"))


@pytest.mark.collective
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_dates_of_each_rank_join(folder, comm, calendar):
    times = xr.date_range("2001-02-27", periods=5, freq="36h", calendar=calendar)
    whole = xr.DataArray(np.arange(5), {"time": times}, name="n")
    mine = whole[np.array_split(np.arange(5), comm.size)[comm.rank]]
    slabio.save(slabio.from_local(mine), folder / "a.nc")
    with xr.open_dataarray(folder / "a.nc", engine="netcdf4") as stored:
        xr.testing.assert_equal(stored, whole)


@pytest.mark.collective
def test_ranks_whose_coordinates_have_other_units(comm):
    coords = {"time": ([0], {"units": f"days since {2000 + comm.rank}-01-01"})}
    if comm.size == 1:
        assert slabio.from_local([1], dims=["time"], coords=coords).shape == (1,)
        return
    with pytest.raises(ValueError, match="disagree on the units of 'time'"):
        slabio.from_local([1], dims=["time"], coords=coords)


@pytest.mark.collective
def test_lazy_arrays_are_computed_once_between_the_ranks(folder, comm):
    log = folder / "computed"

    def block(block_info):
        (start, stop), _ = block_info[None]["array-location"]
        with open(log, "a") as file:
            file.write(f"{start} ")
        return np.broadcast_to(np.arange(start, stop, 1.0)[:, None], (stop - start, 512))

    blocks = dask.array.map_blocks(block, chunks=((32,) * 12, (512,)), meta=np.empty((0, 0)))
    lazy = xr.DataArray(blocks, dims=("y", "x"), name="v")
    expected = np.broadcast_to(np.arange(384.0)[:, None], (384, 512))
    slabio.save(lazy, folder / "a.h5", chunks=(32, 512), compression="gzip")
    support.assert_holds(slabio.distribute(lazy, "y"), expected)
    starts = support.on_root(lambda: sorted(map(int, log.read_text().split())))
    assert starts == sorted([*range(0, 384, 32)] * 2)
    with h5py.File(folder / "a.h5") as file:
        support.assert_same(file["v"][...], expected)


def test_a_lazy_array_is_never_held_whole(tmp_path, reads):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f8", (10, 2**20))[9, 5] = 1
    slabio.save(xr.open_dataset(tmp_path / "a.npy", engine="slabio"), tmp_path / "b.npy")
    assert len(reads) > 1 and sum(map(np.prod, reads)) == 10 * 2**20
    assert np.load(tmp_path / "b.npy", "r")[9, 5] == 1
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("target", ["a.nc", "a.zarr"])
@pytest.mark.parametrize("state", ["fresh", "opened", "dask", "all coordinates"])
def test_save_a_dataset(tmp_path, target, state):
    dataset = weather().assign_coords(station=("n", [5, 6]))
    dataset["last_rain"] = "x", np.array(["2019-05-01", "NaT", *["2019-12-31T06"] * 3], "M8[ns]")
    dataset["name"] = "x", np.array(["a", "bé", "", "d", "e"], object)
    options = {"decode_coords": "all"} if state == "all coordinates" else {}
    if state != "fresh":
        dataset.to_netcdf(tmp_path / "source.nc")
        chunks = {"time": 2} if state == "dask" else None
        dataset = xr.open_dataset(tmp_path / "source.nc", chunks=chunks, **options)
    with dataset:
        slabio.save(dataset, tmp_path / target)
        engine = "zarr" if target.endswith("zarr") else "netcdf4"
        with xr.open_dataset(tmp_path / target, engine=engine, **options) as stored:
            xr.testing.assert_identical(stored, dataset)
            assert stored.time.encoding["units"].startswith("hours since 2020-01-01")


def test_save_a_tree_and_bare_coordinates(tmp_path):
    tree = xr.DataTree.from_dict(
        {
            "/": xr.Dataset(coords={"x": [1, 2]}),
            "/a/b": xr.Dataset({"v": ("x", [3, 4])}, {}, {"k": 1}),
        }
    )
    slabio.save(tree, tmp_path / "tree.nc")
    with xr.open_datatree(tmp_path / "tree.nc", engine="netcdf4") as stored:
        xr.testing.assert_equal(stored, tree)
        assert stored["a/b"].attrs == {"k": 1}
    slabio.save(tree.to_dataset(), tmp_path / "grid.nc")
    with netCDF4.Dataset(tmp_path / "grid.nc") as file:
        assert file["x"][:].tolist() == [1, 2]


@pytest.mark.parametrize("encoded", [True, False])
def test_append_steps_with_dates(tmp_path, encoded):
    whole = weather().tas if encoded else weather().tas.drop_encoding()
    del whole.time.attrs["bounds"]
    for step in whole:
        slabio.save(step, tmp_path / "a.nc", append="time")
    with xr.open_dataarray(tmp_path / "a.nc", engine="netcdf4") as stored:
        xr.testing.assert_identical(stored, whole)


@pytest.mark.collective
def test_distribute_a_dataset():
    arrays = slabio.distribute(weather(), "x")
    splits = {name: array.split for name, array in arrays.items()}
    assert splits == {"tas": 2, "depth": 1, "time_bounds": None, "total": None}
    with pytest.raises(ValueError, match="split='z' is not among"):
        slabio.distribute(weather(), "z")
    with pytest.raises(TypeError, match="not a Dataset"):
        slabio.from_local(weather())
    assert slabio.distribute(weather().tas.variable).dims == ("time", "y", "x")


def test_a_part_of_a_pfb_keeps_its_place(tmp_path):
    slabio.save(np.ones((3, 4, 8)), tmp_path / "a.pfb", origin=(100, 200, 0), spacing=(10, 5, 2))
    part = xr.open_dataarray(tmp_path / "a.pfb", engine="slabio").isel(
        x=slice(2, None, 2), y=slice(1, 3), z=2
    )
    slabio.save(part, tmp_path / "b.pfb")
    stored = xr.open_dataarray(tmp_path / "b.pfb", engine="slabio").isel(z=0)
    xr.testing.assert_equal(stored, part)
    assert stored.spacing == (20, 5, 2)


def test_a_multi_index_is_refused_with_the_remedy(tmp_path):
    stacked = weather().tas.stack(cell=("y", "x"))
    with pytest.raises(TypeError, match=r"reset_index\('cell'\)"):
        slabio.save(stacked, tmp_path / "a.nc")
    slabio.save(stacked.reset_index("cell"), tmp_path / "a.nc")
    assert slabio.open(tmp_path / "a.nc")["tas"].shape == (6, 20)


@pytest.mark.collective
def test_a_dataset_that_every_rank_holds_is_saved(folder):
    slabio.save(weather(), folder / "a.nc")
    xr.testing.assert_identical(xr.load_dataset(folder / "a.nc", engine="netcdf4"), weather())


@pytest.mark.parametrize("route", ["engine", "to_xarray"])
def test_unwritten_integers_are_never_shown_as_numbers(tmp_path, route):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("short", 3)
        file.createDimension("long", 2**19)
        file.createVariable("whole", "i4", "short")[:] = [1, 2, 3]
        file.createVariable("holed", "i4", "short")[::2] = [1, 3]
        file.createVariable("cut", "i4", "long")[:2] = 1
        file.createVariable("hidden", "i4", "long")[[0, -1]] = 1

    def opened(**options):
        if route == "engine":
            return xr.open_dataset(path, engine="slabio", **options)
        return slabio.open(path).to_xarray(**options)

    found = opened()
    assert found["whole"].dtype == "i4"
    np.testing.assert_equal(found["holed"].values, [1, np.nan, 3])
    assert (found["cut"].sum(), found["hidden"][0]) == (2, 1)
    with pytest.raises(ValueError, match=r"hidden has unwritten.*mask_and_scale=\{'hidden': True"):
        found["hidden"].sum()
    assert opened(mask_and_scale={"hidden": True})["hidden"].sum() == 2
    for stored in (False, {"holed": False}):
        assert opened(mask_and_scale=stored)["holed"][1] == -2147483647
