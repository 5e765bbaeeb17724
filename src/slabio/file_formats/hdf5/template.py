"""Inspecting a file of a series by checking it against the one before.

The files of an archive seldom have equal headers: a ``history`` differs, or the size of a
compressed chunk. But they have the same variables, and a join needs little of each: where the
values lie, and the few attributes that say what they mean. So one full inspection leaves a
template, and of a later file only those facts are read, with HDF5's low-level calls. Its other
attributes are taken to be the template's, and its catalog is marked as abridged. A file that
differs in any other way than lengths, offsets and `MEANING_ATTRS` is inspected in full.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import h5py
from h5py import h5a, h5d, h5f, h5g, h5o, h5r

from slabio.cf.references import REFERRING_ATTRS
from slabio.engine.source import Source
from slabio.engine.storage.ranges import File
from slabio.engine.strided.layout import RawLayout
from slabio.file_formats.base import MEANING_ATTRS, Catalog
from slabio.file_formats.hdf5.access import is_live, links_of, opened_file
from slabio.file_formats.hdf5.attributes import read_attrs, values_of
from slabio.file_formats.hdf5.scales import BARE_DIMENSION, dimension_length
from slabio.file_formats.hdf5.sources import addressed
from slabio.file_formats.hdf5.storage import extent_of, storage_of
from slabio.geometry.index import Shape
from slabio.lru import LRU
from slabio.schema import Schema
from slabio.structs import dataclass, replace

_SCALES = b"DIMENSION_LIST"
_STRUCTURE = {name.encode() for name in (*REFERRING_ATTRS, "DIMENSION_LABELS")}
"""The attributes that decide which variables a catalog has, and their dimensions' names."""
_READ = _STRUCTURE | {name.encode() for name in (*MEANING_ATTRS, "NAME")}
_NOTED = _READ | {_SCALES, b"CLASS"}
_single_layout = lru_cache(maxsize=64)(RawLayout.single)


class _MismatchError(Exception):
    """The file needs a full inspection."""


def _expect(condition: object) -> None:
    if not condition:
        raise _MismatchError


def _attribute(dataset: h5d.DatasetID, name: bytes) -> Any:
    """Return an attribute's type, shape and value, in a form that can be compared."""
    if isinstance(values := values_of(h5a.open(dataset, name)), h5py.Empty):
        return values.dtype
    contents = values.tolist() if values.dtype.hasobject else values.tobytes()
    return values.dtype, values.shape, contents


class KnownDataset:
    """A dataset of the template. It has no `schema` if it is a dimension without a variable."""

    def __init__(
        self, dataset: h5d.DatasetID, schema: Schema | None, scales: Sequence[Sequence[str]]
    ) -> None:
        self.schema, self.scales = schema, scales
        self.shape, self.growing = extent_of(dataset)
        self._type, self._storage = dataset.get_type().copy(), storage_of(dataset, self.shape)
        self._properties = dataset.get_create_plist()
        self._names = _noted_attributes(dataset)
        # NAME tells a coordinate from a mere dimension, but is slow to read. A mere dimension has
        # no storage, unless parallel netCDF wrote it as >f4; type and storage are checked anyway.
        is_stored = schema is not None and self._storage.layout is not None
        read = self._names & (_READ - {b"NAME"} if is_stored and dataset.dtype != ">f4" else _READ)
        self._attributes = {name: _attribute(dataset, name) for name in read}
        self._schemas: LRU[Shape, Schema] = LRU(64)
        """Files that share a schema object also share the work of decoding it."""

    def check_scales(self, dataset: h5d.DatasetID, opened: Mapping[str, h5d.DatasetID]) -> None:
        """Raise `_MismatchError` unless another file's dataset has the same dimension scales."""
        if _SCALES in self._names:
            lists = values_of(h5a.open(dataset, _SCALES))
            found = [[h5r.dereference(ref, dataset) for ref in refs] for refs in lists]
            _expect(found == [[opened[name] for name in names] for names in self.scales])

    def schema_in(self, dataset: h5d.DatasetID, netcdf: bool) -> Schema | None:
        """Return the schema of this dataset's counterpart in another file."""
        _expect(_noted_attributes(dataset) == self._names)
        changed = {n for n, known in self._attributes.items() if _attribute(dataset, n) != known}
        _expect(changed.isdisjoint(_STRUCTURE))
        attrs, reserved, _ = read_attrs(dataset, netcdf=netcdf) if changed else ({}, {}, ())
        if self.schema is None:
            # The name of a mere dimension ends with its length.
            _expect(not changed or str(reserved.get("NAME")).startswith(BARE_DIMENSION))
            return None
        shape, growing = extent_of(dataset)
        _expect(b"NAME" not in changed and shape is not None and growing == self.growing)
        _expect(dataset.get_type().equal(self._type))
        if shape != (schema := self.schema).shape:
            schema = self._schemas.get_or_make(shape, partial(replace, schema, shape=shape))
        return replace(schema, attrs=attrs) if changed else schema

    def source_in(self, dataset: h5d.DatasetID, schema: Schema, file: File, name: str) -> Source:
        """Return the source of this dataset's counterpart in another file."""
        storage = self._storage
        if storage.layout is not None:
            _expect(dataset.get_storage_size() and (offset := dataset.get_offset()) is not None)
            storage = storage._replace(layout=_single_layout(schema.shape, storage.dtype, offset))
        else:
            properties = dataset.get_create_plist()
            # HDF5's comparison of property lists overlooks the last axis of the chunks.
            _expect(properties.equal(self._properties) and properties.get_chunk() == storage.chunks)
        if (source := addressed(dataset, storage, schema, file, name)) is None:
            raise _MismatchError
        return source


