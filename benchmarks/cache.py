"""The cache beside GEMSEO's ``HDF5Cache``, on entries of 10 scalar inputs and 10 outputs.

Each library is measured by the same code, in a process of its own Python.
"""

import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Row, race

TOLERANCE = 1e-6
ALONE = ", file copied alone"


class Slabio:
    def __init__(self, path, tolerance=0.0):
        from slabio.cache import Cache

        self.cache = Cache(path, tolerance=tolerance)
        self.store, self.flush, self.close = self.cache.store, self.cache.flush, self.cache.close

    def outputs(self, inputs):
        entry = self.cache.lookup(inputs)
        return entry.outputs if entry else {}


class Gemseo:
    def __init__(self, path, tolerance=0.0):
        from gemseo.caches.hdf5_cache import HDF5Cache

        self.cache = HDF5Cache(hdf_file_path=path, tolerance=tolerance)
        self.store = self.cache.cache_outputs
        # It writes the file in every store.
        self.flush = self.close = lambda: None

    def outputs(self, inputs):
        return self.cache[inputs].outputs


def evaluation(number):
    x = np.random.default_rng(number).random((10, 1))
    return {f"x{i}": x[i] for i in range(10)}, {f"y{i}": 2 * x[i] for i in range(10)}


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def store_all(cache, evaluations):
    for inputs, outputs in evaluations:
        cache.store(inputs, outputs)


def hit_seconds(cache, count, shift=0.0):
    """The median time of up to 300 hits spread over the entries; fewer once 20 s have gone."""
    times = []
    for step in range(300):
        inputs, expected = evaluation(int((0.5 + step * 0.618034) % 1 * count))
        seconds, found = timed(cache.outputs, {k: v + shift for k, v in inputs.items()})
        assert {k: v.tolist() for k, v in found.items()} == {
            k: v.tolist() for k, v in expected.items()
        }
        times.append(seconds)
        if sum(times) > 20:
            break
    return float(np.median(times))


def speed(library, folder, count):
    path, result = folder / "speed.h5", {}
    cache = library(path)
    storing, _ = timed(store_all, cache, [evaluation(number) for number in range(count)])
    result["store"] = storing / count
    result["store, with the close"] = (storing + timed(cache.close)[0]) / count
    # A copy has no index beside it, so every entry is read from HDF5.
    copy = Path(shutil.copyfile(path, folder / "copy.h5"))
    for name, suffix in [(path, ""), (copy, ALONE)][: 1 + (library is Slabio)]:
        result["reopen" + suffix], cache = timed(library, name)
        result["exact hit" + suffix] = hit_seconds(cache, count)
        cache = library(name, TOLERANCE)
        if library is Slabio:
            # This builds the index of near matches, once for the life of the file.
            result["first near lookup" + suffix] = timed(cache.outputs, evaluation(count)[0])[0]
        result["hit with a tolerance" + suffix] = hit_seconds(cache, count, TOLERANCE / 2)
    return result


