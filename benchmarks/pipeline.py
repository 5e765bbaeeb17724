"""zarr-python with slabio's codec pipeline, beside zarrs and zarr's FusedCodecPipeline.

That one needs zarr 3.4, so the rows run in the Python that SLABIO_PYTHON312 names, if it is set.
"""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import zarr

from benchmarks.harness import ROOT, Row, equal_to, evict, field, race, remove
from benchmarks.zarr_rows import CHUNKS, SHAPE, ZARRS, geometric_mean, label, limits, write_through

OURS = {"codec_pipeline.path": "slabio.zarr_pipeline.Pipeline", "codec_pipeline.strict": True}
PEERS = {"zarrs": ZARRS}
if hasattr(zarr.core.codec_pipeline, "FusedCodecPipeline"):
    PEERS["zarr's fused"] = {"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}
LAYOUTS = [
    ("zstd", "1 MiB", False),
    ("zstd", "64 KiB", False),
    ("zstd", "64 KiB", True),
    ("blosc", "64 KiB", False),
    ("none", "1 MiB", False),
]
SELECTED = ("zstd", "64 KiB", False)


def _race(name, work, **settings):
    peers = {peer: partial(work, config) for peer, config in PEERS.items()}
    return race(f"pipeline {name}", partial(work, OURS), peers, **settings)


def _read(path, pick, config):
    with zarr.config.set(config):
        return pick(zarr.open_array(path, mode="r"))


def _selections(values):
    """By name: how to pick from a zarr array, and what that must give."""
    random = np.random.default_rng(0)
    rows, columns = (random.integers(0, n, n // 3) for n in SHAPE[1:])
    points = tuple(random.integers(0, n, 100_000) for n in SHAPE)
    return {
        "steps": (lambda a: a[::2, ::3, 1::2], values[::2, ::3, 1::2]),
        "index lists": (lambda a: a.oindex[:, rows, columns], values[:, rows][:, :, columns]),
        "points": (lambda a: a.vindex[points], values[points]),
    }


def _layout_rows(folder, values, layout):
    source, path = folder / "source.zarr", folder / "written.zarr"
    remove(source)
    write_through(ZARRS, source, values, *layout)
    everything = partial(_read, source, lambda array: array[...])
    decode, encode = limits(folder, values, layout[0], CHUNKS[layout[1]])
    same = {"nbytes": values.nbytes}
    yield _race(
        f"write, {label(*layout)}",
        lambda config: write_through(config, path, values, *layout),
        check=lambda _: equal_to(values)(_read(path, lambda array: array[...], ZARRS)),
        before=partial(remove, path, folder / "bare"),
        limit=encode,
        **same,
    )
    yield _race(f"read, {label(*layout)}", everything, check=equal_to(values), limit=decode, **same)
    if layout == SELECTED:
        name, cold = f"read, {label(*layout)}, cold", partial(evict, source)
        yield _race(name, everything, check=equal_to(values), before=cold, **same)
        for name, (pick, expected) in _selections(values).items():
            work = partial(_read, source, pick)
            yield _race(f"read, {name}", work, check=equal_to(expected))


def _rows_here(folder):
    values, done = field(SHAPE), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="zarrs")  # It says when it falls back.
        for layout in LAYOUTS:
            for row in _layout_rows(folder, values, layout):
                done.append(row)
                yield row
    yield geometric_mean("pipeline, geometric mean", done)


def rows(folder):
    python = os.environ.get("SLABIO_PYTHON312")
    if len(PEERS) > 1 or not python:
        yield from _rows_here(folder)
        if len(PEERS) == 1:
            yield Row("pipeline beside FusedCodecPipeline", note="SLABIO_PYTHON312 is not set")
        return
    command = [os.path.abspath(python), "-m", "benchmarks.pipeline", folder]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            yield Row(**json.loads(line))
    if process.returncode:
        raise RuntimeError(f"the pipeline's rows failed in {python}")


if __name__ == "__main__":
    for row in _rows_here(Path(sys.argv[1])):
        print(json.dumps(asdict(row)), flush=True)
