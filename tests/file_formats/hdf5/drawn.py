"""Hypothesis strategies for the datasets that h5py can be asked to create."""

import ctypes
import math

import numpy as np
from h5py import h5d, h5p, h5t
from hypothesis import reject
from hypothesis import strategies as st

from slabio.file_formats.hdf5.pipeline import plugins
from tests.support import sample

HDF5 = ctypes.CDLL(h5p.__file__)
TYPES = ["u1", "<i2", ">i2", "<u4", ">i8", "<f2", "<f4", ">f4", "<f8", "c8", "?", "S1", "S3"]
FILTERS = {
    "none": dict,
    "gzip": lambda: {"compression": "gzip"},
    "lzf": lambda: {"compression": "lzf"},
    "szip": lambda: {"compression": "szip", "compression_opts": ("nn", 2)},
    "szip, entropy": lambda: {"compression": "szip", "compression_opts": ("ec", 4)},
    "zstd": lambda: plugins().Zstd(),
    "blosc": lambda: plugins().Blosc(),
    "blosc2": lambda: plugins().Blosc2(),
    "blosc2, zstd": lambda: plugins().Blosc2("zstd", filters=2),
    "bzip2": lambda: plugins().BZip2(),
    "lz4": lambda: plugins().LZ4(),
    "lz4, blocks": lambda: plugins().LZ4(nbytes=32),
    "bitshuffle": lambda: plugins().Bitshuffle(cname="none"),
    "bitshuffle, lz4": lambda: plugins().Bitshuffle(cname="lz4"),
    "bitshuffle, zstd": lambda: plugins().Bitshuffle(16, cname="zstd"),
}


def values_of(shape, dtype, seed):
    """Random values for an odd seed, and for an even one runs that any filter can compress."""
    dtype, count = np.dtype(dtype), math.prod(shape)
    if dtype.kind in "SO":
        words = np.array(["a", "bc", "def", ""], dtype)
        return words[np.random.default_rng(seed).integers(0, 4, count)].reshape(shape)
    if seed % 2:
        values = sample(shape, dtype.newbyteorder("="), seed)
        values[values != values] = 0  # A NaN would be saved as the variable's _FillValue.
        return values
    return (np.arange(count) // 9 + seed + 1).astype(dtype.newbyteorder("=")).reshape(shape)


def boxes(shape):
    def side(n):
        ends = st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True)
        return ends.map(lambda ends: slice(*sorted(ends))) if n else st.just(slice(0, 0))

    return st.tuples(*map(side, shape))


@st.composite
def file_options(draw):
    low = draw(st.sampled_from(["latest", "earliest", "v108", "v110"]))
    return {"libver": (low, "latest"), "userblock_size": draw(st.sampled_from([0, 512, 4096]))}


def create_dataset(draw, file, name):
    """Create a dataset, and write all of it, some boxes or nothing."""
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    properties, options = h5p.create(h5p.DATASET_CREATE), {}
    layout = draw(st.sampled_from([h5d.CHUNKED] * 6 + [h5d.CONTIGUOUS, h5d.COMPACT]))
    properties.set_layout(layout)
    if layout == h5d.CHUNKED:
        options = _chunk_options(draw, shape)
        if draw(st.integers(0, 7)) == 7:
            HDF5.H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2)
    if draw(st.integers(0, 3)) == 3:
        properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    fill = draw(st.sampled_from(["default", "set", "set, never written", "undefined"]))
    options["fill_time"] = "never" if "never" in fill else "ifset"
    if fill.startswith("set"):
        options["fillvalue"] = np.ones((), dtype)[()]
    elif fill == "undefined":
        undefine_fill_value(properties)
    try:
        dataset = file.create_dataset(name, shape, dtype, dcpl=properties, **options)
    except ValueError:
        reject()  # szip, for one, takes neither every type nor tiny chunks.
    # Where HDF5 allocates storage without filling it, the file's bytes are undefined.
    is_whole = fill == "undefined" and layout != h5d.CHUNKED
    is_whole |= properties.get_alloc_time() == h5d.ALLOC_TIME_EARLY and fill not in (
        "default",
        "set",
    )
    written = st.lists(boxes(shape), min_size=fill == "undefined", max_size=2)
    for box in [...] if is_whole or not draw(st.booleans()) else draw(written):
        size = np.empty(shape)[box].shape
        dataset[box] = values_of(size, dtype, draw(st.integers(0, 3)))


def _chunk_options(draw, shape):
    options = {
        "chunks": tuple(draw(st.integers(1, n)) for n in shape),
        "maxshape": tuple(draw(st.sampled_from([n, None, n + 5])) for n in shape),
        "shuffle": draw(st.booleans()),
        **FILTERS[draw(st.sampled_from(list(FILTERS)))](),
    }
    return options | {"fletcher32": draw(st.integers(0, 3)) == 3}


def undefine_fill_value(properties):
    kind = ctypes.c_int64(h5t.NATIVE_DOUBLE.id)
    assert HDF5.H5Pset_fill_value(ctypes.c_int64(properties.id), kind, None) == 0
