"""Web servers and buckets as they come: their replies, logins, paths and settings."""

import base64
import gzip
import itertools
import os

import numpy as np
import pytest

import slabio
from slabio.engine.storage import remote
from tests.loading.test_remote import VALUES, write
from tests.servers import IMPATIENT, WebServer
from tests.support import assert_same

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}


def without_length(request, status, headers, body):
    return status, {**headers, "Content-Length": None}, body


def gzipped(request, status, headers, body):
    """It encodes ranges too, as some proxies do."""
    return status, {**headers, "Content-Encoding": "gzip"}, gzip.compress(body, 1)


def without_total(request, status, headers, body):
    extent = headers.get("Content-Range")
    return status, {**headers, "Content-Range": extent and f"{extent.split('/')[0]}/*"}, body


def written(web, name):
    if name.endswith(".zarr"):
        slabio.save(
            VALUES, web.folder / name, "v", chunks=100, shards=200 if "sh" in name else None
        )
    else:
        write(web.folder / name)
    return f"{web.url}/{name}"


@pytest.mark.parametrize("name", ["four.nc", "a.csv", "a.csv.gz", "a.zarr", "shards.zarr"])
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("rewrite", [without_length, gzipped, without_total])
def test_replies_without_a_length_or_with_an_encoding(web, rewrite, ranges, name):
    if (rewrite, ranges, name) == (gzipped, True, "a.csv.gz"):
        # Apache only labels a .gz file as encoded.
        def rewrite(request, status, headers, body):
            return status, {**headers, "Content-Encoding": "gzip"}, body

    url, web.rewrite, web.gives_ranges = written(web, name), rewrite, ranges
    np.testing.assert_allclose(slabio.load(url).local, VALUES, atol=1e-9)
    if not ranges and ".zarr" not in name:
        assert len(web.requests) == 1


def test_an_encoded_reply_inflates_only_up_to_a_limit(web, monkeypatch):
    np.save(web.folder / "a.npy", np.zeros(2**20))
    slabio.save(np.ones(4), web.folder / "a.zarr")
    (web.folder / "a.zarr/c/0").write_bytes(bytes(2**23))
    web.rewrite, web.gives_ranges = gzipped, False
    monkeypatch.setattr(remote, "LARGEST_WITHOUT_RANGES", 2**20)
    with pytest.raises(OSError, match="works up to 1,048,576 bytes"):
        slabio.load(f"{web.url}/a.npy")
    with pytest.raises(slabio.FormatError, match="c/0 is damaged"):
        slabio.load(f"{web.url}/a.zarr")


@pytest.mark.parametrize("fault", ["short", "shifted"])
def test_a_range_that_is_not_the_one_asked_for_is_an_error(web, fault):
    def spoil(request, status, headers, body):
        if fault == "short":
            return without_length(request, status, headers, body[:-1])
        return (
            status,
            {**headers, "Content-Range": headers["Content-Range"].replace(" ", " 1")},
            body,
        )

    url, web.rewrite = written(web, "a.npy"), spoil
    with pytest.raises(OSError, match=r"a\.npy: the server"):
        slabio.load(url, storage_options=IMPATIENT)


def test_a_login_from_netrc_sets_a_cookie_and_goes_only_to_its_own_host(web):
    """As at NASA's Earthdata: the data server sends to a login server, which sends back."""
    url, login = written(web, "four.nc"), base64.b64encode(b"me:s3cr%t").decode()
    (web.folder / ".netrc").write_text(
        "machine localhost login me password s3cr%t\ndefault login all password everywhere\n"
    )

    def guard(request, *answer):
        if request.path == "/ticket":
            return 302, {"Location": url, "Set-Cookie": "session=1; Path=/"}, b""
        if request.headers.get("Cookie") == "session=1":
            return answer
        return 302, {"Location": f"http://localhost:{gate.server_port}/login"}, b""

    def admit(request, *_):
        is_known = request.headers.get("Authorization") == f"Basic {login}"
        return 302 if is_known else 401, {"Location": f"{web.url}/ticket"}, b""

    with WebServer(web.folder) as gate:
        web.rewrite, gate.rewrite = guard, admit
        options = {"client_options": {"default_headers": {"X-Ticket": "mine"}}}
        assert_same(slabio.load(url, storage_options=options).local, VALUES)
    (asked,) = gate.seen
    assert "mine" not in asked and "session" not in asked
    assert all("mine" in seen and "Authorization" not in seen for seen in web.seen)


