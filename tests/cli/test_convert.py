import json
import os
import re
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from parflow.tools.io import read_pfb

import slabio
from tests.support import assert_same


def test_select_cast_and_compress(cli, climate):
    result = cli(
        "convert climate.nc out.h5 --variable tas --select 'time=0:6:2,y=-1,x=[4,0]' "
        "--dtype float64 --chunks time=1 --compression gzip --level 2 --memory 1MiB"
    )
    pattern = r"wrote out.h5: \d+ B of values in [\d.]+ s \(.+B/s\) on 1 rank, .+B on disk\n"
    assert re.fullmatch(pattern, result.out) and not result.err
    with h5py.File("out.h5") as file:
        tas = file["tas"]
        assert_same(tas[...], climate[0:6:2, -1][:, [4, 0]].astype("f8"))
        assert (tas.chunks, tas.compression, tas.compression_opts) == ((1, 2), "gzip", 2)
        assert file["time"][...].tolist() == [0, 20, 40] and "height" not in file


def test_all_variables_keep_their_packing(cli, climate):
    cli("convert climate.nc out.zarr --write zarr_format=2")
    group = zarr.open_group("out.zarr", mode="r")
    assert group.metadata.zarr_format == 2 and group.attrs["title"] == "A small climate"
    assert group["height"].dtype == "i2" and group["height"].attrs["scale_factor"] == 0.5
    cli("convert climate.nc plain.h5 --decode")
    with h5py.File("plain.h5") as file:
        assert file["height"][3, 4] == 19


def test_joins(cli):
    for n in (1, 2, 10):
        np.save(f"f{n}.npy", np.full((2, 3), n))
    assert not cli("convert 'f*.npy' a.nc --stack time --rename n").err
    with netCDF4.Dataset("a.nc") as file:
        assert file["n"].dimensions[0] == "time" and file["n"][:, 0, 0].tolist() == [1, 2, 10]
    assert not cli("convert f2.npy f1.npy f10.npy z.npy --concat 0").err
    for listed in ("f1.npy f10.npy f2.npy", "f10.npy f1.npy f2.npy"):
        assert "quote the pattern" in cli(f"convert {listed} b.npy --concat -1", status=2).err
        assert "quote the pattern" in cli(f"info {listed} --stack time", status=2).err
    cli("convert f1.npy f10.npy f2.npy b.npy --concat -1 --order given")
    again = "convert b.npy f1.npy b.npy --concat 0 --overwrite"
    assert "the target b.npy is among the files" in cli(again, status=2).err
    assert np.load("b.npy")[0, ::3].tolist() == [1, 10, 2]
    assert "pass --concat to join" in cli("convert f1.npy f2.npy c.npy", status=2).err


def test_adding_to_a_file_and_to_a_series(cli, climate):
    cli("convert climate.nc b.nc -v tas")
    cli("convert climate.nc b.nc -v height --add")
    cli("diff climate.nc b.nc")
    slabio.save(np.ones((3, 2, 2)), "old.%d.pfb")
    later = "convert 'old.*.pfb' new.%d.pfb --stack step --select"
    slabio.save(np.ones((1, 2, 2)), "new.7.pfb")
    assert "--overwrite would remove them, and --add would" in cli(later, "step=:2", status=2).err
    cli(later, "step=:2", "--add")
    assert len(list(Path().glob("new.*.pfb"))) == 3
    cli(later, "step=:1", "--overwrite")
    assert sorted(map(str, Path().glob("new.*"))) == ["new.0.pfb", "new.0.pfb.dist"]


def test_pfb(cli, climate):
    cli("convert climate.nc a.pfb -v tas --select time=:3 --topology 2,2,1")
    assert_same(read_pfb("a.pfb"), climate[:3].astype("f8"))
    assert len(Path("a.pfb.dist").read_text().split()) == 4


def test_each_side_has_its_own_options(cli):
    Path("a.csv").write_text("1;2\n3;4\n")
    cli("convert a.csv b.csv --write 'sep=|'")
    cli("convert b.csv c.data --read 'sep=|' --to npy")
    assert Path("b.csv").read_text() == "1|2\n3|4\n"
    assert np.load("c.data").tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("target", ["b.npy", "b.nc", "b.zarr"])
