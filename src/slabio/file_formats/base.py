"""What a format provides: it inspects a file, or lays one out and finishes it.

Everything here runs on one rank, except `Survey.scan`. No format communicates.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from slabio.cf.casts import ROUNDING_RECORDS
from slabio.engine.source import Source
from slabio.engine.storage.ranges import File
from slabio.file_formats.capacity import Capacity
from slabio.geometry.grid import BlockIndex, Overlap
from slabio.geometry.index import Array, Indices, Shape
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.engine.commit.transaction import Transaction
    from slabio.engine.sink import Sink

UNNAMED = "data"
"""The name of an array that has none."""
OUTLINE = ""
"""As the `name` of `Format.inspect`: no variable is needed yet, only the root's attributes."""
FEW_OBJECTS = 64
"""The outline of a file with at most so many variables and groups is its whole catalog."""
MOST_STEPS = 2**31 - 1
MEANING_ATTRS = (
    *("scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value"),
    *("valid_range", "valid_min", "valid_max", "actual_range", "units", "calendar"),
    *("flag_values", "flag_masks", "flag_meanings"),
    *ROUNDING_RECORDS,
)
"""The attributes that say what a variable's numbers mean, which a join reads in every file."""


@dataclass(frozen=True, eq=False)
class Catalog:
    """The contents of a file. It is sent to every rank, so it holds no open files."""

    variables: Mapping[str, Source]
    """The variables, coordinates included, by full name: ``group/name``."""
    groups: Mapping[str, Attrs] = field(default_factory=dict)
    """The attributes of each group. The root is ``""``."""
    plain: Source | None = None
    """What `load` gives without a name, if that is not the only data variable."""
    nameless: bool = False
    """The format stores no name for its one data variable, so any name finds it."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Facts that ``slabio info`` prints, in JSON's types. No other code may depend on them."""
    warnings: tuple[str, ...] = ()
    is_abridged: bool = False
    """Whether attributes may be those of another file of the same series.

    Only `MEANING_ATTRS` and references to other variables are then sure to be this file's own.
    """
    dims: Mapping[str, int] = field(default_factory=dict)
    """The lengths of shared dimensions by ``group/name``, in a catalog of only some variables."""
    version: int | None = None
    """The version of the format, where an update must keep it: Zarr 2 or 3, or CDF-1, 2 or 5."""
    is_netcdf4: bool = False
    """Whether an HDF5 file follows netCDF-4's conventions, which an update must keep."""
    step: int | None = None
    """The number of the one step of a series that the file holds, if its name tells that."""
    steps: range | None = None
    """The numbers of the steps, if the file holds a run of them along its first axis."""
    has_nominal_coords: bool = False
    """Whether writers often leave the coordinates unset, so a join only warns if they differ."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """For each variable that exists but cannot be read, by full name, a message that says why."""
    file: File | None = None
    """The HDF5 or netCDF file, or the first of a join, from which a copy takes its structure."""
    opaque: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By group, a phrase for each attribute or member that only the same format can hold."""
    extras: tuple[str, ...] = ()
    """A phrase for each thing without values that other formats lack, such as a dangling link."""
    more: Callable[[Sequence[str] | None], Catalog] | None = None
    """Inspects further parts of the same file; None if this catalog is whole. It is picklable.

    Given None, it returns the whole catalog. Given full names, it returns a catalog of those that
    exist and visits nothing else. A variable comes with its coordinates, their bounds and the
    groups above it; a shared dimension is an entry of `dims`; and ``"group/"`` stands for the
    variables directly in a group, as ``"/"`` does for those of the root. It raises
    `FileChangedError` if the file is no longer the one that this catalog describes.
    """

    def including(self, names: Iterable[str] | None) -> Catalog:
        """Return this catalog with the parts `names` inspected too, or with everything for None.

        The variables that it has keep their sources.
        """
        lacking = None if names is None else [n for n in names if n not in self.variables]
        if self.more is None or lacking == []:
            return self
        found = self.more(lacking)
        return replace(
            self,
            variables={**found.variables, **self.variables},
            groups={**found.groups, **self.groups},
            unreadable={**found.unreadable, **self.unreadable},
            opaque={**found.opaque, **self.opaque},
            dims={**found.dims, **self.dims},
            extras=tuple(dict.fromkeys(self.extras + found.extras)),
            warnings=tuple(dict.fromkeys(self.warnings + found.warnings)),
            is_netcdf4=self.is_netcdf4 or found.is_netcdf4,
            more=found.more and self.more,
        )


class Survey(ABC):
    """An inspection that is too much work for one rank.

    Every rank gets it, and scans some parts.
    """

    @property
    @abstractmethod
    def parts(self) -> Sequence[Any]: ...

    @abstractmethod
    def scan(self, part: Any) -> Any:
        """Inspect one part. The result is sent to all ranks, so it should be small."""

    def scan_all(self, parts: Sequence[Any]) -> list[Any]:
        """Inspect the consecutive parts that fall to one rank."""
        return [self.scan(part) for part in parts]

    @abstractmethod
    def finish(self, results: Sequence[Any]) -> Catalog | Survey:
        """Combine the results, which are in the order of `parts`. It runs on every rank."""


