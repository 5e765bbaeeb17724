"""``sel=``, against xarray and CDO."""

import datetime
import shutil
import subprocess

import cftime
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.cf.dates import span_of
from tests.counting import io_counters
from tests.loading.archive import DATES, by_xarray, write_archive
from tests.support import assert_same, on_root

S = slice


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    write_archive(folder := tmp_path_factory.mktemp("archive"))
    return folder


def line(path, name, values, **attrs):
    """Save the cells' numbers along a coordinate, and return a function that selects by it."""
    xr.Dataset({"n": (name, np.arange(len(values)))}, {name: (name, values, attrs)}).to_netcdf(path)

    def chosen(wanted):
        part = slabio.load(path, "n", sel={name: wanted}, split=None)
        return part.local.tolist(), part.coords[name].values.tolist()

    return chosen


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"time": S("2000-06", "2001-08")}, None),
        ({"time": S("2001-08", "2000-06")}, {"time": S("2000-06", "2001-08")}),
        ({"time": "2001"}, None),
        ({"time": "2000-12"}, None),
        ({"time": S(None, "2000-02-30")}, None),
        ({"time": S("2001-03-16", None, 2)}, None),
        ({"time": cftime.Datetime360Day(2001, 2, 16)}, None),
        ({"time": np.datetime64("2001-02")}, {"time": "2001-02"}),
        ({"time": datetime.datetime(2001, 2, 20)}, {"time": cftime.Datetime360Day(2001, 2, 16)}),
        ({"lat": S(32.5, 57.5)}, {"lat": S(57.5, 32.5)}),
        ({"lat": S(70, np.inf), "lev": xr.DataArray(500)}, {"lat": S(None, 70), "lev": 500}),
        ({"lat": S(60, 30), "lon": S(15, 90)}, None),
        ({"lev": 860, "height": 2}, {"lev": 850}),
        ({"lev": ["500", 990]}, {"lev": [500, 1000]}),
        ({"lon": -8, "lat": 90}, {"lon": 352.5, "lat": 87.5}),
    ],
    ids=str,
)
def test_a_join_gives_what_xarray_gives(archive, ours, theirs):
    expected = by_xarray(archive).sel(theirs or ours)
    found = slabio.load(archive, "tas", concat="time", sel=ours)
    assert found.dims == expected.dims
    assert_same(found.gather(), expected.values)
    assert_same(found.coords["lat"].values, expected["lat"].values)


def test_every_route_chooses_alike(archive, tmp_path):
    sel = {"time": S("2000-11", "2001-02"), "lev": 850, "lat": S(30, 60)}
    expected = by_xarray(archive).sel(sel | {"lat": S(60, 30)}).values
    whole = slabio.open(archive, concat="time")
    slabio.index(archive, tmp_path / "all.json", concat="time")
    slabio.convert(archive, tmp_path / "part.nc", concat="time", sel=sel)
    slabio.convert(whole["tas"], tmp_path / "part.zarr", sel=sel)
    for found in [
        slabio.open(archive, concat="time", sel=sel)["tas"][...],
        whole["tas"].read(sel=sel),
        whole["tas"].load(sel=sel).local,
        whole.load(sel=sel)["tas"].local,
        np.concatenate([block.local for block in whole["tas"].stream("time", sel=sel)]),
        slabio.load(tmp_path / "all.json", "tas", sel=sel).local,
        slabio.Layout(expected.shape, (S(0, 4), S(0, 6), S(0, 48))).load(
            archive, "tas", concat="time", sel=sel
        ),
        xr.open_dataset(archive, engine="slabio", concat="time", sel=sel)["tas"].values,
        xr.load_dataset(tmp_path / "part.nc")["tas"].values,
        slabio.load(tmp_path / "part.zarr", "tas").local,
    ]:
        assert_same(found, expected)
    later = slabio.load(archive, "tas", concat="time", sel=sel, select={"time": -1})
    assert_same(later.local, expected[-1])


def test_a_url(tmp_path, web):
    write_archive(tmp_path, ["tas"], [2000])
    found = slabio.load(f"{web.url}/tas_2000.nc", sel={"time": "2000-03", "lev": 500})
    assert_same(found.local, by_xarray(tmp_path).values[2:3, 2])


