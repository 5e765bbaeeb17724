"""ParFlow output to compressed HDF5 and back for another topology, then through every format."""

import os
from pathlib import Path

import numpy as np

import slabio

source = Path(os.environ.get("SLABIO_TEST_DATA", ""), "parflow/run-2x2x1/LW.out.press.00001.pfb")
if not source.exists():
    source = Path("generated.pfb")
    slabio.save(np.random.default_rng(0).normal(size=(6, 32, 45)), source, topology=(2, 2, 1))

pressure = slabio.load(source, split="y")
slabio.save(pressure, "pressure.h5", "pressure", compression="gzip")
slabio.save(slabio.load("pressure.h5", split="x"), "input.pfb", topology=(3, 1, 2))
slabio.save(slabio.load("input.pfb", split="z"), "again.pfb", topology=(2, 2, 1))
assert Path("again.pfb").read_bytes() == source.read_bytes()

for suffix in (".nc", ".zarr", ".npy", ".csv"):
    slabio.convert("pressure.h5", f"top{suffix}", select={"z": -1})
    assert np.array_equal(slabio.load(f"top{suffix}").gather(), pressure.gather()[-1])
print(f"rank {pressure.comm.rank} of {pressure.comm.size}: bit for bit")
