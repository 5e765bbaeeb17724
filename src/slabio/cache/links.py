"""The HDF5 link under which a named value is stored, since not every name is a valid link."""

import re
from collections.abc import Iterable

from slabio.cache.records import Key

SEPARATOR = "!d$_$d!"
"""What GEMSEO puts between the output and the input in the name of a Jacobian block."""
_UNSAFE = re.compile(r"[/\0!\ud800-\udfff]|^\.$")


def plain_link(key: Key) -> str:
    """Return the link that GEMSEO would use."""
    return key if isinstance(key, str) else SEPARATOR.join(key)


def new_links(keys: Iterable[Key], existing: Iterable[str] = ()) -> list[str]:
    """Return a valid link for each key, different from the others and from the `existing` ones."""
    taken = {link.partition("/")[0] for link in existing}
    links = []
    for key in keys:
        link = plain_link(key)
        if _needs_escape(key, link):
            link = SEPARATOR.join(map(_escaped, [key] if isinstance(key, str) else key))
        while not link or link in taken:
            link += "_"
        taken.add(link)
        links.append(link)
    return links


def _needs_escape(key: Key, link: str) -> bool:
    if isinstance(key, tuple) and tuple(link.split(SEPARATOR)) != key:
        return True
    return _UNSAFE.search(link.replace("!", "_")) is not None


def _escaped(name: str) -> str:
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
