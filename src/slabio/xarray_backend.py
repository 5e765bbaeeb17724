"""``xarray.open_dataset(path, engine="slabio")``: every format, lazily.

slabio supplies the stored values and xarray decodes them, so the result is what its other engines
give. xarray imports this module whenever it lists its engines, so it loads no format library.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xarray
from xarray.backends import AbstractDataStore, BackendArray, BackendEntrypoint
from xarray.backends.store import StoreBackendEntrypoint
from xarray.core import indexing

from slabio.cf.missing import implied_marker, marked
from slabio.cf.references import with_listed_coordinates
from slabio.dataset.dataset import DEFAULT_CACHE, Dataset
from slabio.dataset.indexer import Indexer
from slabio.engine.overlap import overlapped_map
from slabio.engine.readcache.holding import Holding
from slabio.engine.sizes import parse_cache
from slabio.engine.source import Source, read
from slabio.file_formats import registry
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.geometry.index import Array, simplify, whole
from slabio.loading.catalogs import open_catalog
from slabio.loading.paths import as_path, is_pattern
from slabio.loading.request import Decoding, Request, find_variable
from slabio.parallel.comm import Team
from slabio.schema import Schema, default_dims, group_of, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.decoded import cast, declared
from slabio.views.mapped import Mapped
from slabio.views.points import Points

__all__ = ["SlabioBackend"]

_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "concat_characters",
    "decode_coords",
    "use_cftime",
    "decode_timedelta",
    "drop_variables",
)
_CLAIMED_SUFFIXES = (".pfb", ".pfsb", ".pfmetadata", ".npy")
"""The extensions that this engine opens without ``engine=``: array files that xarray cannot."""
_MADE_FLOAT_BY = ("scale_factor", "add_offset", "missing_value")
_SEARCHED_BYTES = 2**20
"""Integers of up to this size are searched for unwritten cells on opening."""


class SlabioBackend(BackendEntrypoint):
    """The engine ``"slabio"``. Not collective: each process that calls it works alone.

    Besides xarray's own arguments it takes ``group``, and ``name``, ``drop``, ``sel``, ``points``,
    ``concat``, ``stack``, ``format``, and the options of a join and of the format, as `slabio.open`
    does. The ``cache`` of that function is ``chunk_cache`` here, since xarray takes that name
    itself. Each variable's ``encoding`` has its chunks and compression, as with xarray's engines.

    netCDF's unwritten cells become NaN, so integers that have any become floats. Of integers over
    1 MiB, only the first and the last cell are looked at for that. If others turn out to be
    unwritten, reading them is an error, unless ``mask_and_scale={name: True}`` asks for floats.

    Examples
    --------
    >>> import xarray as xr
    >>> slabio.save(np.ones((2, 3, 4)), "porosity.pfb")
    >>> dict(xr.open_dataset("porosity.pfb", engine="slabio", name="porosity").porosity.sizes)
    {'z': 2, 'y': 3, 'x': 4}
    """

    description = "HDF5, netCDF, Zarr, NPY, CSV, and ParFlow's files and runs, through slabio"
    open_dataset_parameters = ("filename_or_obj", *_DECODERS)
    supports_groups = True

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        try:
            path = as_path(filename_or_obj)
        except (TypeError, ValueError):
            return False
        return path.lower().endswith(_CLAIMED_SUFFIXES) and not registry.is_url(path)

    def open_dataset(
        self, filename_or_obj: Any, *, group: str | None = None, **arguments: Any
    ) -> xarray.Dataset:
        stores, decoders = _open(filename_or_obj, group, arguments, below=False)
        top = stores[""]
        if not top.variables and not top.attrs:
            stores = _open(filename_or_obj, group, arguments, below=True)[0]
        if filled := [name for name, store in stores.items() if name and store.variables]:
            raise ValueError(
                f"{top.path} has its variables in groups ({', '.join(filled[:10])}); pass group=, "
                "or use xarray.open_datatree"
            )
        return StoreBackendEntrypoint().open_dataset(top, **decoders)

    def open_groups_as_dict(
        self, filename_or_obj: Any, *, group: str | None = None, **arguments: Any
    ) -> dict[str, xarray.Dataset]:
        stores, decoders = _open(filename_or_obj, group, arguments, below=True)
        return {
            f"/{name}": StoreBackendEntrypoint().open_dataset(store, **decoders)
            for name, store in stores.items()
        }

    def open_datatree(self, filename_or_obj: Any, **arguments: Any) -> xarray.DataTree:
        tree = xarray.DataTree.from_dict(
            groups := self.open_groups_as_dict(filename_or_obj, **arguments)
        )
        tree.set_close(groups["/"].close)  # The groups share what they keep between reads.
        return tree


def _open(
    source: Any, group: str | None, arguments: Mapping[str, Any], *, below: bool
) -> tuple[dict[str, _Group], dict[str, Any]]:
    """Return `group`, and perhaps those `below`, by relative path; and xarray's own arguments."""
    options, top = dict(arguments), (group or "").strip("/")
    decoders = {key: options.pop(key) for key in _DECODERS if key in options}
    name, format = options.pop("name", None), options.pop("format", None)
    concat, stack = options.pop("concat", None), options.pop("stack", None)
    holding = Holding(parse_cache(options.pop("chunk_cache", DEFAULT_CACHE)))
    parts = None if below else [f"{top}/"]
    if isinstance(source, Dataset):
        if options or (name, format, concat, stack) != (None,) * 4:
            raise ValueError("an open dataset is read as it was opened; pass such options to open")
        request = Request.of(source._path, None, None, Decoding.ALL, None, None, None, {})
        catalog, request = source._inspected(parts), replace(request, source=source._path)
    else:
        decoding = Decoding.WHERE_NEEDED
        request = Request.of(source, name, None, decoding, concat, stack, format, options)
        catalog = open_catalog(Team(), request, follow=True, parts=parts)
    if top and top not in catalog.groups:
        catalog = catalog.including(None)
    members: dict[str, dict[str, Source]] = {"": {}}
    members |= {name: {} for name in catalog.groups if request.name is None}
    for full, variable in _chosen(catalog, request).items():
        members.setdefault(group_of(full), {})[leaf_of(full)] = variable
    inside = [name for name in sorted(members) if not top or f"{name}/".startswith(f"{top}/")]
    if not inside:
        known = ", ".join(f"/{name}" for name in sorted(members))
        raise KeyError(f"{request.label} has no group {group!r}; it has {known}")
    stores, unnamed = {}, dict[str, int]()
    for full in dict.fromkeys([top, *inside] if below else [top]):
        variables, attrs = members.get(full, {}), catalog.groups.get(full, {})
        dims, masks = _shared_dims(variables, unnamed), decoders.get("mask_and_scale")
        store = _Group(request.label, variables, dims, attrs, holding, masks)
        stores[full.removeprefix(top).strip("/")] = store
    return stores, decoders


