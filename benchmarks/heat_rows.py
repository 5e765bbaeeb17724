"""`slabio.heat` beside Heat's own functions, on two ranks.

SLABIO_HEAT_PYTHON names the Python of an environment with both; .ci/heat makes one in .venv-heat.
Importing Heat takes longer than most rows, so one launch runs all turns of all rows.
"""

import functools
import gc
import json
import os
import warnings
from dataclasses import asdict
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import zarr

from benchmarks.harness import TURNS, Row, Timing, elsewhere, equal_to, field, measure, race, remove
from benchmarks.limits import bare_write
from slabio.engine.chunked.filters import Zstd, bound

RANKS = 2
FILES = 10
SHAPE = (70, 500, 516)
FEW, MANY = min(TURNS, 3), 3 * TURNS
GZIP = {"compression": "gzip", "compression_opts": 4, "shuffle": True, "chunks": (32, 64, 64)}
TABLE = (20_011, 23)
"""Heat writes text cell by cell, so this much takes it half a second."""


def rows(folder):
    python = os.environ.get("SLABIO_HEAT_PYTHON", "")
    if not os.path.exists(python):
        yield Row("slabio.heat", note="SLABIO_HEAT_PYTHON does not name a Python with Heat")
        return
    _write_inputs(folder)
    elsewhere("benchmarks.heat_rows:task", folder, ranks=RANKS, python=os.path.abspath(python))()
    yield from (Row(**row) for row in json.loads((folder / "rows.json").read_text()))


def _write_inputs(folder):
    values = field(SHAPE)
    np.save(folder / "values.npy", values)
    for name, options in (("plain.h5", {}), ("gzip.h5", GZIP)):
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("v", data=values, **options)
    with netCDF4.Dataset(folder / "plain.nc", "w") as file:
        for dim, n in zip("zyx", values.shape, strict=True):
            file.createDimension(dim, n)
        file.createVariable("v", "f8", tuple("zyx"))[:] = values
    zarr.create_array(folder / "zstd.zarr", data=values, chunks=GZIP["chunks"])
    table = field(TABLE)
    np.savetxt(folder / "table.csv", table, "%.17g", ",")
    parts = folder / "parts"
    parts.mkdir()
    header = ",".join(f"c{n}" for n in range(TABLE[1]))
    for n, part in enumerate(np.array_split(values, FILES)):
        np.save(parts / f"{n}.npy", part)
        with h5py.File(parts / f"{n}.h5", "w") as file:
            file["v"] = part
        np.savetxt(parts / f"{n}.csv", table, "%.17g", ",", header=header, comments="")


def task(folder):
    """The worker calls its work twice, but the races time themselves and need one call."""
    from mpi4py.MPI import COMM_WORLD as world

    def hand_over(results):
        if world.rank == 0:
            Path(folder, "rows.json").write_text(json.dumps(list(map(asdict, results))))

    return functools.cache(lambda: list(_races(folder, world))), hand_over


