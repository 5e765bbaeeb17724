"""What a Zarr store can hold, and the metadata of a new array."""

from __future__ import annotations

import json
import math
import operator
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from zarr.dtype import VariableLengthBytes, VariableLengthUTF8, parse_dtype

from slabio.file_formats.capacity import Capacity
from slabio.file_formats.encodings import SHUFFLED_BLOCK
from slabio.file_formats.zarr.metadata import DIMENSIONS, FILL, dims_of, marker_to_json, to_json
from slabio.file_formats.zarr.nodes import DOCUMENTS, Json, Node, is_inside
from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape
from slabio.schema import Encoding, Schema, native

_CHUNK_BYTES = 2**20
_LARGEST_CHUNK = 2**31 - 2**26
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_KEYS = {"name": "default", "configuration": {"separator": "/"}}
_SHARDING = "sharding_indexed"
_SERIALISERS = ("bytes", "vlen-utf8", "vlen-bytes")
_BYTE_FILTERS = ("shuffle", "zlib", "gzip", "zstd", "blosc", "lz4", "bz2", "lzma")
"""The filters of version 2 that ``compression=`` replaces along with the compressor."""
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
    kind, source = data_type(schema.dtype, where), _source_of(schema)
    serialiser = "vlen-utf8" if schema.dtype.hasobject else None
    if serialiser and source and '"vlen-bytes"' in json.dumps(source.document):
        kind, serialiser = VariableLengthBytes(), "vlen-bytes"
    attrs = dict(schema.attrs)
    marker = _marker(attrs.pop(FILL), schema.dtype) if FILL in attrs else None
    if marker is None and FILL in schema.attrs and schema.dtype.kind in "biufc":
        raise ValueError(
            f"{where}: {FILL} is {schema.attrs[FILL]!r}, which is not one value of {schema.dtype}"
        )
    chunks, shards = _chunks_and_shards(schema, shards, version, where)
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
    alike = source.document if source and source.version == version else {}
    if version == 2:
        if given is None:
            document["fill_value"] = None  # xarray would mask any other.
        document |= {
            "chunks": list(chunks),
            "dtype": type_name["name"],
            "order": "C",
            "filters": [{"id": serialiser}] if serialiser else None,
            "compressor": compressor,
            "dimension_separator": alike.get("dimension_separator") or separator,
        }
        if given is not None and marker is None and _would_mask(given, schema.dtype):
            return Node(2, True, document, stored)
        return Node(2, True, document, {**stored, DIMENSIONS: list(schema.dims)})
    codecs: list[Json] = [{"name": serialiser, "configuration": {}} if serialiser else _BYTES]
    document |= {
        "node_type": "array",
        "data_type": type_name,
        **_grid_and_codecs(chunks, shards, codecs + _tail(schema, compressor), {}),
        "chunk_key_encoding": alike.get("chunk_key_encoding", _KEYS),
        "dimension_names": list(schema.dims),
    }
    if marker is not None and schema.dtype.kind in "biufc":
        stored[FILL] = marker_to_json(marker)
    elif isinstance(marker, str) and marker:
        stored.setdefault("missing_value", marker)  # xarray refuses ``_FillValue`` on text.
    return Node(3, True, document, stored)


def _source_of(schema: Schema) -> Node | None:
    """Return the metadata of the Zarr array that a variable is copied from, if it is."""
    found = schema.encoding.exact if schema.encoding else None
    return found if isinstance(found, Node) else None


def is_of(schema: Schema, version: int) -> bool:
    """Tell whether a variable is copied from an array of this version, and keeps its type."""
    if (source := _source_of(schema)) is None or schema.encoding is None:
        return False
    return source.version == version and schema.dtype == native(schema.encoding.dtype)


def define_copy(schema: Schema, shards: Shape | None, shuffle: Any, where: str) -> Node:
    """Return the metadata of the variable's source, changed only where the variable differs."""
    source = _source_of(schema)
    assert source is not None
    assert schema.encoding is not None
    old, version = source.document, source.version
    chunks, shards = _chunks_and_shards(schema, shards, version, where)
    keeps_codec = schema.encoding.keeps_codec and shuffle is None
    compressor = _compressor(schema, version, shuffle, where)
    document = {**old, "shape": list(schema.shape)}
    attrs = to_json({key: value for key, value in schema.attrs.items() if key != FILL}, where)
    attrs = {
        key: attrs.get(key, value)
        for key, value in source.attrs.items()
        if key in {*attrs, FILL, DIMENSIONS}
    } | attrs
    has_new_dims = len(old["shape"]) != schema.ndim or dims_of(source, schema.ndim) != schema.dims
    if version == 2:
        document["chunks"] = list(chunks)
        if not keeps_codec:
            others = [f for f in old.get("filters") or () if f["id"] not in _BYTE_FILTERS]
            document |= {"compressor": compressor, "filters": others or None}
        if has_new_dims:
            attrs[DIMENSIONS] = list(schema.dims)
            if DIMENSIONS not in source.attrs and _would_mask(schema.fill_value or 0, schema.dtype):
                document["fill_value"] = None  # With named dimensions, xarray would mask it.
        return Node(2, True, document, attrs)
    codecs, sharding, old_chunks = old["codecs"], {}, source.object_shape
    if [_name_of(codec) for codec in codecs] == [_SHARDING]:
        sharding = codecs[0]["configuration"]
        codecs, old_chunks = sharding["codecs"], sharding["chunk_shape"]
    if len(old_chunks) != schema.ndim:
        codecs = [codec for codec in codecs if _name_of(codec) != "transpose"]
    has_inner_shards = _SHARDING in map(_name_of, codecs)
    if not keeps_codec or (has_inner_shards and list(chunks) != old_chunks):
        ends = [n + 1 for n, codec in enumerate(codecs) if _name_of(codec) in _SERIALISERS]
        plain = {"name": "vlen-utf8", "configuration": {}} if schema.dtype.hasobject else _BYTES
        codecs = (codecs[: ends[0]] if ends else [plain]) + _tail(schema, compressor)
    document |= _grid_and_codecs(chunks, shards, codecs, sharding)
    if has_new_dims:
        document["dimension_names"] = list(schema.dims)
        attrs.pop(DIMENSIONS, None)
    return Node(3, True, document, attrs)


