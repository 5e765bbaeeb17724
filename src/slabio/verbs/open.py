"""`open`: lazy access to the variables of a source."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from slabio.dataset.dataset import DEFAULT_CACHE, Dataset
from slabio.engine.sizes import parse_cache
from slabio.loading.catalogs import agree_on, open_catalog
from slabio.loading.paths import Sources
from slabio.loading.request import Concat, Names, Request
from slabio.parallel.comm import collective_call
from slabio.parallel.launch import as_comm


def open(
    source: Sources,
    name: Names = None,
    *,
    drop: Names = None,
    sel: Mapping[str, Any] | None = None,
    points: Mapping[str, Any] | None = None,
    dtype: Any = None,
    decode: bool | Literal["mask"] = True,
    concat: Concat = None,
    stack: str | None = None,
    format: str | None = None,
    comm: Any = None,
    cache: int | str = DEFAULT_CACHE,
    **options: Any,
) -> Dataset:
    """Read the metadata of a source, for lazy access to its variables. Collective.

    The arguments are those of `load`. With a `name`, the dataset may hold only that variable
    and its coordinates. A list of names gives those variables with all that their CF attributes
    refer to, and `drop` gives all but some; both take wildcards. `sel` and `points` cut every
    variable that has the dimensions. `cache` bounds the memory for decoded chunks that were read
    in part, and 0 turns that off. The datasets of a process that ask for the same size share one
    cache.

    Examples
    --------
    >>> slabio.save({"a": np.zeros((2, 3))}, "one.h5", attrs={"title": "zeros"})
    >>> with slabio.open("one.h5") as dataset:
    ...     dataset.attrs, dataset["a"].shape
    ({'title': 'zeros'}, (2, 3))
    """
    communicator = as_comm(comm)
    with collective_call("open", source, communicator) as team:
        options |= {"drop": drop, "sel": sel, "points": points}
        make = partial(Request.of, source, name, dtype, decode, concat, stack, format, options)
        request, capacity = agree_on(team, make), team.agree(partial(parse_cache, cache))
        catalog = open_catalog(team, request, follow=True, parts=())
        return Dataset(catalog, request, communicator, capacity)
