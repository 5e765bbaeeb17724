import itertools

import numpy as np
import polars as pl
import pytest

import slabio
from tests.file_formats.csv.support import assert_identical, labels


def test_the_table_has_typed_columns_and_nulls(load_text):
    seen = []

    def transform(table):
        seen.append(table)
        return table.drop("site").cast(float)

    text = f'Title\n\nsite;n;level\n"a;b";{2**60 + 1};1,5\n# skip\nSüd;;NaN\n;3;NA\n'
    load_text(text.encode("cp1252"), encoding="cp1252", transform=transform)
    assert seen[0].schema == {"site": pl.String, "n": pl.Int64, "level": pl.Float64}
    assert repr(seen[0].rows()) == repr(
        [("a;b", 2**60 + 1, 1.5), ("Süd", None, np.nan), (None, 3, None)]
    )


@pytest.mark.parametrize(
    ("transform", "expected", "names"),
    [
        (lambda t: t, [[1, 2], [3, 4]], None),
        (lambda t: t.lazy().tail(1), [[3, 4]], None),
        (lambda t: t.head(0), np.empty((0, 2), np.int64), None),
        (lambda t: t["column_1"] / 4, [[0.5], [1]], None),
        (lambda t: t.select(big=pl.col("column_0") > 1), [[0], [1]], ["big"]),
        (lambda t: t.shift(1), [[np.nan, np.nan], [1, 2]], None),
    ],
)
def test_results(load_text, transform, expected, names):
    array = load_text("1,2\n3,4\n", transform=transform)
    assert_identical(array.local, expected)
    assert labels(array) == names


def test_each_file_is_changed_before_joining(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,note\n1,2,x\n3,4,y\n")
    (tmp_path / "2.csv").write_text("b;a\n6,5;5\n")
    joined = slabio.load(tmp_path, concat="row", transform=lambda t: t.select("a", "b"))
    assert_identical(joined.local, [[1, 2], [3, 4], [5, 6.5]])
    assert labels(joined) == ["a", "b"]


lengths = itertools.count(1)


@pytest.mark.parametrize(
    ("text", "transform", "error", "message"),
    [
        ("a,b\nx,1\n", lambda t: t, TypeError, "left column 'a' as String"),
        ("a,b\n0,1\n", lambda t: None, TypeError, "gave NoneType"),
        ("a,b\n0,1\n", lambda t: 1 / 0, ZeroDivisionError, "while transforming"),
        ("a,b\n0,1\n2,3\n", lambda t: t.head(next(lengths)), ValueError, "same table each time"),
        (f"a,b\n{2**60 + 1},0.5\n", lambda t: t, ValueError, "'a' that float64 would round"),
        ("a,b\n0,1\n2\n", lambda t: t, slabio.FormatError, "line 3, column 2"),
        ("a;b\n0,5;1.234\n", lambda t: t, slabio.FormatError, "line 2, column 2"),
    ],
)
def test_errors_name_the_file(load_text, text, transform, error, message):
    with pytest.raises(error, match=message) as caught:
        load_text(text, transform=transform)
    caught.match("table.csv")
