"""Single-file formats from buckets, web servers and open files."""

import io
import pickle
import threading

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import slabio
from slabio.file_formats.hdf5 import inspection
from tests.servers import IMPATIENT
from tests.support import assert_same

VALUES = np.random.default_rng(0).normal(size=(300, 200)).round(3)
NAMES = ["a.npy", "plain.h5", "gzip.h5", "library.h5", "four.nc", "classic.nc", "a.csv", "a.csv.gz"]


def write(path, values=VALUES):
    """With each format's own library."""
    if path.suffix == ".npy":
        np.save(path, values)
    elif ".csv" in path.name:
        np.savetxt(path, values, "%.3f", ",")
    elif path.suffix == ".pfb":
        from parflow.tools.io import write_pfb

        write_pfb(str(path), values[None], p=3, q=7, dist=False)
    elif path.suffix == ".h5":
        filters = {"gzip": {"compression": "gzip"}, "library": {"scaleoffset": 3}}.get(path.stem)
        with h5py.File(path, "w") as file:
            file.create_dataset("v", data=values, chunks=filters and (10, 50), **filters or {})
    else:
        kind = "NETCDF3_64BIT_OFFSET" if path.stem == "classic" else "NETCDF4"
        with netCDF4.Dataset(path, "w", format=kind) as file:
            file.createDimension("y", None), file.createDimension("x", values.shape[1])
            file.createVariable("v", "f8", ("y", "x"), zlib=kind == "NETCDF4")[:] = values
    return path


def write_step(path, step, cells=40):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None), file.createDimension("x", cells)
        values = np.random.default_rng(step).normal(size=(1, cells))
        file.createVariable("v", "f8", ("time", "x"), zlib=True)[:] = values
        # The coordinates then lie behind the values, and not in the first request.
        file.createVariable("x", "f8", ("x",))[:] = np.arange(cells)
        file.createVariable("time", "i4", ("time",))[:] = step
    return values


@pytest.mark.parametrize("name", [*NAMES, "a.pfb"])
def test_every_format_is_read_from_a_url_and_from_an_open_file(web, name):
    path = write(web.folder / name)
    with open(path, "rb") as file:
        for source in (f"{web.url}/{name}", file):
            np.testing.assert_allclose(slabio.load(source).local.squeeze(), VALUES, atol=1e-9)
            part = slabio.load(source, select=(..., slice(280, 3, -9), [199, 0, 7]), dtype="f4")
            np.testing.assert_allclose(
                part.local.squeeze(), VALUES[280:3:-9, [199, 0, 7]], atol=1e-6
            )
        assert not file.closed


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize("name", ["four.nc", "a.zarr"])
def test_every_scheme_reaches_its_store(web, scheme, name):
    (folder := web.folder / "bucket" / "a é").mkdir(parents=True)
    if name == "a.zarr":
        slabio.save(VALUES, folder / name, "v", chunks=50, shards=150)
    else:
        write(folder / name)
    options = {
        "s3": {"endpoint": web.url, "access_key_id": "dummy", "secret_access_key": "dummy"},
        "gs": {"base_url": web.url, "skip_signature": True},
        "az": {"endpoint": web.url, "account_name": "dummy", "account_key": "ZHVtbXk="},
    }[scheme]
    found = slabio.load(f"{scheme}://bucket/a é/{name}", "v", storage_options=options)
    assert_same(found.local, VALUES)


def test_open_convert_xarray_and_the_command_take_urls(web, tmp_path, mpi):
    url = f"{web.url}/{write(web.folder / 'four.nc').name}"
    assert_same(slabio.open(url)["v"][5:9], VALUES[5:9])
    slabio.convert(url, tmp_path / "b.npy", storage_options=IMPATIENT)
    assert_same(np.load(tmp_path / "b.npy"), VALUES)
    lazy = pickle.loads(pickle.dumps(xr.open_dataset(url, engine="slabio")))
    assert_same(lazy["v"][::7].values, VALUES[::7])
    mpi(0, "-m", "slabio", "convert", url, tmp_path / "c.npy")
    assert_same(np.load(tmp_path / "c.npy"), VALUES)


