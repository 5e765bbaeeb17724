"""Regions, appends and further variables in classic netCDF files."""

import subprocess
import sys

import netCDF4
import numpy as np
import pytest

import slabio
from slabio.file_formats.netcdf import classic_writer
from tests.file_formats.netcdf.support import (
    RECORDS,
    VERSIONS,
    assert_reads_as_netcdf4,
    steps_of,
    write,
)
from tests.support import ROOT, assert_same, on_root, sample


def steps(names, start, stop):
    return {
        name: slabio.distribute(steps_of(name, stop)[start:], -1, dims=("t", *RECORDS[name][1]))
        for name in names
    }


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.collective), 2, 5])
@pytest.mark.parametrize("names", [tuple(RECORDS), ("flag",)])
def test_appends_in_place_give_the_bytes_of_netcdf4(folder, version, names):
    path = on_root(lambda: write(folder / "ours.nc", version, 0, names))
    inode = path.stat().st_ino
    for start, stop in [(0, 1), (1, 4), (4, 4), (4, 8)]:
        slabio.save(steps(names, start, stop), path, append="t", attrs={"title": "tëst"})
    expected = on_root(lambda: write(folder / "theirs.nc", version, 8, names).read_bytes())
    assert path.read_bytes() == expected
    assert path.stat().st_ino == inode


@pytest.mark.collective
def test_a_region_leaves_the_neighbours_in_its_records(folder):
    ours, theirs = (on_root(lambda n=n: write(folder / n)) for n in ("ours.nc", "theirs.nc"))
    values = sample((2, 3, 2), "i2")
    slabio.save(slabio.distribute(values, 1), ours, "u", region={"t": [3, 1], "x": slice(1, 5, 3)})

    def check():
        with netCDF4.Dataset(theirs, "a") as file:
            file["u"][[3, 1], :, 1::3] = values
        assert ours.read_bytes() == theirs.read_bytes()

    on_root(check)


@pytest.mark.parametrize(
    ("version", "piece"), [(1, 16), pytest.param(2, 200, marks=pytest.mark.collective), (5, 2**22)]
)
@pytest.mark.parametrize("names", [tuple(RECORDS), ("flag",)])
def test_further_variables(folder, monkeypatch, version, names, piece):
    monkeypatch.setattr(classic_writer, "_PIECE", piece)
    path = on_root(lambda: write(folder / "a.nc", version, 7, names))
    attrs = {"units": "K", "count": 3, "range": [0.5, 1.5]}
    new = {
        "w": slabio.distribute(sample((7, 3), "i1"), dims=("t", "y"), attrs=attrs),
        "depth": slabio.distribute(sample((2, 5)), dims=("k", "x"), coords={"k": [0.5, 1.5]}),
    }
    slabio.save(new, path, mode="a", attrs={"history": "more"})

    def check():
        assert_reads_as_netcdf4(path)
        with netCDF4.Dataset(path) as file:
            file.set_auto_maskandscale(False)
            assert (file.data_model, file.title, file.history) == (
                VERSIONS[version],
                "tëst",
                "more",
            )
            assert file.dimensions["t"].isunlimited()
            np.testing.assert_equal(vars(file["w"]), attrs)
            assert (file["level"][:].tolist(), file["k"][:].tolist()) == ([7, 8, 9], [0.5, 1.5])
            assert_same(file["w"][:], sample((7, 3), "i1"))
            assert_same(file["depth"][:], sample((2, 5)))
            for name in names:
                assert_same(file[name][:], steps_of(name, 7))

    on_root(check)


def test_the_first_append_can_bring_the_unlimited_dimension(folder):
    with netCDF4.Dataset(path := folder / "a.nc", "w", format=VERSIONS[1]) as file:
        file.createDimension("x", 3)
    for step in range(3):
        slabio.save(slabio.distribute(np.int16([step] * 3), dims=["x"]), path, "v", append="time")
    with netCDF4.Dataset(path) as file:
        assert file.dimensions["time"].isunlimited()
        assert file["v"][:].tolist() == [[0] * 3, [1] * 3, [2] * 3]


def test_an_append_packs_as_the_variable_says(folder):
    with netCDF4.Dataset(path := folder / "a.nc", "w", format=VERSIONS[1]) as file:
        file.createDimension("t", None)
        file.createVariable("v", "i2", ("t",), fill_value=-1).scale_factor = 0.5
    slabio.save(slabio.distribute([1.5, np.nan], dims=["t"]), path, "v", append="t")
    with netCDF4.Dataset(path) as file:
        assert file["v"][:].tolist() == [1.5, None]


