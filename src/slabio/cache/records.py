"""Whole entries: as users see them, as frozen records, and as bytes in the journal."""

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from slabio.cache.values import SPARSE_FORMS, Value, freeze, thaw

Key = str | tuple[str, str]
"""The name of an input or output, or the output and the input of a Jacobian block."""

_Header = tuple[tuple[tuple[Key, str, tuple[int, ...], str, int], ...], ...]
_PREFIX = struct.Struct("<QI")


@dataclass(frozen=True, eq=False)
class Entry:
    """One evaluation. Its values are copies, which the caller may change.

    Attributes
    ----------
    index : int
        The position in the node, counted from 1.
    inputs, outputs : dict
        Values by name. ``outputs`` is empty if none were stored.
    jacobian : dict
        Blocks as ``jacobian[output][input]``; empty if none were stored.

    Examples
    --------
    >>> with slabio.Cache("study.h5") as cache:
    ...     cache.entry(cache.store({"x": 2.0}, {"y": 4.0}))
    Entry(index=1, inputs={'x': 2.0}, outputs={'y': 4.0}, jacobian={})
    """

    index: int
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    jacobian: dict[str, dict[str, Any]]


class Record(NamedTuple):
    """An entry of immutable values. Its fields have the names of the entry's HDF5 groups."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    jacobian: dict[tuple[str, str], Value]

    def nbytes(self) -> int:
        return sum([len(value.data) for part in self for value in part.values()])

    def completed(self, other: "Record") -> "Record | None":
        """Return this record with the values that only `other` has, or None if there are none."""
        outputs = {k: v for k, v in other.outputs.items() if k not in self.outputs}
        jacobian = {k: v for k, v in other.jacobian.items() if k not in self.jacobian}
        if not outputs and not jacobian:
            return None
        return Record(self.inputs, self.outputs | outputs, self.jacobian | jacobian)

    def entry(self, index: int) -> Entry:
        jacobian: dict[str, dict[str, Any]] = {}
        for (output, name), block in self.jacobian.items():
            jacobian.setdefault(output, {})[name] = thaw(block)
        inputs = {name: thaw(value) for name, value in self.inputs.items()}
        outputs = {name: thaw(value) for name, value in self.outputs.items()}
        return Entry(index, inputs, outputs, jacobian)


def freeze_inputs(path: str, inputs: object) -> dict[str, Value]:
    frozen = _freeze_all(path, "inputs", inputs)
    for name, value in frozen.items():
        if value.form in SPARSE_FORMS:
            raise TypeError(f"{path}: inputs[{name!r}] is sparse; pass its .toarray()")
    return frozen


def freeze_record(path: str, inputs: dict[str, Value], outputs: object, jacobian: object) -> Record:
    blocks = {}
    if jacobian is not None:
        for output, row in _by_name(path, "jacobian", jacobian).items():
            for name, block in _freeze_all(path, f"jacobian[{output!r}]", row).items():
                blocks[output, name] = block
    return Record(inputs, {} if outputs is None else _freeze_all(path, "outputs", outputs), blocks)


def _freeze_all(path: str, label: str, values: object) -> dict[str, Value]:
    frozen = {}
    for name, given in _by_name(path, label, values).items():
        try:
            frozen[name] = freeze(given)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{path}: {label}[{name!r}]: {error}") from None
    return frozen


def _by_name(path: str, label: str, values: object) -> Mapping[str, object]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{path}: {label} must be a dict by name, not a {type(values).__name__}")
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"{path}: the names in {label} must be strings, but one is {name!r}")
    return values


def pack(record: Record) -> bytes:
    """Serialise a record: a checksum, the length of a JSON header, the header, the data."""
    header = dump_json(
        tuple(
            [
                tuple([(k, v.dtype, v.shape, v.form, len(v.data)) for k, v in part.items()])
                for part in record
            ]
        )
    )
    body = b"".join([header, *[value.data for part in record for value in part.values()]])
    return _PREFIX.pack(xxh3_64_intdigest(body), len(header)) + body


def unpack(packed: bytes) -> Record:
    """Undo `pack`, or raise `ValueError`."""
    start = _PREFIX.size
    checksum, length = _PREFIX.unpack_from(packed.ljust(start))
    if checksum != xxh3_64_intdigest(memoryview(packed)[start:]):
        raise ValueError("an entry does not match its checksum")
    header = _parse_header(packed[start : start + length])
    start += length
    parts: list[dict[Any, Value]] = []
    for described in header:
        parts.append(part := {})
        for key, dtype, shape, form, size in described:
            part[key] = Value(dtype, shape, form, packed[start : start + size])
            start += size
    return Record(*parts)


def dump_json(item: object) -> bytes:
    # JSON's own escapes would fuse two lone surrogates into one character.
    text = json.dumps(item, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogatepass")


def load_json(text: bytes) -> Any:
    return json.loads(text.decode("utf-8", "surrogatepass"))


# The entries of a study mostly share one header.
@lru_cache(maxsize=64)
def _parse_header(text: bytes) -> _Header:
    return tuple(
        tuple(
            (key if isinstance(key, str) else tuple(key), dtype, tuple(shape), form, size)
            for key, dtype, shape, form, size in part
        )
        for part in load_json(text)
    )
