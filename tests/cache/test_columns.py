"""One variable over all entries, in one process."""

import numpy as np
import pytest
import scipy.sparse as sp

import slabio
from slabio.cache import Cache, layout
from tests.cache.support import assert_same


@pytest.fixture
def cache(path):
    with Cache(path) as cache:
        for n, mode in enumerate(["up", "landing", "é"], 1):
            block = sp.csr_array(np.eye(2) * n) if n % 2 else np.eye(2) * n
            outputs = {
                "a/b": np.full(2, n, "f4"),
                "ragged": np.ones(n),
                "mixed": [1, "a", 2][n - 1],
            }
            outputs["rounded"] = [2**53 + 1, 0.5, 1][n - 1]
            cache.store({"n": n, "mode": mode}, outputs, {"a/b": {"n": block}})
            if n == 2:
                cache.store({"n": n, "mode": mode}, {"once": np.int8(7)})
                cache.flush()
        yield cache


def test_columns_have_the_stored_types_and_labels(cache):
    column = cache.load("outputs/a/b")
    assert_same(column.gather(), np.array([[1, 1], [2, 2], [3, 3]], "f4"))
    assert (column.name, column.dims) == ("a/b", ("entry", "dim_1"))
    assert column.coords["entry"].values.tolist() == [1, 2, 3]
    assert_same(cache.load("inputs/n", None).gather(), np.array([1, 2, 3]))
    assert_same(cache.load("inputs/mode").gather(), np.array(["up", "landing", "é"]))
    assert_same(cache.load("jacobian/a/b/n").gather(), np.eye(2) * [[[1]], [[2]], [[3]]])


def test_fill_value_stands_in(cache):
    assert_same(cache.load("outputs/once", fill_value=-1).gather(), np.array([-1, 7, -1], "i1"))
    assert_same(
        cache.load("outputs/once", fill_value=np.nan).gather(), np.array([np.nan, 7, np.nan])
    )


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("n", {}, KeyError, "write 'inputs/NAME'"),
        ("outputs/once", {}, KeyError, "not in entry 1, which has.*ragged.*fill_value"),
        ("outputs/never", {"fill_value": 0}, KeyError, "in no entry"),
        ("outputs/ragged", {}, ValueError, r"\(1,\) in entry 1.*\(2,\) in entry 2"),
        ("outputs/mixed", {}, ValueError, "int64.*U1"),
        ("outputs/rounded", {}, ValueError, "would round"),
        ("outputs/once", {"fill_value": "a"}, TypeError, "does not suit"),
        ("outputs/once", {"fill_value": 300}, ValueError, "300"),
    ],
)
def test_what_makes_no_array_is_refused(cache, name, options, error, message):
    with pytest.raises(error, match=message):
        cache.load(name, **options)


def test_only_the_variable_that_is_asked_for_is_read(path, monkeypatch):
    with Cache(path) as cache:
        for n in range(3):
            cache.store({"x": n}, {"a": np.full(900, n), "b": np.zeros(5)})
    read, shapes = layout._read_array, []
    monkeypatch.setattr(layout, "_read_array", lambda one: shapes.append(one.shape) or read(one))
    column = Cache(path).load("outputs/a", comm=slabio.SELF)
    assert column.local[:, -1].tolist() == [0, 1, 2] and shapes == [(900,)] * 3
