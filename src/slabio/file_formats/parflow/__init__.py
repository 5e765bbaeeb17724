"""A whole ParFlow run, opened by its ``RUN.out.pfmetadata``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slabio.file_formats.base import Format, Survey


class Parflow(Format):
    name = "parflow"
    suffixes = (".pfmetadata",)
    read_options = frozenset({"time_units", "mask"})

    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Survey:
        from slabio.file_formats.parflow.run import Run

        return Run.of(path, name, options.get("time_units"), bool(options.get("mask", True)))


FORMAT = Parflow()
