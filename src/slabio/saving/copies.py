"""What a copy keeps of its source: the storage of each variable, and within a format all the rest.

`as_copy` marks the items of a conversion, and gives the format's writer an `Origin` to take the
file's structure from. `with_storage` lays a save's options over a variable's `Encoding`, so that
each changes only what it names.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.cf.missing import default_fill
from slabio.engine.source import Source, View
from slabio.engine.storage.files import is_file
from slabio.file_formats import registry
from slabio.file_formats.base import Catalog, Format, Origin
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape
from slabio.saving.inputs import Item, Payload
from slabio.saving.options import Settings
from slabio.schema import Encoding, Schema, default_dims, native
from slabio.structs import replace

_TINY_CHUNK = 2**12
_MOST_SHRINKING = 64
"""A selection that leaves less than one part in so many of a chunk, and a tiny one, rechunks."""


def format_of_copy(catalog: Catalog, reader: Format, writer: Format) -> Format | None:
    """Return the format that writes the copy if it is the source's own, and else None."""
    if catalog.file is None:
        return writer if reader.name == writer.name == "zarr" else None
    is_netcdf = catalog.is_netcdf4 or catalog.version is not None
    own = registry.by_name("netcdf" if is_netcdf else "hdf5")
    if writer.name == reader.name:
        return own if is_netcdf else writer
    return writer if writer.name == own.name else None


def as_copy(
    payload: Payload,
    settings: Settings,
    catalog: Catalog,
    own: Format | None,
    *,
    is_whole: bool,
) -> tuple[Payload, Settings]:
    """Return the payload and settings of a conversion that keeps what the target can hold.

    `own` is the result of `format_of_copy`.
    """
    items = {name: replace(item, keeps_storage=True) for name, item in payload.items.items()}
    payload = replace(payload, items=items)
    settings = _with_level_of_own_codec(settings, items)
    if own is None:
        return payload, settings
    for name, item in payload.items.items():
        if _is_verbatim(item, settings.of(name, item), own):
            item = replace(item, is_verbatim=True)
        if (
            item.schema.coords
            and _has_own_axes(item)
            and all(_has_own_axes(items[c]) for c in item.schema.coords)
        ):
            assert isinstance(item.data, Source)
            item = item.with_attrs(item.data.schema.attrs)  # It lists no further coordinates.
        items[name] = item
    verbatim = frozenset(name for name, item in items.items() if item.is_verbatim)
    # Only a format's own sources have a file; the views and joins above them have none.
    files = {name: getattr(items[name].data, "file", None) for name in verbatim}
    untouched = {name: file for name, file in files.items() if file and settings.append is None}
    firsts = {name: _first_file(item.data) for name, item in items.items()}
    homes = {name: file for name, file in firsts.items() if file not in (None, catalog.file)}
    unreadable = frozenset(catalog.unreadable)
    origin = Origin(catalog.file, catalog.version, is_whole, unreadable, verbatim, untouched, homes)
    payload = replace(payload, origin=origin)
    version = catalog.version if own.name == "netcdf" and not is_update(settings) else None
    if version and (variant := _classic_variant(payload, settings, version)):
        settings = replace(settings, options={"netcdf_format": variant, **settings.options})
    return payload, replace(settings, format=own.name)


def _first_file(source: Any) -> Any:
    """Return the first file below the views and joins of a source, if it has one."""
    if parts := getattr(source, "parts", None):
        return _first_file(parts[0].source)
    return _first_file(source.base) if isinstance(source, View) else getattr(source, "file", None)


def as_stored(item: Item, own: Settings) -> Schema:
    """Return the item's schema with the type that its settings ask for."""
    dtype = own.pack.dtype if own.pack else own.dtype
    return item.schema if dtype is None else replace(item.schema, dtype=dtype)


def is_update(settings: Settings) -> bool:
    """Tell whether a conversion goes into a single file that is there already, and stays."""
    return settings.updates and is_file(settings.path)


def _has_own_axes(item: Item) -> bool:
    return (encoding := item.schema.encoding) is not None and encoding.dims == item.schema.dims


def _is_verbatim(item: Item, settings: Settings, format: Format) -> bool:
    """Tell whether the stored values and their markers are to stay as they are in the source."""
    schema = item.schema
    if schema.encoding is None or schema.is_decoded or settings.rounding or settings.pack:
        return False
    implied = default_fill(schema.dtype) if format.has_netcdf_types else None
    return bool(
        schema.dtype == native(schema.encoding.dtype.base)
        and (settings.dtype is None or settings.dtype == schema.dtype)
        and settings.fill_value is None
        and schema.implied_fill == implied
    )


def _with_level_of_own_codec(settings: Settings, items: Mapping[str, Item]) -> Settings:
    """Make a ``level=`` without ``compression=`` that of each compressed variable's own codec."""
    variables = dict(settings.variables or {})
    if settings.level is None and not variables:
        return settings
    for name, item in items.items():
        own, codec = settings.of(name, item), item.schema.encoding
        is_compressed = codec is not None and codec.compression in ("gzip", "zstd", "blosc")
        if codec and is_compressed and own.level is not None and own.compression is None:
            codec_options = {"compression": codec.compression, "level": own.level}
            variables[name] = {**settings.own(name), **codec_options}
    if variables == (settings.variables or {}):
        return settings
    level = None if settings.compression is None else settings.level
    return replace(settings, variables=variables, level=level)