def growth(library, folder, count):
    """The cost of an entry in the first and the last tenth, with a flush every 100 entries."""
    cache, tenths, result = library(folder / "growth.h5", TOLERANCE), [], {}
    for tenth in range(10):
        seconds, stop = 0.0, (tenth + 1) * count // 10
        for start in range(tenth * count // 10, stop, 100):
            batch = [evaluation(number) for number in range(start, min(start + 100, stop))]
            seconds += timed(store_all, cache, batch)[0] + timed(cache.flush)[0]
        tenths.append(seconds / (count / 10))
        if tenth in (0, 9):
            cache.outputs(evaluation(count)[0])
            result[stop] = {
                "store, flushing every 100": tenths[-1],
                "exact hit": hit_seconds(cache, stop),
                "hit with a tolerance": hit_seconds(cache, stop, TOLERANCE / 2),
            }
    return result


def experiments(library, folder, count):
    """The seconds of a design of experiments on Sellar's first discipline, and of its rerun."""
    from gemseo import create_design_space, create_discipline, sample_disciplines

    space, result = create_design_space(), {}
    space.add_variable("x_shared", 2, lower_bound=1.0, upper_bound=2.0)
    samples = 1 + np.random.default_rng(0).random((count, 2))

    def sample():
        discipline = create_discipline("Sellar1")
        kind = "HDF5Cache" if library is Gemseo else "SlabioCache"
        discipline.set_cache(kind, hdf_file_path=str(folder / "doe.h5"), hdf_node_path="sellar")
        sample_disciplines([discipline], space, "y_1", algo_name="CustomDOE", samples=samples)
        assert len(discipline.cache) == count
        if library is Slabio:
            discipline.cache.entries.flush()

    create_discipline("Sellar1").execute()
    for name in ("computed", "all hits"):
        result[name] = timed(sample)[0]
    return result


def large_outputs(folder, count):
    """Entries with an output of 400 kB, beside h5py writing and reading the same groups."""
    import h5py

    from slabio.cache import Cache

    output, ours, theirs = np.random.default_rng(0).random(50_000), folder / "a", folder / "b"

    def store():
        with Cache(ours / "large.h5") as cache:
            for number in range(count):
                cache.store({"x": np.array([number])}, {"y": output})

    def write():
        with h5py.File(theirs / "large.h5", "w") as file:
            for number in range(count):
                entry = file.create_group(f"node/{number + 1}")
                entry["hash"], entry["inputs/x"], entry["outputs/y"] = [b"0"], [number], output

    def load():
        with Cache(ours / "large.h5") as cache:
            return cache.load("outputs/y").local

    def read():
        result = np.empty((count, output.size))
        with h5py.File(theirs / "large.h5") as file:
            for number in range(count):
                file[f"node/{number + 1}/outputs/y"].read_direct(result[number])
        return result

    def twice():
        """The system calls alone: each output to a journal, and from there to a synced file."""
        with open(ours / "journal", "w+b", 0) as journal, open(ours / "file", "wb", 0) as file:
            journal.writelines([output] * count)
            journal.seek(0)
            file.writelines(iter(lambda: journal.read(output.nbytes), b""))
            os.fsync(file.fileno())
        os.remove(journal.name)

    def empty():
        for home in ours, theirs:
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()

    def check(result):
        assert result.shape == (count, output.size) and (result == output).all()

    what, nbytes = "cache: outputs of 400 kB", count * output.nbytes
    yield race(
        f"{what}, store and close",
        store,
        {"h5py": write},
        check=lambda _: check(load() if any(ours.iterdir()) else read()),
        before=empty,
        nbytes=nbytes,
        limit=twice,
        note="h5py neither journals nor syncs",
    )
    for prepare in empty, store, write:
        prepare()
    yield race(f"{what}, load", load, {"h5py": read}, check=check, nbytes=nbytes)
    empty()


def forked(function, *args):
    """Start a child, which exits with 1 if the function raises."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        # So that GEMSEO's helper processes can be ended with it.
        os.setsid()
        function(*args)
        code = 0
    finally:
        os._exit(code)


def finish(pid, *, kill=False):
    """Wait for a child, end what it started, and tell whether it succeeded."""
    if kill:
        os.kill(pid, signal.SIGKILL)
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return ended.si_code == os.CLD_EXITED and ended.si_status == 0


def write(library, path, numbers, log):
    """Store entries, and log those whose store has returned."""
    cache = None
    with open(log, "a", buffering=1) as told:
        for number in numbers:
            try:
                cache = cache or library(path)
                cache.store(*evaluation(number))
            except Exception:
                continue
            print(number, file=told)
            if number % 10 == 9:
                cache.flush()
    if cache:
        cache.close()


def verify(library, path, log):
    signal.alarm(60)
    cache = library(path)
    for number in map(int, log.read_text().split()):
        inputs, expected = evaluation(number)
        assert cache.outputs(inputs) == expected
    cache.store(*evaluation(10**9))
    cache.close()


def two_writers(library, folder, count):
    """How many of the stores of two unrelated processes fail."""
    path, log = folder / "two.h5", folder / "two.log"
    for pid in [forked(write, library, path, range(i, count, 2), log) for i in range(2)]:
        finish(pid)
    return count - len(log.read_text().split())


def kills(library, folder, count):
    """How many kills leave a file that does not open, take an entry and give back all stored."""
    rng, unusable = random.Random(5), 0
    for trial in range(count):
        (home := folder / f"kill{trial}").mkdir()
        path, log = home / "kill.h5", home / "log"
        log.touch()
        pid = forked(write, library, path, range(10**6), log)
        while not log.stat().st_size:
            assert not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.05))
        finish(pid, kill=True)
        unusable += not finish(forked(verify, library, path, log))
        shutil.rmtree(home)
    return unusable


def run(library, task, folder, count):
    """Run a task in a new process of a library's Python, and return its result."""
    is_ours = library is Slabio and task is not experiments
    python = sys.executable if is_ours else os.environ["SLABIO_GEMSEO_PYTHON"]
    (folder := folder.resolve() / f"{library.__name__}-{task.__name__}").mkdir()
    arguments = [library.__name__, task.__name__, folder, str(count)]
    subprocess.run([python, "-m", "benchmarks.cache", *arguments], cwd=ROOT, check=True)
    result = json.loads((folder / "result.json").read_text())
    shutil.rmtree(folder)
    return result


def rows(folder, entries=5000, stores=600, killed=200, most=50_000, samples=1000, large=500):
    peer = "GEMSEO 6.3.3" if os.environ.get("SLABIO_GEMSEO_PYTHON") else ""
    note = f"{entries:,} entries" + ("" if peer else "; no peer without SLABIO_GEMSEO_PYTHON")
    theirs = run(Gemseo, speed, folder, entries) if peer else {}
    for name, seconds in run(Slabio, speed, folder, entries).items():
        if other := theirs.get(name.removesuffix(ALONE)):
            yield Row(f"cache: {name}", seconds, peer, other / seconds, note=note)
        else:
            yield Row(f"cache: {name}", seconds, note=note)

    if peer:
        theirs = run(Gemseo, experiments, folder, samples)
        for name, seconds in run(Slabio, experiments, folder, samples).items():
            title = f"cache: inside GEMSEO, {samples:,} samples, {name}"
            yield Row(title, seconds, peer, theirs[name] / seconds)
    yield from large_outputs(folder, large)

    (few, first), (many, last) = run(Slabio, growth, folder, most).items()
    for name, seconds in last.items():
        note = f"{seconds / first[name]:.2f} times the cost at {int(few):,} entries"
        yield Row(f"cache: {name}, at {int(many):,} entries", seconds, note=note)

    for name, task, count, what in (
        ("two writers", two_writers, stores, "stores failed"),
        ("kills", kills, killed, "files unusable or short of an entry"),
    ):
        seconds, bad = timed(run, Slabio, task, folder, count)
        note = f"{bad} of {count} {what}"
        if peer:
            note += f"; {peer}: {run(Gemseo, task, folder, count)}"
        yield Row(f"cache: {name}, the whole trial", seconds, note=note)


def main(library, task, folder, count):
    # Imported before any clock starts or any child is forked.
    __import__({"Slabio": "slabio.cache", "Gemseo": "gemseo.caches.hdf5_cache"}[library])
    logging.disable(logging.INFO)
    result = globals()[task](globals()[library], Path(folder), int(count))
    Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