def finish_alone(found: Catalog | Survey) -> Catalog:
    """Run a survey to its end in this process, and return the catalog."""
    while isinstance(found, Survey):
        found = found.finish(found.scan_all(found.parts))
    return found


@dataclass(frozen=True, eq=False)
class Change:
    """New values for cells of an existing variable."""

    shape: Shape
    """The variable's shape afterwards: larger after an append, and smaller after a rewind."""
    target: Indices
    """The cells that will be written, strictly ascending."""


@dataclass(frozen=True, eq=False)
class Origin:
    """The source of a copy into a new file of the same format, which keeps all that it can."""

    file: File | None
    """As `Catalog.file`."""
    version: int | None
    """As `Catalog.version`."""
    is_whole: bool
    """Whether the copy is of the file, and not of variables that are chosen by name."""
    unreadable: frozenset[str] = frozenset()
    """The objects that slabio cannot read, and that the format's library is to copy."""
    verbatim: frozenset[str] = frozenset()
    """The variables that keep their type and their stored values, if joined or selected."""
    untouched: Mapping[str, File] = field(default_factory=dict)
    """Those of them that are neither joined nor selected, each with the file that holds it."""
    homes: Mapping[str, File] = field(default_factory=dict)
    """The first file that holds each variable, where that is not `file`, as in a merge."""
    unplanned: frozenset[str] = frozenset()
    """In a copy that changes nothing: small datasets that HDF5 copies without their inspection."""


@dataclass(frozen=True, eq=False)
class Plan:
    """What one save does to a file. It has been checked against what the file holds."""

    created: Mapping[str, Schema]
    """New variables by full name. Their `chunks` and `level` are None unless asked for."""
    changed: Mapping[str, Change]
    groups: Mapping[str, Attrs]
    """Attributes to set, by group."""
    options: Mapping[str, Any]
    """The write options of the format."""
    existing: Catalog | None = None
    """What the file holds, if it is updated and not replaced."""
    nameless: bool = False
    """Whether the caller gave the one data variable no name."""
    coordinates: Mapping[str, Source] = field(default_factory=dict)
    """The values of the coordinates, for formats that keep them in a header."""
    variable_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The options that replace `options` for single new variables, by full name."""
    growing: frozenset[str] = frozenset()
    """The dimensions that the call itself makes unlimited, with ``append=`` or ``unlimited=``."""
    stepping: Mapping[str, int] = field(default_factory=dict)
    """The variables that may get further steps after these, each with the axis of its steps."""
    mode: str | None = "w"
    """The caller's ``mode=``, which tells a series of files what to do with the old series."""
    blank: frozenset[str] = frozenset()
    """New variables without values. A format that can leave their chunks out gives them no sink."""
    first_step: int | None = None
    """For a series of files: the number of the first, if no coordinate numbers them."""
    origin: Origin | None = None

    def reach(self, name: str, shape: Shape) -> Shape:
        """The shape that a variable's sink must cover: `shape`, with room for all later steps."""
        axis = self.stepping.get(name)
        return shape if axis is None else (*shape[:axis], MOST_STEPS, *shape[axis + 1 :])

    def options_of(self, name: str) -> Mapping[str, Any]:
        return self.variable_options.get(name, self.options)

    @property
    def only(self) -> tuple[str, Schema]:
        """The one new data variable, for formats that hold no more."""
        coords = {name for schema in self.created.values() for name in schema.coords}
        data = [item for item in self.created.items() if item[0] not in coords]
        return (data or list(self.created.items()))[0]


class FileWriter(ABC):
    """A file while it is written. After `lay_out`, the ranks write; then comes `finish`."""

    @abstractmethod
    def lay_out(self) -> Mapping[str, Sink]:
        """Define the plan's variables, and return a sink for each that is to be written."""

    def reserve(
        self, name: str, cells: Sequence[BlockIndex], sizes: Sequence[int]
    ) -> Sequence[int]:
        """Give the encoded units of a `PackedSink` their offsets."""
        raise NotImplementedError

    def put(self, name: str, unit: Overlap, block: Array) -> None:
        """Write a unit of a `LibrarySink`."""
        raise NotImplementedError

    def extend(self, name: str, shape: Shape) -> None:
        """Lengthen a variable of the plan's `stepping`, before the ranks write its next steps."""
        raise NotImplementedError

    def flush(self) -> bool:
        """`finish`, but stay open if the format can. True if `resume` may follow the commit."""
        self.finish()
        return False

    def can_resume(self, path: str) -> bool:
        """Whether `resume` may follow after a time in which other writers could take the file."""
        return False

    def resume(self, stage: Any) -> Mapping[str, Sink]:
        """Go on in the next transaction, and give the sinks of the plan's `stepping`."""
        raise NotImplementedError

    def free_space(self) -> None:  # noqa: B027
        """After a rewind is committed, give back the space of the steps that it has dropped."""

    def finish(self) -> None:  # noqa: B027
        """Complete the metadata. Every rank has closed its files; the stage commits next."""

    def close(self) -> None:  # noqa: B027
        """Release what is still open, after `finish` or after a failure."""


