"""What the cells of a piece tell about the file's type and decimal mark."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.formats.csv.dialect import ReadOptions
from slabio.formats.csv.fields import Cells, Offsets
from slabio.formats.csv.notation import COMMA, POINT, Notation, is_number
from slabio.formats.csv.parse import Fault, cell_fault, easy_values

_INT64, _UINT64 = np.iinfo(np.int64), np.iinfo(np.uint64)
_GLANCED_CELLS, _CONSULTED_CELLS = 16, 4096


@dataclass(frozen=True)
class Evidence:
    """Findings that can be merged in the order of the file."""

    fractional: frozenset[str] = frozenset()
    """The decimal marks under which some cell is not an integer of 64 bits."""
    negative: bool = False
    above_int64: bool = False
    decimal: str | None = None
    """The mark of the first cell that makes sense with only one."""
    grouped: bool = False
    """Whether some cell surely has a point or comma between thousands."""
    doubt: Fault | None = None
    """A cell like `1,234`, if none shows the mark. It belongs to a piece, so is not merged."""

    def __add__(self, later: "Evidence") -> "Evidence":
        return Evidence(
            self.fractional | later.fractional,
            self.negative or later.negative,
            self.above_int64 or later.above_int64,
            self.decimal or later.decimal,
            self.grouped or later.grouped,
        )

    def is_final(self, options: ReadOptions) -> bool:
        """Tell whether the rest of the file need not be consulted."""
        return (options.decimal or self.decimal) in self.fractional

    def notation(self, options: ReadOptions, sep: str) -> Notation:
        """Return how to read numbers. It refuses `1.234` beside `2,5`, unless told."""
        decimal = options.decimal or self.decimal
        # Where commas separate cells, only a spreadsheet's thousands put them in quotes.
        grouped = bool(options.decimal) or self.grouped or (decimal, sep) == (".", ",")
        return Notation(decimal or ".", grouped, options.missing)

    def dtype(self, decimal: str) -> np.dtype[Any]:
        """Return the type that holds every cell."""
        if decimal in self.fractional or (self.negative and self.above_int64):
            return np.dtype(np.float64)
        return np.dtype(np.uint64 if self.above_int64 else np.int64)


def examine(cells: Cells, table: Offsets, sep: str) -> Evidence:
    """Gather the evidence in a table of cells."""
    chosen = table.ravel()
    if not len(chosen):
        return Evidence()
    commas, points = (chosen[cells.holding(mark)[chosen]] for mark in ",.")
    # Where semicolons separate, `1.200` beside bare integers may well be a thousand.
    points_are_decimal = not len(commas) and (
        sep != ";" or len(points) >= int(cells.holding("0", 10)[chosen].sum())
    )
    evidence = _examine_marks(cells, commas, points, points_are_decimal)
    # One fraction settles the type, and saves parsing the rest.
    found = _examine_values(cells, np.concatenate((commas[:1], points[:1])), evidence)
    if found.decimal in found.fractional:
        return replace(found, fractional=frozenset(".,"))
    values, odd = easy_values(cells, chosen, ".", np.dtype(np.int64))
    return _examine_values(cells, chosen[odd], replace(evidence, negative=bool((values < 0).any())))


def _examine_marks(
    cells: Cells, commas: Offsets, points: Offsets, points_are_decimal: bool
) -> Evidence:
    marked = np.union1d(commas[:_CONSULTED_CELLS], points[:_CONSULTED_CELLS])
    proofs = _proofs(cells, marked[:_GLANCED_CELLS] if points_are_decimal else marked)
    if proof := next(proofs, None):
        decimal, grouped = proof
        other = points if decimal == "," else commas
        grouped = grouped or (decimal, True) in _proofs(cells, other[:_CONSULTED_CELLS])
        return Evidence(decimal=decimal, grouped=grouped)
    if points_are_decimal:
        return Evidence(decimal="." if len(points) else None)
    for cell in np.concatenate((commas[:_CONSULTED_CELLS], points[:_CONSULTED_CELLS])):
        if is_number(cells.text(cell)):
            return Evidence(doubt=cell_fault(cells, int(cell), POINT))
    return Evidence()


def _proofs(cells: Cells, marked: Offsets) -> Iterator[tuple[str, bool]]:
    """Yield the decimal mark of each cell that allows only one, and whether it has the other."""
    for cell in marked:
        text = cells.text(cell)
        with_point, with_comma = POINT.value(text), COMMA.value(text)
        if (with_point is None) != (with_comma is None):
            yield (".", "," in text) if with_comma is None else (",", "." in text)


def _examine_values(cells: Cells, chosen: Offsets, evidence: Evidence) -> Evidence:
    fractional, negative, above = set(), evidence.negative, False
    for notation in (POINT, COMMA):
        for cell in chosen:
            value = notation.value(cells.text(cell))
            if not isinstance(value, int) or not _INT64.min <= value <= _UINT64.max:
                fractional.add(notation.decimal)
                break
            negative, above = negative or value < 0, above or value > _INT64.max
    return replace(evidence, fractional=frozenset(fractional), negative=negative, above_int64=above)
