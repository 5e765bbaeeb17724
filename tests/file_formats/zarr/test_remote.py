"""Stores on S3 and on a web server, for load, save and the pipeline."""

import itertools
import json
import re
import shutil
import threading
from contextlib import suppress

import numpy as np
import pytest
import xarray as xr
import zarr

import slabio
from slabio.engine.storage.buckets import BucketClient
from slabio.engine.storage.remote import Remote
from tests.servers import CUT, DROP, IMPATIENT, WebServer, self_signed
from tests.support import ROOT, assert_same, sample

PIPELINE = {"codec_pipeline.path": "slabio.zarr_pipeline.Pipeline", "codec_pipeline.strict": True}
VALUES = sample((6, 8))


def labelled(values=VALUES, start=0):
    coords = {"t": np.arange(start, start + len(values))}
    return slabio.distribute(values, dims=("t", "x"), coords=coords)


def through_pipeline(url):
    from obstore.store import HTTPStore

    client = HTTPStore.from_url(url, client_options={"allow_http": True}, **IMPATIENT)
    with zarr.config.set(PIPELINE):
        return zarr.open_array(zarr.storage.ObjectStore(client, read_only=True), mode="r")


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (8, 4)}])
def test_s3_is_written_updated_and_read(bucket, options):
    url, expected = bucket.url("runs/a é.zarr"), np.concatenate([VALUES, VALUES[:1]])
    slabio.save(labelled(), url, "v", chunks=4, **options)
    slabio.save(labelled(VALUES[:1], 6), url, "v", append="t")
    slabio.save(0.0, url, "v", region=(slice(None), slice(3, None)))
    slabio.save([1, 2], url, "w", mode="a")
    expected[:, 3:] = 0
    found = xr.open_zarr(bucket.store("runs/a é.zarr"), consolidated=True, chunks=None)
    assert_same(found["v"].values, expected)
    assert (list(found["t"].values), list(found["w"].values)) == (list(range(7)), [1, 2])
    assert_same(slabio.load(url, "v", select=([5, 0], slice(1, 7))).local, expected[[5, 0], 1:7])
    assert sorted(slabio.open(url)) == ["t", "v", "w"]
    assert not any(".slabio" in key for key in bucket.listing())


def test_the_example_of_the_manual(web, bucket, tmp_path):
    (block,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/zarr.md").read_text(), re.DOTALL)
    block = block.replace("s3://bucket/", bucket.url("")).replace("https://example.org", web.url)
    assert "s3://bucket/" not in block and "https:" not in block
    for path in (bucket.url("run.zarr"), tmp_path / "run.zarr"):
        slabio.save(slabio.distribute(VALUES, dims=("time", "x")), path, "rain", chunks=2)
    exec(block, names := {"slabio": slabio})
    assert_same(zarr.open_group(bucket.store("copy.zarr"), mode="r")["rain"][...], VALUES)
    assert_same(names["b"].local, VALUES[-1])


def test_s3_replacement_leaves_nothing_of_the_old_store(bucket):
    url = bucket.url("a.zarr")
    slabio.save(VALUES, bucket.url("a.zarr2"), format="zarr")
    slabio.save({"v": VALUES, "old": VALUES}, url, chunks=4)
    with pytest.raises(FileExistsError, match="exists"):
        slabio.save(VALUES, url, mode="x")
    slabio.save(np.full((6, 8), np.nan), url, "v", chunks=4, mode="w")
    assert sorted(bucket.listing()) == [
        "a.zarr/v/zarr.json",
        "a.zarr/zarr.json",
        "a.zarr2/c/0/0",
        "a.zarr2/zarr.json",
    ]


def test_s3_objects_that_are_no_store_are_never_deleted(bucket):
    bucket.client().put("notes.zarr/thesis.txt", b"years of work")
    before = bucket.listing()
    with pytest.raises(FileExistsError, match="not a Zarr store"):
        slabio.save(VALUES, bucket.url("notes.zarr"))
    with pytest.raises(FileNotFoundError, match=r"absent\.zarr"):
        slabio.load(bucket.url("absent.zarr"))
    assert bucket.listing() == before


@pytest.mark.parametrize("how", ["new", "replace", "add", "region"])
def test_s3_save_that_fails_while_writing_leaves_all_as_it_was(bucket, how):
    url, spoilt = bucket.url("a.zarr"), np.ones((6, 8))
    spoilt[-1, -1] = np.nan
    if how != "new":
        slabio.save(np.full((6, 8), 7, "i4"), url, "v", chunks=4)
    options = {"add": {"mode": "a"}, "region": {"region": ...}}.get(how, {})
    before = bucket.listing()
    with pytest.raises(ValueError, match="cannot cast"):
        slabio.save(spoilt, url, "w" if how == "add" else "v", dtype="i4", chunks=4, **options)
    assert bucket.listing() == before


@pytest.mark.parametrize("step", ["copy", "put"])
def test_s3_save_that_dies_leaves_no_array_and_the_next_clears_up(bucket, monkeypatch, step):
    url = bucket.url("a.zarr")
    if step == "copy":
        slabio.save(VALUES + 1, url, "v", chunks=4)
    real = getattr(Remote, step)

    def unplugged(self, *arguments):
        raise OSError("unplugged")

    def last(self, key, other):
        real(self, key, other)
        if key.endswith("c/1/1"):
            patch.setattr(Remote, "remove_all", unplugged)
            unplugged(self)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="unplugged"):
        patch.setattr(Remote, step, last)
        slabio.save(VALUES, url, "v", chunks=4)
    assert "a.zarr/v/c/1/1" in bucket.listing()
    with pytest.raises(FileNotFoundError):
        slabio.load(url, "v")
    slabio.save(np.full((6, 8), np.nan), url, "v", chunks=4)
    assert sorted(bucket.listing()) == ["a.zarr/v/zarr.json", "a.zarr/zarr.json"]


