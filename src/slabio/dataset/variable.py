"""One variable of an open dataset, and the ways to read it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio import activity
from slabio.array import DistArray, Split
from slabio.dataset import streaming
from slabio.engine.collective.reading import read_slab
from slabio.engine.source import Source, check_fits
from slabio.errors import naming
from slabio.geometry.index import Array, Shape
from slabio.geometry.partition import parse_split
from slabio.labels import Labels
from slabio.loading.request import no_such_variable
from slabio.parallel.calls import collective_call
from slabio.parallel.comm import Comm, steps_of
from slabio.schema import Coordinate, own_copy
from slabio.views.cast import cast
from slabio.views.cf import decoded
from slabio.dataset.indexer import Indexer
from slabio.views.labelled import Labelled

if TYPE_CHECKING:
    from slabio.dataset import Dataset


def load_variable(comm: Comm, choose: Callable[[], tuple[Labelled, Split]], path: str) -> DistArray:
    """Collective: rank 0 finds the labels and the bytes, and every rank reads its slab."""
    steps = steps_of(comm)

    def prepare() -> tuple[Source, Labels, tuple[int, ...]]:
        try:
            variable, split = choose()
            schema = variable.source.schema
            axes = parse_split(split, schema.dims)
        except (IndexError, KeyError, ValueError) as error:
            raise naming(path, error) from None
        check_fits(steps.balanced(schema.shape, axes).local_shape(0), schema.dtype)
        labels = Labels(variable.name, schema.dims, own_copy(schema.attrs), variable.read_coords())
        return variable.located(), labels, axes

    source, labels, axes = steps.from_root(prepare)
    partition = steps.balanced(source.schema.shape, axes)
    return DistArray(read_slab(steps, source, partition), partition, labels, comm)


class Variable:
    """One variable of a `Dataset`. Nothing is read until it is indexed or loaded.

    Examples
    --------
    >>> slabio.save(np.arange(12).reshape(3, 4), "grid.h5", "n")
    >>> with slabio.open("grid.h5") as dataset:
    ...     dataset["n"][1:, [3, 0]]
    array([[ 7,  4],
           [11,  8]])
    """

    __module__ = "slabio"

    def __init__(self, dataset: Dataset, name: str) -> None:
        self._dataset, self.name = dataset, name
        self._key = dataset._aliases.get(name, name)
        self._coords: tuple[Source, dict[str, Coordinate]] | None = None

    @property
    def _source(self) -> Source:
        """As of the dataset's last refresh."""
        catalog = self._dataset._catalog
        try:
            return catalog.variables[self._key]
        except KeyError:
            raise no_such_variable(catalog, self.name, self._dataset._path) from None

    @property
    def shape(self) -> Shape:
        return self._source.schema.shape

    @property
    def ndim(self) -> int:
        return self._source.schema.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._source.schema.dtype

    @property
    def dims(self) -> tuple[str, ...]:
        return self._source.schema.dims

    @property
    def attrs(self) -> dict[str, Any]:
        return own_copy(self._source.schema.attrs)

    @property
    def chunks(self) -> Shape | None:
        """The shape of the stored chunks, if it has any."""
        return self._source.schema.chunks

    @property
    def compression(self) -> str | None:
        return self._source.schema.compression

    @property
    def coords(self) -> dict[str, Coordinate]:
        """Read on first use. Not collective."""
        source = self._source
        if self._coords is None or self._coords[0] is not source:
            self._coords = source, self._labelled().read_coords()
        return self._coords[1]

    def __repr__(self) -> str:
        axes = ", ".join(f"{dim}: {n}" for dim, n in zip(self.dims, self.shape, strict=True))
        return f"<Variable {self.name!r} ({axes}) {self.dtype}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} has no dimensions, and so no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # Whatever its length.

    def read(self, select: Any = None, out: Array | None = None) -> Array:
        """Read any ``select=`` form as NumPy, like ``variable[select]``. Not collective.

        Parameters
        ----------
        select
            The cells, as in `slabio.load`. By default all.
        out
            An array with the result's shape and type, and any strides, to fill and return.

        Examples
        --------
        >>> slabio.save(np.arange(6).reshape(2, 3), "rows.npy")
        >>> row = np.empty(3, int)
        >>> slabio.open("rows.npy", "rows")["rows"].read(1, out=row)
        array([3, 4, 5])
        """
        return self._indexer().read(select, out)

    def read_many(self, selections: Iterable[Any], out: Array | None = None) -> Array:
        """Read selections of one shape as a batch, on the threads. Not collective.

        A chunk that several of them touch is decoded once.

        Parameters
        ----------
        selections
            Each in any ``select=`` form.
        out
            An array with the result's shape and type, to fill and return.

        Returns
        -------
        numpy.ndarray
            The results, stacked along a new first axis.

        Examples
        --------
        >>> slabio.save(np.arange(12).reshape(3, 4), "cells.h5", "n")
        >>> slabio.open("cells.h5")["n"].read_many([np.s_[2, :2], np.s_[0, 1:3]])
        array([[8, 9],
               [1, 2]])
        """
        return self._indexer().read_many(selections, out)

    def __getitem__(self, select: Any) -> Array:
        """Read any ``select=`` form as NumPy. Not collective."""
        return self.read(select)

    def _indexer(self) -> Indexer:
        """Return what the dataset keeps between reads of this variable's source."""
        dataset = self._dataset
        indexer = dataset._indexers.get(self.name)
        if indexer is None or indexer.source is not self._source or dataset._closed:
            dataset._check_open()
            indexer = Indexer(self._source, dataset._holding, dataset._path)
            dataset._indexers[self.name] = indexer
        return indexer

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def load(self, split: Split = 0, *, select: Any = None, dtype: Any = None) -> DistArray:
        """Read it into a `DistArray`; the arguments are those of `slabio.load`. Collective."""
        with collective_call("Variable.load", self._dataset._path, self._dataset.comm):
            self._dataset._agree_on(name=self.name, split=split, select=select, dtype=dtype)
            return self._load(lambda: (self._labelled(dtype).select(select), split))

    def stream(
        self,
        along: int | str,
        *,
        memory: int | str = "256MiB",
        split: Split | EllipsisType = ...,
        select: Any = None,
    ) -> Generator[DistArray, None, None]:
        """Yield it as labelled blocks that follow each other along a dimension. Collective.

        The next block is read while the caller works. Blocks end where chunks do, and have at
        least one step. Every rank must take the same number of them.

        Parameters
        ----------
        along
            An axis or dimension of what is selected.
        memory
            The budget of each rank, in bytes or as text. A rank's slab of a block takes a quarter,
            which leaves space for the next block and for two arrays of the caller's.
        split
            How each block is spread over the ranks, as in `slabio.load`. By default along the
            first other dimension, so that a rank gets the same cells of every step.
        select
            The cells, as in `slabio.load`. By default all.

        Examples
        --------
        >>> slabio.save(np.ones((5, 16)), "ones.h5", "v")
        >>> [block.shape for block in slabio.open("ones.h5")["v"].stream(0, memory="1KiB")]
        [(2, 16), (2, 16), (1, 16)]
        """
        dataset = self._dataset
        steps, ledger = steps_of(dataset.comm), activity.Ledger(dataset._path, dataset.comm)

        def make() -> streaming.Plan:
            try:
                variable = self._labelled().select(select)
                return streaming.plan_stream(steps, variable, along, memory, split)
            except (IndexError, KeyError, ValueError) as error:
                raise naming(dataset._path, error) from None

        with ledger.during("Variable.stream"), steps.together():
            arguments = {"along": along, "memory": memory, "split": split, "select": select}
            dataset._agree_on(name=self.name, **arguments)
            plan = steps.from_root(make)
        return streaming.blocks(dataset.comm, plan, ledger, dataset._check_open)

    def _load(self, choose: Callable[[], tuple[Labelled, Split]]) -> DistArray:
        return load_variable(self._dataset.comm, choose, self._dataset._path)

    def _labelled(self, dtype: Any = None) -> Labelled:
        dataset, source = self._dataset, self._source
        dataset._check_open()
        what = f"{dataset._path}: {self.name}"
        if dtype is not None and dataset._decodes:
            source = decoded(source, what, dtype)
        is_named = not dataset._catalog.nameless or self.name in dataset._aliases.values()
        name = self.name if is_named else None
        return Labelled.of(dataset._catalog, name, cast(source, dtype, what))
