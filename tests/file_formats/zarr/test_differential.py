"""Any array that zarr-python can create is read as zarr-python reads it, and updated for it."""

import tempfile
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import slabio
from tests.support import SOAK, assert_same, orthogonal, sample

pytestmark = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore::FutureWarning"
)
TYPES = ["?", "u1", ">i2", "<i4", "u8", "f2", ">f4", "f8", "c8", "M8[s]", "S3", "U2", "T"]
V2_COMPRESSORS = [
    None,
    numcodecs.Zlib(),
    numcodecs.GZip(),
    numcodecs.Zstd(checksum=True),
    numcodecs.Blosc("zstd", shuffle=-1),
    numcodecs.LZ4(),
    numcodecs.BZ2(),
]
V3_COMPRESSORS = [
    {"name": "gzip", "configuration": {"level": 1}},
    {"name": "zstd", "configuration": {"level": -1, "checksum": False}},
    zarr.codecs.BloscCodec(shuffle="bitshuffle"),
    zarr.codecs.Crc32cCodec(),
    {"name": "numcodecs.zlib", "configuration": {}},
    {"name": "numcodecs.adler32", "configuration": {}},
]


def values_of(shape, dtype, seed):
    """Random values in native byte order."""
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.kind in "biufc":
        return sample(shape, dtype, seed)
    numbers = np.asarray(sample(shape, "u1", seed) % 100)
    return numbers.astype(dtype)


@st.composite
def arguments(draw):
    """The arguments of `zarr.create_array`, for a store of version 2 or 3."""
    shape = draw(array_shapes(min_dims=0, max_dims=3, max_side=6))
    dtype, version = np.dtype(draw(st.sampled_from(TYPES))), draw(st.sampled_from([2, 3]))
    chunks = tuple(draw(st.integers(2, 4)) for _ in shape)
    fills = [values_of((), dtype, 9)[()], np.zeros((), dtype)[()]]
    fills += [np.nan] * (dtype.kind == "f") + [None] * (version == 2 and dtype.kind in "iuf")
    separator = draw(st.sampled_from("./"))
    scheme = "v2" if version == 2 else draw(st.sampled_from(["default", "v2"]))
    options = {
        "shape": shape,
        "dtype": dtype,
        "chunks": chunks,
        "fill_value": draw(st.sampled_from(fills)),
        "chunk_key_encoding": {"name": scheme, "separator": separator},
        "config": {"write_empty_chunks": draw(st.booleans())},
    }
    if version == 2:
        filters = [[], [numcodecs.Shuffle(dtype.itemsize)]]
        filters += [[numcodecs.Delta(dtype)]] * (dtype.kind in "iu")
        return version, options | {
            "order": draw(st.sampled_from("CF")),
            "filters": "auto" if dtype.kind == "T" else draw(st.sampled_from(filters)),
            "compressors": draw(st.sampled_from(V2_COMPRESSORS)),
        }
    options["compressors"] = draw(st.lists(st.sampled_from(V3_COMPRESSORS), max_size=2))
    if dtype.kind in "iufc":
        endian = draw(st.sampled_from(["little", "big"]))
        options["serializer"] = zarr.codecs.BytesCodec(endian=endian)
    if shape and draw(st.booleans()):
        order = draw(st.permutations(range(len(shape))))
        options["filters"] = [zarr.codecs.TransposeCodec(order=order)]
    if shape and draw(st.booleans()):
        options["shards"] = {
            "shape": tuple(n * draw(st.integers(1, 2)) for n in chunks),
            "index_location": draw(st.sampled_from(["start", "end"])),
        }
    return version, options


@st.composite
def boxes(draw, shape):
    starts = [draw(st.integers(0, n - 1)) for n in shape]
    return tuple(
        slice(start, draw(st.integers(start + 1, n)), draw(st.integers(1, 2)))
        for start, n in zip(starts, shape, strict=True)
    )


def comparable(values):
    values = np.asarray(values)
    if values.dtype.kind == "T":
        return values.astype(object)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


@pytest.mark.timeout(1800)
@settings(max_examples=400 if SOAK else 15)
@given(drawn=arguments(), consolidated=st.booleans(), data=st.data())
def test_reads_and_updates_agree_with_zarr_python(drawn, consolidated, data):
    def by_zarr(name):
        array = zarr.open_group(path, mode="r")[name]
        return comparable(np.asarray(array[...], array.dtype))

    def check():
        for name, values in expected.items():
            assert_same(by_zarr(name), values)

    version, options = drawn
    shape, dtype = options["shape"], options["dtype"]
    with tempfile.TemporaryDirectory() as folder:
        group = zarr.create_group(path := Path(folder, "a.zarr"), zarr_format=version)
        array, written = group.create_array("v", **options), data.draw(boxes(shape))
        array[(*written, ...)] = values_of(shape, dtype, 0)[(*written, ...)]
        if consolidated:
            zarr.consolidate_metadata(path)
        expected = {"v": by_zarr("v")}
        assert_same(slabio.load(path, "v").local, expected["v"])
        picks = tuple(data.draw(st.lists(st.integers(0, n - 1), min_size=1)) for n in shape)
        assert_same(slabio.load(path, "v", select=picks).local, orthogonal(expected["v"], picks))

        region = (*data.draw(boxes(shape)), ...)
        expected["v"][region] = block = comparable(values_of(shape, dtype, 1)[region])
        slabio.save(block, path, "v", region=region)
        check()

        if shape:
            axis, steps = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.integers(1, 4))
            block = comparable(values_of((*shape[:axis], steps, *shape[axis + 1 :]), dtype, 2))
            expected["v"] = np.concatenate([expected["v"], block], axis)
            slabio.save(block, path, "v", append=f"dim_{axis}")
            check()

        expected["g/w"] = comparable(values_of((3,), dtype, 3))
        slabio.save(slabio.distribute(expected["g/w"], dims=["n"]), path, "g/w", mode="a")
        check()
