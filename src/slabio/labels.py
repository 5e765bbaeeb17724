"""Converting the arrays and labels that users pass into NumPy arrays and `Labels`."""

from __future__ import annotations

import datetime
import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any

import numpy as np

from slabio.cf.missing import VALID
from slabio.file_formats.grid_attributes import attrs_for_coords
from slabio.geometry.index import Array, Shape
from slabio.schema import Coordinate, Schema, default_dims, native, own_copy
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.array import DistArray

# Types that are widened to float32, because no file format has them.
_WIDENED = ("bfloat16", "float8")
PLAIN_TYPES = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))
"""The types of the NumPy arrays that `as_numpy` returns as they are."""


@dataclass(frozen=True, eq=False)
class Labels:
    """An array's name, dimensions, attributes and coordinates."""

    name: str | None
    dims: tuple[str, ...]
    attrs: dict[str, Any]
    coords: Mapping[str, Coordinate]
    implied_fill: Any = None
    """For values that were loaded undecoded: the `Schema.implied_fill` of their variable."""
    is_range_given: bool = False
    """Whether the valid range came in the call that gave the values, so that a save keeps it."""
    is_as_read: bool = False
    """Whether the values came from a file together with these labels, and were not computed."""
    split_coords: Mapping[str, DistArray] = field(default_factory=dict)
    """The coordinates that no rank holds whole. Each keeps its own slabs."""

    @classmethod
    def of(cls, name: str | None, schema: Schema, coords: Mapping[str, Coordinate]) -> Labels:
        """Return the labels of values that were read from a variable."""
        implied = None if schema.is_decoded else schema.implied_fill
        return cls(name, schema.dims, own_copy(schema.attrs), coords, implied, is_as_read=True)

    def copy(self) -> Labels:
        return replace(self, attrs=dict(self.attrs), coords=dict(self.coords))


def as_block(block: Any, *, contiguous: bool = False) -> Array:
    """Like `as_numpy`, but integers with masked cells stay a masked array."""
    if isinstance(block, np.ma.MaskedArray) and block.dtype.kind in "iu" and block.mask.any():
        values = as_numpy(block.data, contiguous=contiguous)
        return np.ma.MaskedArray(values, block.mask)
    return as_numpy(block, contiguous=contiguous)


def gives_range(attrs: Mapping[str, Any] | None) -> bool:
    """Tell whether the ``attrs=`` of a call hold a valid range."""
    return attrs is not None and any(key in attrs for key in VALID)


def as_numpy(block: Any, *, contiguous: bool = False) -> Array:
    """Return `block` as a NumPy array on the CPU, in native byte order, copying only if needed."""
    if type(block) is np.ndarray and block.dtype in PLAIN_TYPES:
        return np.asarray(block, order="C") if contiguous else block
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(block, torch.Tensor):
        block = block.float() if any(name in str(block.dtype) for name in _WIDENED) else block
        block = block.cfloat() if block.dtype == torch.complex32 else block
        # Not ``force=True``, which the result of an asynchronous collective does not take.
        block = block.detach().cpu().resolve_conj().resolve_neg().numpy()
    elif hasattr(block, "__cuda_array_interface__") and hasattr(block, "get"):
        block = block.get()  # CuPy does not copy to the host implicitly.
    # Masks are removed twice: ``__array__`` itself may return a masked array, as netCDF4's does.
    array = np.asarray(_unmasked(np.asanyarray(_unmasked(block))))
    if array.dtype.type.__name__.startswith(_WIDENED):
        array = array.astype(np.float32)
    if array.dtype.kind == "O" and array.size and all(map(_is_local_date, array.flat)):
        # pandas' own conversion keeps nanoseconds.
        dates = [np.datetime64(getattr(date, "asm8", date)) for date in array.flat]
        array = np.array(dates).reshape(array.shape)
    if (
        array.dtype.kind == "O"
        and array.size
        and not isinstance(array.flat[0], str | bytes | np.ndarray)
    ):
        raise TypeError(f"an array must hold numbers or text, not {type(array.flat[0]).__name__}")
    return np.asarray(array, native(array.dtype), order="C" if contiguous else None)


def _unmasked(block: Any) -> Any:
    """Replace masked cells with NaN, also in masked arrays within nested lists."""
    if isinstance(block, list | tuple):
        kinds = set(map(type, block))
        is_nested = any(issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in kinds)
        return [_unmasked(row) for row in block] if is_nested else block
    if not isinstance(block, np.ma.MaskedArray):
        return block
    if not np.ma.is_masked(block):
        return block.data
    if block.dtype.kind not in "fc":
        raise TypeError(f"{block.dtype} has no NaN for masked cells; pass block.filled(value)")
    return block.filled(np.nan)


