"""Each choice from an archive, through each kind of source and each interface, against xarray."""

import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.cli import main
from tests.loading.archive import DATES, by_xarray, write_archive

STATIONS = {"lat": [59.9, -33.9, 60.1], "lon": [10.8, 151.2, -5.0], "name": ["Oslo", "Sydney", "X"]}
EUROPE = {"time": slice("2000-06", "2001-08"), "lat": slice(30, 60), "lon": slice(-10, 40)}


def europe(array):
    array = array.assign_coords(lon=(array["lon"] + 180) % 360 - 180).sortby("lon")
    return array.sel({**EUROPE, "lat": slice(60, 30)})


def stations(array):
    at = {key: xr.DataArray(STATIONS[key], dims="point") for key in ("lat", "lon")}
    at["lon"] %= 360
    return array.sel(time="2001").sel(at, method="nearest")


# The library's options, the command's flags, the same in xarray, and the data variables left.
JOBS = {
    "box": (
        {"sel": EUROPE},
        ["--sel", "time=2000-06..2001-08,lat=30..60,lon=-10..40"],
        europe,
        {"tas", "pr"},
    ),
    "stations": (
        {"sel": {"time": "2001"}, "points": STATIONS, "drop": "pr"},
        ["--sel", "time=2001", "--points", "stations.csv", "-x", "pr"],
        stations,
        {"tas"},
    ),
    "level": (
        {"sel": {"lev": 850, "time": "2001-02-16 00:00:00"}, "name": ["t*"]},
        ["--sel", "lev=850,time=2001-02-16 00:00:00", "-v", "t*", "-v", "tas"],
        lambda array: array.sel(lev=850).isel(time=13),
        {"tas"},
    ),
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    write_archive(folder, chunks=(6, 3, 18, 24))
    slabio.convert(f"{folder}/*_*.nc", folder / "one.nc", concat="time")
    slabio.convert(f"{folder}/*_*.nc", folder / "one.zarr", concat="time")
    slabio.index(f"{folder}/*_*.nc", folder / "all.json", concat="time")
    return folder, {name: by_xarray(folder, name) for name in ("tas", "pr")}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", ["one.nc", "one.zarr", "*_*.nc", "all.json"])
@pytest.mark.parametrize("place", ["local", pytest.param("S3", marks=pytest.mark.sweep)])
def test_every_interface_gives_the_same(archive, request, monkeypatch, tmp_path, place, name, job):
    (folder, arrays), (options, flags, by_hand, left) = archive, JOBS[job]
    source = f"{folder}/{name}"
    if place == "S3":
        bucket = request.getfixturevalue("bucket")
        client, source = bucket.client(), bucket.url(name)
        for path in (path for path in folder.rglob("*") if path.is_file()):
            client.put(str(path.relative_to(folder)), path.read_bytes())
    if "*" in name:
        options, flags = {**options, "concat": "time"}, [*flags, "--concat", "time"]
    monkeypatch.chdir(tmp_path)
    rows = [STATIONS, *zip(*STATIONS.values(), strict=True)]
    (tmp_path / "stations.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))

    slabio.convert(source, "library.nc", **options)
    assert main(["convert", source, "command.zarr", *flags]) == 0
    for found in (
        xr.load_dataset("library.nc", engine="netcdf4", decode_times=DATES),
        xr.load_dataset("command.zarr", engine="zarr", decode_times=DATES),
        xr.load_dataset(source, engine="slabio", decode_times=DATES, **options),
        slabio.open(source, **options).to_xarray(decode_times=DATES, chunks={}),
    ):
        assert set(found.data_vars) - {"time_bnds", "lon_bnds"} == left
        for variable in left:
            expected = by_hand(arrays[variable])
            xr.testing.assert_equal(found[variable].drop_vars("name", errors="ignore"), expected)
            assert found[variable].attrs == expected.attrs
    cells = {key: value for key, value in options.items() if key not in ("name", "drop")}
    assert np.array_equal(slabio.load(source, "tas", **cells).local, by_hand(arrays["tas"]))
