"""What is special to HDF5, against h5py."""

import ctypes
import zlib

import h5py
import numpy as np
import pytest

import slabio
from slabio.engine.chunked import filters
from slabio.engine.strided.source import RawSource
from slabio.file_formats.hdf5 import FORMAT
from slabio.file_formats.hdf5.pipeline import plugins
from slabio.file_formats.hdf5.sources import ChunkedDataset
from slabio.file_formats.hdf5.writer import Hdf5Writer
from tests.support import assert_holds, assert_same, from_all, on_root, sample


@pytest.fixture
def path(folder):
    return folder / "a.h5"


@pytest.mark.collective
def test_corpus(data):
    paths = [p for p in sorted((data / "corpus").iterdir()) if p.suffix in (".h5", ".hdf5", ".mat")]
    assert len(paths) == 13
    plugins()  # For h5py.
    for path in paths:
        dataset, expected = slabio.open(path), {}
        with h5py.File(path) as file:
            file.visititems(
                lambda n, o, e=expected: (
                    e.update({n: o[...]}) if isinstance(o, h5py.Dataset) else None
                )
            )
        assert set(dataset) == set(expected)
        for name, values in expected.items():
            assert_holds(dataset[name].load(split=-1), values)


def test_corpus_attributes_and_scales(data, folder):
    source = data / "corpus/attr_datatypes.hdf5"
    slabio.convert(source, folder / "copy.h5")
    for attrs in (slabio.open(source).attrs, slabio.open(folder / "copy.h5").attrs):
        with h5py.File(source) as file:
            assert set(attrs) == set(file.attrs)
            for name, value in file.attrs.items():
                if np.asarray(value).dtype.kind in "iufc":
                    np.testing.assert_array_equal(attrs[name], value, strict=True)
        assert attrs["string_two"] == "Hi"
    array = slabio.load(data / "corpus/dim_scales.hdf5", "dset1")
    assert array.dims == ("z", "y", "x")
    assert {name: coord.dims for name, coord in array.coords.items()} == {
        "z1": ("z",),
        "y1": ("y",),
        "x1": ("x",),
        "x2": ("x",),
    }


def test_usual_storage_takes_the_fast_path(path):
    kinds = [
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        plugins().Zstd(),
        plugins().Blosc(),
    ]
    with h5py.File(path, "w", userblock_size=512) as file:
        for dtype in ("?", ">f2", "c8", ">i8"):
            file[f"plain/{dtype}"] = np.ones(9, dtype)
            for number, kind in enumerate(kinds):
                file.create_dataset(f"chunked/{dtype}{number}", data=np.ones(9, dtype), **kind)
    kinds = {
        (name.split("/")[0], type(s))
        for name, s in FORMAT.inspect(str(path), None, {}).variables.items()
    }
    assert kinds == {("plain", RawSource), ("chunked", ChunkedDataset)}


def test_written_filters_are_the_registered_ones(path):
    for compression, codes in {"gzip": [2, 1], "zstd": [32015], "blosc": [32001]}.items():
        slabio.save(np.zeros(1000), path, "v", compression=compression, level=2)
        with h5py.File(path) as file:
            stored = file["v"].id.get_create_plist()
            assert [stored.get_filter(n)[0] for n in range(stored.get_nfilters())] == codes
            assert file["v"].id.get_storage_size() < 500


@pytest.mark.collective
def test_skipped_filters_and_unwritten_chunks(path):
    def write():
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset(
                "v", (400,), "<i4", chunks=(4,), compression=4, shuffle=True, fillvalue=-7
            )
            plain = np.arange(4, dtype="<i4").tobytes()
            dataset.id.write_direct_chunk((0,), plain, filter_mask=3)
            dataset.id.write_direct_chunk((8,), zlib.compress(plain), filter_mask=1)
            dataset[390:] = 5
            file.create_dataset("never", (3,), "f4", fillvalue=2.5)

    on_root(write)
    expected = np.array([0, 1, 2, 3, *[-7] * 4, 0, 1, 2, 3, *[-7] * 378, *[5] * 10], "i4")
    assert_holds(slabio.load(path, "v"), expected)
    assert_holds(slabio.load(path, "v", select=slice(2, 11)), expected[2:11])
    assert_holds(slabio.load(path, "never"), np.full(3, 2.5, "f4"))