def _chosen(catalog: Catalog, request: Request) -> Mapping[str, Source]:
    """Return all variables, or the named one and its coordinates, moved to the root group."""
    if request.name is None:
        return catalog.variables
    name, source = find_variable(catalog, request.name, request.label)
    leaf = leaf_of(name or UNNAMED)
    coords = {leaf_of(coord): catalog.variables[coord] for coord in source.schema.coords}
    return {UNNAMED if is_pattern(leaf) else leaf: source} | coords


@dataclass
class _Group(AbstractDataStore):
    """One group of a file, as a data store that xarray decodes."""

    path: str
    variables: Mapping[str, Source]
    dims: Mapping[str, list[str]]
    attrs: Mapping[str, Any]
    holding: Holding
    masks: Any
    """xarray's ``mask_and_scale``. Where it is off, the attributes are as they are stored."""

    def close(self) -> None:
        self.holding.release()

    def get_attrs(self) -> dict[str, Any]:
        return dict(self.attrs)

    def get_encoding(self) -> dict[str, Any]:
        unlimited = {dim for source in self.variables.values() for dim in source.schema.unlimited}
        return {"source": self.path, "unlimited_dims": unlimited}

    def get_variables(self) -> dict[str, xarray.Variable]:
        variables, schemas = {}, {name: source.schema for name, source in self.variables.items()}
        requests = max((s.access().requests or 1 for s in self.variables.values()), default=1)
        sources = overlapped_map(
            lambda name: _for_xarray(self.variables[name], name, self.path, self.masks),
            list(self.variables),
            requests,
        )
        for (name, stored), source in zip(self.variables.items(), sources, strict=True):
            dims, what = self.dims[name], f"{self.path}: {name}"
            encoding = {"source": self.path, **_chunking(source, dims), **_storage(stored.schema)}
            if stored.schema.implied_fill is not None:
                encoding["original_shape"] = source.schema.shape  # As xarray's netCDF engines do.
            # xarray learns of coordinates only by the attribute, and only of those in the group.
            coords = tuple(c for c in map(leaf_of, source.schema.coords) if c in schemas)
            schemas[name] = replace(source.schema, coords=coords)
            attrs = with_listed_coordinates(name, schemas).attrs
            lazy = indexing.LazilyIndexedArray(_Array(source, self.holding, what))
            variables[name] = xarray.Variable(dims, lazy, dict(attrs), encoding)
        return variables