def _races(folder, world):
    import heat as ht

    import slabio.heat

    gc.freeze()  # Or the collection before each call would walk through all of PyTorch.
    os.chdir(folder)
    warnings.simplefilter("ignore", DeprecationWarning)
    values, table = np.load("values.npy", mmap_mode="r"), field(TABLE)

    mine = np.array(values[ht.MPI_WORLD.chunk(values.shape, 0)[2]])

    def write_bare():
        bare_write("bare", mine, sum(world.allgather(mine.nbytes)[: world.rank]))

    def zstd_alone():
        """This rank's share of the cells, in pieces of the size of slabio's chunks."""
        data, buffers = mine.ravel().view("u1"), np.empty((1, bound(2**20)), "u1")
        for start in range(0, len(data), 2**20):
            Zstd().encode([data[start : start + 2**20]], buffers)

    def row(name, call, check, nbytes, before=None, limit=None, **more):
        def contender(library):
            def work():
                result = call(library) if library else limit()
                world.Barrier()
                return result

            def run():
                timing, result = measure(work, world.Barrier)
                if library and library not in checked:
                    checked.add(library)
                    check(result, library)
                seconds, peaks = zip(
                    *world.allgather((timing.seconds, timing.peak or 0)), strict=True
                )
                return Timing(max(seconds), max(peaks))

            return run

        checked = set()
        return race(
            f"slabio.heat, 2 ranks: {name}",
            contender(slabio.heat),
            {"Heat": contender(ht)},
            check=bool,
            before=before,
            nbytes=nbytes,
            limit=limit and contender(None),
            **{"turns": MANY, **more},
        )

    def loading(name, call, expected=values, reordered=None, **more):
        def check(array, library):
            wanted = reordered if library is ht and reordered is not None else expected
            lengths = world.allgather(array.lshape[0])
            start = sum(lengths[: world.rank])
            equal_to(expected.shape)(array.shape)
            _check_close(array.larray.numpy(), wanted[start : start + array.lshape[0]])

        return row(f"load {name}", call, check, **{"nbytes": expected.nbytes, **more})

    def saving(name, path, read, *names, expected=values, options=None, **more):
        box = ht.MPI_WORLD.chunk(expected.shape, 0)[2]
        array = ht.array(np.array(expected[box]), is_split=0)

        def clear():
            world.Barrier()
            if world.rank == 0:
                remove(path, "bare")
            world.Barrier()

        def call(library):
            library.save(array, path, *names, **(options or {}))

        def check(*_):
            _check_close(read(path, box), expected[box])

        return row(f"save {name}", call, check, **{"nbytes": expected.nbytes, **more}, before=clear)

    yield loading("HDF5", lambda io: io.load_hdf5("plain.h5", "v", split=0))
    yield saving("HDF5", "out.h5", _from_hdf5, "v", limit=write_bare)
    yield loading("HDF5 gzip", lambda io: io.load_hdf5("gzip.h5", "v", split=0))
    yield saving("HDF5 gzip", "out.h5", _from_hdf5, "v", options=GZIP, turns=FEW)
    yield loading(f"{FILES} HDF5 files", lambda io: io.load_multiple_hdf5("parts", "v", ht.float64))
    yield loading("netCDF", lambda io: io.load_netcdf("plain.nc", "v", ht.float64, 0))
    yield loading(
        "netCDF as float32",
        lambda io: io.load_netcdf("plain.nc", "v", split=0),
        values.astype("f4"),
    )
    yield saving("netCDF", "out.nc", _from_hdf5, "v", limit=write_bare)
    yield loading("Zarr zstd", lambda io: io.load_zarr("zstd.zarr"))
    yield saving(
        "Zarr zstd",
        "out.zarr",
        lambda path, box: zarr.open_array(path, mode="r")[box],
        limit=zstd_alone,
    )
    # Heat takes these files as the file system lists them.
    listed = [np.load(f"parts/{name}") for name in os.listdir("parts") if name.endswith(".npy")]
    yield loading(
        f"{FILES} NPY files",
        lambda io: io.load_npy_from_path("parts", ht.float64),
        reordered=np.concatenate(listed),
    )
    text = {"nbytes": os.path.getsize("table.csv")}
    yield loading(
        "CSV", lambda io: io.load_csv("table.csv", dtype=ht.float64, split=0), table, **text
    )
    yield saving(
        "CSV",
        "out.csv",
        lambda path, box: np.loadtxt(path, delimiter=",")[box],
        expected=table,
        **text,
    )
    yield loading(
        f"{FILES} CSV files",
        lambda io: io.load_csv_from_folder("parts", ht.float64),
        np.tile(table, (FILES, 1)),
        nbytes=FILES * text["nbytes"],
        note="Heat parses these with pandas",
    )


def _check_close(actual, expected):
    """Heat writes 15 decimals, and pandas, with which it reads folders, may miss the last bit."""
    if not np.array_equal(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-15)


def _from_hdf5(path, box):
    with h5py.File(path) as file:
        return file["v"][box]
