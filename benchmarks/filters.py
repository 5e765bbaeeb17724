"""Whole reads of HDF5 datasets behind the filters that instruments use, beside h5py."""

import h5py
import numpy as np

from benchmarks.harness import field
from benchmarks.hdf5 import read_h5py, reads
from slabio.file_formats.hdf5.pipeline import plugins

SHAPE = (128, 514, 1030)
"""129 MiB of a detector's 16-bit frames."""
CHUNKS = (1, *SHAPE[1:])
SOURCE_FILES = 4


def frames():
    """Counts of photons on a smooth background."""
    background = field(SHAPE[1:], "f4") - 258
    return np.random.default_rng(0).poisson(background, SHAPE).astype("u2")


def write(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=values, chunks=CHUNKS, **options)


def write_master(path, values, interleaved, **options):
    """A virtual dataset whose source files hold runs of frames, or take turns frame by frame."""
    layout, share = h5py.VirtualLayout(values.shape, values.dtype), len(values) // SOURCE_FILES
    for n in range(SOURCE_FILES):
        part = slice(n, None, SOURCE_FILES) if interleaved else slice(n * share, (n + 1) * share)
        write(path.with_name(f"frames{n}.h5"), values[part], **options)
        layout[part] = h5py.VirtualSource(f"frames{n}.h5", "v", values[part].shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("v", layout)


def rows(folder):
    values, path, bitshuffle = frames(), folder / "source.h5", plugins().Bitshuffle(cname="lz4")

    def read(name):
        return reads(f"HDF5 {name}: read", path, values, {"h5py": read_h5py}, None, False)

    for name, options in {
        "bitshuffle with LZ4": bitshuffle,
        "bitshuffle with zstd": plugins().Bitshuffle(cname="zstd"),
        "LZ4": {"shuffle": True, **plugins().LZ4()},
        "LZF": {"shuffle": True, "compression": "lzf"},
        "Blosc2": plugins().Blosc2(),
        "szip": {"compression": "szip"},
    }.items():
        write(path, values, **options)
        yield from read(name)
    write_master(path, values, False, **bitshuffle)
    yield from read("virtual, bitshuffle with LZ4")
    write_master(path, values, True, **bitshuffle)
    yield from read("virtual with interleaved frames, through h5py")
    write(path, values, scaleoffset=0)
    yield from read("scale-offset, through h5py")