@dataclass(frozen=True, eq=False)
class Template:
    """The catalog from a full inspection, and all the facts that it depends on."""

    catalog: Catalog
    netcdf: bool
    datasets: Mapping[str, KnownDataset]
    absent: Collection[str]
    """The names under which the inspection looked for a dataset and found none."""
    listings: Mapping[str, set[bytes]]
    """The members of each group, if the inspection was of the whole file."""

    def catalog_of(self, file: File) -> Catalog | None:
        """Return the abridged catalog of another file, or None if that needs a full inspection."""
        try:
            with opened_file(file) as (h5, _):
                _expect(not is_live(h5))
                variables = self._variables(h5.id, file)
            file.check()
        except (_MismatchError, OSError, LookupError, RuntimeError, ValueError, TypeError):
            return None  # If the file is damaged, the full inspection says how.
        return replace(self.catalog, variables=variables, is_abridged=True)

    def _variables(self, root: h5f.FileID, file: File) -> dict[str, Source]:
        for group, members in self.listings.items():
            _expect(links_of(h5g.open(root, f"/{group}".encode())).keys() == members)
        _expect(not any(name.encode() in root for name in self.absent))
        opened = {name: h5o.open(root, name.encode()) for name in self.datasets}
        number = root.fileno
        _expect(all(type(d) is h5d.DatasetID and d.fileno == number for d in opened.values()))
        schemas = {}
        for name, known in self.datasets.items():
            if (schema := known.schema_in(opened[name], self.netcdf)) is not None:
                known.check_scales(opened[name], opened)
                schemas[name] = schema
        self._check_lengths(schemas, opened)
        return {
            name: self.datasets[name].source_in(opened[name], schemas[name], file, name)
            for name in self.catalog.variables
        }

    def _check_lengths(
        self, schemas: Mapping[str, Schema], opened: Mapping[str, h5d.DatasetID]
    ) -> None:
        """Check that two axes are equally long exactly if they are in the template.

        That keeps the same coordinates fitting, and no variable shorter than its dimension.
        """
        axes = {
            axis
            for name, schema in schemas.items()
            for axis in zip(schema.dims, self.datasets[name].shape, schema.shape, strict=True)
        }
        _expect(len(axes) == len({axis[:2] for axis in axes}) == len({axis[::2] for axis in axes}))
        if self.listings or not self.netcdf:
            return
        # An unlimited dimension without a coordinate is as long as the longest of its variables.
        lengths = {
            scales[0]: length
            for name, schema in schemas.items()
            if (known := self.datasets[name])
            for scales, grows, length in zip(known.scales, known.growing, schema.shape, strict=True)
            if grows and scales and scales[0] not in schemas
        }
        for scale, length in lengths.items():
            _expect(dimension_length(h5py.Dataset(opened[scale]), length) == length)


def _noted_attributes(dataset: h5d.DatasetID) -> set[bytes]:
    names: set[bytes] = set()
    h5a.iterate(dataset, names.add)
    return names & _NOTED
