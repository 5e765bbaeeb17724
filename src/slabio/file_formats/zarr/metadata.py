"""Interpreting the metadata of an array, with zarr-python and by xarray's conventions."""

from __future__ import annotations

import base64
import functools
import json
import math
import struct
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec
from zarr.buffer.cpu import buffer_prototype

from slabio.engine.storage.stores import Store
from slabio.errors import FormatError
from slabio.file_formats.encodings import codec_fields
from slabio.file_formats.zarr import internals
from slabio.file_formats.zarr.codecs import StoredForm, form_of, refuse_pickle
from slabio.file_formats.zarr.nodes import Json, Node, join
from slabio.geometry.index import Shape
from slabio.schema import Attrs, Encoding, Schema, default_dims, native

DIMENSIONS = "_ARRAY_DIMENSIONS"
"""The attribute that names the dimensions in version 2."""
FILL = "_FillValue"


def to_json(attrs: Attrs, where: str) -> Json:
    result = {}
    for name, value in attrs.items():
        if not isinstance(name, str) or not name or name == DIMENSIONS:
            raise ValueError(f"{where}: {name!r} cannot be the name of an attribute")
        try:
            result[name] = _plain(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"{where}: the attribute {name!r} cannot be stored: {error}") from error
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "Mm":
            value = value.astype(str)
        value = value.tolist()
    if isinstance(value, bytes | str):
        return _unicode(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"JSON has no form for {type(value).__name__}")


def _unicode(text: bytes | str) -> str:
    """Return text as valid Unicode, which JSON requires. Bytes that are not UTF-8 count as Latin-1.

    h5py gives such bytes, which older files have, as lone surrogates.
    """
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def marker_to_json(marker: np.generic) -> Any:
    """Encode ``_FillValue`` for version 3, where xarray wants a float as a double in base 64."""

    def text(number: float) -> str:
        return base64.standard_b64encode(struct.pack("<d", number)).decode()

    value: Any = marker.item()
    if isinstance(value, complex):
        return [text(value.real), text(value.imag)]
    return text(value) if isinstance(value, float) else value


def marker_from_json(value: Any, dtype: np.dtype[Any]) -> Any:
    """Decode ``_FillValue`` to the variable's type. A value that does not fit stays as it is."""

    def number(item: Any) -> Any:
        if isinstance(item, str) and len(item) == 12 and item.endswith("="):
            return struct.unpack("<d", base64.standard_b64decode(item))[0]
        return item

    try:
        if dtype.kind == "c" and isinstance(value, list):
            return dtype.type(complex(*map(number, value)))
        if dtype.kind == "f" and isinstance(value, str | int | float):
            with np.errstate(over="raise"):
                return dtype.type(number(value))
        if dtype.kind in "biu" and isinstance(value, int) and dtype.type(value) == value:
            return dtype.type(value)
    except (ValueError, TypeError, ArithmeticError, struct.error):
        pass
    return value


_MOST_DIMENSIONS = 32
_COMPRESSORS = ("zstd", "gzip", "zlib", "blosc", "lz4", "bz2", "lzma")


class Description(NamedTuple):
    """What the engine needs of an array: its schema, its codecs and its keys."""

    schema: Schema
    form: StoredForm
    keys: str
    """The pattern of its objects' keys: ``keys % position``, for a position in the grid."""


def describe(store: Store, name: str, node: Node) -> Description:
    """Describe the array that lies under `name` in a store."""
    try:
        return _describe(node, name)
    except internals.IncompatibleZarrError:
        raise
    except Exception as error:  # zarr-python raises all kinds for metadata that it cannot use.
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise FormatError(f"{store.name(join(name, node.mark))} cannot be used: {cause}") from error


@functools.lru_cache(maxsize=64)
def _parsed(text: str, version: int) -> tuple[StoredForm, Any]:
    """Return the form and the fill value of an array's document, given as JSON."""
    # The warnings tell writers that a type or codec is not in the specification.
    with warnings.catch_warnings(action="ignore"):
        return _parse(text, version)


def _parse(text: str, version: int) -> tuple[StoredForm, Any]:
    node, document = Node(version, True, json.loads(text), {}), json.loads(text)
    refuse_pickle([document.get(key) for key in ("codecs", "filters", "compressor")])
    if document.get("storage_transformers"):
        raise ValueError("storage transformers are not supported")
    metadata: Any
    if version == 2:
        metadata = internals.ArrayV2Metadata.from_dict(document)
        codecs = (internals.V2Codec(metadata.filters, metadata.compressor),)
        order, kind = metadata.order, metadata.dtype
    else:
        metadata = internals.ArrayV3Metadata.from_dict(document)
        if (grid := node.document["chunk_grid"])["name"] != "regular":
            raise ValueError(f"a {grid['name']} chunk grid is not supported")
        codecs, order, kind = metadata.codecs, "C", metadata.data_type
    # zarr-python gives an empty axis chunks of length zero.
    pairs = zip(node.object_shape, metadata.shape, strict=True)
    chunks = tuple(int(c) or int(not n) for c, n in pairs)
    config = internals.ArrayConfig.from_dict({"order": order, "write_empty_chunks": True})
    spec = internals.ArraySpec(chunks, kind, metadata.fill_value, config, buffer_prototype)
    return form_of(codecs, spec), metadata.fill_value


