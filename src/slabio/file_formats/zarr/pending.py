"""Completing an append to an object store that was killed between two of its documents.

A bucket takes one object at a time, so a kill can leave some arrays longer than others. An append
therefore first notes all its documents in one object, and removes that last. Its chunks are in
place by then, so the next append to find the note can finish the commit.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import partial

from slabio.engine.storage.remote import Remote
from slabio.file_formats.zarr.nodes import Json, encoded, read_document, together

NOTE, WORK = ".slabio.append", ".slabio-"
"""The name of the note in a store, and the start of the names of its work folders."""
_SUMMARY = "consolidated_metadata"


def note_of(documents: Mapping[str, Json], work: str) -> Json:
    """Return the note of a commit. `work` is its folder of temporary objects."""
    return {"documents": dict(documents), "work": work}


def complete(store: Remote, key: str, note: Json) -> None:
    """Finish the commit that the note at `key` describes, if it had begun, and remove the note.

    Arrays that have been changed in any other way than by that commit are left as they are.
    """
    documents: dict[str, Json] = note["documents"]
    reads = [partial(read_document, store, name) for name in documents]
    found = dict(zip(documents, together(store, reads), strict=True))
    arrays = {name: new for name, new in documents.items() if "shape" in new}
    written = {name for name, new in arrays.items() if found[name] == new}
    due = {name for name, new in arrays.items() if _grows(found[name], new)} - written
    for name in due if written else ():
        store.put(name, encoded(arrays[name]))
    if written and written | due == arrays.keys():
        for name, new in documents.items():
            if _SUMMARY in new and (group := found[name]) is not None:
                store.put(name, encoded(group | {_SUMMARY: new[_SUMMARY]}))
            elif name.endswith(".zmetadata"):
                store.put(name, encoded(new))
    # The work folder stays if a new array has no document: it tells whose its chunks are.
    is_work = note["work"].startswith(key.removesuffix(NOTE) + WORK)
    if is_work and all(found[name] is not None for name in arrays):
        store.remove_all([name for name, _ in store.objects(note["work"])])
    store.remove_all([key])


def _grows(old: Json | None, new: Json) -> bool:
    """Tell whether two documents of an array differ only in that the second is longer."""
    if old is None or old | {"shape": new["shape"]} != new:
        return False
    return all(map(operator.le, old["shape"], new["shape"]))
