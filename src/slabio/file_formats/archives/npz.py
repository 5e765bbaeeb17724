"""NumPy's ``.npz``: a zip file with one NPY member for each array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabio.engine.source import Source
from slabio.engine.storage.inflated import Inflated
from slabio.engine.storage.ranges import File, RequestReader
from slabio.engine.storage.zips import Archive
from slabio.engine.strided.source import RawSource
from slabio.engine.threads import run
from slabio.file_formats import npy
from slabio.file_formats.base import Catalog
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch

_SUFFIX = ".npy"


def inspect(file: File, wanted: str | None, limit: int) -> Catalog:
    archive = Archive.of(file, limit)
    names = [key.removesuffix(_SUFFIX) for key in archive.members if key.endswith(_SUFFIX)]
    names = [wanted] if wanted is not None and wanted in names else names
    sources: dict[str, Source] = {}
    pickled: dict[str, npy.PickledError] = {}

    def describe(name: str, _: Scratch) -> None:
        member = archive.member(key := name + _SUFFIX)
        try:
            head = _Head(archive, key, member) if isinstance(member, Inflated) else member
            (source,) = npy.FORMAT.inspect_file(head, None, {}).variables.values()
        except npy.PickledError as error:
            pickled[name] = error
        else:
            assert isinstance(source, RawSource)
            sources[name] = replace(source, file=member)

    run(describe, names, workers=archive.requests or 1)
    if pickled and not sources:
        raise pickled[names[0]]
    variables = {name: sources[name] for name in names if name in sources}
    warnings = tuple(f"{name!r} is left out: {pickled[name]}" for name in names if name in pickled)
    return Catalog(variables, {"": {}}, warnings=warnings)


class _Head(RequestReader):
    """A compressed member as a file and its own reader, which inflates only as far as it reads."""

    def __init__(self, archive: Archive, key: str, member: File) -> None:
        self._archive, self._key = archive, key
        self.path, self.size, self.version = member.path, member.size, member.version

    def check(self) -> None:
        self._archive.file.check()

    def open(self) -> _Head:
        return self

    def request(self, ranges: Sequence[tuple[int, int]]) -> list[Array]:
        head = self._archive.head(self._key, max(stop for _, stop in ranges))
        return [np.frombuffer(head[start:stop], np.uint8) for start, stop in ranges]
