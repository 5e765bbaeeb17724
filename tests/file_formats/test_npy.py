import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from tests.counting import memory_cap
from tests.support import assert_holds, assert_same, on_root, sample


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.collective
def test_versions(folder, version):
    def write():
        with open(folder / "no suffix", "wb") as file:
            np.lib.format.write_array(file, sample((3, 4)).T, version)

    on_root(write)
    assert_holds(slabio.load(folder / "no suffix"), sample((3, 4)).T)


@pytest.mark.parametrize(
    "dtype", ["U3", "S2", "M8[ms]", [("température", "f4"), ("n", "i2", (2,))], [("λ", "f8")]]
)
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_other_types_both_ways(tmp_path, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    np.save(tmp_path / "theirs.npy", values)
    slabio.save(slabio.load(tmp_path / "theirs.npy"), tmp_path / "ours.npy")
    assert_same(np.load(tmp_path / "ours.npy"), values)


@pytest.mark.collective
def test_pickles_are_refused(folder):
    on_root(lambda: np.save(folder / "a.npy", np.array([{}], object)))
    with pytest.raises(slabio.FormatError, match="pickled"):
        slabio.load(folder / "a.npy")
    with pytest.raises(TypeError, match="pickle"):
        slabio.save(np.array(["text"], object), folder / "b.npy")


@given(
    st.lists(
        st.tuples(st.integers(0, 127), st.sampled_from(b"\0\xff9(),'L-{:fO<")),
        min_size=1,
        max_size=3,
    )
)
@pytest.mark.filterwarnings("ignore")
@memory_cap()
def test_a_damaged_header_gives_numpys_values_or_a_format_error(tmp_path, changes):
    path = tmp_path / "a.npy"
    np.save(path, np.arange(12.0).reshape(3, 4))
    data = bytearray(path.read_bytes())
    for position, byte in changes:
        data[position] = byte
    path.write_bytes(data)
    try:
        values = slabio.load(path).local
    except slabio.FormatError:
        return
    assert_same(values, np.load(path))


@pytest.mark.parametrize(
    ("dtype", "version"),
    [
        (np.dtype("f8"), 1),
        (np.dtype("i1,f8", align=True), 1),
        (np.dtype([("n" * 2**16, "u1")]), 2),
        (np.dtype([("λ", "f8")]), 3),
    ],
    ids=["plain", "padded", "long", "unicode"],
)
def test_the_header_has_the_lowest_version_and_aligns_the_values(tmp_path, dtype, version):
    slabio.save(values := np.arange(3).astype(dtype), path := tmp_path / "a.npy")
    header = path.read_bytes()[: -values.nbytes]
    assert header[:8] == np.lib.format.magic(version, 0)
    assert len(header) % 64 == 0 and header.endswith(b"\n")
    assert_same(np.load(path, "r", max_header_size=2**17), values)


@pytest.mark.parametrize(
    "text",
    [
        "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }",
        '{"shape":(2,3),"fortran_order":True,"descr":">i2"}',
        "{'descr': [('é', '>i2'), ('', '|V1'), ('b', '|u1')], 'fortran_order':True, 'shape': (3,)}",
    ],
    ids=["Python 2", "keys in any order", "Latin-1 and padding"],
)
@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_headers_of_other_writers(tmp_path, text):
    """Readers may rely neither on the order of the keys nor on the alignment."""
    header = text.encode("latin1") + b"\n"
    start = np.lib.format.magic(1, 0) + len(header).to_bytes(2, "little")
    (path := tmp_path / "a.npy").write_bytes(start + header + bytes(range(12)))
    assert_same(slabio.load(path).local, np.load(path))


@pytest.mark.parametrize("version", [(0, 0), (1, 1), (4, 0)])
def test_unknown_versions_are_refused(tmp_path, version):
    np.save(path := tmp_path / "a.npy", np.ones(2))
    path.write_bytes(np.lib.format.magic(*version) + path.read_bytes()[8:])
    with pytest.raises(slabio.FormatError, match=r"a\.npy has NPY version"):
        slabio.load(path)


def test_an_opened_array_takes_the_name_that_is_asked_for(tmp_path):
    np.save(tmp_path / "a.npy", values := np.arange(3))
    dataset = slabio.open(tmp_path / "a.npy", "A")
    assert list(dataset) == dataset.data_variables == ["A"]
    assert dataset["A"].load().name == dataset.load()["A"].name == "A"
    assert_same(dataset["A"][...], values)
    assert_same(dataset["data"][...], values)
    assert "B" not in dataset
