"""What the ranks are told to do with each variable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from slabio.engine.collective.schedule import Placement, Slabs
from slabio.engine.source import Source
from slabio.saving.conversion import Conversion
from slabio.saving.items import Item
from slabio.schema import Schema


@dataclass(frozen=True, eq=False)
class Job:
    item: str
    """The variable's name in the save, which may differ from that in the file."""
    new_axes: tuple[int, ...]
    """Axes of length one to insert in the data, in this order, so that it matches the variable."""
    placement: Placement
    conversion: Conversion
    warnings: tuple[str, ...] = ()
    """What every rank is to warn of before it writes."""
    width: int | None = None
    """For text that is stored as characters: their number, which is the length of a last axis."""
    axis: int | None = None
    """In an append, the axis along which the variable grows."""
    times: tuple[Any, Any] | None = None
    """For the time coordinate of an append: the least and the greatest time that the file has."""
    stored: Schema | None = None
    """The variable in the file, if it is written step by step."""

    def data_of(self, item: Item) -> Slabs | Source:
        """The item's values, with the axes of the stored variable."""
        if self.width is not None:
            item = item.as_characters("", self.width)
        for axis in self.new_axes:
            item = item.with_axis(axis, f"_{axis}")
        return item.data
