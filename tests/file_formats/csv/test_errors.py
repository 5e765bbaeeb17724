"""What cannot be read is refused with its line, its column and the option that settles it."""

import ast
import gzip
import re

import pytest

import slabio
from slabio.file_formats.csv import outline, text

ROWS = "1.5,2\n" * 4000


DOUBTS = [
    ("a;b\n2;1,234\n3;4\n", 2, 2, "decimal"),
    ('a,b\n2,7\n"1,234",4\n', 3, 1, "decimal"),
    ("1;20;3.000\n4;50;12.000\n", 1, 3, "decimal"),
    ("a;b\n2,5;1.234\n", 2, 2, "decimal"),
    ("v\n1,5\n2,25\n", 2, 1, "decimal"),
    ("1,05\n2,25\n", 1, 1, "sep"),
    ("0,1\n1.5,2.5\n3.5,4.5\n", 1, 1, "header_lines"),
    ("2019,2020,2021\n1.5,2.5,3.5\n1.6,2.6,3.6\n", 1, 1, "header_lines"),
    ("2021,2020\n15,25\n16,26\n", 1, 1, "header_lines"),
    ("400 500 600\n0.1 0.2 0.3\n0.2 0.3 0.4\n", 1, 1, "header_lines"),
    ("site,2019,2020\nx,1.5,2\ny,3,4\n", 1, 1, "header_lines"),
    ("x,y\n1,5,2,5\n", 2, 3, "header_lines"),
    ("site,flow\nBern,dry\nThun,2\n", 2, 1, "missing"),
    ("well,level\nA1,1.5\n#2,2.5\nA3,3.5\n", 3, 1, "comments"),
    ("well,level\n#1,1.5\nA2,2.5\n", 2, 1, "comments"),
    ("well,level\nA1,1.5\n# 2,2.5\n", 3, 1, "comments"),
    ("well,level\n#1,1.5\n#2,2.5\n", 2, 1, "comments"),
    ("t,v\n01/01/2020,1\n01/02/2020,2\n", 3, 1, "dayfirst"),
    ("site,rain\nBern,1\nThun,2\nTotal,3\n", 4, 1, "footer_lines"),
    ("a,b\n" + "n.d.,1\n" * 4000 + "3,4\n" + "n.d.,1\n" * 4000, 4002, 1, "index"),
    ("t,b\n2020-02-28,1\n2020-02-29,2\n2020-02-30,3\n", 4, 1, "index"),
    ("t,b\n13/01/2020,1\n14/01/2020,1\n01/15/2020,3\n", 4, 1, "missing"),
    ("Höhe,b\n1,2\n".encode("cp1252"), 1, 1, "encoding"),
    ("s,h\nx,1\nJülich,2\n".encode("cp1252"), 3, 1, "encoding"),
    ("a;b\n1;2,5\n–1;3,5\n".encode("cp1252"), 3, 1, "encoding"),
]
DAMAGE = [
    ("a,b,c\n1,2,3\n4,5\n", 3, 3, "footer_lines"),
    ("a,b,c\n1,2,3\n4,5,6\n\n7,8\n", 5, 3, "footer_lines"),
    ("a,b,c\n1,2\n3,4,5\n", 2, 3, "header_lines"),
    ("1,2\n3\n4,5.5\n", 2, 2, "header_lines"),
    ("a b c\n1 2 3\n4 5 \n", 3, 3, "footer_lines"),
    ("t,b\n2020-01-01,1\n2020-01-02,2\n2020-01-0", 4, 2, "footer_lines"),
    ("s,a,b\nx,1,2\ny,3\nz,4,5\n", 3, 3, "footer_lines"),
    ("s,a\nx,1\ny,2\nz,dry\n", 4, 2, "missing"),
    ("v\n1\n2\nn.d.\n", 4, 1, "missing"),
    ("a,b\n1,2\n3,x\n", 3, 2, "columns"),
    ("a,b\n1,2\n#DIV/0!,4\n", 3, 1, "missing"),
    ('a,b\n1,2\n3,"4\n5,6\n', 3, 2, "columns"),
    ('a,b\n1,2\n3,4"\n', 3, 2, "columns"),
    ("a,b\n1,2\n3,4-5\n", 3, 2, "columns"),
    ("a,b\n1,2\n3,10²\n", 3, 2, "columns"),
    ("the day,the flow\n2020-01-01,dry\n2020-01-02,2\n", 2, 2, "missing"),
    ('# c\r\n\r\n"a\r\nb",c\r\n1,"2\r\n"\r\n\r\n3,x\r\n', 8, 2, "columns"),
    ("a,b\r1,2\r\r3,x\r".encode("utf-16"), 4, 2, "columns"),
    # The first row of data is not dropped as a title, however damaged.
    ("1,abc,3\n4,5,6\n7,8,9\n", 1, 2, "header_lines"),
    ("abc,2,3\n4,5,6\n7,8,9\n", 1, 1, "header_lines"),
    ("1,2\n3,4,5\n6,7,8\n", 1, 3, "header_lines"),
    ("a,b,c\nx,2\n3,4,5\n", 2, 3, "header_lines"),
    ("a,b\nx,2\n3,4\n", 2, 1, "header_lines"),
    ("v\n1.5x\n2\n", 2, 1, "header_lines"),
    ("v\nabout 1.5\n2\n", 2, 1, "header_lines"),
    ("v\n#REF!\n2\n", 2, 1, "header_lines"),
]


