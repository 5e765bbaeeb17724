"""ParFlow's binary files: ``.pfb``, its ``.dist`` companion, and the sparse ``.pfsb``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.ranges import File
from slabio.file_formats.base import Ability, Catalog, FileWriter, Plan
from slabio.file_formats.pfb.planes import marker_of
from slabio.file_formats.pfb.reader import inspect
from slabio.file_formats.pfb.writer import PfbWriter, files_of, is_series
from slabio.file_formats.single import FileFormat


class Pfb(FileFormat):
    """It has no signature, so it is known by its suffix alone."""

    name = "pfb"
    suffixes = (".pfb", ".pfsb")
    abilities = Ability.WRITE
    write_options = frozenset({"topology", "origin", "spacing", "faces"})

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        return inspect(file, in_series=in_series)

    def stored_type(self, dtype: np.dtype[Any], path: str) -> np.dtype[Any]:
        if dtype.kind not in "biuf":
            raise TypeError(f"{path}: PFB holds real numbers, not {dtype}")
        return np.dtype(np.float64)

    def missing_marker(self, path: str) -> float:
        return float(marker_of(path))

    def numbered_files(self, path: str) -> dict[int, list[str]] | None:
        return files_of(path) if is_series(path) else None

    def writer(self, stage: Stage, plan: Plan) -> FileWriter:
        if stage.path.lower().endswith(".pfsb"):
            raise ValueError(f"{stage.path}: sparse files can be read but not written; use .pfb")
        return PfbWriter(stage, plan)


FORMAT = Pfb()
