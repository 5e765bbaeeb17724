import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import slabio
from slabio.file_formats.csv import routines, writer
from tests.file_formats.csv.support import assert_identical, examples, labels

SPECIAL = [0.1, -0.0, np.nan, np.inf, -np.inf, 5e-324, 1.7976931348623157e308, 1e22, 1 / 3]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


def named(values, names):
    return slabio.distribute(values, dims=("row", "column"), coords={"column": np.array(names)})


@pytest.mark.parametrize("width", [1, 3, 100])
def test_every_double_comes_back(path, engine, width):
    values = np.random.default_rng(0).integers(0, 2**64, 3000, np.uint64).view(np.float64)
    values[: len(SPECIAL)] = SPECIAL
    values = values.reshape(-1, width)
    slabio.save(values, path)
    assert_identical(np.loadtxt(path, delimiter=",", ndmin=2), values)
    assert_identical(slabio.load(path).local, values)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([[0.1, -0.0], [np.nan, -np.inf]], {}, "0.1,-0.0\nNaN,-inf\n"),
        (np.float32([0.1, 2]), {}, "0.1\n2.0\n"),
        (np.float16([0.5]), {}, "0.5\n"),
        (np.array([[1.5, 2]], ">f8"), {}, "1.5,2.0\n"),
        ([[2**63 - 1, -(2**63)]], {"decimals": 2}, f"{2**63 - 1},{-(2**63)}\n"),
        (np.uint64([2**64 - 1]), {}, f"{2**64 - 1}\n"),
        ([[True, False]], {}, "1,0\n"),
        ([[2.675, 1 / 3, np.nan]], {"decimals": 2}, "2.67,0.33,NaN\n"),
        ([[1.5, 2.5]], {"decimals": 0, "sep": " "}, "2 2\n"),
        ([[1.5, 2]], {"decimal": ","}, "1,5;2,0\n"),
        ([[1, 2]], {"header": ["a", "b"], "sep": "|"}, "a|b\n1|2\n"),
        ([1.5, 2], {"decimal": ","}, "sep=;\n1,5\n2,0\n"),
        ([1], {"preamble": ["# a", "b\n"], "header": "n"}, "# a\nb\nn\n1\n"),
        ([[1, 2]], {"header": "a,b"}, "a,b\n1,2\n"),
        ([[1, 2]], {"header": True}, "column_0,column_1\n1,2\n"),
        (np.arange(6).reshape(2, 3).T[::-1], {}, "2,5\n1,4\n0,3\n"),
        (np.empty((0, 2)), {"header": ["a", "b"]}, "a,b\n"),
    ],
)
def test_text(path, engine, values, options, expected):
    slabio.save(np.asarray(values), path, **options)
    assert path.read_text() == expected


@pytest.mark.parametrize("cells", [3, 7, 15])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252", "cp500"]
)
@pytest.mark.parametrize("name", ["out.tsv", "out.TSV.gz"])
def test_blocks_join_into_one_text(tmp_path, monkeypatch, cells, encoding, name):
    monkeypatch.setattr(writer, "UNIT_CELLS", cells)
    values, names = np.arange(35).reshape(5, 7), list("éabcdef")
    slabio.save(named(values, names), tmp_path / name, encoding=encoding)
    data = (tmp_path / name).read_bytes()
    expected = pd.DataFrame(values, columns=names).to_csv(index=False, sep="\t")
    assert (gzip.decompress(data) if "gz" in name else data) == expected.encode(encoding)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([[1, None, 3], [None, 5, None]], {}, "1,,3\n,5,\n"),
        ([[None, None], [1, 2]], {}, "NA,\n1,2\n"),
        ([[1, None], [2, None]], {}, "1,NA\n2,NA\n"),
        ([[1, None], [2, None]], {"header": "a,b"}, "a,b\n1,\n2,\n"),
        ([[1, None, 3]], {"sep": " "}, "1 NA 3\n"),
        ([[None], [1], [None]], {"header": "n"}, 'n\n""\n1\n""\n'),
        ([[None], [1], [None]], {}, '""\n1\n""\n'),
    ],
)
def test_missing_integers_are_empty_fields(path, engine, values, options, expected):
    values = np.array(values, float)
    slabio.save(
        np.ma.array(np.nan_to_num(values).astype("i2"), mask=np.isnan(values)), path, **options
    )
    assert path.read_text() == expected
    assert_identical(slabio.load(path).local, values)


def test_header_follows_the_coordinate(path):
    slabio.save(named([[1, 2]], ["a", "b"]), path, header=False)
    assert path.read_text() == "1,2\n"
    slabio.save(named([[1, 2]], [0.5, 1.5]), path)
    assert path.read_text() == "1,2\n"
    slabio.save(named([[1, 2]], [0.5, 1.5]), path, header=True)
    assert labels(slabio.load(path)) == ["0.5", "1.5"]


def test_names_are_quoted_and_never_formulas(path):
    names = ["=1+1", "+a", "-b", "@SUM(A1)", "\t=c", 'say "x", y', "two\nlines", "#n", "2024"]
    slabio.save(named([range(9)], names), path)
    with path.open(newline="") as file:
        header, row = csv.reader(file)
    assert header == ["'" + name for name in names[:5]] + names[5:8] + ["'2024"]
    assert row == list("012345678")


