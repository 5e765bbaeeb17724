"""The names that slabio uses from outside zarr-python's public interface.

A release of zarr may move any of them. Each is therefore imported at its first use, as an
attribute of this module, so that a missing one stops only the work that needs it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zarr.codecs._v2 import V2Codec as V2Codec
    from zarr.core.array_spec import ArrayConfig as ArrayConfig
    from zarr.core.array_spec import ArraySpec as ArraySpec
    from zarr.core.codec_pipeline import BatchedCodecPipeline as BatchedCodecPipeline
    from zarr.core.metadata import ArrayV2Metadata as ArrayV2Metadata
    from zarr.core.metadata import ArrayV3Metadata as ArrayV3Metadata
    from zarr.core.sync import sync as sync

# For each name, its module and what cannot work without it.
_NAMES = {
    "ArrayConfig": ("zarr.core.array_spec", "Zarr arrays"),
    "ArraySpec": ("zarr.core.array_spec", "Zarr arrays"),
    "ArrayV2Metadata": ("zarr.core.metadata", "Zarr version 2"),
    "ArrayV3Metadata": ("zarr.core.metadata", "Zarr version 3"),
    "BatchedCodecPipeline": ("zarr.core.codec_pipeline", "the pipeline, text and rare codecs"),
    "V2Codec": ("zarr.codecs._v2", "Zarr version 2"),
    "sync": ("zarr.core.sync", "text and rare codecs"),
}


class IncompatibleZarrError(ImportError):
    """The installed zarr lacks a private name that the work needs."""


def _find(name: str) -> Any:
    module, feature = _NAMES[name]
    version = importlib.import_module("zarr").__version__
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise IncompatibleZarrError(
            f"zarr {version} has no {module}.{name}, which slabio needs for {feature}; upgrade "
            "slabio, or install an earlier zarr"
        ) from error


def problems() -> list[str]:
    """Return a sentence for each name that the installed zarr lacks."""
    found = []
    for name in _NAMES:
        try:
            _find(name)
        except IncompatibleZarrError as error:
            found.append(str(error))
    return found


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _find(name)