def test_only_the_chunks_that_are_touched_are_read(tmp_path):
    write_archive(tmp_path, ["tas"])
    expected = by_xarray(tmp_path).values[14:15, :, 6:12][..., [47, 0, 1, 2, 3, 4, 5]]
    needed, spoiled = {(2, lev, 0, lon) for lev in range(3) for lon in (0, 36)}, 0
    for path in tmp_path.iterdir():
        with h5py.File(path, "r+") as file:
            for chunk in list(map(file["tas"].id.get_chunk_info, range(432))):
                if "2000" in path.name or chunk.chunk_offset not in needed:
                    file["tas"].id.write_direct_chunk(chunk.chunk_offset, bytes(chunk.size))
                    spoiled += 1
    assert spoiled == 2 * 432 - 6
    sel = {"time": "2001-03", "lat": S(30, 60), "lon": S(-10, 40)}
    variable = slabio.open(tmp_path, concat="time", sel=sel, cache=0)["tas"]
    assert_same(variable[...], expected)
    with io_counters() as counted:
        variable[...]
    assert counted["rchar"] < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("lon", "wanted", "cells", "values"),
    [
        ([0, 90, 180, 270], S(-100, 100), [3, 0, 1], [-90, 0, 90]),
        ([0, 90, 180, 270, 360], S(-90, 90), [3, 0, 1], [-90, 0, 90]),
        ([0, 90, 180, 270, 360], S(0, 360), [0, 1, 2, 3, 4], [0, 90, 180, 270, 360]),
        ([0, 90, 180, 270], S(-180, 180), [2, 3, 0, 1], [-180, -90, 0, 90]),
        ([0, 90, 180, 270], S(260, 10), [3, 0], [-90, 0]),
        ([-180, -90, 0, 90], S(80, -80), [3, 0, 1], [90, 180, 270]),
        ([270, 180, 90, 0], S(-100, 100), [2, 3, 0], [90, 0, -90]),
        ([170, 175, -180, -175], S(175, 185), [1, 2, 3], [175, 180, 185]),
        ([0, 10, 20, 30], S(20, 10), [1, 2], [10, 20]),
        ([0, 90, 180, 270], [350, -100], [0, 3], [0, 270]),
        ([170, 175, -180, -175], 179, 2, -180),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_longitudes_wrap(tmp_path, lon, wanted, cells, values, dtype):
    chosen = line(tmp_path / "a.nc", "longitude", np.array(lon, dtype), units="degrees_east")
    assert chosen(wanted) == (cells, values)


def test_the_bounds_of_longitudes_wrap_with_them(archive, tmp_path):
    slabio.convert(archive / "tas_2000.nc", tmp_path / "a.nc", "tas", sel={"lon": S(-10, 5)})
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert file["lon_bnds"][:].tolist() == [[-11.25, -3.75], [-3.75, 3.75]]


def test_ends_are_included_despite_rounding(tmp_path):
    assert line(tmp_path / "a.nc", "x", np.float32([0.1, 0.2, 0.3, 0.4]))(S(0.1, 0.3))[0] == [
        0,
        1,
        2,
    ]
    assert line(tmp_path / "b.nc", "x", np.arange(5) * 0.1)(S(0.1, 0.3))[0] == [1, 2, 3]
    hours = line(tmp_path / "c.nc", "time", np.arange(72) / 24, units="days since 1999-12-31")
    assert hours("2000-01-01")[0] == list(range(24, 48))
    assert hours("2000-01-01 07")[0] == [31]
    assert hours("2000-01-01T09:00:00+02:00")[0] == 31
    assert (
        line(tmp_path / "e.nc", "lead", [0, 6, 12], units="hours")(np.timedelta64(360, "m"))[0] == 1
    )
    ticks = 10**18 + np.arange(3)
    assert line(tmp_path / "d.nc", "t", ticks)(10**18 + 1)[0] == 1


def test_text_must_match(tmp_path):
    chosen = line(tmp_path / "a.nc", "city", np.array(["Oslo", "Zürich", "Rome"], object))
    assert chosen(["Rome", "Zürich"])[0] == [2, 1]
    assert chosen(S("Zürich", None))[0] == [1, 2]
    with pytest.raises(ValueError, match=r"no cell is called 'Bern'.*'Oslo', 'Zürich', 'Rome'"):
        chosen("Bern")


def test_each_group_has_its_own_coordinates(tmp_path):
    for group, x in (("a", [1, 2, 3]), ("b", [2, 3, 4])):
        xr.Dataset({"v": ("x", x)}, {"x": x}).to_netcdf(tmp_path / "a.nc", "a", group=group)
    dataset = slabio.open(tmp_path / "a.nc", sel={"x": 2})
    assert (dataset["a/v"][...], dataset["b/v"][...]) == (2, 2)


def test_a_dataset_without_dimension_names_is_not_cut_by_chance(tmp_path):
    slabio.save({"lat": np.arange(3.0), "t": np.ones((3, 3))}, tmp_path / "a.h5")
    with pytest.raises(KeyError, match="no coordinate 'lat'"):
        slabio.load(tmp_path / "a.h5", "t", sel={"lat": 1})


@pytest.mark.parametrize(
    ("sel", "message"),
    [
        ({"time": "1999"}, "no cell lies in '1999'; 'time' runs from 2000-01-16 to 2001-12-16"),
        ({"time": "2000-01-31"}, "'2000-01-31' is no date of the 360_day calendar"),
        ({"time": "June"}, "'June' is not a date"),
        ({"lev": 100}, "no cell is near 100; 'lev' runs from 1000 to 500"),
        ({"lev": float("nan")}, "nan is not a number"),
        ({"lev": []}, "a flat list"),
        ({"lat": S(88, 90)}, "runs from 87.5 to -87.5 by -5"),
        ({"height": 10}, "'height' is 2"),
        ({"level": 850}, "no coordinate 'level'; the coordinates are .*lev"),
    ],
    ids=str,
)
def test_errors_say_what_there_is_and_nothing_is_written(archive, tmp_path, sel, message):
    with pytest.raises((KeyError, ValueError), match=message):
        slabio.convert(archive, tmp_path / "a.nc", concat="time", sel=sel)
    assert not list(tmp_path.iterdir())


@pytest.mark.collective
def test_ranks_agree(folder, comm):
    on_root(lambda: write_archive(folder, ["tas"]))
    found = slabio.load(folder, concat="time", split="lon", sel={"lon": S(-10, 40), "lev": 500})
    assert_same(found.gather(), by_xarray(folder).values[:, 2][..., [47, 0, 1, 2, 3, 4, 5]])
    with pytest.raises(ValueError, match="no cell lies"):
        slabio.load(folder, concat="time", sel={"time": "1990"})
    if comm.size > 1:
        with pytest.raises(ValueError, match="disagree on sel"):
            slabio.load(folder, concat="time", sel={"lev": 500 + comm.rank})


@pytest.mark.skipif(not shutil.which("cdo"), reason="CDO is not installed")
@pytest.mark.parametrize(
    ("path", "name", "operators", "sel"),
    [
        (
            "samples/fields/vinth2p.nc",
            "T",
            "-sellonlatbox,-10,40,30,60",
            {"lon": S(-10, 40), "lat": S(30, 60)},
        ),
        (
            "data/corpus/rotPole_landAreaFraction.nc",
            "sftls",
            "-sellonlatbox,0,20,45,55",
            {"lon": S(0, 20), "lat": S(45, 55)},
        ),
        (
            "samples/fields/tos_ocean_bipolar_grid.nc",
            "tos",
            "-sellonlatbox,-60,-20,0,30",
            {"lon": S(-60, -20), "lat": S(0, 30)},
        ),
    ],
)
def test_real_files_against_cdo(data, tmp_path, path, name, operators, sel):
    theirs, ours = tmp_path / "cdo.nc", tmp_path / "ours.nc"
    subprocess.run(["cdo", "-s", operators, data.parent / path, theirs], check=True, timeout=60)
    slabio.convert(data.parent / path, ours, sel=sel)
    with netCDF4.Dataset(theirs) as a, netCDF4.Dataset(ours) as b:
        assert_same(b[name][:].filled(0), a[name][:].filled(0))
        assert np.allclose(a["lat"][:], b["lat"][:])
        assert np.allclose(a["lon"][:] % 360, b["lon"][:] % 360)


def test_a_box_wraps_round_the_edge_of_a_real_ocean_grid(data, tmp_path):
    """The edge lies near 165 degrees east, and the first and last columns repeat inner ones."""
    path = data.parent / "samples/fields/tos_ocean_bipolar_grid.nc"
    slabio.convert(path, tmp_path / "a.nc", sel={"lon": S(145, -175), "lat": S(-30, 10)})
    grid, found = xr.load_dataset(path).isel(x=S(1, -1)), xr.load_dataset(tmp_path / "a.nc")
    grid = grid.roll(x=100, roll_coords=True)
    is_inside = (abs(grid["lon"] - 165) <= 20) & (abs(grid["lat"] + 10) <= 20)
    box = [S(at.min(), at.max() + 1) for at in np.nonzero(is_inside.values)]
    assert found.sizes["x"] < 30 and (found["lon"].diff("x") > 0).all()
    assert_same(found["tos"].values[0], grid["tos"].values[0][tuple(box)])


@pytest.mark.parametrize(("step", "cells"), [(30, [10, 11, 0, 1]), (15, list(range(12)))])
def test_only_a_grid_that_circles_the_globe_wraps(tmp_path, step, cells):
    """The regional grid is bent, so that both its ends reach into the range."""
    lat = np.array([[0.0] * 2 + [50.0] * 8 + [0.0] * 2] * 2)
    coords = {"lat": (("y", "x"), lat), "lon": (("y", "x"), 0 * lat + step * np.arange(12))}
    field = slabio.distribute(np.tile(np.arange(12), (2, 1)), dims=("y", "x"), coords=coords)
    slabio.save(field, path := tmp_path / "a.nc", "v")
    found = slabio.load(path, sel={"lat": S(-5, 5), "lon": S(-180, 180)})
    assert found.local[0].tolist() == cells


@pytest.mark.parametrize(
    ("file", "name", "sel"),
    [
        ("atm.20C.hourly6-1990-1995-TS.nc", "TS", {"time": S("1992-02", "1993-03-01")}),
        ("cmip5_tas_global_mon.nc", "tas", {"time": S("1950", "1999"), "scen": "rcp45"}),
    ],
)
def test_real_files_against_xarray(data, file, name, sel):
    path = data.parent / "samples/fields" / file
    with xr.open_dataset(path, decode_times=DATES) as expected:
        assert_same(slabio.load(path, name, sel=sel).local, expected[name].sel(sel).values)


@pytest.mark.parametrize(
    ("values", "attrs", "text"),
    [
        (
            np.arange(5) / 4,
            {"units": "days since 1-1-1", "calendar": "noleap"},
            "0001-01-01 to 0001-01-02 by 6 hours",
        ),
        (
            [0, 365, 730, 1095],
            {"units": "days since 2000-1-1", "calendar": "noleap"},
            "2000-01-01 to 2003-01-01 by 1 year",
        ),
        ([0, 1, 5], {"units": "months since 2000-1-1"}, "0 to 5"),
        (
            np.array(["2000-01", "2000-02", "2000-03"], "M8[M]"),
            {},
            "2000-01-01 to 2000-03-01 by 1 month",
        ),
        (np.float32([0.1, 0.2, 0.3]), {}, "0.1 to 0.3 by 0.1"),
        ([[3.0, np.nan], [1, 2]], {}, "1 to 3"),
        ([0, 1, 1e36], {"units": "days since 2000-1-1"}, "0 to 1e+36"),
    ],
)
def test_spans(values, attrs, text):
    assert str(span_of(np.asarray(values), attrs)) == text


def test_stations_are_chosen_by_names_that_are_stored_as_characters(tmp_path):
    flows = xr.DataArray([1.0, 2.0], {"name": ("station", ["Oslo", "Bergen"])}, "station", "q")
    flows.to_netcdf(path := tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    assert slabio.load(path, sel={"name": "Bergen"}).local == 2