def test_the_login_and_query_of_a_url_do_not_follow_a_redirect_to_another_port(web):
    write(web.folder / "a.npy")
    with WebServer(web.folder) as other:
        web.rewrite = lambda *_: (307, {"Location": f"{other.url}/a.npy"}, b"")
        url = web.url.replace("//", "//me:hush@")
        assert_same(slabio.load(f"{url}/a.npy?signature=hush").local, VALUES)
    assert not any("Authorization" in seen or "hush" in seen for seen in other.seen)
    for target, problem in {
        f"{web.url}/a.npy": "more than 10",
        "file:///a.npy": "less secure",
    }.items():
        web.rewrite = lambda *_, target=target: (302, {"Location": target}, b"")
        with pytest.raises(OSError, match=problem):
            slabio.load(f"{web.url}/a.npy")


def test_a_proxy_of_the_environment_is_used_unless_the_host_is_excepted(web, monkeypatch):
    url, body = written(web, "a.npy"), (web.folder / "a.npy").read_bytes()
    with WebServer(web.folder) as proxy:
        proxy.rewrite = lambda *_: (200, {}, body)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert_same(slabio.load(url).local, VALUES)
        assert proxy.seen[0].startswith(url) and not web.seen
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert_same(slabio.load(url).local, VALUES)
        assert len(proxy.seen) == 1


@pytest.mark.parametrize("path", ["/d%2Fa.npy", "/d/a%2B.npy", "/d//a.npy", "/d/a+.npy"])
def test_a_path_reaches_the_server_as_it_was_given(web, tmp_path, path):
    (web.folder / "d").mkdir()
    for name in ("a.npy", "a+.npy"):
        np.save(web.folder / "d" / name, np.arange(3))
    slabio.index(web.url + path, tmp_path / "index.json")
    for source in (web.url + path, tmp_path / "index.json"):
        assert slabio.load(source).local.tolist() == [0, 1, 2]
    assert {seen.split()[0] for seen in web.seen} == {path}


def test_an_etag_that_a_cache_weakens_names_the_same_version(web):
    url, tags = written(web, "a.npy"), itertools.cycle(['"1"', 'W/"1"', '"1-gzip"'])
    web.rewrite = lambda _, status, headers, body: (status, {**headers, "ETag": next(tags)}, body)
    variable = slabio.open(url)["data"]
    assert_same(variable[...], VALUES)
    tags = itertools.repeat('W/"2"')
    with pytest.raises(OSError, match="changed while it was read"):
        variable[...]


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_steady_download_may_take_longer_than_the_timeout(web, scheme):
    (web.folder / "b").mkdir()
    np.save(web.folder / "b/a.npy", np.arange(100))
    web.pause, url = 0.12, f"{web.url}/b/a.npy" if scheme == "http" else "s3://b/a.npy"
    options = {
        "client_options": {"read_timeout": "1s"},
        "retry_config": {**IMPATIENT["retry_config"], "max_retries": 0},
    }
    assert slabio.load(url, storage_options=options).local.sum() == 4950
    if scheme == "s3":
        defaults = remote.Remote.at(url, None).client._store.client_options
        assert (defaults["read_timeout"], defaults["timeout"]) == ("30s", "1day")


@pytest.mark.parametrize("consolidated", [True, False])
def test_zarr_2_where_a_missing_key_is_refused(web, consolidated):
    array = slabio.distribute(np.arange(4.0), dims=("x",), coords={"x": [1, 2, 3, 4]})
    path, url = web.folder / "a.zarr", f"{web.url}/a.zarr"
    slabio.save({"v": array, "w": np.ones(3)}, path, zarr_format=2, consolidated=consolidated)
    web.fault = lambda key, _: None if (web.folder / key).is_file() else 403
    assert list(slabio.load(url, "v").coords) == ["x"]
    assert slabio.load(url, "w").local.tolist() == [1, 1, 1]
    if consolidated:
        assert sorted(slabio.open(url)) == ["v", "w", "x"]
    (path / "w/0").unlink()  # That may as well be a chunk that is private.
    for source, name in [(url, "w"), (f"{web.url}/none.zarr", "v")]:
        with pytest.raises(PermissionError, match="403"):
            slabio.load(source, name)
    # Where missing keys are reported as such, a refusal is one.
    web.fault = lambda key, _: 403 if key.endswith("v/.zattrs") else None
    with pytest.raises(PermissionError, match=r"v/\.zattrs"):
        slabio.load(url, "v")


