"""What is too large, too deep or damaged is refused with a reason."""

import json

import h5py
import numpy as np
import pytest

import slabio
from tests.support import SOAK


@pytest.mark.parametrize("select", [None, slice(None, None, -2)])
@pytest.mark.parametrize("shape", [(10**14,), (10**7, 10**7)])
def test_a_slab_larger_than_memory_is_refused(tmp_path, shape, select):
    import zarr

    chunks = (10,) * len(shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", shape, "f8", chunks=chunks)
    zarr.create_array(tmp_path / "a.zarr", shape=shape, chunks=chunks, dtype="f8")
    for path in tmp_path.iterdir():
        with pytest.raises(MemoryError, match=r"GiB.*select a part.*slabio\.convert"):
            slabio.load(path, select=select)
        assert slabio.load(path, select=(-1,) * len(shape)).local == 0


@pytest.mark.parametrize("suffix", [".h5", ".nc", ".zarr"])
@pytest.mark.sweep
def test_dimensions_and_nesting(folder, suffix):
    path, name = folder / f"a{suffix}", "g/" * 64 + "v"
    slabio.save(np.ones((1,) * 32), path, name, compression="gzip")
    with pytest.raises(ValueError, match=r"33 dimensions, and a file holds 32"):
        slabio.save(np.ones((1,) * 33), path, "v", mode="w")
    with pytest.raises(ValueError, match=r"2064 groups deep, and a file holds 64"):
        slabio.save(np.ones(1), path, "g/" * 2000 + name, mode="w")
    assert slabio.load(path).ndim == 32


def test_reading_deep_and_circular_groups(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["v"] = [1]
        file.create_group("g")["back"] = file
    assert list(slabio.open(path)) == ["v"]
    with h5py.File(path, "r+") as file:
        file.create_group("h/" * 200)
    with pytest.warns(UserWarning, match="more than 100 deep; name the variable"):
        assert list(slabio.open(path)) == ["v"]
    with pytest.raises(slabio.FormatError, match="more than 100 deep"):
        slabio.convert(path, tmp_path / "b.h5")
    assert slabio.load(path, "v").local == 1


@pytest.mark.timeout(3600)
def test_damaged_hdf5_files(mpi, scratch):
    result = mpi(0, "-m", "tests.faults.damage", scratch, 1000 if SOAK else 40, timeout=3500)
    counts = json.loads(result.stdout)
    print(f"\ndamaged files: {counts}")
    assert "wrong" not in counts, result.stderr
    assert counts["FormatError"] > 10
