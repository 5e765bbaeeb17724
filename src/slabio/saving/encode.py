"""How the values of a save are stored: a variable's type and attributes, and their conversion.

`adapted` gives each item the form that its target calls for. Then `new_variable` designs a variable
for it, or `conversion_into` fits it to one that the file has. Either way its missing cells stay
missing and no other cell becomes so, or the conversion raises.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from slabio.cf import missing, times
from slabio.cf.casts import ROUNDING_RECORDS, Cast, cast_attrs, without_records
from slabio.cf.missing import DEFAULT_FILLS, MISSING, default_fill
from slabio.cf.packing import PACKING, Packing, is_scaled
from slabio.cf.references import bounds_of, placing_variables
from slabio.cf.times import NOT_A_TIME, Recount
from slabio.engine.source import MemorySource, Source, read
from slabio.file_formats.base import Ability, Catalog, Format
from slabio.geometry.index import Array
from slabio.saving.copies import with_storage
from slabio.saving.inputs import Item, Payload
from slabio.saving.lossy import RECORDS, Asked, ErrorMeter, Rounding, recorded_in
from slabio.saving.options import Settings, UnmarkedFill
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace
from slabio.views.closeness import other_units, same_value


@dataclass(frozen=True, eq=False)
class Filling:
    """Which cells of the data are missing, and what is stored for them."""

    what: str
    fill: Any
    """The value to store for a missing cell, or None if the variable has no way to mark one."""
    markers: tuple[Any, ...]
    """The markers in the data that cannot be stored as they are. They may include NaN."""
    reserved: tuple[Any, ...]
    """The variable's markers that no other cell may be stored as."""
    valid: missing.ValidRange | None = None
    """The range of an existing variable, if the values are new and must respect it."""

    @classmethod
    def of(cls, item: Item, stored: Schema, what: str, *, is_recoded: bool) -> Filling:
        """Return the filling for an item that goes into a variable like `stored`.

        `is_recoded` says that values are packed or converted to other time units, which would
        change the data's own markers too.
        """
        given, fill = item.schema, missing.fill_of(stored)
        own, theirs = missing.markers_of(given), missing.markers_of(stored)
        markers = [marker for marker in own if is_recoded or marker not in theirs]
        declared = [marker for marker in own if marker != missing.implied_marker(given)]
        implied = None if stored.dtype.kind == "f" else missing.implied_marker(stored)
        # A copy of stored values that has markers of its own keeps any NaN as NaN.
        has_markers = bool(declared) or (fill in own and not is_recoded)
        means_missing = given.dtype.kind == "f" and (item.is_array or not has_markers)
        is_time = given.dtype.kind in "Mm" and stored.dtype.kind in "iuf"
        takes_nan = fill is not None and fill == fill and (is_recoded or fill != implied)
        if is_time or (means_missing and takes_nan):
            markers.append(np.nan)
        # Data that has no markers of its own may use those that the variable declares.
        is_foreign = not is_recoded and any(marker not in theirs for marker in declared)
        reserved = [
            m for m in theirs if (is_foreign or m == implied) and (is_recoded or m not in own)
        ]
        return cls(what, fill, tuple(markers), tuple(reserved))

    def cells(self, block: Array) -> Array | None:
        """Return the mask of the missing cells that need the fill value, or None if none does."""
        mask: Any = missing.marked(np.asarray(block), self.markers)
        if isinstance(block, np.ma.MaskedArray) and block.mask.any():
            mask = block.mask if mask is None else mask | block.mask
        if mask is None:
            return None
        if self.fill is None:
            raise TypeError(
                f"{self.what} has no fill value, and its type has no NaN for missing cells. Pass a "
                "float dtype=, or fill_value= for a new variable in HDF5, netCDF or Zarr, or "
                "replace masked cells with block.filled(value)"
            )
        return np.asarray(mask)

    def check(self, stored: Array) -> None:
        """Raise `ValueError` if data has been converted into what readers take for missing."""
        if self.valid is not None and np.any(self.valid.excludes(stored)):
            raise ValueError(
                f"{self.what}: new values lie outside the variable's valid range, where other "
                "readers would mask them. To store them all the same, give that range in the "
                "attrs= of with_local, from_local or wrap"
            )
        if (mask := missing.marked(stored, self.reserved)) is not None:
            raise ValueError(
                f"{self.what}: the value {stored[mask].flat[0]} would be read back as missing. "
                "Create the variable with a wider dtype=, or with a fill_value= that is no data"
            )


