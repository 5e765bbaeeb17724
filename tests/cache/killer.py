"""Kill writers of a cache, and check what they leave; a program, so that it may fork freely."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import h5py
import numpy as np

from slabio.cache import Cache, handle, journal
from slabio.engine.commit.recovery import HiddenFolder
from tests.cache.support import alone, assert_same, folder_of

# Every seventh entry then bypasses the journal, and every third goes to its overflow file.
handle._JOURNAL_BYTES, journal._OVERFLOW_BYTES = 20_000, 4500
WRITES = {"pwrite", "pwritev", "write", "ftruncate", "rename", "replace", "unlink", "mkdir"}
WRITES |= {"rmdir", "commit", "executescript"}


def outputs(x):
    return {"y": np.full(3000 if x % 7 == 0 else 600 if x % 3 == 0 else 2, x / 3), "s": f"é{x}"}


def jacobian(x):
    return {"y": {"x": np.full((2, 1), x), "z": np.eye(2)}}


def write(path, numbers, told):
    """Store entries and complete earlier ones, telling of each call that has returned."""
    with Cache(path) as cache:
        for x in numbers:
            index = cache.store({"x": x}, outputs(x))
            os.write(told, b"%d %d 0\n" % (x, index))
            if x % 2 and (entry := cache.lookup({"x": x - 2})):
                cache.store({"x": x - 2}, jacobian=jacobian(x - 2))
                os.write(told, b"%d %d 1\n" % (x - 2, entry.index))
            if x % 5 == 0:
                cache.flush()


def start(function, *args):
    if pid := os.fork():
        return pid
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def was_killed(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), code
    return code != 0


def check(cache, log):
    """Every entry is whole and unique, and every store that returned is there."""
    entries = list(cache)
    assert [entry.index for entry in entries] == list(range(1, len(cache) + 1))
    by_x = {entry.inputs["x"]: entry for entry in entries}
    assert len(by_x) == len(entries)
    for x, entry in by_x.items():
        assert_same(entry.outputs, outputs(x))
        assert_same(entry.jacobian, jacobian(x) if entry.jacobian else {})
    for line in log.read_text().splitlines():
        x, index, completed = map(int, line.split())
        assert cache.lookup({"x": x}).index == index
        assert by_x[x].jacobian or not completed


def check_after_close(path, log):
    with Cache(path) as cache:
        check(cache, log)
        count = len(cache)
    with Cache(alone(path), readonly=True) as cache:
        check(cache, log)
    with h5py.File(path) as file:
        assert len(file.get("node", ())) == count


def state_of(path):
    """Say in what a writer was killed."""
    if HiddenFolder(str(path)).is_unfinished():
        return "torn file"
    if (rollback := folder_of(path) / "cache.sqlite-journal").exists():
        with rollback.open("rb") as file:
            if file.read(1) not in (b"", b"\0"):
                return "torn journal"
    return "flush" if list(folder_of(path).glob("work-*")) else "other"


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    log = folder / "log"
    return folder / "c.h5", log, os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def at_random(folder, kills):
    """Kill two writers at random moments, again and again on one file."""
    rng, states, numbers = random.Random(5), Counter(), itertools.count(1000, 1000)
    while states.total() < kills:
        path, log, told = fresh(folder)
        for _ in range(min(5, kills // 2)):
            pids = [start(write, path, itertools.count(next(numbers)), told) for _ in range(2)]
            for pid in pids:
                time.sleep(rng.uniform(0, 0.06))
                os.kill(pid, signal.SIGKILL)
                assert was_killed(pid)
                states[state_of(path) if pid == pids[-1] else "beside a live writer"] += 1
            # Otherwise it is for the next writers to recover, and they may be killed in that.
            if rng.random() < 0.5:
                check(Cache(path), log)
        check_after_close(path, log)
        os.close(told)
    return states


def die_before_write(number, stride, function, *args):
    """Of the writes, only every so many count; but every rename does, for it commits a flush."""
    seen, remaining = itertools.count(), itertools.count(number, -1)

    def watch(frame, event, called):
        if event == "c_call" and called.__name__ in WRITES and "slabio" in frame.f_code.co_filename:
            counts = next(seen) % stride == 0 or called.__name__ == "rename"
            if counts and not next(remaining):
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    function(*args)


def at_each_step(folder, stride):
    """Kill a writer before each of its writes in turn, from the creation of the file on."""
    states = Counter()
    for number in itertools.count():
        path, log, told = fresh(folder)
        if not was_killed(start(die_before_write, number, stride, write, path, [5, 7, 9], told)):
            return states
        states[state_of(path)] += 1
        check_after_close(path, log)
        os.close(told)


def with_a_full_disk(folder, count):
    """Let the files grow no further than a limit; then lift it, and go on with the same object."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    unlimited, errors = resource.getrlimit(resource.RLIMIT_FSIZE), Counter()
    for trial, limit in enumerate(np.geomspace(45_000, 400_000, count)):
        # Where no entry bypasses the journal, that fills up before the HDF5 file.
        handle._JOURNAL_BYTES = 2**20 if trial % 2 else 20_000
        path, log, told = fresh(folder)
        cache = Cache(path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), unlimited[1]))
        try:
            for x in itertools.count(1):
                os.write(told, b"%d %d 0\n" % (x, cache.store({"x": x}, outputs(x))))
        except OSError as error:
            assert "c.h5" in str(error), error
            errors["journal" if "cache.sqlite" in str(error) else "file"] += 1
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        check(cache, log)
        check_after_close(path, log)
        os.close(told)
    return errors


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]) / "run", int(sys.argv[3]))))
