"""Files that other programs wrote, or still have open."""

import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from slabio.file_formats.hdf5 import FORMAT, editor, storage, writer
from slabio.file_formats.hdf5.sources import ChunkedDataset, LibraryDataset
from tests.file_formats.hdf5.drawn import undefine_fill_value
from tests.support import assert_holds, assert_same, on_root, sample


@pytest.fixture
def path(folder):
    return folder / "a.h5"


def by_h5py(path, name="v"):
    with h5py.File(path) as file:
        return file[name][...]


def kind_of(path, name="v"):
    return type(FORMAT.inspect(str(path), name, {}).variables[name])


@pytest.mark.collective
@pytest.mark.parametrize("libver", ["latest", "earliest"])
def test_one_unlimited_axis_that_is_not_the_first(path, libver, monkeypatch):
    monkeypatch.setattr(writer, "_PROBED_BYTES", 0)
    values = sample((8, 12))

    def write():
        with h5py.File(path, "w", libver=libver) as file:
            file.create_dataset("v", data=values, chunks=(2, 3), maxshape=(8, None))

    on_root(write)
    assert kind_of(path) is (LibraryDataset if libver == "latest" else ChunkedDataset)
    assert_holds(slabio.load(path), values)
    values[:, ::3] = -1
    slabio.save(-1.0, path, "v", region=(..., slice(None, None, 3)))
    assert_same(by_h5py(path), values)


def test_a_user_block_on_old_hdf5_goes_through_h5py(path, monkeypatch):
    monkeypatch.setattr(storage, "_ADDRESSES_COUNT_USER_BLOCK", (99,))
    for size, kind in [(512, LibraryDataset), (0, ChunkedDataset)]:
        with h5py.File(path, "w", userblock_size=size) as file:
            file.create_dataset("v", data=np.arange(9), chunks=(4,))
        assert kind_of(path) is kind
        slabio.save(-1, path, "v", region=1)
        assert slabio.load(path).local.tolist() == [0, -1, *range(2, 9)]


@pytest.mark.collective
@pytest.mark.parametrize(
    ("fills", "fill_value", "padding"), [(True, 7, 7), (True, False, -32767), (False, 7, -32767)]
)
def test_cells_past_the_end_of_a_netcdf_variable(folder, fills, fill_value, padding):
    path = folder / "a.nc"

    def write():
        with netCDF4.Dataset(path, "w") as file:
            if not fills:
                file.set_fill_off()
            file.createDimension("t", None)
            file.createVariable("long", "f8", ("t",))[:] = np.arange(6)
            file.createVariable("v", "i2", ("t",), fill_value=fill_value, chunksizes=[2])[0] = 1

    def read():
        with netCDF4.Dataset(path) as file:
            file.set_auto_mask(False)
            return file["v"][:]

    on_root(write)
    expected = np.array([1, *[padding] * 5], "i2")
    assert_same(on_root(read), expected)
    assert_holds(slabio.load(path, "v", decode=False), expected)
    expected[3] = 5
    slabio.save(np.int16(5), path, "v", region=3)
    assert_same(on_root(read), expected)


@pytest.mark.parametrize("options", [{}, {"chunks": (2,), "compression": "gzip"}])
def test_a_file_that_this_process_is_writing(path, options):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("v", data=np.arange(5), **options)
        assert slabio.load(path).local.tolist() == [0, 1, 2, 3, 4]
        opened = slabio.open(path)
        dataset[0] = 9
        file["grown"] = np.zeros(5000)
        with pytest.raises(OSError, match="has changed since it was opened"):
            opened["v"].load()
        assert slabio.load(path, "v").local.tolist() == [9, 1, 2, 3, 4]


def test_a_dataset_that_outlives_its_file_object(path):
    with h5py.File(path, "w") as file:
        file["v"] = np.arange(3)
    assert slabio.load(path).local.tolist() == [0, 1, 2]
    dataset = h5py.File(path, "r+")["v"]
    dataset[0] = 9
    assert slabio.load(path).local.tolist() == [9, 1, 2]


