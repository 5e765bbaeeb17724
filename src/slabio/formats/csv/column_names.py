"""Column names in a header line: written so that no reader takes them for anything but text."""

import re

from slabio.formats.csv.notation import is_error, is_number, is_text

# What starts a formula, and the line that tells Excel the separator.
_ACTIVE = ("=", "+", "-", "@", "sep=")
_BARE = re.compile(r"[^\W\d][^\x00-\x1f\",;|#=]*(?<!\s)")


def header_line(labels: list[str], sep: str) -> str:
    """Join names, with an apostrophe before any that would pass for a formula or for data.

    Quotes alone do not stop a spreadsheet from evaluating a field; its apostrophe does.
    """
    all_missing = not any(is_text(label.strip()) for label in labels)
    fields = []
    for label in labels:
        guarded = all_missing or _is_misleading(label) or label != unguard(label)
        field = "'" + label if guarded else label
        if sep in field or not _BARE.fullmatch(field):
            field = '"' + field.replace('"', '""') + '"'
        fields.append(field)
    return sep.join(fields) + "\n"


def unguard(field: str) -> str:
    """Remove the apostrophe that `header_line` adds."""
    bare = field.lstrip("'")
    guarded = field != bare and (_is_misleading(bare) or not is_text(bare.strip()))
    return field[1:] if guarded else field


def _is_misleading(label: str) -> bool:
    label = label.strip()
    return label.lower().startswith(_ACTIVE) or is_number(label) or is_error(label)
