"""Checking the variables that a join does not concatenate: they must be equal in all inputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from slabio.engine.overlap import overlap
from slabio.engine.source import Source, read, tiles
from slabio.file_formats.base import Catalog, Survey
from slabio.geometry.index import cells_of, whole
from slabio.loading.inputs import JoinInput
from slabio.views import cf
from slabio.views.closeness import are_close
from slabio.views.joined import in_common_time_units, other_units, packed_alike


class Pair(NamedTuple):
    """A variable, the input that it is taken from, and another input that should have the same."""

    name: str
    used: JoinInput
    other: JoinInput


@dataclass(eq=False)
class Comparison(Survey):
    """The last survey of a join: the ranks divide the pairs among them, and compare the values."""

    joined: Catalog
    pairs: Sequence[Pair]

    @property
    def parts(self) -> Sequence[Pair]:
        return self.pairs

    def scan(self, part: Pair) -> bool:
        return self.scan_all([part])[0]

    def scan_all(self, parts: Sequence[Pair]) -> list[bool]:
        """Tell for each pair whether its values are equal."""
        results: list[bool] = []
        for (name, used), pairs in itertools.groupby(parts, lambda pair: pair[:2]):
            others = [pair.other.counterpart(name, used) for pair in pairs]
            results += _same_as(used.catalog.variables[name], others, f"{used.label}: {name}")
        return results

    def finish(self, results: Sequence[bool]) -> Catalog:
        differing: dict[str, Pair] = {}
        for pair, is_same in zip(self.pairs, results, strict=True):
            if not is_same:
                differing.setdefault(pair.name, pair)
        warnings = [_warning(*pair) for pair in differing.values()]
        return replace(self.joined, warnings=(*self.joined.warnings, *warnings))


def _same_as(used: Source, others: Sequence[Source], what: str) -> list[bool]:
    """Tell for each of `others` whether it equals `used` once decoded. `used` is read only once."""
    if not packed_alike([used, *others]):
        used, *others = (cf.decoded(source, what, float) for source in (used, *others))
    # If the times cannot be converted, the comparison of the units below fails.
    with suppress(ValueError):
        used, *others = in_common_time_units([used, *others], [what] * (len(others) + 1))
    schema = used.schema
    same = [
        other.schema.shape == schema.shape and not other_units(schema.attrs, other.schema.attrs)
        for other in others
    ]

    def compare(number: int, _: object) -> None:
        same[number] = are_close(values, read(others[number], part))

    for cells in map(cells_of, tiles(used, whole(schema.shape)).boxes()):
        values, part = read(used, cells), None if cells == whole(schema.shape) else cells
        numbers = [n for n, other in enumerate(others) if same[n] and other is not used]
        overlap(compare, numbers, others[0].access().requests or 1, buffered=values.nbytes)
    return same


def _warning(name: str, used: JoinInput, other: JoinInput) -> str:
    """Return the warning for a variable that differs between inputs; raise for a coordinate."""
    kind = "variable" if name in used.data else "coordinate"
    problem = f"the {kind} {name!r} of {other.label} differs from that of {used.label}"
    # Tools that write ParFlow files often leave origin and spacing unset.
    if name in used.data or "spacing" in used.catalog.variables[used.data[0]].schema.attrs:
        return f"{problem}, which is used"
    raise ValueError(
        f"{problem}, so they cannot be joined along {', '.join(map(repr, used.dims))}; if they "
        'are tiles, name all their dimensions in concat=, or pass join="override" to use the first'
    )
