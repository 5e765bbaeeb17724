"""The source that a command line names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slabio.cli.arguments import parse_options
from slabio.engine.storage.urls import shown
from slabio.file_formats.base import Catalog, Format
from slabio.loading.catalogs import agree_on, open_catalog
from slabio.loading.paths import as_paths, expand
from slabio.loading.request import Concat, Decoding, Request
from slabio.parallel.comm import Steps


@dataclass(frozen=True)
class Wanted:
    """A source as the command line gives it: paths, a variable, and how to read and join them."""

    paths: Sequence[str]
    variable: str | None = None
    stack: str | None = None
    concat: Concat = None
    format: str | None = None
    read: Sequence[str] = ()
    """Options of the format, as ``KEY=VALUE``."""
    joining: Mapping[str, str] = field(default_factory=dict)
    """The options of a join, such as ``duplicates``."""

    @property
    def source(self) -> str | list[str]:
        """The ``source`` argument for the library. A single path may be a glob or a folder."""
        return self.paths[0] if len(self.paths) == 1 else list(self.paths)

    @property
    def label(self) -> str:
        return shown(self.paths[0]) + (", ..." if len(self.paths) > 1 else "")

    @property
    def options(self) -> dict[str, Any]:
        return {**parse_options(self.read), **self.joining}

    def files(self) -> list[str]:
        found = expand(
            as_paths(self.source), self.format, None, self.options.get("storage_options")
        )
        return found if isinstance(found, list) else [found]

    def find_format(self) -> Format:
        return self.request().format_of(self.files()[0])

    def request(self, decoding: Decoding = Decoding.ALL) -> Request:
        return Request.of(
            self.source,
            self.variable,
            None,
            decoding,
            self.concat,
            self.stack,
            self.format,
            self.options,
        )

    def open(self, steps: Steps, decoding: Decoding = Decoding.ALL) -> Catalog:
        return open_catalog(steps, agree_on(steps, lambda: self.request(decoding)))
