"""What no implementation can avoid: the codec on all cores, or the bare system calls."""

import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from slabio.engine.chunked.filters import Shuffle, Zlib, bound
from slabio.geometry.grid import Grid
from slabio.parallel.scratch import Scratch

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def on_all_cores(work, items):
    def serve(core):
        for item in items[len(items) * core // CORES : len(items) * (core + 1) // CORES]:
            work(item, core)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(serve, range(CORES)))


def bare_read(path):
    """The whole file into fresh memory."""
    buffer = Scratch().bytes("file", os.path.getsize(path))  # At an address that copies fast.
    with open(path, "rb") as file:
        on_all_cores(
            lambda at, _: os.preadv(file.fileno(), [buffer[at : at + 2**22]], at),
            range(0, len(buffer), 2**22),
        )


def bare_write(path, values, offset=0):
    data = values.reshape(-1).view(np.uint8)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        os.posix_fallocate(file.fileno(), offset, len(data))
        for at in range(0, len(data), 2**22):
            os.pwrite(file.fileno(), data[at : at + 2**22], offset + at)


def bare_commit(write, path, *arguments):
    """``write(draft, *arguments)`` within the system calls of slabio's commit of a new file."""
    hidden = path.with_name(f".{path.name}.slabio")
    os.mkdir(hidden)
    lock = os.open(f"{hidden}/lock", os.O_RDWR | os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.mkdir(work := f"{hidden}/work")
    write(f"{work}/1", *arguments)
    os.rename(f"{work}/1", path)
    os.rmdir(work)
    os.unlink(f"{hidden}/lock")
    os.close(lock)
    os.rmdir(hidden)


def codec_alone(codec, plain):
    """Two functions that decode, and encode, chunks in memory with one of the engine's filters."""
    size = bound(max(map(len, plain)))
    step = max(2**20 // size, 1)
    buffers = np.empty((CORES, step, size), np.uint8)
    plain = [plain[start : start + step] for start in range(0, len(plain), step)]

    def apply(method, batch, core):
        return method(batch, buffers[core, : len(batch)])

    stored = [[data.copy() for data in apply(codec.encode, batch, 0)] for batch in plain]
    return (
        partial(on_all_cores, partial(apply, codec.decode), stored),
        partial(on_all_cores, partial(apply, codec.encode), plain),
    )


def gzip_alone(values, chunks, level=4):
    return codec_alone(
        Zlib(level).tuned(values.dtype, Shuffle(values.itemsize)),
        chunks_of(values, chunks, shuffle=True),
    )


def chunks_of(values, shape, shuffle=False):
    """The bytes of each chunk, with zeros beyond the array's end."""
    padded = np.pad(values, [(0, -n % c) for n, c in zip(values.shape, shape, strict=True)])
    chunks = (
        padded[box].ravel().view(np.uint8) for box in Grid.regular(padded.shape, shape).boxes()
    )
    return [data.reshape(-1, values.itemsize).T.ravel() if shuffle else data for data in chunks]
