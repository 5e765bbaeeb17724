"""Values and names come back as they were given, or are refused."""

import datetime
import enum

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from slabio.cache import Cache, handle
from tests.cache.support import alone, assert_same, snapshot

NUMBER_TYPES = "? i1 i2 i4 i8 u1 u8 f2 f4 f8 g c8 c16 G >f8 >i2 >c8".split()  # noqa: SIM905
VALUES = [
    *(np.arange(6).reshape(2, 3).astype(code) for code in NUMBER_TYPES),
    np.array([np.nan, -np.nan, -0.0, np.inf, 5e-324]),
    np.array([1 + 2j, 1e-30j]),
    np.arange(24.0).reshape(2, 3, 4).T[::2],
    np.arange(2000.0),
    np.zeros((0, 3)),
    np.array(2.5),
    np.array("text"),
    np.array(["up", "landing", ""]),
    np.array(["up"], "U20"),
    np.array(["é", "日本語", "🛩"]).astype(">U3"),
    np.array([], "U2"),
    np.array([b"\xff\0\xfe", b"a"]),
    np.array(["a", "ñandú"], np.dtypes.StringDType()),
    *(np.float32(0.1), np.int8(-3), np.True_, np.complex64(1j), np.str_("é"), np.bytes_(b"a")),
    *(1.5, -0.0, float("nan"), 3, -(2**63), 2**64 - 1, True, 1 - 2j),
    *("", "cruise", " 007 ", "Ærø 🛩", "a\0b", "a\0", "\0", "\ud83d\ude00", b"", b"\xff\0"),
    *([1.5, 2.5], [[1, 2], [3, 4]], ["a", "é"], [], (1, 2), ((True,), (False,))),
]
NAMES = [
    *("a/b", "a", "a%2Fb", "a%2Fb_", "/", "/hash", ".", "..", "", "_", " ", "é", "a\0b", "\udc80"),
    *("!d$_$d!", "a!d$_$d!b", "a!d$_$d", "d$_$d!b", "b", "n" * 70_000, "/" * 70_000),
]


def stages(path):
    """Yield the cache as the journal serves it, then as the HDF5 file alone does."""
    with Cache(path) as cache:
        yield cache
    with Cache(alone(path)) as cache:
        yield cache


def round_trip(path, inputs, outputs, jacobian):
    Cache(path).store(inputs, outputs, jacobian)
    for cache in stages(path):
        entry = cache.lookup(inputs)
        assert_same(entry.inputs, inputs)
        assert_same(entry.outputs, outputs)
        assert_same(entry.jacobian, jacobian)
        assert cache.store(inputs, outputs, jacobian) == len(cache) == 1


@pytest.mark.parametrize("value", VALUES, ids=lambda value: ascii(value)[:40])
def test_value_comes_back_as_given(path, value):
    round_trip(path, {"x": value}, {"y": value}, {"y": {"x": value}})


def test_any_name_works(path):
    values = {name: float(number) for number, name in enumerate(NAMES)}
    short = NAMES[:-2]
    blocks = {a: {b: np.array([i, j]) for j, b in enumerate(short)} for i, a in enumerate(short)}
    round_trip(path, values, values, blocks)


