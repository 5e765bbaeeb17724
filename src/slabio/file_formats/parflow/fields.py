"""Which files make up each field of a run. Only folders are listed here; no file is opened."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from slabio.errors import FormatError
from slabio.file_formats.parflow.metadata import ListedField, Metadata
from slabio.file_formats.pfb.planes import (
    CLM_VARIABLES,
    FORCINGS,
    INACTIVE,
    clm_attrs,
    forcing_attrs,
)
from slabio.file_formats.pfb.writer import NUMBER
from slabio.schema import Attrs
from slabio.structs import dataclass

_COORDINATES = {"x", "y", "z", "dz", "time", "step"}
_UNLISTED = re.compile(r"(\w+)(?:\.(\d{5,10})(\.C)?)?\.pfb", re.ASCII)


@dataclass(frozen=True, eq=False)
class RunField:
    """One variable of a run, and the files that hold it."""

    name: str
    attrs: Attrs
    files: Mapping[range | None, str]
    """The paths in order, keyed by the steps that each holds. A constant field has the key None."""
    entry: ListedField | None = None
    """What the metadata says of the field, or None if it does not list it."""
    in_clm_files: bool = False

    @property
    def steps(self) -> tuple[range, ...]:
        return tuple(steps for steps in self.files if steps is not None)

    @property
    def is_forcing(self) -> bool:
        return self.entry is not None and not self.entry.is_output and bool(self.steps)


class Finder:
    """Looks for a run's files in its folder and below, and nowhere else."""

    def __init__(self, path: str, metadata: Metadata) -> None:
        self._path, self._metadata = path, metadata
        self._folder, name = os.path.split(path)
        self._prefix = os.path.splitext(name)[0] + "."
        self._listings: dict[str, list[str]] = {}

    def fields(self) -> tuple[list[RunField], list[str]]:
        """Return the fields that have files, and a warning for each that has none."""
        fields, warnings = [], []
        for entry in self._metadata.entries:
            name = self._inside(entry.file)
            if name is not None and (files := self._files(entry, name)):
                fields.append(RunField(entry.name, _attrs(entry), files, entry))
            elif name is None:
                warnings.append(
                    f"{self._path}: {entry.name!r} is left out: {entry.file} lies outside the "
                    "run's folder; open it by its own path"
                )
            else:
                warnings.append(f"{self._path}: {entry.name!r} is left out: there is no {name}")
        taken = _COORDINATES | {entry.name for entry in self._metadata.entries}
        for field in self._unlisted(fields):
            if field.name not in taken:
                taken.add(field.name)
                fields.append(field)
        return fields, warnings

    def _inside(self, name: str) -> str | None:
        """Return a listed file's path within the run's folder, or None if it lies outside."""
        name = os.path.normpath(name)
        if not os.path.isabs(name) and name.split(os.sep)[0] != os.pardir:
            return name
        # A run that was started by its path has that path before the names of its own files.
        leaf = os.path.basename(name)
        return leaf if leaf.startswith(self._prefix) else None

    def _list(self, folder: str) -> list[str]:
        if folder not in self._listings:
            names = []
            if os.path.isdir(path := os.path.join(self._folder, folder)):
                with os.scandir(path) as items:
                    names = [i.name for i in items if i.name.endswith(".pfb") and i.is_file()]
            self._listings[folder] = sorted(names)
        return self._listings[folder]

    def _files(self, entry: ListedField, name: str) -> dict[range | None, str]:
        """Return the existing files of a listed field, keyed by the steps that each holds."""
        folder, leaf = os.path.split(name)
        names, home = self._list(folder), os.path.join(self._folder, folder)
        if entry.numbers is None:
            # ParFlow lists this one file under another name than it gives it.
            found = [n for n in (leaf, leaf.replace(".dzmult.", ".dz_mult.")) if n in names]
            return {None: os.path.join(home, found[0])} if found else {}
        texts, widths = NUMBER.split(leaf)[::2], NUMBER.findall(leaf)
        if not 1 <= len(widths) <= (1 if entry.is_output else 2):
            raise FormatError(f"{self._path}: {entry.file!r} is no pattern for numbered files")
        pattern = re.compile("([0-9]{1,10})".join(map(re.escape, texts)))
        held = []
        for match in filter(None, map(pattern.fullmatch, names)):
            numbers = [int(digits) for digits in match.groups()]
            steps = range(numbers[0], numbers[-1] + 1)
            formatted = tuple(f"%{width}d" % n for width, n in zip(widths, numbers, strict=True))
            fits = formatted == match.groups() and len(steps) == entry.steps_per_file
            if fits and _overlap(steps, entry.numbers):
                held.append((steps, os.path.join(home, match[0])))
        return dict(sorted(held, key=lambda item: item[0].start))

    def _unlisted(self, listed: list[RunField]) -> Iterator[RunField]:
        """Find the fields that the metadata leaves out: some of ParFlow's, and all of CLM's."""
        known = {path for field in listed for path in field.files.values()}
        entries = self._metadata.entries
        series = {os.path.basename(entry.file) for entry in entries}
        ranges = [entry.numbers for entry in entries if entry.is_output and entry.numbers]
        groups: dict[tuple[str, bool, bool], dict[range | None, str]] = defaultdict(dict)
        for name in self._list(""):
            path = os.path.join(self._folder, name)
            match = _UNLISTED.fullmatch(name, len(self._prefix))
            if not match or not name.startswith(self._prefix) or path in known:
                continue
            step = None if match[2] is None else int(match[2])
            if step is not None and ranges and not any(step in numbers for numbers in ranges):
                continue  # From an earlier run in the same folder.
            if step is None or f"{self._prefix}{match[1]}.%05d.pfb" not in series:
                steps = None if step is None else range(step, step + 1)
                groups[match[1], step is None, bool(match[3])][steps] = path
        for (name, _, is_clm), files in groups.items():
            files = dict(sorted(files.items(), key=lambda item: item[0].start if item[0] else 0))
            if is_clm:
                yield from (RunField(n, clm_attrs(n), files, None, True) for n in CLM_VARIABLES)
            elif name in CLM_VARIABLES:
                yield RunField(name, clm_attrs(name), files)
            else:
                name = "dz_multiplier" if name == "dz_mult" else name
                yield RunField(name, {"long_name": name.replace("_", " "), **_fill(name)}, files)


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _fill(name: str) -> Attrs:
    return {} if name == "mask" else {"_FillValue": INACTIVE}


def _attrs(entry: ListedField) -> Attrs:
    attrs = {"long_name": entry.title, **_fill(entry.name)}
    if not entry.is_output and entry.numbers is not None:
        # The metadata gives forcings no units, but CLM fixes them.
        for part in set(entry.file.split(".")) & set(FORCINGS):
            attrs |= forcing_attrs(part)
    return attrs | ({"units": entry.units} if entry.units else {})
