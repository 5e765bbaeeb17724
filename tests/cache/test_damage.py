"""Files that are damaged, foreign or of another version are refused and left as they are."""

import sqlite3
from contextlib import closing

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from slabio.cache import Cache
from slabio.errors import FormatError
from tests.cache.support import SOAK, alone, fill, folder_of, snapshot, xs


@pytest.fixture
def bare(path):
    """A closed cache without a hidden folder."""
    with Cache(path) as cache:
        fill(cache, [1, 2])
        cache.store({"x": 3.0}, {"s": "é"}, {"y": {"x": sp.eye_array(3, format="csr")}})
    return alone(path)


@pytest.mark.parametrize(
    ("version", "message"),
    [(None, "no version.*upgrade"), (1, "version 1.*upgrade"), (4, "version 4, newer")],
)
def test_other_versions_are_refused(bare, version, message):
    with h5py.File(bare, "r+") as file:
        del file.attrs["version"]
        if version:
            file.attrs["version"] = version
    before = snapshot(bare.parent)
    with pytest.raises(FormatError, match=rf"study\.h5.*{message}"):
        Cache(bare)
    assert snapshot(bare.parent) == before


def test_a_version_that_changes_under_an_open_cache_is_noticed(path):
    cache = Cache(path)
    fill(cache, [1])
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 4
    before = path.read_bytes()
    with pytest.raises(FormatError, match="version 4"):
        cache.flush()
    assert path.read_bytes() == before


@pytest.mark.parametrize("make", [lambda p: p.touch(), lambda p: h5py.File(p, "w").close()])
def test_an_empty_file_is_adopted(path, make):
    make(path)
    with Cache(path) as cache:
        fill(cache, [1])
    assert xs(Cache(alone(path))) == [1]


@pytest.mark.parametrize("spoil", [lambda b: b[: len(b) // 2], lambda b: b[:9], lambda b: b"text"])
def test_a_truncated_or_foreign_file_is_refused(bare, spoil):
    bare.write_bytes(spoil(bare.read_bytes()))
    before = snapshot(bare.parent)
    with pytest.raises(FormatError, match=r"study\.h5 is damaged"):
        Cache(bare)
    assert snapshot(bare.parent) == before


def replace(group, name, **options):
    del group[name]
    group.create_dataset(name, **options)


def set_attribute(name, key, value):
    return lambda entry: entry[name].attrs.__setitem__(key, value)


BLOCK = "jacobian/y!d$_$d!x"
SPOILERS = {
    "no hash": lambda entry: entry.pop("hash"),
    "bad hash": lambda entry: replace(entry, "hash", data=np.array([b"-1"])),
    "long hash": lambda entry: replace(entry, "hash", data=np.array([b"1"] * 99)),
    "no inputs": lambda entry: entry.pop("inputs"),
    "empty inputs": lambda entry: entry.pop("inputs/x"),
    "outputs no group": lambda entry: replace(entry, "outputs", data=[1]),
    "opaque": lambda entry: replace(entry, "outputs/s", data=np.void(b"\x80\x04N.")),
    "huge": lambda entry: entry["outputs"].create_dataset("h", (2**40,), "f8"),
    "no scalar": lambda entry: replace(entry, "inputs/x", data=[1.0, 2.0]),
    "bad text": lambda entry: replace(entry, "outputs/s", data=np.array([b"\xff"])),
    "bad notes": set_attribute("outputs", "slabio.0", np.array([b"[1"])),
    "odd notes": set_attribute("outputs", "slabio.0", np.array([b'{"s":{"form":"os.system"}}'])),
    "wild column": set_attribute(BLOCK, "indices", [0, 1, 10**9]),
    "wild row": set_attribute(BLOCK, "indptr", [0, 9, 2, 3]),
    "unpaired block": lambda entry: entry["jacobian"].move("y!d$_$d!x", "y"),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_damaged_entry_is_named_and_never_served(bare, spoil):
    with h5py.File(bare, "r+") as file:
        spoil(file["node/3"])
    before = bare.read_bytes()
    with pytest.raises(FormatError, match="/node/3 is damaged"), Cache(bare) as cache:
        cache.lookup({"x": 3.0})
    assert bare.read_bytes() == before
    # The remedy that the message gives.
    with h5py.File(bare, "r+") as file:
        del file["node/3"]
    assert xs(Cache(bare)) == [1, 2]


def test_gaps_in_the_numbering_are_kept(bare):
    with h5py.File(bare, "r+") as file:
        del file["node/2"]
    with Cache(bare) as cache:
        assert (cache.store({"x": 2.0}), len(cache), xs(cache)) == (4, 3, [1, 3, 2])
        with pytest.raises(IndexError):
            cache.entry(2)


def test_a_node_must_be_a_group(bare):
    with h5py.File(bare, "r+") as file:
        file["table"] = [1]
    with pytest.raises(ValueError, match="'table' is not a group"):
        Cache(bare, "table/node")


def test_overwritten_bytes_give_the_same_entries_or_a_format_error(bare, program):
    count = 3000 if SOAK else 60
    read, refused = map(int, program("spoiler", bare, count).split())
    assert read + refused == count
    assert refused


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (None, "is damaged.*delete the journal"),
        ("UPDATE entries SET packed = substr(packed, 1, 40) WHERE idx = 2", "checksum"),
        ("DROP TABLE nodes", "is damaged"),
        ("PRAGMA user_version = 3", "version 3, newer"),
    ],
)
def test_a_bad_journal_is_refused(path, statement, message):
    with Cache(path) as cache:
        fill(cache, [1])
    fill(Cache(path), [2])
    journal = folder_of(path) / "cache.sqlite"
    if statement:
        with closing(sqlite3.connect(journal, isolation_level=None)) as db:
            db.execute(statement)
    else:
        journal.write_bytes(b"?" * 5000)
    before = path.read_bytes()
    with pytest.raises(FormatError, match=message):
        Cache(path).close()
    assert path.read_bytes() == before
    journal.unlink()
    assert xs(Cache(path)) == [1]


def test_upgrade_rehashes_every_node(path):
    with h5py.File(path, "w") as file:
        for node in "a", "a/b":
            file[f"{node}/1/hash"] = np.array([b"0123456789abcdef0123456789abcdef01234567"])
            file[f"{node}/1/inputs/x"], file[f"{node}/1/inputs/y"] = [1.0, 2.0], [3.0]
            file[f"{node}/2/hash"], file[f"{node}/2/inputs/mode"] = [5], np.array([b"up"])
    Cache.upgrade(path)
    with h5py.File(path) as file:
        assert file.attrs["version"] == 2
        assert file["a/1/hash"][0] == file["a/b/1/hash"][0] == b"13252388834746642440"
    assert Cache(path, "a/b").lookup({"mode": "up"}).index == 2
    before = path.read_bytes()
    Cache.upgrade(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("contents", "version", "message"),
    [
        (["n/1/inputs/x"], 4, "newer"),
        (["pressure"], 1, "no cache entries"),
        (["n/1/inputs/x", "n/2/hash"], 1, "/n/2 is damaged"),
    ],
)
def test_a_refused_upgrade_changes_nothing(path, contents, version, message):
    with h5py.File(path, "w") as file:
        file.attrs["version"] = version
        file.update({name: [1.0] for name in contents})
    before = path.read_bytes()
    with pytest.raises(FormatError, match=message):
        Cache.upgrade(path)
    assert path.read_bytes() == before
