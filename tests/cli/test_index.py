import json
import re
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from tests.support import assert_same


@pytest.fixture
def days(tmp_path):
    """Write three netCDF files of two steps each, and give all their values."""
    values = np.arange(6 * 4, dtype="f4").reshape(6, 4)
    for part, number in enumerate((1, 2, 10)):
        steps = slice(2 * part, 2 * part + 2)
        variables = {name: (("time", "x"), values[steps] * k) for name, k in (("u", 1), ("v", 2))}
        xr.Dataset(variables, {"time": np.arange(6.0)[steps]}).to_netcdf(
            tmp_path / f"day{number}.nc", encoding={"u": {"zlib": True}}
        )
    return values


@pytest.mark.parametrize("target", ["all.json", "all.parq"])
def test_another_reader_follows_the_index_of_a_join(cli, days, target):
    out = cli(f"index 'day*.nc' {target} --concat time").out
    assert re.fullmatch(rf"wrote {target}: references to 3 files in [\d.]+ s on 1 rank\n", out)
    with xr.open_dataset(target, engine="kerchunk") as found:
        assert_same(found["u"].values, days)
        assert_same(found["v"].values, 2 * days)
    cli(f"diff 'day*.nc' {target} --concat time")


def test_one_variable_of_a_stack(cli, days):
    cli("index day1.nc day2.nc a.json -v v --stack member --join override")
    names = {key.partition("/")[0] for key in json.loads(Path("a.json").read_text())["refs"]}
    assert "v" in names and "u" not in names
    assert_same(slabio.load("a.json", "v").local, 2 * days[:4].reshape(2, 2, 4))


def test_overwrites_only_when_told(cli, days):
    cli("index day1.nc a.json")
    assert "--overwrite would replace it" in cli("index day2.nc a.json", status=2).err
    cli("diff day1.nc a.json")
    cli("index day2.nc a.json --overwrite")
    cli("diff day2.nc a.json")


def test_what_cannot_be_indexed_is_named_or_skipped(cli, days):
    with netCDF4.Dataset("day1.nc", "a") as file:
        file.createVariable("ragged", file.createVLType("i4", "list"), "time")[0] = np.ones(3, "i4")
    err = cli("index day1.nc a.json", status=2).err
    assert "ragged" in err and "--unsupported skip" in err and not Path("a.json").exists()
    assert "ragged" in cli("index day1.nc a.json --unsupported skip").err
    assert_same(slabio.load("a.json", "u").local, days[:2])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.nc a.json", "absent.nc: No such file"),
        ("day1.nc a.txt", ".json"),
        ("day1.nc a.json -v w", "no variable 'w'"),
        ("day1.nc day10.nc day2.nc a.json --concat time", "quote the pattern"),
    ],
)
def test_errors_write_nothing(cli, days, line, message):
    assert message in cli(f"index {line}", status=2).err
    assert len(list(Path().iterdir())) == 3
