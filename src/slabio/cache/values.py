"""Users' values and whole entries as immutable bytes, and back in their original types.

`freeze` copies one value and `thaw` restores it. A `Record` is an entry of frozen values, which
`pack` turns into a row of the journal.
"""

import json
import struct
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from slabio.errors import require
from slabio.structs import dataclass

ARRAY = "array"
CSR = "csr_array"
SPARSE_FORMS = frozenset(
    f"{scheme}_{family}"
    for scheme in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
    for family in ("array", "matrix")
)
# NumPy pads text with NULs, so it cannot itself remember that a string ended with some.
_NUL_ENDED = "nul-ended"
SCALAR_FORMS = frozenset({"python", "numpy", "0-d", _NUL_ENDED})
DENSE_FORMS = SCALAR_FORMS | {ARRAY, "list", "tuple", "stringdtype"}
KINDS = "biufcSU"

Data = bytes | bytearray
"""The bytes of a value. Those read from HDF5 stay in the buffer that they were read into."""

_HDF5_MAX_DIMENSIONS = 32
_PLAIN = {dtype: dtype.str for dtype in map(np.dtype, "?bhilqBHILQefdFD")}


class Value(NamedTuple):
    """An immutable array. Its `form` names the type of object that the user gave, such as a list.

    A scalar has the shape ``(1,)``. The data of a sparse matrix are its CSR row pointers and
    column indices, as little-endian int64, followed by its non-zeros.
    """

    dtype: str
    shape: tuple[int, ...]
    form: str
    data: Data

    def array(self) -> NDArray[Any]:
        """Return a view of a dense value."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def csr(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return the non-zeros, column indices and row pointers of a sparse value."""
        indptr = np.frombuffer(self.data, "<i8", self.shape[0] + 1)
        count = int(indptr[-1])
        indices = np.frombuffer(self.data, "<i8", count, indptr.nbytes)
        nonzeros = np.frombuffer(self.data, self.dtype, count, indptr.nbytes + indices.nbytes)
        narrow = np.int32 if max(count, *self.shape) < 2**31 else np.int64
        return nonzeros, indices.astype(narrow), indptr.astype(narrow)

    def dense(self) -> NDArray[Any]:
        """Return any value as an array."""
        if self.form not in SPARSE_FORMS:
            return self.array()
        nonzeros, columns, indptr = self.csr()
        result = np.zeros(self.shape, self.dtype)
        np.add.at(result, (np.repeat(np.arange(self.shape[0]), np.diff(indptr)), columns), nonzeros)
        return result

    def narrowed(self) -> "Value":
        """Return text in the narrowest type that holds it, and any other value as it is."""
        if self.dtype[1] != "U" or self.form == _NUL_ENDED:
            return self
        array = np.array(self.array().ravel().tolist(), str)
        return self._replace(dtype=array.dtype.str, data=array.tobytes())

    def identity(self) -> tuple[str, tuple[int, ...], bool, Data]:
        """Return the key by which inputs are compared. ``1.5`` and ``array([1.5])`` share one."""
        return self.dtype, self.shape, self.form == _NUL_ENDED, self.data


def freeze(given: object) -> Value:
    """Copy a user's value, or raise `TypeError` or `ValueError` if it would not come back."""
    if type(given) is np.ndarray:
        code = _PLAIN.get(given.dtype)
        if code and 0 < given.ndim <= _HDF5_MAX_DIMENSIONS:
            return Value(code, given.shape, ARRAY, given.tobytes())
    if type(given) in (np.ndarray, np.matrix, np.memmap):
        return _freeze_array(np.asarray(given))
    if isinstance(given, np.generic) and not isinstance(given, str | bytes):
        return from_array(np.asarray(given), "numpy")
    if isinstance(given, str | bytes):
        return _freeze_string(given)
    if isinstance(given, int) and not -(2**63) <= given < 2**64:
        raise ValueError("the integer does not fit in 64 bits; store it as text")
    if isinstance(given, int | float | complex):
        return from_array(np.asarray(given), "python")
    if isinstance(given, list | tuple):
        return _freeze_sequence(given)
    sparse = sys.modules.get("scipy.sparse")
    if sparse is not None and sparse.issparse(given):
        return _freeze_sparse(given)
    raise TypeError(
        f"a {type(given).__name__} cannot be stored; give a number, a string, or a plain "
        "NumPy array of either"
    )