def _name_of(codec: Json | str) -> str:
    return codec if isinstance(codec, str) else str(codec["name"])


def _tail(schema: Schema, compressor: Json | None) -> list[Json]:
    """Return the codecs of version 3 that work on bytes: compression, and a source's checksum."""
    has_checksum = schema.encoding is not None and schema.encoding.checksum
    return ([compressor] if compressor else []) + [{"name": "crc32c"}] * has_checksum


def _grid_and_codecs(chunks: Shape, shards: Shape | None, codecs: list[Json], like: Json) -> Json:
    """Return these two fields of version 3. A shard's index is as in the configuration `like`."""
    if shards is not None:
        index = like or {"index_codecs": [_BYTES, {"name": "crc32c"}], "index_location": "end"}
        inner = {**index, "chunk_shape": list(chunks), "codecs": codecs}
        codecs = [{"name": _SHARDING, "configuration": inner}]
    grid = {"name": "regular", "configuration": {"chunk_shape": list(shards or chunks)}}
    return {"chunk_grid": grid, "codecs": codecs}


def _chunks_and_shards(
    schema: Schema, shards: Shape | None, version: int, where: str
) -> tuple[Shape, Shape | None]:
    """Return the chunks, and the shards that are asked for or inherited as multiples of them."""
    chunks = _chunks(schema, shards, where)
    if shards is None and version == 3 and schema.encoding is not None:
        shards = schema.encoding.shards
    return chunks, shards and tuple(-(-n // c) * c for n, c in zip(shards, chunks, strict=True))


def _has_inherited_chunks(schema: Schema) -> bool:
    """Tell whether the chunks are only those of the source, and so give way to ``shards=``."""
    return schema.encoding is not None and schema.encoding.chunks == schema.chunks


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
        if n not in (None, -1) and n % chunk and not _has_inherited_chunks(schema):
            raise ValueError(f"{where}: the chunks {schema.chunks} do not divide shards={asked!r}")
    pairs = zip(lengths, schema.shape, strict=True)
    return tuple(max(size, 1) if n in (None, -1) else operator.index(n) for n, size in pairs)


def _chunks(schema: Schema, shards: Shape | None, where: str) -> Shape:
    itemsize = schema.dtype.itemsize
    if schema.chunks is not None:
        if math.prod(schema.chunks) * itemsize > _LARGEST_CHUNK:
            raise ValueError(f"{where}: the chunks {schema.chunks} must stay below 2 GiB")
        if shards is None or not _has_inherited_chunks(schema):
            return schema.chunks
        sides = zip(shards, schema.chunks, schema.shape, strict=True)
        return tuple(c if c <= shard == n else _divisor(shard, c) for shard, c, n in sides)
    growing = [dim in schema.unlimited for dim in schema.dims]
    chunks = default_chunks(shards or schema.shape, itemsize, growing, _CHUNK_BYTES)
    if shards is None:
        return chunks
    return tuple(map(_divisor, shards, chunks))


def _divisor(length: int, most: int) -> int:
    """Return the largest divisor of `length` up to `most`, or `length` if all are far smaller."""
    fits = (n for n in range(min(most, length), most // 8, -1) if not length % n)
    return next(fits, length)


def _blosc(schema: Schema, version: int, codec: str, level: int, shuffle: int) -> Json:
    # Blosc's own choice of blocks is so small that zstd would see several planes at once.
    blocksize = 0 if codec == "lz4" else SHUFFLED_BLOCK
    config: Json = {"cname": codec, "clevel": level, "blocksize": blocksize}
    if version == 2:
        return config | {"shuffle": int(shuffle)}
    itemsize = schema.dtype.itemsize
    itemsize = 1 if schema.dtype.hasobject or itemsize > 255 else itemsize
    return config | {
        "shuffle": ("noshuffle", "shuffle", "bitshuffle")[shuffle],
        "typesize": itemsize,
    }


def _compressor(schema: Schema, version: int, shuffle: Any, where: str) -> Json | None:
    """Return the JSON of the codec for the schema's compression, or None for no codec."""
    name, level = schema.compression, schema.level
    if not isinstance(shuffle, bool | np.bool_ | None):
        raise TypeError(f"{where}: shuffle must be True or False, not {shuffle!r}")
    config: Json
    encoding = schema.encoding or Encoding(schema.dtype, (), keeps_codec=False)
    if shuffle is None and name != "blosc":
        shuffle = encoding.shuffle
    if name == "blosc":
        codec, kind = encoding.blosc
        kind = kind if shuffle is None else int(shuffle)
        config = _blosc(schema, version, codec, 5 if level is None else level, kind)
        config["blocksize"] = 0  # As in HDF5, whose chunks then move as they are.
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
        if version == 2 and encoding.keeps_codec and encoding.name and encoding.compression:
            name = "zlib"  # HDF5's own wrapper, which every reader of version 2 has.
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

    def keeps(self, schema: Schema) -> bool:
        return _source_of(schema) is not None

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
