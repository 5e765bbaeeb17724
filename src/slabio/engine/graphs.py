"""Variables whose values a dask graph computes.

Reading such a variable part by part would compute what its parts share, such as a mean, again for
each. So `computed_tiles` runs one graph for all parts of all variables, on whatever scheduler is
active. Its tasks touch no file of ours: they return their results to the caller. So workers need
not see the target, and a task that is repeated or outlives a failed save can do no harm.
"""

from __future__ import annotations

import queue
import threading
import uuid
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slabio.engine.source import Source
from slabio.geometry.grid import Grid, edges_of
from slabio.geometry.index import Array, Indices, as_array, as_key, take
from slabio.schema import Schema
from slabio.structs import dataclass, replace


@dataclass(eq=False)
class Computed(Source):
    """A variable that is the dask array `array`."""

    schema: Schema
    array: Any

    def read(self, indices: Indices, out: Array) -> None:
        out[...] = _plain(self.part(indices).array.compute(), out.dtype)

    def grain(self) -> Grid:
        edges = (np.unique(edges_of(lengths)) for lengths in self.array.chunks)
        return Grid(self.schema.shape, tuple(edges))

    def with_axis(self, axis: int, schema: Schema) -> Computed:
        return Computed(schema, self.array[(*(slice(None),) * axis, None, ...)])

    def part(self, indices: Indices) -> Computed:
        """Return the variable of the cells at `indices`, which may repeat or be out of order."""
        array = take(self.array, [as_key(index) for index in indices])
        return Computed(replace(self.schema, shape=array.shape), array)

    def __getstate__(self) -> bytes:
        import cloudpickle  # A dask graph may hold lambdas.

        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        import cloudpickle

        vars(self).update(cloudpickle.loads(state))


def is_dask_array(values: Any) -> bool:
    """Tell whether `values` are a dask array of NumPy's numbers, whose shape is known."""
    return (
        type(values).__module__.startswith("dask.array")
        and isinstance(values._meta, np.ndarray)
        and values.dtype.kind in "biufc"
        and not np.isnan(values.size)
    )


def _plain(block: Any, dtype: np.dtype[Any]) -> Array:
    """Return a computed block as a NumPy array of the declared type; masked cells become NaN."""
    if np.ma.is_masked(block):
        if dtype.kind not in "fc":
            raise TypeError(
                f"a block of a dask array of {dtype} has masked cells; compute the array first, or "
                "fill them with dask.array.ma.filled"
            )
        block = block.astype(dtype).filled(np.nan)
    return np.asarray(block, dtype)


class TileWork(NamedTuple):
    """What to do with some tiles of a variable."""

    source: Computed
    tiles: Grid
    numbers: Collection[int]
    """The tiles that are wanted, by their numbers in C order."""
    function: Callable[[int, Array], Any]
    """Takes a tile's number and values. It may run in another process."""


class _Parcel:
    """A task's result. A scheduler keeps it until the end, so the receiver empties it."""

    def __init__(self, *content: Any) -> None:
        self.contents = [content]


def computed_tiles(works: Sequence[TileWork]) -> Generator[tuple[int, Any], None, None]:
    """Yield the result for each wanted tile as soon as it is there, with the number of its work.

    Closing the generator stops the computation.
    """
    if not any(work.numbers for work in works):
        return
    from dask.base import get_scheduler
    from dask.highlevelgraph import HighLevelGraph

    arrays = [_with_function(number, work) for number, work in enumerate(works)]
    keys = [
        (array.name, *map(int, np.unravel_index(number, work.tiles.counts)))
        for array, work in zip(arrays, works, strict=True)
        for number in work.numbers
    ]
    graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    graph, get = arrays[0].__dask_optimize__(graph, keys), get_scheduler(collections=arrays)
    is_cluster = type(getattr(get, "__self__", None)).__module__.startswith("distributed")
    for parcel in (_from_cluster if is_cluster else _from_local_scheduler)(get, graph, keys):
        while parcel.contents:
            yield parcel.contents.pop()


def _with_function(number: int, work: TileWork) -> Any:
    """Return a dask array with a block for each tile, which computes to a `_Parcel`."""
    tiles, array = work.tiles, work.source.array
    lengths = tuple(
        tuple(np.diff(np.minimum(as_array(edges), n)).tolist())
        for edges, n in zip(tiles.edges, tiles.shape, strict=True)
    )
    task = partial(_run_task, number, tiles, work.source.schema.dtype, work.function)
    return array.rechunk(lengths, method="tasks").map_blocks(
        task, name=f"slabio-{uuid.uuid4().hex}", meta=array._meta
    )


def _run_task(
    number: int,
    tiles: Grid,
    dtype: np.dtype[Any],
    function: Callable[[int, Array], Any],
    block: Any,
    block_id: tuple[int, ...] = (),
) -> _Parcel:
    shape = tuple(part.stop - part.start for part in tiles.box(block_id))
    if np.shape(block) != shape:
        raise ValueError(f"a block of a dask array has the shape {np.shape(block)}, not {shape}")
    tile = int(np.ravel_multi_index(block_id, tiles.counts)) if block_id else 0
    return _Parcel(number, function(tile, _plain(block, dtype)))


def _from_cluster(get: Any, graph: Any, keys: list[Any]) -> Iterator[_Parcel]:
    """The scheduler recomputes what a dead worker held, unless it has been fetched and released."""
    from distributed import as_completed

    futures = get(graph, keys, sync=False)
    try:
        for future in as_completed(futures, loop=get.__self__.loop):
            yield future.result()
            future.release()
    finally:
        for future in futures:
            future.release()


class _Stopped(Exception):
    """Raised in the scheduler's thread when nobody waits for results any more."""


def _from_local_scheduler(get: Any, graph: Any, keys: list[Any]) -> Iterator[_Parcel]:
    """Run the scheduler in a thread. It starts no further task while two results are waiting."""
    from dask.callbacks import Callback

    arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
    places, stopped = threading.Semaphore(2), threading.Event()

    def after_task(key: Any, result: Any, *_: Any) -> None:
        if isinstance(result, _Parcel):
            arrivals.put(result)
            places.acquire()
        if stopped.is_set():
            raise _Stopped

    def compute() -> None:
        try:
            callbacks = [*Callback.active, (None, None, None, after_task, None)]
            arrivals.put(list(get(graph, keys, callbacks=callbacks)))
        except BaseException as error:
            arrivals.put(error)

    threading.Thread(target=compute, name="slabio dask", daemon=True).start()
    try:
        while isinstance(arrived := arrivals.get(), _Parcel):
            yield arrived
            places.release()
    finally:
        stopped.set()
        places.release()
    if isinstance(arrived, BaseException):
        raise arrived
    yield from arrived  # A scheduler that knows no callbacks gives all results at the end.