def _is_local_date(value: Any) -> bool:
    return isinstance(value, datetime.date) and getattr(value, "tzinfo", None) is None


def is_xarray(value: Any, kind: str) -> bool:
    """Tell whether `value` is an instance of the xarray class `kind`, without importing xarray."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, getattr(xarray, kind))


def labels_of(block: Any) -> tuple[Any, Labels | None]:
    """Separate an xarray array into its values and labels. Any other array has None for labels."""
    if type(block) is np.ndarray:
        return block, None
    if is_xarray(block, "Dataset") or is_xarray(block, "DataTree"):
        raise TypeError(f"one array is needed, not a {type(block).__name__}; pick one by its name")
    if is_xarray(block, "Variable"):
        block = sys.modules["xarray"].DataArray(block)
    if not is_xarray(block, "DataArray"):
        return block, None
    from slabio.views import xarrays

    variable = xarrays.encoded(block.variable)
    coords = {str(name): coordinate_of(name, coord) for name, coord in block.coords.items()}
    attrs = attrs_for_coords(variable.attrs, {name: c.values for name, c in coords.items()})
    name, dims = None if block.name is None else str(block.name), tuple(map(str, block.dims))
    # Arithmetic drops xarray's encoding.
    implied, is_as_read = xarrays.implied_fill(block.variable), "dtype" in block.encoding
    return variable, Labels(name, dims, dict(attrs), coords, implied, is_as_read=is_as_read)


def coordinate_of(name: Any, coord: Any) -> Coordinate:
    """Convert an xarray coordinate to a `Coordinate`."""
    from slabio.views import xarrays

    if coord.variable.ndim == 1 and getattr(coord.variable, "level_names", None):
        raise TypeError(f"no file can hold the MultiIndex {name!r}; call reset_index({name!r})")
    variable = xarrays.encoded(coord.variable)
    dims, implied = tuple(map(str, coord.dims)), xarrays.implied_fill(coord.variable)
    return Coordinate(as_numpy(variable), dims, dict(variable.attrs), _implied_fill=implied)


def make_labels(
    shape: Shape,
    own: Labels | None,
    name: str | None = None,
    dims: Sequence[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    *,
    checked: bool = True,
) -> Labels:
    """Validate the labels that a caller gave, and take the others from the array's `own`.

    With ``checked=False``, the lengths of the coordinates are not compared with `shape`.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    names = default_dims(len(shape)) if own is None else own.dims
    if dims is not None or own is not None:
        names = names if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)
        if len(names) != len(shape) or not all(isinstance(dim, str) and dim for dim in names):
            raise ValueError(f"dims={names} must give a name to each of the {len(shape)} axes")
    if dims is not None and len(set(names)) < len(names):
        raise ValueError(f"dims={names} names two axes alike")
    if own is None:
        own = Labels(name or None, names, {}, {})
        if not (attrs or coords):
            return own
    renamed = dict(zip(own.dims, names, strict=True))
    found = {
        key: replace(c, dims=tuple(map(renamed.__getitem__, c.dims)))
        for key, c in own.coords.items()
    }
    split = dict(own.split_coords)
    for key, value in (coords or {}).items():
        if not isinstance(key, str) or not key or "/" in key:
            raise ValueError(f"{key!r} cannot be the name of a coordinate")
        found.pop(key, None)
        split.pop(key, None)
        if isinstance(value, tuple) and any(map(_is_split, value)):
            raise TypeError(
                f"the coordinate {key!r} is a DistArray, which has its own dims and attrs; pass it "
                "without a tuple"
            )
        if _is_split(value):
            split[key] = _split_coordinate(key, value, names, shape if checked else None)
        else:
            found[key] = _coordinate(key, value, names, shape)
    for key, coord in found.items():
        if not set(coord.dims) <= set(names) or len(coord.dims) != coord.values.ndim:
            raise ValueError(
                f"the coordinate {key!r} has {coord.values.ndim} axes and the dimensions "
                f"{coord.dims}, which must be among {names}"
            )
        expected = tuple(shape[names.index(dim)] for dim in coord.dims)
        if checked and coord.values.shape != expected:
            raise ValueError(
                f"the coordinate {key!r} has shape {coord.values.shape}, not {expected}"
            )
    merged = {**own.attrs, **(attrs or {})}
    name, is_given = name or own.name, gives_range(attrs)
    return replace(
        own,
        name=name,
        dims=names,
        attrs=merged,
        coords=found,
        split_coords=split,
        is_range_given=is_given,
    )


