"""The arguments of a save, checked against what its format can do."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import field
from numbers import Integral, Real
from typing import Any

import numpy as np

from slabio.cf.casts import parse_dtype
from slabio.cf.packing import is_scaled
from slabio.engine.collective.schedule import ROUND_BYTES
from slabio.engine.sizes import parse_size
from slabio.engine.storage.files import status
from slabio.file_formats import registry
from slabio.file_formats.base import Ability, Format
from slabio.geometry.index import Shape
from slabio.loading.paths import as_path
from slabio.saving.inputs import Item
from slabio.saving.lossy import Losses, Pack
from slabio.schema import leaf_of
from slabio.structs import dataclass, replace

_LEVELS = {"gzip": range(10), "zstd": range(-7, 23), "blosc": range(10)}
_LOSSY = ("keepbits", "max_error", "pack", "least_significant_digit")
_PER_VARIABLE = ("dtype", "chunks", "compression", "level", "shuffle", "fill_value", *_LOSSY)
_FORMAT_OPTIONS = ("shuffle", "least_significant_digit")
_STORAGE = tuple(key for key in _PER_VARIABLE if key not in _FORMAT_OPTIONS)
ARGUMENTS = frozenset(
    {
        *_STORAGE,
        "mode",
        "append",
        "duplicates",
        "region",
        "variables",
        "memory",
        "durable",
        "format",
    }
)
"""The keyword arguments of a save that are not the format's."""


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
    """The arguments of a save, other than its data."""

    path: Any
    mode: str | None = None
    """None replaces a file, unless one of its data variables would vanish."""
    append: str | None = None
    duplicates: str | None = None
    """Which step stays where an append brings a time that the file has: "first" or "last"."""
    region: Any = None
    dtype: Any = None
    chunks: Any = None
    compression: str | None = None
    level: int | None = None
    fill_value: Any = None
    durable: bool = False
    format: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    keepbits: int | None = None
    max_error: float | None = None
    pack: Any = None
    variables: Mapping[str, Mapping[str, Any]] | None = None
    """The options of single variables, which `of` applies over those of the call."""
    memory: Any = None
    """The budget of each rank, for values that are read or computed while they are written."""
    losses: Losses | None = None
    replaces: bool = False
    """Whether an append starts the file afresh, as the first one of a `Writer` may."""
    rewound: int | None = None
    """How many steps a pending rewind will keep. An append may repeat the times of the rest."""
    first_step: int | None = None
    """For an append to a series of files: the next number, if the data has none of its own."""

    @property
    def updates(self) -> bool:
        """Whether the save keeps what the file already holds."""
        keeps = self.mode == "a" or self.append is not None or self.needs_file
        return keeps and not self.replaces

    @property
    def round_bytes(self) -> int:
        """The values that a rank takes at a time.

        The budget holds three things: a tile, its encoded form, and the buffers for reading.
        """
        return ROUND_BYTES if self.memory is None else parse_size(self.memory) // 3

    @property
    def unlimited(self) -> set[str]:
        """The dimensions that are asked to be able to grow, by ``unlimited=`` or ``append=``."""
        asked = self.options.get("unlimited") or ()
        if not isinstance(asked, str | tuple | list | set | frozenset):
            raise TypeError(f"{self.path}: unlimited takes the names of dimensions, not {asked!r}")
        dims = {asked} if isinstance(asked, str) else set(asked)
        return dims if self.append is None else dims | {self.append}

    @property
    def needs_file(self) -> bool:
        """Whether the file must exist already."""
        return self.region is not None and not isinstance(self.region, GrowingRegion)

    @classmethod
    def given(cls, path: Any, **arguments: Any) -> Settings:
        """Return the checked settings for keyword arguments. Unknown ones go to the format."""
        own = {key: arguments.pop(key) for key in ARGUMENTS.intersection(arguments)}
        return cls(path, options=arguments, **own).normalised()

    def normalised(self) -> Settings:
        """Return the settings in canonical form, after every check that needs no file."""
        path = as_path(self.path)
        if self.mode not in (None, "w", "x", "a"):
            raise ValueError(f'{path}: mode must be "w", "x" or "a", not {self.mode!r}')
        if self.append is not None and not (isinstance(self.append, str) and self.append):
            raise TypeError(f"{path}: append takes the name of a dimension, not {self.append!r}")
        if self.region is not None and (self.append is not None or self.mode == "x"):
            raise ValueError(f'{path}: region= goes with neither append= nor mode="x"')
        if self.duplicates not in (None, "first", "last"):
            raise ValueError(f'{path}: duplicates takes "first" or "last", not {self.duplicates!r}')
        if self.duplicates is not None and self.append is None:
            raise ValueError(f"{path}: duplicates= is about repeated times, so it needs append=")
        if self.memory is not None:
            parse_size(self.memory)
        storage = {key: getattr(self, key) for key in _STORAGE}
        variables = _checked_variables(self.variables, path)
        return replace(self, path=path, variables=variables, **_checked_storage(storage, path))

    @property
    def rounding(self) -> tuple[str, Any] | None:
        """The option that asks for floats to be rounded, with its value."""
        return next((asked for asked in self._lossy().items() if asked[0] != "pack"), None)

    @property
    def changes_storage(self) -> bool:
        """Whether an option names a type, chunks, a codec, a fill value or a rounding."""
        return any(getattr(self, key) is not None for key in (*_STORAGE, "variables"))

    @property
    def fits_a_packing(self) -> bool:
        """Whether some variable may have to be packed over the range of its own values."""
        packs = [self.pack, *(own.get("pack") for own in (self.variables or {}).values())]
        return any(pack is not None and pack.factors is None for pack in packs)

    def own(self, name: str) -> Mapping[str, Any]:
        """Return the options that ``variables=`` gives a variable, by its full or its bare name."""
        variables = self.variables
        return variables.get(name, variables.get(leaf_of(name), {})) if variables else {}

    def of(self, name: str, item: Item) -> Settings:
        """Return the settings of one variable: its own, over those of the call that apply to it."""
        own, settings = self.own(name), self
        if item.is_label or item.is_dates:
            passed = ["dtype", "fill_value", *["chunks"] * item.is_label]
            # A 1-D coordinate is read whole and often, so it is not worth compressing.
            passed += ["compression", "level"] * (item.is_label and item.schema.ndim <= 1)
            settings = self._with(dict.fromkeys(passed))
        settings = settings._with_own(own) if own else settings
        for option in settings._lossy():
            if reason := _obstacle(option, item, settings):
                if option in own:
                    raise ValueError(f"{self.path}: {name} cannot take {option}=: {reason}")
                settings = settings._with({option: None})
        return settings

    def check_names(self, names: Collection[str]) -> None:
        """Raise `ValueError` for a key of ``variables=`` that matches none of these names."""
        for name in self.variables or ():
            if name not in names and name not in map(leaf_of, names):
                raise ValueError(
                    f"{self.path}: variables= names {name!r}, but the variables are "
                    f"{', '.join(sorted(names))}"
                )

    def _lossy(self) -> dict[str, Any]:
        """Return the lossy options that are set, with their values."""
        asked = self.keepbits, self.max_error, self.pack, self.options.get(_LOSSY[-1])
        if asked[0] is asked[1] is asked[2] is asked[3] is None:
            return {}
        return {key: value for key, value in zip(_LOSSY, asked, strict=True) if value is not None}

    def _with_own(self, own: Mapping[str, Any]) -> Settings:
        """Apply a variable's own options.

        Its lossy option replaces any of the call's, and its own codec does not take the call's
        level.
        """
        dropped: tuple[str, ...] = _LOSSY if any(key in own for key in _LOSSY) else ()
        if own.get("compression", self.compression) != self.compression:
            dropped += ("level",)
        return self._with({**dict.fromkeys(dropped), **own})

    def _with(self, changes: Mapping[str, Any]) -> Settings:
        fields = {key: value for key, value in changes.items() if key not in _FORMAT_OPTIONS}
        options = {key: value for key, value in self.options.items() if key not in changes}
        options |= {key: changes[key] for key in _FORMAT_OPTIONS if changes.get(key) is not None}
        return replace(self, options=options, **fields)

    def choose_format(self) -> Format:
        """Return the format of the existing file for an update, and else that of the extension.

        A file that is replaced keeps its format if the extension names none.
        """
        exists = not registry.is_url(self.path) and status(self.path, follow=True) is not None
        by_content = exists and (self.updates or registry.by_suffix(self.path) is None)
        return registry.choose(self.path, self.format, existing=by_content)

    def check(self, format: Format, variables: int, has_attrs: bool) -> None:
        """Refuse what the format cannot do, for the call or for any one variable."""
        self._check(format, variables, has_attrs)
        for name, own in (self.variables or {}).items():
            one = replace(self._with_own(own), path=f"{self.path}: {name}")
            one._check(format, variables, has_attrs)

    def _check(self, format: Format, variables: int, has_attrs: bool) -> None:
        if len(lossy := self._lossy()) > 1:
            raise ValueError(f"{self.path}: pass only one of {'= and '.join(lossy)}=")
        needs = {
            "be written": (True, Ability.WRITE),
            f"record {''.join(lossy)}=": (bool(lossy), Ability.LABELS),
            "hold several variables": (variables > 1, Ability.LABELS),
            "hold attrs=": (has_attrs, Ability.LABELS),
            "hold a fill_value=": (self.fill_value is not None, Ability.LABELS),
            'take further variables with mode="a"': (
                self.mode == "a"
                and self.region is None
                and format.numbered_files(self.path) is None,
                Ability.LABELS,
            ),
            "be chunked": (self.chunks is not None, Ability.CHUNKS),
            "be compressed": (
                self.compression not in (None, "none") or self.level is not None,
                Ability.CHUNKS,
            ),
            "be extended with append=": (
                self.append is not None and self.first_step is None,
                Ability.APPEND,
            ),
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


def _checked_variables(variables: Any, path: str) -> dict[str, dict[str, Any]] | None:
    if variables is None:
        return None
    if not isinstance(variables, Mapping) or not all(
        isinstance(name, str) and isinstance(own, Mapping) for name, own in variables.items()
    ):
        raise TypeError(
            f"{path}: variables takes options by name, as in {{'T': {{'keepbits': 10}}}}, not "
            f"{variables!r}"
        )
    for name, own in variables.items():
        if unknown := [key for key in own if key not in _PER_VARIABLE]:
            raise ValueError(
                f"{path}: {name} has no option {unknown[0]!r}; a variable's options are "
                f"{', '.join(_PER_VARIABLE)}"
            )
    return {n.strip("/"): _checked_storage(own, f"{path}: {n}") for n, own in variables.items()}


def _checked_storage(given: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Validate the storage options of a call or a variable, and return their canonical form."""
    checked = dict(given)
    if given.get("dtype") is not None:
        checked["dtype"] = parse_dtype(given["dtype"])
    if isinstance(chunks := given.get("chunks"), np.ndarray) or chunks is False:
        checked["chunks"] = None if chunks is False else chunks.tolist()
    if (bits := given.get("keepbits")) is not None:
        if not isinstance(bits, Integral) or isinstance(bits, bool) or int(bits) < 0:
            raise ValueError(f"{what}: keepbits takes a number of bits, from 0 up, not {bits!r}")
        checked["keepbits"] = int(bits)
    if (error := given.get("max_error")) is not None:
        if (
            not isinstance(error, Real)
            or isinstance(error, bool)
            or not 0 < float(error) < math.inf
        ):
            raise ValueError(f"{what}: max_error takes a positive number, not {error!r}")
        checked["max_error"] = float(error)
    if given.get("pack") is not None:
        pack = checked["pack"] = Pack.parse(given["pack"], what)
        dtype = checked.get("dtype")
        if dtype is not None and dtype.kind != "f" and dtype != pack.dtype:
            raise ValueError(f"{what}: pack= stores {pack.dtype}, but dtype= asks for {dtype}")
    return checked


def _obstacle(option: str, item: Item, settings: Settings) -> str | None:
    """Return the reason why a lossy option does not apply to a variable, or None if it does."""
    given = item.schema.dtype
    if item.is_exact or item.is_label:
        return "coordinates, their bounds and times are never rounded"
    if option == "least_significant_digit":
        return None
    if is_scaled(item.schema.attrs):
        return "it is packed already; decode it first"
    dtype = given if option == "pack" or settings.dtype is None else settings.dtype
    return None if dtype.kind == "f" and given.kind in "iuf" else f"it holds {dtype}, not floats"
