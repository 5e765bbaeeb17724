"""Objects as files, with the compiled module and without."""

import os

import numpy as np
import pytest

from slabio import FormatError
from slabio.engine.storage import folders
from slabio.engine.storage.folders import Draft, Folder
from slabio.parallel.scratch import Scratch
from tests.support import sample, snapshot


@pytest.fixture(autouse=True, params=["compiled", "python"])
def implementation(request, monkeypatch):
    if request.param == "compiled" and not folders.compiled:
        pytest.skip("slabio was installed without a compiler")
    monkeypatch.setattr(folders, "compiled", request.param == "compiled")


def fetched(store, keys, limit):
    return [
        None if data is None else data.tobytes() for data in store.fetch(keys, limit, Scratch())
    ]


@pytest.mark.parametrize("is_cold", [False, True])
def test_what_was_put_is_fetched(tmp_path, is_cold):
    store, descriptors = Folder(str(tmp_path)), len(os.listdir("/dev/fd"))
    # More files than one call takes, and more bytes than its room.
    sizes = [0, 1, *np.random.default_rng(0).integers(2, 4000, 400), *[400_000] * 4]
    contents = {f"é/{n % 3}/{n}": sample(size, "u1", n) for n, size in enumerate(sizes)}
    for key, data in contents.items():
        store.put(key, data)
    assert snapshot(tmp_path) == {key: data.tobytes() for key, data in contents.items()}
    for key in list(contents)[::8] if is_cold and hasattr(os, "posix_fadvise") else ():
        with open(tmp_path / key, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    expected = [None, *(data.tobytes() for data in contents.values()), None]
    assert fetched(store, ["no/such", *contents, "é/none"], 400_000) == expected
    assert len(os.listdir("/dev/fd")) == descriptors


def test_only_an_absent_file_is_missing(tmp_path):
    (tmp_path / "large").write_bytes(bytes(11))
    (tmp_path / "folder").mkdir()
    (tmp_path / "circle").symlink_to("circle")
    for key in ("large", "large/0", "folder"):
        with pytest.raises(FormatError, match=f"{key} is damaged"):
            fetched(Folder(str(tmp_path)), ["absent", key], 10)
    with pytest.raises(OSError, match="circle"):
        fetched(Folder(str(tmp_path)), ["circle"], 10)


def test_put_replaces_a_file_or_leaves_nothing(tmp_path):
    store = Folder(str(tmp_path))
    store.put("a/0", np.uint8([1, 2]))
    with open(tmp_path / "a/0", "rb") as old:
        store.put("a/0", np.uint8([3]))
        assert old.read() == b"\1\2"
    with pytest.raises(IsADirectoryError):
        store.put("a", np.uint8([4]))
    assert snapshot(tmp_path) == {"a/0": b"\3"}


def test_draft_leaves_its_folder_alone(tmp_path):
    Folder(str(tmp_path)).put("real/0", np.uint8([1]))
    draft = Draft(str(tmp_path / "real"), str(tmp_path / "hidden"))
    draft.remove("0")
    draft.remove("1")
    draft.put("2", np.uint8([2]))
    assert snapshot(tmp_path) == {"real/0": b"\1", "hidden/0": b"", "hidden/2": b"\2"}
