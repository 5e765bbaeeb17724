"""Writing gzip HDF5 beside h5py at level 4, with the size of the file beside the speed."""

import os
import statistics
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import slabio
from benchmarks.fields import archived, rows_by_field, write_row
from benchmarks.harness import MIB, Row
from benchmarks.hdf5 import read_h5py, write_h5py

SIZES = {"1 MiB": MIB, "64 KiB": MIB // 16}


def gzip_rows(path, field):
    values = field.values
    for size, level in [("1 MiB", None), ("64 KiB", None), ("1 MiB", 1)]:
        shape = field.chunks(SIZES[size])
        yield write_row(
            f"HDF5 gzip{' level 1' * bool(level)}, {field.label}, {size} chunks: write",
            path,
            values,
            partial(slabio.save, values, path, "v", compression="gzip", level=level, chunks=shape),
            {"h5py at level 4": partial(write_h5py, path, values, shape)},
            read_h5py,
        )


def real_fields_row(path, data):
    """One row for all real fields, each repeated to 16 MiB.

    Both writers get slabio's default chunks for one repeat, so that no chunk holds a value twice.
    """
    found, growths = [], []
    for block in archived(data):
        slabio.save(block, path, "v", compression="gzip", mode="w")
        with h5py.File(path) as file:
            chunks = file["v"].chunks
        values = np.concatenate([block] * -(-16 * MIB // block.nbytes))
        ours = partial(slabio.save, values, path, "v", compression="gzip", chunks=chunks, mode="w")
        peer = partial(write_h5py, path, values, chunks)
        ours()
        size = path.stat().st_size
        peer()
        growths.append(size / path.stat().st_size - 1)
        check = partial(np.testing.assert_array_equal, desired=values)  # Some fields hold NaN.
        found.append(write_row("", path, values, ours, {"h5py": peer}, read_h5py, check))
    ratios = [row.ratio for row in found]
    return Row(
        f"HDF5 gzip, median of {len(found)} real fields: write",
        statistics.median(row.seconds for row in found),
        "h5py at level 4",
        statistics.median(ratios),
        note=f"{min(ratios):.2g}× to {max(ratios):.2g}×; files {min(growths):+.1%} to "
        f"{max(growths):+.1%}, median {statistics.median(growths):+.1%}",
    )


def rows(folder):
    if data := os.environ.get("SLABIO_TEST_DATA"):
        yield real_fields_row(folder / "a.h5", Path(data))
    yield from rows_by_field(partial(gzip_rows, folder / "a.h5"))
