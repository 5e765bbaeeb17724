"""What a release has stored opens whole, and the examples of its manual run."""

import json
import os
import pkgutil
import shutil
import sys
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import slabio
from tests.compatibility import record
from tests.compatibility.record import FILES, HERE, LOSSY, VALUES, steps
from tests.support import assert_same


def recorded(*patterns):
    paths = sorted(path for pattern in patterns for path in HERE.glob(f"[0-9]*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    return lambda folder: monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))


@recorded(*FILES)
def test_stored_files_open(path):
    array = slabio.load(path, "v")
    if path.stem in LOSSY:
        np.testing.assert_allclose(array.local, VALUES, atol=0.01)
    else:
        assert_same(array.local.squeeze(), VALUES)
    if path.suffix not in (".npy", ".csv"):
        assert array.coords["x"].values.tolist() == [0.5, 1.5, 2.5]
    if path.suffix in (".h5", ".nc", ".zarr"):
        units = array.attrs["units"], array.coords["x"].attrs["units"]
        assert (array.dims, units) == (("y", "x"), ("°C", "km"))


def assert_steps(name, *numbers, times):
    array = slabio.load(name, "v")
    assert_same(array.local, steps(*numbers).local)
    assert array.coords["time"].values.tolist() == times


@recorded("writer/*")
def test_a_writers_file_is_continued(path, enter_copy):
    enter_copy(path.parent)
    with slabio.Writer(path.name, mode="a") as out:
        out.write({"v": slabio.distribute(VALUES + 2, dims=("y", "x"))}, at=2.0)
    assert_steps(path.name, 0, 1, 2, times=[0, 1, 2])


@pytest.mark.skipif(sys.platform != "linux", reason="the indexes name their sources through /proc")
@recorded("indexes/all.*")
def test_an_index_is_followed(path, enter_copy):
    enter_copy(path.parent)
    for source in record.SOURCES:
        os.utime(source, ns=(record.MODIFIED, record.MODIFIED))
    assert_steps(path.name, 0, 1, times=[0, 1])


def translate_identities():
    """Make a copied list of renames know the copies of its files, as it knew the originals."""
    for manifest in Path().glob(".*.slabio/*/moves.json"):
        text, now = manifest.read_text(), record.identities()
        for name, then in json.loads(Path(".identities.json").read_text()).items():
            text = text.replace(str(then), str(now.get(name)))
        manifest.write_text(text)


@recorded("killed/*")
def test_what_a_killed_writer_has_left_is_recovered(path, enter_copy):
    enter_copy(path)
    translate_identities()
    (hidden,) = Path().glob(".*.slabio")
    if path.name.endswith("pfb"):
        assert_same(slabio.load("*.pfb", stack="time").local[:, 0], steps(7, 8).local)
        assert {dist.read_text() for dist in Path().glob("*.dist")} == {"0\n132\n"}
    else:
        # A list of renames is completed, and all else is taken back.
        name, kept = hidden.stem[1:], [0, 1, 2] if path.name.startswith("renames") else [0, 1]
        assert_steps(name, *kept, times=kept)
        slabio.save(steps(5), name, "v", append="time")
        library = {".zarr": zarr.open_group, ".h5": h5py.File, ".nc": netCDF4.Dataset}
        found = library[Path(name).suffix](name)["v"][...]
        assert_same(np.ma.filled(found, np.nan), steps(*kept, 5).local)
    assert not hidden.exists()


@pytest.mark.sweep
@recorded("manual/*.txt")
def test_the_examples_of_a_manual_run(path, mpi, tmp_path):
    shutil.copyfile(path, tmp_path / "page.py")
    mpi(0, "page.py", cwd=tmp_path)


def test_no_public_name_hides_a_module():
    modules = {module.name for module in pkgutil.iter_modules(slabio.__path__)}
    assert "cache" in modules
    assert not modules & set(slabio.__all__)