def test_an_append_to_a_streamed_file_counts_its_records(folder):
    data = write(path := folder / "a.nc").read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:])
    slabio.save(steps(RECORDS, 4, 6), path, append="t")
    with netCDF4.Dataset(path) as file:
        assert_same(file["v"][:].data, steps_of("v", 6))


def along(*dims, dtype="f8", **labels):
    shape = [{"t": 4, "y": 3, "x": 5}.get(dim, 2) for dim in dims]
    return slabio.distribute(np.ones(shape, dtype), dims=dims, **labels)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (along("x", dtype="i8"), "n", {}), TypeError, "CDF-1 has no type for int64"),
        (lambda: (along("x"), "g/n", {}), ValueError, "no groups"),
        (lambda: (along("x"), "n ", {}), ValueError, "does not allow the name"),
        (lambda: (along("x"), "n", {"compression": "gzip"}), ValueError, "nor compression"),
        (lambda: (along("x", "t"), "n", {}), ValueError, "which comes first"),
        (lambda: (along("k"), "n", {"unlimited": "k"}), ValueError, "one unlimited dimension"),
        (lambda: (along("x", attrs={"a": ["b", "c"]}), "n", {}), TypeError, "attribute 'a'"),
        (lambda: (along("x", attrs={"a": 2**40}), "n", {}), TypeError, "attribute 'a'"),
        (lambda: (along("t", "x"), "v", {"append": "t"}), ValueError, "must include"),
        (lambda: (along("t", "x"), "v", {}), ValueError, "already has"),
        (lambda: (np.full(3, 1e9), "level", {"region": ...}), ValueError, "int16"),
    ],
)
def test_what_is_refused_leaves_the_file(folder, arguments, error, message):
    before = write(path := folder / "a.nc").read_bytes()
    array, name, options = arguments()
    with pytest.raises(error, match=rf"a\.nc.*{message}"):
        slabio.save(array, path, name, mode="a", **options)
    assert path.read_bytes() == before


def test_a_fixed_dimension_cannot_grow(folder):
    write(path := folder / "a.nc", names=())
    with pytest.raises(ValueError, match=r"cannot grow along 'y'.*only 't' is unlimited"):
        slabio.save(along("y", dtype="i2"), path, "level", append="y")


def test_offsets_beyond_2_gib_are_refused_in_cdf_1(folder):
    with netCDF4.Dataset(path := folder / "a.nc", "w", format=VERSIONS[1]) as file:
        file.set_fill_off()
        file.createDimension("n", 2**28 + 1)
        file.createVariable("large", "f8", ("n",))
    with pytest.raises(ValueError, match="outgrows CDF-1"):
        slabio.save(np.ones(2), path, "v", mode="a")


def test_an_append_that_fails_half_way_is_undone(folder):
    before = write(path := folder / "a.nc").read_bytes()
    bad = slabio.distribute(np.full((2, 5), 1e300), dims=("t", "x"))
    with pytest.raises(ValueError, match="float32"):
        slabio.save(steps(RECORDS, 4, 6) | {"v": bad}, path, append="t")
    assert path.read_bytes() == before


KILLED = """
import os, sys, slabio
from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.undo import AppendLog
from tests.file_formats.netcdf.test_updating import RECORDS, steps
owner, method = {"data": (Stage, "commit"), "count": (AppendLog, "retire")}[sys.argv[2]]
setattr(owner, method, lambda *_, **__: os._exit(9))
slabio.save(steps(RECORDS, 8, 11), sys.argv[1], append="t")
"""


@pytest.mark.parametrize(("written", "seen"), [("data", 4), ("count", 7)])
def test_a_killed_append_never_shows_half_a_record(folder, written, seen):
    path = write(folder / "a.nc")
    assert subprocess.run([sys.executable, "-c", KILLED, path, written], cwd=ROOT).returncode == 9
    with netCDF4.Dataset(path) as file:
        assert_same(
            file["v"][:].data, np.concatenate([steps_of("v", 4), steps_of("v", 11)[8 : 4 + seen]])
        )
    assert slabio.load(path, "v").shape[0] == 4
    slabio.save(steps(RECORDS, 4, 8), path, append="t")
    assert path.read_bytes() == write(folder / "theirs.nc", records=8).read_bytes()
