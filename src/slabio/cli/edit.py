"""The command ``slabio edit``."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabio.cli import output, process
from slabio.cli.arguments import parse_renames, set_once
from slabio.verbs.edit import edit

_TYPED_KEY = re.compile(r"(.+):(u?int(?:8|16|32|64)|float32|float64)")
_NUMBERS = (
    *("_FillValue", "missing_value", "scale_factor", "add_offset", "flag_values", "flag_masks"),
    *("valid_min", "valid_max", "valid_range", "actual_range"),
)
"""The attributes that CF defines as numbers. Any other is text unless it is given a type."""


def _attribute(item: str) -> tuple[str, Any]:
    """Parse ``KEY=TEXT`` or ``KEY:TYPE=1,2``."""
    key, equals, text = item.partition("=")
    if not (key and equals):
        raise ValueError(f"{item!r} is not KEY=VALUE")
    if not (typed := _TYPED_KEY.fullmatch(key)) and key not in _NUMBERS:
        return key, text
    try:
        numbers: Any = [int(n) if n.strip(" +-").isdecimal() else float(n) for n in text.split(",")]
        if typed:
            with np.errstate(all="raise"):
                key, numbers = typed[1], np.array(list(map(str, numbers))).astype(typed[2])
        elif key in ("scale_factor", "add_offset"):  # As integers they would unpack to integers.
            numbers = list(map(float, numbers))
    except (ValueError, ArithmeticError):
        kind = typed[2] if typed else "numbers"
        raise ValueError(f"{key} takes {kind}, with commas between them, not {text!r}") from None
    return key, numbers[0] if len(numbers) == 1 else numbers


def run(
    paths: Sequence[str],
    variable: str | None,
    settings: list[str],
    delete: list[str],
    rename: list[str],
    drop: list[str],
) -> int:
    attrs: dict[str, Any] = {}
    for key, value in [*map(_attribute, settings), *((key, None) for key in delete)]:
        set_once(attrs, key, value)
    names = parse_renames(rename)
    if not (attrs or names or drop):
        raise ValueError("nothing to change; pass --set, --delete, --rename or --drop")
    if variable is not None and not attrs:
        raise ValueError("--variable says whose attributes --set and --delete change; pass one")
    comm = process.ranks()
    for path in paths:
        edit(path, variable, attrs=attrs, rename=names, drop=drop, comm=comm)
        output.say(f"edited {path}")
    return 0
