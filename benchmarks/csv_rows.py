"""CSV beside polars, from a file to a NumPy array and back; and in one process and on two ranks."""

import gzip
from functools import partial
from pathlib import Path

import numpy as np

import slabio
from benchmarks.harness import elsewhere, equal_to, field, race, remove
from slabio.engine.storage.inflated import spools

CELLS = 13_000_000
"""As floats, about 230 MiB of text."""
TABLES = {"floats": 10, "integers": 10, "wide floats": 1000}
TASK = "benchmarks.csv_rows"
ROWS = 200_000
"""In the tables with dates, text or quotes, which have four columns of readings."""
DATES = {
    "ISO dates": "%Y-%m-%d %H:%M:%S",
    "dates with dots": "%d.%m.%Y %H:%M",
    "dates in UTC": "%Y-%m-%dT%H:%M:%SZ",
    "dates with an offset": "%Y-%m-%dT%H:%M:%S%:z",
}
FILES = 200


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


def polars_table(source, dates=None, **options):
    """Read with a known schema and format, into the arrays that slabio gives."""
    import polars as pl

    table = pl.read_csv(source, schema_overrides=dict.fromkeys("abcd", pl.Float64), **options)
    labels = table.drop(*"abcd")
    if dates:
        labels = labels.select(pl.first().str.to_datetime(dates, cache=False))
    return table.select(*"abcd").to_numpy(), *(column.to_numpy() for column in labels)


def our_table(source, **options):
    table = slabio.load(source, **options)
    return table.local, *(c.values for c in table.coords.values() if c.dims == ("row",))


def all_equal_to(*expected):
    def check(found):
        for actual, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)

    return check


def labelled_cases(folder):
    """Yield the name, our work, polars' work and the check for tables as they come."""
    import polars as pl

    values = field((ROWS, 4)).astype(np.float64).round(3)
    dates = np.datetime64("2020-01-01", "ms") + np.arange(ROWS) * 60_000
    sites = np.array([f"station {n % 500}" for n in range(ROWS)], object)
    numbers = pl.DataFrame(values, list("abcd"), orient="row")

    def reading(name, path, *labels, **options):
        works = partial(our_table, path), partial(polars_table, path, **options)
        return f"CSV read, {name}", *works, all_equal_to(values, *labels)

    dated = numbers.select(pl.Series("time", dates), pl.all())
    zoned = dated.with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    for name, form in DATES.items():
        zoned.write_csv(path := folder / f"{name}.csv", datetime_format=form)
        yield reading(name, path, dates, dates=form)
    named = numbers.select(pl.Series("site", sites, pl.String), pl.all())
    named.write_csv(path := folder / "text.csv")
    yield reading("a text column", path, sites)
    named.write_csv(path := folder / "quoted.csv", quote_style="always")
    yield reading("quoted fields", path, sites)

    (path := folder / "table.csv.gz").write_bytes(gzip.compress(numbers.write_csv().encode(), 6))
    name, ours, peer, check = reading("gzip", path)
    yield name, lambda: spools.clear() or ours(), peer, check  # slabio keeps what it inflates.

    (parts := folder / "parts").mkdir()
    for number, part in enumerate(numbers.iter_slices(ROWS // FILES)):
        part.write_csv(parts / f"{number:03}.csv")
    ours = partial(our_table, parts, concat="row")
    peer = partial(polars_table, parts / "*.csv")
    yield f"CSV read, {FILES} small files", ours, peer, all_equal_to(values)

    coords = {"time": ("row", dates), "column": np.array(list("abcd"))}
    table, path = slabio.from_local(values, dims=("row", "column"), coords=coords), folder / "w.csv"
    form = DATES["ISO dates"]
    yield (
        "CSV write, a column of dates",
        partial(slabio.save, table, path),
        partial(dated.write_csv, path, datetime_format=form),
        lambda _: all_equal_to(values, dates)(polars_table(path, form)),
    )


def rows(folder: Path):
    for name, ours, peer, check in labelled_cases(folder):
        yield race(
            name, ours, {"polars": peer}, check=check, before=partial(remove, folder / "w.csv")
        )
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
