"""What a Zarr store can hold, and the metadata of a new array."""

from __future__ import annotations

import math
import operator
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from zarr.dtype import VariableLengthUTF8, parse_dtype

from slabio.file_formats.capacity import Capacity
from slabio.file_formats.zarr.metadata import DIMENSIONS, FILL, marker_to_json, to_json
from slabio.file_formats.zarr.nodes import DOCUMENTS, Json, Node, is_inside
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape
from slabio.schema import Schema

_CHUNK_BYTES = 2**20
_SHUFFLED_BLOCK = 2**20
_LARGEST_CHUNK = 2**31 - 2**26
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_XARRAY_UNNAMED = "__xarray_dataarray_variable__"
_UNENCODABLE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
"""The surrogates that stand for no byte of a file name."""


def data_type(dtype: np.dtype[Any], where: str) -> Any:
    """Return zarr-python's data type for a NumPy one, or raise `TypeError` if Zarr has none."""
    # h5py marks the objects that are references or arrays, and not text.
    marks = dict(dtype.metadata or {})
    if dtype.kind in "TO" and "ref" not in marks and not isinstance(marks.get("vlen"), np.dtype):
        return VariableLengthUTF8()
    try:
        if dtype.hasobject or _has_gaps(dtype):
            raise ValueError("not plain bytes")
        return parse_dtype(dtype.newbyteorder("<"), zarr_format=3)
    except (ValueError, TypeError) as error:
        raise TypeError(f"{where}: Zarr cannot hold {dtype}; pass dtype=, or use HDF5") from error


def _has_gaps(dtype: np.dtype[Any]) -> bool:
    """Tell whether a structured type has padding or subarrays, which Zarr's cannot have."""
    fields = [dtype[name] for name in dtype.names or ()]
    packed = not fields or sum(field.itemsize for field in fields) == dtype.itemsize
    return not packed or dtype.subdtype is not None or any(map(_has_gaps, fields))


def check_name(name: str, version: int, path: str) -> None:
    for part in name.split("/"):
        reserved = version == 3 and part.startswith("__") and part != _XARRAY_UNNAMED
        # zarr-python takes a backslash for a slash.
        is_path = "\\" in part or not is_inside(part)
        if reserved or part in DOCUMENTS or is_path or _UNENCODABLE.search(part):
            raise ValueError(f"{path}: Zarr does not allow the name {name!r}; choose another")


