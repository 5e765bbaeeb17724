"""The arguments of a save, checked against what its format can do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slabio.engine.probing import status
from slabio.formats import registry
from slabio.formats.base import Ability, Format
from slabio.geometry.index import Shape
from slabio.loading.paths import as_path
from slabio.views.cast import parse_dtype

_LEVELS = {"gzip": range(10), "zstd": range(-7, 23), "blosc": range(10)}


@dataclass(frozen=True)
class GrowingRegion:
    """A ``region=`` by netCDF's rules: its variable is created or lengthened to hold it.

    Unlike a plain region it obeys ``mode=``, so with ``"w"`` it replaces the file.
    """

    cells: tuple[Any, ...]
    """One index for each axis, none of them counted from the end of an unlimited axis."""
    shape: Shape
    """The shape that the variable must have at least."""
    dims: tuple[str, ...]
    """The dimensions of the variable, if it has to be created."""
    initial_shape: Shape
    """Their lengths before the save."""


@dataclass(frozen=True)
class UnmarkedFill:
    """A ``fill_value=`` that unwritten cells read as, but that does not mark cells as missing."""

    value: Any


@dataclass(frozen=True)
class Settings:
    path: Any
    mode: str = "w"
    append: str | None = None
    region: Any = None
    dtype: Any = None
    chunks: Any = None
    compression: str | None = None
    level: int | None = None
    fill_value: Any = None
    durable: bool = False
    format: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def updates(self) -> bool:
        """Whether the save keeps what the file already holds."""
        return self.mode == "a" or self.append is not None or self.needs_file

    @property
    def needs_file(self) -> bool:
        """Whether the file must exist already."""
        return self.region is not None and not isinstance(self.region, GrowingRegion)

    def normalised(self) -> Settings:
        """The settings in canonical form, after every check that needs no file."""
        path = as_path(self.path)
        if self.mode not in ("w", "x", "a"):
            raise ValueError(f'{path}: mode must be "w", "x" or "a", not {self.mode!r}')
        if self.append is not None and not (isinstance(self.append, str) and self.append):
            raise TypeError(f"{path}: append takes the name of a dimension, not {self.append!r}")
        if self.region is not None and (self.append is not None or self.mode == "x"):
            raise ValueError(f'{path}: region= goes with neither append= nor mode="x"')
        dtype = None if self.dtype is None else parse_dtype(self.dtype)
        chunks = self.chunks.tolist() if isinstance(self.chunks, np.ndarray) else self.chunks
        return replace(self, path=path, dtype=dtype, chunks=None if chunks is False else chunks)

    def choose_format(self) -> Format:
        """The format of the existing file for an update, and otherwise that of the extension.

        A file that is replaced keeps its format if the extension names none.
        """
        exists = not registry.is_url(self.path) and status(self.path, follow=True) is not None
        by_content = exists and (self.updates or registry.by_suffix(self.path) is None)
        return registry.choose(self.path, self.format, existing=by_content)

    def check(self, format: Format, variables: int, has_attrs: bool) -> None:
        needs = {
            "be written": (True, Ability.WRITE),
            "hold several variables": (variables > 1, Ability.LABELS),
            "hold attrs=": (has_attrs, Ability.LABELS),
            "hold a fill_value=": (self.fill_value is not None, Ability.LABELS),
            'take further variables with mode="a"': (
                self.mode == "a" and self.region is None,
                Ability.LABELS,
            ),
            "be chunked": (self.chunks is not None, Ability.CHUNKS),
            "be compressed": (
                self.compression not in (None, "none") or self.level is not None,
                Ability.CHUNKS,
            ),
            "be extended with append=": (self.append is not None, Ability.APPEND),
            "be updated with region=": (self.region is not None, Ability.REGION),
        }
        for what, (asked, ability) in needs.items():
            if asked and ability not in format.abilities:
                raise ValueError(
                    f"{self.path}: {format.name} cannot {what}; HDF5, netCDF and Zarr can"
                )
        registry.check_options(self.path, format, self.options, format.write_options)
        compression = self.compression or format.default_compression
        if compression not in format.compressions:
            raise ValueError(
                f"{self.path}: compression must be one of {', '.join(format.compressions)}, not "
                f"{compression!r}"
            )
        if self.level is not None and self.level not in (levels := _LEVELS.get(compression, ())):
            allowed = (
                f"is from {levels[0]} to {levels[-1]} for {compression}"
                if levels
                else "needs compression= gzip, zstd or blosc"
            )
            raise ValueError(f"{self.path}: level={self.level!r} is not possible; it {allowed}")