def _shared_dims(variables: Mapping[str, Source], unnamed: dict[str, int]) -> dict[str, list[str]]:
    """Rename dimensions so that each name has one length, as xarray demands and HDF5 does not.

    `unnamed` collects the lengths of ``dim_0``, ``dim_1``, ..., which must agree in a whole tree.
    """
    named: dict[str, int] = {}

    def shared(variable: str, dim: str, n: int) -> str:
        if re.fullmatch(r"dim_\d+", dim):
            return dim if unnamed.setdefault(dim, n) == n else f"{dim}_{n}"
        return dim if named.setdefault(dim, n) == n else f"{variable}_{dim}"

    return {
        name: [shared(name, *axis) for axis in zip(s.schema.dims, s.schema.shape, strict=True)]
        for name, s in variables.items()
    }


def _chunking(source: Source, dims: list[str]) -> dict[str, Any]:
    """Return the encoding that makes ``chunks={}`` follow the stored chunks, files or tiles."""
    if source.schema.chunks is not None:
        return {"preferred_chunks": dict(zip(dims, source.schema.chunks, strict=True))}
    lengths = {dims[axis]: along for axis, along in source.file_lengths().items()}
    return {"preferred_chunks": lengths} if lengths else {}


def _storage(schema: Schema) -> dict[str, Any]:
    """Return the chunks and the codec, in the keys that xarray's own engine for the format has."""
    stored = schema.encoding
    if stored is None:
        return {}
    by_dim = dict(zip(stored.dims, stored.chunks or (), strict=False))
    chunks = stored.chunks
    if chunks is not None and stored.dims != schema.dims:  # A stack has added an axis.
        chunks = tuple(by_dim.get(dim, 1) for dim in schema.dims) if schema.has_named_dims else None
    if stored.name is None and stored.exact is not None:
        from slabio.file_formats.zarr.metadata import codecs_of

        codecs = codecs_of(stored.exact)
        if schema.dtype != stored.dtype.newbyteorder("=") or stored.dims != schema.dims:
            return {"chunks": chunks, "compressors": codecs["compressors"]}
        fill = {"fill_value": schema.fill_value} if stored.exact.version == 3 else {}
        return {"chunks": chunks or (), "shards": stored.shards, **codecs} | fill
    name = stored.compression
    found: dict[str, Any] = {
        "zlib": name in ("gzip", "lzf"),
        "szip": False,
        "zstd": name == "zstd",
        "bzip2": False,
        "blosc": False,
        "shuffle": bool(stored.shuffle),
        "complevel": 0 if name is None else 4 if stored.level is None else stored.level,
        "fletcher32": stored.checksum,
        "contiguous": chunks is None and not schema.unlimited,
        "chunksizes": chunks,
    }
    if name == "zstd":
        found["compression"] = name  # ``to_netcdf`` goes by this key alone.
    elif name == "blosc":
        compressor = "blosc_" + stored.blosc[0].removeprefix("blosc")
        found["blosc"] = {"compressor": compressor, "shuffle": stored.blosc[1]}
        found |= {"compression": compressor, "blosc_shuffle": stored.blosc[1]}
    return found


