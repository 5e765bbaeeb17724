"""Writing gzip HDF5 beside h5py at level 4, with the size of the file beside the speed."""

import os
import statistics
from functools import partial
from pathlib import Path

import h5py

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
    """One row for all real fields, in the chunks that slabio chooses, which h5py is given too."""
    found, growths = [], []
    for values in archived(data):
        ours = partial(slabio.save, values, path, "v", compression="gzip", mode="w")
        ours()
        with h5py.File(path) as file:
            peer = partial(write_h5py, path, values, file["v"].chunks)
        size = path.stat().st_size
        peer()
        growths.append(size / path.stat().st_size - 1)
        found.append(write_row("", path, values, ours, {"h5py": peer}, read_h5py))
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
