"""ParFlow's Little Washita run on 2 x 2 x 1 ranks."""

import re

import numpy as np
import pytest
import xarray
from parflow.tools.hydrology import calculate_subsurface_storage

import slabio
from tests.file_formats.pfb.support import expected, read, sha256
from tests.support import ROOT, assert_same, on_root

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SERIES = {"pressure": "press", "saturation": "satur"} | {f"{a}_velocity": f"vel{a}" for a in "xyz"}
CONSTANT = {f"permeability_{axis}": f"perm_{axis}" for axis in "xyz"} | {"dz_multiplier": "dz_mult"}
CONSTANT |= {
    n: n for n in ("porosity", "specific_storage", "slope_x", "slope_y", "mask", "top_zindex")
}
DZ = [2, 2, 2, 2, 2, 0.1]


@pytest.fixture
def run(data):
    return data / "parflow/run-2x2x1/LW.out.pfmetadata"


def check_fields(data, get):
    known = expected(data)
    for name, file in SERIES.items():
        hashes = [known[f"run-2x2x1/LW.out.{file}.0000{n}.pfb"]["sha256"] for n in range(3)]
        assert list(map(sha256, get(name))) == hashes
    for name, file in CONSTANT.items():
        assert sha256(get(name)) == known[f"run-2x2x1/LW.out.{file}.pfb"]["sha256"]


@pytest.mark.collective
def test_every_field_by_name(data, run):
    assert set(slabio.open(run).data_variables) == {*SERIES, *CONSTANT}
    check_fields(data, lambda name: slabio.load(run, name, split=-1).gather())


def test_labels(run):
    dataset = slabio.open(run, decode=False)
    assert dataset["pressure"].dims == ("time", "z", "y", "x")
    assert dataset["slope_x"].dims == ("y", "x")
    assert dataset["x_velocity"].dims == ("time", "z", "y", "x_face")
    assert dataset["z_velocity"].shape == (3, 7, 32, 45)
    units = [dataset[name].attrs["units"] for name in ("pressure", "specific_storage")]
    assert units == ["m", "1/m"]
    assert dataset["pressure"].attrs["_FillValue"] == -3.4028234663852886e38
    assert "_FillValue" not in dataset["mask"].attrs
    coords = {name: coord.values.tolist() for name, coord in dataset["pressure"].coords.items()}
    assert (coords["time"], coords["step"], coords["dz"]) == ([0, 0.01, 0.02], [0, 1, 2], DZ)
    assert coords["z"] == [1, 3, 5, 7, 9, 10.05]
    assert coords["x"] == list(range(500, 45_000, 1000))
    assert dataset["y_face"][...].tolist() == list(range(0, 33_000, 1000))
    assert dataset["z_face"][...].tolist() == [0, 2, 4, 6, 8, 10, 10.1]
    assert_same(dataset["dz"][...], 2 * dataset["dz_multiplier"][:, 7, 9])


def test_inactive_cells_are_missing_in_every_field(data, folder):
    path = data / "parflow/run-inactive/LW.out.pfmetadata"
    inactive = read(path.with_name("LW.out.mask.pfb")) <= 0
    assert inactive.sum() == 50
    with pytest.warns(UserWarning, match="is left out"):
        slabio.convert(path, folder / "run.nc")
        dataset = slabio.open(path)
    with xarray.open_dataset(folder / "run.nc") as converted:
        for name in set(dataset.data_variables) - {"mask"}:
            assert (np.isnan(dataset[name][...]) == inactive).all()
            assert (np.isnan(converted[name].values) == inactive).all()
    assert round(np.nanmean(dataset["porosity"][...]), 3) == 0.4


