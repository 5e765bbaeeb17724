import json

import h5py
import numpy as np
import pytest

import slabio
from slabio.cli import cells


def report(cli, line, *more):
    return json.loads(cli(f"info --json {line}", *more).out, parse_constant=pytest.fail)


def test_text(cli, climate):
    lines = [" ".join(line.split()) for line in cli("info climate.nc --stats").out.splitlines()]
    assert lines[0] == "climate.nc: netcdf"
    assert "tas (time: 6 unlimited, y: 4, x: 5) float32 480 B chunks 2x4x5, gzip" in lines
    assert "min 1, mean 10, max 19, 1 of 20 cells missing" in lines
    assert {"units: K", "title: A small climate", "coordinates"} <= set(lines)


def test_json(cli, climate):
    found = report(cli, "climate.nc --stats")
    tas = found["variables"]["tas"]
    assert found["attrs"] == {"title": "A small climate"}
    assert (tas["shape"], tas["dims"], tas["dtype"]) == ([6, 4, 5], ["time", "y", "x"], "float32")
    assert (tas["chunks"], tas["compression"], tas["attrs"]["units"]) == ([2, 4, 5], "gzip", "K")
    assert found["variables"]["height"]["dtype"] == "int16"
    mean = pytest.approx(np.nanmean(climate, dtype="f8"))
    assert tas["stats"] == {"min": 0, "mean": mean, "max": 119, "missing": 1}
    assert list(report(cli, "climate.nc -v height")["variables"]) == ["height", "y", "x"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2**63 - 1, 2**63 - 3], [2**63 - 3, 2.0**63, 2**63 - 1, 0]),
        ([1.5e308, 1.5e308], [1.5e308, 1.5e308, 1.5e308, 0]),
        ([np.inf, 1, np.nan], [1, "inf", "inf", 1]),
        ([np.nan], [None, None, None, 1]),
        ([], [None, None, None, 0]),
        ([True, False], [False, 0.5, True, 0]),
        ([-7, 3, 5], [3, 4, 5, 1]),
        (2.5, [2.5, 2.5, 2.5, 0]),
    ],
)
def test_stats_at_the_limits(cli, values, expected):
    np.save("a.npy", values)
    stats = report(cli, "a.npy --stats --missing -7")["variables"]["data"]["stats"]
    assert list(stats.values()) == expected


def test_stats_are_streamed(cli, monkeypatch):
    values = np.random.default_rng(0).normal(size=(40, 50, 60))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(7, 9, 11))
    sizes, read = [], cells.read
    monkeypatch.setattr(cells, "TILE_BYTES", 2**15)
    monkeypatch.setattr(cells, "read", lambda *a: sizes.append((t := read(*a)).nbytes) or t)
    stats = report(cli, "a.h5 --stats")["variables"]["a"]["stats"]
    assert list(stats.values()) == [values.min(), pytest.approx(values.mean()), values.max(), 0]
    assert sum(sizes) == values.nbytes and max(sizes) <= 2**15


def test_pfb_topology_and_inactive_cells(cli):
    values = np.ones((2, 4, 6))
    values[0, 0, :2] = np.finfo("f4").min, -9999
    slabio.save(values, "a.pfb", topology=(3, 2, 1))
    found = report(cli, "a.pfb --stats")
    assert found["details"]["topology"] == [3, 2, 1]
    assert found["variables"]["data"]["stats"] == {"min": 1, "mean": 1, "max": 1, "missing": 2}
    assert "topology: [3, 2, 1]" in cli("info a.pfb").out


def test_cache_nodes(cli):
    with slabio.Cache("study.h5", "wing/aero") as cache:
        for x in range(3):
            cache.store({"x": x}, {"y": 2 * x})
    assert report(cli, "study.h5")["nodes"] == {"wing/aero": 3}
    assert "wing/aero  3 entries" in cli("info study.h5").out


def test_text_from_files_stays_text(cli):
    name, value = "[red]t\x1b[2J[/red]", "\x1b]0;title\x07 :smile: \x9b1m\nfake: line \u202e °C"
    with h5py.File("a.h5", "w") as file:
        file.create_dataset(name.replace("/", "|"), data=[1]).attrs["[b]note"] = value
    out = cli("info a.h5").out
    assert r"[red]t\x1b[2J[|red]" in out
    assert r"[b]note: \x1b]0;title\x07 :smile: \x9b1m\nfake: line \u202e °C" in out
    assert r"[red]t\x1b[2J" in cli("info a.h5 -v other", status=2).err
    assert cli("info a.h5 --json").out.isascii()
    (variable,) = report(cli, "a.h5")["variables"].values()
    assert variable["attrs"] == {"[b]note": value}


@pytest.mark.sweep
def test_every_real_file(cli, data):
    paths = [p for p in sorted((data / "corpus").iterdir()) if p.suffix != ".tsv"]
    for path in [*paths, data / "parflow/run-2x2x1/LW.out.pfmetadata"]:
        names = list(report(cli, "--stats", path)["variables"])
        assert names == list(slabio.open(path))
        out = cli("info --stats", path).out
        assert all(name in out for name in names)
        assert "no difference" in cli("diff", path, path).out
