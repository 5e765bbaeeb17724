"""Infer a file's type and decimal mark from the fields of its pieces."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabio.file_formats.csv.dialect import ReadOptions
from slabio.file_formats.csv.fields import Fields, Offsets
from slabio.file_formats.csv.notation import COMMA, POINT, Notation, is_number
from slabio.file_formats.csv.parse import Fault, bulk_values, field_fault

_INT64, _UINT64 = np.iinfo(np.int64), np.iinfo(np.uint64)
_GLANCED_FIELDS, _CONSULTED_FIELDS = 16, 4096


@dataclass(frozen=True)
class Evidence:
    """What one piece shows about the number format. The sum over all pieces decides the file's."""

    fractional: frozenset[str] = frozenset()
    """The decimal marks under which some field is not an integer of 64 bits."""
    negative: bool = False
    above_int64: bool = False
    decimal: str | None = None
    """The decimal mark of the first field that is a number with only one of the two marks."""
    grouped: bool = False
    """Whether some field surely has a point or comma between thousands."""
    doubt: Fault | None = None
    """An ambiguous field such as `1,234`, if no other shows the mark. Addition drops it."""
    rounded: tuple[Fault, ...] = ()
    """For each column that has one, an integer that float64 would round."""

    def __add__(self, later: "Evidence") -> "Evidence":
        return Evidence(
            self.fractional | later.fractional,
            self.negative or later.negative,
            self.above_int64 or later.above_int64,
            self.decimal or later.decimal,
            self.grouped or later.grouped,
            rounded=self.rounded or later.rounded,
        )

    def is_final(self, options: ReadOptions) -> bool:
        """Tell whether the decimal mark and the type are certain, whatever follows in the file."""
        return (options.decimal or self.decimal) in self.fractional

    def notation(self, options: ReadOptions, sep: str) -> Notation:
        """Return the number format. Without `decimal=`, it refuses `1.234` beside `2,5`."""
        decimal = options.decimal or self.decimal
        # Where commas separate fields, only a spreadsheet's thousands put them in quotes.
        grouped = bool(options.decimal) or self.grouped or (decimal, sep) == (".", ",")
        return Notation(decimal or ".", grouped, options.missing)

    def dtype(self, decimal: str) -> np.dtype[Any]:
        """Return the type that holds every field."""
        if decimal in self.fractional or (self.negative and self.above_int64):
            return np.dtype(np.float64)
        return np.dtype(np.uint64 if self.above_int64 else np.int64)


def examine(fields: Fields, table: Offsets, sep: str) -> Evidence:
    """Gather the evidence of the fields that `table` indexes."""
    chosen = table.ravel()
    if not len(chosen):
        return Evidence()
    commas, points = (chosen[fields.holding(mark)[chosen]] for mark in ",.")
    # Where semicolons separate, `1.200` beside bare integers may well be a thousand.
    points_are_decimal = not len(commas) and (
        sep != ";" or len(points) >= int(fields.holding("0", 10)[chosen].sum())
    )
    evidence = _examine_marks(fields, commas, points, points_are_decimal)
    # One fraction settles the type, and saves parsing the rest.
    found = _examine_values(fields, np.concatenate((commas[:1], points[:1])), evidence)
    if found.decimal in found.fractional:
        return replace(found, fractional=frozenset(".,"))
    values, unusual = bulk_values(fields, chosen, ".", np.dtype(np.int64))
    return _examine_values(
        fields, chosen[unusual], replace(evidence, negative=bool((values < 0).any()))
    )


def find_rounded(fields: Fields, table: Offsets) -> tuple[Fault, ...]:
    """Return the first integer of each column that float64 does not hold exactly."""
    is_long = fields.ends - fields.starts >= len(str(2**53))
    candidates = (is_long & ~fields.holding(".") & ~fields.holding(","))[table]
    found = []
    for column in np.flatnonzero(candidates.any(axis=0)):
        for field in table[candidates[:, column], column].tolist():
            value = POINT.value(text := fields.text(field))
            if isinstance(value, int) and float(str(value)) != value:
                found.append(Fault.at(fields, field, text))
                break
    return tuple(found)


def _examine_marks(
    fields: Fields, commas: Offsets, points: Offsets, points_are_decimal: bool
) -> Evidence:
    """Find the decimal mark from the fields that contain `commas` and `points`."""
    marked = np.union1d(commas[:_CONSULTED_FIELDS], points[:_CONSULTED_FIELDS])
    proofs = _proofs(fields, marked[:_GLANCED_FIELDS] if points_are_decimal else marked)
    if proof := next(proofs, None):
        decimal, grouped = proof
        other = points if decimal == "," else commas
        grouped = grouped or (decimal, True) in _proofs(fields, other[:_CONSULTED_FIELDS])
        return Evidence(decimal=decimal, grouped=grouped)
    if points_are_decimal:
        return Evidence(decimal="." if len(points) else None)
    for field in np.concatenate((commas[:_CONSULTED_FIELDS], points[:_CONSULTED_FIELDS])):
        if is_number(fields.text(field)):
            return Evidence(doubt=field_fault(fields, int(field), POINT))
    return Evidence()


def _proofs(fields: Fields, marked: Offsets) -> Iterator[tuple[str, bool]]:
    """Yield the decimal mark of each field that allows only one, and whether it has the other."""
    for field in marked:
        text = fields.text(field)
        with_point, with_comma = POINT.value(text), COMMA.value(text)
        if (with_point is None) != (with_comma is None):
            yield (".", "," in text) if with_comma is None else (",", "." in text)


def _examine_values(fields: Fields, chosen: Offsets, evidence: Evidence) -> Evidence:
    """Add to the evidence whether the `chosen` fields are integers, and their range."""
    fractional, negative, above = set(), evidence.negative, False
    for notation in (POINT, COMMA):
        for field in chosen:
            value = notation.value(fields.text(field))
            if not isinstance(value, int) or not _INT64.min <= value <= _UINT64.max:
                fractional.add(notation.decimal)
                break
            negative, above = negative or value < 0, above or value > _INT64.max
    return replace(evidence, fractional=frozenset(fractional), negative=negative, above_int64=above)
