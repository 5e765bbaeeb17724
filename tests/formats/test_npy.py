import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from tests.support import assert_same, sample


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_versions(tmp_path, version):
    with open(tmp_path / "no suffix", "wb") as file:
        np.lib.format.write_array(file, sample((3, 4)).T, version)
    assert_same(slabio.load(tmp_path / "no suffix").local, sample((3, 4)).T)


@pytest.mark.parametrize(
    "dtype", ["U3", "S2", "M8[ms]", [("température", "f4"), ("n", "i2", (2,))], [("λ", "f8")]]
)
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_other_types_both_ways(tmp_path, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    np.save(tmp_path / "theirs.npy", values)
    slabio.save(slabio.load(tmp_path / "theirs.npy"), tmp_path / "ours.npy")
    assert_same(np.load(tmp_path / "ours.npy"), values)


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(slabio.FormatError, match="pickled"):
        slabio.load(tmp_path / "a.npy")
    with pytest.raises(TypeError, match="pickle"):
        slabio.save(np.array(["text"], object), tmp_path / "b.npy")


@given(
    st.lists(
        st.tuples(st.integers(0, 127), st.sampled_from(b"\0\xff9(),'L-{:fO<")),
        min_size=1,
        max_size=3,
    )
)
@pytest.mark.filterwarnings("ignore")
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
