"""Files as people save them read the same as a clean one."""

import gzip

import numpy as np
import pandas as pd
import pytest

import slabio
from tests.file_formats.csv.support import assert_identical, labels

NAMES = ["t", "débit", "flux"]
VALUES = np.array([[1, 0.5, 1234.25], [2, 1.75, -3.5], [3, 2.125, 40000.5]])
CLEAN = "t,débit,flux\n1,0.5,1234.25\n2,1.75,-3.5\n3,2.125,40000.5\n"
LINES = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
nan = np.nan


def each_cell(template, sep=",", text=CLEAN):
    return "".join(
        sep.join(map(template.format, line.split(","))) + "\n" for line in text.splitlines()
    )


VARIANTS = {
    "clean": CLEAN,
    "semicolon": CLEAN.replace(",", ";"),
    "tab": CLEAN.replace(",", "\t"),
    "pipe": CLEAN.replace(",", "|"),
    "space": CLEAN.replace(",", " "),
    "right-aligned": each_cell("{:>12}", ""),
    "left-aligned": each_cell("{:<12}", ""),
    "tab-aligned": CLEAN.replace(",", "\t").replace("0.5\t", "0.5\t\t"),
    "decimal comma": GERMAN,
    "decimal comma, tab": GERMAN.replace(";", "\t"),
    "decimal comma, spaces": GERMAN.replace(";", "   "),
    "decimal comma, quoted": each_cell('"{}"').replace(".", ","),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"').replace("40000.5", '"40,000.5"'),
    "thousands points": GERMAN.replace("1234", "1.234").replace("40000", "40.000"),
    "thousands spaces": GERMAN.replace("1234", "1\xa0234").replace("40000", "40 000"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "mixed line ends": CLEAN.replace("5\n2", "5\r\n2").replace("5\n3", "5\r3"),
    "no last line end": CLEAN.rstrip(),
    "Ctrl-Z": CLEAN + "\x1a",
    "UTF-8 with BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in members": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "gzip of UTF-16": gzip.compress(CLEAN.encode("utf-16")),
    "title": "Run 5, second try\n\n" + CLEAN,
    "padded title": "Results,,\n,,\n" + CLEAN,
    "title with a stray quote": '5" pipe\n"unclosed\n' + CLEAN,
    "title over aligned columns": "Run 5 results\n" + CLEAN.replace(",", "  "),
    "details": "Station;Jülich\nYear;2024\nGain;1,5\nDate;2024-01-31\n\n" + GERMAN,
    "sentence over aligned columns": "My test results\n" + CLEAN.replace(",", " "),
    "groups": "Values,,\n" + CLEAN,
    "units": CLEAN.replace("flux\n", "flux\ns,m,W/m2\n"),
    "rule": CLEAN.replace("flux\n", "flux\n---,---,---\n"),
    "comments": f'# it\'s 5", "wide\n{LINES[0]}\n{LINES[1]}\n  #1,2,3\n{LINES[2]}\n{LINES[3]}\n#',
    "comment after a row": CLEAN.replace("-3.5", "-3.5  # checked, twice"),
    "header as a comment": "# made by savetxt\n# " + CLEAN,
    "units of any kind": CLEAN.replace("flux\n", "flux\nticks,psu,cfs\n"),
    "details with numbers": "7231,GREENSBORO,NC,-5.0,36.1\n" + CLEAN,
    "details that fit": "36.1,-79.95,273\n" + CLEAN,
    "more details than rows": "".join(f"gain {n},{n}\n" for n in range(30)) + CLEAN,
    "notes": CLEAN + "\nt: in hours\nflux: in W/m2, 5 % off\n\n(c) 2001-2021",
    "notes that touch": CLEAN + "Source: gauge 7\n",
    "notes with numbers": CLEAN + "\nLatitude,45.5,N\n",
    "totals": CLEAN + "Total,4.375,41231.25\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "sep line": "sep=;\n" + GERMAN,
    "blank rows": "\n \n" + CLEAN.replace("\n", "\n\n") + " \t\n",
    "empty rows at the end": CLEAN + ',,\n"","",""\n , , \n,,',
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the data": CLEAN.replace("5\n", "5,\n"),
    "quoted": each_cell('"{}"'),
    "quoted and padded": each_cell(' "{}" '),
    "padded within quotes": each_cell('" {} "'),
    "quoted line breaks": each_cell('"{}\r\n"'),
    "padded": each_cell("  {}\t"),
    "Fortran": "t débit flux\n 1.0D+00 .5d0 1.23425D+03\n 2. 1.75 -35E-1\n +3 2.125 4.00005D4\n",
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_reads_like_the_clean_file(load_text, engine, variant):
    array = load_text(VARIANTS[variant])
    assert_identical(array.local, VALUES)
    assert labels(array) == NAMES
    assert array.dims == ("row", "column")


@pytest.mark.parametrize("variant", VARIANTS)
def test_borders_may_fall_anywhere(load_text, variant):
    for piece in (1, 2, 7):
        assert_identical(load_text(VARIANTS[variant], piece).local, VALUES)


@pytest.mark.parametrize("name", ["a.CSV", "a.tsv", "a.Txt", "a.dat", "a.csv.gz", "a.DAT.GZ"])
def test_suffixes(load_text, name):
    content = gzip.compress(CLEAN.encode()) if name.lower().endswith("gz") else CLEAN
    assert_identical(load_text(content, name=name).local, VALUES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,234\n5,678\n", [[1, 234], [5, 678]]),
        ("+1;-0\n07;5\n", [[1, 0], [7, 5]]),
        ("007;012\n100;200\n", [[7, 12], [100, 200]]),
        ("-12,1\n007,5\n", [[-12, 1], [7, 5]]),
        (f"{2**63 - 1},{-(2**63)}\n1,2", [[2**63 - 1, -(2**63)], [1, 2]]),
        (f"1,2\n{2**64 - 1},0", np.array([[1, 2], [2**64 - 1, 0]], np.uint64)),
        (f"-1,2\n{2**63},0", [[-1.0, 2], [2.0**63, 0]]),
        (f"1.5,2\n{10**30},0", [[1.5, 2], [1e30, 0]]),
        ("1,2\n3,4.0\n", [[1.0, 2], [3, 4]]),
        ("1.5,-0\n", [[1.5, -0.0]]),
        ("1.125;NaN\n2.000;3.500\n", [[1.125, nan], [2, 3.5]]),
        ("sep=;\n1,5\n2,0\n", [[1.5], [2]]),
        ("1,2\n3,4e2\n", [[1.0, 2], [3, 400]]),
        ("1,2\n3,\n", [[1, 2], [3, nan]]),
        ("1,2\n,4\n", [[1, 2], [nan, 4]]),
        ("1\t\t3\n4\t5\t6\n", [[1, nan, 3], [4, 5, 6]]),
        ("NA,n/a\n#N/A,null\n1,NaN", [[nan, nan], [nan, nan], [1, nan]]),
        ("inf,-Infinity\n-0.0,1.#INF\n", [[np.inf, -np.inf], [-0.0, np.inf]]),
        ("0.1234-105 2\n", [[0.1234e-105, 2]]),
        ('"1,234,567"\n"2,000"\n3\n', [[1234567], [2000], [3]]),
        ("1,2,\n3,4,\n", [[1, 2], [3, 4]]),
        ("a,b,c\n1,2,\n3,4,\n", [[1, 2, nan], [3, 4, nan]]),
        ('x\n1\n\n""\n3\n', [[1], [nan], [3]]),
        ("Wert\n1,5\n2\n", [[1.5], [2]]),
        ('Report\n""\nvalue\n1\n', [[1]]),
        ("a,b\n1 234,2\n", [[1234, 2]]),
        ("Run 5\n1 2 3\n", [[1, 2, 3]]),
        ("7", [[7]]),
        ("a,b\n", np.empty((0, 2), np.int64)),
    ],
)
def test_values_and_types(load_text, engine, text, expected):
    assert_identical(load_text(text).local, expected)


@pytest.mark.parametrize(
    ("last", "value"), [("0;0,5", 0.5), ("0;0.5", 0.5), ("0;", nan), ("0;NA", nan), ("0;1D0", 1)]
)
def test_a_cell_far_past_the_sample_settles_type_and_mark(load_text, engine, last, value):
    array = load_text("1;2\n" * 5000 + last, 4096)
    assert_identical(array.local, np.array([[1.0, 2]] * 5000 + [[0, value]]))


def test_a_cell_far_past_the_sample_settles_a_doubt(load_text):
    assert load_text("1;1,250\n" * 3000 + "1;0,5\n", 4096).local[0, 1] == 1.25


@pytest.mark.parametrize("line", ["# a long, long preamble\n", "A long story, told in words\n"])
def test_preamble_longer_than_the_sample(load_text, line):
    array = load_text(line * 3000 + GERMAN, 64)
    assert_identical(array.local, VALUES)
    assert labels(array) == NAMES


def test_rows_longer_than_the_sample_and_the_pieces(load_text, engine):
    values = np.random.default_rng(0).normal(size=(3, 2000))
    text = "\n".join(",".join(map(repr, row)) for row in values.tolist())
    assert_identical(load_text(text, 9000).local, values)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('"a,1","b ""2""","c\nd"\n1,2,3\n', ["a,1", 'b "2"', "c\nd"]),
        ("Na,K,inf\n1,2,3\n", ["Na", "K", "inf"]),
        ("a,a,\n1,2,3\n", ["a", "a", ""]),
        ("Time (s)  Mean depth\n1 2\n", ["Time (s)", "Mean depth"]),
        ("Sample #,# of hits\n1,2\n", ["Sample #", "# of hits"]),
        ("a b c\n", ["a", "b", "c"]),
        ("Year,2024\nHeight,250\n\nsite,rain\nBern,1\n", ["rain"]),
        ("Site,Jülich\nYear,2024\n\nsite,rain\nBern,1\n", ["rain"]),
        ("Just a title\n1,2,3\n", None),
        ("#1,2\n3,4\n", None),
    ],
)
def test_names(load_text, text, names):
    assert labels(load_text(text)) == names


