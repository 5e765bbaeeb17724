"""CSV on several ranks, and what a read costs."""

import csv
import gzip
import os
import tracemalloc

import numpy as np
import pytest

import slabio
from benchmarks.scale import counting
from slabio.engine.collective import schedule
from slabio.engine.storage.files import Reader
from slabio.file_formats.csv import outline, routines, survey, writer
from tests.file_formats.csv.support import labels
from tests.support import assert_holds, on_root, sample

VALUES = np.arange(90).reshape(30, 3) / 4
ROWS = [[str(cell) for cell in row] for row in VALUES]
TEXT = "Title\r\n\r\n# note\r\né,€,c\r\n" + "".join(
    ",".join(f'"{cell}\r\n"' if n % 3 else cell for cell in row) + "\r\n" * (1 + n % 2)
    for n, row in enumerate(ROWS)
)
PACKINGS = {
    "UTF-8": str.encode,
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def written(folder, content, name="table.csv"):
    on_root(lambda: (folder / name).write_bytes(content))
    return folder / name


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args: sizes.append(args[2]) or read(*args))
    return sizes


@pytest.mark.collective
@pytest.mark.parametrize("packing", PACKINGS)
def test_every_row_once_and_in_order(folder, monkeypatch, packing):
    path = written(folder, PACKINGS[packing](TEXT))
    for piece, split in [(7, 0), (61, 1), (61, (0, 1)), (200, None), (2**20, "row")]:
        monkeypatch.setattr(survey, "PIECE", piece)
        array = slabio.load(path, split=split)
        assert_holds(array, VALUES)
        assert array.is_balanced
        assert labels(array) == ["é", "€", "c"]


@pytest.mark.collective
def test_more_ranks_than_rows(folder):
    assert_holds(slabio.load(written(folder, b"1,2\n")), np.array([[1, 2]]))
    assert_holds(slabio.load(written(folder, b"a,b\n")), np.empty((0, 2), np.int64))


@pytest.mark.collective
def test_the_last_rank_settles_the_type_for_all(folder, monkeypatch):
    monkeypatch.setattr(survey, "PIECE", 4096)
    array = slabio.load(written(folder, b"1;2\n" * 6000 + b"3;4,5\n"))
    assert_holds(array, np.array([[1, 2]] * 6000 + [[3, 4.5]]))


@pytest.mark.collective
def test_one_bad_row_is_an_error_on_every_rank(folder, monkeypatch):
    monkeypatch.setattr(survey, "PIECE", 4096)
    path = written(folder, b"1.5,2\n" * 6000 + b"3,x\n")
    for split in (0, 1):
        with pytest.raises(slabio.FormatError, match="line 6001, column 2"):
            slabio.load(path, split=split)


@pytest.mark.collective
def test_a_lambda_transforms_files_on_any_rank(folder):
    for number in range(3):
        written(folder, f"site,n\nx,{number}\ny,9\nz,9\n".encode(), f"{number}.csv")
    factor = 2
    array = slabio.load(folder, concat=0, transform=lambda table: table.head(2)["n"] * factor)
    assert_holds(array, np.array([[0], [18], [2], [18], [4], [18]]))


@pytest.mark.collective
@pytest.mark.parametrize("cells", [4, 20])
@pytest.mark.parametrize("round_bytes", [200, schedule.ROUND_BYTES])
def test_the_file_is_the_same_from_any_split(folder, monkeypatch, cells, round_bytes):
    monkeypatch.setattr(schedule, "ROUND_BYTES", round_bytes)
    monkeypatch.setattr(writer, "UNIT_CELLS", cells)
    values = np.arange(77).reshape(11, 7) ** 3
    for array, splits in [(values, [0, 1, (0, 1), None]), (values[:, 0], [0])]:
        expected = "".join(",".join(map(str, row)) + "\n" for row in array.reshape(11, -1))
        for split in splits:
            slabio.save(slabio.distribute(array, split), folder / "out.csv")
            assert on_root((folder / "out.csv").read_text) == expected


@pytest.mark.collective
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize("lengths", [(2000, 2001, 1999), (0, 5000, 1), (3000, 0, 4000), (9, 9, 0)])
def test_rows_that_fit_in_a_round_do_not_travel(folder, comm, name, lengths, monkeypatch):
    monkeypatch.setenv("SLABIO_WRITERS", "0")  # On several hosts the bytes would go to the writers.
    if comm.size == 1:
        pytest.skip("needs several ranks")
    edges = np.cumsum([0, *np.resize(lengths, comm.size)])
    values = sample((edges[-1], 23))
    array = slabio.from_local(values[edges[comm.rank] : edges[comm.rank + 1]])
    with counting() as counts:
        slabio.save(array, folder / name)
    assert counts["sent"] < 256 * max(comm.size, 3)  # The sizes and offsets of the units.
    np.testing.assert_array_equal(on_root(lambda: np.loadtxt(folder / name, delimiter=",")), values)


