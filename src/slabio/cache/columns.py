"""One variable over all the entries of a node, as a distributed array."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabio.array import DistArray
from slabio.cache.handle import CacheHandle, CacheNode
from slabio.cache.layout import path_of
from slabio.cache.values import SCALAR_FORMS, Record, Value, freeze
from slabio.construct import from_local
from slabio.geometry.grid import even_edges
from slabio.parallel import as_comm
from slabio.parallel.comm import team_of


class _ValueType(NamedTuple):
    """The type and shape that the variable has in some entry."""

    dtype: str
    shape: tuple[int, ...]
    scalar: bool


class _Rows:
    """One rank's values. Those of the first one's type and shape go straight into the result."""

    def __init__(self) -> None:
        self.block: NDArray[Any] | None = None
        self.items: list[NDArray[Any] | None] = []

    def add(self, array: NDArray[Any] | None, count: int) -> None:
        if array is not None:
            if self.block is None:
                self.block = np.empty((count, *array.shape), array.dtype)
            row = self.block[len(self.items)]
            if (row.dtype, row.shape) == (array.dtype, array.shape):
                row[...], array = array, row
        self.items.append(array)


def load_column(
    handle: CacheHandle, node: str, name: str, split: Any, fill_value: Any, comm: Any
) -> DistArray:
    """Implement `Cache.load`: each rank reads a run of the entries. Collective."""
    comm = as_comm(comm)
    team = team_of(comm)
    label = f"{handle.path}: {name!r} of node {node!r}"

    def facts() -> dict[str, Any]:
        if not isinstance(name, str) or name.partition("/")[0] not in Record._fields:
            raise KeyError(
                f"{label} names no variable; write 'inputs/NAME', 'outputs/NAME' "
                "or 'jacobian/OUTPUT/INPUT'"
            )
        given = {"name": name, "split": split, "fill_value": fill_value}
        return {"path": handle.path, "node": node} | {k: repr(v) for k, v in given.items()}

    def list_entries() -> NDArray[np.int64]:
        with handle.reading(node) as current:
            return np.array(current.indices(), np.int64)

    def read_share() -> dict[_ValueType, int]:
        edges = even_edges(len(indices), comm.size)
        share = indices[edges[comm.rank] : edges[comm.rank + 1]].tolist()
        kinds: dict[_ValueType, int] = {}

        def take(current: CacheNode, index: int) -> None:
            value = _pick(label, current, index, name, fill_value)
            rows.add(None if value is None else value.dense(), len(share))
            if value is not None:
                kinds.setdefault(
                    _ValueType(value.dtype, value.shape, value.form in SCALAR_FORMS), index
                )

        list(handle.visit(node, share, take))
        return kinds

    # Agreeing also waits for every rank, so what they stored before this call is listed.
    team.same(facts)
    indices = team.from_root(list_entries)
    rows = _Rows()
    kinds = {kind: i for found in team.from_all(read_share) for kind, i in found.items()}
    block = team.agree(lambda: _stack(label, rows, kinds, fill_value))
    column = from_local(
        block,
        0,
        name=name.partition("/")[2],
        dims=("entry", *(f"dim_{axis}" for axis in range(1, block.ndim))),
        coords={"entry": indices},
        comm=comm,
    )
    return column if split in (0, "entry") else column.resplit(split)


def _pick(label: str, node: CacheNode, index: int, name: str, fill_value: Any) -> Value | None:
    """Return the variable `name` of one entry, or None if `fill_value` is to stand in for it."""
    part, _, wanted = name.partition("/")
    values = getattr(node.read(index, (part,), wanted), part)
    found = [value for key, value in values.items() if path_of(key) == wanted]
    if len(found) > 1:
        raise ValueError(f"{label} fits several blocks of entry {index}; iterate over the cache")
    if not found and fill_value is None:
        names = list(map(path_of, getattr(node.read(index, (part,)), part)))
        raise KeyError(
            f"{label} is not in entry {index}, which has {names or 'nothing there'}; "
            "pass fill_value to stand in for it"
        )
    return found[0] if found else None


def _stack(label: str, rows: _Rows, kinds: dict[_ValueType, int], fill_value: Any) -> NDArray[Any]:
    """Stack this rank's values into one array. `kinds` has the kinds found on all ranks."""
    if not kinds:
        raise KeyError(f"{label} is in no entry")
    first, *others = kinds
    for kind in others:
        text = {k.dtype[1] if k.dtype[1] in "SU" else "" for k in (first, kind)}
        if kind.shape != first.shape or len(text) > 1:
            raise ValueError(
                f"{label} is {np.dtype(first.dtype)} of shape {first.shape} in entry "
                f"{kinds[first]} but {np.dtype(kind.dtype)} of shape {kind.shape} in entry "
                f"{kinds[kind]}; iterate over the cache instead"
            )
    dtype = np.result_type(*(kind.dtype for kind in kinds))
    if fill_value is not None:
        dtype = _widened(label, dtype, fill_value)
    block = rows.block
    if block is None or block.dtype != dtype:
        block = np.empty((len(rows.items), *first.shape), dtype)
    for number, array in enumerate(rows.items):
        if array is None or array.base is not block:
            block[number] = fill_value if array is None else _exactly(label, array, dtype)
    return block[:, 0] if all(kind.scalar for kind in kinds) else block


def _widened(label: str, dtype: np.dtype[Any], fill_value: Any) -> np.dtype[Any]:
    """Return the type that holds both `dtype` and `fill_value`."""
    fill = freeze(fill_value)
    if fill.form not in SCALAR_FORMS or (fill.dtype[1] in "SU") != (dtype.kind in "SU"):
        raise TypeError(f"{label} is {dtype}, which fill_value={fill_value!r} does not suit")
    # A Python number widens the type only to another kind, as NaN does integers.
    dtype = np.result_type(dtype, fill.dtype if dtype.kind in "SU" else fill_value)
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= fill_value <= np.iinfo(dtype).max:
        raise ValueError(f"{label} is {dtype}, which cannot hold fill_value={fill_value}")
    return dtype


def _exactly(label: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast to `dtype`, or raise `ValueError` if that would round integers."""
    widened = array.astype(dtype, copy=False)
    if array.dtype.kind in "iu" and dtype.kind in "fc" and widened.tolist() != array.tolist():
        raise ValueError(
            f"{label} has integers that {dtype} would round; iterate over the cache instead"
        )
    return widened
