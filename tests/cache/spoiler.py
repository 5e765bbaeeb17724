"""Read copies of a cache with bytes overwritten; a program, as HDF5 might crash or hang."""

import faulthandler
import resource
import sys
from pathlib import Path

import numpy as np

from slabio.cache import Cache
from slabio.errors import FormatError
from tests.cache.support import assert_same


def contents(path):
    with Cache(path, readonly=True) as cache:
        return {entry.index: vars(entry) for entry in cache}


def main(path, count):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    faulthandler.enable()
    whole, expected = np.fromfile(path, np.uint8), contents(path)
    rng, refused = np.random.default_rng(8), 0
    for _ in range(count):
        spoilt = whole.copy()
        spoilt[rng.integers(whole.size)] ^= rng.integers(1, 256, dtype=np.uint8)
        spoilt.tofile(path)
        try:
            assert_same(contents(path), expected)
        except FormatError:
            refused += 1
        assert path.read_bytes() == spoilt.tobytes()
    print(count - refused, refused)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
