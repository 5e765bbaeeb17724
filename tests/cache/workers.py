"""Many users of one cache at once; a program, so that it may fork and spawn freely."""

import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

from slabio.cache import Cache
from tests.cache.support import SOAK, fill, xs

WORKERS, COUNT = 3, 200 if SOAK else 24


def work(cache, worker):
    """Store the points that all share and as many of one's own; return their indices."""
    indices = {}
    for step in range(COUNT):
        for x in step, (worker + 1) * 1000 + step:
            indices[x] = cache.store({"x": float(x)}, {"y": np.full(3, x), f"by{worker}": True})
            entry = cache.lookup({"x": x + 1e-9})
            assert (entry.index, entry.outputs["y"].tolist()) == (indices[x], [x] * 3)
        if step % 16 == worker:
            cache.flush()
    return indices


def forks(cache):
    """Fork while another thread is in and out of the cache; the children inherit the object."""
    stop = threading.Event()

    def keep_busy():
        while not stop.wait(0.0005):
            cache.store({"x": 0.0}, {"y": np.full(3, 0)})

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        children = [
            context.Process(target=lambda n=n: results.put(work(cache, n))) for n in range(WORKERS)
        ]
        for child in children:
            child.start()
        for child in children:
            child.join()
        stop.set()
        busy.result()
    assert [child.exitcode for child in children] == [0] * WORKERS
    return [results.get() for _ in children]


def unlocked(path):
    """Print what each way of opening gives where there are no locks."""
    for x in 1, 2:
        try:
            Cache(path)
        except OSError as error:
            print(error)
        cache = Cache(path, locking=False)
        cache.flush()
        fill(cache, [x])
    print(xs(Cache(path, readonly=True)))


def main(how, path):
    if how == "unlocked":
        unlocked(path)
        return
    with Cache(path, tolerance=1e-8) as cache:
        if how.isdigit():
            work(cache, int(how))
            return
        if how == "fork":
            results = forks(cache)
        else:
            spawn = multiprocessing.get_context("spawn")
            pool = ThreadPoolExecutor() if how == "threads" else ProcessPoolExecutor(WORKERS, spawn)
            with pool:
                results = list(pool.map(work, [cache] * WORKERS, range(WORKERS)))
        for indices in results:
            assert {x: cache.lookup({"x": float(x)}).index for x in indices} == indices


if __name__ == "__main__":
    main(*sys.argv[1:])
