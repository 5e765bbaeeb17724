"""Writing Zarr with ``shuffle=True``, beside zarrs and TensorStore, with sizes."""

from functools import partial

import zarr

import slabio
from benchmarks.fields import rows_by_field, write_row
from benchmarks.harness import MIB
from benchmarks.zarr_rows import ZARRS, read_tensorstore, write_tensorstore


def shuffle_rows(path, field):
    values, shape = field.values, field.chunks(MIB)
    ours = partial(slabio.save, values, path, chunks=shape, shuffle=True)
    ours()
    codecs = {"their default": "auto"}
    if field.is_precise:
        codecs["the same codec"] = zarr.open_array(path).compressors

    def with_zarrs(compressors):
        with zarr.config.set(ZARRS):
            zarr.create_array(path, data=values, chunks=shape, compressors=compressors)

    for which, compressors in codecs.items():
        like = zarr.create_array(
            {}, shape=values.shape, dtype=values.dtype, chunks=shape, compressors=compressors
        )
        peers = {
            "zarrs": partial(with_zarrs, compressors),
            "TensorStore": partial(write_tensorstore, path, values, like.metadata.to_dict()),
        }
        name = f"Zarr zstd with shuffle, {field.label}: write, beside {which}"
        yield write_row(name, path, values, ours, peers, read_tensorstore)


def rows(folder):
    return rows_by_field(partial(shuffle_rows, folder / "a.zarr"))
