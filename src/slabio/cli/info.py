"""The command ``slabio info``. It builds one report, and prints it as JSON or as text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from slabio.activity import format_size
from slabio.cf.dates import Ends
from slabio.cf.references import data_variables
from slabio.cli import output, process
from slabio.cli.arguments import Wanted
from slabio.cli.cells import TileScanner, is_missing
from slabio.engine.source import Source
from slabio.errors import FormatError
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.geometry.index import Array, Box
from slabio.loading.request import Decoding
from slabio.parallel.comm import Team, team_of
from slabio.schema import Schema, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.decoded import decoded
from slabio.views.display import ends_of

Report = dict[str, Any]

_LONGEST_VALUE = 120


@dataclass(frozen=True)
class Statistics:
    """The count, extremes and sum of the cells that are not missing."""

    count: int = 0
    missing: int = 0
    minimum: Any = None
    maximum: Any = None
    total: Any = 0

    @classmethod
    def of(cls, values: Array, missing: Array) -> Statistics:
        good = values[~missing] if missing.any() else values
        if not good.size:
            return cls(missing=values.size)
        with np.errstate(all="ignore"):
            total: Any = good.sum(dtype=np.float64)
            total = np.longdouble(total) if np.isfinite(total) else good.sum(dtype=np.longdouble)
        return cls(good.size, values.size - good.size, good.min(), good.max(), total)

    def __add__(self, other: Statistics) -> Statistics:
        both = [part for part in (self, other) if part.count]
        with np.errstate(all="ignore"):
            return Statistics(
                self.count + other.count,
                self.missing + other.missing,
                min((part.minimum for part in both), default=None),
                max((part.maximum for part in both), default=None),
                self.total + other.total,
            )

    @property
    def mean(self) -> float | None:
        return float(self.total / self.count) if self.count else None


def run(
    wanted: Wanted, *, as_json: bool, stats: bool, missing: Sequence[float], progress: bool | None
) -> int:
    team = team_of(process.ranks())
    report = team.from_root(partial(_identify, wanted))
    if "nodes" not in report:
        catalog = wanted.open(team, Decoding.WHERE_NEEDED)
        catalog = team.agree(partial(_narrowed, catalog, wanted))
        report |= team.agree(partial(_contents, catalog))
        for name, span in team.from_root(partial(_spans, catalog)).items():
            report["variables"][name] |= span
        if stats:
            with output.progress_bar("reading", progress) as advance:
                for name, found in _statistics(team, catalog, missing, advance):
                    report["variables"][name]["stats"] = found
    if as_json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        for line in _lines(report):
            output.say(line)
    return 0


def _identify(wanted: Wanted) -> Report:
    """Start the report with the path and the format. For a cache, that is the whole report."""
    files, format = wanted.files(), wanted.find_format().name
    # A cache has a group for each entry, so it is summarised by node instead.
    if format == "hdf5" and len(files) == 1 and not wanted.names and not wanted.format:
        from slabio.cache.handle import describe

        if (nodes := describe(files[0])) is not None:
            return {"path": wanted.label, "format": "cache", "nodes": nodes}
    return {"path": wanted.label, "format": format}


def _narrowed(catalog: Catalog, wanted: Wanted) -> Catalog:
    if wanted.variable is None:
        return catalog
    name, source = wanted.variable_in(catalog)
    coords = {coord: catalog.variables[coord] for coord in source.schema.coords}
    return replace(catalog, variables={name or UNNAMED: source} | coords, unreadable={})


def _contents(catalog: Catalog) -> Report:
    data = set(data_variables(catalog))
    return {
        "details": _plain(catalog.details),
        "attrs": _plain(catalog.groups.get("", {})),
        "groups": _plain({name: attrs for name, attrs in catalog.groups.items() if name}),
        "unreadable": dict(catalog.unreadable),
        "variables": {
            name: _variable(source.schema, name in data)
            for name, source in catalog.variables.items()
        },
    }


def _variable(schema: Schema, is_data: bool) -> Report:
    return {
        "role": "data" if is_data else "coordinate",
        "shape": _plain(schema.shape),
        "dims": list(schema.dims),
        "dtype": str(schema.dtype),
        "nbytes": int(schema.nbytes),
        "chunks": _plain(schema.chunks),
        "compression": None if schema.compression == "none" else schema.compression,
        "unlimited": sorted(schema.unlimited),
        "coords": list(schema.coords),
        "attrs": _plain(schema.attrs),
    }


def _spans(catalog: Catalog) -> dict[str, Report]:
    """Return for each coordinate its first value, last value and step, or why it has none."""
    schemas = {name: source.schema for name, source in catalog.variables.items()}
    coords = {coord for schema in schemas.values() for coord in schema.coords}
    found: dict[str, Report] = {}
    for name, schema in schemas.items():
        try:
            is_coord = name in coords or schema.dims == (leaf_of(name),)
            if is_coord and (ends := ends_of(name, catalog.variables[name])):
                found[name] = {"values": ends._asdict()}
        except (FormatError, FileNotFoundError) as error:
            found[name] = {"error": output.explain(error)}
    return found


def _statistics(
    team: Team, catalog: Catalog, missing: Sequence[float], advance: output.Progress
) -> Iterator[tuple[str, Report]]:
    def real_numbers() -> dict[str, Source]:
        variables = catalog.variables.items()
        return {name: decoded(s, name) for name, s in variables if s.schema.dtype.kind in "biuf"}

    sources = team.agree(real_numbers)
    stream = TileScanner(team, sources.values(), advance)
    for name, source in sources.items():
        measure = partial(_summarise, source.schema, missing)
        found = sum(stream.scan([source], measure), Statistics())
        facts = {"min": found.minimum, "mean": found.mean, "max": found.maximum}
        yield name, _plain(facts | {"missing": found.missing})


def _summarise(schema: Schema, further: Sequence[float], _: Box, tiles: list[Array]) -> Statistics:
    return Statistics.of(tiles[0], is_missing(tiles[0], schema, further))


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types. JSON has no NaN or infinity, so those become text."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value] if value.ndim else _plain(value[()])
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, float | np.floating):
        # By way of text, a float32 keeps the few digits that it was written with.
        return float(str(value)) if math.isfinite(value) else str(value)
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        return _plain(value.item()) if value.dtype.kind != "c" else str(value)
    return value if isinstance(value, int | str | None) else str(value)


def _lines(report: Report) -> Iterator[str]:
    """Yield the lines of the report as text."""
    yield f"{report['path']}: {report['format']}"
    if "nodes" in report:
        nodes = report["nodes"].items()
        rows = [(name, output.counted(n, "entry", "entries")) for name, n in nodes]
        yield from output.table(rows, "  ") or ["  no entries"]
        return
    yield from _attributes(report["details"], "  ")
    for title, role in (("variables", "data"), ("coordinates", "coordinate")):
        variables = {n: v for n, v in report["variables"].items() if v["role"] == role}
        yield from ["", title] if variables else []
        heads = output.table([(name, *_heading(v)) for name, v in variables.items()], "  ")
        for head, variable in zip(heads, variables.values(), strict=True):
            yield head
            if "values" in variable:
                yield f"      {Ends(**variable['values'])}"
            if "error" in variable:
                yield f"      cannot be read: {variable['error']}"
            if "stats" in variable:
                yield f"      {_stats_line(variable['stats'], math.prod(variable['shape']))}"
            yield from _attributes(variable["attrs"], "      ")
    groups = {f"attributes of {name}": attrs for name, attrs in report["groups"].items()}
    for title, attrs in {
        "unreadable": report["unreadable"],
        "attributes": report["attrs"],
        **groups,
    }.items():
        yield from ["", title, *_attributes(attrs, "  ")] if attrs else []


def _heading(variable: Report) -> tuple[str, ...]:
    axes = ", ".join(
        f"{dim}: {n}{' unlimited' if dim in variable['unlimited'] else ''}"
        for dim, n in zip(variable["dims"], variable["shape"], strict=True)
    )
    storage = [f"chunks {'x'.join(map(str, variable['chunks']))}"] if variable["chunks"] else []
    storage += [variable["compression"]] if variable["compression"] else []
    dtype = "text" if variable["dtype"] == "object" else variable["dtype"]
    return f"({axes})", dtype, format_size(variable["nbytes"]), ", ".join(storage)


def _stats_line(stats: Report, cells: int) -> str:
    known = [(key, stats[key]) for key in ("min", "mean", "max") if stats[key] is not None]
    figures = [f"{key} {f'{v:.7g}' if isinstance(v, float) else v}" for key, v in known]
    return ", ".join([*figures, f"{stats['missing']:,} of {output.counted(cells, 'cell')} missing"])


def _attributes(attrs: Report, indent: str) -> Iterator[str]:
    for key, value in attrs.items():
        text = value if isinstance(value, str) and value.strip() else repr(value)
        cut = text[:_LONGEST_VALUE] + "..." if len(text) > _LONGEST_VALUE else text
        yield f"{indent}{key}: {cut}"
