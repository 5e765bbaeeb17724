"""Files that are numbered steps of a series, as their catalogs' details tell.

A file has a ``step``, or the first and last of its ``steps``.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabio.engine.source import MemorySource
from slabio.geometry.index import Array
from slabio.schema import Schema


def step_numbers(details: Sequence[Mapping[str, Any]], dim: str) -> MemorySource | None:
    if not all("step" in facts for facts in details):
        return None
    numbers = np.array([facts["step"] for facts in details], np.int64)
    schema = Schema(numbers.shape, numbers.dtype, (dim,), {"long_name": "step number"})
    return MemorySource(schema, numbers)


def gaps(steps: Array, labels: Sequence[str]) -> list[str]:
    """Evenly thinned series are no accident, and neither are those put in another order."""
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


def gaps_between_ranges(details: Sequence[Mapping[str, Any]], labels: Sequence[str]) -> list[str]:
    pairs = zip(
        itertools.pairwise(facts.get("steps") for facts in details), labels[1:], strict=True
    )
    return _warning([(a[1], b[0], label) for (a, b), label in pairs if a and b and b[0] > a[1] + 1])


def _warning(found: Sequence[tuple[int, int, str]]) -> list[str]:
    more = f", and there are {len(found) - 1} more gaps" if len(found) > 1 else ""
    return [
        f"the series has a gap: step {after} ({label}) follows step {before}{more}"
        for before, after, label in found[:1]
    ]
