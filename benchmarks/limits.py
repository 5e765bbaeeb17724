"""What no implementation can avoid: the codec on all cores, or the bare system calls."""

import os
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np

from slabio.engine.filters import Zlib

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def on_all_cores(work, items):
    def serve(core):
        for item in items[len(items) * core // CORES : len(items) * (core + 1) // CORES]:
            work(item, core)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(serve, range(CORES)))


def bare_read(path):
    """The whole file into fresh memory."""
    buffer = np.empty(os.path.getsize(path), np.uint8)
    with open(path, "rb") as file:
        on_all_cores(
            lambda at, _: os.preadv(file.fileno(), [buffer[at : at + 2**22]], at),
            range(0, len(buffer), 2**22),
        )


def bare_write(path, values):
    data = values.reshape(-1).view(np.uint8)
    with open(path, "wb") as file:
        os.posix_fallocate(file.fileno(), 0, len(data))
        for at in range(0, len(data), 2**22):
            os.pwrite(file.fileno(), data[at : at + 2**22], at)


def deflate_alone(dataset, level):
    """Two functions that inflate, and deflate, an h5py dataset's chunks from memory."""
    corners = []
    dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    stored = [dataset.id.read_direct_chunk(corner)[1] for corner in corners]
    plain = [imagecodecs.deflate_decode(data) for data in stored]
    level = Zlib(level).for_values(dataset.dtype).level
    rooms = [bytearray(2 * len(plain[0])) for _ in range(CORES)]
    return (
        lambda: on_all_cores(
            lambda data, core: imagecodecs.deflate_decode(data, out=rooms[core]), stored
        ),
        lambda: on_all_cores(
            lambda data, core: imagecodecs.deflate_encode(data, level, out=rooms[core]), plain
        ),
    )
