"""Text is decoded rightly or refused; it is never garbled."""

import gzip

import numpy as np
import pytest

import slabio
from tests.file_formats.csv.support import assert_identical, labels

WESTERN = ["é;€;c", "T °C;µ;±", "Año;Niño;été", "ÄÖÜ;Größe;y", "Määrä;Pääte;Hyvää", "“x”;a–b;£"]
FOREIGN = [
    ("время;уровень;расход", "cp1251"),
    ("Дата;T;Q", "cp1251"),
    ("время;уровень;расход", "koi8-r"),
    ("χρόνος;στάθμη;a", "cp1253"),
    ("時間;水位;流量", "shift_jis"),
    ("时间;水位;流量", "gbk"),
    ("시간;수위;a", "euc-kr"),
]


@pytest.mark.parametrize("header", WESTERN)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_western_text_needs_no_option(load_text, header, encoding):
    for rows in (1, 100):
        array = load_text((header + "\n1;2;3" * rows).encode(encoding))
        assert labels(array) == header.split(";")
        assert array.shape == (rows, 3)


@pytest.mark.parametrize(("header", "encoding"), FOREIGN)
def test_other_scripts_need_their_encoding_named(load_text, header, encoding):
    text = header + "\n1;2;3" * 500
    for options in ({}, {"encoding": "utf-8"}):
        with pytest.raises(slabio.FormatError, match=r"table.csv.*encoding="):
            load_text(text.encode(encoding), **options)
    assert labels(load_text(text.encode(encoding), encoding=encoding)) == header.split(";")
    for unicode in ("utf-8", "utf-16", "utf-16-le", "utf-16-be"):
        assert labels(load_text(text.encode(unicode))) == header.split(";")


@pytest.mark.parametrize("encoding", ["shift_jis", "gb18030", "iso2022_jp", "utf-16-be", "utf-7"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_no_separator_is_found_inside_a_character(load_text, engine, encoding, pack):
    # In Shift-JIS, the second byte of ポ is the pipe.
    text = "ポンプ|表|n\n" + "".join(f"ポ|{n}.5|{n}\n" for n in range(9))
    array = load_text(pack(text.encode(encoding)), 16, encoding=encoding, columns=["表", "n"])
    assert_identical(array.local, np.arange(9)[:, None] + [0.5, 0])


def test_a_named_encoding_beats_the_guess(load_text):
    assert labels(load_text("é,b\n1,2\n", encoding="latin-1")) == ["Ã©", "b"]
    assert labels(load_text("é,b\n1,2\n".encode("utf-16-be"), encoding="utf-16")) == ["é", "b"]
    with pytest.raises(slabio.FormatError, match="encoding="):
        load_text("é,b\n1,2\n".encode("cp1252"), encoding="utf-8")


def test_text_that_is_not_kept_may_be_in_any_encoding(load_text):
    text = "\n".join(["Уровень", "# заметка", "", "site,h", "Казань,1", "Тверь,2"]).encode("cp1251")
    assert_identical(load_text(text, columns="h").local, [[1], [2]])
    with pytest.raises(slabio.FormatError, match=r"line 5, column 1.*encoding="):
        load_text(text, transform=lambda table: table.drop("site"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_non_ascii_byte_may_come_late(load_text, encoding):
    text = "a;b\n" + "1;2,5\n" * 5000 + "–1;1\xa0234,5\n"
    assert load_text(text.encode(encoding), 4096).local[-1].tolist() == [-1, 1234.5]
