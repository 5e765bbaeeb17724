"""Parallel I/O of large N-dimensional arrays: each MPI rank loads and saves its slab.

The public interface is what ``__all__`` lists, `slabio.heat`, `slabio.plugins` and
`slabio.zarr_pipeline`. The other modules are internal and may change.
"""

import importlib
from typing import TYPE_CHECKING

# Imported at once, since it must see every fork: the child of a rank is no rank.
from slabio.parallel import SELF as SELF
from slabio.parallel import world as world

if TYPE_CHECKING:
    from slabio.array import DistArray as DistArray
    from slabio.blank import empty as empty
    from slabio.cache import Cache as Cache
    from slabio.construct import distribute as distribute
    from slabio.construct import from_local as from_local
    from slabio.dataset.dataset import Dataset as Dataset
    from slabio.dataset.dataset import Variable as Variable
    from slabio.errors import FormatError as FormatError
    from slabio.file_formats.registry import formats as formats
    from slabio.layout import Layout as Layout
    from slabio.schema import Coordinate as Coordinate
    from slabio.verbs.convert import convert as convert
    from slabio.verbs.edit import edit as edit
    from slabio.verbs.index import index as index
    from slabio.verbs.load import load as load
    from slabio.verbs.open import open as open
    from slabio.verbs.save import save as save
    from slabio.verbs.save_async import save_async as save_async
    from slabio.verbs.writer import Writer as Writer

__version__ = "0.3.0"

_MODULES = {
    "Cache": "cache",
    "Coordinate": "schema",
    "Dataset": "dataset.dataset",
    "DistArray": "array",
    "FormatError": "errors",
    "Layout": "layout",
    "Variable": "dataset.dataset",
    "Writer": "verbs.writer",
    "convert": "verbs.convert",
    "distribute": "construct",
    "empty": "blank",
    "edit": "verbs.edit",
    "formats": "file_formats.registry",
    "from_local": "construct",
    "index": "verbs.index",
    "load": "verbs.load",
    "open": "verbs.open",
    "save": "verbs.save",
    "save_async": "verbs.save_async",
}
"""Where each public name is defined. It is imported on first use, so a script that only loads does
not pay for the code that saves."""
_SUBMODULES = ("heat", "plugins", "zarr_pipeline")

if not TYPE_CHECKING:  # A type checker that saw this function would accept any misspelt name.
    __all__ = sorted([*_MODULES, "SELF", "world"])

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"slabio.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'slabio' has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(f"slabio.{_MODULES[name]}"), name)
        return found

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