@pytest.mark.parametrize("locking", [False, True, "best-effort"])
def test_a_file_that_is_open_here_with_another_locking_flag(path, locking):
    slabio.save(np.array(["a", "b"]), path, "v")
    with h5py.File(path, "r", locking=locking):
        assert slabio.load(path).local.tolist() == ["a", "b"]


@pytest.mark.parametrize("mode", ["undefined", "never"])
def test_unwritten_chunks_without_a_fill_value(path, mode):
    properties, options = h5py.h5p.create(h5py.h5p.DATASET_CREATE), {"fill_time": "ifset"}
    if mode == "undefined":
        undefine_fill_value(properties)
    else:
        options = {"fill_time": "never", "fillvalue": 5}
    with h5py.File(path, "w") as file:
        file.create_dataset("v", (4,), "f8", chunks=(2,), dcpl=properties, **options)[:2] = 1
    assert slabio.load(path).local.tolist() == by_h5py(path).tolist() == [1, 1, 0, 0]


WRITER = """
import h5py, sys
with h5py.File(sys.argv[1], "w", libver="latest", locking=False) as file:
    dataset = file.create_dataset("v", data=[1, 2], maxshape=(None,), chunks=(3,))
    if sys.argv[2] == "swmr":
        file.swmr_mode = True
    file.flush()
    print(flush=True)
    for line in sys.stdin:
        dataset.resize((len(dataset) + 1,))
        dataset[-1] = int(line)
        dataset.flush()
        print(flush=True)
"""


@contextmanager
def other_process(path, mode):
    """Gives a function that has another process append a value."""
    command, pipe = [sys.executable, "-c", WRITER, path, mode], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def append(value):
            print(value, file=process.stdin, flush=True)
            process.stdout.readline()

        process.stdout.readline()
        yield append


def test_a_file_that_a_swmr_writer_extends(path):
    with other_process(path, "swmr") as append:
        opened = slabio.open(path)
        append(3)
        append(4)
        assert opened["v"].load().local.tolist() == [1, 2]
        assert slabio.load(path).local.tolist() == [1, 2, 3, 4]
        before = path.read_bytes()
        with pytest.raises(BlockingIOError, match=r"a\.h5.*SWMR"):
            slabio.save(0, path, "v", region=0)
        assert path.read_bytes() == before
    assert opened["v"].load().local.tolist() == [1, 2]
    slabio.save(np.array([7, 8]), path, "v")
    with pytest.raises(OSError, match="has changed since it was opened"):
        opened["v"].load()


def test_a_writer_that_holds_no_lock_is_not_called_damage(path):
    with (
        other_process(path, "plain"),
        pytest.raises(slabio.FormatError, match="marked as open for writing"),
    ):
        slabio.load(path)


def test_a_missing_filter_is_not_called_damage(path):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("v", (4,), "u1", compression=40000, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"1234")
    with pytest.raises(slabio.FormatError, match="needs the HDF5 filter 40000"):
        slabio.load(path)


def narrow_type(file, base, bits, *, packed):
    kind, properties = base.copy(), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    kind.set_precision(bits)
    properties.set_chunk((4,))
    if packed:
        properties.set_filter(h5py.h5z.FILTER_NBIT, 0)
    space = h5py.h5s.create_simple((4,), (h5py.h5s.UNLIMITED,))
    h5py.Dataset(h5py.h5d.create(file.id, b"v", kind, space, properties))[...] = [1, 2, 3, 4]


def scale_offset(file, dtype, setting):
    values = np.array([1, 2, 3, 4], dtype)
    file.create_dataset("v", data=values, scaleoffset=setting, chunks=(4,), maxshape=(None,))