@pytest.fixture
def box(web, monkeypatch):
    """The URL of an object on S3, for which the environment has no keys."""
    (web.folder / "box").mkdir()
    np.save(web.folder / "box/a.npy", np.arange(3))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("https_proxy", web.url)  # Should an endpoint be overlooked.
    return "s3://box/a.npy"


@pytest.mark.parametrize(
    "way", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT", "endpoint_url", "aws_endpoint", "config"]
)
def test_an_http_endpoint_works_however_it_is_given(web, box, monkeypatch, way):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    options = {"config": {"endpoint": web.url}} if way == "config" else {way: web.url}
    if way.isupper():
        monkeypatch.setenv(way, options.pop(way))
    assert slabio.load(box, storage_options=KEYS | options).local.tolist() == [0, 1, 2]


@pytest.mark.parametrize("way", ["option", "environment", "default"])
def test_credentials_region_and_endpoint_come_from_a_profile(web, box, monkeypatch, way):
    pytest.importorskip("boto3")
    name = "default" if way == "default" else "work"
    with open(os.environ["AWS_SHARED_CREDENTIALS_FILE"], "w") as file:
        file.write(f"[{name}]\naws_access_key_id=dummy-{way}\naws_secret_access_key=dummy\n")
    with open(os.environ["AWS_CONFIG_FILE"], "w") as file:
        file.write(f"[profile {name}]\nregion=eu-north-1\nendpoint_url={web.url}\n")
    monkeypatch.delenv("AWS_REGION")
    if way == "environment":
        monkeypatch.setenv("AWS_PROFILE", name)
    options = {"profile": name} if way == "option" else {}
    assert slabio.load(box, storage_options=options).local.tolist() == [0, 1, 2]
    assert all(f"=dummy-{way}/" in seen and "eu-north-1" in seen for seen in web.seen)
    # The endpoint is checked without a request, which would leave this machine if it were wrong.
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert remote.Remote.at(box, options).client._store.config["endpoint"] == web.url
    with pytest.raises(ValueError, match="the profile 'none' cannot be used"):
        remote.Remote.at(box, {"profile": "none", "endpoint": web.url}).client.has("a.npy")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("anon", "skip_signature"),
        ("key", "access_key_id"),
        ("secret", "secret_access_key"),
        ("client_kwargs", "endpoint"),
    ],
)
def test_an_option_of_fsspec_gets_our_spelling(web, theirs, ours):
    with pytest.raises(ValueError, match=f"for {theirs}, {ours}") as caught:
        slabio.load("s3://box/a.npy", storage_options={theirs: "hush"})
    assert "hush" not in str(caught.value) and not web.requests


def test_a_key_with_two_slashes_does_not_break_a_glob(bucket, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    for key in ("run/1.npy", "run/2.npy", "run/z/3.npy"):
        bucket.client().put(key, tmp_path / "a.npy")
    for key in ("run//odd.npy", "run/z/../odd.npy"):
        bucket.make_folder(key)
    for pattern, count in {"*.npy": 2, "": 2, "**/*.npy": 3, "*/*.npy": 1}.items():
        assert slabio.load(bucket.url(f"run/{pattern}"), stack="n").shape == (count, 3)


FORKING = """
import os, signal, sys
from obstore.store import MemoryStore

def load():
    import slabio.engine.storage.buckets
    slabio.engine.storage.buckets._PROBE_SECONDS = 2
    return slabio.load(sys.argv[1]).local.sum()

{before}
if not os.fork():
    signal.alarm(60)
    print(load())
else:
    os.wait()
"""


@pytest.mark.sweep
@pytest.mark.parametrize("before", ["load()", 'MemoryStore().put("a", b"")', ""])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_forked_child_reads_or_raises(web, mpi, scheme, before):
    (web.folder / "box").mkdir()
    np.save(web.folder / "box/a.npy", np.arange(4))
    url = f"{web.url}/box/a.npy" if scheme == "http" else "s3://box/a.npy"
    done = mpi(0, "-c", FORKING.format(before=before), url)
    if scheme == "s3" and before:
        assert "forked after its first use" in done.stderr
    else:
        assert done.stdout == "6\n"
