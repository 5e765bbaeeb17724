"""The constructors, through plug-ins for small formats that are written here by hand."""

import io
import json
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slabio
from slabio import plugins
from slabio.plugins.testing import PluginTests
from tests.support import assert_holds, assert_same, on_root, sample

FIELD = sample((5, 7), "f4")


class Described(plugins.Plugin):
    """A line of JSON with the arguments of the constructors, in 1 KiB, and then the values."""

    name, suffixes = "described", (".described",)

    def recognises(self, head):
        return head.startswith(b'{"described"')

    def inspect(self, file):
        variables = {}
        for name, how in json.loads(file.read(0, 1024))["described"].items():
            if "extents" in how:
                how["extents"] = {tuple(at): tuple(extent) for at, extent in how["extents"]}
                variables[name] = plugins.chunked(file, **how)
            elif "values" in how:
                variables[name] = plugins.in_memory(**how)
            elif how.pop("inverted", False):

                def read(box, size=file.size):
                    stored = ~np.frombuffer(file.read(1024, size - 1024)[-140:], "u1")
                    return stored.view("<f4").reshape(5, 7)[box]

                file.read(file.size - 140, 140)
                if file.size != how.pop("size"):
                    raise slabio.FormatError("it is cut short")
                variables[name] = plugins.callback(read, **how)
            else:
                variables[name] = plugins.strided(file, **how)
        return plugins.Contents(variables, {"title": "a test"})


def write(path, body, **variables):
    path.write_bytes(json.dumps({"described": variables}).encode().ljust(1024) + body)
    return path


def write_all_kinds(folder):
    body, extents = FIELD.astype(">f4").tobytes("F"), []
    padded = np.pad(FIELD, [(0, 1), (0, 1)]).astype("<f4")
    for row, column in [(0, 0), (1, 0), (1, 1)]:
        chunk = padded[3 * row :, 4 * column :][:3, :4].copy()
        stored = zlib.compress(chunk.view("u1").reshape(-1, 4).T.tobytes())
        extents.append([(row, column), (1024 + len(body), len(stored))])
        body += stored
    body += (~FIELD.astype("<f4").view("u1")).tobytes()
    grid = {"shape": (5, 7), "dims": ("y", "x")}
    chunks = {"chunks": (3, 4), "extents": extents, "filters": ["shuffle", "zlib"]}
    path = write(
        folder / "all.described",
        body,
        fortran={**grid, "dtype": ">f4", "offset": 1024, "strides": (4, 20)},
        chunks={**grid, "dtype": "<f4", "fill_value": 9, **chunks},
        call={**grid, "dtype": "f4", "chunks": (2, 4), "inverted": True, "size": 1024 + len(body)},
        x={"values": list(range(10, 17)), "dims": ["x"], "attrs": {"units": "m"}},
    )
    holed = FIELD.copy()
    holed[:3, 4:] = 9
    return path, {"fortran": FIELD, "chunks": holed, "call": FIELD}


class TestAllConstructors(PluginTests):
    plugin = Described

    def sample(self, folder):
        return write_all_kinds(folder)

    @pytest.mark.sweep
    def test_two_ranks(self, tmp_path):
        super().test_two_ranks(tmp_path)


@pytest.fixture(autouse=True)
def registered(no_lasting_plugins):
    plugins.register(Described)


@pytest.mark.collective
def test_slabs_have_coordinates_and_attributes(folder):
    path, expected = on_root(lambda: write_all_kinds(folder))
    with slabio.open(path) as dataset:
        assert dataset.attrs == {"title": "a test"}
        for name, values in expected.items():
            assert_holds(array := dataset[name].load(split="x"), values)
            assert array.coords["x"].values.tolist() == list(range(10, 17))
            assert array.coords["x"].attrs == {"units": "m"}
            assert_same(dataset[name][3, 1:6], values[3, 1:6])


def test_a_url_and_an_open_file_are_known_by_their_signature(web, tmp_path):
    path, expected = write_all_kinds(tmp_path)
    path.rename(tmp_path / "plain")
    for source in (f"{web.url}/plain", io.BytesIO((tmp_path / "plain").read_bytes())):
        for name, values in expected.items():
            assert_same(slabio.load(source, name).local, values)


def test_an_index_refers_to_strided_bytes_and_chunks(tmp_path):
    path, expected = write_all_kinds(tmp_path)
    slabio.index(path, tmp_path / "index.json", "chunks")
    assert_same(slabio.load(tmp_path / "index.json", "chunks").local, expected["chunks"])


@pytest.mark.parametrize("suffix", [".h5", ".nc"])
def test_a_copy_keeps_the_chunks_and_the_codec(tmp_path, suffix):
    path, expected = write_all_kinds(tmp_path)
    slabio.convert(path, tmp_path / f"copy{suffix}")
    with h5py.File(tmp_path / f"copy{suffix}") as file:
        copy = file["chunks"]
        assert (copy.chunks, copy.compression, copy.shuffle) == ((3, 4), "gzip", True)
        assert_same(copy[...].astype("f4"), expected["chunks"])


