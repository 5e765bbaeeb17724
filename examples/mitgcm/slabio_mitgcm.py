"""MITgcm's MDS files for slabio: the text NAME.meta describes the big-endian records of NAME.data.

    slabio.load("T.0000000072.meta")
    slabio.load("run/T.*.meta", concat=("time", "y", "x"), split="y")  # all steps and tiles

The coordinates are the model's own: the iteration, and the indices of the cells counted from 1.
"""

import math
import re

import numpy as np

from slabio import FormatError, plugins

_COMMENT = re.compile(r"/\*.*?\*/|^\s*//[^\n]*", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"\s*(\w+)\s*=\s*[\[{](.*?)[\]}]\s*;", re.DOTALL)
_TYPES = {"float32": ">f4", "float64": ">f8"}
_LONGEST_META = 2**20


class Mds(plugins.Plugin):
    name = "mds"
    suffixes = (".meta",)

    def recognises(self, head):
        return b"nDims" in head and b"dimList" in head

    def inspect(self, file):
        meta = _parse(file)
        stem = file.name.removesuffix(".meta")
        data = file.sibling(f"{stem}.data")
        dtype = np.dtype(_TYPES[meta["dataprec"][0]])
        records = int(meta["nrecords"][0])
        cells = _cells(meta)
        record_bytes = math.prod(map(len, cells.values())) * dtype.itemsize
        if data.size != records * record_bytes:
            raise FormatError(
                f"{data.path} has {data.size} bytes, not {records} records of {record_bytes}"
            )

        if "timeStepNumber" in meta:
            cells = {"time": [int(meta["timeStepNumber"][0])], **cells}
        attrs = {}
        if "missingValue" in meta:
            attrs["missing_value"] = dtype.type(meta["missingValue"][0])
        fields = meta.get("fldList", [])
        if len(fields) != records:
            # The fields of a pickup file have different numbers of levels, which it does not state.
            attrs |= {"fields": " ".join(fields)} if fields else {}
            fields = [stem.partition(".")[0]]
        lengths = {dim: len(indices) for dim, indices in cells.items()}
        if records > len(fields):
            lengths = {"record": records, **lengths}

        shape, dims = list(lengths.values()), list(lengths)
        variables = {
            field: plugins.strided(
                data, shape, dtype, offset=number * record_bytes, dims=dims, attrs=attrs
            )
            for number, field in enumerate(fields)
        }
        for dim, indices in cells.items():
            # With map2glob, as on a cubed sphere, x and y do not place a tile in the global array.
            if "map2glob" not in meta or dim not in ("x", "y"):
                variables[dim] = plugins.in_memory(indices, dims=[dim])
        known = [key for key in ("simulation", "timeStepDate") if key in meta]
        return plugins.Contents(variables, {key: meta[key][0] for key in known})


def _parse(file):
    """Return the items of each entry, such as ``dimList = [ 90, 1, 45, 40, 1, 40 ];``, as text."""
    if file.size > _LONGEST_META:
        raise FormatError(f"{file.path} is too long for a .meta file")
    text = _COMMENT.sub("", file.read().decode("latin-1"))
    if rest := _ENTRY.sub("", text).strip():
        raise FormatError(f"{file.path} is cut short or damaged at {rest[:40]!r}")
    meta = {}
    for key, body in _ENTRY.findall(text):
        items = re.findall(r"'([^']*)'", body) or body.replace(",", " ").split()
        meta["dataprec" if key == "format" else key] = [item.strip() for item in items]
    for key in ("dimList", "dataprec", "nrecords", *(["fldList"] if "nFlds" in meta else [])):
        if not meta.get(key):
            raise FormatError(f"{file.path} has no {key}")
    return meta


def _cells(meta):
    """Return this tile's indices along each dimension, the slowest dimension first.

    ``dimList`` has the global length and the tile's first and last index, starting with x.
    """
    rows = np.array(meta["dimList"], int).reshape(-1, 3).tolist()
    names = ["x", "y", "z", *(f"dim_{axis}" for axis in range(3, len(rows)))]
    cells = [range(first, last + 1) for _, first, last in rows]
    return dict(reversed(list(zip(names, cells, strict=False))))
