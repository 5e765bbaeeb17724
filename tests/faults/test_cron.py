"""``convert(append=, duplicates=)`` is killed at any moment, and a second run makes up for it."""

import json

import pytest

from tests.loading.archive import write_archive
from tests.support import SOAK, snapshot

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(3600)]


def trials(mpi, scratch, killed, spared, count):
    (archive := scratch / "archive").mkdir()
    write_archive(archive, chunks=(1, 3, 36, 48))
    done = mpi(0, "-m", "tests.faults.cron", archive, killed, spared, count, timeout=3000)
    print(counts := json.loads(done.stdout))
    assert counts["kills"] >= count
    return counts


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_a_local_store_ends_the_same(mpi, scratch, suffix):
    count, spared = 100 if SOAK else 6, scratch / f"spared{suffix}"
    assert trials(mpi, scratch, scratch / f"{{}}{suffix}", spared, count)["in the midst"]
    assert not list(scratch.glob(".*"))
    for trial in range(count) if suffix == ".zarr" else ():
        assert snapshot(scratch / f"{trial}.zarr") == snapshot(spared)


def test_a_store_on_s3_ends_the_same(mpi, scratch, bucket):
    count = 30 if SOAK else 3
    trials(mpi, scratch, bucket.url("{}.zarr"), bucket.url("spared.zarr"), count)
    stores = {}
    for key, tag in bucket.listing().items():
        store, _, name = key.partition("/")
        stores.setdefault(store, {})[name] = tag
    assert list(stores.values()) == [stores["spared.zarr"]] * (count + 1)
