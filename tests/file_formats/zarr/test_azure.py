"""Stores on Azure, which answers 404 to the removal of a missing key. Azurite stands in for it."""

import base64
import hmac
import os
import re
import subprocess
import urllib.request
from email.utils import formatdate

import numpy as np
import pytest
import zarr

import slabio
from tests.support import ROOT, assert_same, sample

AZURITE = os.environ.get(
    "SLABIO_TEST_AZURITE", ROOT / ".venv-azurite/node_modules/.bin/azurite-blob"
)
ACCOUNT, KEY = "dummy", "ZHVtbXk="
VALUES = sample((6, 8))

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(not os.path.exists(AZURITE), reason="run .ci/azurite to install Azurite"),
]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """That of an account with the empty container ``box``."""
    settings = "--blobHost 127.0.0.1 --blobPort 0 --disableTelemetry --inMemoryPersistence --silent"
    with subprocess.Popen(
        [AZURITE, *settings.split(), "--skipApiVersionCheck"],
        stdout=subprocess.PIPE,
        text=True,
        cwd=tmp_path_factory.mktemp("azurite"),
        env={"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
    ) as server:
        try:
            lines = (re.search(r"listens on (http://127\.0\.0\.1:\d+)", s) for s in server.stdout)
            url = f"{next(filter(None, lines))[1]}/{ACCOUNT}"
            create_container(url)
            yield url
        finally:
            server.kill()


def create_container(endpoint):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{ACCOUNT}/{ACCOUNT}/box"]
    signed = "\n".join([*lines, "restype:container"]).encode()
    signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed, "sha256")).decode()
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
    request = urllib.request.Request(
        f"{endpoint}/box?restype=container", None, headers, method="PUT"
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": (4, 8)}], ids=["v2", "shards"])
def test_a_store_is_replaced_and_updated(endpoint, loopback, layout):
    from obstore.store import AzureStore

    loopback(endpoint)
    settings = {"endpoint": endpoint, "account_name": ACCOUNT, "account_key": KEY}
    name = f"{next(iter(layout))}.zarr"
    url, options = f"az://box/{name}", {"storage_options": settings}
    client = AzureStore("box", prefix=name, client_options={"allow_http": True}, **settings)
    slabio.save({"old": VALUES, "v": VALUES + 1}, url, chunks=2, **layout, **options)
    slabio.save(VALUES, url, "v", mode="w", chunks=4, **layout, **options)
    assert not any("old" in entry["path"] for entry in client.list().collect())
    # Chunks of nothing but NaN are removed, whether they are there or not.
    for rows in (slice(4, None), slice(None)):
        slabio.save(np.nan, url, "v", region=rows, **options)
    slabio.save(np.full((2, 8), np.nan), url, "v", append="dim_0", **options)
    assert not any(entry["path"][-1].isdigit() for entry in client.list().collect())
    slabio.save(VALUES, url, "v", region=slice(1, 7), **options)
    expected = np.pad(VALUES, [(1, 1), (0, 0)], constant_values=np.nan)
    group = zarr.open_consolidated(zarr.storage.ObjectStore(client, read_only=True), mode="r")
    assert_same(group["v"][...], expected)
    assert_same(slabio.load(url, "v", **options).local, expected)
    assert not any(".slabio" in entry["path"] for entry in client.list().collect())
