"""A run's output in numbered files, each of which holds some steps and can be read alone."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator

import numpy as np

from slabio.cf.times import is_time_coordinate
from slabio.engine.commit.recovery import recover, settled
from slabio.engine.source import Source, read
from slabio.engine.storage.files import exists
from slabio.file_formats.base import Catalog
from slabio.file_formats.pfb.writer import NUMBER, files_of
from slabio.geometry.index import Array, whole
from slabio.saving.encode import recount_into
from slabio.saving.inputs import Item, Payload
from slabio.saving.options import Settings
from slabio.saving.target import outline
from slabio.saving.update import snapped
from slabio.schema import Attrs, leaf_of
from slabio.structs import dataclass, replace
from slabio.views.decoded import decoded


def places_for_number(path: str, *, is_asked: bool) -> int:
    """Return how many places such as ``%04d`` the name of a file has.

    Unless numbered files are asked for, one that begins a word, as in ``50%done``, is only text.
    """
    name = os.path.basename(path)
    return sum(is_asked or not name[m.end() : m.end() + 1].isalpha() for m in NUMBER.finditer(name))


@dataclass(frozen=True)
class NumberedFiles:
    pattern: str
    steps: int
    """The steps that fill a file."""
    can_grow: bool
    """Whether the format has steps. If not, a file is a plain save of one, without its time."""

    def path(self, number: int) -> str:
        folder, name = os.path.split(self.pattern)
        return os.path.join(folder, NUMBER.sub(lambda place: place[0] % number, name))

    def existing(self) -> dict[int, str]:
        """Return the files by ascending number, once what a kill has left of any is mended."""
        folder, name = os.path.split(self.pattern)
        before, _, after = map(glob.escape, (part or "" for part in NUMBER.split(name, 1)))
        for hidden in glob.glob(f".{before}[0-9]*{after}.slabio", root_dir=folder):
            recover(os.path.join(folder, hidden[1:].removesuffix(".slabio")))
        return {number: self.path(number) for number in files_of(self.pattern)}

    def before(self, number: int, names: list[str], settings: Settings) -> Iterator[Catalog]:
        """Inspect the variables `names` in the files before `number`, from the last backwards."""
        while number and exists(path := self.path(number := number - 1)):
            own = replace(settings, path=path, mode="a", replaces=False)
            yield settled(path, lambda: outline(path, own, own.choose_format()).including(names))  # noqa: B023

    def last_of(self, number: int, static: Payload, settings: Settings) -> dict[str, Source]:
        """Return the static variables as the file before `number` has them."""
        last = next(self.before(number, list(static.items), settings), Catalog({}))
        found = {name: last.variables[name] for name in static.items if name in last.variables}
        return {name: source.located(whole(source.schema.shape)) for name, source in found.items()}

    def earlier(
        self, number: int, payload: Payload, settings: Settings
    ) -> tuple[dict[str, Attrs], set[int]]:
        """Compare the times of some steps with those of the files before `number`.

        Return the attributes that those files have for the steps' coordinates, whose units a caller
        may give with the first step only, and the positions of the steps that they have already.
        """
        dim, attrs, repeated = settings.append, dict[str, Attrs](), set[int]()
        names = [n for n, item in payload.items.items() if leaf_of(n) == dim and item.is_label]
        for catalog in self.before(number, names, settings) if names else ():
            for name in [name for name in names if name in catalog.variables]:
                what, item = f"{self.pattern}: {name}", payload.items[name]
                stored = decoded(catalog.variables[name], what)
                attrs.setdefault(name, stored.schema.attrs)
                old, new = _times(name, item, stored, what)
                repeated.update(np.flatnonzero(is_repeated := np.isin(new, old)).tolist())
                if is_repeated.any() and settings.duplicates != "first":
                    raise ValueError(
                        f"{what} has the time {new[is_repeated][0]} in an earlier file, which is "
                        'finished. To go on from a checkpoint, use mode="a" and rewind=; to pass '
                        'over such steps, duplicates="first"'
                    )
                if not len(new) or (len(old) and _lies_beyond(new, old)):
                    names.remove(name)
            if not names:
                break
        return attrs, repeated


def _times(name: str, item: Item, stored: Source, what: str) -> tuple[Array, Array]:
    """Return the times of a file and those of an item, in the same units; none if they are not."""
    are_numbers = {stored.schema.dtype.kind, item.schema.dtype.kind} <= set("iuf")
    if not (
        are_numbers and isinstance(item.data, Source) and is_time_coordinate(name, stored.schema)
    ):
        return np.empty(0), np.empty(0)
    recount, old, new = recount_into(item, stored.schema, what), read(stored), read(item.data)
    return old, snapped(np.ravel(new if recount is None else recount(new)), old)


def _lies_beyond(new: Array, old: Array) -> bool:
    """Tell whether times follow a file's in its direction, so that no earlier one has them."""
    return bool(new.max() <= old.min() if old[-1] < old[0] else new.min() >= old.max())


def with_inherited_attrs(payload: Payload, earlier: dict[str, Attrs]) -> Payload:
    """Give coordinates that come without units the attributes that earlier files have for them."""
    items = dict(payload.items)
    for name, attrs in earlier.items():
        if "units" not in (own := items[name].schema.attrs):
            items[name] = items[name].with_attrs({**attrs, **own})
    return replace(payload, items=items)
