"""Programs and files of every release keep working. The cache's are in tests/cache/fixtures."""

import json
import pkgutil

import pytest

import slabio
from tests.compatibility.releases import HERE, VALUES, interface
from tests.support import assert_same

RELEASES = sorted(path.parent for path in HERE.glob("*/interface.json"))
STORED = [
    p
    for release in RELEASES
    for p in sorted(release.iterdir())
    if p.suffix not in (".json", ".dist")
]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_signatures_only_grow(release):
    now = interface()
    for name, then in json.loads((release / "interface.json").read_text()).items():
        assert name in now
        assert [p for p in then if p not in now[name]] == [], name
        positional = [p for p in then if p[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        added = [p for p in now[name] if p not in then]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), (
            name
        )


def test_this_version_is_recorded_whole():
    assert (
        json.loads((HERE / slabio.__version__ / "interface.json").read_text()).keys()
        == interface().keys()
    )


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_files_open(path):
    array = slabio.load(path, "v")
    assert_same(array.local.squeeze(), VALUES)
    if path.suffix not in (".npy", ".csv"):
        assert array.coords["x"].values.tolist() == [0.5, 1.5, 2.5]
    if path.suffix in (".h5", ".nc", ".zarr"):
        assert (array.dims, array.attrs["units"], array.coords["x"].attrs["units"]) == (
            ("y", "x"),
            "°C",
            "km",
        )


def test_no_public_name_hides_a_module():
    modules = {module.name for module in pkgutil.iter_modules(slabio.__path__)}
    assert "verbs" in modules
    assert not modules & set(slabio.__all__)
