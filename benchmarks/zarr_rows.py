"""Zarr v3, read and written beside zarrs and TensorStore."""

import os
import statistics
from functools import partial

import zarr
from zarr.codecs import BloscCodec, ZstdCodec

import slabio
from benchmarks.harness import Row, equal_to, evict, field, race, remove
from benchmarks.limits import bare_read, bare_write, chunks_of, codec_alone
from slabio.engine.chunked.filters import Blosc, Zstd

SHAPE = (66, 500, 516)
"""130 MiB of float64, which none of the chunks divide."""
CHUNKS = {"1 MiB": (16, 64, 128), "64 KiB": (8, 16, 64), "16 KiB": (4, 16, 32)}
SHARDS = (32, 128, 256)
COMPRESSORS = {
    "zstd": ZstdCodec(level=3),
    "blosc": BloscCodec(cname="lz4", clevel=5, shuffle="shuffle", typesize=8),
    "none": None,
}
LAYOUTS = [
    ("zstd", "1 MiB", False),
    ("zstd", "64 KiB", False),
    ("zstd", "16 KiB", False),
    ("zstd", "64 KiB", True),
    ("blosc", "1 MiB", False),
    ("blosc", "64 KiB", False),
    ("none", "1 MiB", False),
    ("none", "64 KiB", False),
]
COLD = {("zstd", "1 MiB", False), ("zstd", "64 KiB", False), ("zstd", "64 KiB", True)}
ZARRS = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}
# TensorStore syncs each file unless told not to; the others do not sync a new store.
_CONTEXT = {
    "file_io_sync": False,
    "data_copy_concurrency": {"limit": len(os.sched_getaffinity(0))},
}


def label(compression, size, sharded):
    return f"{compression}, {size} chunks" + " in shards" * sharded


def create(path, values, compression, size, sharded):
    return zarr.create_array(
        path,
        shape=values.shape,
        dtype=values.dtype,
        chunks=CHUNKS[size],
        shards=SHARDS if sharded else None,
        compressors=COMPRESSORS[compression],
    )


def write_through(config, path, values, *layout):
    with zarr.config.set(config):
        create(path, values, *layout)[...] = values


def read_through(config, path):
    with zarr.config.set(config):
        return zarr.open_array(path, mode="r")[...]


def _spec(path):
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        "context": _CONTEXT,
    }


def _open(spec, **settings):
    import tensorstore  # The pipeline's rows share this module, and do without it.

    return tensorstore.open(spec, **settings).result()


def read_tensorstore(path):
    return _open(_spec(path)).read().result()


def write_tensorstore(path, values, metadata):
    store = _open({**_spec(path), "metadata": metadata}, create=True)
    store.write(values, can_reference_source_data_indefinitely=True).result()


def geometric_mean(name, rows):
    mean = statistics.geometric_mean(row.ratio for row in rows)
    seconds = statistics.geometric_mean(row.seconds for row in rows)
    return Row(name, seconds, "the fastest in each row", mean, note=f"{len(rows)} rows")


def limits(folder, values, compression, chunks):
    if compression == "none":
        bare_write(folder / "whole", values)
        return partial(bare_read, folder / "whole"), partial(bare_write, folder / "bare", values)
    codec = Zstd() if compression == "zstd" else Blosc(values.itemsize)
    return codec_alone(codec, chunks_of(values, chunks))


def _layout_rows(folder, values, layout):
    compression, size, sharded = layout
    source, path = folder / "source.zarr", folder / "written.zarr"
    remove(source)
    write_through(ZARRS, source, values, *layout)
    metadata = zarr.open_array(source).metadata.to_dict()
    shards = SHARDS if sharded else None
    decode, encode = limits(folder, values, compression, CHUNKS[size])
    yield race(
        f"Zarr write, {label(*layout)}",
        partial(
            slabio.save, values, path, chunks=CHUNKS[size], shards=shards, compression=compression
        ),
        {
            "zarrs": partial(write_through, ZARRS, path, values, *layout),
            "TensorStore": partial(write_tensorstore, path, values, metadata),
        },
        check=lambda _: equal_to(values)(read_tensorstore(path)),
        before=partial(remove, path, folder / "bare"),
        nbytes=values.nbytes,
        limit=encode,
    )
    for is_cold in (False, True)[: 1 + (layout in COLD)]:
        yield race(
            f"Zarr read, {label(*layout)}" + ", cold" * is_cold,
            lambda: slabio.load(source).local,
            {
                "zarrs": partial(read_through, ZARRS, source),
                "TensorStore": partial(read_tensorstore, source),
            },
            check=equal_to(values),
            before=partial(evict, source) if is_cold else None,
            nbytes=values.nbytes,
            limit=None if is_cold else decode,
        )


def rows(folder):
    values, done = field(SHAPE), []
    for layout in LAYOUTS:
        for row in _layout_rows(folder, values, layout):
            done.append(row)
            yield row
    yield geometric_mean("Zarr, geometric mean", done)