def define(
    schema: Schema,
    version: int,
    shards: Shape | None,
    shuffle: Any,
    where: str,
    separator: str = ".",
) -> Node:
    """Return the metadata of a new array.

    `shards` is the least shape of a shard, as `shards_for` gives it. `separator` stands between the
    numbers in a chunk's key in version 2.
    """
    kind = data_type(schema.dtype, where)
    is_text = schema.dtype.hasobject
    attrs = dict(schema.attrs)
    marker = _marker(attrs.pop(FILL), schema.dtype) if FILL in attrs else None
    if marker is None and FILL in schema.attrs and schema.dtype.kind in "biufc":
        raise ValueError(
            f"{where}: {FILL} is {schema.attrs[FILL]!r}, which is not one value of {schema.dtype}"
        )
    chunks = _chunks(schema, shards, where)
    given = _fill_value(schema, marker, version)
    fill = kind.default_scalar() if given is None else given
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The data type .* does not have a Zarr V3 specification")
        type_name = kind.to_json(zarr_format=version)
    document: Json = {
        "zarr_format": version,
        "shape": list(schema.shape),
        "fill_value": kind.to_json_scalar(fill, zarr_format=version),
    }
    stored = to_json(attrs, where)
    compressor = _compressor(schema, version, shuffle, where)
    if version == 2:
        if given is None:
            document["fill_value"] = None  # xarray would mask any other.
        document |= {
            "chunks": list(chunks),
            "dtype": type_name["name"],
            "order": "C",
            "filters": [{"id": "vlen-utf8"}] if is_text else None,
            "compressor": compressor,
            "dimension_separator": separator,
        }
        if given is not None and marker is None and _would_mask(given, schema.dtype):
            return Node(2, True, document, stored)
        return Node(2, True, document, {**stored, DIMENSIONS: list(schema.dims)})
    codecs: list[Json] = [{"name": "vlen-utf8", "configuration": {}} if is_text else _BYTES]
    codecs += [compressor] if compressor else []
    if shards is not None:
        index = {"index_codecs": [_BYTES, {"name": "crc32c"}], "index_location": "end"}
        inner = {"chunk_shape": list(chunks), "codecs": codecs, **index}
        codecs = [{"name": "sharding_indexed", "configuration": inner}]
        chunks = tuple(-(-n // c) * c for n, c in zip(shards, chunks, strict=True))
    document |= {
        "node_type": "array",
        "data_type": type_name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": codecs,
        "dimension_names": list(schema.dims),
    }
    if marker is not None and schema.dtype.kind in "biufc":
        stored[FILL] = marker_to_json(marker)
    elif isinstance(marker, str) and marker:
        stored.setdefault("missing_value", marker)  # xarray refuses ``_FillValue`` on text.
    return Node(3, True, document, stored)


def _fill_value(schema: Schema, marker: Any, version: int) -> Any:
    """Return what absent chunks read as, or None for the format's default.

    `marker` is the ``_FillValue``. In version 2, xarray masks the fill value of any array with
    named dimensions. So there, a fill value that does not mean missing is dropped to keep the
    names.
    """
    fill = schema.fill_value
    if fill is None or (version == 2 and marker is not None):
        return marker
    is_ambiguous = version == 2 and schema.has_named_dims and _would_mask(fill, schema.dtype)
    return None if is_ambiguous else fill


def _would_mask(fill: Any, dtype: np.dtype[Any]) -> bool:
    """Tell whether xarray would turn valid numbers into NaN by masking `fill`."""
    return dtype.kind in "biufc" and bool(fill == fill)


def _marker(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return ``_FillValue`` as one value of `dtype`, or None if it is not one."""
    given = np.asarray(value)
    if given.size != 1 or (given.dtype.kind in "biufc") != (dtype.kind in "biufc"):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            marker = given.reshape(()).astype(str if dtype.hasobject else dtype)[()]
    except (ValueError, TypeError, Warning):
        return None
    if dtype.hasobject:
        return str(marker)
    return None if dtype.kind in "biu" and marker != given else marker


def shards_for(
    created: Mapping[str, Schema], asked: Any, version: int, where: str
) -> dict[str, Shape | None]:
    """Parse ``shards=``, which takes the forms of ``chunks=``, for each new data variable."""
    if asked is None or not created:
        return {}
    if version == 2:
        raise ValueError(f"{where}: shards= needs zarr_format=3")
    coords = {name for schema in created.values() for name in schema.coords}
    data = {name: schema for name, schema in created.items() if name not in coords and schema.ndim}
    dims = {dim for schema in data.values() for dim in schema.dims}
    if isinstance(asked, Mapping) and (unknown := [dim for dim in asked if dim not in dims]):
        raise ValueError(f"{where}: there is no dimension {unknown[0]!r} among {sorted(dims)}")
    shards = {name: _shard(schema, asked, where) for name, schema in data.items()}
    if isinstance(asked, tuple | list) and not any(shards.values()):
        raise ValueError(f"{where}: shards={asked} does not have one length for each axis")
    return shards


def _shard(schema: Schema, asked: Any, where: str) -> Shape | None:
    lengths = asked
    if isinstance(asked, Mapping):
        lengths = [asked.get(dim) for dim in schema.dims]
    elif not isinstance(asked, tuple | list):
        lengths = [asked] * schema.ndim
    if len(lengths) != schema.ndim:
        return None
    if not all(
        n is None or (isinstance(n, int | np.integer) and n is not True and (n > 0 or n == -1))
        for n in lengths
    ):
        raise ValueError(f"{where}: shards takes positive lengths, not {asked!r}")
    for n, chunk in zip(lengths, schema.chunks or (), strict=False):
        if n not in (None, -1) and n % chunk:
            raise ValueError(f"{where}: the chunks {schema.chunks} do not divide shards={asked!r}")
    pairs = zip(lengths, schema.shape, strict=True)
    return tuple(max(size, 1) if n in (None, -1) else operator.index(n) for n, size in pairs)


def _chunks(schema: Schema, shards: Shape | None, where: str) -> Shape:
    itemsize = schema.dtype.itemsize
    if schema.chunks is not None:
        if math.prod(schema.chunks) * itemsize > _LARGEST_CHUNK:
            raise ValueError(f"{where}: the chunks {schema.chunks} must stay below 2 GiB")
        return schema.chunks
    growing = [dim in schema.unlimited for dim in schema.dims]
    chunks = default_chunks(shards or schema.shape, itemsize, growing, _CHUNK_BYTES)
    if shards is None:
        return chunks
    return tuple(map(_divisor, shards, chunks))


def _divisor(length: int, most: int) -> int:
    """Return the largest divisor of `length` up to `most`, or `length` if all are far smaller."""
    fits = (n for n in range(min(most, length), most // 8, -1) if not length % n)
    return next(fits, length)


def _blosc(schema: Schema, version: int, codec: str, level: int, shuffle: bool) -> Json:
    # Blosc's own choice of blocks is so small that zstd would see several planes at once.
    blocksize = 0 if codec == "lz4" else _SHUFFLED_BLOCK
    config: Json = {"cname": codec, "clevel": level, "blocksize": blocksize}
    if version == 2:
        return config | {"shuffle": int(shuffle)}
    itemsize = schema.dtype.itemsize
    itemsize = 1 if schema.dtype.hasobject or itemsize > 255 else itemsize
    return config | {"shuffle": "shuffle" if shuffle else "noshuffle", "typesize": itemsize}


def _compressor(schema: Schema, version: int, shuffle: Any, where: str) -> Json | None:
    """Return the JSON of the codec for the schema's compression, or None for no codec."""
    name, level = schema.compression, schema.level
    if not isinstance(shuffle, bool | np.bool_ | None):
        raise TypeError(f"{where}: shuffle must be True or False, not {shuffle!r}")
    config: Json
    if name == "blosc":
        config = _blosc(
            schema, version, "lz4", 5 if level is None else level, shuffle in (None, True)
        )
    elif shuffle and name in ("zstd", "gzip") and not schema.dtype.hasobject:
        # Blosc is the only shuffle that TensorStore reads, and the only one that version 3 defines.
        if name == "zstd":
            # Blosc's level n is zstd's level 2n - 1.
            codec, level = "zstd", min(max(((level or 1) + 1) // 2, 1), 9)
        else:
            codec, level = "zlib", 4 if level is None else level
        name, config = "blosc", _blosc(schema, version, codec, level, True)
    elif name == "zstd":
        config = {"level": 3 if level is None else level}
        config |= {"checksum": False} if version == 3 else {}
    elif name == "gzip":
        config = {"level": 4 if level is None else level}
    else:
        return None
    config = {key: int(v) if isinstance(v, np.integer) else v for key, v in config.items()}
    return {"name": name, "configuration": config} if version == 3 else {"id": name, **config}


class ZarrCapacity(Capacity):
    has_enums = False

    def __init__(self, version: int) -> None:
        self._version = version

    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        self.check_group(name)
        data_type(schema.dtype, name)

    def check_group(self, name: str) -> None:
        check_name(name, self._version, name)

    def check_attribute(self, name: str, value: Any) -> None:
        to_json({name: value}, "Zarr")

    def loss_of(self, schema: Schema) -> str | None:
        marker = schema.attrs.get(FILL)
        if self._version == 3 and schema.dtype.kind == "S" and isinstance(marker, bytes) and marker:
            return (
                f"keeps its {FILL} {marker!r} as the array's fill value, by which xarray masks "
                "bytes only with zarr_format=2"
            )
        return None
