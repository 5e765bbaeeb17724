"""Writing gzip HDF5 beside h5py at level 4, with the size of the file beside the speed."""

from functools import partial

import slabio
from benchmarks.fields import rows_by_field, write_row
from benchmarks.harness import MIB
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


def rows(folder):
    return rows_by_field(partial(gzip_rows, folder / "a.h5"))