def test_a_region_probes_chunks_only_once_one_is_stored(path, monkeypatch):
    """Before that, h5py's answer to a probe depends on uninitialised memory."""
    probed, probe = [], Hdf5Writer._probe
    monkeypatch.setattr(Hdf5Writer, "_probe", lambda *a: probed.append(a[-1]) or probe(*a))
    with h5py.File(path, "w") as file:
        file.create_dataset("v", (8,), "i4", chunks=(4,), compression=1, fillvalue=-7)
    slabio.save(np.array([1], "i4"), path, region=slice(1, 2))
    assert probed == []
    slabio.save(np.array([3, 4], "i4"), path, region=slice(3, 5))
    assert probed == [(0,), (4,)]
    with h5py.File(path) as file:
        assert file["v"][...].tolist() == [-7, 1, -7, 3, 4, -7, -7, -7]


@pytest.mark.collective
def test_what_the_engine_cannot_address(folder, path):
    values = sample((7, 5), "i2")
    text = np.array([["é", ""], ["a\nb", "007"], ["x", "y"]], object)

    def write():
        with h5py.File(folder / "other.h5", "w") as file:
            file["v"] = values
        with h5py.File(path, "w", libver="latest") as file:
            file["link"] = h5py.ExternalLink("other.h5", "v")
            file["soft"], file["dangling"] = h5py.SoftLink("/scaled"), h5py.SoftLink("/none")
            file["loop"] = file
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            layout[...] = h5py.VirtualSource("other.h5", "v", values.shape)
            file.create_virtual_dataset("virtual", layout)
            file.create_dataset("scaled", data=values // 4, scaleoffset=0)
            file.create_dataset("text", data=text, dtype=h5py.string_dtype())
            file.create_dataset("rows", (7,), ("i2", (5,)))[...] = values
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_chunk((4, 4))
            properties.set_shuffle()
            ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2)
            space = h5py.h5s.create_simple(values.shape)
            edges = h5py.h5d.create(file.id, b"edges", h5py.h5t.NATIVE_INT16, space, properties)
            h5py.Dataset(edges)[...] = values

    on_root(write)
    expected = dict.fromkeys(["link", "virtual", "rows", "edges"], values)
    expected |= {"scaled": values // 4, "soft": values // 4, "text": text}
    assert set(slabio.open(path)) == set(expected)
    for name, whole in expected.items():
        array = slabio.load(path, name, split=1, select=([2, 0], slice(None, None, -1)))
        assert_holds(array, whole[[2, 0], ::-1])


@pytest.mark.collective
def test_text_records_and_enumerations_round_trip(path):
    colour = h5py.enum_dtype({"red": 0, "green": 1}, "i1")
    data = {
        "words": np.array(["=1+1", "naïve", "", "007", "x"], object),
        "bytes": np.array([b"ab", b"c", b""]),
        "records": np.array([(1, 2.5), (3, -0.0)], [("n", "i2"), ("x", "f8")]),
        "colours": np.array([0, 1, 1], colour),
        "long": np.arange(3, dtype=np.longdouble) / 3,
    }
    slabio.save({name: slabio.distribute(values) for name, values in data.items()}, path)

    def check():
        with h5py.File(path) as file:
            assert h5py.check_enum_dtype(file["colours"].dtype) == {"red": 0, "green": 1}
            for name, values in data.items():
                assert_same(file[name].asstr()[...] if name == "words" else file[name][...], values)

    on_root(check)
    for name, values in data.items():
        assert_holds(slabio.load(path, name), values)
    with pytest.raises(TypeError, match="no type for datetime64"):
        slabio.save(np.zeros(2, "M8[s]"), path, mode="w")


def test_labels_are_dimension_scales(path):
    array = slabio.distribute(
        np.zeros((2, 3)), dims=("y", "x"), coords={"x": [1, 2, 4]}, attrs={"json": {"a": None}}
    )
    slabio.save(array, path, "g/v")
    with h5py.File(path) as file:
        dataset = file["g/v"]
        assert [axis.label for axis in dataset.dims] == ["y", "x"]
        assert dataset.dims[1][0][...].tolist() == [1, 2, 4]
        assert dataset.attrs["json"] == '{"a": null}'


def test_adding_keeps_the_user_block_and_the_rest(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["old"] = [1, 2]
    with open(path, "r+b") as file:
        file.write(b"MATLAB")
    slabio.save({"a": np.arange(5), "b": np.ones((3, 3))}, path, mode="a", compression="gzip")
    slabio.save(np.arange(4.0), path, "c", mode="a")
    with h5py.File(path) as file:
        assert {name: file[name][...].sum() for name in file} == {"old": 3, "a": 10, "b": 9, "c": 6}
    assert path.read_bytes().startswith(b"MATLAB")


@pytest.mark.collective
@pytest.mark.parametrize(
    ("options", "message"),
    [({"fletcher32": True}, "checksum is wrong"), ({"compression": 1}, "damaged")],
)
def test_a_damaged_chunk_is_named_on_every_rank(path, options, message):
    def write():
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("v", data=sample(120), chunks=(10,), **options)
            offset = dataset.id.get_chunk_info(11).byte_offset
        data = bytearray(path.read_bytes())
        data[offset + 20] ^= 0xFF
        path.write_bytes(data)

    on_root(write)
    with pytest.raises(slabio.FormatError, match=rf"a.h5: chunk \(11,\) of v.*{message}"):
        slabio.load(path)
    assert_holds(slabio.load(path, select=slice(110)), sample(120)[:110])


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".h5", ".nc", ".npy", ".pfb"])
def test_cut_off_files(folder, suffix):
    path = folder / f"cut{suffix}"
    slabio.save(sample((4, 30, 30)), path)
    whole = on_root(path.read_bytes)
    for size in (0, 7, 100, len(whole) - 1):
        on_root(lambda size=size: path.write_bytes(whole[:size]))
        with pytest.raises(slabio.FormatError, match=f"cut{suffix}"):
            slabio.load(path)