class Ability(enum.Flag):
    """What can be saved in a format. Asking for anything else is an error."""

    NONE = 0
    WRITE = enum.auto()
    LABELS = enum.auto()
    """Many named variables, with dimensions, coordinates and attributes; also ``mode="a"``."""
    CHUNKS = enum.auto()
    """Chunks and compression."""
    APPEND = enum.auto()
    REGION = enum.auto()
    MISSING = enum.auto()
    """Missing cells of any number type: the writer marks those that ``_FillValue`` names."""
    ALL = WRITE | LABELS | CHUNKS | APPEND | REGION | MISSING


class Format(ABC):
    """A file format. An instance is registered in the entry-point group ``slabio.formats``.

    Importing its module must be cheap, so it imports the format's library in its methods.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """The extensions of its files, in lower case and with the dot."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The modules that must be installed for the format to be usable."""
    abilities: ClassVar[Ability] = Ability.NONE
    read_options: ClassVar[frozenset[str]] = frozenset()
    write_options: ClassVar[frozenset[str]] = frozenset()
    compressions: ClassVar[tuple[str, ...]] = ("gzip", "zstd", "blosc", "none")
    """What ``compression=`` may name, if the format has `Ability.CHUNKS`."""
    default_compression: ClassVar[str] = "none"
    shuffles_in_blosc: ClassVar[bool] = False
    """Whether the format has no shuffle of its own, so that a shuffled codec becomes Blosc's."""
    shares_dims: ClassVar[bool] = False
    """Whether a dimension's name stands for one length in a whole group."""
    hidden_attrs: ClassVar[frozenset[str]] = frozenset()
    """Attribute names that the format keeps for itself."""
    has_netcdf_types: ClassVar[bool] = False
    """Whether booleans, dates, byte strings and NaN need netCDF's conventions to be understood."""
    grows_anywhere: ClassVar[bool] = False
    """Whether an append can extend any dimension, also one that was not created unlimited."""
    remote: ClassVar[bool] = False
    """Whether paths may be URLs."""
    wraps: ClassVar[tuple[str, ...]] = ()
    """For an archive: the formats that it may hold. ``format=`` may name those in its place."""
    is_incidental: ClassVar[bool] = False
    """Whether its files, such as ``.json``, are passed over in a folder that holds other arrays."""

    def recognises(self, path: str, head: bytes) -> bool:
        """Tell whether a file has this format's signature. `head` is its first 4 KiB, if any."""
        return False

    def finds_signature(self, file: File) -> bool:
        """Look past the head of a file that no format has recognised by it."""
        return False

    @abstractmethod
    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Catalog | Survey:
        """Describe a file without reading its values.

        If the variable `name` exists, the catalog needs only it and its coordinates; for `OUTLINE`
        it needs no variable. A catalog that is not whole says how to get `Catalog.more`.
        """

    def outline_in(self, stage: Transaction, options: Mapping[str, Any]) -> Catalog | Survey:
        """Return the `OUTLINE` of the file that a transaction has just been entered for."""
        return self.inspect(stage.path, OUTLINE, options)

    def label_type(
        self, schema: Schema, path: str, options: Mapping[str, Any], existing: Catalog | None
    ) -> np.dtype[Any]:
        """Return the type in which a new coordinate or time is stored. The cast must be exact."""
        return schema.dtype

    def takes_chunks(self, path: str, options: Mapping[str, Any], existing: Catalog | None) -> bool:
        """Tell whether the variables of this file can have chunks and compression."""
        return Ability.CHUNKS in self.abilities

    def capacity(self, path: str, options: Mapping[str, Any]) -> Capacity | None:
        """Return what a new file with these options can hold, for a format of many variables."""
        return None

    def stored_type(self, dtype: np.dtype[Any], path: str) -> np.dtype[Any]:
        """Return the type in which values of `dtype` are stored. The cast must be exact."""
        return dtype

    def missing_marker(self, path: str) -> float | None:
        """For a format without attributes: what it stores for a missing float, if not NaN."""
        return None

    def stage(self, path: str, options: Mapping[str, Any], **settings: Any) -> Transaction:
        """The stage for a save with the format's `options`; `settings` are those of `Stage`."""
        from slabio.engine.commit.transaction import Stage

        return Stage(path, **settings)

    def numbered_files(self, path: str) -> Mapping[int, Sequence[str]] | None:
        """If `path` names a series with a file for each step: those that exist, by number."""
        return None

    def writer(self, stage: Any, plan: Plan) -> FileWriter:
        """`stage` is what the method of that name returned."""
        raise NotImplementedError
