"""Keeping CF attributes true when the variables that they name are renamed or dropped."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from slabio.cf.references import REFERRING_ATTRS, TERMS, places_of, resolve
from slabio.schema import Attrs, group_of, leaf_of


def with_new_names(
    attrs: Attrs, owner: str, names: Mapping[str, str | None], exists: Collection[str]
) -> Attrs:
    """Return the attributes of the variable `owner` after the changes `names`.

    `names` maps old full names to new ones, or to None for a variable that is dropped. `exists`
    has all old full names. An attribute that is left with no name is removed.

    >>> attrs = {"coordinates": "lat h", "cell_methods": "lat: mean", "bounds": "b"}
    >>> with_new_names(attrs, "t", {"lat": "y", "b": None}, {"t", "lat", "h", "b"})
    {'coordinates': 'y h', 'cell_methods': 'y: mean'}
    """
    home = names.get(owner) or owner

    def new_name(reference: str) -> str | None:
        old = resolve(reference, owner, exists)
        if old is None or (old not in names and group_of(home) == group_of(owner)):
            return reference
        if (new := names.get(old, old)) is None:
            return None
        return leaf_of(new) if new in places_of(leaf_of(new), home) else f"/{new}"

    def rewritten(key: str, text: str) -> str:
        if key == "cell_methods":
            return re.sub(r"([^\s:()]+):", lambda m: f"{new_name(m[1]) or m[1]}:", text)
        words, is_orphan = list[str](), False
        for word in (old := text.replace(":", ": ").split()):
            if word.endswith(":"):
                # In ``grid_mapping``, it is a variable, which the coordinates after it belong to.
                label = word[:-1] if key in TERMS else new_name(word[:-1])
                is_orphan = label is None
                words += [f"{label}:"] * (not is_orphan)
            elif not is_orphan and (new := new_name(word)) is not None:
                words.append(new)
            elif key in TERMS:
                del words[-1:]
        return text if words == old else " ".join(words)

    result = dict(attrs)
    for key in (*REFERRING_ATTRS, "cell_methods"):
        if isinstance(text := attrs.get(key), str) and text:
            result[key] = rewritten(key, text)
            if not result[key]:
                del result[key]
    return result