class _Array(BackendArray):
    """A lazy array that reads as a `Variable` does. Any thread or process can use it."""

    def __init__(self, source: Source, holding: Holding, what: str) -> None:
        self.shape, self.dtype = source.schema.shape, source.schema.dtype
        self._indexer = Indexer(source, holding, what)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        if not isinstance(key, indexing.VectorizedIndexer):
            return self._read(key.tuple)  # Any order and step can be read.
        if key.tuple and all(isinstance(index, np.ndarray) and index.size for index in key.tuple):
            return self._read_points(np.broadcast_arrays(*key.tuple))
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read_points(self, key: Sequence[Array]) -> Array:
        """Read as NumPy indexes by arrays of one shape, and not their outer product.

        With stations by ``isel``, the indices of y and x vary along the same dimension of the
        result, so they name points. That of time varies along a dimension of its own.
        """
        shape = key[0].shape
        key = [_unbroadcast(index) % n for index, n in zip(key, self.shape, strict=True)]
        varies = np.array([index.shape for index in key], int) > 1
        is_own = (varies @ varies.sum(axis=0)) <= 1
        paired, own = np.flatnonzero(~is_own).tolist(), np.flatnonzero(is_own).tolist()
        outer: list[Any] = [key[axis].ravel() for axis in own]
        if paired:
            cells = [c.ravel() for c in np.broadcast_arrays(*[key[axis] for axis in paired])]
            lengths = (*[self.shape[axis] for axis in own], len(cells[0]))
            schema = Schema(lengths, self.dtype, default_dims(len(lengths)))
            picked = dict(zip(paired, cells, strict=True))
            points = Points(schema, self._indexer._hold(), picked, len(own))
            values = read(points, (*map(simplify, outer), range(lengths[-1])))
        else:
            values = self._read(tuple(outer))
        # The dimensions of the result in the order in which they were read; the rest repeat.
        order = [*np.nonzero(varies[own])[1], *np.flatnonzero(varies[paired].any(axis=0))]
        values = values.reshape([shape[dim] for dim in order]).transpose(np.argsort(order))
        values = values.reshape([n if dim in order else 1 for dim, n in enumerate(shape)])
        return values if values.shape == shape else np.broadcast_to(values, shape).copy()

    def _read(self, key: tuple[Any, ...]) -> Array:
        return np.asarray(self._indexer.read(key))  # xarray makes its own mask from the attributes.


def _unbroadcast(index: Array) -> Array:
    """Shorten to one cell each dimension along which an array does not change."""
    for dim in range(index.ndim):
        if (index == (first := index.take([0], dim))).all():
            index = first
    return index


def _for_xarray(source: Source, name: str, path: str, masks: Any) -> Source:
    """Return a variable with the types and the markers of missing cells that xarray knows.

    `masks` is xarray's ``mask_and_scale``, which may be a dict by variable.
    """
    dtype, attrs, what = source.schema.dtype, source.schema.attrs, f"{path}: {name}"
    if dtype.kind in "Mm" and np.datetime_data(dtype)[0] not in ("s", "ms", "us", "ns"):
        return cast(source, np.dtype(f"{dtype.kind}8[s]"), what)
    asked = masks.get(name) if isinstance(masks, Mapping) else None
    if masks is False or asked is False or (marker := implied_marker(source.schema)) is None:
        return source
    is_float = dtype.kind == "f" or not attrs.keys().isdisjoint(_MADE_FLOAT_BY)
    if not (is_float or asked or source.schema.ndim or "units" in attrs):
        return source  # Such a scalar, like a grid mapping, exists only to hold attributes.
    if is_float or asked or _shows(source, marker):
        return declared(source)
    # With a ``_FillValue``, xarray would turn every integer variable of a netCDF file into floats.
    return Mapped(source.schema, source, partial(_refuse_unwritten, name, what, marker))


def _shows(source: Source, marker: Any) -> bool:
    """Tell whether `marker` is in a small variable, or in the first or last cell of a large one."""
    shape = source.schema.shape
    corners = [whole([1] * len(shape)), tuple(range(n - 1, n) for n in shape)]
    with suppress(OSError, ValueError):  # The user's own read will report it.
        parts = [whole(shape)] if source.schema.nbytes <= _SEARCHED_BYTES else corners
        return any((read(source, cells) == marker).any() for cells in parts)
    return False


def _refuse_unwritten(name: str, what: str, marker: Any, values: Array, out: Array) -> None:
    if marked(values, [marker]) is not None:
        raise ValueError(
            f"{what} has unwritten cells, which xarray's integers cannot show; open it with "
            f"mask_and_scale={{{name!r}: True}} for floats with NaN, or with False for {marker}"
        )
    out[...] = values
