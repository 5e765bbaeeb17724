"""CSV beside polars, from a file to a NumPy array and back; and in one process and on two ranks."""

from functools import partial
from pathlib import Path

import numpy as np

import slabio
from benchmarks.harness import elsewhere, equal_to, field, race, remove

CELLS = 13_000_000
"""As floats, about 230 MiB of text."""
TABLES = {"floats": 10, "integers": 10, "wide floats": 1000}
TASK = "benchmarks.csv_rows"


def table(kind):
    values = field((CELLS // TABLES[kind], TABLES[kind]))
    return (values * 100).astype(np.int64) if kind == "integers" else values


# polars is imported late, so that on several ranks nothing starts a pool for the whole host.
def polars_read(path):
    import polars as pl

    return pl.read_csv(path, has_header=False).to_numpy()


def polars_write(values, path):
    import polars as pl

    pl.DataFrame(values, orient="row").write_csv(path, include_header=False)


def holds(path, values):
    return lambda _: equal_to(values)(polars_read(path))


def read_task(path):
    values = table("floats")
    return partial(slabio.load, path), lambda array: equal_to(values[array.region])(array.local)


def write_task(path):
    values = table("floats")
    array = slabio.distribute(values)
    check = holds(path, values) if array.comm.rank == 0 else lambda _: None
    return partial(slabio.save, array, path), check, partial(remove, path)


def polars_task(verb, path):
    values = table("floats")
    if verb == "read":
        return partial(polars_read, path), equal_to(values)
    return partial(polars_write, values, path), holds(path, values), partial(remove, path)


def rows(folder: Path):
    target = folder / "written.csv"
    for kind in TABLES:
        values, source = table(kind), folder / f"{kind}.csv"
        polars_write(values, source)
        nbytes = source.stat().st_size
        yield race(
            f"CSV read, {kind}",
            lambda source=source: slabio.load(source).local,
            {"polars": partial(polars_read, source)},
            check=equal_to(values),
            nbytes=nbytes,
        )
        yield race(
            f"CSV write, {kind}",
            partial(slabio.save, values, target),
            {"polars": partial(polars_write, values, target)},
            check=holds(target, values),
            before=partial(remove, target),
            nbytes=nbytes,
        )
    source = folder / "floats.csv"
    for verb, path in (("read", source), ("write", target)):
        ours = partial(elsewhere, f"{TASK}:{verb}_task", path)
        peers = {"polars": elsewhere(f"{TASK}:polars_task", verb, path), "slabio": ours()}
        for peer, work in peers.items():
            yield race(
                f"CSV {verb}, floats, 2 ranks",
                ours(ranks=2),
                {f"{peer} in one process": work},
                check=lambda _: None,  # Each task checks its own result.
                nbytes=source.stat().st_size,
            )
