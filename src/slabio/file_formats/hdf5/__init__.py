"""HDF5 with the stock h5py wheel: h5py handles the metadata, and the engine the values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from slabio.engine.storage.ranges import File
from slabio.file_formats import registry
from slabio.file_formats.base import Ability, Catalog, FileWriter, Format, Plan
from slabio.file_formats.capacity import Capacity
from slabio.file_formats.single import FileFormat

if TYPE_CHECKING:
    from slabio.engine.commit.transaction import Stage

SIGNATURE = b"\x89HDF\r\n\x1a\n"


def has_signature(head: bytes) -> bool:
    """Tell whether the signature is at offset 0, or after a user block of up to 2048 bytes."""
    return SIGNATURE in (head[:8], head[512:520], head[1024:1032], head[2048:2056])


def has_late_signature(file: File) -> bool:
    """Whether the signature lies behind a user block of 4096 bytes or more."""
    if file.size < 4096 + len(SIGNATURE) or file.path.lower().endswith((".pfb", ".npy", ".csv")):
        return False
    powers = range(12, (file.size - len(SIGNATURE)).bit_length())
    with file.open() as reader:
        return any(reader.holds([2**power], [SIGNATURE]) for power in powers)


class Hdf5(FileFormat):
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".hdf", ".he5")
    libraries = ("h5py", "hdf5plugin", "imagecodecs")
    abilities = Ability.ALL
    write_options = frozenset({"shuffle", "fletcher32", "unlimited"})
    compressions = (*Format.compressions, "lzf")

    def recognises(self, path: str, head: bytes) -> bool:
        return has_signature(head)

    def finds_signature(self, file: File) -> bool:
        return has_late_signature(file)

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        from slabio.file_formats.hdf5.inspection import inspect_file

        return inspect_file(file, name, in_series=in_series)

    def capacity(self, path: str, options: Mapping[str, Any]) -> Capacity:
        from slabio.file_formats.hdf5.writer import Hdf5Capacity

        return Hdf5Capacity()

    def writer(self, stage: Stage, plan: Plan) -> FileWriter:
        if plan.existing is not None and plan.existing.is_netcdf4:
            # Whatever its name, such a file must keep netCDF's conventions.
            return registry.by_name("netcdf").writer(stage, plan)
        from slabio.file_formats.hdf5.writer import Hdf5Writer

        return Hdf5Writer(stage, plan)


FORMAT = Hdf5()
