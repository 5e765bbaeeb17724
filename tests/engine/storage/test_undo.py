"""The log of an append, as a power cut may leave it: some sectors new, and the others old."""

import itertools

import pytest

from slabio.engine.storage import undo

OFFSETS = 5000, 6000, 7000


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(8000))
    return path


def commit(log, byte, *, sync):
    log.overwrite([(offset, bytes([byte]) * 100) for offset in OFFSETS])
    log.retire(sync=sync)


def test_a_torn_log_takes_no_record_of_the_commit_before(path, tmp_path):
    log, records = undo.AppendLog(str(tmp_path / "undo"), str(path)), tmp_path / "undo/log-appends"
    commit(log, 1, sync=True)
    committed, old = path.read_bytes(), records.read_bytes()
    log.overwrite([(offset, b"\2" * 100) for offset in OFFSETS])
    new = records.read_bytes()
    assert len(new) == len(old)
    for cut in range(1000):
        # The file is changed only once the whole log is on disk.
        path.write_bytes(committed)
        records.write_bytes(new[:cut] + old[cut:])
        undo.roll_back(str(records.parent), str(path), own=True)
        assert path.read_bytes() == committed


def test_a_short_log_over_a_long_one_undoes_only_its_own_commit(path, tmp_path):
    log = undo.AppendLog(str(tmp_path / "undo"), str(path))
    log.overwrite([(offset, b"\1" * 100) for offset in range(4200, 7900, 100)])
    log.retire(sync=True)
    committed = path.read_bytes()
    log.overwrite([(5000, b"\2" * 100)])
    undo.roll_back(str(tmp_path / "undo"), str(path))
    assert path.read_bytes() == committed


def test_a_log_that_may_still_count_on_disk_is_emptied_before_it_is_written(path, tmp_path):
    log, sizes = undo.AppendLog(str(tmp_path / "undo"), str(path)), []
    for sync, count in itertools.product([True, False], [3, 1]):
        log.overwrite([(offset, b"\1" * 100) for offset in OFFSETS[:count]])
        log.retire(sync=sync)
        sizes.append((tmp_path / "undo/log-appends").stat().st_size)
    assert sizes[0] == sizes[1] == sizes[2] > sizes[3]
