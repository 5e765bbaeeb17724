"""What a short script imports."""

import subprocess
import sys

import h5py
import numpy as np

import slabio


def run(script, folder):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_load_imports_nothing_that_saves_or_joins(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(3.0)
    modules = run("import slabio, sys; slabio.load('a.h5'); print(*sys.modules)", tmp_path)
    assert "slabio.file_formats.hdf5" in modules
    unused = ("slabio.saving", "slabio.cache", "slabio.engine.storage.remote", "xarray", "zarr")
    assert [name for name in modules if name.startswith(unused)] == []


def test_every_public_name_can_be_the_first_that_is_used(tmp_path):
    script = f"""
import importlib, sys
for name in {slabio.__all__}:
    getattr(importlib.import_module("slabio"), name)
    for module in [module for module in sys.modules if module.startswith("slabio")]:
        del sys.modules[module]
    print(name)
"""
    assert run(script, tmp_path) == slabio.__all__


def test_a_build_without_the_c_routines_warns_once(tmp_path):
    script = """
import sys, warnings, numpy as np, slabio
sys.modules["slabio.engine.native._copies"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        slabio.save(np.ones(3), "a.npy")
        assert slabio.load("a.npy").local.sum() == 3
print(sum("without its C routines" in str(warning.message) for warning in caught))
"""
    assert run(script, tmp_path) == ["1"]
