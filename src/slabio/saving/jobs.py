"""What the ranks are told to do with each variable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slabio.engine.feeds import Placement
from slabio.geometry.index import Array
from slabio.schema import Attrs, Schema
from slabio.views.cast import Cast
from slabio.views.cf import Packing, quantized
from slabio.views.times import Recount


@dataclass(frozen=True, eq=False)
class Conversion:
    """From the values of the data to those that are stored."""

    dtype: np.dtype[Any]
    casts: tuple[tuple[Cast, np.dtype[Any]], ...] = ()
    packing: Packing | None = None
    rounding: Callable[[Array], Array] | None = None
    recount: Recount | None = None

    def __call__(self, block: Array) -> Array:
        if self.recount is not None:
            block = self.recount(block)
        if self.rounding is not None:
            block = self.rounding(block)
        for cast, dtype in self.casts:
            block = cast.to(block, dtype)
        return block if self.packing is None else self.packing.pack(block)


def requested_cast(given: Schema, dtype: np.dtype[Any], what: str) -> Cast:
    """The cast that ``dtype=`` asks for.

    Values that come with ``scale_factor`` or ``add_offset`` are packed already. A fraction among
    them shows that the caller expects them to be packed here, so it is refused and not rounded.
    """
    neutral = {"scale_factor": 1, "add_offset": 0}
    is_scaled = any(np.any(given.attrs.get(key, value) != value) for key, value in neutral.items())
    remedy = (
        "with scale_factor or add_offset among its attributes, the data counts as packed already. "
        "To have it packed, drop them and pass pack=(dtype, scale, offset)"
    )
    return Cast(what, exact=True, remedy=remedy) if is_scaled and dtype.kind in "iu" else Cast(what)


def rounding(digits: int | None, attrs: Attrs) -> Callable[[Array], Array] | None:
    return None if digits is None else partial(quantized, digits=digits, attrs=attrs)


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