def _is_split(value: Any) -> bool:
    """Tell whether `value` is a `DistArray`, whose module builds on this one."""
    module = sys.modules.get("slabio.array")
    return module is not None and isinstance(value, module.DistArray)


def _split_coordinate(
    name: str, array: DistArray, dims: tuple[str, ...], shape: Shape | None
) -> DistArray:
    """Validate a coordinate that is split over ranks, for an array whose `shape` may be unknown."""
    if name in dims:
        raise ValueError(
            f"the coordinate {name!r} has the name of a dimension, so every rank needs it whole; "
            "pass its gather()"
        )
    if not set(array.dims) <= set(dims):
        raise ValueError(
            f"the coordinate {name!r} has the dimensions {array.dims}, which must be among {dims}"
        )
    if shape and array.shape != (expected := tuple(shape[dims.index(d)] for d in array.dims)):
        raise ValueError(f"the coordinate {name!r} has shape {array.shape}, not {expected}")
    return array


def dims_of_coord(name: str, given: Any) -> Sequence[str]:
    """Return the dimensions that an item of ``coords=`` names, or that its name implies."""
    if isinstance(given, tuple) and len(given) > 1 and names_dims(*given[:2]):
        return (given[0],) if isinstance(given[0], str) else tuple(given[0])
    if hasattr(given, "dims"):
        return tuple(given.dims)
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping):
        return dims_of_coord(name, given[0])
    return (name,) if np.ndim(given) == 1 else ()


def step_coordinate(dim: str, at: Any) -> Coordinate:
    """The coordinate of one step or many, from a value or ``(value, attrs)``."""
    if type(at) in (int, float):
        return Coordinate(np.asarray(at), ())
    has_attrs = isinstance(at, tuple) and len(at) == 2 and isinstance(at[1], Mapping)
    value, given = at if has_attrs else (at, {})
    attrs: dict[str, Any] = dict(given)
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    elif (cftime := sys.modules.get("cftime")) and isinstance(first, cftime.datetime):
        attrs = {"units": "seconds since 1970-01-01", "calendar": first.calendar, **attrs}
        value = np.float64(cftime.date2num(value, attrs["units"], attrs["calendar"]))
    values, own = labels_of(value)
    if (values := as_numpy(values)).ndim > 1:
        raise ValueError(f"at= takes one value for each step, not an array of shape {values.shape}")
    return Coordinate(values, (dim,) * values.ndim, {**(own.attrs if own else {}), **attrs})


def _coordinate(name: str, given: Any, dims: tuple[str, ...], shape: Shape) -> Coordinate:
    """Convert one item of ``coords=``: values, or a tuple of them with dimensions or attributes."""
    if isinstance(given, Coordinate):
        return given
    values, labels = labels_of(given)
    if labels is not None:
        return Coordinate(as_numpy(values), labels.dims, labels.attrs)
    attrs: Mapping[str, Any] = {}
    if isinstance(given, tuple) and len(given) in (2, 3) and isinstance(given[-1], Mapping):
        attrs, given = given[-1], given[0] if len(given) == 2 else given[:2]
    if isinstance(given, tuple) and len(given) == 2 and names_dims(*given):
        own = (given[0],) if isinstance(given[0], str) else tuple(given[0])
        return Coordinate(as_numpy(given[1]), own, dict(attrs))
    values = as_numpy(given)
    return Coordinate(values, _guess_dims(name, values.shape, dims, shape), dict(attrs))


def names_dims(first: Any, second: Any) -> bool:
    """Tell whether a pair is ``(dims, values)``, as opposed to two values."""
    if isinstance(first, str):
        return not isinstance(second, str)
    return isinstance(first, tuple | list) and all(isinstance(dim, str) for dim in first)


def _guess_dims(name: str, lengths: Shape, dims: tuple[str, ...], shape: Shape) -> tuple[str, ...]:
    """Find the dimensions of a coordinate from its name, or else from its shape."""
    if len(lengths) == 1 and name in dims:
        return (name,)
    fits = [
        tuple(dims[axis] for axis in axes)
        for axes in itertools.combinations(range(len(dims)), len(lengths))
        if tuple(shape[axis] for axis in axes) == lengths or len(lengths) == len(dims)
    ]
    if len(fits) != 1:
        raise ValueError(
            f"cannot tell along which of {dims} the coordinate {name!r} of shape {lengths} runs; "
            "give it as (dims, values)"
        )
    return fits[0]
