"""Looking into a file without reading its values."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

from slabio.array import DistArray, Split
from slabio.dataset.variable import Variable
from slabio.engine.readcache.holding import Holding
from slabio.engine.sizes import parse_cache
from slabio.file_formats.base import UNNAMED, Catalog
from slabio.file_formats.conventions import data_variables
from slabio.loading.catalogs import agree_on, open_catalog
from slabio.loading.digest import summary
from slabio.loading.paths import Sources
from slabio.loading.request import Concat, Decoding, Request, no_such_variable
from slabio.parallel.calls import collective_call
from slabio.parallel.comm import Comm, steps_of
from slabio.parallel.launch import as_comm
from slabio.schema import own_copy
from slabio.dataset.indexer import Indexer
from slabio.views.labelled import Labelled

__all__ = ["Dataset", "Variable", "open"]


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
        self.groups = {group: own_copy(attrs) for group, attrs in catalog.groups.items()}
        self.attrs = self.groups.setdefault("", {})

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

        with collective_call("Dataset.refresh", self._path, self.comm) as steps:
            self._agree_on(call="refresh")
            request = steps.agree(known_request)
            catalog = open_catalog(steps, request, follow=True)
        self._adopt(catalog, request.name)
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
        with collective_call("Dataset.load", self._path, self.comm):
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
    with collective_call("open", source, communicator) as steps:
        make = partial(Request.of, source, name, dtype, decode, concat, stack, format, options)
        request, capacity = agree_on(steps, make), steps.agree(partial(parse_cache, cache))
        return Dataset(open_catalog(steps, request, follow=True), request, communicator, capacity)
