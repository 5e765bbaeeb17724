"""``points=``: the nearest cells, each chunk read once."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import slabio
from slabio.file_formats.hdf5.sources import ChunkedDataset
from slabio.geometry.sphere import nearest_cells
from tests.counting import io_counters
from tests.loading.archive import by_xarray, write_archive
from tests.support import assert_same, from_all, on_root


def stations(count, seed=0):
    rng = np.random.default_rng(seed)
    names = [f"s{n}" for n in range(count)]
    return {"lat": rng.uniform(-85, 85, count), "lon": rng.uniform(0, 350, count), "name": names}


def nearest(array, points):
    wanted = {key: xr.DataArray(points[key], dims="point") for key in ("lat", "lon")}
    return array.sel(wanted, method="nearest")


def by_haversine(lat, lon, points):
    a, b = np.radians(lat.ravel().astype(float)), np.radians(lon.ravel().astype(float))
    c, d = np.radians(points["lat"])[:, None], np.radians(points["lon"])[:, None]
    return np.argmin(np.sin((a - c) / 2) ** 2 + np.cos(a) * np.cos(c) * np.sin((b - d) / 2) ** 2, 1)


@pytest.mark.parametrize("count", [1, 5, 200])
@pytest.mark.parametrize("chunks", [(1, 1, 36, 48), (12, 3, 5, 7)])
def test_stations_are_those_of_xarray(tmp_path, chunks, count):
    write_archive(tmp_path, ["tas"], chunks=chunks)
    expected = nearest(by_xarray(tmp_path), points := stations(count))
    found = slabio.load(tmp_path, concat="time", points=points)
    assert found.dims == ("time", "lev", "point")
    assert_same(found.local, expected.values)
    assert found.coords["name"].values.tolist() == points["name"]
    assert_same(found.coords["lon"].values, expected["lon"].values)
    lazy = slabio.open(tmp_path, concat="time", points=pd.DataFrame(points))["tas"]
    assert_same(lazy[::-5, 1, [-1, 0]], expected.values[::-5, 1][:, [-1, 0]])


@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".h5"])
def test_a_conversion_keeps_the_labels(tmp_path, suffix):
    (source := tmp_path / "in").mkdir()
    write_archive(source)
    points, sel = stations(7), {"lev": 850, "time": "2001"}
    slabio.convert(source, target := tmp_path / f"a{suffix}", concat="time", sel=sel, points=points)
    found = xr.open_dataset(target, engine="netcdf4" if suffix == ".nc" else "slabio")
    assert_same(found["pr"].values, nearest(by_xarray(source, "pr").sel(sel), points).values)
    assert found["pr"]["name"].values.tolist() == points["name"]
    assert found["lon_bnds"].dims == ("point", "nb")
    assert {"lat", "lon"} <= set(found["pr"].coords)


def test_a_table_has_dates_and_a_column_for_each_station(tmp_path):
    write_archive(tmp_path, ["tas"])
    points, target = stations(3), tmp_path / "series.csv"
    slabio.convert(f"{tmp_path}/*.nc", target, concat="time", sel={"lev": 850}, points=points)
    table = pd.read_csv(target)
    assert list(table) == ["time", "s0", "s1", "s2"]
    assert table["time"][1].startswith("2000-02-16")
    assert np.allclose(table.iloc[:, 1:], nearest(by_xarray(tmp_path), points).values[:, 1])


def test_a_track_takes_its_own_time_at_each_point(tmp_path):
    write_archive(tmp_path, ["tas"])
    track = {"time": ["2001-02-16", "2000-01-10"], "Latitude": ["2.5", "-88"], "LON": [-7, 15]}
    values = by_xarray(tmp_path).values
    expected = np.stack([values[13, :, 17, 47], values[0, :, 35, 2]], 1)
    assert_same(slabio.load(tmp_path, concat="time", points=track).local, expected)


@pytest.mark.parametrize("chunks", [(1, 3, 36, 48), (12, 3, 6, 6)])
def test_each_chunk_is_read_once_and_no_other(tmp_path, chunks):
    write_archive(tmp_path, ["tas"], chunks=chunks)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())

    def read(points):
        variable = slabio.open(tmp_path, concat="time", points=points, cache=0)["tas"]
        variable[...]
        with io_counters() as counted:
            variable[...]
        return counted["rchar"]

    assert read(stations(300)) < 1.05 * size
    if chunks[-1] == 6:
        assert read({"lat": [80, 0.1, -80], "lon": [10, 100, 200]}) < 4 / 48 * size


def read_tas(path):
    return xr.load_dataset(path, engine="zarr" if path.is_dir() else "netcdf4")["tas"]


@pytest.fixture
def decoded_chunks(monkeypatch):
    """A list that gains an item for each chunk that this rank reads from an HDF5 file."""
    found, read = [], ChunkedDataset.read

    def counted(source, indices, out):
        if source.schema.ndim == 4:
            found.extend(source.grain().overlaps(indices))
        read(source, indices, out)

    monkeypatch.setattr(ChunkedDataset, "read", counted)
    return found


@pytest.mark.collective
@pytest.mark.parametrize("split", [0, "point", None])
@pytest.mark.parametrize(("chunks", "count"), [((1, 3, 36, 48), 12), ((12, 3, 12, 12), 12)])
def test_ranks_share_the_chunks(folder, comm, decoded_chunks, chunks, count, split):
    on_root(lambda: write_archive(folder, ["tas"], [2000], chunks))
    points, some = stations(200), {"point": [*range(199, 20, -1), 50], "lev": 1}
    variable = slabio.open(folder / "tas_2000.nc", points=points)["tas"]
    expected = nearest(by_xarray(folder), points)
    for options, values in [({}, expected), ({"select": some, "dtype": "f8"}, expected[some])]:
        decoded_chunks.clear()
        assert np.array_equal(variable.load(split, **options).gather(), values)
        assert sum(counts := from_all(len(decoded_chunks))) == count
        assert max(counts) < count or comm.size == 1
    with pytest.raises(ValueError, match="point 1"):
        slabio.load(folder / "tas_2000.nc", points={"lev": [850, 5]})


@pytest.mark.collective
@pytest.mark.parametrize("memory", ["1GiB", "96KiB"])
@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".csv"])
@pytest.mark.parametrize("chunks", [(1, 3, 36, 48), (12, 3, 12, 12)])
def test_a_conversion_decodes_each_chunk_once(folder, comm, decoded_chunks, chunks, suffix, memory):
    on_root(lambda: write_archive(folder, ["tas"], chunks=chunks))
    points, target = stations(900), folder / f"series{suffix}"
    options = {"points": points, "select": {"lev": 1}, "memory": memory}
    options |= {} if suffix == ".csv" else {"chunks": (6, 100)}
    slabio.convert(f"{folder}/tas*.nc", target, "tas", concat="time", **options)
    assert sum(counts := from_all(len(decoded_chunks))) == 24
    assert max(counts) < 24 or comm.size == 1
    found = pd.read_csv(target, index_col=0) if suffix == ".csv" else read_tas(target)
    assert_same(found.values.astype("f4"), nearest(by_xarray(folder), points).values[:, 1])


@pytest.mark.parametrize(
    ("path", "name", "box"),
    [
        ("samples/fields/tos_ocean_bipolar_grid.nc", "tos", (-60, 89.9, -180, 180)),
        ("data/corpus/rotPole_landAreaFraction.nc", "sftls", (42, 60, 0, 25)),
    ],
)
def test_nearest_on_real_curvilinear_grids_is_on_the_sphere(data, path, name, box):
    grid, rng = xr.load_dataset(data.parent / path), np.random.default_rng(1)
    points = {"lat": rng.uniform(box[0], min(box[1], 70), 30), "lon": rng.uniform(*box[2:], 30)}
    points = {
        "lat": points["lat"],
        "lon": np.where(box[2] < 0, points["lon"] / 6 + 180, points["lon"]),
    }
    cells = by_haversine(grid["lat"].values, grid["lon"].values, points)
    found = slabio.load(data.parent / path, name, points=points).local
    assert_same(found.ravel(), grid[name].values.ravel()[cells])
    one = slabio.load(
        data.parent / path, name, sel={k: v[0] for k, v in points.items()}, split=None
    )
    assert_same(one.local.ravel(), found.ravel()[:1])


def test_a_point_outside_is_named(data, tmp_path):
    points = {"lat": [50, -33.9], "lon": [10, 151.2], "name": ["Kassel", "Sydney"]}
    with pytest.raises(
        ValueError, match=r"point 1 \(lat=-33.9, lon=151.2, name=Sydney\) lies outs"
    ):
        slabio.convert(
            data / "corpus/rotPole_landAreaFraction.nc", tmp_path / "a.nc", points=points
        )
    assert not list(tmp_path.iterdir())


def test_a_mesh_without_rows():
    mesh, points = stations(3000, 1), stations(200)
    found = nearest_cells(mesh["lat"], mesh["lon"], points["lat"], points["lon"])
    assert_same(found, by_haversine(mesh["lat"], mesh["lon"], points))
    lat, lon = (a.ravel() for a in np.mgrid[0:10.0, 0:10.0])
    wanted = np.array([[4.4, 9.6, 12, -4], [4.4, 5, 5, 184]])
    assert nearest_cells(lat, lon, *wanted).tolist() == [44, 95, -1, -1]


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ({"lat": [1, 2], "lon": [1]}, "lists of one length"),
        ({"lat": [], "lon": []}, "at least 1"),
        ({"y": [1], "x": [1]}, "no coordinate 'y' or 'x'; the coordinates are"),
        ({"lat": [np.nan], "lon": [1]}, r"point 0 \(lat=nan, lon=1\) has no lat"),
        ({"lat": [1], "lon": [1], "height": [5]}, "column 'height', which is the name of a var"),
        ({"lat": [1, 100], "lon": [1, 1]}, r"point 1 \(lat=100, lon=1\).*87.5 to -87.5"),
    ],
    ids=str,
)
def test_bad_points(tmp_path, points, message):
    write_archive(tmp_path, ["tas"], [2000])
    with pytest.raises((KeyError, ValueError), match=message):
        slabio.load(tmp_path, points=points)
