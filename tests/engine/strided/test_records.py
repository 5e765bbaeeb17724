"""Record variables of classic netCDF that are loaded together, against netCDF4."""

import netCDF4
import numpy as np
import pytest

import slabio
from slabio.engine.source import read
from slabio.engine.strided import records
from slabio.geometry.index import whole
from slabio.loading.catalogs import open_catalog
from slabio.loading.request import Request
from slabio.parallel.comm import Team
from tests.counting import io_counters
from tests.support import on_root

TYPES = ["f4", "i2", "f8", "i1", "i4"] * 4


def write(path, steps):
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", None)
        file.createDimension("x", 3)
        for n, dtype in enumerate(TYPES):
            variable = file.createVariable(f"v{n}", dtype, ("time", "x")[: 1 + n % 2])
            variable[:] = (np.arange(steps * (3 if n % 2 else 1)) % 97 + n).reshape(steps, -1)
        file["v1"].scale_factor = 0.5
        file.createVariable("fixed", "f4", ("x",))[:] = [1, 2, 3]


def expected(path, key):
    with netCDF4.Dataset(path) as file:
        return {name: v[key] if name != "fixed" else v[:] for name, v in file.variables.items()}


def test_the_file_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_TILE", 10_000)
    write(path := tmp_path / "a.nc", 1000)
    request = Request.of(path, None, None, True, None, None, None, {})
    variables = open_catalog(Team(), request, follow=True).variables
    with io_counters() as counted:
        reads = [(source, whole(source.schema.shape)) for source in variables.values()]
        found = [read(source) for source in records.fetched_together(reads)]
    assert counted["rchar"] < 1.1 * path.stat().st_size
    np.testing.assert_equal(dict(zip(variables, found, strict=True)), expected(path, ...))


def test_values_are_decoded_where_they_were_fetched(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", None)
        for number in range(20):
            variable = file.createVariable(f"v{number}", "f4" if number else "i2", ("time",))
            variable.scale_factor = np.float32(2)
            variable[:] = np.arange(0, 200, 2) * number
    request = Request.of(path, None, None, True, None, None, None, {})
    variables = open_catalog(Team(), request, follow=True).variables.values()
    packed, *sources = records.fetched_together([(v, (range(100),)) for v in variables])
    assert records.fetched_array(packed) is None
    for number, source in enumerate(sources, 1):
        source.read((range(100),), out := records.fetched_array(source))
        assert out.tolist() == list(range(0, 200 * number, 2 * number))


@pytest.mark.collective
@pytest.mark.parametrize("key", [np.s_[:], np.s_[5:40], np.s_[::-3], np.s_[3:3], [7, 2, 30]])
@pytest.mark.parametrize("split", ["time", "x", None])
def test_any_selection_and_split(folder, key, split):
    on_root(lambda: write(folder / "a.nc", 50))
    arrays = slabio.open(folder / "a.nc").load(split=split, select={"time": key})
    found = {name: array.gather() for name, array in arrays.items()}
    np.testing.assert_equal(found, expected(folder / "a.nc", key))


def test_a_file_that_has_grown_gives_the_steps_that_it_had(tmp_path):
    write(path := tmp_path / "a.nc", 50)
    dataset, before = slabio.open(path), expected(path, ...)
    with netCDF4.Dataset(path, "a") as file:
        file["v0"][50] = 1
    np.testing.assert_equal({name: a.local for name, a in dataset.load().items()}, before)
