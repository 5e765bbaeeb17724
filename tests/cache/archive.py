"""The caches kept in ``fixtures/VERSION``, which every later version must open.

When the file or the journal changes its layout, add a set and keep the old ones:
``python -m tests.cache.archive tests/cache/fixtures/VERSION``.
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse as sp

from slabio.cache import Cache
from slabio.engine.commit.transaction import Stage
from tests.cache.support import folder_of

# By node, the inputs, outputs and Jacobian of each entry. Kept fixtures depend on these.
ENTRIES = {
    "wing/aero": [
        (
            {"x": np.array([1.0, np.nan]), "a/b": "Ærø"},
            {"lift": 0.5, "z": np.array([1 + 2j]), "ok": True},
            {"lift": {"x": sp.csc_matrix([[0.0, 2.0]]), "a/b": np.eye(2, dtype="f4")}},
        ),
        ({"x": [1, 2], "mode": np.array(["up"], "U5")}, {"raw": b"\xff", "n": np.int8(3)}, {}),
    ],
    "tail": [({"x": 2.5}, {"y": (1.0, -0.0)}, {})],
}


def write(path, version=None):
    """Leave the first entry in the file, and its Jacobian and all others in the journal alone."""
    path.parent.mkdir(parents=True)
    if version:
        with h5py.File(path, "w") as file:
            file.attrs["version"] = version
    with Cache(path, "wing/aero") as cache:
        cache.store(*ENTRIES["wing/aero"][0][:2])
    for node, entries in ENTRIES.items():
        for entry in entries:
            Cache(path, node).store(*entry)


def main(folder):
    pending, torn = folder / "pending/study.h5", folder / "torn/study.h5"
    write(pending)
    write(torn)
    write(third := folder / "version3/study.h5", 3)
    if not os.fork():
        # The HDF5 file has been overwritten by now, and the undo journal is still in force.
        Stage.commit = lambda stage: os.kill(os.getpid(), signal.SIGKILL)
        Cache(torn).flush()
    os.wait()
    for path in pending, torn, third:
        (folder_of(path) / "cache.sqlite-journal").unlink()
        for work in folder_of(path).glob("work-*"):
            shutil.rmtree(work)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