def thaw(value: Value) -> Any:
    """Return a new object like the one that was frozen."""
    form = value.form
    if form == ARRAY:
        return value.array().copy()
    if form in SPARSE_FORMS:
        sparse = require("scipy.sparse", "sparse")
        nonzeros, indices, indptr = value.csr()
        matrix = sparse.csr_array((nonzeros.copy(), indices, indptr), shape=value.shape)
        return matrix if form == CSR else getattr(sparse, form)(matrix)
    array = value.array()
    match form:
        case "python":
            return array.item()
        case "numpy":
            return array[0]
        case "0-d":
            return array.reshape(()).copy()
        case "list":
            return array.tolist()
        case "tuple":
            return _tuples(array.tolist())
        case "stringdtype":
            return array.astype(np.dtypes.StringDType())
    if array.dtype.kind == "S":
        return bytes(value.data)
    return array.item().ljust(array.itemsize // 4, "\0")


def from_array(array: NDArray[Any], form: str, data: Data | None = None) -> Value:
    """Freeze an array, having checked that HDF5 can hold it. `data` are its bytes, if at hand."""
    dtype = array.dtype
    if dtype.kind not in KINDS:
        raise TypeError(
            f"an array of type {dtype} cannot be stored; convert it to numbers or strings"
        )
    if array.ndim > _HDF5_MAX_DIMENSIONS:
        raise ValueError(f"HDF5 holds at most {_HDF5_MAX_DIMENSIONS} dimensions, not {array.ndim}")
    data = array.tobytes() if data is None else data
    if dtype.kind == "U":
        if np.frombuffer(data, dtype.str[0] + "u4").max(initial=0) > sys.maxunicode:
            raise ValueError("the text array holds numbers that are not Unicode characters")
    elif dtype.char in "gG" and np.finfo(dtype).nmant == 63 and dtype.isnative:
        # An x87 long double fills 10 bytes; the rest is arbitrary and would upset the hash.
        cells = np.frombuffer(data, np.uint8).reshape(-1, np.dtype("g").itemsize).copy()
        cells[:, 10:] = 0
        data = cells.tobytes()
    return Value(dtype.str, array.shape or (1,), form, data)


def from_csr(
    nonzeros: NDArray[Any],
    indices: NDArray[Any],
    indptr: NDArray[Any],
    shape: tuple[int, ...],
    form: str,
) -> Value:
    """Freeze a CSR matrix. SciPy trusts the indices, so they are checked here."""
    if not (
        len(shape) == 2
        and min(shape) >= 0
        and nonzeros.dtype.kind not in "SU"
        and indptr.shape == (shape[0] + 1,)
        and nonzeros.shape == indices.shape == (indptr[-1],)
        and indptr[0] == 0
        and (indptr[1:] >= indptr[:-1]).all()
        and ((indices >= 0) & (indices < shape[1])).all()
    ):
        raise ValueError("the indices of the sparse matrix do not fit its shape")
    dense = from_array(nonzeros, form)
    pattern = indptr.astype("<i8").tobytes() + indices.astype("<i8").tobytes()
    return Value(dense.dtype, shape, form, pattern + dense.data)


def _freeze_array(array: NDArray[Any]) -> Value:
    if array.dtype.kind == "T" and array.ndim:
        return _freeze_sequence(array.tolist())._replace(form="stringdtype")
    return from_array(array, ARRAY if array.ndim else "0-d")


def _freeze_string(given: str | bytes) -> Value:
    # Slicing strips a subclass, such as an enumeration, whose str() is not its text.
    plain = given[:]
    nul_ended = plain[-1:] in ("\0" if isinstance(plain, str) else b"\0",)
    form = _NUL_ENDED if nul_ended else "numpy" if isinstance(given, np.generic) else "python"
    return from_array(np.asarray(plain), form)


def _freeze_sequence(given: list[Any] | tuple[Any, ...]) -> Value:
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError("the sequence is ragged; store its parts under separate names") from None
    value = from_array(array, "list" if isinstance(given, list) else "tuple")
    # NumPy turns [1, "a"] into text, and rounds a large integer that stands beside a float.
    items = np.asarray(given, dtype=object).ravel().tolist()
    if any(a != b and a == a for a, b in zip(items, array.ravel().tolist(), strict=True)):
        raise ValueError(
            f"the items of the sequence would change as an array of {array.dtype}; "
            "store them under separate names"
        )
    return value


def _freeze_sparse(given: Any) -> Value:
    if given.ndim != 2:
        raise ValueError("a sparse array must have two dimensions; store it dense")
    csr = given.tocsr()
    form = type(given).__name__
    shape = (int(csr.shape[0]), int(csr.shape[1]))
    nonzeros, indices = csr.data[: csr.nnz], csr.indices[: csr.nnz]
    return from_csr(nonzeros, indices, csr.indptr, shape, form if form in SPARSE_FORMS else CSR)


def _tuples(item: Any) -> Any:
    return tuple(map(_tuples, item)) if isinstance(item, list) else item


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
    if not isinstance(values, (dict, Mapping)):
        raise TypeError(f"{path}: {label} must be a dict by name, not a {type(values).__name__}")
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"{path}: the names in {label} must be strings, but one is {name!r}")
    return values


def pack(record: Record) -> list[Data]:
    """Serialise a record in pieces: a checksum, the length of a JSON header, the header, data."""
    described = [
        tuple([(k, v.dtype, v.shape, v.form, len(v.data)) for k, v in part.items()])
        for part in record
    ]
    header, checksum = _dump_header(tuple(described)), xxh3_64()
    pieces = [header, *[value.data for part in record for value in part.values()]]
    for piece in pieces:
        checksum.update(piece)
    return [_PREFIX.pack(checksum.intdigest(), len(header)), *pieces]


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
_dump_header = lru_cache(maxsize=64)(dump_json)


@lru_cache(maxsize=64)
def _parse_header(text: bytes) -> _Header:
    return tuple(
        tuple(
            (key if isinstance(key, str) else tuple(key), dtype, tuple(shape), form, size)
            for key, dtype, shape, form, size in part
        )
        for part in load_json(text)
    )
