"""Every single-file format reads through the protocol, and never from a path of its own."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from slabio.engine.source import read
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import NETWORK, RequestReader, Window, joined
from slabio.file_formats import registry
from slabio.file_formats.base import finish_alone
from slabio.loading.request import find_variable

VALUES = np.arange(40 * 600, dtype="f8").reshape(40, 600)


class InMemory(NamedTuple):
    """A file without a descriptor, which is asked as a server is."""

    path: str
    data: bytes
    version = 0
    access = NETWORK

    @property
    def size(self):
        return len(self.data)

    def check(self):
        pass

    def open(self):
        return Requests(self)


class Requests(RequestReader):
    def __init__(self, file):
        self.path, self.data = file.path, np.frombuffer(file.data, np.uint8)

    def request(self, ranges):
        return [self.data[start:stop] for start, stop in ranges]


@pytest.mark.parametrize("storage", ["window", "requests"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.npy", {}),
        ("a.h5", {}),
        ("a.h5", {"chunks": (3, 50), "compression": "gzip"}),
        ("a.nc", {"chunks": (20, 300), "compression": "zstd"}),
        ("a.nc", {"netcdf_format": "cdf2"}),
        ("a.pfb", {"topology": (2, 2, 1)}),
        ("a.csv", {}),
    ],
)
def test_a_format_reads_from_any_storage(tmp_path, storage, name, options):
    slabio.save(VALUES, tmp_path / name, **options)
    data = (tmp_path / name).read_bytes()
    (tmp_path / "outer").write_bytes(b"x" * 777 + data + b"y" * 99)
    if storage == "window":
        file = Window(f"nowhere/{name}", FileRef.of(str(tmp_path / "outer")), 777, len(data))
    else:
        file = InMemory(f"nowhere/{name}", data)
    catalog = finish_alone(registry.of_file(file, None).inspect_file(file, None, {}))
    source = pickle.loads(pickle.dumps(find_variable(catalog, None, name)[1]))
    np.testing.assert_array_equal(read(source).squeeze(), VALUES)
    cells = (range(1),) * (source.schema.ndim - 2) + (range(1, 40, 3), np.array([5, 6, 590]))
    np.testing.assert_array_equal(read(source, cells).squeeze(), VALUES[1::3, [5, 6, 590]])


def test_a_window_gives_nothing_of_what_lies_around_it(tmp_path):
    (tmp_path / "outer").write_bytes(b"0123456789")
    with Window("member", FileRef.of(str(tmp_path / "outer")), 2, 5).open() as reader:
        assert reader.read(1, 4) == b"3456"
        with pytest.raises(slabio.FormatError, match="member is cut short"):
            reader.read(1, 5)


@given(st.lists(st.tuples(st.integers(-1, 200), st.integers(0, 30)), max_size=12))
def test_joined_ranges_hold_each_extent_once_and_keep_to_the_limit(extents):
    groups = joined([at for at, _ in extents], [size for _, size in extents], 8, 50)
    wanted = [n for n, (at, size) in enumerate(extents) if at >= 0 and size]
    assert sorted(n for *_, members in groups for n in members) == wanted
    for start, stop, members in groups:
        assert stop - start <= min(50, sum(extents[n][1] + 8 for n in members))
        assert all(start <= extents[n][0] <= stop - extents[n][1] for n in members)
