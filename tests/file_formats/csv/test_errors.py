"""What cannot be read is refused with its line, its column and the option that settles it."""

import gzip

import pytest

import slabio
from slabio.file_formats.csv import row_ends, sniff, text

ROWS = "1.5,2\n" * 4000


@pytest.mark.parametrize(
    ("content", "line", "column", "remedy"),
    [
        ("a;b\n2;1,234\n3;4\n", 2, 2, "decimal="),
        ('a,b\n2,7\n"1,234",4\n', 3, 1, "decimal="),
        ("1;20;3.000\n4;50;12.000\n", 1, 3, "decimal="),
        ("a;b\n2,5;1.234\n", 2, 2, "decimal="),
        ("a;b\n1,5;2\n3;2.25\n", 3, 2, "decimal="),
        ("v\n1,5\n2,25\n", 2, 1, "decimal="),
        ("1,05\n2,25\n", 1, 1, "decimal="),
        ("0,1\n1.5,2.5\n3.5,4.5\n", 1, 1, "header_lines=1"),
        ("a,b,c\n1,2,3\n4,5\n", 3, 3, "sep="),
        ("a,b,c\n1,2\n3,4,5\n", 2, 3, "sep="),
        ("a,b\n1,2\n3,4,5\n6,7,8\n", 3, 3, "sep="),
        ("1,2\n3\n4,5\n", 2, 2, "sep="),
        ("1.5,2,3\n4,5\n6,7,8,9\n1,2,3\n", 2, 3, "sep="),
        ("a b c\n1 2 3\n4 5 \n", 3, 3, "sep="),
        ("x,y\n1,5,2,5\n", 2, 3, "header_lines=1"),
        ("a,b\n1,2\n3,x\n", 3, 2, "columns="),
        ("a,b\n1,2\na,b\n3,4\n", 3, 1, "columns="),
        ("a,b\n1,2\n#DIV/0!,4\n", 3, 1, "missing="),
        ('a,b\n1,2\n3,"4\n5,6\n', 3, 2, "columns="),
        ('a,b\n1,2\n3,4"\n', 3, 2, "columns="),
        ("a,b\n1,2\n3,4-5\n", 3, 2, "columns="),
        ("a,b\n1,2\n3,10²\n", 3, 2, "columns="),
        ('# c\r\n\r\n"a\r\nb",c\r\n1,"2\r\n"\r\n\r\n3,x\r\n', 8, 2, "columns="),
        ("a,b\r1,2\r\r3,x\r".encode("utf-16"), 4, 2, "columns="),
        # The first row of data is not dropped as a title, however damaged.
        ("1,abc,3\n4,5,6\n7,8,9\n", 1, 2, "header_lines=1"),
        ("abc,2,3\n4,5,6\n7,8,9\n", 1, 1, "header_lines=1"),
        ("1,2\n3,4,5\n6,7,8\n", 1, 3, "header_lines=1"),
        ("a,b,c\nx,2\n3,4,5\n", 2, 3, "header_lines=2"),
        ("a,b\nx,2\n3,4\n", 2, 1, "header_lines=2"),
        ("a,b\nfoo,bar\n3,4\n", 2, 1, "header_lines=2"),
        ("v\n1.5x\n2\n", 2, 1, "header_lines=2"),
        ("v\nabout 1.5\n2\n", 2, 1, "header_lines=2"),
        ("v\n#REF!\n2\n", 2, 1, "header_lines=2"),
    ],
)
def test_names_line_column_and_option(load_text, engine, content, line, column, remedy):
    for piece in (2**20, 3):
        with pytest.raises(slabio.FormatError) as caught:
            load_text(content, piece)
        assert f"table.csv, line {line}, column {column}" in str(caught.value)
        assert remedy in str(caught.value)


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
        (gzip.compress(ROWS.encode())[:-9], "cut short"),
        (gzip.compress(ROWS.encode())[:-8] + bytes(8), "damaged gzip"),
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
    monkeypatch.setattr(sniff, "MAX_PREAMBLE", 2**16)
    with pytest.raises(slabio.FormatError, match="no data within"):
        load_text("# more\n" * 2**15 + "1,2\n")


def test_endless_blank_lines_are_refused(load_text):
    with pytest.raises(slabio.FormatError, match="1,000,000 lines"):
        load_text(gzip.compress(b"\n" * 2**22))


def test_a_quote_reaches_only_so_far(load_text, monkeypatch):
    monkeypatch.setattr(row_ends, "MAX_QUOTED", 2**17)
    with pytest.raises(slabio.FormatError, match="line 4001, column 2"):
        load_text(ROWS + '1,"2\n' + ROWS * 8 + '3,4"\n', 5000)
