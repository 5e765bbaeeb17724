"""Rows without values, and the notes around a table, are not dropped in silence."""

import gzip

import numpy as np
import pandas as pd
import pytest

import slabio
from tests.file_formats.csv.support import assert_identical, labels


@pytest.mark.parametrize("piece", [2**20, 6])
@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("row", [0, 2])
def test_a_row_of_nan_from_pandas_is_a_doubt(load_text, tmp_path, engine, row, header, sep, piece):
    values = np.arange(15).reshape(5, 3) + 0.5
    values[[row, -1]] = np.nan
    text = pd.DataFrame(values, columns=list("abc")).to_csv(index=False, header=header, sep=sep)
    assert_identical(load_text(text, piece, empty_rows=True).local, values)
    assert_identical(load_text(text, piece, empty_rows=False).local, np.delete(values, [row, 4], 0))
    for options in {}, {"transform": lambda table: table}:
        with pytest.raises(slabio.FormatError, match=f"line {1 + header + row},.*empty_rows=True"):
            slabio.open(tmp_path / "table.csv", **options)


def test_empty_rows_among_integers(load_text, engine):
    assert_identical(
        load_text("1,2\n,\n3,4\n", empty_rows=True).local, [[1, 2], [np.nan] * 2, [3, 4]]
    )


@pytest.mark.parametrize("first", ["Bern", "2024-01-31", "007"])
def test_an_empty_row_among_rows_with_labels_is_blank(load_text, engine, first):
    table = load_text(f"at,a\n,\n{first},1.5\n,\n{first},2.5\n,\n")
    assert table.local.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("name", ["copy.csv", "copy.tsv.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "Cast 12,54.3,7.9\n# By ship\ndepth,salt\nm,psu\n5,35.1\n10,35.2\n\nUnchecked, 5 °C\n",
        "site;flow\nBern;1,5\nThun;2,5\n\nin all about 4,5\n",
        '"Aare" is a river\nRivers,large,small\n\n1,5;2\n2,5;3\n3,5;4\nSum;7,5\n',
    ],
)
def test_notes_are_written_back_and_never_pass_for_rows(load_text, tmp_path, text, name, encoding):
    table = load_text(text)
    slabio.save(table, tmp_path / name, preamble=True, footer=True, encoding=encoding)
    copy = slabio.load(tmp_path / name)
    assert "footer" in table.attrs and (copy.attrs, labels(copy)) == (table.attrs, labels(table))
    assert_identical(copy.local, table.local)


def test_times_along_the_columns_become_the_header(tmp_path):
    coords = {"time": ([0, 1], {"units": "days since 1991-01-31"})}
    table = slabio.from_local([[1, 2]], dims=("member", "time"), coords=coords, comm=slabio.SELF)
    slabio.save(table, tmp_path / "a.csv")
    assert labels(slabio.load(tmp_path / "a.csv")) == ["1991-01-31", "1991-02-01"]


def test_a_copy_keeps_the_notes(tmp_path):
    (tmp_path / "a.csv").write_text(text := "Gauge 7\n\na,b\n1.5,2.5\n\nUnchecked\n")
    slabio.convert(tmp_path / "a.csv", tmp_path / "b.csv")
    slabio.convert(tmp_path / "a.csv", tmp_path / "c.csv", preamble=False, footer=False)
    assert [(tmp_path / f"{n}.csv").read_text() for n in "bc"] == [text, "a,b\n1.5,2.5\n"]


@pytest.mark.collective
def test_a_footer_follows_the_rows_of_all_ranks(folder):
    slabio.save(slabio.distribute(np.arange(5)), folder / "a.csv.gz", footer=["", "The end"])
    assert gzip.decompress((folder / "a.csv.gz").read_bytes()) == b"0\n1\n2\n3\n4\n\nThe end\n"


@pytest.mark.parametrize(
    ("text", "values", "names"),
    [
        ("west\n-3,5\nNaN\ninf\n", [[-3.5], [np.nan], [np.inf]], ["west"]),
        ("west\nNaN\nNaN\nNaN\n1,5\n", [[np.nan], [np.nan], [np.nan], [1.5]], ["west"]),
        ("site flow\nup 12,5\ndown 0,25\n", [[12.5], [0.25]], ["flow"]),
        ("NA,flow\n1.5,NaN\n2.5,NaN\n", [[1.5, np.nan], [2.5, np.nan]], ["NA", "flow"]),
        ('site,flow\n"a|b",inf\n', [[np.inf]], ["flow"]),
        ("site,a,b\n,,K\nBern,1.5,NaN\nThun,2.5,NaN\n", [[1.5, np.nan], [2.5, np.nan]], ["a", "b"]),
    ],
)
def test_nan_among_the_rows_hides_no_number(load_text, text, values, names):
    table = load_text(text)
    assert_identical(table.local, values)
    assert labels(table) == names and not table.attrs


def test_rows_of_a_table_without_finite_numbers_never_pass_for_its_units(load_text):
    text = "site,flow\nBern,NaN\nNA,NaN\n"
    with pytest.raises(slabio.FormatError, match=r"no finite number.*header_lines="):
        load_text(text)
    assert load_text(text, header_lines=1).shape == (2, 1)


@pytest.mark.parametrize("names", [["", "b"], ["-", "b"], ["NA", "b"]])
@pytest.mark.parametrize("units", [["m", "s"], ["None", "K"], ["1.5", "a b"]])
def test_odd_names_and_units_come_back(tmp_path, names, units):
    values = [[1.5, np.nan], [2.5, np.nan]]
    coords = {"column": names, "units": ("column", units)}
    table = slabio.from_local(values, dims=("row", "column"), coords=coords, comm=slabio.SELF)
    slabio.save(table, tmp_path / "a.csv")
    copy = slabio.load(tmp_path / "a.csv", comm=slabio.SELF)
    assert_identical(copy.local, values)
    assert (labels(copy), list(copy.coords["units"].values)) == (names, units)