def advice(error):
    """Return each option that a message names, with its value."""
    found = re.findall(r'\b([a-z_]+)=(\[.*?\]|"[^"]*"|\w+)', str(error))
    return [{option: ast.literal_eval(value)} for option, value in found]


@pytest.mark.parametrize(
    ("content", "line", "column", "option"), DOUBTS + DAMAGE, ids=lambda v: repr(v)[:30]
)
def test_each_option_that_a_message_names_works(load_text, engine, content, line, column, option):
    for piece in (2**20, 3 + len(content) // 9):
        with pytest.raises(
            slabio.FormatError, match=f"table.csv, line {line}, column {column}"
        ) as e:
            load_text(content, piece)
        assert any(option in options for options in advice(e.value))
        for options in advice(e.value):
            assert load_text(content, piece, **options).ndim == 2


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a;b\n1,5;2\n3;2.25\n", 3),
        ("a,b\n1,2\n3,4,5\n6,7,8\n", 3),
        ("1.5,2,3\n4,5\n6,7,8,9\n1,2,3\n", 2),
        ("a,b\n1,2\na,b\n3,4\n5,6\n7,8\n", 3),
        ("s,v\nx,1\n\ns,v\ny,2\nz,3\n", 4),
        ("a,b\n" + ROWS + "\nSecond station\n\n" + ROWS, 4003),
        ("a,b\n1,5%\n2,7%\n", 2),
        ("a,b\n" + "n.d.,n.d.\n" * 12 + "1,2\n", 2),
        ("a,b\nx,y\nz,w\nu,v\n", 2),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_no_row_within_the_table_becomes_a_note(load_text, engine, content, line):
    with pytest.raises(slabio.FormatError, match=f"line {line},"):
        load_text(content)


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
@pytest.mark.parametrize("row", ["3,oops", "3", "3,4,5"])
def test_the_first_of_two_faults_deep_in_a_file(load_text, engine, pack, row):
    with pytest.raises(slabio.FormatError, match="line 4004, column"):
        load_text(pack(f"a,b\n\n#\n{ROWS}{row}\n{ROWS}x,y\n"), 5000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"# nothing\n\n", "is empty"),
        (b"PK\x03\x04\x14\x00\x06\x00", "not text"),
        (ROWS.encode() + b"\0" * 64, "line 4001"),
        (gzip.compress(ROWS.encode())[:-9], "damaged"),
        (gzip.compress(ROWS.encode())[:-8] + bytes(8), "damaged"),
        ("1,2\n3,4".encode("utf-16")[:-1], "cut off"),
    ],
    ids=["empty", "comments", "xlsx", "zeros", "cut gzip", "checksum", "cut UTF-16"],
)
def test_damaged_files(load_text, content, message):
    with pytest.raises(slabio.FormatError, match=f"table.csv.*{message}"):
        load_text(content)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sep": "::"}, ValueError, "sep must be"),
        ({"sep": "-"}, ValueError, "sep must be"),
        ({"decimal": ";"}, ValueError, "decimal must be"),
        ({"encoding": "klingon"}, ValueError, "unknown text encoding"),
        ({"encoding": "hex"}, ValueError, "unknown text encoding"),
        ({"header_lines": -1}, ValueError, "negative"),
        ({"header_lines": True}, TypeError, "whole numbers"),
        ({"header_lines": 5}, slabio.FormatError, "past the end"),
        ({"footer_lines": 5}, slabio.FormatError, "past the table"),
        ({"comments": "#"}, TypeError, "True or False"),
        ({"columns": ["c"]}, KeyError, "it has 'a', 'b'"),
        ({"columns": [2]}, IndexError, "has 2 columns"),
        ({"columns": []}, ValueError, "at least one"),
        ({"missing": ["-999"]}, ValueError, "not numbers"),
        ({"transform": "abs"}, TypeError, "function"),
    ],
)
def test_bad_options(load_text, options, error, message):
    with pytest.raises(error, match=f"table.csv.*{message}"):
        load_text("a,b\n1,2\n", **options)


def test_an_endless_line_is_refused(load_text, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW", 2**16)
    with pytest.raises(slabio.FormatError, match="longer than the limit"):
        load_text(gzip.compress(b"1" * 2**22))


def test_an_endless_preamble_is_refused(load_text, monkeypatch):
    monkeypatch.setattr(outline, "MAX_PREAMBLE", 2**16)
    with pytest.raises(slabio.FormatError, match="no data within"):
        load_text("# more\n" * 2**15 + "1,2\n")


def test_endless_blank_lines_are_refused(load_text):
    with pytest.raises(slabio.FormatError, match="1,000,000 lines"):
        load_text(gzip.compress(b"\n" * 2**22))


def test_a_quote_reaches_only_so_far(load_text, monkeypatch):
    monkeypatch.setattr(text, "MAX_QUOTED", 2**17)
    with pytest.raises(slabio.FormatError, match="line 4001, column 2"):
        load_text(ROWS + '1,"2\n' + ROWS * 8 + '3,4"\n', 5000)