@dataclass(frozen=True, eq=False)
class Conversion:
    """Converts a block of data to its stored values, of type `dtype`, without changing the block.

    It changes time units, rounds, casts and packs, in this order. Missing cells bypass all that and
    get the fill value. The block may be a masked array.
    """

    dtype: np.dtype[Any]
    casts: tuple[tuple[Cast, np.dtype[Any]], ...] = ()
    packing: Packing | None = None
    rounding: Rounding | None = None
    recount: Recount | None = None
    filling: Filling | None = None
    meter: ErrorMeter | None = None

    def leaves_alone(self, given: np.dtype[Any]) -> bool:
        """Tell whether a block of the type `given` that has no mask needs no call."""
        filling = self.filling
        fills = filling is not None and (filling.markers or filling.reserved or filling.valid)
        types = [self.dtype, *(dtype for _, dtype in self.casts)]
        changes = self.packing or self.rounding or self.recount or fills
        return not changes and all(dtype == given for dtype in types)

    def __call__(self, block: Array) -> Array:
        if self.filling is None or (mask := self.filling.cells(block)) is None:
            return self._stored(np.asarray(block))
        stored = np.full(block.shape, self.filling.fill, self.dtype)
        present = ~mask
        stored[present] = self._stored(np.asarray(block)[present])
        return stored

    def _stored(self, given: Array) -> Array:
        block = given if self.recount is None else self.recount(given)
        if self.rounding is not None:
            block = self.rounding(block)
        for cast, dtype in self.casts:
            block = cast.to(block, dtype)
        if self.packing is not None:
            block = self.packing.pack(block)
        if self.filling is not None:
            self.filling.check(block)
        if self.meter is not None:
            self.meter.add(given, block)
        return block


def adapted(payload: Payload, format: Format, existing: Catalog | None) -> Payload:
    """Return `payload` adapted to the format and to the variables of the `existing` file.

    Times become numbers and text characters, as in the variable that they go into, or for a new
    variable as is usual in the format.
    """
    stored = {name: s.schema for name, s in existing.variables.items()} if existing else {}
    placing = placing_variables({name: item.schema for name, item in payload.items.items()})
    inherited = times.units_of_bounds(payload.items) if stored else {}
    items = {}
    for name, item in payload.items.items():
        if name in inherited and name in stored and item.schema.dtype.kind in "iuf":
            item = item.with_attrs({**inherited[name], **item.schema.attrs})
        item = _with_counted_times(item, format, stored.get(name))
        item = _with_characters(item, format, stored.get(name))
        is_exact = item.is_label or name in placing or item.is_dates
        items[name] = replace(item, is_exact=True) if is_exact else item
    return replace(payload, items=items)


def _with_counted_times(item: Item, format: Format, stored: Schema | None) -> Item:
    """Give NumPy's dates and durations ``units`` if they are to be stored as numbers."""
    dtype = item.schema.dtype
    as_numbers = format.has_netcdf_types if stored is None else stored.dtype.kind in "iuf"
    if dtype.kind not in "Mm" or not as_numbers:
        return item
    attrs = {key: value for key, value in item.schema.attrs.items() if key not in MISSING}
    return replace(item.with_attrs(attrs | times.time_attrs(dtype)), is_dates=dtype.kind == "M")


def _with_characters(item: Item, format: Format, stored: Schema | None) -> Item:
    """Convert xarray's text to a character array if the variable or the format calls for one."""
    if item.characters is None:
        return item
    own = item.characters.schema
    if stored is None:
        return item.as_characters(own.dims[-1], own.shape[-1]) if format.has_netcdf_types else item
    has_length = stored.ndim and stored.dims[-1] not in {*item.schema.dims, *stored.unlimited}
    if stored.dtype != "S1" or not has_length:
        return item
    is_too_long = (item.characters.values[..., stored.shape[-1] :] != b"").any()
    return item.as_characters(stored.dims[-1], (own if is_too_long else stored).shape[-1])


