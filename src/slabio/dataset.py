"""Looking into a file without reading its values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np

from slabio.array import DistArray, Split
from slabio.engine.collective.reading import read_slab
from slabio.engine.held.holding import Holding
from slabio.engine.sizes import parse_cache
from slabio.engine.source import Source, check_fits
from slabio.errors import naming
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.file_formats.conventions import data_variables
from slabio.geometry.index import Array, Shape
from slabio.geometry.partition import parse_split
from slabio.labels import Labels
from slabio.loading.catalogs import agree_on, open_catalog
from slabio.loading.digest import summary
from slabio.loading.paths import Sources
from slabio.loading.request import Concat, Request, no_such_variable
from slabio.parallel.comm import Comm, steps_of
from slabio.parallel.launch import as_comm
from slabio.schema import Coordinate, own_copy
from slabio.views.cast import cast
from slabio.views.cf import decoded
from slabio.views.indexer import Indexer
from slabio.views.labelled import Labelled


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
        self._source = dataset._catalog.variables[dataset._aliases.get(name, name)]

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

    @cached_property
    def coords(self) -> dict[str, Coordinate]:
        """Read on first use. Not collective."""
        return self._labelled().read_coords()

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
        with steps_of(self._dataset.comm).together():
            self._dataset._agree_on(name=self.name, split=split, select=select, dtype=dtype)
            return self._load(lambda: (self._labelled(dtype).select(select), split))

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


class Dataset(Mapping[str, Variable]):
    """The variables of a source by name, coordinates included. Made by `slabio.open`.

    It keeps chunk indexes, decoded chunks and a few descriptors between reads, and no lock. Threads
    and forked processes may share it, and one that was opened on `SELF` can be pickled.

    Attributes
    ----------
    attrs : dict
        The file's global attributes.
    groups : dict
        The attributes of each group, by its path. The root is ``""``.
    """

    __module__ = "slabio"

    def __init__(
        self,
        catalog: Catalog,
        path: str,
        comm: Comm,
        decodes: bool,
        name: str | None = None,
        cache: int = 0,
    ) -> None:
        # A format that stores no name takes the caller's, and its default name stays valid.
        self._aliases: dict[str, str] = {}
        if name and catalog.nameless and name not in catalog.variables:
            self._aliases = {UNNAMED: name} if UNNAMED in catalog.variables else {}
            renamed = {self._aliases.get(key, key): v for key, v in catalog.variables.items()}
            catalog = replace(catalog, variables=renamed)
        self._catalog, self._path, self.comm, self._decodes = catalog, path, comm, decodes
        self.groups = {name: own_copy(attrs) for name, attrs in catalog.groups.items()}
        self.attrs = self.groups.setdefault("", {})
        self._closed = False
        self._holding, self._indexers = Holding(cache), dict[str, Indexer]()

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Variable:
        key = name.strip("/") if isinstance(name, str) else name
        if key not in self._catalog.variables and key not in self._aliases:
            raise no_such_variable(self._catalog, name, self._path)
        return Variable(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.variables)

    def __len__(self) -> int:
        return len(self._catalog.variables)

    def __repr__(self) -> str:
        return "\n  ".join([f"<Dataset {self._path!r}>", *map(repr, self.values())])

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """Give up its descriptors and cached chunks, and refuse further reads. Not collective."""
        self._closed = True
        self._indexers.clear()
        self._holding.release()

    @property
    def data_variables(self) -> list[str]:
        """The names of the variables that are not coordinates or cell bounds."""
        return data_variables(self._catalog)

    def load(
        self, names: Sequence[str] | None = None, split: Split = 0, *, select: Any = None
    ) -> dict[str, DistArray]:
        """Read several variables, by default all data variables. Collective.

        A variable that lacks the split dimension is copied to every rank, and one that lacks a
        dimension of a `select` dict is not selected along it.

        Examples
        --------
        >>> u = slabio.distribute(np.ones((2, 3)), dims=("y", "x"))
        >>> slabio.save({"u": u, "depth": slabio.distribute([5, 6], dims=["y"])}, "two.nc")
        >>> {name: a.split for name, a in slabio.open("two.nc").load(split="x").items()}
        {'u': 1, 'depth': None}
        """
        with steps_of(self.comm).together():
            self._agree_on(names=names, split=split, select=select)
            wanted = split if isinstance(split, tuple | list) else () if split is None else (split,)

            def choose_all() -> list[Variable]:
                listed = (
                    self.data_variables
                    if names is None
                    else [names]
                    if isinstance(names, str)
                    else names
                )
                # A set has another order in each process.
                ordered = sorted(listed) if isinstance(listed, set | frozenset) else listed
                variables = [self[name] for name in ordered]
                dims = {dim for variable in variables for dim in variable.dims}
                for dim in [*wanted, *(select if isinstance(select, Mapping) else ())]:
                    if isinstance(dim, str) and dim not in dims:
                        raise ValueError(
                            f"{self._path}: {dim!r} is not among the dimensions {sorted(dims)}"
                        )
                return variables

            def choose(variable: Variable) -> tuple[Labelled, Split]:
                labelled = variable._labelled().select(select, lenient=True)
                dims = labelled.source.schema.dims
                return labelled, [
                    axis
                    for axis in wanted
                    if (axis in dims if isinstance(axis, str) else -len(dims) <= axis < len(dims))
                ]

            return {
                v.name: v._load(partial(choose, v)) for v in steps_of(self.comm).agree(choose_all)
            }

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"the dataset of {self._path} is closed")

    def _agree_on(self, **arguments: Any) -> None:
        def facts() -> dict[str, str]:
            self._check_open()
            return {
                key: summary(value) for key, value in {"source": self._path, **arguments}.items()
            }

        steps_of(self.comm).same(facts)


def open(
    source: Sources,
    name: str | None = None,
    *,
    dtype: Any = None,
    decode: bool | Literal["mask"] = True,
    concat: Concat = None,
    stack: str | None = None,
    format: str | None = None,
    comm: Any = None,
    cache: int | str = "64MiB",
    **options: Any,
) -> Dataset:
    """Read the metadata of a source, for lazy access to its variables. Collective.

    The arguments are those of `load`. With a `name`, the dataset may hold only that variable
    and its coordinates. `cache` bounds the memory for decoded chunks that were read in part, and
    0 turns that off. The datasets of a process that ask for the same size share one cache.

    Examples
    --------
    >>> slabio.save({"a": np.zeros((2, 3))}, "one.h5", attrs={"title": "zeros"})
    >>> with slabio.open("one.h5") as dataset:
    ...     dataset.attrs, dataset["a"].shape
    ({'title': 'zeros'}, (2, 3))
    """
    communicator = as_comm(comm)
    steps = steps_of(communicator)
    with steps.together():
        make = partial(Request.of, source, name, dtype, decode, concat, stack, format, options)
        request, capacity = agree_on(steps, make), steps.agree(partial(parse_cache, cache))
        catalog = open_catalog(steps, request)
        return Dataset(catalog, request.label, communicator, bool(decode), request.name, capacity)