def test_what_hdf5_would_spoil_is_kept_or_refused_by_name(tmp_path):
    slabio.save(np.ones(1), path := tmp_path / "a.h5", "v", attrs={"mixed": [2**60 + 1, 0.5]})
    assert slabio.open(path).attrs == {"mixed": f"[{2**60 + 1}, 0.5]"}
    with pytest.raises(TypeError, match=r"a\.h5.*'odd' cannot be stored"):
        slabio.save(np.ones(1), path, "v", attrs={"odd": object()})
    with pytest.raises(ValueError, match=r"a\.h5.*NUL"):
        slabio.save(np.array(["a\0b"]), path, "v")


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".h5", ".nc"])
def test_each_rank_encodes_and_decodes_its_own_chunks(folder, comm, monkeypatch, suffix):
    values, path, calls = sample((4 * comm.size, 2**15)), folder / f"a{suffix}", []

    def note(name):
        real = getattr(filters.Zlib, name)
        monkeypatch.setattr(filters.Zlib, name, lambda *a: calls.append(name) or real(*a))

    note("encode")
    note("decode")
    slabio.save(slabio.distribute(values), path, "v", compression="gzip", chunks=(2, 2**15))
    assert_holds(slabio.load(path), values)
    assert from_all(calls) == [["encode"] * 2 + ["decode"] * 2] * comm.size
    with h5py.File(path) as file:
        assert_same(file["v"][...], values)
