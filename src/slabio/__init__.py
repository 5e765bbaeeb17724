"""Parallel I/O of large N-dimensional arrays: each MPI rank loads and saves its slab.

The public interface is what ``__all__`` lists, `slabio.heat` and `slabio.zarr_pipeline`. The
other modules are internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from slabio.array import DistArray
from slabio.construct import distribute, from_local
from slabio.dataset import Dataset, Variable, open
from slabio.errors import FormatError
from slabio.file_formats.registry import formats
from slabio.layout import Layout
from slabio.parallel import SELF, world
from slabio.schema import Coordinate
from slabio.verbs.convert import convert
from slabio.verbs.index import index
from slabio.verbs.load import load
from slabio.verbs.save import save
from slabio.verbs.save_async import save_async
from slabio.verbs.writer import Writer

if TYPE_CHECKING:
    from slabio.cache import Cache

__version__ = "0.2.0"

__all__ = [
    "SELF",
    "Cache",
    "Coordinate",
    "Dataset",
    "DistArray",
    "FormatError",
    "Layout",
    "Variable",
    "Writer",
    "convert",
    "distribute",
    "formats",
    "from_local",
    "index",
    "load",
    "open",
    "save",
    "save_async",
    "world",
]


def __getattr__(name: str) -> Any:
    if name == "Cache":
        return importlib.import_module("slabio.cache").Cache
    if name in ("heat", "zarr_pipeline"):
        return importlib.import_module(f"slabio.{name}")
    raise AttributeError(f"module 'slabio' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