@given(
    st.lists(
        st.lists(
            st.sampled_from([*"a1=-.,;|\t \n\"'#é/", "NA", "sep=", "N/A"]), min_size=1, max_size=4
        )
        .map(lambda parts: "".join(parts).strip())
        .filter(bool),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(",;\t| "),
)
@example([","], ",")
def test_any_names_come_back(path, names, sep):
    values = np.arange(2 * len(names)).reshape(2, -1)
    slabio.save(values, path, header=names, sep=sep)
    loaded = slabio.load(path)
    assert_identical(loaded.local, values)
    assert labels(loaded) == names


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        (np.zeros((2, 2, 2)), {}, ValueError, "1 or 2 dimensions"),
        (np.zeros(()), {}, ValueError, "1 or 2 dimensions"),
        (np.zeros((2, 0)), {}, ValueError, "without columns"),
        (np.zeros(2, complex), {}, TypeError, "complex128"),
        (np.array(["a"]), {}, TypeError, "integers and floats"),
        (np.zeros((1, 2)), {"header": ["a"]}, ValueError, "1 names"),
        (np.zeros(1), {"header": ["я"], "encoding": "cp1252"}, ValueError, "cannot be written"),
        (np.zeros(1), {"header": ["\udc80"]}, ValueError, "lone surrogate"),
        (np.zeros(1), {"sep": "."}, ValueError, "sep must be"),
        (np.zeros(1), {"sep": ",", "decimal": ","}, ValueError, "both"),
        (np.zeros(1), {"decimals": -1}, ValueError, "decimals"),
    ],
)
def test_a_refused_save_keeps_the_old_file(path, values, options, error, message):
    path.write_text("1\n")
    with pytest.raises(error, match=f"out.csv.*{message}"):
        slabio.save(values, path, **options)
    assert [file.read_text() for file in path.parent.iterdir()] == ["1\n"]


@pytest.mark.skipif(routines.compiled is None, reason="the C routines of CSV were not compiled")
@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u8"])
def test_c_and_python_write_the_same_text(path, monkeypatch, dtype):
    random, count = np.random.default_rng(0), examples(8000)
    bits = random.integers(0, 2**64, count, np.uint64) >> random.integers(0, 64, count, np.uint64)
    parts = [bits.view(dtype), (~bits).view(dtype)]
    if dtype[0] == "f":
        limits = np.finfo(dtype)
        parts.append(2.0 ** np.arange(limits.minexp - limits.nmant, limits.maxexp))
        parts.append(random.integers(0, 9999, count) * 10.0 ** random.integers(-12, 22, count))
        # Short significands tie for the nearest digit, or put a rounding boundary on a ten.
        cut = random.integers(0, limits.nmant, count)
        short = random.integers(2**limits.nmant, 2 ** (limits.nmant + 1), count) >> cut << cut
        parts.append(short * 2.0 ** random.integers(-limits.nmant - 20, 20, count))
        parts.append(np.array([0.0, -0.0, np.inf, -np.inf, limits.max, limits.smallest_normal]))
        tens = np.array([f"1e{n}" for n in range(-9, 19)], dtype)
        parts += [tens, np.nextafter(tens, 0), np.nextafter(tens, np.inf)]
    else:
        parts.append(np.array([10**n + d for n in range(19) for d in (-1, 0)], dtype))
    values = np.concatenate(parts, dtype=dtype)
    slabio.save(values, path)
    by_c = path.read_text().split()
    monkeypatch.setattr(routines, "compiled", None)
    slabio.save(values, path)
    assert path.read_text().split() == by_c


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("decimals", [0, 1, 3, 9, 18, 30])
def test_fixed_decimals_are_rounded_as_printf_rounds_them(path, engine, dtype, decimals):
    random = np.random.default_rng(0)
    ties = random.integers(-999, 999, 300) / 2.0 ** random.integers(0, 20, 300) / 128
    small = random.normal(size=300) * 10.0 ** random.integers(-25, 1, 300)
    for values in (ties, small, [0, -0.0, 1e-40, np.nan, -np.inf, 0.5, 2.5], [2.0**53, 1e30]):
        values = np.array(values, dtype)
        slabio.save(values, path, decimals=decimals)
        expected = [f"{value:.{decimals}f}".replace("nan", "NaN") for value in values.tolist()]
        assert path.read_text().split() == expected


@pytest.mark.parametrize("names", [["z", ""], ["", "z"], ["a", "", ""]])
@pytest.mark.parametrize("sep", ",\t ")
def test_empty_names_come_back(path, names, sep):
    slabio.save(np.ones((2, len(names))), path, header=names, sep=sep)
    assert labels(slabio.load(path)) == names


def test_a_column_of_nothing_but_missing_integers_keeps_its_rows(tmp_path):
    slabio.save(np.ma.array([1, 2, 3], mask=True), tmp_path / "a.csv")
    assert np.isnan(slabio.load(tmp_path / "a.csv").local).ravel().tolist() == [True] * 3