@settings(max_examples=60)
@given(st.data())
def test_any_strides_give_what_numpy_gives(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(0, 4), max_size=3))
    strides, span = [0] * len(shape), 2
    for axis in data.draw(st.permutations(range(len(shape)))):
        strides[axis] = span + data.draw(st.sampled_from([0, 0, 1, 8]))
        span += strides[axis] * max(shape[axis] - 1, 0)
    body = np.random.default_rng(0).bytes(span)
    how = {"shape": shape, "dtype": ">i2", "offset": 1024, "strides": strides}
    path = write(tmp_path_factory.mktemp("strides") / "a.described", body, a=how)
    expected = np.ndarray(shape, ">i2", body, 0, strides)
    assert_same(slabio.load(path).local, expected)
    with slabio.open(path) as dataset:
        key = (slice(1, None),) * len(shape)
        assert_same(dataset["a"][key], expected[key])


def test_cf_attributes_are_applied(tmp_path):
    attrs = {"scale_factor": 0.5, "_FillValue": 2}
    how = {"shape": [3], "dtype": "u1", "offset": 1024, "attrs": attrs}
    path = write(tmp_path / "a.described", bytes([1, 2, 3]), **{"group/a": how})
    np.testing.assert_array_equal(slabio.load(path, "group/a").local, [0.5, np.nan, 1.5])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"shape": [9]}, "cut short"),
        ({"shape": [-1]}, "no array has the shape"),
        ({"shape": [2, 2], "strides": [1, 1]}, "bytes of its own"),
        ({"shape": [2], "strides": [-1]}, "bytes of its own"),
        ({"shape": [2, 2], "dims": ["x", "x"]}, "a name of its own"),
        ({"shape": [2], "dtype": "O"}, "use callback"),
        ({"shape": [2], "colour": 1}, "the plug-in 'described' cannot read it .TypeError"),
        ({"shape": [4], "chunks": [2], "extents": [[[2], [0, 2]]]}, "impossible"),
        ({"shape": [4], "chunks": [2], "extents": [[[1], [1031, 2]]]}, "cut short"),
        ({"shape": [4], "chunks": [2], "extents": [[[1], [1024, 3]]]}, "is damaged"),
        ({"shape": [4], "chunks": [2], "extents": [], "filters": ["rar"]}, "no filter 'rar'"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, how, message):
    place = {} if "chunks" in how else {"offset": 1024}
    path = write(tmp_path / "a.described", bytes(8), a={"dtype": "u1", **place, **how})
    with pytest.raises(slabio.FormatError, match=message) as caught:
        slabio.load(path)
    assert "a.described" in str(caught.value)


@pytest.mark.parametrize("result", [np.zeros(1, "i2"), np.full(3, 0.5)])
def test_a_callback_is_neither_broadcast_nor_rounded(tmp_path, result):
    class Sloppy(plugins.Plugin):
        name = "sloppy"

        def inspect(self, file):
            return plugins.Contents({"a": plugins.callback(lambda box: result, [3], "i2")})

    plugins.register(Sloppy)
    (tmp_path / "a").write_text("text")
    with pytest.raises(slabio.FormatError, match=r"where int16 of shape \(3,\) was asked for"):
        slabio.load(tmp_path / "a", format="sloppy")


def test_a_sibling_is_found_on_disk_and_on_a_server_and_nowhere_else(web, tmp_path):
    class Pointer(plugins.Plugin):
        name, suffixes = "pointer", (".pointer",)

        def inspect(self, file):
            data = file.sibling(file.read().decode())
            return plugins.Contents({file.name: plugins.strided(data, [data.size], "u1")})

    plugins.register(Pointer)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/a b.pointer").write_text("the data")
    (tmp_path / "run/the data").write_bytes(bytes([1, 2]))
    for path in (tmp_path / "run/a b.pointer", f"{web.url}/run/a b.pointer"):
        assert slabio.load(path, "a b.pointer").local.tolist() == [1, 2]
    with pytest.raises(ValueError, match="pass its path or URL"):
        slabio.load(io.BytesIO(b"the data"), format="pointer")
    (tmp_path / "up.pointer").write_text("run/the data")
    with pytest.raises(slabio.FormatError, match="not in its own folder"):
        slabio.load(tmp_path / "up.pointer")


def test_a_plugin_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match="described"):
        slabio.save(FIELD, tmp_path / "a.described")
    assert not list(tmp_path.iterdir())


def test_the_suite_fails_a_plugin_that_reads_wrongly(tmp_path):
    path, expected = write_all_kinds(tmp_path)
    suite = PluginTests()
    suite._path, suite._expected = path, {"fortran": expected["fortran"][::-1]}
    for test in (suite.test_the_values_and_types, suite.test_selections, suite.test_a_join):
        with pytest.raises(AssertionError):
            test()
