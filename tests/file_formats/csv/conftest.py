import pytest

import slabio
from slabio.file_formats.csv import routines, survey


@pytest.fixture(params=["C", "polars"])
def engine(request, monkeypatch):
    """With the C routines, and without them."""
    if request.param == "C" and routines.compiled is None:
        pytest.skip("the C routines of CSV were not compiled")
    if request.param != "C":
        monkeypatch.setattr(routines, "compiled", None)
    return request.param


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    """Load bytes or a string as a file, cut into pieces of about `piece` characters."""

    def load(content, piece=survey.PIECE, name="table.csv", **options):
        monkeypatch.setattr(survey, "PIECE", piece)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return slabio.load(path, **options)

    return load
