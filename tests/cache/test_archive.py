"""Caches that earlier versions left, journals included, still open."""

import shutil
from pathlib import Path

import pytest

from slabio.cache import Cache
from tests.cache.archive import ENTRIES
from tests.cache.support import alone, assert_same, snapshot

FIXTURES = Path(__file__).with_name("fixtures")


def check(path, **options):
    for node, entries in ENTRIES.items():
        cache = Cache(path, node, **options)
        assert len(cache) == len(entries)
        for index, expected in enumerate(entries, 1):
            entry = cache.lookup(expected[0])
            assert entry.index == index
            for found, given in zip(list(vars(entry).values())[1:], expected, strict=True):
                assert_same(found, given)
    cache.close()


@pytest.mark.parametrize(
    "kept", sorted(FIXTURES.glob("*/*")), ids=lambda p: f"{p.parent.name}/{p.name}"
)
def test_a_kept_cache_opens(tmp_path, monkeypatch, kept):
    monkeypatch.setenv("SLABIO_LOCK_TIMEOUT", "0")
    path = shutil.copytree(kept, tmp_path / "copy") / "study.h5"
    before = snapshot(tmp_path)
    if kept.name != "torn":
        check(path, readonly=True)
    else:
        with pytest.raises(PermissionError, match="flush was interrupted"):
            Cache(path, readonly=True)
    assert snapshot(tmp_path) == before
    check(path)
    check(alone(path))
    assert Cache(path, "tail").memoize(lambda x: {})(2.5) == ENTRIES["tail"][0][1]
