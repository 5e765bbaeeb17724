"""HDF5's filter pipeline and chunk calls, where slabio does their work itself."""

import zlib

import h5py
import numpy as np
import pytest

import slabio
from tests.support import assert_same, sample


def both_read(path, expected):
    with h5py.File(path) as file:
        assert_same(file["v"][...], expected)
    assert_same(slabio.load(path, "v").local, expected)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    ("shape", "maxshape"),
    [((4, 4), None), ((8, 4), None), ((8, 4), (None, 4)), ((8, 4), (None,) * 2)],
)
def test_a_rewritten_chunk_of_the_same_size_loses_its_filter_mask(
    tmp_path, libver, shape, maxshape
):
    """With each kind of chunk index: B-trees, single chunk, fixed and extensible array."""
    values = sample(shape, "i4")
    with h5py.File(path := tmp_path / "a.h5", "w", libver=libver) as file:
        dataset = file.create_dataset(
            "v", data=values, chunks=(4, 4), maxshape=maxshape, shuffle=True
        )
        file.flush()
        dataset.id.write_direct_chunk((0, 0), bytes(65), filter_mask=1)
        dataset.id.write_direct_chunk((0, 0), values[:4].tobytes(), filter_mask=1)
    both_read(path, values)
    values[1, 1] = 123456789
    slabio.save(values[1, 1], path, "v", region=(1, 1))
    both_read(path, values)


def test_each_bit_of_a_mask_skips_one_filter_in_the_files_order(tmp_path):
    values = sample((4, 8), "i4")
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((1, 8))
    properties.set_deflate(1)
    properties.set_shuffle()  # After deflate, so on a length that is no multiple of the item size.
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", values.shape, "i4", dcpl=properties)
        dataset[0] = values[0]
        shuffled = values[1].view("u1").reshape(8, 4).T.tobytes()
        for row, data in enumerate([shuffled, zlib.compress(values[2]), values[3].tobytes()], 1):
            dataset.id.write_direct_chunk((row, 0), data, filter_mask=row)
    both_read(path, values)
    values[:, 2] = 5
    slabio.save(5, path, "v", region=(..., 2))
    both_read(path, values)


@pytest.mark.parametrize("userblock", [0, 512])
def test_cells_beyond_the_end_of_an_edge_chunk_hold_the_fill_value(tmp_path, userblock):
    """They show when another program extends the dataset."""
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=userblock) as file:
        options = {"chunks": (4,), "maxshape": (None,), "compression": "gzip", "fletcher32": True}
        file.create_dataset("v", (0,), "i2", fillvalue=-9, **options)
    for value in (1, 2):
        slabio.save(np.int16(value), path, "v", append="t")
    with h5py.File(path, "r+") as file:
        file["v"].resize((6,))
    both_read(path, np.array([1, 2, -9, -9, -9, -9], "i2"))


@pytest.mark.parametrize("strategy", ["fsm", "page"])
def test_updates_among_free_space_that_is_tracked_in_the_file(tmp_path, strategy):
    """Rewritten chunks land where other chunks, or metadata, were a moment ago."""
    random, values = np.random.default_rng(3), np.zeros((40, 40))
    with h5py.File(path := tmp_path / "a.h5", "w", fs_strategy=strategy, fs_persist=True) as file:
        file.create_dataset("v", data=values, chunks=(8, 8), compression="gzip")
    for turn in range(8):
        region = tuple(slice(start, start + 22) for start in random.integers(0, 18, 2))
        values[region] = random.random((22, 22)).round(turn % 3 * 4)
        slabio.save(values[region], path, "v", region=region)
        both_read(path, values)


def test_a_chunk_that_inflates_past_its_size_or_fails_its_checksum(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name, size in (("long", 2**24), ("short", 4)):
            dataset = file.create_dataset(name, (8,), "u1", compression="gzip")
            dataset.id.write_direct_chunk((0,), zlib.compress(bytes(size)))
        file.create_dataset("sum", (8,), "u1", fletcher32=True).id.write_direct_chunk(
            (0,), b"1" * 12
        )
    before = path.read_bytes()
    for name in ("long", "short", "sum"):
        with pytest.raises(slabio.FormatError, match=rf"a\.h5: chunk \(0,\) of {name} is damaged"):
            slabio.load(path, name)
        with pytest.raises(slabio.FormatError, match="is damaged"):
            slabio.save(1, path, name, region=0)
    assert path.read_bytes() == before
