import pytest

import slabio
from slabio.file_formats.csv import kernel, lazy_polars, parse, scan


@pytest.fixture(params=["kernel", "general", "forked"])
def engine(request, monkeypatch):
    """The C kernel, the general path, and the general path without polars, as after a fork."""
    if request.param == "kernel" and kernel.compiled is None:
        pytest.skip("the CSV kernel was not compiled")
    if request.param != "kernel":
        monkeypatch.setattr(kernel, "compiled", None)
    monkeypatch.setattr(lazy_polars, "_forked_after_import", request.param == "forked")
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
