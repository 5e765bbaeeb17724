"""Reading a Zarr array."""

from __future__ import annotations

import itertools
import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass

from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source
from slabio.engine.storage.ranges import Access
from slabio.engine.storage.stores import Store
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.zarr.held import HeldObjects, Objects
from slabio.file_formats.zarr.layout import Layout
from slabio.file_formats.zarr.reading import read_objects
from slabio.geometry.grid import Grid, block_of
from slabio.geometry.index import Array, Indices, Shape
from slabio.schema import Schema


@dataclass(frozen=True)
class Version:
    """Tells whether a local array is still the one whose metadata was read.

    The chunks of one that was replaced would read as missing, or as another array's.
    """

    document: str
    identity: tuple[int, int, int]

    @classmethod
    def of(cls, document: str) -> Version:
        folder, status = os.stat(os.path.dirname(document)), os.stat(document)
        return cls(document, (folder.st_ino, status.st_ino, status.st_mtime_ns))

    def check(self, shape: Shape) -> None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            now = Version.of(self.document)
            if now == self or (now.identity[0] == self.identity[0] and self._has_grown(shape)):
                return
        raise FileChangedError(
            f"{os.path.dirname(self.document)} has changed since it was opened; open it again"
        )

    def _has_grown(self, shape: Shape) -> bool:
        with open(self.document, "rb") as file:
            now = tuple(json.load(file)["shape"])
        return now != shape and all(a >= b for a, b in zip(now, shape, strict=True))


@dataclass(eq=False)
class ZarrArray(Source):
    schema: Schema
    store: Store
    keys: str
    """``keys % cell`` is the key of an object."""
    layout: Layout
    version: Version | None

    def grain(self) -> Grid:
        return Grid.regular(self.schema.shape, self.layout.codec.shape)

    def access(self) -> Access:
        return self.store.access

    def suits_tiles(self) -> bool:
        return self.store.requests is None

    def read(self, indices: Indices, out: Array) -> None:
        spans = Grid.regular(self.schema.shape, self.layout.object_shape).project(indices)
        parts = ((self.keys % block_of(part), part) for part in itertools.product(*spans))
        try:
            read_objects(self.store, self.layout, parts, math.prod(map(len, spans)), out)
        except FormatError:
            self._check_version()
            raise
        self._check_version()

    def held(self, holding: Holding) -> Source:
        # Only a request for each chunk could tell whether a remote one is still current.
        if self.version is None or not self.schema.ndim:
            return self
        objects = Objects(self.store, self.keys, self.layout, self.schema.shape)
        document = self.version.document
        return HeldObjects(self, holding, self.layout, objects, document, self._check_version)

    def _check_version(self) -> None:
        if self.version is not None:
            self.version.check(self.schema.shape)
