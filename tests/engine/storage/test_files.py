"""Telling the versions of a local file apart."""

import os
import time

from slabio.engine.storage.files import ABSENT, FileVersion, is_settled


def test_a_write_or_a_replacement_is_another_version(tmp_path):
    (path := tmp_path / "a").write_bytes(b"one")
    os.utime(path, ns=(1, 1))
    first = FileVersion.at(str(path))
    assert first == FileVersion.of(str(path)) == FileVersion.of(path.stat())
    (twin := tmp_path / "b").write_bytes(b"two")
    os.utime(twin, ns=(1, 1))
    assert FileVersion.at(str(twin)) != first
    path.write_bytes(b"two")
    assert FileVersion.at(str(path)) != first
    assert FileVersion.at(str(tmp_path / "none")) == FileVersion.at(f"{path}/none") == ABSENT


def test_permissions_change_the_stamp_but_not_the_version(tmp_path):
    (path := tmp_path / "a").write_bytes(b"one")
    first = FileVersion.at(str(path))
    assert not is_settled(first.stamp, first.changed + 1)
    while not is_settled(first.stamp, time.time_ns()):
        time.sleep(0.01)
    path.chmod(0o600)
    now = FileVersion.at(str(path))
    assert now == first
    assert now.stamp != first.stamp
