import pytest

from slabio.file_formats import registry


@pytest.fixture(autouse=True)
def no_lasting_plugins(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