def new_variable(
    name: str,
    items: Mapping[str, Item],
    settings: Settings,
    format: Format,
    existing: Catalog | None,
) -> tuple[Schema, Conversion]:
    """Return the schema in which the item `name` is stored, and the conversion of its values.

    `items` must have been surveyed, and have their final axes and unlimited dimensions.
    """
    item, what = items[name], f"{settings.path}: {name}"
    call, settings = settings, settings.of(name, item)
    inherits = item.keeps_storage and format.takes_chunks(call.path, call.options, existing)
    stored = partial(with_storage, item=item, call=call, own=settings, format=format)
    if item.is_verbatim and _keeps_type(item, settings, format, existing):
        schema = item.schema
        if format.has_netcdf_types or schema.fill_value is None:
            fill = missing.fill_of(schema) if "_FillValue" in schema.attrs else None
            schema = replace(schema, fill_value=fill)
        return stored(schema, inherits=inherits), Conversion(schema.dtype)
    if settings.pack is not None:
        schema, conversion = _packed(item, settings, what)
    else:
        given, recount = item.schema, None
        if item.is_dates or (given.dtype.kind == "m" and format.has_netcdf_types):
            given = _counted(name, items, format)
            recount = Recount.between(item.schema.attrs, given.attrs, what)
        schema, conversion = _cast(item, given, settings, format, existing, what)
        conversion = conversion if recount is None else replace(conversion, recount=recount)
    marker = schema.attrs.get("_FillValue")
    fill = marker if schema.dtype.kind in "iuf" and np.isscalar(marker) else None
    is_as_it_was = schema.dtype == item.schema.dtype and settings.fill_value is None
    if marker is None and is_as_it_was and inherits and _stays_sparse(item, call, format, existing):
        fill = item.schema.fill_value
    schema = replace(
        stored(schema, inherits=inherits),
        fill_value=asked.value if isinstance(asked := settings.fill_value, UnmarkedFill) else fill,
        implied_fill=default_fill(schema.dtype) if format.has_netcdf_types else None,
        is_decoded=False,
    )
    is_recoded = conversion.recount is not None or conversion.packing is not None
    marking = schema
    if not _declares(format, schema.dtype):
        is_raw = not (item.is_array or item.schema.is_decoded)
        marker = None if is_raw else format.missing_marker(settings.path)
        marking = replace(schema, attrs={} if marker is None else {"_FillValue": marker})
        if not item.schema.is_decoded:  # The caller has asked for the stored values.
            item = replace(item, schema=replace(item.schema, attrs={}, implied_fill=None))
    filling = Filling.of(item, marking, what, is_recoded=is_recoded)
    if item.holds_default is False and is_as_it_was and not schema.unlimited:
        filling = replace(filling, reserved=())  # The survey has seen all values.
    return schema, replace(conversion, filling=filling)


def _stays_sparse(item: Item, call: Settings, format: Format, existing: Catalog | None) -> bool:
    """Tell whether a copy takes the fill value of a source that lacks most of its chunks.

    In netCDF and in version 2 of Zarr that value would come to mean missing.
    """
    is_old_zarr = 2 in (call.options.get("zarr_format"), existing and existing.version)
    if format.has_netcdf_types or is_old_zarr or item.schema.dtype.kind not in "iufc":
        return False
    is_sparse = getattr(item.data, "is_sparse", bool)
    return item.schema.implied_fill is None and is_sparse()


def _keeps_type(item: Item, settings: Settings, format: Format, existing: Catalog | None) -> bool:
    """Tell whether a variable's type suits the target: its variant, and the steps to come."""
    schema = item.schema
    if schema.dtype.kind not in "iu" or not (item.is_exact or times.is_duration(schema.attrs)):
        return True
    label = format.label_type(schema, settings.path, settings.options, existing)
    return bool(label == schema.dtype == _roomy_type(item, schema, settings))


def _declares(format: Format, dtype: np.dtype[Any]) -> bool:
    """Tell whether a format's writer goes by the markers in a variable's attributes."""
    return (Ability.LABELS if dtype.kind == "f" else Ability.MISSING) in format.abilities


def _counted(name: str, items: Mapping[str, Item], format: Format) -> Schema:
    """Return the numeric schema for dates or durations. A time and its bounds share units."""
    item = items[name]
    attrs, dtype = dict(item.schema.attrs), np.dtype(np.int64)
    if item.is_dates:
        families = ([owner, *bounds_of(owner, other.schema)] for owner, other in items.items())
        names = {member for family in families if name in family for member in family}
        dates = [items[n] for n in names if n in items and items[n].is_dates]
        can_grow = all(
            date.schema.unlimited or (format.grows_anywhere and date.schema.ndim) for date in dates
        )
        known = [(date.schema.attrs, _values_of(date)) for date in dates]
        attrs["units"], dtype = times.units_to_store(known, can_grow)
    values = _values_of(item)
    if values is None or np.any(values.view(np.int64) == NOT_A_TIME):
        attrs["_FillValue"] = np.float64(np.nan) if dtype.kind == "f" else NOT_A_TIME
    return replace(item.schema, dtype=dtype, attrs=attrs)