def test_every_request_of_convert_and_diff_has_the_storage_options(web, tmp_path, mpi):
    url = f"{web.url}/{write(web.folder / 'four.nc').name}"
    options = {"client_options": {"default_headers": {"X-Ticket": "mine"}}}
    slabio.convert(url, tmp_path / "b.zarr", storage_options=options)
    slabio.convert(url, tmp_path / "b.h5", source_options={"storage_options": options})
    mpi(0, "-m", "slabio", "diff", url, tmp_path / "b.zarr", "--read", f"storage_options={options}")
    assert web.seen and all("mine" in request for request in web.seen)


def test_the_format_of_a_url_is_known_by_its_signature(web):
    write(web.folder / "classic.nc").rename(web.folder / "latest")
    slabio.save(VALUES, web.folder / "store", format="zarr")
    for name in ("latest", "store"):
        assert_same(slabio.load(f"{web.url}/{name}").local, VALUES)
    (web.folder / "empty.nc").touch()
    with pytest.raises(slabio.FormatError, match=r"empty\.nc"):
        slabio.load(f"{web.url}/empty.nc")
    with pytest.raises(FileNotFoundError, match=r"absent\.nc is not found"):
        slabio.load(f"{web.url}/absent.nc")


def test_globs_and_folders_of_a_bucket(bucket, tmp_path):
    steps, client = {}, bucket.client()
    for step, key in {1: "a/f1.nc", 2: "a/f2.nc", 10: "a/f10.nc", 11: "b/c/f11.nc"}.items():
        steps[step] = write_step(tmp_path / "f.nc", step)
        client.put(f"run/{key}", (tmp_path / "f.nc").read_bytes())
    client.put("run/a/.f3.nc", b"hidden")
    client.put("run/a/README", b"notes")
    client.put("run/[x].npy", write(tmp_path / "a.npy").read_bytes())
    patterns = {
        "a/*.nc": [1, 2, 10],
        "a/f?.nc": [1, 2],
        "a/": [1, 2, 10],
        "*/c/f[0-9]*": [11],
        "**/*.nc": [1, 2, 10, 11],
    }
    for pattern, expected in patterns.items():
        found = slabio.load(bucket.url(f"run/{pattern}"), "v", concat="time")
        assert_same(found.local, np.concatenate([steps[step] for step in expected]))
    assert_same(slabio.load(bucket.url("run/[x].npy")).local, VALUES)
    with pytest.raises(FileNotFoundError, match="or matches it"):
        slabio.load(bucket.url("run/*.h5"))


def test_a_glob_matches_stores_but_not_on_a_web_server(web, bucket):
    for number in range(2):
        slabio.save(np.full(3, number), bucket.url(f"{number}.zarr"), "v")
    assert slabio.load(bucket.url("*.zarr"), "v", stack="n").local[:, 0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="cannot be listed; pass a list"):
        slabio.load(f"{web.url}/*.nc")


def test_every_round_of_requests_to_many_files_runs_side_by_side(web):
    """The server answers a file's n-th request only when all files have made theirs."""
    inspection._templates.clear()
    steps = [write_step(web.folder / f"{n}.nc", n, 40_000) for n in range(5)]
    barriers = [threading.Barrier(4, timeout=20) for _ in range(20)]

    def in_step(key, wanted):
        # The first file is read once more, for its attributes and as the one to compare with.
        if key != "0.nc":
            barriers[[k for k, _ in web.requests].count(key) - 1].wait()

    web.fault = in_step
    urls = [f"{web.url}/{n}.nc" for n in range(5)]
    found = slabio.load(urls, "v", concat="time", storage_options=IMPATIENT)
    assert_same(found.local, np.concatenate(steps))
    assert sum(key == "3.nc" for key, _ in web.requests) >= 4


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_series_costs_its_chunks_and_the_metadata(web, libver):
    values = np.random.default_rng(0).normal(size=(40, 8, 2048))
    with h5py.File(web.folder / "a.h5", "w", libver=libver) as file:
        file.create_dataset("v", data=values, chunks=(1, 1, 2048), maxshape=(None, 8, 2048))
    assert_same(slabio.load(f"{web.url}/a.h5", select=(..., 5, 9)).local, values[:, 5, 9])
    assert sum(web.sent) <= values.nbytes // 8 + 400_000


