"""The I/O functions of Heat 1.8 and 1.9, the Helmholtz Analytics Toolkit, on slabio's engine.

They have Heat's names, arguments and defaults, and take and return Heat arrays. Heat itself is
imported by the first call that needs it.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from slabio.file_formats.registry import formats
from slabio.heat.bridge import DNDarray
from slabio.heat.loaders import (
    load_csv,
    load_csv_from_folder,
    load_hdf5,
    load_multiple_hdf5,
    load_netcdf,
    load_npy_from_path,
    load_zarr,
)
from slabio.heat.savers import save_csv, save_hdf5, save_netcdf, save_zarr
from slabio.loading.paths import PathLike, as_path
from slabio.tensors import import_heat

__all__ = [
    "install",
    "load",
    "load_csv",
    "load_csv_from_folder",
    "load_hdf5",
    "load_multiple_hdf5",
    "load_netcdf",
    "load_npy_from_path",
    "load_zarr",
    "save",
    "save_csv",
    "save_hdf5",
    "save_netcdf",
    "save_zarr",
    "size_from_slice",
    "supports_hdf5",
    "supports_netcdf",
    "supports_pandas",
    "supports_zarr",
]

_Pair = tuple[Callable[..., DNDarray], Callable[..., None]]
_BY_EXTENSION: dict[str, _Pair] = {
    ".csv": (load_csv, save_csv),
    ".h5": (load_hdf5, save_hdf5),
    ".hdf5": (load_hdf5, save_hdf5),
    ".nc": (load_netcdf, save_netcdf),
    ".nc4": (load_netcdf, save_netcdf),
    ".netcdf": (load_netcdf, save_netcdf),
    ".zarr": (load_zarr, save_zarr),
}


def install() -> None:
    """Put these functions in place of Heat's own, for the rest of the process. Not collective.

    That covers ``heat``, ``heat.io`` and the ``save`` methods of arrays, but not the names that
    a module took earlier with ``from heat import ...``.

    Examples
    --------
    >>> import heat as ht
    >>> slabio.heat.install()
    >>> ht.load is slabio.heat.load
    True
    """
    heat = import_heat()
    for owner in (heat, heat.core, heat.io, heat.DNDarray):
        for name in __all__:
            if hasattr(owner, name):
                setattr(owner, name, globals()[name])


def load(path: PathLike, *args: Any, **kwargs: Any) -> DNDarray:
    """Call the loader that the extension names, with the other arguments. Collective.

    Examples
    --------
    >>> slabio.save(np.zeros((4, 3)), "zeros.h5", "z")
    >>> slabio.heat.load("zeros.h5", "z", split=0).shape
    (4, 3)
    """
    return _functions_for(path)[0](path, *args, **kwargs)


def save(data: DNDarray, path: PathLike, *args: Any, **kwargs: Any) -> None:
    """Call the saver that the extension names, with the other arguments. Collective.

    Examples
    --------
    >>> import heat as ht
    >>> slabio.heat.save(ht.arange(3, dtype=ht.int32, split=0), "count.nc", "n")
    >>> slabio.load("count.nc").gather()
    array([0, 1, 2], dtype=int32)
    """
    _functions_for(path)[1](data, path, *args, **kwargs)


def _functions_for(path: PathLike) -> _Pair:
    import_heat()
    extension = os.path.splitext(as_path(path))[1].lower()
    if extension not in _BY_EXTENSION:
        raise ValueError(
            f"cannot tell the format of {path}; use one of the extensions "
            f"{', '.join(_BY_EXTENSION)}, or the format's own function"
        )
    return _BY_EXTENSION[extension]


def size_from_slice(size: int, s: slice) -> tuple[int, int]:
    """Return how many of `size` cells a slice takes, and the first of them (0 if it takes none).

    Examples
    --------
    >>> slabio.heat.size_from_slice(10, slice(2, None, 3))
    (3, 2)
    """
    cells = range(size)[s]
    return len(cells), cells.start if cells else 0


def supports_hdf5() -> bool:
    """Whether HDF5 files can be used here. Not collective.

    Examples
    --------
    >>> slabio.heat.supports_hdf5()
    True
    """
    return formats()["hdf5"]


def supports_netcdf() -> bool:
    """Whether netCDF files can be used here. Not collective.

    Examples
    --------
    >>> slabio.heat.supports_netcdf()
    True
    """
    return formats()["netcdf"]


def supports_zarr() -> bool:
    """Whether Zarr stores can be used here. Not collective.

    Examples
    --------
    >>> slabio.heat.supports_zarr()
    True
    """
    return formats()["zarr"]


def supports_pandas() -> bool:
    """Whether pandas is installed, which only the `func` of `load_csv_from_folder` needs.

    Not collective.

    Examples
    --------
    >>> slabio.heat.supports_pandas()
    True
    """
    return importlib.util.find_spec("pandas") is not None