def _values_of(item: Item) -> Any:
    """Return the item's values if this rank holds them all in memory, and else None."""
    return item.data.values if isinstance(item.data, MemorySource) else None


def _cast(
    item: Item,
    given: Schema,
    settings: Settings,
    format: Format,
    existing: Catalog | None,
    what: str,
) -> tuple[Schema, Conversion]:
    """Return the schema and conversion of a variable that is cast, and perhaps rounded."""
    asked = given.dtype if settings.dtype is None else settings.dtype
    Cast(what).check_types(given.dtype, asked)
    is_flag = asked.kind == "b" and format.has_netcdf_types
    stored = np.dtype(np.int8) if is_flag else asked
    if settings.dtype is None and asked.kind in "iu" and Ability.LABELS in format.abilities:
        stored = _roomy_type(item, given, settings)
    stored = stored if item.is_label else format.stored_type(stored, settings.path)
    is_time = item.schema.dtype.kind in "Mm" or times.is_duration(given.attrs)
    if settings.dtype is None and not is_flag and (item.is_exact or is_time):
        stored = format.label_type(
            replace(given, dtype=stored), settings.path, settings.options, existing
        )
    # A caller may have computed new values and kept the attributes. A record of rounding would
    # then be false, and later appends would obey it.
    stale = set(ROUNDING_RECORDS) - set(item.encoding) if item.is_array else ()
    attrs = {key: value for key, value in given.attrs.items() if key not in stale}
    attrs = cast_attrs(attrs, given.dtype, stored, what)
    if is_flag:
        attrs["dtype"] = "bool"  # xarray reads these integers as booleans.
    fill = settings.fill_value
    if fill is None:
        attrs |= _default_markers(item, attrs, stored, format, what)
    elif not isinstance(fill, UnmarkedFill) and (fill is not False or stored.kind == "b"):
        attrs["_FillValue"] = _fill_value(fill, stored, attrs.get("_FillValue"), what)
    schema = replace(given, dtype=stored, attrs=attrs)
    rounding = Rounding.of(settings.rounding, given, asked, schema, what)
    if rounding is not None and stored.kind == "f":
        number = np.float64 if rounding.option == "max_error" else np.int32
        record = {RECORDS.get(rounding.option, rounding.option): number(rounding.amount)}
        schema = replace(schema, attrs=without_records(attrs) | record)
    casts = ((_requested_cast(given, asked, what), asked), (Cast(what, exact=True), stored))
    return schema, Conversion(stored, casts, None, rounding)


def _roomy_type(item: Item, given: Schema, settings: Settings) -> np.dtype[Any]:
    """Return the type for integers, which is their own unless it lacks room for what must fit."""
    grows = settings.append in given.dims or (settings.options.get("unlimited") and given.unlimited)
    is_plain = not item.is_dates and not any(key in given.attrs for key in PACKING)
    if item.is_label and grows and is_plain and isinstance(item.data, Source):
        values = read(item.data)  # A clock that starts at 0 may go on with 0.5.
        if int(values.min(initial=0)) >= -(2**53) and int(values.max(initial=0)) <= 2**53:
            return np.dtype(np.float64)
    # netCDF keeps one value for missing cells, and 16 bits that use its own may have no other.
    is_full = item.spare is None or given.unlimited
    if item.holds_default and is_full and settings.fill_value is None and given.dtype.itemsize == 2:
        return np.dtype(np.int32)
    return given.dtype