@pytest.mark.parametrize("name", ["gzip.h5", "a.npy", "a.pfb"])
def test_scattered_parts_of_one_file_are_fetched_side_by_side(web, name):
    """The chunk index's leaves, the rows, or the subgrids' headers."""
    values = np.random.default_rng(0).normal(size=(21, 24_000))
    write(web.folder / name, values)
    together, waiting = threading.Barrier(8, timeout=20), []

    def gather(key, wanted):
        if not wanted.startswith("bytes=0-") and len(web.requests) > 3 and len(waiting) < 8:
            waiting.append(wanted)
            together.wait()

    web.fault = gather
    found = slabio.load(f"{web.url}/{name}", select=(..., 5), storage_options=IMPATIENT)
    assert_same(found.local.squeeze(), values[:, 5])
    assert len(waiting) >= 8 and not together.broken


@pytest.mark.sweep
def test_each_rank_fetches_only_its_own_chunks(web, mpi):
    values = np.random.default_rng(0).normal(size=(12, 30_000))
    with h5py.File(web.folder / "a.h5", "w") as file:
        file.create_dataset("v", data=values, chunks=(1, 30_000), fletcher32=True)
    np.save(web.folder / "a.npy", values)
    script = """if True:
        import io, sys, numpy as np, pytest, slabio
        array = slabio.load(sys.argv[1], "v")
        assert np.array_equal(array.local, np.load(sys.argv[2])[array.region])
        with pytest.raises(TypeError, match="ranks cannot share"):
            slabio.load(io.BytesIO())
    """
    mpi(3, "-c", script, f"{web.url}/a.h5", web.folder / "a.npy")
    assert sum(web.sent) <= values.nbytes + 2**17 + 100
    assert sum(wanted.startswith("bytes=0-") for _, wanted in web.requests) == 1


def test_open_files_in_xarray_and_in_a_join(tmp_path):
    steps = [write_step(tmp_path / f"{n}.nc", n) for n in range(2)]
    files = [io.BytesIO((tmp_path / f"{n}.nc").read_bytes()) for n in range(2)]
    xr.testing.assert_identical(
        xr.open_dataset(files[0], engine="slabio"), xr.load_dataset(tmp_path / "0.nc")
    )
    assert_same(slabio.open(files, concat="time")["v"][...], np.concatenate(steps))
    with pytest.raises(TypeError, match='mode "rb"'):
        slabio.open(io.StringIO("1,2"))
    with pytest.raises(ValueError, match="cannot tell the format"):
        slabio.open(io.BytesIO(b"1,2"))
    assert slabio.load(io.BytesIO(b"1,2"), format="csv").local.tolist() == [[1, 2]]


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_a_remote_file_never_leads_to_a_local_one(web, kind):
    other = str(write(web.folder / "plain.h5"))
    with h5py.File(web.folder / "a.h5", "w") as file:
        file["v"] = np.zeros(3)
        if kind == "link":
            file["w"] = h5py.ExternalLink(other, "v")
        elif kind == "raw":
            file.create_dataset("w", (3,), "u1", external=[(other, 0, 3)])
        else:
            layout = h5py.VirtualLayout(VALUES.shape, "f8")
            layout[...] = h5py.VirtualSource(other, "v", VALUES.shape)
            file.create_virtual_dataset("w", layout)
    with pytest.raises(slabio.FormatError, match="lie in other files"):
        slabio.load(f"{web.url}/a.h5", "w")
    with pytest.warns(UserWarning, match="w is left out"):
        assert list(slabio.open(f"{web.url}/a.h5")) == ["v"]


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.npy", "a.csv", "a.pfb"])
def test_saving_a_single_file_to_a_url_is_refused_with_advice(web, name):
    with pytest.raises(ValueError, match="only to a local file; save it there and upload it"):
        slabio.save(VALUES, f"s3://bucket/{name}")
    assert not web.requests
