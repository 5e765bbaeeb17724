"""The engine as a codec pipeline for zarr-python.

zarr-python imports this module in every program, whether the pipeline is chosen or not. The import
must therefore be quick and must never fail: if the pipeline cannot be built on the installed zarr,
only a program that chooses it gets an error.
"""

from typing import Any, NoReturn

__all__ = ["Pipeline"]

try:
    from slabio.zarr_pipeline._pipeline import Pipeline
except Exception as error:  # A changed base class can raise anything.
    _cause = error

    class Pipeline:  # type: ignore[no-redef]
        """Stands in for the pipeline, and tells whoever chooses it why it cannot be used."""

        @classmethod
        def from_codecs(cls, *args: Any, **kwargs: Any) -> NoReturn:
            raise ImportError(f"slabio's pipeline cannot be used: {_cause}") from _cause

        from_array_metadata_and_store = from_codecs


Pipeline.__module__ = __name__  # zarr registers the class under its module and name.
