"""Writing down where every chunk of some files lies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from slabio.loading.catalogs import agree_on, warn
from slabio.loading.paths import PathLike, Sources, as_path
from slabio.loading.request import Concat, Decoding, Names, Request
from slabio.parallel.comm import collective_call
from slabio.parallel.launch import comm_of_writers
from slabio.structs import replace


def index(
    source: Sources,
    target: PathLike,
    name: Names = None,
    *,
    drop: Names = None,
    concat: Concat = None,
    stack: str | None = None,
    format: str | None = None,
    mode: str = "w",
    unsupported: str = "error",
    progress: Callable[[int, int], object] | None = None,
    comm: Any = None,
    **options: Any,
) -> None:
    """Write where every chunk of a file or a join lies, as kerchunk references. Collective.

    `open` and `load` read the index in place of the files, and so does fsspec with xarray.
    slabio also finds local files that have been moved, copied or uploaded together with the index.

    Parameters
    ----------
    source, concat, stack, format, comm, **options
        As for `open`. The files are HDF5, netCDF, NPY or PFB, local or remote. An
        earlier index may be among them, also the target itself, and its files are not read again.
    target
        A local name that ends in ``.json``, or in ``.parq`` or ``.parquet`` for a folder of
        Parquet files. It appears whole or not at all.
    name, drop
        Only these variables, with what their CF attributes name; all but these.
    mode
        ``"w"`` replaces an existing index, and ``"x"`` refuses to.
    unsupported
        Variables that references cannot express, such as those with uneven chunks or differing
        packing, are named in an error with the file and the reason. With ``"skip"`` they are left
        out, with a warning.
    progress
        Called now and then with the number of files inspected by all ranks, and the total.

    Examples
    --------
    >>> for day in range(3):
    ...     slabio.save({"T": np.full((4, 5), day)}, f"day{day}.nc", compression="gzip")
    >>> slabio.index("day*.nc", "days.json", stack="day")
    >>> slabio.open("days.json")["T"].shape
    (3, 4, 5)
    """
    # These import zarr-python and h5py.
    from slabio.file_formats.kerchunk.tables import check_target
    from slabio.references.entries import IndexDraft
    from slabio.references.survey import catalog_to_index

    def make() -> Request:
        _check_arguments(mode, unsupported, options)
        own = options | {"drop": drop}
        request = Request.of(source, name, None, Decoding.NONE, concat, stack, format, own)
        return replace(request, companions=request.name is not None, target=path)

    skip = unsupported == "skip"
    with collective_call("index", target, comm_of_writers(comm)) as team:
        path = team.agree(partial(as_path, target))
        request = agree_on(team, make, target=path, mode=mode, unsupported=unsupported)
        team.from_root(partial(check_target, path, mode == "x"))
        catalog = catalog_to_index(team, request, skip, progress or (lambda done, total: None))
        draft = team.agree(partial(IndexDraft.of, catalog, request))
        write = partial(draft.write, path=path, mode=mode, skip=skip)
        warnings = team.ask_root(partial(draft.entries, team.rank, team.size), write)
        team.agree(partial(warn, warnings))


def _check_arguments(mode: Any, unsupported: Any, options: Mapping[str, Any]) -> None:
    if mode not in ("w", "x"):
        raise ValueError(f'mode takes "w" or "x", not {mode!r}')
    if unsupported not in ("error", "skip"):
        raise ValueError(f'unsupported takes "error" or "skip", not {unsupported!r}')
    if given := [
        key for key in ("dtype", "decode", "select", "sel", "points", "cache") if key in options
    ]:
        raise TypeError(
            f"an index describes values as they are stored; pass {given[0]}= when you read it"
        )
