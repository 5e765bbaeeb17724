"""`Dataset` and `Variable`: looking into a source, and reading from it many times.

A large file is inspected on demand: each process looks a variable up when it is first asked for
it. Collective reads go by what rank 0 finds, so the ranks agree whatever each has looked up.
"""

from __future__ import annotations

import pickle
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from slabio import activity
from slabio.array import DistArray, Split
from slabio.cf.references import data_variables
from slabio.dataset.indexer import Indexer
from slabio.dataset.slabs import load_variables
from slabio.engine.readcache.holding import Holding
from slabio.engine.source import Source
from slabio.errors import require
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.geometry.index import Array, Shape
from slabio.loading.catalogs import including, naming_errors, open_catalog
from slabio.loading.choice import Choice
from slabio.loading.digest import summary
from slabio.loading.request import Decoding, Parts, Request, no_such_variable
from slabio.parallel.comm import Comm, collective_call, team_of
from slabio.schema import Coordinate, group_of, leaf_of, own_copy
from slabio.structs import replace
from slabio.views.decoded import cast, decoded
from slabio.views.fields import field_of
from slabio.views.labelled import Labelled
from slabio.views.ragged import counts_along, with_samples

if TYPE_CHECKING:
    from slabio.views.display import Summary

DEFAULT_CACHE = "64MiB"


