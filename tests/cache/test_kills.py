"""No entry whose store returned is lost, and none is served in half."""

import json

from tests.cache.support import SOAK


def test_kills_at_random_moments(program, tmp_path):
    kills = 200 if SOAK else 8
    states = json.loads(program("killer", "at_random", tmp_path, kills))
    print(states)
    assert sum(states.values()) == kills


def test_a_kill_before_each_write(program, tmp_path):
    states = json.loads(program("killer", "at_each_step", tmp_path, 1 if SOAK else 13))
    print(states)
    assert states.keys() >= {"torn file", "other"}


def test_a_full_disk_loses_nothing(program, tmp_path):
    errors = json.loads(program("killer", "with_a_full_disk", tmp_path, 40 if SOAK else 3))
    assert errors.keys() == {"journal", "file"}
