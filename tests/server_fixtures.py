"""An S3 server and a web server, both on loopback."""

import itertools
import logging
import os
import urllib.request

import pytest

from tests.servers import Bucket, WebServer

_SETTINGS = ("AWS_", "GOOGLE_", "GCE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_", "MSI_")
_buckets = itertools.count()


@pytest.fixture(scope="session")
def moto_endpoint():
    pytest.importorskip("obstore")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def loopback(monkeypatch, tmp_path):
    """``loopback(endpoint)`` leaves a client no other address to go to, and no keys to look for."""
    pytest.importorskip("obstore")
    for name in list(os.environ):
        if name.startswith(_SETTINGS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)

    def confine(endpoint):
        assert endpoint.startswith("http://127.0.0.1:")
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_METADATA_ENDPOINT": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / ".aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / ".aws-credentials"),
            "NETRC": str(tmp_path / ".netrc"),
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "GOOGLE_BASE_URL": endpoint,
            "GOOGLE_SKIP_SIGNATURE": "true",
            "GCE_METADATA_HOST": endpoint.removeprefix("http://"),
            "GCE_METADATA_IP": endpoint.removeprefix("http://"),
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "AZURE_MSI_ENDPOINT": endpoint,
            "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
            "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk=",
        }.items():
            monkeypatch.setenv(name, value)

    return confine


@pytest.fixture
def bucket(moto_endpoint, loopback):
    loopback(moto_endpoint)
    name = f"bucket-{next(_buckets)}"
    request = urllib.request.Request(f"{moto_endpoint}/{name}", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()
    return Bucket(moto_endpoint, name)


@pytest.fixture
def web(tmp_path, loopback):
    """Serves `tmp_path`."""
    with WebServer(tmp_path) as server:
        loopback(server.url)
        yield server
