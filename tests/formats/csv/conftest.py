import pytest

import slabio
from slabio.formats.csv import lazy_polars as runtime
from slabio.formats.csv import parse, scan


@pytest.fixture(params=["kernel", "polars", "python"])
def engine(request, monkeypatch):
    """Each way to parse: the compiled kernel, polars alone, and neither, as after a fork."""
    if request.param == "kernel" and runtime.kernel is None:
        pytest.skip("the CSV kernel was not compiled")
    if request.param != "kernel":
        monkeypatch.setattr(runtime, "kernel", None)
    monkeypatch.setattr(runtime, "_inherited", request.param == "python")
    monkeypatch.setattr(parse, "_WORTH_POLARS", 0)
    return request.param


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    """Load bytes or a string as a file, cut into pieces of about `piece` characters."""

    def load(content, piece=scan.PIECE, name="table.csv", **options):
        monkeypatch.setattr(scan, "PIECE", piece)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return slabio.load(path, **options)

    return load