def _classic_variant(payload: Payload, settings: Settings, version: int) -> str | None:
    """Return the source's classic variant or a later one; None if only netCDF-4 will do."""
    from slabio.file_formats.netcdf.model import ClassicModel

    owns = {name: settings.of(name, item) for name, item in payload.items.items()}
    for own in (settings, *owns.values()):
        has_filter = own.options.get("shuffle") or own.options.get("fletcher32")
        if own.chunks is not None or own.compression not in (None, "none") or has_filter:
            return None
    growing, schemas = settings.unlimited, [item.schema for item in payload.items.values()]
    for schema in schemas:
        growing |= {d for d, n in zip(schema.dims, schema.shape, strict=True) if not n}
        growing |= schema.unlimited & set(schema.dims)
    if len(growing) > 1 or any(growing & set(schema.dims[1:]) for schema in schemas):
        return None
    nbytes = sum(schema.nbytes for schema in schemas if not schema.unlimited)
    least = max(version, 1 if nbytes < 2**31 - 2**24 else 2)
    is_huge = any(s.nbytes >= 2**32 - 4 and not s.unlimited for s in schemas[:-1])
    for candidate in (5,) if is_huge else dict.fromkeys((least, 5)):
        model = ClassicModel("", candidate, "")
        try:
            for name, item in payload.items.items():
                model.check_variable(name, as_stored(item, owns[name]), item.is_label)
            model.stored_attrs(payload.groups.get("", {}), "")
        except (TypeError, ValueError):
            continue
        return f"cdf{candidate}"
    return None


def with_storage(
    schema: Schema, item: Item, call: Settings, own: Settings, format: Format, *, inherits: bool
) -> Schema:
    """Return a new variable's schema with its chunks and its codec.

    `own` are the variable's settings and `call` those of the whole save. What neither names follows
    the source's encoding if the variable `inherits` it, and else the format's defaults.
    """
    encoding, asked, level = schema.encoding, own.compression, own.level
    if encoding is None or not inherits:
        chunks, codec = _chunks(schema, own, None), asked or format.default_compression
        bare = encoding if item.is_verbatim else None
        return replace(schema, chunks=chunks, compression=codec, level=level, encoding=bare)
    if asked is None and call.compression == "none":
        asked = "none"  # Other codecs of the call pass over small coordinates.
    compression = encoding.compression
    if not (compression is None or compression in format.compressions or item.is_verbatim):
        compression, encoding = "gzip", encoding._replace(keeps_codec=False)
    is_same = asked is None or asked == compression == item.schema.compression
    if not is_same or level not in (None, encoding.level):
        was_compressed = compression not in (None, "none")
        shuffle = encoding.shuffle if was_compressed and asked not in ("none", "blosc") else None
        encoding = encoding._replace(keeps_codec=False, shuffle=shuffle)
    if asked is not None and format.shuffles_in_blosc:
        encoding = encoding._replace(shuffle=None)  # Blosc would take the place of the named codec.
    inherited, shards = (
        _carried(encoding, n, schema, item) for n in (encoding.chunks, encoding.shards)
    )
    return replace(
        schema,
        chunks=_chunks(schema, own, inherited),
        compression=asked or compression or format.default_compression,
        level=encoding.level if is_same and level is None else level,
        encoding=encoding._replace(chunks=inherited, shards=shards),
    )


def _carried(encoding: Encoding, lengths: Shape | None, schema: Schema, item: Item) -> Shape | None:
    """Return the source's chunk or shard `lengths` for the axes that the variable has now."""
    if lengths is None or not schema.ndim:
        return None
    if schema.dims == encoding.dims and item.schema.chunks is not None:
        return lengths  # Neither a selection nor a join has come between.
    data = item.data
    has_grain = isinstance(data, Source) and data.schema.shape == schema.shape
    block = data.grain().largest_block if isinstance(data, Source) and has_grain else schema.shape
    by_dim = dict(zip(encoding.dims, lengths, strict=True))
    is_unnamed = encoding.dims == default_dims(len(lengths))
    if len(lengths) == schema.ndim and (is_unnamed or schema.dims == encoding.dims):
        block = lengths
    elif not is_unnamed and len(by_dim) == len(lengths):
        block = tuple(map(by_dim.get, schema.dims, block))
    carried = tuple(
        max(int(c if dim in schema.unlimited else min(c, n)), 1)
        for c, n, dim in zip(block, schema.shape, schema.dims, strict=True)
    )
    cells = math.prod(carried)
    is_tiny = cells * schema.dtype.itemsize < _TINY_CHUNK
    if is_tiny and cells * _MOST_SHRINKING < math.prod(lengths):
        return _default_chunks(schema) if lengths is encoding.chunks else None
    return carried


def _default_chunks(schema: Schema) -> Shape:
    growing = [dim in schema.unlimited for dim in schema.dims]
    return default_chunks(schema.shape, schema.dtype.itemsize, growing, 2**20)


def _chunks(schema: Schema, settings: Settings, inherited: Shape | None) -> Shape | None:
    """Return the chunk shape that ``chunks=`` asks for, over the `inherited` one.

    -1 and None stand for a whole axis.
    """
    asked: Any = settings.chunks
    if asked is None or not schema.ndim:
        return inherited
    if asked is True:
        return _default_chunks(schema)
    if isinstance(asked, Mapping):
        asked = list(map(asked.get, schema.dims, inherited or [None] * schema.ndim))
    elif not isinstance(asked, tuple | list):
        asked = [asked] * schema.ndim
    if len(asked) != schema.ndim:
        return inherited
    if not all(
        c is None
        or (isinstance(c, int | np.integer) and not isinstance(c, bool) and (c > 0 or c == -1))
        for c in asked
    ):
        raise ValueError(f"{settings.path}: chunks takes positive lengths, not {settings.chunks!r}")
    return tuple(
        max(n, 1) if c in (None, -1) else int(c) for c, n in zip(asked, schema.shape, strict=True)
    )