@pytest.mark.parametrize(("version", "node"), [(2, ""), (3, "/inner")])
def test_s3_replacement_whose_commit_fails_keeps_a_complete_copy(
    bucket, monkeypatch, version, node
):
    def refuse(self, source, target):
        raise OSError("slow down")

    url, options = bucket.url(f"a.zarr{node}"), {"chunks": 4, "format": "zarr"}
    slabio.save(labelled(VALUES + 1), bucket.url("a.zarr"), "inner/old", zarr_format=version)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="slow down") as caught:
        patch.setattr(Remote, "copy", refuse)
        slabio.save(labelled(), url, "v", mode="w", zarr_format=version, **options)
    kept = caught.value.__notes__[0].split()[-1].removeprefix(bucket.url(""))
    assert_same(zarr.open_group(bucket.store(kept), mode="r")["v"][...], VALUES)
    slabio.save(labelled(VALUES[:1], 6), url, "v", append="t", **options)
    found = zarr.open_group(bucket.store("a.zarr"), mode="r")[f"{node}/v".lstrip("/")]
    assert_same(found[...], np.concatenate([VALUES, VALUES[:1]]))
    assert not any(".slabio" in key or "old" in key for key in bucket.listing())


def test_s3_folder_marker_is_an_empty_folder(bucket):
    for key in ("a.zarr/", "a.zarr/w/"):
        bucket.make_folder(key)
        slabio.save(VALUES, bucket.url("a.zarr"), "w" if "w" in key else "v", mode="a")
    assert sorted(slabio.open(bucket.url("a.zarr"))) == ["v", "w"]
    slabio.save(VALUES, bucket.url("a.zarr"), "w", mode="w")
    assert_same(zarr.open_group(bucket.store("a.zarr"), mode="r")["w"][...], VALUES)


@pytest.mark.sweep
def test_s3_from_several_ranks_with_storage_options(bucket, mpi):
    script = """if True:
        import sys, numpy as np, slabio
        url, options = sys.argv[1], {"endpoint": sys.argv[2]}
        whole = np.arange(70.0).reshape(7, 10)
        slabio.save(slabio.distribute(whole, 1), url, "v", chunks=4, storage_options=options)
        back = slabio.load(url, "v", storage_options=options)
        assert np.array_equal(back.local, whole[back.region])
    """
    mpi(3, "-c", script, bucket.url("a.zarr"), bucket.endpoint)
    found = zarr.open_array(bucket.store("a.zarr/v"), mode="r")[...]
    assert_same(found, np.arange(70.0).reshape(7, 10))


def test_s3_conversion_turns_rows_into_columns(bucket, tmp_path):
    values = sample((64, 64))
    slabio.save(values, tmp_path / "rows.zarr", chunks=(1, 64))
    slabio.convert(tmp_path / "rows.zarr", bucket.url("a.zarr"), chunks=(64, 8), memory=16384)
    assert_same(zarr.open_array(bucket.store("a.zarr"), mode="r")[...], values)