@pytest.mark.collective
def test_a_rank_reads_its_share(folder, monkeypatch, comm, bytes_read):
    monkeypatch.setattr(survey, "PIECE", 2**15)
    values, path = sample((12000, 4)), folder / "table.csv"
    slabio.save(values, path)
    assert_holds(slabio.load(path), values)
    # Once to count and once to parse, with the pieces at the slab's ends and the sample.
    assert sum(bytes_read) < 2.1 * path.stat().st_size / comm.size + 4 * survey.PIECE


def test_gzip_is_converted_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "PIECE", 2**16)
    rows = np.random.default_rng(0).integers(0, 9, 40_000)
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress("".join(f"{n}.5{'0' * 300}\n" for n in rows).encode(), 1))
    slabio.convert(path, tmp_path / "first.npy", memory=2**14)
    with pytest.raises(slabio.FormatError, match="max_inflated="):
        slabio.load(path, max_inflated="1MiB")
    tracemalloc.start()
    try:
        slabio.convert(path, tmp_path / "out.npy", memory=2**14)
        assert tracemalloc.get_traced_memory()[1] < 3 * 2**20  # The text takes 12 MB.
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy")[:, 0], rows + 0.5)


@pytest.mark.sweep
def test_polars_gets_the_ranks_share_of_the_cores(mpi, tmp_path, monkeypatch):
    monkeypatch.delenv("POLARS_MAX_THREADS", raising=False)
    monkeypatch.delenv("SLABIO_THREADS", raising=False)
    (tmp_path / "a.csv").write_text("1,2\n3,4\n")
    script = (
        "import os, slabio; slabio.load('a.csv', split=None, transform=lambda t: t);"
        "import polars; os.write(1, b'%d ' % polars.thread_pool_size())"
    )
    threads = sum(map(int, mpi(2, "-c", script, cwd=tmp_path).stdout.split()))
    assert 2 <= threads <= max(os.cpu_count(), 2)


def test_a_forked_child_reads_what_takes_polars(mpi, tmp_path):
    (tmp_path / "a.csv").write_text("t,v\n# note\n" + "2020-01-02,1.5\n# note\n" * 3000)
    script = """
import multiprocessing, slabio
def read():
    table = slabio.load("a.csv")
    assert table.local.sum() == 4500 and str(table.coords["t"].values[-1]).startswith("2020-01-02")
    assert slabio.load("a.csv", transform=lambda t: t["v"] * 2).local.sum() == 9000
read()
child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
child.start()
child.join(60)
print(child.exitcode)
"""
    assert mpi(0, "-c", script, cwd=tmp_path).stdout == "0\n"


def test_plain_numbers_do_without_polars(mpi, tmp_path):
    if routines.compiled is None:
        pytest.skip("the C routines of CSV were not compiled")
    (tmp_path / "a.csv").write_text("Title\n\na;b\nm;s\n1,5;2\n3;\n\nA note\n")
    script = "import sys, slabio; print(slabio.load('a.csv').shape, 'polars' in sys.modules)"
    assert mpi(0, "-c", script, cwd=tmp_path).stdout == "(2, 2) False\n"


@pytest.mark.collective
@pytest.mark.parametrize(("name", "unpack"), [("a.csv", bytes), ("a.csv.gz", gzip.decompress)])
def test_header_and_byte_order_mark_are_written_once(folder, monkeypatch, name, unpack):
    monkeypatch.setattr(writer, "UNIT_CELLS", 6)
    options = {"header": ["é", "a,b", "=c"], "decimals": 1, "encoding": "utf-16"}
    slabio.save(slabio.distribute(VALUES), folder / name, **options)
    header, *rows = csv.reader(unpack((folder / name).read_bytes()).decode("utf-16").splitlines())
    assert header == ["é", "a,b", "'=c"]
    assert rows == [[f"{cell:.1f}" for cell in row] for row in VALUES]


def test_columns_by_name_cost_the_same_each_at_ten_times_the_width(tmp_path, monkeypatch):
    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(1)
            return str.__eq__(self, other)

    monkeypatch.setattr(outline, "unguard", Name)
    counts = []
    for width in (200, 2000):
        names, comparisons = [f"c{i}" for i in range(width)], []
        slabio.save(np.arange(width)[None], tmp_path / "wide.csv", header=names)
        loaded = slabio.load(tmp_path / "wide.csv", columns=names[::-2])
        counts.append(len(comparisons))
        assert loaded.local[0].tolist() == list(range(width))[::-2]
    assert 0 < counts[1] <= 11 * counts[0]
