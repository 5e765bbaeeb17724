"""Helpers that need NumPy only, so that GEMSEO's side can use them too."""

import os
import shutil
from pathlib import Path

import numpy as np

SOAK = os.environ.get("SLABIO_SOAK") == "1"


def assert_same(found, given):
    """Check type, data type, shape and bits, through nested dicts and their order."""
    assert type(found) is type(given), (found, given)
    if isinstance(given, dict):
        assert list(found) == list(given)
        for name in given:
            assert_same(found[name], given[name])
    elif hasattr(given, "tocsr"):
        assert (found.shape, found.dtype) == (given.shape, given.dtype)
        assert (found.tocsr() != given.tocsr()).nnz == 0
    elif isinstance(given, np.ndarray | np.generic):
        assert (found.shape, found.dtype) == (given.shape, given.dtype)
        if given.dtype.char in "gGT":
            np.testing.assert_array_equal(found, given)
        else:
            assert found.tobytes() == given.tobytes(), (found, given)
    else:
        assert ascii(found) == ascii(given)


def folder_of(path):
    return path.with_name(f".{path.name}.slabio")


def alone(path):
    """Return a copy of the HDF5 file without its journal, so that all is read from HDF5."""
    return Path(shutil.copyfile(path, path.with_name("alone-" + path.name)))


def snapshot(folder):
    return {p: p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*")}


def fill(cache, numbers):
    for number in numbers:
        cache.store({"x": float(number)}, {"y": number * 2.0})


def xs(cache):
    return [np.asarray(entry.inputs["x"]).item() for entry in cache]
