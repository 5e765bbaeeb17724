"""Numbering the steps of a series from `Catalog.step`, and warning of gaps between them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from slabio.engine.source import MemorySource
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array
from slabio.schema import Schema


def step_numbers(catalogs: Sequence[Catalog], dim: str) -> MemorySource | None:
    """Return the files' step numbers as a coordinate along `dim`, or None unless all have one."""
    if any(catalog.step is None for catalog in catalogs):
        return None
    numbers = np.array([catalog.step for catalog in catalogs], np.int64)
    schema = Schema(numbers.shape, numbers.dtype, (dim,), {"long_name": "step number"})
    return MemorySource(schema, numbers)


def gaps(steps: Array, labels: Sequence[str]) -> list[str]:
    """Return a warning if ascending step numbers jump further in some places than in others.

    A series that is evenly thinned out, or is not ascending, is taken to be so on purpose.
    """
    jumps = np.diff(steps)
    if not len(jumps) or jumps.min() < 1:
        return []
    usual = jumps.min() if len(jumps) > 1 else 1
    return _warning(
        [
            (steps[at], steps[at + 1], labels[at + 1])
            for at in np.flatnonzero(jumps > usual).tolist()
        ]
    )


def gaps_between_ranges(catalogs: Sequence[Catalog], labels: Sequence[str]) -> list[str]:
    """Return a warning if the `Catalog.steps` of one file do not follow on from the last's."""
    pairs = zip(itertools.pairwise(catalog.steps for catalog in catalogs), labels[1:], strict=True)
    return _warning([(a[-1], b[0], label) for (a, b), label in pairs if a and b and b[0] > a.stop])


def _warning(found: Sequence[tuple[int, int, str]]) -> list[str]:
    more = f", and there are {len(found) - 1} more gaps" if len(found) > 1 else ""
    return [
        f"the series has a gap: step {after} ({label}) follows step {before}{more}"
        for before, after, label in found[:1]
    ]
