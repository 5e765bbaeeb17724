"""xarray's ``encoding`` carries chunks and compression out of a file and into the next."""

import pytest
import xarray as xr

import slabio
from tests.verbs.copy_facts import netcdf_facts
from tests.verbs.copy_sources import write_netcdf

pytestmark = pytest.mark.filterwarnings("ignore:.*is left out:UserWarning")


def test_the_engine_fills_the_encoding_as_xarrays_own_do(tmp_path):
    write_netcdf(tmp_path / "a.nc", "NETCDF4_CLASSIC")
    slabio.convert(tmp_path / "a.nc", tmp_path / "a.zarr", "field", shards={"time": 4})
    for name in ("a.nc", "a.zarr"):
        with xr.open_dataset(tmp_path / name) as stock:
            ours = xr.open_dataset(tmp_path / name, engine="slabio").field.encoding
            expected = {
                k: v for k, v in stock.field.encoding.items() if k not in ("source", "_FillValue")
            }
            # Some releases of xarray prefer a Zarr array's shards, and others its chunks.
            expected["preferred_chunks"] = {"time": 2, "y": 10, "x": 40}
            assert {key: ours.get(key) for key in expected} == expected
    xr.open_dataset(tmp_path / "a.nc", engine="slabio").to_netcdf(tmp_path / "b.nc")
    old, new = netcdf_facts(tmp_path / "a.nc"), netcdf_facts(tmp_path / "b.nc")
    assert new["/field", "storage"] == old["/field", "storage"]


@pytest.mark.parametrize("source", ["a.nc", "a.zarr"])
@pytest.mark.parametrize("target", ["b.nc", "b.zarr"])
def test_save_follows_the_encoding_unless_told_otherwise(tmp_path, source, target):
    write_netcdf(tmp_path / "a.nc")
    slabio.convert(tmp_path / "a.nc", tmp_path / "a.zarr", "field", shuffle=False)

    def saved(data, **options):
        slabio.save(data, tmp_path / target, mode="w", **options)
        with slabio.open(tmp_path / target) as result:
            return result["field"].chunks, result["field"].compression

    with xr.open_dataset(tmp_path / source) as dataset:
        field = dataset.field
        assert saved(dataset[["field"]], shuffle=False) == ((2, 10, 40), "gzip")
        assert saved(field.isel(time=0, x=slice(20)).T, compression="zstd") == ((20, 10), "zstd")
        assert saved(field, chunks=(1, 30, 40), compression="none") == ((1, 30, 40), None)