def test_a_restarted_run_has_the_times_of_its_log(data, folder):
    path = data / "parflow/run-restarted/LW.out.pfmetadata"
    with pytest.warns(UserWarning, match="restart at step 4, so the times of steps 0 to 3 are NaN"):
        coords = slabio.load(path, "pressure", time_units="hours since 2020-10-01").coords
    assert_same(coords["time"].values, np.array([np.nan] * 4 + [4, 5, 6, 7]))
    assert coords["step"].values.tolist() == list(range(8))
    for file in path.parent.iterdir():
        if not re.search(r"\.0000[0-3]\.", file.name):
            (folder / file.name).symlink_to(file)
    alone = slabio.load(folder / path.name, "pressure")
    assert alone.coords["time"].values.tolist() == [4, 5, 6, 7]


def test_a_cut_velocity_field_keeps_its_place(run, folder):
    array = slabio.load(run, "x_velocity", select={"time": 2, "x_face": slice(3, None, 2)})
    slabio.save(array, folder / "velx.%05d.pfb")
    assert slabio.load(folder / "velx.00002.pfb").attrs["origin"] == (3000, 0, 0)


@pytest.mark.collective
def test_the_run_as_cf_netcdf_and_back_to_parflows_bytes(data, run, folder):
    path, units = folder / "run.nc", "hours since 2020-10-01"
    slabio.convert(run, path, time_units=units, compression="gzip", memory="1MiB")

    def check():
        with xarray.open_dataset(path, engine="netcdf4") as dataset:
            assert set(dataset.data_vars) == {*SERIES, *CONSTANT}
            check_fields(data, lambda name: dataset[name].values)
            seconds = (dataset.time.values - np.datetime64("2020-10-01")) / np.timedelta64(1, "s")
            assert seconds.tolist() == [0, 36, 72]
            assert dataset.pressure.dz.values.tolist() == DZ
            assert dataset.attrs["Conventions"].startswith("CF-")

    on_root(check)
    slabio.convert(path, folder / "LW.out.press.%05d.pfb", "pressure", topology=(2, 2, 1))
    written = sorted(folder.glob("LW.out.press.*"))
    assert len(written) == 6
    for file in written:
        assert file.read_bytes() == run.with_name(file.name).read_bytes()


@pytest.mark.parametrize("ranks", [0, 4])
@pytest.mark.sweep
def test_the_example(run, folder, mpi, ranks):
    example, target = ROOT / "examples/parflow_to_netcdf.py", folder / "LW.nc"
    assert (
        "3 steps" in mpi(ranks, example, run, target, "--time-units", "days since 2020-1-1").stdout
    )

    def stored(name):
        return read(run.with_name(f"LW.out.{name}.pfb"))

    with xarray.open_dataset(target, engine="netcdf4") as dataset:
        assert dataset.time.dt.year.values.tolist() == [2020] * 3
        for step in range(3):
            pressure, saturation = (stored(f"{name}.{step:05d}") for name in ("press", "satur"))
            fields = stored("porosity"), pressure, saturation, stored("specific_storage")
            storage = calculate_subsurface_storage(
                *fields, 1000, 1000, np.array(DZ), stored("mask")
            )
            np.testing.assert_allclose(dataset.subsurface_storage[step], storage.sum(), rtol=1e-12)
            np.testing.assert_allclose(dataset.mean_pressure[step], pressure.mean((1, 2)))
            np.testing.assert_allclose(dataset.mean_saturation[step], saturation.mean((1, 2)))
            assert_same(dataset.pressure[step], pressure)


def test_the_examples_of_the_manual_that_need_a_run(run, folder, monkeypatch):
    for file in run.parent.iterdir():
        (folder / file.name).symlink_to(file)
    monkeypatch.chdir(folder)
    names = {"slabio": slabio, "xr": xarray}
    for page in ("parflow.md", "xarray.md"):
        (block,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
        exec(block, names)
    last = read(folder / "LW.out.press.00002.pfb")
    assert_same(read(folder / "restart.00002.pfb"), last)
    assert_same(names["surface"][-1], last[-1])
    assert_same(names["run"].pressure[-1].values, last)
