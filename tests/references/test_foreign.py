"""References that kerchunk and VirtualiZarr wrote, and some made by hand."""

import base64
import json
import pickle
import shutil

import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from slabio import FormatError
from tests.references.support import FORMS, GZIP, with_netcdf4, write_month
from tests.support import assert_holds, assert_same, on_root, sample

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ["T", "U", "time_bnds", "lat", "crs"]


def write_series(folder, **storage):
    """The peers join times by their numbers, so all files count them from the same day."""
    return [write_month(folder / f"m{n}.nc", 2 * n, epoch=0, **storage) for n in range(3)]


def by_kerchunk(paths, target, record_size=5):
    from kerchunk.combine import MultiZarrToZarr
    from kerchunk.df import refs_to_dataframe
    from kerchunk.hdf import SingleHdf5ToZarr

    singles = [SingleHdf5ToZarr(path, inline_threshold=20).translate() for path in paths]
    fixed = ["x", "lat", "crs"]
    joined = MultiZarrToZarr(
        singles, concat_dims=["time"], identical_dims=fixed, inline_threshold=20
    ).translate()
    if target.suffix == ".json":
        target.write_text(json.dumps(joined))
    else:
        refs_to_dataframe(joined, str(target), record_size=record_size)


def by_virtualizarr(paths, target):
    import virtualizarr
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import LocalStore

    joined = virtualizarr.open_virtual_mfdataset(
        [f"file://{path}" for path in paths],
        ObjectStoreRegistry({"file://": LocalStore()}),
        virtualizarr.parsers.HDFParser(drop_variables=["note"]),
        combine="nested",
        concat_dim="time",
        data_vars="minimal",
        coords="minimal",
        compat="override",
    )
    if target.suffix != ".json":
        joined = joined.drop_vars("crs")  # VirtualiZarr fails to write a scalar as Parquet.
    joined.vz.to_kerchunk(str(target), format="json" if target.suffix == ".json" else "parquet")


@pytest.mark.collective
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("peer", ["kerchunk", "virtualizarr"])
def test_a_peers_join(folder, peer, form):
    pytest.importorskip(peer)
    paths, index = on_root(lambda: write_series(folder, **GZIP)), folder / f"i{form}"
    on_root(lambda: globals()[f"by_{peer}"](paths, index))
    expected = with_netcdf4(paths)
    assert_holds(slabio.load(index, "U", split=1), expected["U"].values)
    with xr.open_dataset(index, engine="slabio") as found:
        for name in NAMES[: -1 if (peer, form) == ("virtualizarr", ".parq") else None]:
            xr.testing.assert_allclose(found[name].variable, expected[name].variable)
        xr.testing.assert_equal(found["time"], expected["time"])
        assert found.attrs["title"] == "month"


def test_kerchunk_of_classic_netcdf(folder):
    netcdf3 = pytest.importorskip("kerchunk.netCDF3")
    path = write_month(folder / "a.nc", 0, 4, format="NETCDF3_CLASSIC")
    references = netcdf3.NetCDF3ToZarr(path, inline_threshold=0).translate()
    (folder / "i.json").write_text(json.dumps(references))
    assert_holds(slabio.load(folder / "i.json", "U"), xr.load_dataset(path)["U"].values)


@pytest.mark.parametrize("form", FORMS)
def test_only_what_is_read_is_touched(folder, form):
    pytest.importorskip("kerchunk")
    paths, index = write_series(folder, **GZIP), folder / f"i{form}"
    expected = with_netcdf4(paths)["U"].values
    by_kerchunk(paths, index, record_size=2)
    shutil.move(paths[1], folder / "elsewhere")
    if form == ".parq":
        (index / "U" / "refs.1.parq").write_bytes(b"damaged")
    variable = pickle.loads(pickle.dumps(slabio.open(index)["U"]))
    assert_same(variable[4:], expected[4:])
    with pytest.raises(FormatError if form == ".parq" else FileNotFoundError, match=r"refs\.1|m1"):
        variable[2]


ARRAY = {
    "zarr_format": 2,
    "shape": [8],
    "chunks": [2],
    "dtype": "<i2",
    "fill_value": -1,
    "order": "C",
    "compressor": None,
    "filters": None,
}
DOCUMENTS = {".zgroup": '{"zarr_format": 2}', "v/.zarray": json.dumps(ARRAY)}


def write_references(path, chunks, **top):
    path.write_text(json.dumps({"version": 1, **top, "refs": DOCUMENTS | chunks}))
    return path


def test_every_kind_of_reference(folder, monkeypatch):
    (folder / "whole").write_bytes(np.array([1, 2], "<i2").tobytes())
    (folder / "part").write_bytes(np.arange(9, dtype="<i2").tobytes())
    inline = "base64:" + base64.b64encode(np.array([5, 6], "<i2").tobytes()).decode()
    chunks = {"v/0": [f"file://{folder}/whole"], "v/1": ["part", 6, 4], "v/2": inline}
    expected = np.array([1, 2, 3, 4, 5, 6, -1, -1], "i2")
    monkeypatch.chdir(folder)
    (folder / "old").write_text(json.dumps(DOCUMENTS | chunks))
    assert_holds(slabio.load(folder / "old"), expected)
    chunks["v/1"] = ["{{u}}/part", 6, 4]
    index = write_references(folder / "i.json", chunks, templates={"u": str(folder)})
    assert_holds(slabio.load(index), expected)


def test_references_to_a_zarr_store(folder):
    kerchunk = pytest.importorskip("kerchunk.zarr")
    group = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    group.create_array("v", data=(values := sample((40, 30))), chunks=(20, 20))
    references = kerchunk.single_zarr(str(folder / "a.zarr"), inline_threshold=0)
    (folder / "i.json").write_text(json.dumps(references))
    assert_holds(slabio.load(folder / "i.json"), values)


@pytest.mark.collective
@pytest.mark.parametrize(
    ("reference", "problem"),
    [
        (["{{d}}/data", 6, 4], "cut short"),
        (["{{d}}/data", 0, 3], "v/3"),
        (["{{d}}/data", 0, 2**40], "1099511627776 bytes"),
        (["{{d}}/data", -1, 4], "unusable"),
        (["{{d}}", 0, 4], "not a regular file"),
        (["{{ d.__class__ }}", 0, 4], "only plain names"),
        ("base64:!", "unusable"),
        (7, "unusable"),
    ],
)
def test_a_bad_reference_is_an_error_on_every_rank(folder, reference, problem):
    def write():
        (folder / "data").write_bytes(bytes(8))
        return write_references(folder / "i.json", {"v/3": reference}, templates={"d": str(folder)})

    with pytest.raises(FormatError, match=problem):
        slabio.load(on_root(write))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"version": 1, "refs": {".zgroup"', "not JSON"),
        ('{"name": "settings"}', "does not hold kerchunk references"),
        ("[1, 2]", "does not hold kerchunk references"),
        (json.dumps({"version": 2, "refs": DOCUMENTS}), "version 2"),
        (json.dumps({"version": 1, "refs": DOCUMENTS, "gen": [{}]}), "Jinja"),
    ],
)
def test_json_that_is_no_index(folder, text, problem):
    (folder / "i.json").write_text(text)
    with pytest.raises(FormatError, match=problem):
        slabio.open(folder / "i.json")
