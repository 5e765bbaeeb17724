"""Reading on in a file that has grown since it was inspected.

A source's offsets are good for one version of its file, and a running simulation makes a new one
with every step. A read that meets a new version inspects the file again, and goes on if the file
has only been appended to. It then works a tile at a time, under a shared lock that holds off the
next commit. So it gets through however fast the file grows, and the writer never waits long.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from slabio.cf.casts import ROUNDING_RECORDS
from slabio.engine.commit import lineage
from slabio.engine.commit.recovery import HiddenFolder, settled
from slabio.engine.source import MemorySource, Source, View, tiles
from slabio.engine.storage.files import FileVersion, file_changed
from slabio.errors import FileChangedError
from slabio.file_formats.base import MEANING_ATTRS, Catalog
from slabio.geometry.grid import Grid
from slabio.geometry.index import Array, Box, Indices, cells_of, compose, view, whole
from slabio.loading.request import Parts
from slabio.parallel.scratch import Scratch
from slabio.schema import Schema
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.engine.readcache.holding import Holding

_TILE_BYTES = 32 * 2**20
_FIXED_ATTRS = set(MEANING_ATTRS) - {"actual_range", *ROUNDING_RECORDS}
"""The attributes that an append leaves as they are."""
_open_files: weakref.WeakValueDictionary[int, _GrowingFile] = weakref.WeakValueDictionary()


def is_open_here(path: str) -> bool:
    """Tell whether some lazy variable of this process reads the local file at `path`."""
    for reference in _open_files.valuerefs():
        with suppress(OSError):
            if (file := reference()) is not None and os.path.samefile(file.path, path):
                return True
    return False


def followed(
    catalog: Catalog, path: str, version: FileVersion, inspect: Callable[[Parts], Catalog]
) -> Catalog:
    """Return the catalog of a local file, with variables that stay readable while it grows.

    `inspect` makes a catalog of the file as it is then. It must be picklable.
    """
    parts = catalog.more and list(catalog.variables)
    file = _GrowingFile(path, version, _growing_cells(catalog), inspect, parts)
    _open_files[id(file)] = file
    variables = {
        name: source
        if isinstance(source, MemorySource)
        else Following(source.schema, source, file, name)
        for name, source in catalog.variables.items()
    }
    more = catalog.more and partial(file.further, catalog.more)
    return replace(catalog, variables=variables, more=more)


@dataclass(frozen=True)
class _GrowingFile:
    """A file as it was opened, with what tells whether the one at `path` continues it."""

    path: str
    version: FileVersion
    cells: int | None
    """The size of those variables among `parts` that can grow; None if there are none."""
    inspect: Callable[[Parts], Catalog]
    parts: Parts

    def now(self) -> Catalog:
        """Inspect the parts again, or raise unless the file has only been appended to."""
        is_written = HiddenFolder(self.path).is_written
        verdict = lineage.was_only_appended_to(self.path, self.version, is_written)
        if verdict or (verdict is None and self.cells is not None):
            catalog = self.inspect(self.parts)
            # Another program's appends leave no mark, but they make some variable longer.
            if verdict or (_growing_cells(catalog) or 0) > (self.cells or 0):
                return catalog
        raise file_changed(self.path)

    def further(self, more: Callable[[Parts], Catalog], parts: Parts) -> Catalog:
        """Inspect further parts: by `more`, unless the file has grown since it was opened."""

        def look() -> Catalog:
            if (version := FileVersion.of(self.path)) == self.version:
                found = more(parts)
            else:
                # The former lengths of these variables are unknown, so the file's size must tell.
                cells = 0 if version.size > self.version.size else None
                found = replace(self, cells=cells, parts=parts).now()
            return followed(found, self.path, version, self.inspect)

        return settled(self.path, look)


@dataclass(eq=False)
class Following(View):
    """The cells that a variable had when it was opened, from the file as it is now."""

    schema: Schema
    base: Source
    """The variable in the last version of the file that a read has met. It may be longer."""
    file: _GrowingFile
    name: str
    holding: Holding | None = None

    def read(self, indices: Indices, out: Array) -> None:
        try:
            return self.base.read(indices, out)
        except FileChangedError:
            if FileVersion.of(self.file.path) == self.file.version:
                raise  # What has changed is another file, to which this one links.
        for box in tiles(self, indices, _TILE_BYTES).boxes():
            cells = tuple(map(compose, indices, cells_of(box)))
            self.base = settled(self.file.path, partial(self._read_anew, cells, view(out, box)))

    def deal(
        self, box: Box, parts: Sequence[tuple[Box, Array | None]], scratch: Scratch
    ) -> list[Array]:
        try:
            return self.base.deal(box, parts, scratch)
        except FileChangedError:
            return super().deal(box, parts, scratch)

    def grain(self) -> Grid:
        grain = self.base.grain()
        return grain if grain.shape == self.schema.shape else grain.within(whole(self.schema.shape))

    def located(self, indices: Indices) -> Source:
        try:
            return super().located(indices)
        except FileChangedError:
            return self  # Each read will inspect the file for itself.

    def held(self, holding: Holding) -> Source:
        return replace(self, base=self.base.held(holding), holding=holding)

    def pick(self, key: Any, stacked: bool, out: Array | None) -> Array | None:
        base = self.base
        try:
            # In a longer variable, an open slice or a negative index would mean other cells.
            return base.pick(key, stacked, out) if base.schema.shape == self.schema.shape else None
        except FileChangedError:
            return None

    def _read_anew(self, indices: Indices, out: Array) -> Source:
        source = self.file.now().variables.get(self.name)
        if source is None or not _continues(self.base.schema, self.schema.shape, source.schema):
            raise file_changed(self.file.path)
        source.read(indices, out)
        return source if self.holding is None else source.held(self.holding)


def _growing_cells(catalog: Catalog) -> int | None:
    """Count the cells of the variables that have an unlimited dimension, if there are any."""
    schemas = [source.schema for source in catalog.variables.values() if source.schema.unlimited]
    return sum(math.prod(schema.shape) for schema in schemas) if schemas else None


def _continues(old: Schema, shape: tuple[int, ...], new: Schema) -> bool:
    """Whether `new` has the cells of `shape`, and they mean what they meant in `old`."""
    from slabio.views.closeness import same_value  # Only a file that has grown needs it.

    return (
        (old.dtype, old.ndim) == (new.dtype, new.ndim)
        and all(before <= after for before, after in zip(shape, new.shape, strict=True))
        and all(same_value(old.attrs.get(key), new.attrs.get(key)) for key in _FIXED_ATTRS)
    )
