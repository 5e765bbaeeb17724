"""The keywords that Heat hands to h5py, netCDF4 and zarr, translated for `slabio.save`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabio.geometry.grid import default_chunks
from slabio.geometry.index import Shape
from slabio.heat.casts import HeatCast
from slabio.saving.settings import UnmarkedFill

_CHUNK_BYTES = 2**20


def chunks_for(shape: Shape, dtype: np.dtype[Any], unlimited: Sequence[bool]) -> Shape | None:
    """Return the default chunks for a new array, given which of its axes are unlimited.

    Heat makes all axes unlimited or none, so only those of length one are taken for time steps.
    """
    steps = [can_grow and n <= 1 for can_grow, n in zip(unlimited, shape, strict=True)]
    return default_chunks(shape, dtype.itemsize, steps, _CHUNK_BYTES) if shape else None


def for_hdf5(
    path: str, given: Mapping[str, Any], shape: Shape, dims: tuple[str, ...], dtype: np.dtype[Any]
) -> dict[str, Any]:
    """Translate the keywords of h5py's ``create_dataset`` into arguments of `save`."""
    rest = {key: value for key, value in given.items() if value is not None}
    compression, level = rest.pop("compression", False), rest.pop("compression_opts", None)
    if isinstance(compression, bool):
        compression = "gzip" if compression is True else None
    elif compression in range(10):
        compression, level = "gzip", compression
    elif compression not in ("gzip", "lzf"):
        raise ValueError(f'{path}: slabio does not write compression={compression!r}; use "gzip"')
    chunks = rest.pop("chunks", None)
    limits = rest.pop("maxshape", ())
    limits = (limits,) if isinstance(limits, int) else limits
    if limits and len(limits) != len(dims):
        raise ValueError(f"{path}: maxshape={limits} does not have {len(dims)} axes")
    if limits and (chunks is None or isinstance(chunks, bool)):
        chunks = chunks_for(shape, dtype, [True] * len(shape))
    settings = {
        "compression": compression,
        "level": level,
        "chunks": chunks,
        "fill_value": _fill(path, rest.pop("fillvalue", None), dtype),
        "shuffle": bool(rest.pop("shuffle", False)),
        "fletcher32": bool(rest.pop("fletcher32", False)),
        "unlimited": dims if limits else (),
    }
    _refuse(path, "save_hdf5", rest, "track_times", "track_order")
    return settings


def for_netcdf(path: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the keywords of netCDF4's ``createVariable`` into arguments of `save`."""
    rest = {key: value for key, value in given.items() if value is not None}
    zlib = rest.pop("zlib", False)
    name = rest.pop("compression", False) or ("zlib" if zlib else None)
    names = {None: None, "zlib": "gzip", "zstd": "zstd", "blosc_lz4": "blosc"}
    if name not in names:
        raise ValueError(f'{path}: slabio does not write compression={name!r}; use "zlib"')
    level, shuffle = rest.pop("complevel", 4), rest.pop("shuffle", True)
    compression = names[name] if level else None
    fill = rest.pop("fill_value", None)
    settings = {
        "compression": compression,
        "level": level if compression else None,
        "shuffle": bool(shuffle) and compression == "gzip",
        "fletcher32": bool(rest.pop("fletcher32", False)),
        "chunks": rest.pop("chunksizes", None),
        "fill_value": None if fill is False else fill,
        "least_significant_digit": rest.pop("least_significant_digit", None),
    }
    _refuse(path, "save_netcdf", rest, "contiguous", "chunk_cache", "endian", "blosc_shuffle")
    return settings


def for_zarr(path: str, given: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Translate the keywords of ``zarr.create``, except the labels, into arguments of `save`."""
    rest = dict(given)
    chunks = rest.pop("chunks", None)
    chunks = rest.pop("chunk_shape", chunks)
    settings = {"chunks": -1 if chunks is False else None if chunks is True else chunks}
    settings |= {key: rest.pop(key) for key in ("zarr_format", "shards") if key in rest}
    settings["fill_value"] = _fill(path, rest.pop("fill_value", None), dtype)
    if "compressor" in rest:
        settings |= _compressor(path, rest.pop("compressor"))
    _refuse(path, "save_zarr", rest, "attributes", "dimension_names", "dtype")
    return settings


def _fill(path: str, value: Any, dtype: np.dtype[Any]) -> UnmarkedFill | None:
    if value is None:
        return None
    return UnmarkedFill(HeatCast(f"{path}: the fill value").to(np.asarray(value), dtype)[()])


def _compressor(path: str, codec: Any) -> dict[str, Any]:
    if codec is None:
        return {"compression": "none"}
    if codec in ("auto", "default"):
        return {}
    name = getattr(codec, "codec_id", None)
    if name not in ("blosc", "gzip", "zstd"):
        raise ValueError(f"{path}: slabio does not write {codec!r}; use Blosc, GZip or Zstd")
    return {"compression": name, "level": codec.clevel if name == "blosc" else codec.level}


def _refuse(path: str, function: str, rest: Mapping[str, Any], *accepted: str) -> None:
    """Raise `TypeError` for any keyword left in `rest`, unless it is `accepted` and ignored."""
    if unknown := sorted(set(rest) - set(accepted)):
        raise TypeError(f"{path}: slabio's {function} has no option {unknown[0]!r}")
