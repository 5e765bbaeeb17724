"""Quote column names and labels, so that no reader takes them for anything but text."""

import re

from slabio.file_formats.csv.notation import is_error, is_number, is_text

# The prefixes that a spreadsheet acts on: those of formulas, and Excel's ``sep=`` line.
_ACTIVE = ("=", "+", "-", "@", "sep=")
_BARE = re.compile(r"[^\W\d][^\x00-\x1f\",;|#=]*(?<!\s)")


def header_line(labels: list[str], sep: str) -> str:
    """Join names into a header line that no reader mistakes for a row of data."""
    all_missing = not any(is_text(label.strip()) for label in labels)
    return sep.join(text_field(label, sep, guard=all_missing) for label in labels) + "\n"


def text_field(text: str, sep: str, *, guard: bool = False) -> str:
    """Quote text where needed, with an apostrophe before what looks like a formula or a number.

    Quotes alone do not stop a spreadsheet from evaluating a field; its apostrophe does.
    """
    field = "'" + text if guard or _is_misleading(text) or text != unguard(text) else text
    is_bare = sep not in field and _BARE.fullmatch(field)
    return field if is_bare else '"' + field.replace('"', '""') + '"'


def as_text(label: object) -> str:
    """Return a label of any type as a string."""
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def unguard(field: str) -> str:
    """Remove the apostrophe that `text_field` adds."""
    bare = field.lstrip("'")
    guarded = field != bare and (_is_misleading(bare) or not is_text(bare.strip()))
    return field[1:] if guarded else field


def _is_misleading(label: str) -> bool:
    label = label.strip()
    return label.lower().startswith(_ACTIVE) or is_number(label) or is_error(label)
