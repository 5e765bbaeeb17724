"""Indexes of remote files, indexes that lie remote, and where credentials may go."""

import os

import pytest
import xarray as xr

import slabio
from slabio import FormatError
from slabio.errors import FileChangedError
from tests.references.support import (
    FORMS,
    GZIP,
    assert_like_sources,
    with_fsspec,
    with_netcdf4,
    write_month,
    write_months,
)
from tests.servers import IMPATIENT, WebServer
from tests.support import assert_holds, on_root, snapshot

both_forms = pytest.mark.parametrize("form", FORMS)
TOKEN = {"client_options": {"default_headers": {"Authorization": "Bearer dummy-token"}}}


def urls_of(paths, base):
    return [f"{base}/{os.path.basename(path)}" for path in paths]


@both_forms
def test_files_on_a_web_server(tmp_path, web, form):
    paths, index = write_months(tmp_path, **GZIP), tmp_path / f"i{form}"
    slabio.index(urls_of(paths, web.url), index, concat="time")
    assert len(web.requests) == len(paths) + 1  # One more finds the format.
    web.requests.clear()
    with xr.open_dataset(index, engine="slabio") as dataset:
        assert dataset.sizes["time"] == 6 and not web.requests
        dataset["T"].variable[3].load()
    assert {key for key, _ in web.requests} == {"m1.nc"}
    assert_like_sources(index, paths, concat="time")
    assert_like_sources(f"{web.url}/i{form}", paths, concat="time")
    pytest.importorskip("aiohttp")
    storage = {"remote_protocol": "http", "remote_options": {"asynchronous": True}}
    found = with_fsspec(index, storage={**storage, "asynchronous": True})
    xr.testing.assert_equal(found, with_netcdf4(paths))


@both_forms
def test_files_and_their_index_in_a_bucket(tmp_path, bucket, form):
    paths, index = write_months(tmp_path, **GZIP), tmp_path / f"i{form}"
    for path in paths:
        bucket.client().put(f"run/{os.path.basename(path)}", tmp_path / path)
    slabio.index(bucket.url("run/m*.nc"), index, concat="time")
    for path in [index] if form == ".json" else filter(os.path.isfile, index.rglob("*")):
        bucket.client().put(f"run/{path.relative_to(tmp_path)}", path)
    assert_like_sources(url := bucket.url(f"run/i{form}"), paths, concat="time")
    assert slabio.open(bucket.url("run/"), concat="time")["T"].shape == (6, 5, 6)
    variable = slabio.open(url)["U"]
    bucket.client().put("run/m1.nc", tmp_path / write_month(tmp_path / "new.nc", 9, **GZIP))
    with pytest.raises(FileChangedError, match=r"m1\.nc has changed since s3:\S* was made"):
        variable[2]


@pytest.fixture
def shared_web(folder, loopback):
    """One server for all ranks."""
    with WebServer(folder) as server:
        loopback(server.url)
        server.url = on_root(lambda: server.url)
        yield server
        on_root(lambda: None)


@pytest.mark.collective
@pytest.mark.sweep
def test_ranks_share_the_files_and_the_errors(folder, shared_web):
    paths, index = on_root(lambda: write_months(folder, (1,) * 5, **GZIP)), folder / "i.json"
    urls = urls_of(paths, shared_web.url)
    slabio.index(urls, index, concat="time")
    openings = on_root(lambda: [key for key, part in shared_web.requests if "=0-" in part])
    assert sorted(openings) == [f"m{n}.nc" for n in (0, *range(5))]
    assert_holds(slabio.load(index, "U"), with_netcdf4(paths)["U"].values)
    for status, error in (403, PermissionError), (404, FileNotFoundError), (503, OSError):
        on_root(lambda: None)
        shared_web.fault = lambda key, wanted, status=status: key == "m4.nc" and status
        with pytest.raises(FileChangedError if status == 404 else error, match=r"m4\.nc"):
            slabio.load(index, "U", storage_options=IMPATIENT)
        with pytest.raises(error, match=r"m4\.nc"):
            slabio.index(urls, index, concat="time", storage_options=IMPATIENT)


@both_forms
def test_an_index_from_a_url_never_leads_to_local_files(tmp_path, web, form):
    slabio.index(write_months(tmp_path, **GZIP), index := tmp_path / f"i{form}", concat="time")
    os.renames(index, tmp_path / "alone" / index.name)
    with pytest.raises(FormatError, match=r"came from a URL, and may not refer to the local file"):
        slabio.load(f"{web.url}/alone/i{form}", "U")


@pytest.mark.parametrize("name", ["file://{}/a.nc", "FILE://{}/a.nc", "local://{}/a.nc", "a.nc"])
def test_nor_by_another_spelling(tmp_path, web, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    slabio.index(path := write_month(tmp_path / "a.nc", 0), index := tmp_path / "i.json")
    index.write_text(index.read_text().replace(path, name.format(tmp_path)))
    os.renames(index, tmp_path / "alone" / index.name)
    with pytest.raises(ValueError, match=r"may not refer to the local file|is not an s3://"):
        slabio.load(f"{web.url}/alone/i.json", "U")


@both_forms
def test_no_credentials_are_written(tmp_path, web, form):
    write_month(tmp_path / "a.nc", 0)
    url = f"{web.url.replace('//', '//dummy-name:dummy-password@')}/a.nc?signature=dummy-signature"
    with pytest.warns(UserWarning, match="without the query") as caught:
        slabio.index(url, index := tmp_path / f"i{form}", storage_options=TOKEN)
    assert all("dummy-signature" in seen and "dummy-token" in seen for seen in web.seen)
    assert "dummy-" not in str(caught[0].message) + repr(snapshot(index))
    web.seen.clear()
    assert_like_sources(index, tmp_path / "a.nc")
    assert web.seen and not any("uthorization" in seen for seen in web.seen)


def test_credentials_go_only_to_their_store(tmp_path, web):
    paths, index = write_months(tmp_path, (2, 2), **GZIP), tmp_path / "i.json"
    expected = with_netcdf4(paths)["U"].values

    def load(source, **options):
        web.seen.clear(), other.seen.clear()
        assert_holds(slabio.load(source, "U", **options), expected)
        assert web.seen and other.seen
        return [{"authorization" in seen.lower() for seen in s.seen} for s in (web, other)]

    with WebServer(tmp_path) as other:
        slabio.index([f"{web.url}/m0.nc", f"{other.url}/m1.nc"], index, concat="time")
        assert load(f"{web.url}/i.json", storage_options=TOKEN) == [{True}, {False}]
        assert load(web.url.replace("//", "//name:dummy@") + "/i.json") == [{True}, {False}]
        assert load(index, remote_options={other.url: TOKEN}) == [{False}, {True}]
        load(f"{web.url}/i.json?signature=dummy")
        assert not any("signature" in seen for seen in other.seen)
        with pytest.raises(ValueError, match=r"refers to 2 stores.*remote_options"):
            slabio.open(index, storage_options=TOKEN)
        with pytest.raises(TypeError, match="for each bucket or host"):
            slabio.open(index, remote_options={"anon": True})


def test_a_web_servers_options_are_not_for_a_bucket(tmp_path, web):
    path, index = write_month(tmp_path / "a.nc", 0), tmp_path / "i.json"
    slabio.index(path, index)
    index.write_text(index.read_text().replace(path, "s3://bucket/a.nc"))
    with pytest.raises(ValueError, match="refers to s3://bucket, for which no options were given"):
        slabio.load(f"{web.url}/i.json", "U", storage_options=TOKEN)
    assert {key for key, _ in web.requests} == {"i.json"}
