"""Generated files: a well-formed one is read exactly, any other exactly or not at all."""

import csv
import gzip
import io
import math
import random
import struct
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from slabio.engine.source import read
from slabio.engine.storage.files import FileRef
from slabio.file_formats.csv import FORMAT, routines, survey
from tests.counting import memory_cap
from tests.file_formats.csv.support import assert_identical, examples, labels

pieces = st.sampled_from([2**20, 5, 17])


@st.composite
def saved_tables(draw):
    """Return a file's bytes, its values and its names."""
    width = draw(st.integers(2, 4))
    cell = draw(st.sampled_from([st.integers(-(2**63), 2**63 - 1), st.integers(0, 9), st.floats()]))
    rows = draw(st.lists(st.lists(cell, min_size=width, max_size=width), min_size=1, max_size=5))
    if real := isinstance(rows[0][0], float):
        rows.append([0.5] * width)  # No doubt remains about the decimal mark.
    sep = draw(st.sampled_from([",", ";", "\t", "|", " ", "    "]))
    template = draw(st.sampled_from(["{}", '"{}"', " {} ", '"{}\n"']))
    if sep == "\t" and template == " {} ":
        template = "{}"
    comma = real and (sep != "," or '"' in template) and draw(st.booleans())
    names = draw(st.none() | st.just(["t", "débit", "x 2", "a_b"][:width]))
    lines = [
        sep.join(template.format(repr(v).replace(".", ",") if comma else repr(v)) for v in row)
        for row in rows
    ]
    if names:
        lines.insert(0, sep.join(f'"{name}"' for name in names))
    if draw(st.booleans()):
        lines = [line + sep for line in lines]
    for filler in draw(st.lists(st.sampled_from(["", "  ", '# 1, "2', sep * 2]), max_size=3)):
        lines.insert(draw(st.integers(1 if "#" in filler else 0, len(lines))), filler)
    if names:
        lines[:0] = draw(st.sampled_from([[], ["My results", ""], ["Run 5 of 7, corrected"]]))
    ends = st.sampled_from(["\n", "\r\n", "\r"])
    text = draw(ends).join(lines) + draw(ends | st.just(""))
    data = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    return gzip.compress(data) if draw(st.booleans()) else data, np.array(rows), names


@given(saved_tables(), pieces)
def test_any_saved_table_is_read_exactly(load_text, table, piece):
    content, values, names = table
    array = load_text(content, piece, empty_rows=False)
    assert_identical(array.local, values)
    assert labels(array) == names


TOKENS = ["1", "23", "456", "0", ".", ",", ";", "\t", " ", "|", "\n", "\n", "\r", "\r\n", '"', "#"]
TOKENS += ["-", "+", "e", "D", "a", "NA", "nan", "inf", "é", "\0", "\x1a", "sep=", "9" * 19]
soup = st.lists(st.sampled_from(TOKENS), max_size=14).map("".join)
TOPS = ["", "a,b\n", "a,b\n1,2\n", "1.5,2\n", "x\n1\n", "1 2\n", "0,5;2\n", "1\t2\n"]
TOPS += ["s,v\nx,1.5\n", 's,n,v\n"x",1,1.5\n', "t;v\n1.2.2020;0,5\n", "2020-02-28,1.5\n"]


@st.composite
def garbage(draw):
    """Return some good rows and then any text, perhaps with the last good row again below it."""
    top = draw(st.sampled_from(TOPS))
    return (
        top + draw(soup) + draw(st.sampled_from(["", "\n" + "".join(top.splitlines()[-1:])]))
    ).encode()


def outcome(load_text, content, piece, **options):
    try:
        array = load_text(content, piece, **options)
    except slabio.FormatError:
        return None
    coords = {name: coordinate.values.tolist() for name, coordinate in array.coords.items()}
    return array.dtype, array.shape, repr(array.local.tolist()), coords


@given(garbage() | st.binary(max_size=40))
@memory_cap()
def test_garbage_has_one_outcome_whatever_the_engine_and_the_borders(load_text, content):
    expected = outcome(load_text, content, 2**20)
    assert outcome(load_text, content, 2) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routines, "compiled", None)
        assert outcome(load_text, content, 2**20) == expected


FIELDS = ["1.5", "-2", "3", "007", "", "NA", "Total", "9" * 18, "2024-01-31", "01/02/2024", "1,5"]


