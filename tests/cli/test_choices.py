"""Choosing by name, date and place, on an archive with one variable and year in each file."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from slabio.cli.arguments import Wanted, read_points
from slabio.cli.plot import Scale, draw, picture_of
from slabio.parallel.comm import Team


@pytest.fixture
def archive(tmp_path):
    """Write the files, and all.nc, and give what they hold together, with times as numbers."""
    units = {"units": "days since 2000-01-01", "calendar": "360_day"}
    coords = {
        "time": ("time", np.arange(24) * 30.0 + 29, units),
        "lev": ("lev", [1000.0, 850, 500], {"units": "hPa"}),
        "lat": ("lat", [60.0, 45, 30, 15], {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0.0, 360, 60), {"units": "degrees_east"}),
    }
    values = np.arange(24 * 3 * 4 * 6, dtype="f4").reshape(24, 3, 4, 6)
    whole = xr.Dataset({n: (tuple(coords), values + i / 4) for i, n in enumerate("tuv")}, coords)
    whole.to_netcdf(tmp_path / "all.nc")
    for name in whole:
        for year in range(2):
            part = whole[[name]].isel(time=slice(12 * year, 12 * year + 12))
            part.to_netcdf(tmp_path / f"in_{name}_{2000 + year}.nc")
    (tmp_path / "stations.csv").write_text("name,lat,lon\nNorth,59,2\nSouth,29.5,-61\n")
    return whole


def opened(path):
    return xr.load_dataset(path, decode_times=False, engine="zarr" if "zarr" in path else "netcdf4")


def test_a_stretch_and_a_box_of_merged_files(cli, archive):
    sel = "time=2000-06..2001-08,lat=30..,lev=[850,500]"
    cli(f"convert 'in_*' a.nc --concat time -v t -v v --rename t=T --rename lat=y --sel {sel}")
    expected = archive[["t", "v"]].isel(time=slice(5, 20), lat=slice(3), lev=[1, 2])
    xr.testing.assert_equal(opened("a.nc"), expected.rename(t="T", lat="y"))
    cli("convert 'in_*_2000.nc' b.nc -x t -x u --sel lev=850,lon=-60..60 --select time=:2")
    expected = archive[["v"]].isel(time=slice(2), lev=1, lon=[5, 0, 1])
    xr.testing.assert_equal(opened("b.nc"), expected.assign_coords(lon=[-60.0, 0, 60]))
    cli("index 'in_*' i.json --concat time -x u")
    assert "1,728 cells of 1 variable" in cli("diff i.json all.nc -x u -x t").out
    assert "36 cells of 1" in cli("diff i.json all.nc -v t --sel time=2001-02,lat=..30").out


def test_stations(cli, archive):
    cli("convert 'in_t_*' t.csv --concat time -v t --sel lev=850 --points stations.csv")
    head, first, *_ = Path("t.csv").read_text().splitlines()
    assert head.split(",")[1:] == ["North", "South"] and "2000-01-30" in first
    assert list(map(float, first.split(",")[1:])) == [*archive.t.values[0, 1, [0, 2], [0, 5]]]
    assert "point: 2" in cli("info all.nc --points stations.csv").out
    line = "plot all.nc -v t -o a.svg --points stations.csv --select point=1 --sel lev=850"
    assert "point[1] = South, lev = 850 hPa" in cli(line).out


def test_a_file_of_points_as_spreadsheets_save_it(tmp_path):
    text = '\ufeff;id; lat;height;code\r\n0;12;"1.5";3,25;01\r\n\r\n1;13;-2;4;2\r\n;;;;\r\n'
    (path := tmp_path / "p.csv").write_text(text)
    expected = {"id": ["12", "13"], "lat": [1.5, -2], "height": [3.25, 4], "code": ["01", "2"]}
    assert read_points(path) == expected
    for text in (b"", b"lat,lon\n", b"1,2\n3,4\n", b"lat,lat\n1,2\n", b"a,b\n1\n", b"a\n\xff\n"):
        path.write_bytes(text)
        with pytest.raises(ValueError, match=r"p\.csv"):
            read_points(path)


@pytest.mark.parametrize("target", ["all.zarr", "grown.nc"])
def test_an_append_can_be_run_again(cli, archive, target):
    cli(f"convert 'in_*_2000.nc' {target} --append time --duplicates first")
    line = f"convert 'in_*' {target} --concat time --append time"
    assert "--duplicates" in cli(line, status=2).err
    assert "of values" in cli(line, "--duplicates", "first").out
    assert "has all these steps already" in cli(line, "--duplicates", "first").out
    xr.testing.assert_equal(opened(target), archive)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sel time=1990", "2000-01-30"),
        ("--sel height=2", "lev"),
        ("--sel lat=1...5", "FIRST..LAST"),
        ("--sel lat=1,lat=2", "twice"),
        ("--sel 30..60", "NAME=VALUE"),
        ("-v t -v w", "no variable 'w'"),
        ("-x w", "no variable 'w'"),
        ("--rename a --rename t=b", "OLD=NEW"),
        ("--points absent.csv", "absent.csv"),
    ],
)
def test_wrong_choices_write_nothing(cli, archive, options, message):
    assert message in cli(f"convert all.nc a.nc {options}", status=2).err
    assert not Path("a.nc").exists()


def test_info_gives_the_ends_and_the_step_of_coordinates(cli, archive, monkeypatch):
    lines = [line.strip() for line in cli("info 'in_*' --concat time -v t -v u").out.splitlines()]
    assert {"2000-01-30 to 2001-12-30 by 1 month", "60 to 15 by -15", "1000 to 500"} <= set(lines)
    monkeypatch.setattr("slabio.views.display._MOST_CELLS", 5)
    variables = json.loads(cli("info all.nc --json -x u --sel lat=20..50").out)["variables"]
    assert variables["lat"]["values"] == {"first": "45", "last": "30", "step": "-15"}
    assert variables["lon"]["values"] == {"first": "0", "last": "300", "step": None}
    assert "values" not in variables["t"] and "u" not in variables


def test_plot_has_dates_in_a_model_calendar(cli, archive):
    assert (
        "2001-02-30, lev = 850 hPa"
        in cli("plot all.nc -v t -o a.svg --sel time=2001-02,lev=850").out
    )
    wanted = Wanted(["all.nc"], "t")
    picture = picture_of(wanted.open(Team()), wanted, {"lev": 0, "lat": 0, "lon": 0}, ())
    labels = draw(picture, Scale()).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels[:2]] == ["2000-01-30", "2000-04-30"]