@pytest.mark.parametrize(
    ("text", "options", "expected", "names"),
    [
        ("1:2\n3:4\n", {"sep": ":"}, [[1, 2], [3, 4]], None),
        ("\t1\t2\n", {"sep": " "}, [[1, 2]], None),
        ("v\n1,5\n2,25\n", {"sep": ","}, [[1, 5], [2, 25]], None),
        ("v\n1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]], ["v"]),
        ("1,234;2\n", {"decimal": ","}, [[1.234, 2]], None),
        ("1,234;2\n", {"decimal": "."}, [[1234, 2]], None),
        ("1.234;2\n", {"decimal": ","}, [[1234, 2]], None),
        ("я,ж\n1,2\n".encode("cp1251"), {"encoding": "cp1251"}, [[1, 2]], ["я", "ж"]),
        ("x,400,500\n1,2,3\n", {"header_lines": 1}, [[1, 2, 3]], ["x", "400", "500"]),
        ("2\n0,1\n5,6\n", {"header_lines": 2}, [[5, 6]], ["0", "1"]),
        ("0,1\n1.5,2.5\n3.5,4.5\n", {"header_lines": 0}, [[0, 1], [1.5, 2.5], [3.5, 4.5]], None),
        ("n,a,b\nx,1,2.5\ny z,3,4\n", {"columns": ["a"]}, [[1], [3]], ["a"]),
        ("n,a,b\nx,1,2\ny,3,4\n", {"columns": [-1, "a", 1]}, [[2, 1, 1], [4, 3, 3]], list("baa")),
        ("n,a\nx,\ny,2\nz,NA\n,3\n", {"columns": 1}, [[nan], [2], [nan], [3]], ["a"]),
        ("n,2019\nx,1\ny,3\n", {"columns": "2019"}, [[1], [3]], ["2019"]),
        ("2024-01-01 00:00,1.5\n2024-01-01 01:00,2\n", {"columns": 1}, [[1.5], [2]], None),
        ("1,2,\n3,4,\n", {"columns": range(3)}, [[1, 2, nan], [3, 4, nan]], None),
        ("a,b\n1,-\n2,?\n", {"missing": ["-", "?"]}, [[1, nan], [2, nan]], ["a", "b"]),
    ],
)
def test_options_override_the_guesses(load_text, engine, text, options, expected, names):
    array = load_text(text, **options)
    assert_identical(array.local, expected)
    assert labels(array) == names


@pytest.mark.parametrize("piece", [1, 3, 5, 11, 23])
def test_rows_within_quotes_are_not_rows(load_text, piece):
    notes = ['"x\n8,9\n8,9\n"', '"\n"', '5" pipe', '"a ""b""\r\n#c"', '""', '",\n7,"']
    text = "note,n\n" + "".join(f"{note},{n}\n" for n, note in enumerate(notes * 3))
    assert_identical(load_text(text, piece, columns=["n"]).local, np.arange(18)[:, None])


@pytest.mark.parametrize("rows", [2, 20, 5000])
def test_the_lines_around_the_table_become_attributes(load_text, engine, rows):
    body = "".join(f"2020-01-01 00:{n % 60:02},{n},1.5\n" for n in range(rows))
    above = '"TOA5","mast","CR1000","1"\n# calibrated\n\nat,n,T\nTS,RN,degC\n,,Avg\n'
    array = load_text(above + body + "\nT: at 2 m,,\n# end\n", 4096)
    assert_identical(array.local, np.c_[np.arange(rows), np.full(rows, 1.5)])
    assert array.attrs == {
        "preamble": '"TOA5","mast","CR1000","1"\n# calibrated\n,,Avg',
        "footer": "T: at 2 m\n# end",
    }
    assert (labels(array), list(array.coords["units"].values)) == (["n", "T"], ["RN", "degC"])
    assert array.coords["at"].attrs == {"original_units": "TS"}


def test_notes_longer_than_the_sample(load_text):
    array = load_text(CLEAN + "4,5.5,6\n" * 4000 + "\n" + "A long story, told in words\n" * 3000)
    assert array.shape == (4003, 3)
    assert len(array.attrs["footer"].splitlines()) == 3000


def test_names_and_units_in_comments(load_text):
    array = load_text("#YY  MM WSPD\n#yr  mo m/s\n2020 01 5.5\n2020 02 6.5\n")
    assert_identical(array.local, [[2020, 1, 5.5], [2020, 2, 6.5]])
    assert labels(array) == ["YY", "MM", "WSPD"]
    assert list(array.coords["units"].values) == ["yr", "mo", "m/s"]


def test_tables_in_other_units_are_not_joined(tmp_path):
    for name, units in {"a": "m,degC", "b": "m,degC", "c": "ft,degF"}.items():
        (tmp_path / f"{name}.csv").write_text(f"depth,temp\n{units}\n5,18.25\n")
    assert slabio.load(tmp_path / "[ab].csv", concat="row").shape == (2, 2)
    with pytest.raises(ValueError, match="units"):
        slabio.load(tmp_path, concat="row")


@pytest.mark.parametrize(
    ("name", "options", "note"),
    [
        ("723170TYA.CSV", {"skiprows": 1}, "GREENSBORO"),
        ("pvgis_hourly_*.csv", {"skiprows": 8, "nrows": 14}, "European Union"),
        ("surfrad-slv16001.dat", {"skiprows": 2, "header": None, "sep": r"\s+"}, "2317 m"),
    ],
)
def test_files_of_weather_services(data, engine, name, options, note):
    (path,) = (data.parent / "samples" / "tables").glob(name)
    array, table = slabio.load(path), pd.read_csv(path, **options)
    assert_identical(array.local, table.select_dtypes("number").to_numpy())
    assert len(array.coords) - ("column" in array.coords) == table.shape[1] - array.shape[1]
    assert note in "".join(array.attrs.values())


def test_files_of_numpy_and_pandas(tmp_path, engine):
    values = np.random.default_rng(1).normal(size=(40, 3)) * 10.0 ** np.arange(-20, 20)[:, None]
    path = tmp_path / "a.csv"
    np.savetxt(path, values, header="x y z")
    assert_identical(slabio.load(path).local, values)
    assert labels(slabio.load(path)) == ["x", "y", "z"]
    values[3, 1] = nan
    pd.DataFrame(values).to_csv(path)
    assert_identical(slabio.load(path).local[:, 1:], values)
    pd.DataFrame(values, columns=NAMES).to_csv(path, index=False, sep=";", decimal=",")
    assert_identical(slabio.load(path).local, values)
