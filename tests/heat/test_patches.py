"""The example that feeds a DataLoader, with workers that are forked and that are spawned."""

import numpy as np
import pytest

import slabio
from tests.heat.support import torch
from tests.support import ROOT, assert_same, sample


@pytest.fixture(autouse=True)
def alone():
    if slabio.world().size > 1:
        pytest.skip("this starts its own processes")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_deliver_the_cells_of_the_file(tmp_path, monkeypatch, start_method):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from patches import Patches, loader

    values = sample((9, 40, 50), "f4")
    slabio.save(values, tmp_path / "a.nc", "v", chunks=(2, 16, 16), compression="gzip")
    patches = Patches(slabio.open(tmp_path / "a.nc", comm=slabio.SELF)["v"], size=12, count=100)
    assert_same(patches[0], values[patches.selection(0)])  # The workers inherit what this keeps.
    delivered = torch.cat(list(loader(patches, 2, start_method))).numpy()
    assert_same(delivered, np.stack([values[patches.selection(n)] for n in range(100)]))
    assert len({patch.tobytes() for patch in delivered}) > 90


def test_the_model_learns(mpi, tmp_path):
    out = mpi(0, ROOT / "examples/patches.py", cwd=tmp_path).stdout
    first, _, last = (float(line.split()[-1]) for line in out.splitlines())
    assert last < first / 5