@pytest.mark.collective
@pytest.mark.parametrize(
    ("create", "wrong", "message"),
    [
        (lambda f: narrow_type(f, h5py.h5t.STD_I16LE, 10, packed=False), 2000, "10 bits"),
        (lambda f: narrow_type(f, h5py.h5t.STD_I16BE, 9, packed=True), -257, "9 bits"),
        (lambda f: scale_offset(f, "i4", 4), -1000, "scaleoffset"),
        (lambda f: scale_offset(f, "f8", 1), 2.345, "scaleoffset"),
    ],
)
def test_values_that_narrow_storage_would_change_are_refused(path, create, wrong, message):
    def write():
        with h5py.File(path, "w") as file:
            create(file)
        return path.read_bytes()

    before = on_root(write)
    values = np.array([wrong, 1], slabio.open(path)["v"].dtype)
    for options in ({"region": slice(2)}, {"append": "dim_0"}):
        with pytest.raises(ValueError, match=rf"a\.h5: 'v' is stored with .*{message}.* change"):
            slabio.save(values, path, "v", **options)
        assert on_root(path.read_bytes) == before
    slabio.save(np.array([5], values.dtype), path, "v", region=slice(1))
    slabio.save(np.array([6], values.dtype), path, "v", append="dim_0")
    assert by_h5py(path).tolist() == [5, 2, 3, 4, 6]


def test_a_region_that_h5py_encodes_takes_bounded_memory(path, monkeypatch):
    monkeypatch.setattr(editor, "_IN_MEMORY", 2**16)
    monkeypatch.setattr("slabio.engine.storage.output._PENDING_BYTES", 2**16)
    values = sample((100, 2**12), "i8") // 4
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=values, chunks=(1, 2**12), scaleoffset=0)
    values = values[::-1].copy()
    slabio.save(values[:1], path, "v", region=slice(1))
    tracemalloc.start()
    try:
        slabio.save(values, path, "v", region=...)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 4
    assert_same(by_h5py(path), values)


@pytest.mark.parametrize("in_memory", [0, 20, 2**20])
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(1, 10)), max_size=12))
def test_held_writes_act_as_writes_to_a_copy(in_memory, steps):
    writes, expected = editor.HeldWrites(None), bytearray(40)
    for number, (is_write, start, size) in enumerate(steps):
        data = bytes(range(number * 10 + 1, number * 10 + 1 + size)) if is_write else bytes(size)
        expected[start : start + size] = data
        if is_write:
            with mock.patch.object(editor, "_IN_MEMORY", in_memory):
                writes.write(memoryview(data), start)
        else:
            writes.forget(start, start + size)
    patched, drained = bytearray(30), bytearray(40)
    writes.patch(memoryview(patched), 5)
    for data, offset in writes.drain():
        drained[offset : offset + len(data)] = data
    writes.close()
    assert (patched, drained) == (expected[5:35], expected)


@pytest.mark.parametrize("fill", [None, "é"])
def test_text_that_netcdf_left_unwritten(tmp_path, fill):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 3)
        gaps = file.createVariable("gaps", str, ("t", "x"), chunksizes=(2, 2), fill_value=fill)
        gaps[0, 0], gaps[5, 2] = "a", "b"
        file.createVariable("blank", str, ("x",), fill_value=fill)
        file.createVariable("scalar", str, (), fill_value=fill)
    with netCDF4.Dataset(path) as file, slabio.open(path, decode=False) as dataset:
        for name, variable in file.variables.items():
            assert dataset[name].load().local.tolist() == np.asarray(variable[...]).tolist()
        assert dataset["gaps"][1:, 1:].tolist() == file["gaps"][1:, 1:].tolist()


@pytest.mark.collective
@pytest.mark.parametrize("dtype", [">f4", ">i2"])
def test_unwritten_chunks_of_a_big_endian_variable_in_repeated_loads(path, dtype):
    def write():
        with h5py.File(path, "w") as file:
            options = {"chunks": (2, 4), "compression": "gzip", "fillvalue": -99}
            file.create_dataset("v", (12, 12), dtype, **options)[:, 4:8] = 1

    on_root(write)
    variable, expected = slabio.open(path)["v"], by_h5py(path).astype(dtype[1:])
    for _ in range(2):
        assert_holds(variable.load(), expected)
