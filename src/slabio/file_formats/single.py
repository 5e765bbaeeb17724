"""Formats that keep everything in one file, and so can be read from any storage."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.file_formats.base import Catalog, Format, Survey


class FileFormat(Format):
    """It reads through `File`, and never opens a path itself."""

    @abstractmethod
    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog | Survey:
        """`inspect`, or `inspect_in_series`, for a file in any storage."""

    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Catalog | Survey:
        return self.inspect_file(FileRef.of(path), name, options)

    def inspect_in_series(
        self, path: str, name: str | None, options: Mapping[str, Any]
    ) -> Catalog | Survey:
        return self.inspect_file(FileRef.of(path), name, options, in_series=True)