def test_s3_through_the_pipeline(bucket):
    with zarr.config.set(PIPELINE):
        array = zarr.create_array(bucket.store("a"), data=VALUES, chunks=(2, 2), shards=(4, 4))
        array[1, [0, 7]] = 5
        found = array[...]
    expected = VALUES.copy()
    expected[1, [0, 7]] = 5
    assert_same(found, expected)
    assert_same(zarr.open_array(bucket.store("a"), mode="r")[...], expected)


@pytest.mark.parametrize("version", [2, 3])
def test_web_server_lists_by_consolidated_metadata(web, version):
    slabio.save({"g/v": labelled()}, web.folder / "a é.zarr", chunks=4, zarr_format=version)
    assert sorted(slabio.open(f"{web.url}/a%20é.zarr/")) == ["g/t", "g/v"]
    assert_same(slabio.load(f"{web.url}/a%20é.zarr").local, VALUES)
    slabio.save(labelled(), web.folder / "b.zarr", "v", zarr_format=version, consolidated=False)
    assert list(slabio.load(f"{web.url}/b.zarr", "v").coords) == ["t"]
    with pytest.raises(ValueError, match=r"b\.zarr has no consolidated.*name one"):
        slabio.load(f"{web.url}/b.zarr")
    with pytest.raises(ValueError, match="cannot be written"):
        slabio.save(VALUES, f"{web.url}/c.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_hides_nothing_on_a_web_server(web, version):
    path, url = web.folder / "a.zarr", f"{web.url}/a.zarr"
    slabio.save({"v": np.ones(2), "gone": np.ones(2)}, path, zarr_format=version)
    array = zarr.open_array(path / "v")
    array.append(np.full(2, 2.0))
    array.attrs["scale_factor"] = 10
    shutil.rmtree(path / "gone")
    zarr.create_array(path / "new", data=np.arange(3), zarr_format=version)
    assert list(dataset := slabio.open(url)) == ["v"]
    assert dataset["v"][...].tolist() == slabio.load(url, "v").local.tolist() == [10, 10, 20, 20]
    assert slabio.load(url, "new").local.tolist() == [0, 1, 2]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("change", ["repacked", "removed"])
def test_an_open_remote_array_may_grow_but_not_be_replaced(web, version, change):
    path, options = web.folder / "a.zarr", {"pack": "int16", "zarr_format": version}
    slabio.save(np.array([0.0, 8.0]), path, "v", **options)
    variable = slabio.open(f"{web.url}/a.zarr")["v"]
    slabio.save(np.array([4.0]), path, "v", append="dim_0")
    np.testing.assert_allclose(variable[...], [0, 8], atol=1e-3)
    shutil.rmtree(path)
    if change == "repacked":
        slabio.save(np.array([100.0, 300.0, 200.0]), path, "v", **options)
    with pytest.raises(OSError, match="changed since it was opened"):
        variable[...]


def test_of_two_jobs_that_append_to_a_bucket_the_later_one_fails(bucket):
    url = bucket.url("a.zarr")
    slabio.save(labelled(), url, "v")
    with (
        pytest.raises(OSError, match="another job has changed"),
        slabio.Writer(url, mode="a", append="t") as out,
    ):
        out.write({"v": labelled(VALUES[:1], 6)})
        zarr.open_array(bucket.store("a.zarr/v")).append(VALUES)
    assert zarr.open_array(bucket.store("a.zarr/v")).shape == (12, 8)


def test_a_region_within_one_object_is_put_straight_in_its_place(bucket, monkeypatch):
    """It is atomic by itself, so it needs no round trips to list, copy and remove a draft."""
    url, asking, paths = bucket.url("a.zarr"), BucketClient._asking, []
    slabio.save(VALUES, url, "v", chunks=(2, 8))
    monkeypatch.setattr(
        BucketClient, "_asking", lambda c, path: paths.append(path) or asking(c, path)
    )
    slabio.save(VALUES[:2], url, "v", region=slice(2, 4))
    assert paths[-1] == "a.zarr/v/c/1/0" and paths.count("a.zarr/v/zarr.json") == 1
    assert not any(".slabio" in path for path in paths)
    assert_same(zarr.open_array(bucket.store("a.zarr/v"), mode="r")[2:4], VALUES[:2])


def test_one_process_commits_a_region_without_listing_its_own_drafts(bucket, monkeypatch):
    url, listing, listed = bucket.url("a.zarr"), BucketClient.listing, []
    slabio.save(VALUES, url, "v", chunks=(2, 8))
    monkeypatch.setattr(
        BucketClient, "listing", lambda c, path, **k: listed.append(path) or listing(c, path, **k)
    )
    slabio.save(VALUES[:4] + 1, url, "v", region=slice(0, 4))
    assert not any(".slabio" in path for path in listed)
    assert not any(".slabio" in key for key, _ in Remote.at(url, None).objects(""))
    assert_same(zarr.open_array(bucket.store("a.zarr/v"), mode="r")[:4], VALUES[:4] + 1)


def test_the_nodes_of_a_store_are_read_side_by_side(web):
    slabio.save(dict.fromkeys("abcdef", VALUES), web.folder / "a.zarr")
    together = threading.Barrier(6, timeout=30)
    web.fault = lambda key, _: together.wait() * 0 if re.search("/[a-f]/", key) else None
    assert len(slabio.open(f"{web.url}/a.zarr", storage_options=IMPATIENT)) == 6


def test_removing_goes_on_after_a_key_that_is_not_found(bucket, monkeypatch):
    """Azure and GCS answer so; S3 does not."""
    store, client = Remote.at(bucket.url(""), None), bucket.client()

    class Strict:
        def delete(self, keys):
            for key in keys:
                client.head(key)
                client.delete(key)

    for key in "acd":
        client.put(key, b"1")
    monkeypatch.setattr(store.client, "_store", Strict())
    store.remove_all(["a", "b", "c"])
    assert list(bucket.listing()) == ["d"]


def test_consolidated_names_never_lead_outside(web):
    slabio.save(VALUES, web.folder / "a.zarr", "v")
    document = json.loads((path := web.folder / "a.zarr/zarr.json").read_text())
    entries = document["consolidated_metadata"]["metadata"]
    entries["../other"] = entries["v"]
    path.write_text(json.dumps(document))
    with pytest.raises(slabio.FormatError, match="leads outside"):
        slabio.open(f"{web.url}/a.zarr")
    assert all(key.startswith("a.zarr/") for key, _ in web.requests)


@pytest.mark.parametrize("shards", [None, 4])
@pytest.mark.parametrize("reader", ["web", "s3", "pipeline"])
def test_only_a_404_is_a_missing_chunk(web, shards, reader):
    slabio.save(VALUES, web.folder / "b.zarr", chunks=4 if shards is None else 2, shards=shards)

    def read():
        if reader == "pipeline":
            return through_pipeline(f"{web.url}/b.zarr")[...]
        # With this server as the endpoint, a folder is a bucket.
        url = f"{web.url}/b.zarr" if reader == "web" else "s3://b.zarr"
        return slabio.load(url, storage_options=IMPATIENT).local

    def answer(*statuses):
        left = iter(statuses)
        web.fault = lambda key, _: next(left, None) if key.endswith("c/0/1") else None

    answer(404)
    holed = VALUES.copy()
    holed[:4, 4:] = np.nan
    assert_same(read(), holed)
    answer(503, 500)
    assert_same(read(), VALUES)
    for status, error in {401: PermissionError, 403: PermissionError, 503: OSError}.items():
        answer(*[status] * 3)
        with pytest.raises(Exception if reader == "pipeline" else error, match="c/0/1") as caught:
            read()
        assert str(status) in str(caught.value)


def test_requests_run_side_by_side(web):
    slabio.save(VALUES, web.folder / "a.zarr", chunks=(3, 2))
    together = threading.Barrier(8, timeout=30)
    web.fault = lambda key, _: together.wait() * 0 if "/c/" in key else None
    assert_same(slabio.load(f"{web.url}/a.zarr", storage_options=IMPATIENT).local, VALUES)


def test_part_of_a_shard_costs_its_index_and_its_chunks(web):
    values = sample((16, 8192))
    slabio.save(values, web.folder / "a.zarr", chunks=(1, -1), shards=-1, compression="none")
    variable = slabio.open(f"{web.url}/a.zarr")["data"]
    for source in (variable, through_pipeline(f"{web.url}/a.zarr")):
        for rows in (slice(3, 5), [0, 15]):
            web.sent.clear()
            assert_same(source[rows], values[rows])
            document = (web.folder / "a.zarr/zarr.json").stat().st_size * (source is variable)
            assert sum(web.sent) == document + 16 * 16 + 4 + 2 * values[0].nbytes
    web.gives_ranges = False
    assert_same(variable[3:5], values[3:5])


def test_shard_that_changes_or_is_empty_is_an_error(web):
    slabio.save(VALUES, web.folder / "a.zarr", chunks=2, shards=-1, compression="none")
    shard, variable = web.folder / "a.zarr/c/0/0", slabio.open(f"{web.url}/a.zarr")["data"]

    def rewrite(key, wanted):
        if wanted and not wanted.startswith("bytes=-"):
            shard.write_bytes(b"\1" + shard.read_bytes()[1:])

    web.fault = rewrite
    with pytest.raises(OSError, match="changed while it was read"):
        variable[...]
    shard.write_bytes(b"")
    with pytest.raises(slabio.FormatError, match="c/0/0 is damaged"):
        variable[...]


def test_bad_urls_and_options(web):
    with pytest.raises(ValueError, match="not an s3://"):
        slabio.load("ftp://127.0.0.1/a.zarr")
    with pytest.raises(TypeError, match="must be a dict"):
        slabio.load(f"{web.url}/a.zarr", storage_options="fast")
    with pytest.raises(ValueError, match="bad storage_options"):
        slabio.load(f"{web.url}/a.zarr", storage_options={"colour": "red"})
    assert not web.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
@pytest.mark.usefixtures("web")
def test_https_is_read_only_from_a_trusted_server(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(2, 2), shards=(4, 8))
    context, certificate = self_signed(tmp_path)
    with WebServer(tmp_path, context) as server:
        with pytest.raises(OSError, match=r"https://127\.0\.0\.1:\d+/a\.zarr"):
            slabio.load(f"{server.url}/a.zarr", storage_options=IMPATIENT)
        assert not server.requests
        options = IMPATIENT | {"client_options": {"root_certificate": certificate}}
        array = slabio.load(f"{server.url}/a.zarr", select=slice(1, 5), storage_options=options)
    assert_same(array.local, VALUES[1:5])


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize("fault", [DROP, CUT, 429])
def test_a_broken_answer_is_retried_and_never_a_missing_chunk(web, shards, fault):
    zarr.create_array(web.folder / "a.zarr", data=VALUES, chunks=(4, 4), shards=shards)
    url, faults = f"{web.url}/a.zarr", iter([fault])
    web.fault = lambda key, _: next(faults, None) if key.endswith("c/0/1") else None
    assert_same(slabio.load(url, storage_options=IMPATIENT).local, VALUES)
    assert not list(faults)
    faults = iter([fault] * 99)
    with pytest.raises(OSError, match=r"a\.zarr/c/0/1"):
        slabio.load(url, storage_options=IMPATIENT)


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr/run"])
def test_a_writer_goes_on_in_the_store_that_it_has_made_or_replaced(bucket, name):
    url = bucket.url(name)
    if "/" in name:
        slabio.save({"other": VALUES}, bucket.url("a.zarr"))
    for steps in (VALUES[:5], VALUES[3:]):
        with slabio.Writer(url, mode="w", flush_every=1, chunks={"time": 2}) as out:
            for count, step in enumerate(steps, 1):
                out.write({"v": step})
                assert_same(zarr.open_group(bucket.store(name), mode="r")["v"][:], steps[:count])
    assert not any(".slabio" in key for key, _ in Remote.at(url, None).objects(""))


@pytest.mark.sweep
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_first", [True, False])
def test_an_append_that_dies_at_any_request_ends_the_same_when_run_again(
    bucket, monkeypatch, version, is_first
):
    def append(name, steps):
        data = labelled(np.tile(VALUES[:1], (steps, 1)))
        options = {"append": "t", "duplicates": "first", "zarr_format": version}
        slabio.save({"u": data, "v": data}, bucket.url(name), chunks={"t": 2}, **options)

    def objects(name):
        found = bucket.listing().items()
        return {key.partition("/")[2]: tag for key, tag in found if key.startswith(f"{name}/")}

    def mortal(real):
        def request(self, *arguments):
            if arguments[0] and next(requests) >= last:
                raise OSError("unplugged")
            return real(self, *arguments)

        return request

    for steps in [4] if is_first else [2, 4]:
        append("spared.zarr", steps)
    for last in itertools.count():
        name, requests = f"{last}.zarr", itertools.count()
        if not is_first:
            append(name, 2)
        with monkeypatch.context() as patch, suppress(OSError):
            for method in ("put", "remove_all"):
                patch.setattr(Remote, method, mortal(getattr(Remote, method)))
            append(name, 4)
        if next(requests) <= last:
            break
        append(name, 4)
        assert objects(name) == objects("spared.zarr"), last
    assert last > 6