def _default_markers(
    item: Item, attrs: Attrs, stored: np.dtype[Any], format: Format, what: str
) -> Attrs:
    """Return the attributes that mark missing cells, where neither caller nor data names any."""
    given, is_netcdf = item.schema, format.has_netcdf_types
    if "_FillValue" in attrs or stored.kind not in "iuf" or not _declares(format, stored):
        return {}
    if item.holds_default and item.spare is not None and stored == given.dtype:
        return {"_FillValue": item.spare}
    implied = missing.implied_marker(given)
    is_from_netcdf = implied is not None and implied == default_fill(given.dtype)
    if "missing_value" in attrs:
        return {}
    known = {key: item.encoding[key] for key in MISSING if item.encoding.get(key) is not None}
    is_alike = stored.kind == given.dtype.kind or item.is_label
    if is_netcdf and is_from_netcdf and is_alike and not known:
        if item.is_label or not item.is_array or "_FillValue" in item.encoding:
            return {}
        if stored.kind == "f":  # As ``_FillValue``, NaN would unmask the default fill value.
            return {"missing_value": stored.type(np.nan)}
        if not given.is_decoded:  # Only the cells of a masked array are declared, for xarray.
            return {}
    if implied is not None and stored == given.dtype and not (stored.kind == "f" and item.is_array):
        return {"_FillValue": implied}
    if stored.kind != "f":
        return {} if implied is None else {"_FillValue": stored.type(DEFAULT_FILLS[stored.str[1:]])}
    if not is_netcdf or item.encoding.get("_FillValue", np.nan) is None:
        return {}
    if known := cast_attrs(known, given.dtype, stored, what):
        return known
    # CF allows no missing cells in coordinates, so they declare a fill value only if they need one.
    values = _values_of(item)
    has_nan = given.is_masked if values is None else item.is_exact and np.any(values != values)
    is_needed = not item.is_exact or implied is not None or has_nan
    return {"_FillValue": stored.type(np.nan)} if is_needed else {}


def _requested_cast(given: Schema, dtype: np.dtype[Any], what: str) -> Cast:
    """Return the cast that ``dtype=`` asks for.

    Values that come with ``scale_factor`` or ``add_offset`` are packed already. A fraction among
    them shows that the caller expects them to be packed here, so it is refused and not rounded.
    """
    remedy = (
        "with scale_factor or add_offset among its attributes, the data counts as packed already. "
        "To have it packed, drop them and pass pack=(dtype, scale, offset)"
    )
    is_packed = dtype.kind in "iu" and is_scaled(given.attrs)
    return Cast(what, exact=True, remedy=remedy) if is_packed else Cast(what)


def _fill_value(value: Any, dtype: np.dtype[Any], known: Any, what: str) -> Any:
    """Validate ``fill_value=`` against the data's own ``_FillValue``, and cast it to `dtype`."""
    if np.ndim(value):
        raise ValueError(f"{what}: fill_value must be one value, not {value!r}")
    fill = Cast(f"{what}: fill_value", dtype.kind in "biu").to(np.asarray(value), dtype)[()]
    if known is not None and known == known and known != fill:
        raise ValueError(
            f"{what} marks missing cells with {known}, so fill_value={value} would unmask them"
        )
    return fill


def _packed(item: Item, settings: Settings, what: str) -> tuple[Schema, Conversion]:
    """Return the schema and conversion of a variable that is stored with ``pack=``."""
    pack, given, fill = settings.pack, item.schema, settings.fill_value
    assert item.span or pack.factors, "the survey must precede the plan"
    is_default = fill is None or fill is False
    fill = pack.default_fill if is_default else _fill_value(fill, pack.dtype, None, what)
    unpacked = settings.dtype if settings.dtype is not None and settings.dtype.kind == "f" else None
    given = replace(given, dtype=given.dtype if unpacked is None else unpacked)
    schema = replace(given, dtype=pack.dtype, attrs=pack.attrs_for(given, fill, item.span, what))
    return schema, Conversion(pack.dtype, packing=Packing.of(schema, what))


def recount_into(item: Item, stored: Schema, what: str) -> Recount | None:
    """Return the conversion of times to the file's units, if they need one.

    Any other difference in units is an error.
    """
    new, old = item.schema.attrs, stored.attrs
    if item.is_dates or (item.schema.dtype.kind == "m" and stored.dtype.kind != "m"):
        return Recount.between(new, old, what)
    are_times = (times.is_time(new) and times.is_time(old)) or times.is_duration(new)
    is_plain = item.schema.dtype.kind in "iuf" and not is_scaled(new) and "units" in old
    if are_times and is_plain and not times.same_times(new, old):
        return Recount.between(new, old, what)
    if key := other_units(new, old):
        raise ValueError(
            f"{what} has the {key} {old.get(key)!r} in the file, but the data has {new.get(key)!r}"
        )
    return None


def _check_flags(given: Schema, stored: Schema, what: str) -> None:
    """Refuse flags whose numbers mean something else in the file."""
    from slabio.join.variables import all_flags

    try:
        all_flags([MemorySource(s, np.empty(0)) for s in (stored, given)], ["", ""], stored.dtype)
    except ValueError:
        old, new = ({k: v for k, v in s.attrs.items() if "flag_" in k} for s in (stored, given))
        raise ValueError(
            f"{what} has the flags {old} in the file, but the data has {new}"
        ) from None