class Dataset(Mapping[str, "Variable"]):
    """The variables of a source by name, coordinates included. Made by `slabio.open`.

    It is a mapping and a context manager. It keeps chunk indexes, decoded chunks and a few
    descriptors between reads, and no lock. Threads and forked processes may share it, and one that
    was opened on `SELF` can be pickled.

    Attributes
    ----------
    attrs : dict
        The file's global attributes.
    comm : Comm
        The communicator of its collective calls.
    """

    __module__ = "slabio"

    def __init__(self, catalog: Catalog, request: Request, comm: Comm, cache: int = 0) -> None:
        self._request: Request | None = request
        self._path, self.comm = request.label, comm
        self._decodes = request.decoding is not Decoding.NONE
        self._closed = False
        self._holding, self._indexers = Holding(cache), dict[str, Indexer]()
        self._adopt(catalog, request.name)

    def _adopt(self, catalog: Catalog, name: str | None) -> None:
        # A format that stores no name takes the caller's, and its default name stays valid.
        aliases: dict[str, str] = {}
        if name and catalog.nameless and name not in catalog.variables:
            aliases = {UNNAMED: name} if UNNAMED in catalog.variables else {}
            renamed = {aliases.get(key, key): v for key, v in catalog.variables.items()}
            catalog = replace(catalog, variables=renamed)
        self._catalog, self._aliases = catalog, aliases
        self.attrs = own_copy(catalog.groups.get("", {}))
        self._groups = {"": self.attrs}

    def _inspected(self, parts: Parts = None) -> Catalog:
        """Return the catalog, having inspected `parts` of the file, or all of it, if need be."""
        known = self._catalog
        found = including(known, parts, self._path)
        # Another thread may have inspected other parts meanwhile, or refreshed the dataset.
        if found is not known and self._catalog is known:
            self._catalog = found
        return found

    def _source_of(self, name: str) -> tuple[Catalog, Source]:
        """Return a variable as of the last refresh, with a catalog that has its coordinates."""
        catalog = self._catalog
        if name not in catalog.variables and isinstance(name, str):
            catalog = self._inspected([name := self._aliases.get(name, name)])
        if name not in catalog.variables:
            with suppress(ValueError):  # A store on a web server may have no list of variables.
                catalog = catalog if name in catalog.unreadable else self._inspected()
            raise no_such_variable(catalog, name, self._path)
        return catalog, catalog.variables[name]

    @property
    def groups(self) -> dict[str, dict[str, Any]]:
        """The attributes of each group, by its path. The root is ``""``."""
        for group, attrs in self._inspected().groups.items():
            if group not in self._groups:
                self._groups[group] = own_copy(attrs)
        return self._groups

    def __getstate__(self) -> dict[str, Any]:
        """Only `refresh` needs the request, whose ``order=`` may be a lambda."""
        try:
            pickle.dumps(self._request)
        except (pickle.PicklingError, AttributeError, TypeError):
            return vars(self) | {"_request": None}
        return vars(self)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Variable:
        key = name.strip("/") if isinstance(name, str) else name
        # An inspection can fail on some ranks only. It is then repeated when the variable is used,
        # so that a collective call raises on all ranks.
        with suppress(OSError):
            self._source_of(key)
        return Variable(self, key)

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        key = self._aliases.get(name.strip("/"), name.strip("/"))
        return key in self._inspected([key]).variables

    def get(self, name: str, default: Any = None) -> Any:
        # The inherited method goes through a `KeyError`, whose message lists all variables.
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(self._inspected().variables)

    def __len__(self) -> int:
        return len(self._inspected().variables)

    def _shown(self) -> tuple[list[Summary], list[Summary], str]:
        """Return what a ``repr`` shows: data variables, coordinates, and a note on any others."""
        from slabio.views.display import MOST_ROWS, Summary

        variables, data = self._inspected().variables, set(self.data_variables)
        coords = {coord for source in variables.values() for coord in source.schema.coords}
        shown = [
            Summary.of(name, source, with_span=name in coords and not self._closed)
            for name, source in list(variables.items())[:MOST_ROWS]
        ]
        more = f"and {len(variables) - MOST_ROWS} more" if len(variables) > MOST_ROWS else ""
        return [s for s in shown if s.name in data], [s for s in shown if s.name not in data], more

    def __repr__(self) -> str:
        data, coords, more = self._shown()
        rows = filter(None, [*data, *coords, more])
        return "\n  ".join([f"<Dataset {self._path!r}>", *map(str, rows)])

    def _repr_html_(self) -> str:
        from slabio.views.display import as_html

        data, coords, more = self._shown()
        sections = {"Data variables": data, "Coordinates": coords}
        note = self._path + (more and f": these variables {more}")
        return as_html("slabio.Dataset", note, sections, self.attrs)

    def to_xarray(self, **options: Any) -> Any:
        """Return it as an `xarray.Dataset` that reads values only when they are needed.

        Not collective.

        Parameters
        ----------
        **options
            Those of ``xarray.open_dataset``, such as ``chunks={}`` for dask, or ``group``.

        Examples
        --------
        >>> rain = slabio.distribute([1.0, 2.0, 4.0], dims=["x"], coords={"x": [10, 20, 30]})
        >>> slabio.save(rain, "gauges.nc", "rain")
        >>> float(slabio.open("gauges.nc", sel={"x": slice(20, 30)}).to_xarray()["rain"].mean())
        3.0
        """
        self._check_open()
        xarray = require("xarray", "xarray")
        return xarray.open_dataset(self, engine="slabio", **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give up its descriptors and cached chunks, and refuse further reads. Not collective."""
        self._closed = True
        self._indexers = {}
        self._holding.release()

    def refresh(self) -> None:
        """Take in what the source holds now: new steps, variables and files. Collective.

        Variables that were taken from the dataset before follow. If it raises, nothing changes.

        Examples
        --------
        >>> slabio.save(np.zeros(3), "live.nc", "h", append="time")
        >>> dataset = slabio.open("live.nc")
        >>> slabio.save(np.ones(3), "live.nc", "h", append="time")
        >>> dataset["h"][-1]
        array([0., 0., 0.])
        >>> dataset.refresh()
        >>> dataset["h"][-1]
        array([1., 1., 1.])
        """

        def known_request() -> Request:
            if self._request is None:
                raise ValueError(
                    f"this copy of the dataset of {self._path} cannot be refreshed, since its "
                    "order= or its options could not be pickled; open it again"
                )
            return self._request

        with collective_call("Dataset.refresh", self._path, self.comm) as team:
            self._agree_on(call="refresh")
            request = team.agree(known_request)
            known = None if self._catalog.more is None else list(self._catalog.variables)
            catalog = open_catalog(team, request, follow=True, parts=known)
        self._adopt(catalog, request.name)
        self._indexers = {}
        self._holding.release()

    @property
    def data_variables(self) -> list[str]:
        """The names of the variables that are not coordinates or cell bounds."""
        return data_variables(self._inspected())

    def load(
        self,
        names: Sequence[str] | None = None,
        split: Split = 0,
        *,
        select: Any = None,
        sel: Mapping[str, Any] | None = None,
    ) -> dict[str, DistArray]:
        """Read several variables, by default all data variables. Collective.

        A variable that lacks the split dimension is copied to every rank, and one that lacks a
        dimension of a `select` dict is not selected along it. Coordinates are read once; the
        arrays share those of several dimensions, which are therefore read-only. With
        ``list(dataset)`` as the names, bounds and unused coordinates are read too.

        Examples
        --------
        >>> u = slabio.distribute(np.ones((2, 3)), dims=("y", "x"))
        >>> slabio.save({"u": u, "depth": slabio.distribute([5, 6], dims=["y"])}, "two.nc")
        >>> {name: a.split for name, a in slabio.open("two.nc").load(split="x").items()}
        {'u': 1, 'depth': None}
        """
        wanted = split if isinstance(split, tuple | list) else () if split is None else (split,)

        def choose() -> list[tuple[Labelled, Split]]:
            catalog = self._cut(keys, select, sel)
            variables = [self._labelled(catalog, key) for key in keys]
            dims = {dim for variable in variables for dim in variable.source.schema.dims}
            counts = counts_along(catalog.variables, select if isinstance(select, Mapping) else ())
            dims |= {catalog.variables[n].schema.dims[0] for n, d in counts.items() if d in dims}
            for dim in [*wanted, *(select if isinstance(select, Mapping) else ())]:
                if isinstance(dim, str) and dim not in dims:
                    raise ValueError(f"{dim!r} is not among the dimensions {sorted(dims)}")
            chosen = _selected_alike(variables, with_samples(select, catalog.variables))
            return [(v, [a for a in wanted if _has_axis(v.source.schema.dims, a)]) for v in chosen]

        with collective_call("Dataset.load", self._path, self.comm) as team:
            self._agree_on(names=names, split=split, select=select, sel=sel)
            keys = team.from_root(partial(self._names_to_load, names))
            return dict(zip(keys, load_variables(self.comm, choose, self._path), strict=True))

    def _names_to_load(self, names: Sequence[str] | None) -> list[str]:
        if names is None:
            return self.data_variables
        names = [names] if isinstance(names, str) else names
        names = sorted(names) if isinstance(names, set | frozenset) else list(names)
        self._inspected([name.strip("/") for name in names if isinstance(name, str)])
        return list(dict.fromkeys(self[name].name for name in names))

    def _cut(self, names: Sequence[str], select: Any, sel: Any) -> Catalog:
        """Return a catalog of these variables, cut by `sel`, that has all which `select` needs."""
        self._check_open()
        keys = [self._aliases.get(name, name) for name in names]
        dims = [set(self._source_of(key)[1].schema.dims) for key in keys]
        catalog = self._inspected(keys)
        # Another variable of the group may be the coordinate that is meant, or count ragged steps.
        if sel or (isinstance(select, Mapping) and any(select.keys() - own for own in dims)):
            with suppress(ValueError):  # A store on a web server may have no list of variables.
                catalog = self._inspected([*keys, *(f"{group_of(key)}/" for key in keys)])
        choice = Choice.of(None, {"sel": sel})
        return choice.cells_of(catalog, keys[0] if len(keys) == 1 else None) if choice else catalog

    def _labelled(self, catalog: Catalog, name: str, dtype: Any = None) -> Labelled:
        """Return a variable with its coordinates, cast to `dtype`."""
        source, what = catalog.variables[self._aliases.get(name, name)], f"{self._path}: {name}"
        if dtype is not None and self._decodes:
            source = decoded(source, what, dtype)
        is_named = not catalog.nameless or name in self._aliases.values()
        return Labelled.of(catalog, name if is_named else None, cast(source, dtype, what))

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"the dataset of {self._path} is closed")

    def _agree_on(self, **arguments: Any) -> None:
        def facts() -> dict[str, str]:
            self._check_open()
            return {
                key: summary(value) for key, value in {"source": self._path, **arguments}.items()
            }

        team_of(self.comm).same(facts)


class Variable:
    """One variable of a `Dataset`. Nothing is read until it is indexed or loaded.

    ``variable[select]`` reads those cells as NumPy, and ``variable["time"]`` one field of a table
    of records. ``len`` is the length of the first dimension. None of these is collective.

    Attributes
    ----------
    name : str
        The variable's full name, ``group/name`` for a nested one.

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
        self._coords: tuple[Source, dict[str, Coordinate]] | None = None

    def __reduce__(self) -> tuple[type[Variable], tuple[Dataset, str]]:
        return Variable, (self._dataset, self.name)  # Without the coordinates that it has read.

    @property
    def _source(self) -> Source:
        return self._dataset._source_of(self.name)[1]

    @property
    def shape(self) -> Shape:
        """The length of each dimension."""
        return self._source.schema.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._source.schema.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a cell, after decoding."""
        return self._source.schema.dtype

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes. Axes without a name are ``dim_0``, ``dim_1``, ..."""
        return self._source.schema.dims

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes."""
        return own_copy(self._source.schema.attrs)

    @property
    def chunks(self) -> Shape | None:
        """The shape of the stored chunks, if it has any."""
        return self._source.schema.chunks

    @property
    def compression(self) -> str | None:
        """The name of the codec that the values are stored with, if any."""
        return self._source.schema.compression

    @property
    def coords(self) -> dict[str, Coordinate]:
        """The coordinates by name, which are read on first use. Not collective."""
        source = self._source
        if self._coords is None or self._coords[0] is not source:
            self._coords = source, self._labelled().read_coords()
        return self._coords[1]

    def _shown(self) -> tuple[Summary, list[Summary]]:
        """Return what a ``repr`` shows: the variable and its coordinates."""
        from slabio.views.display import Summary

        catalog, source = self._dataset._source_of(self.name)
        coords, is_open = Labelled.of(catalog, None, source).coords, not self._dataset._closed
        is_index = self.dims == (leaf_of(self.name),)
        own = Summary.of(self.name, source, with_span=is_open and is_index)
        return own, [Summary.of(name, coord, with_span=is_open) for name, coord in coords.items()]

    def __repr__(self) -> str:
        own, coords = self._shown()
        head = f"<Variable {self.name!r} {own.signature}>"
        return "\n  ".join([head, *map(str, [own] * bool(own.span) + coords)])

    def _repr_html_(self) -> str:
        from slabio.views.display import as_html

        own, coords = self._shown()
        sections = {"Data": [own], "Coordinates": coords}
        return as_html("slabio.Variable", self._dataset._path, sections, {})

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} has no dimensions, and so no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # Whatever its length.

    def read(
        self, select: Any = None, out: Array | None = None, *, sel: Mapping[str, Any] | None = None
    ) -> Array:
        """Read any ``select=`` form as NumPy, like ``variable[select]``. Not collective.

        Integers with missing cells come as a masked array, which is a view of `out` if given.

        Parameters
        ----------
        select
            The cells, as in `slabio.load`. By default all.
        out
            An array with the result's shape and type, and any strides, to fill and return.
        sel
            Cells by the values of their coordinates, as in `slabio.load`. They are looked up in
            each call; for a loop, give `sel` to `slabio.open`.

        Examples
        --------
        >>> slabio.save(np.arange(6).reshape(2, 3), "rows.npy")
        >>> row = np.empty(3, int)
        >>> slabio.open("rows.npy", "rows")["rows"].read(1, out=row)
        array([3, 4, 5])
        """
        if sel is None and (type(select) is not dict or select.keys() <= set(self.dims)):
            return self._indexer().read(select, out)
        dataset = self._dataset
        with naming_errors(dataset._path):
            source = self._labelled(None, sel, select).source
        return Indexer(source, dataset._holding, dataset._path).read(None, out)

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
        """Read any ``select=`` form as NumPy. Not collective.

        Of a table of records, ``variable["time"]`` reads one field without holding the others, and
        ``variable["time", :10]`` some of its cells.
        """
        if type(select) is str or (type(select) is tuple and select and type(select[0]) is str):
            return self._read_field(*([select] if type(select) is str else select))
        return self.read(select) if type(select) is dict else self._indexer().read(select)

    def _read_field(self, name: str, *select: Any) -> Array:
        dataset = self._dataset
        with naming_errors(f"{dataset._path}: {self.name}"):
            source = field_of(self._indexer().source, name)
        return Indexer(source, dataset._holding, dataset._path).read(select)

    def _indexer(self) -> Indexer:
        """Return what the dataset keeps between reads of this variable."""
        dataset = self._dataset
        indexer = dataset._indexers.get(self.name)
        if indexer is None:
            # A refresh replaces the dict, so that no thread puts a former source into the new one.
            indexers = dataset._indexers
            dataset._check_open()
            indexer = indexers[self.name] = Indexer(self._source, dataset._holding, dataset._path)
        return indexer

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asanyarray(self[...], dtype)

    def load(
        self,
        split: Split = 0,
        *,
        select: Any = None,
        sel: Mapping[str, Any] | None = None,
        dtype: Any = None,
    ) -> DistArray:
        """Read it into a `DistArray`; the arguments are those of `slabio.load`. Collective."""
        dataset = self._dataset

        def choose() -> list[tuple[Labelled, Split]]:
            return [(self._labelled(dtype, sel, select), split)]

        with collective_call("Variable.load", dataset._path, dataset.comm):
            dataset._agree_on(name=self.name, split=split, select=select, sel=sel, dtype=dtype)
            return load_variables(dataset.comm, choose, dataset._path)[0]

    def stream(
        self,
        along: int | str,
        *,
        memory: int | str = "256MiB",
        split: Split | EllipsisType = ...,
        select: Any = None,
        sel: Mapping[str, Any] | None = None,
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
        select, sel
            The cells, as in `slabio.load`. By default all.

        Examples
        --------
        >>> slabio.save(np.ones((5, 16)), "ones.h5", "v")
        >>> [block.shape for block in slabio.open("ones.h5")["v"].stream(0, memory="1KiB")]
        [(2, 16), (2, 16), (1, 16)]
        """
        from slabio.dataset import streaming

        dataset = self._dataset
        team, ledger = team_of(dataset.comm), activity.Ledger(dataset._path, dataset.comm)

        def make() -> streaming.StreamPlan:
            with naming_errors(dataset._path):
                variable = self._labelled(None, sel, select)
                return streaming.plan_stream(team, variable, along, memory, split)

        with ledger.during("Variable.stream"), team.together():
            arguments = {"along": along, "memory": memory, "split": split, "select": select}
            dataset._agree_on(name=self.name, sel=sel, **arguments)
            plan = team.from_root(make)
        return streaming.blocks(dataset.comm, plan, ledger, dataset._check_open)

    def _labelled(self, dtype: Any = None, sel: Any = None, select: Any = None) -> Labelled:
        dataset, key = self._dataset, self._dataset._aliases.get(self.name, self.name)
        catalog = dataset._cut([key], select, sel)
        variable = dataset._labelled(catalog, self.name, dtype)
        return variable.select(with_samples(select, catalog.variables, key))


def _selected_alike(variables: Iterable[Labelled], select: Any) -> Iterator[Labelled]:
    """Select from each variable, so that the coordinates that they share remain one source."""
    shared: dict[tuple[int, Any], Source] = {}
    for variable in variables:
        part = variable.select(select, lenient=True)
        # A selection by position cuts a coordinate alike only in variables of the same dimensions.
        dims = None if isinstance(select, Mapping | None) else variable.source.schema.dims
        coords = {
            n: shared.setdefault((id(variable.coords[n]), dims), c) for n, c in part.coords.items()
        }
        yield replace(part, coords=coords)


def _has_axis(dims: tuple[str, ...], axis: int | str) -> bool:
    return axis in dims if isinstance(axis, str) else -len(dims) <= axis < len(dims)
