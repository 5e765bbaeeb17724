"""The kinds of data that the benchmarks of compression write, and a race that compares sizes.

SLABIO_TEST_DATA names the folder with the real fields; without it their rows are skipped.
"""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import netCDF4
import numpy as np

import slabio
from benchmarks.harness import MIB, Row, equal_to, precise_field, race, remove

SHAPE = (63, 500, 516)
"""Of the synthetic fields: 62 MiB of float32, which no chunk shape divides."""
NBYTES = 60 * MIB
"""Of the real fields, once they are repeated."""


class Field(NamedTuple):
    label: str
    values: np.ndarray
    chunks: Callable[[int], tuple[int, ...]]
    """Gives the shape of a chunk of about so many bytes."""
    is_precise: bool
    """Whether the values are floats that use their whole mantissa."""


def synthetic(dtype, change=lambda values: values):
    itemsize = np.dtype(dtype).itemsize
    shapes = {MIB: (32, 64, 512 // itemsize), MIB // 16: (8, 32, 256 // itemsize)}
    return change(precise_field(SHAPE)).astype(dtype), shapes.get


def repeated(block):
    """A real field, repeated along its first axis. No chunk is longer than one repeat."""
    block = np.asarray(block).reshape(-1, *block.shape[-2:])
    _, rows, columns = block.shape

    def chunks(size):
        lines = size // (columns * block.itemsize)
        return min(max(lines // rows, 1), len(block)), min(lines, rows), columns

    return np.tile(block, (math.ceil(NBYTES / block.nbytes), 1, 1)), chunks


def from_netcdf(name, data):
    with netCDF4.Dataset(data / f"fields/{name}.nc") as file:
        return repeated(max(file.variables.values(), key=lambda variable: variable.size)[...])


def forcing(data):
    files = sorted((data / "parflow/forcing").glob("*.pfb"))
    return repeated(np.concatenate([slabio.load(file).local for file in files]))


def archived(data):
    """Yield the real fields as they are stored: the data variables of at least 64 KiB.

    Of ParFlow's series, the last file stands for all. Constant fields and times are left out.
    """
    paths = [*data.glob("fields/*.nc"), *data.parent.glob("samples/fields/*.nc")]
    fields = []
    for path in sorted([*paths, *data.glob("corpus/test_lcc.nc")]):
        with slabio.open(path, decode=False) as file:
            fields += [file[name][...] for name in file.data_variables if "time" not in name]
    for folder in ("forcing", "little-washita", "single"):
        files = sorted(data.glob(f"parflow/{folder}/*.pfb"))
        series = {re.sub(r"\d", "", path.name): path for path in files}
        fields += [slabio.load(path).local for path in series.values()]
    yield from (v for v in fields if v.nbytes >= 2**16 and len(np.unique(v)) > 2)


def rows_by_field(rows_of):
    """Yield what ``rows_of(field)`` yields, for each `Field` in turn."""
    kinds = {
        "noisy float32": (partial(synthetic, "f4"), True),
        "noisy float64": (partial(synthetic, "f8"), True),
        "rounded float32": (partial(synthetic, "f4", lambda values: values.round(2)), False),
        "int32": (partial(synthetic, "i4", lambda values: values * 100), False),
    }
    if data := os.environ.get("SLABIO_TEST_DATA"):
        kinds["real float32 temperature"] = partial(from_netcdf, "theta", Path(data)), True
        kinds["real float64 forcing"] = partial(forcing, Path(data)), True
        kinds["real CO2 unpacked from int16"] = partial(from_netcdf, "co2", Path(data)), False
    else:
        yield Row("Real fields", note="SLABIO_TEST_DATA does not name their folder")
    for label, (make, is_precise) in kinds.items():
        yield from rows_of(Field(label, *make(), is_precise))


def size_of(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def write_row(name, path, values, ours, peers, read, check=None):
    """Race writers, and note how slabio's file compares with the smallest of the peers'.

    `check` gets what ``read(path)`` gives, which by default must equal `values`.
    """
    sizes = []

    def check_file(_):
        (check or equal_to(values))(read(path))
        sizes.append(size_of(path))

    def note():
        return f"file {sizes[0] / min(sizes[1:]) - 1:+.1%}, {sizes[0] / values.nbytes:.1%} of raw"

    return race(
        name,
        ours,
        peers,
        check=check_file,
        before=partial(remove, path),
        nbytes=values.nbytes,
        note=note,
        turns=2,
    )