def _check_fill_value(asked: Any, stored: Schema, what: str) -> None:
    known = stored.attrs.get("_FillValue", stored.fill_value)
    with suppress(TypeError, ValueError):
        if same_value(Cast(what).to(np.asarray(asked), stored.dtype), np.squeeze(known)):
            return
    raise ValueError(f"{what} has _FillValue={known} in the file, not fill_value={asked}")


def conversion_into(item: Item, stored: Schema, settings: Settings, what: str) -> Conversion:
    """Return the conversion of an item's values for an existing variable.

    Values are stored exactly, or packed and rounded as the variable's attributes say; anything else
    is an error. `settings` are the variable's own, from `Settings.of`.
    """
    given = item.schema
    recount = recount_into(item, stored, what)
    if "flag_meanings" in given.attrs:
        _check_flags(given, stored, what)
    fill = settings.fill_value
    if fill is not None and fill is not False and stored.dtype.kind in "iuf":
        _check_fill_value(fill, stored, what)
    if settings.pack is not None:
        settings.pack.check_stored(stored, what)
    dtype = given.dtype if settings.dtype is None else settings.dtype
    Cast(what).check_types(dtype if recount is None else np.dtype(np.int64), stored.dtype)
    is_packed = any(key in given.attrs for key in PACKING) and settings.pack is None
    packing = None if is_packed else Packing.of(stored, what)
    scales = packing is not None and packing.is_scaled
    is_recoded = recount is not None or (scales and given.dtype.kind == "f")
    for key in PACKING if is_packed and not is_recoded else ():
        if not same_value(given.attrs.get(key), stored.attrs.get(key)):
            raise ValueError(
                f"{what} has {key}={stored.attrs.get(key)} in the file, but the data has "
                f"{given.attrs.get(key)}; load the data decoded"
            )
    filling = Filling.of(item, stored, what, is_recoded=is_recoded or scales)
    if not item.is_array and given.implied_fill is not None:
        # Its own file says what is missing, so any other value is data.
        own = () if is_recoded or scales else missing.markers_of(given)
        filling = replace(
            filling, reserved=tuple(m for m in missing.markers_of(stored) if m not in own)
        )
    if (
        item.is_range_doubtful
        and not (item.is_as_read or item.is_label)
        and stored.dtype.kind in "iuf"
    ):
        filling = replace(filling, valid=missing.ValidRange.of(stored.attrs, stored.dtype))
    rounding = Rounding.of(_rounding(item, stored, settings, what), given, dtype, stored, what)
    what += ", whose type its first step fixed" if item.is_label else ""
    if recount is not None and not scales:
        counted = Cast(f"{what}, in {stored.attrs['units']}", exact=True)
        return Conversion(stored.dtype, ((counted, stored.dtype),), None, None, recount, filling)
    if scales or (packing and stored.dtype.kind != "f" and dtype != stored.dtype):
        # An integer ``dtype=`` is the type after packing; a cast before it would lose the fraction.
        is_cast = not scales or (dtype.kind == "f" and recount is None and not settings.pack)
        casts = ((Cast(what), dtype),) if is_cast else ()
        return Conversion(stored.dtype, casts, packing, rounding, recount, filling)
    is_lossy = rounding is not None and rounding.option in RECORDS
    exact = not (is_lossy or (item.is_literal and stored.dtype.kind in "fc"))
    both = ((_requested_cast(given, dtype, what), dtype), (Cast(what, exact), stored.dtype))
    return Conversion(stored.dtype, both, None, rounding, None, filling)


def _rounding(item: Item, stored: Schema, settings: Settings, what: str) -> Asked | None:
    """Return the option and amount to round with: those that the variable's attributes record."""
    asked, recorded = settings.rounding, recorded_in(stored.attrs)
    if item.is_exact or item.schema.dtype.kind not in "iuf":
        return None
    if asked is None or (recorded is None and asked[0] not in RECORDS):
        return asked or recorded
    if asked != recorded and Rounding.of(asked, item.schema, stored.dtype, stored, what):
        found = "is not rounded" if recorded is None else "is rounded with {}={}".format(*recorded)
        raise ValueError(f"{what} {found} in the file, which {asked[0]}={asked[1]} cannot change")
    return recorded