@given(
    st.sampled_from(["a,b\n1.5,2\n", "Site 4\nt,b\nday,m\n2024-01-30,2\n", "a\tb\n1\t2\n"]),
    st.lists(st.tuples(st.sampled_from(FIELDS), st.sampled_from(FIELDS)), max_size=3),
    st.just("") | soup,
)
def test_a_file_reads_in_a_series_as_it_does_alone(tmp_path_factory, first, rows, end):
    folder, sep = tmp_path_factory.mktemp("series"), "\t" if "\t" in first else ","
    (folder / "1.csv").write_text(first)
    (folder / "2.csv").write_text(first + "".join(sep.join(row) + "\n" for row in rows) + end)

    def found(name, in_series):
        try:
            catalog = FORMAT.inspect_file(
                FileRef.of(str(folder / name)), None, {}, in_series=in_series
            )
            return repr([(n, one.schema.attrs, read(one)) for n, one in catalog.variables.items()])
        except slabio.FormatError:
            return None

    assert found("1.csv", True) and found("2.csv", True) == found("2.csv", False)


def test_the_table_of_a_series_is_found_once(tmp_path, monkeypatch):
    if routines.compiled is None:
        pytest.skip("the C routines of CSV were not compiled")
    for n in range(5):
        (tmp_path / f"{n}.csv").write_text(f"t,a\n2024-01-1{n},{n}\n2024-02-1{n},0.5\n")
    find, calls = survey.find_table, []
    monkeypatch.setattr(survey, "find_table", lambda *given: calls.append(1) or find(*given))
    table = slabio.load(tmp_path / "*.csv", concat="row", comm=slabio.SELF)
    assert table.local[::2, 0].tolist() == [0, 1, 2, 3, 4] and len(calls) <= 2


@given(st.lists(soup, min_size=1, max_size=4), pieces)
def test_rows_are_those_of_the_csv_module(load_text, notes, piece):
    stream = io.StringIO()
    csv.writer(stream).writerows([("n", "note"), *enumerate(n.replace("\0", "") for n in notes)])
    array = load_text(stream.getvalue(), piece, sep=",", header_lines=1, columns=[0])
    assert_identical(array.local, np.arange(len(notes))[:, None])


@given(st.integers(0, 3), st.integers(0, 2), st.sampled_from(["x", "1x", "?", None]), st.booleans())
def test_no_damaged_row_is_dropped(load_text, row, column, damage, header):
    rows = [[f"{3 * i + j}.5" for j in range(3)] for i in range(4)]
    rows[row][column : column + 1] = [damage] if damage else []
    with pytest.raises(slabio.FormatError, match=f"line {row + 1 + header},"):
        load_text("a,b,c\n" * header + "\n".join(map(",".join, rows)))


def test_digits_are_rounded_as_python_rounds_them(load_text, engine):
    rng = random.Random(0)
    cells = ["0.5", "5e-324", "2.4703282292062327e-324", "1.7976931348623159e308", "1e-400"]
    cells += ["9007199254740993", "2.2250738585072011e-308", "0." + "0" * 500 + "1", "1e9999999"]
    for _ in range(examples(1500)):
        (value,) = struct.unpack("d", struct.pack("Q", rng.randrange(0x7FE0 << 48)))
        # The hardest digits lie next to the midpoint of two doubles.
        middle = (Fraction(value) + Fraction(math.nextafter(value, math.inf))) / 2
        power = math.floor(math.log10(value)) - rng.randrange(15, 22)
        digits = int(middle / Fraction(10) ** power)
        cells += [repr(-value), f"{digits}e{power}", f"{digits + 1}e{power}"]
        cells.append(f"{rng.random() * 10 ** rng.randrange(-4, 9):.{rng.randrange(20)}f}")
    loaded = load_text("\n".join(cells), 2**13).local[:, 0]
    assert_identical(loaded, np.array([float(cell) for cell in cells]))


@pytest.mark.parametrize("decimal", ".,")
def test_short_numbers_are_rounded_as_python_rounds_them(load_text, engine, decimal):
    rng = random.Random(0)
    cells = ["0.5", "-0.0", "5.", ".5", "123456.", "999999.9", "1234567", "1.5e3", "-9.99999"]
    cells += [f"{rng.uniform(-1, 1) * 10 ** rng.randrange(7):.{n % 7}f}" for n in range(2991)]
    text = "".join(cell + ";;\n"[n % 3] for n, cell in enumerate(cells))
    loaded = load_text(text.replace(".", decimal)).local
    assert_identical(loaded.ravel(), np.array([float(cell) for cell in cells]))
