"""Column names in a header line: written so that no reader takes them for anything but text."""

import re

from slabio.formats.csv.notation import is_error, is_number, is_text

# What starts a formula, and the line that tells Excel the separator.
_ACTIVE = ("=", "+", "-", "@", "sep=")
_BARE = re.compile(r"[^\W\d][^\x00-\x1f\",;|#=]*(?<!\s)")


def header_line(labels: list[str], sep: str) -> str:
    """Join names, with an apostrophe before any that would pass for a formula or for data.

    Quotes alone do not stop a spreadsheet from evaluating a cell; its apostrophe does.
    """
    all_missing = not any(is_text(label.strip()) for label in labels)
    cells = []
    for label in labels:
        guarded = all_missing or _is_misleading(label) or label != unguard(label)
        cell = "'" + label if guarded else label
        if (sep in cell or not _BARE.fullmatch(cell)) if cell else sep == " ":
            cell = '"' + cell.replace('"', '""') + '"'
        cells.append(cell)
    return sep.join(cells) + "\n"


def unguard(cell: str) -> str:
    """Remove the apostrophe that `header_line` adds."""
    bare = cell.lstrip("'")
    guarded = cell != bare and (_is_misleading(bare) or not is_text(bare.strip()))
    return cell[1:] if guarded else cell


def _is_misleading(label: str) -> bool:
    label = label.strip()
    return label.lower().startswith(_ACTIVE) or is_number(label) or is_error(label)
