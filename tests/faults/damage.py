"""Read HDF5 files with random damage, under caps on memory and time. A program.

Arguments: a folder, and the number of damaged copies of each file. It prints its counts as JSON.
"""

import faulthandler
import json
import random
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import h5py
import numpy as np

import slabio
from tests.faults.children import Child

VALUES = np.arange(48.0).reshape(6, 8)


def originals(folder):
    """Each file, and whether checksums cover all that leads to its values."""
    array = slabio.distribute(VALUES, dims=("y", "x"), coords={"x": np.arange(8)}, attrs={"a": "b"})
    slabio.save(array, folder / "a.nc", "v", compression="gzip", chunks=4, append="y")
    for libver in ("earliest", "latest"):
        with h5py.File(folder / f"{libver}.h5", "w", libver=libver) as file:
            file.create_dataset("v", data=VALUES, chunks=(4, 4), fletcher32=True).attrs["n"] = 1
            if libver == "earliest":
                file["g/plain"], file["g/text"] = VALUES, ["a", "bc"]
    return [(folder / "a.nc", False), (folder / "earliest.h5", False), (folder / "latest.h5", True)]


def spoiled(data, seed):
    choose, data = random.Random(seed), bytearray(data)
    if seed % 10 == 0:
        return data[: choose.randrange(len(data))]
    used = np.flatnonzero(np.frombuffer(data, np.uint8)).tolist()
    for _ in range(choose.choice([1, 1, 3])):
        at = min(choose.choice(used) + choose.choice([0, 0, 1, 3]), len(data) - 1)
        data[at] = choose.choice([0, 255, data[at] ^ 1 << choose.randrange(8)])
    return data


def outcome(path, checked):
    try:
        dataset = slabio.open(path)
        found = {name: variable.load().local for name, variable in dataset.items()}
        if checked and "v" not in found:  # It was left out with a warning, and says why if asked.
            dataset["v"]
    except slabio.FormatError as error:
        assert path.name in str(error), error
        return "FormatError"
    except MemoryError as error:
        assert "select a part" in str(error), error
        return "MemoryError"
    assert not checked or np.array_equal(found["v"], VALUES)
    return "read"


def try_copies(path, checked, seeds, log):
    resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    data, copy = path.read_bytes(), path.with_stem("copy")
    with open(log, "w", buffering=1) as results, open(f"{log}.trace", "w") as trace:
        faulthandler.enable(trace)
        faulthandler.register(signal.SIGPROF, trace, chain=True)
        for seed in seeds:
            copy.write_bytes(spoiled(data, seed))
            signal.setitimer(signal.ITIMER_PROF, 2)
            try:
                print(outcome(copy, checked), file=results)
            except Exception:
                print(path.name, seed, traceback.format_exc(limit=-4), file=sys.stderr, flush=True)
                print("wrong", file=results)


def main(folder, copies):
    warnings.simplefilter("ignore")
    counts, log = Counter(), Path(folder, "log")
    for path, checked in originals(Path(folder)):
        assert outcome(path, True) == "read"
        seeds = range(int(copies))
        while seeds:
            ended = Child(try_copies, path, checked, seeds, log, seconds=3000).wait()
            results = log.read_text().splitlines()
            if ended is not None:
                # The HDF5 library has faults of its own, which no caller can guard against.
                trace = Path(f"{log}.trace").read_text()
                frame = trace.partition("Current thread")[2].splitlines()[1]
                how = "loops" if ended == signal.SIGPROF else "crashes"
                is_in_hdf5 = "h5py" in frame or frame.endswith(" in values_of")  # It calls H5Aread.
                results.append(f"HDF5 {how}" if is_in_hdf5 else "wrong")
                print(path.name, seeds[len(results) - 1], ended.name, frame, file=sys.stderr)
            counts.update(results)
            seeds = seeds[len(results) :]
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