def _describe(node: Node, name: str) -> Description:
    shape = node.document["shape"]
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"its shape is {shape!r:.60}")
    # The lengths are left out, so that a growing array and its siblings share one parse.
    unsized = {**node.document, "shape": [min(n, 1) for n in shape]}
    (form, fill), shape = _parsed(json.dumps(unsized), node.version), tuple(shape)
    dtype = native(form.codec.dtype)
    if len(shape) > _MOST_DIMENSIONS or math.prod(n or 1 for n in shape) * dtype.itemsize >= 2**62:
        raise ValueError(f"the shape {shape} cannot be real")
    dims, chunks = dims_of(node, len(shape)), form.codec.shape if shape else None
    codecs: dict[str, Any] = {"compression": "none", **codec_fields(form.codec.filters)}
    if not form.is_direct and dtype.kind in "biufc":
        codecs["value_filters"] = node.document.get("codecs") or node.document.get("filters")
    shards = form.sharding.shape if form.sharding else None
    schema = Schema(
        shape,
        dtype,
        dims,
        _attrs(node, dtype, fill),
        chunks=chunks,
        compression=_compression(form),
        fill_value=None if fill is None else form.codec.fill[()],
        encoding=Encoding(form.codec.dtype, dims, chunks, shards=shards, exact=node, **codecs),
    )
    return Description(schema, form, _keys(node, name, shape))


def codecs_of(node: Node) -> dict[str, Any]:
    """Return an array's codecs as zarr-python's objects, by the arguments that create an array."""
    document = json.loads(json.dumps(node.document))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if node.version == 2:
            old = internals.ArrayV2Metadata.from_dict(document)
            compressors = (old.compressor,) if old.compressor else ()
            return {"compressors": compressors, "filters": old.filters or ()}
        codecs = internals.ArrayV3Metadata.from_dict(document).inner_codecs
    return {
        "compressors": tuple(codec for codec in codecs if isinstance(codec, BytesBytesCodec)),
        "filters": tuple(codec for codec in codecs if isinstance(codec, ArrayArrayCodec)),
        "serializer": next(codec for codec in codecs if isinstance(codec, ArrayBytesCodec)),
    }


def dims_of(node: Node, ndim: int) -> tuple[str, ...]:
    names = node.document.get("dimension_names") or node.attrs.get(DIMENSIONS)
    if not isinstance(names, list) or len(names) != ndim:
        return default_dims(ndim)
    pairs = zip(names, default_dims(ndim), strict=True)
    return tuple(name if name and isinstance(name, str) else default for name, default in pairs)


def _attrs(node: Node, dtype: np.dtype[Any], fill: Any) -> dict[str, Any]:
    attrs = {key: value for key, value in node.attrs.items() if key != DIMENSIONS}
    if FILL in attrs:
        attrs[FILL] = marker_from_json(attrs[FILL], dtype)
    # In version 2, xarray stores ``_FillValue`` as the array's fill value. In arrays that xarray
    # did not write, the fill value is mostly a plain zero and marks nothing.
    is_xarrays = node.version == 2 and DIMENSIONS in node.attrs and fill is not None
    if is_xarrays and dtype.kind in "biufc":
        attrs[FILL] = dtype.type(fill)
    # xarray cannot read the attribute on text, so in version 3 too only the fill value has it.
    is_named = is_xarrays or node.document.get("dimension_names")
    if is_named and dtype.kind in "OSTU" and fill:
        attrs[FILL] = bytes(fill) if isinstance(fill, bytes) else str(fill)
    return attrs


def _compression(form: StoredForm) -> str | None:
    names = [type(step).__name__.lower() for step in form.codec.filters]
    name = next((name for name in names if name in _COMPRESSORS), None)
    return "gzip" if name == "zlib" else name


def _keys(node: Node, name: str, shape: Shape) -> str:
    """Return the pattern of the keys of an array's objects."""
    if node.version == 2:
        scheme, separator = "v2", node.document.get("dimension_separator") or "."
    else:
        encoding = node.document["chunk_key_encoding"]
        encoding = {"name": encoding} if isinstance(encoding, str) else encoding
        scheme = encoding["name"]
        default = "." if scheme == "v2" else "/"
        separator = (encoding.get("configuration") or {}).get("separator", default)
    if scheme not in ("default", "v2") or separator not in (".", "/"):
        raise ValueError(f"chunk keys of the kind {scheme!r} with {separator!r} are not supported")
    parts = ["c"] * (scheme == "default") + ["%d"] * len(shape)
    return join(name.replace("%", "%%"), separator.join(parts or ["0"]))
