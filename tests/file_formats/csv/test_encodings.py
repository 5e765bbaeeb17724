"""Text is decoded rightly or refused; it is never garbled."""

import gzip

import numpy as np
import pytest

import slabio
from tests.file_formats.csv.support import assert_identical, labels

HEADERS = [
    ("T °C;µ;±", "cp1252"),
    ("Łódź;przepływ;a", "cp1250"),
    ("время;уровень;расход", "cp1251"),
    ("время;уровень;расход", "koi8-r"),
    ("時間;水位;流量", "shift_jis"),
    ("时间;水位;流量", "gbk"),
]


@pytest.mark.parametrize(("header", "encoding"), HEADERS)
def test_unicode_is_recognised_and_other_encodings_are_named(load_text, header, encoding):
    text = f"n;{header}" + "\n0;1;2;3" * 500
    for unicode in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert labels(load_text(text.encode(unicode)))[1:] == header.split(";")
    for options in ({}, {"encoding": "utf-8"}):
        with pytest.raises(slabio.FormatError, match=r"table.csv.*encoding="):
            load_text(text.encode(encoding), **options)
    assert labels(load_text(text.encode(encoding), encoding=encoding))[1:] == header.split(";")


def test_a_name_that_the_wrong_encoding_splits_in_two_blames_the_encoding(load_text):
    with pytest.raises(slabio.FormatError, match=r"line 1.*encoding="):
        load_text("ポンプ|水位\n1|0.5\n2|1.5\n".encode("cp932"))


@pytest.mark.parametrize("encoding", ["shift_jis", "gb18030", "iso2022_jp", "utf-16-be", "utf-7"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_no_separator_is_found_inside_a_character(load_text, engine, encoding, pack):
    # In Shift-JIS, the second byte of ポ is the pipe.
    text = "ポンプ|表|n\n" + "".join(f"ポ|{n}.5|{n}\n" for n in range(9))
    array = load_text(pack(text.encode(encoding)), 16, encoding=encoding, columns=["表", "n"])
    assert_identical(array.local, np.arange(9)[:, None] + [0.5, 0])


def test_a_named_encoding_beats_the_guess(load_text):
    assert labels(load_text("é,b\n1,2\n", encoding="latin-1")) == ["Ã©", "b"]
    with pytest.raises(slabio.FormatError, match="encoding="):
        load_text("é,b\n1,2\n".encode("cp1252"), encoding="utf-8")


def test_notes_and_columns_that_are_left_out_may_be_in_any_encoding(load_text):
    text = "\n".join(["Уровень", "# заметка", "", "site,h", "Казань,1", "Тверь,2"]).encode("cp1251")
    array = load_text(text, columns="h")
    assert_identical(array.local, [[1], [2]])
    assert array.attrs["preamble"].startswith(r"\xd3\xf0")
    with pytest.raises(slabio.FormatError, match=r"line 5, column 1.*encoding="):
        load_text(text, transform=lambda table: table.drop("site"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_non_ascii_byte_may_come_late(load_text, encoding):
    text = "a;b\n" + "1;2,5\n" * 5000 + "–1;1\xa0234,5\n"
    assert load_text(text.encode(encoding), 4096, encoding=encoding).local[-1].tolist() == [
        -1,
        1234.5,
    ]
