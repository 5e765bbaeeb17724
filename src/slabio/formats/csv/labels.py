"""Column names in a header line: written so that no reader takes them for anything but text."""

import re

from slabio.formats.csv.notation import is_number, is_text

_FORMULA = ("=", "+", "-", "@")
_BARE = re.compile(r"[^\W\d][^\x00-\x1f\",;|#=]*(?<!\s)")


def header_line(labels: list[str], sep: str) -> str:
    """Join names, with an apostrophe before any that would pass for a formula or for data.

    Quotes alone do not stop a spreadsheet from evaluating a cell; its apostrophe does.
    """
    like_data = not any(map(is_text, (label.strip() for label in labels)))
    cells = []
    for label in labels:
        bare = label.lstrip("'").strip()
        guarded = label != unguard(label) or bare.startswith(_FORMULA) or is_number(bare)
        cell = "'" + label if guarded or like_data else label
        if (sep in cell or not _BARE.fullmatch(cell)) if cell else sep == " ":
            cell = '"' + cell.replace('"', '""') + '"'
        cells.append(cell)
    return sep.join(cells) + "\n"


def unguard(cell: str) -> str:
    """Remove the apostrophe that `header_line` adds."""
    bare = cell.lstrip("'").strip()
    if cell.startswith("'") and (bare.startswith(_FORMULA) or not is_text(bare)):
        return cell[1:]
    return cell