def test_overwrites_only_when_told(cli, target):
    np.save("old.npy", [1])
    np.save("new.npy", [2])
    cli("convert old.npy", target)
    assert "exists; --overwrite would replace it" in cli("convert new.npy", target, status=2).err
    cli("diff old.npy", target)
    cli("convert --overwrite new.npy", target)
    cli("diff new.npy", target)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.nc b.h5", "absent.nc: No such file or directory"),
        ("climate.nc b.what", "pass --to"),
        ("climate.nc no/b.h5", "there is no folder"),
        ("climate.nc b.h5 -v tos", "has no variable 'tos'; it has"),
        ("climate.nc b.npy", "several variables"),
        ("climate.nc b.h5 --select level=0", "no dimension 'level'"),
        ("climate.nc b.h5 --select time=6", "index 6 is out of range"),
        ("climate.nc b.h5 --select time=2000:2002", "no cells along 'time'; it takes the numbers"),
        ("climate.nc b.h5 -v tas --select :,:,-1:2", "no cells along 'x'"),
        ("climate.nc b.h5 -v tas --select y=[]", "no cells along 'y'"),
        ("climate.nc b.h5 --write shuffle=0 --write shuffle=1", "'shuffle' is given twice"),
        ("climate.nc b.pfb --topology 1,1,1 --write topology=2,1,1", "'topology' is given twice"),
        ("climate.nc b.h5 --variables tas:level=1 --variables tas:level=2", "given twice"),
        ("climate.nc b.h5 --decode --no-decode", "only once"),
        ("climate.nc b.h5 --keepbits 3 --max-error 1", "only one of --keepbits and --max-error"),
        ("climate.nc b.h5 --overwrite --add", "does not go with --add"),
        ("climate.nc b.h5 --select time=a", "'--select': 'a' is not an index"),
        ("climate.nc b.h5 --dtype real", "'real'"),
        ("climate.nc b.h5 -v tas --dtype uint8", "cannot cast to uint8"),
        ("climate.nc b.h5 --compression zip", "must be one of gzip"),
        ("climate.nc b.h5 --chunks 0", "positive lengths"),
        ("climate.nc b.h5 --memory lots", "256MiB"),
        ("climate.nc b.h5 --topology 1,1,1", "hdf5 has no option 'topology'"),
        ("climate.nc b.h5 --write shuffle", "not KEY=VALUE"),
        ("climate.nc b.h5 --colour", "see slabio convert --help"),
        ("climate.nc", "Missing argument"),
    ],
)
def test_errors_are_one_line_and_write_nothing(cli, climate, line, message):
    result = cli(f"convert {line}", status=2)
    assert message in result.err and not result.out
    assert [path.name for path in Path().iterdir()] == ["climate.nc"]


def test_lossy_options_and_their_summary(cli):
    values = np.random.default_rng(0).normal(280, 10, (200, 200))
    slabio.save({"a": values, "b": values, "c": values}, "in.nc", fill_value=1e20)
    result = cli(
        "convert in.nc out.nc --compression gzip --keepbits 12 --variables b:pack=int16,0.5,280 "
        "--variables c:max-error=0.01 --variables c:chunks=50,50"
    )
    with netCDF4.Dataset("out.nc") as file:
        errors = [np.abs(file[name][:] - values).max() for name in "abc"]
        assert file["b"].dtype == "i2" and file["c"].chunking() == [50, 50]
    assert errors == pytest.approx([2**-5, 0.25, 2**-7], rel=0.01)
    ratio = 3 * values.nbytes / os.path.getsize("out.nc")
    assert f"largest error {errors[1]:.3g} in b, size ratio {ratio:.2f}," in result.out
    assert "NAME:KEY=VALUE" in cli("convert in.nc new.nc --variables keepbits=3", status=2).err


def test_default_fill_values_are_missing(cli):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createVariable("v", "f4", [file.createDimension("x", 3)])[:2] = [1, 3]
    (stats,) = (
        variable["stats"]
        for variable in json.loads(cli("info in.nc --stats --json").out)["variables"].values()
    )
    assert (stats["mean"], stats["missing"]) == (2, 1)
    cli("convert in.nc out.npy --mask")
    np.testing.assert_array_equal(np.load("out.npy"), [1, 3, np.nan])


def test_a_classic_netcdf_format(cli, climate):
    cli("convert climate.nc out.nc --variable tas --netcdf-format cdf2")
    with netCDF4.Dataset("out.nc") as file:
        assert file.data_model == "NETCDF3_64BIT_OFFSET"
        assert_same(file["tas"][:].filled(np.nan), climate)


def test_an_unknown_extension_that_the_source_has_too_stands_for_its_format(cli, climate):
    os.rename("climate.nc", "mesh.exo")
    assert ": 0 B" not in cli("convert mesh.exo copy.exo").out
    cli("diff mesh.exo copy.exo --attrs")
    assert "--to" in cli("convert mesh.exo copy.mnc", status=2).err