def test_awkward_names_are_added_to_an_entry_in_the_file(path):
    names = NAMES[:-1]
    with Cache(path) as cache:
        for number, name in enumerate(names):
            cache.store({"x": 1}, {name: number})
            cache.flush()
    with Cache(alone(path)) as cache:
        assert_same(cache.entry(1).outputs, {name: i for i, name in enumerate(names)})


ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=4)
ANY_VALUES = st.dictionaries(
    ANY_TEXT,
    ANY_TEXT
    | st.floats()
    | st.binary(max_size=3)
    | hnp.arrays(
        hnp.floating_dtypes() | hnp.integer_dtypes() | hnp.unicode_string_dtypes(max_len=3),
        hnp.array_shapes(min_dims=0, min_side=0, max_side=2),
    ),
    max_size=3,
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(inputs=ANY_VALUES, outputs=ANY_VALUES)
def test_arbitrary_entries(tmp_path_factory, inputs, outputs):
    round_trip(tmp_path_factory.mktemp("any") / "c.h5", inputs, outputs, {})


def test_sparse_blocks_keep_their_class(path):
    dense = np.array([[0, 2 + 1j, 0], [3, 0, 4]])
    names = [f"{a}_{b}" for a in ("csr", "csc", "coo", "lil", "dia") for b in ("array", "matrix")]
    blocks = {name: getattr(sp, name)(dense) for name in names}
    blocks["nothing"] = sp.csr_array((2, 4), dtype=np.float32)
    round_trip(path, {"x": 1}, {}, {"y": blocks})


def test_sparse_indices_may_exceed_an_attribute(path):
    wide = sp.csr_array(([7.0], [2**33], [0, 1]), shape=(1, 2**34))
    block = sp.eye_array(100_000, format="csr")
    Cache(path).store({"x": 1}, jacobian={"y": {"x": block, "wide": wide}})
    for cache in stages(path):
        found = cache.entry(1).jacobian["y"]
        assert_same(found["x"], block)
        assert (found["wide"].shape, found["wide"].indices.tolist()) == (wide.shape, [2**33])


def test_an_entry_too_large_for_the_journal_goes_to_the_file(path, monkeypatch):
    monkeypatch.setattr(handle, "_JOURNAL_BYTES", 1000)
    large = np.arange(500.0)
    cache = Cache(path)
    cache.store({"x": 1}, {"y": 1})
    assert cache.store({"x": 2}, {"y": large}) == 2
    assert cache.store({"x": 1}, jacobian={"y": {"x": large}}) == 1
    with h5py.File(path) as file:
        assert_same(file["node/2/outputs/y"][:], large)
        assert_same(file["node/1/jacobian/y!d$_$d!x"][:], large)
    assert_same(cache.lookup({"x": 1}).outputs, {"y": 1})
    assert len(cache) == 2


def test_values_are_copied_both_ways(path):
    x, y = np.ones(2), np.ones(2)
    with Cache(path) as cache:
        cache.store({"x": x}, {"y": y})
        x[:] = y[:] = 5
        cache.lookup({"x": np.ones(2)}).outputs["y"][:] = 7
        assert cache.lookup({"x": np.ones(2)}).outputs["y"].tolist() == [1, 1]


def test_a_text_enumeration_is_its_text(path):
    class Mode(str, enum.Enum):  # noqa: UP042
        UP = "up"

    with Cache(path) as cache:
        cache.store({"mode": Mode.UP})
        assert cache.lookup({"mode": "up"}).inputs == {"mode": "up"}


class Unpicklable:
    def __reduce__(self):
        raise AssertionError("a value was pickled")


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (None, TypeError, "NoneType cannot be stored"),
        ({"a": 1}, TypeError, "dict cannot be stored"),
        (Unpicklable(), TypeError, "cannot be stored"),
        (datetime.date(2020, 1, 1), TypeError, "date cannot be stored"),
        (np.array([Unpicklable()]), TypeError, "type object"),
        (np.array(["2020"], "M8[Y]"), TypeError, "type datetime64"),
        (np.zeros(1, "i4,f8"), TypeError, "cannot be stored"),
        (np.ma.array([1.0], mask=[True]), TypeError, "MaskedArray"),
        (2**64, ValueError, "64 bits"),
        ([[1], [2, 3]], ValueError, "ragged"),
        ([1, "a"], ValueError, "would change"),
        ([2**53 + 1, 0.5], ValueError, "would change"),
        (["a\0"], ValueError, "would change"),
        (np.zeros((1,) * 33), ValueError, "at most 32"),
        (np.array([0x110000], "u4").view("U1"), ValueError, "not Unicode"),
        (sp.coo_array(np.ones(2)), ValueError, "two dimensions"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_value_that_would_not_come_back_is_refused(path, value, error, message):
    with Cache(path) as cache:
        before = snapshot(path.parent)
        for arguments in (
            [{"bad": value}],
            [{"x": 1}, {"good": 1, "bad": value}],
            [{"x": 1}, {"good": 1}, {"y": {"bad": value}}],
        ):
            with pytest.raises(error, match=rf"study\.h5.*\['bad'\].*{message}"):
                cache.store(*arguments)
        assert len(cache) == 0
    assert snapshot(path.parent) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones(2)], "inputs must be a dict"),
        ([{1: 1.0}], "must be strings"),
        ([{"x": 1}, 2.0], "outputs must be a dict"),
        ([{"x": 1}, None, {"y": np.eye(2)}], r"jacobian\['y'\] must be a dict"),
        ([{"x": sp.eye_array(2)}], "is sparse"),
    ],
)
def test_a_malformed_entry_is_refused(path, arguments, message):
    with Cache(path) as cache, pytest.raises(TypeError, match=message):
        cache.store(*arguments)
