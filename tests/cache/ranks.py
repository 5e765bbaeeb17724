"""What each rank does in the test under mpiexec."""

import sys

import numpy as np

import slabio
from slabio.cache.handle import CacheNode
from tests.cache.workers import COUNT, work
from tests.support import assert_holds, from_all


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "nothing"


def main(path):
    world = slabio.world()
    with slabio.Cache(path, tolerance=1e-8) as cache:
        work(cache, world.rank)

        read, read_entry = [], CacheNode.read
        CacheNode.read = lambda node, index, *parts: (
            read.append(index) or read_entry(node, index, *parts)
        )
        y = cache.load("outputs/y")
        CacheNode.read = read_entry
        assert read == y.coords["entry"].values[y.region[0]].tolist()
        assert len(read) in (y.shape[0] // world.size, y.shape[0] // world.size + 1)

        expected = np.array([entry.outputs["y"] for entry in cache])
        assert len(expected) == COUNT * (world.size + 1)
        assert_holds(y, expected)
        for split, local_shape in (None, expected.shape), (1, (len(expected), 1)):
            assert_holds(y := cache.load("outputs/y", split), expected)
            assert y.local.shape == local_shape
        assert cache.load("inputs/x", comm=slabio.SELF).local.shape == (len(expected),)
        assert "ValueError: the ranks disagree" in raised(cache.load, f"inputs/{world.rank}")

    # Rank 2 has no entry, and only rank 1 meets the longer text or the missing output.
    with slabio.Cache(path, "few") as cache:
        if world.rank == 0:
            cache.store({"mode": "up"}, {"y": 1.0})
            cache.store({"mode": "landing"})
        assert_holds(cache.load("inputs/mode"), np.array(["up", "landing"]))
        (error,) = set(from_all(raised(cache.load, "outputs/y")))
        assert error.startswith("KeyError") and "entry 2" in error and "rank 1" in error
        assert_holds(cache.load("outputs/y", fill_value=-1), np.array([1.0, -1.0]))


if __name__ == "__main__":
    main(sys.argv[1])
