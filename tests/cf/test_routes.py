"""However cells are marked as missing, and whichever way they travel, netCDF4 masks the same."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import slabio
from tests.support import SOAK

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*[Cc]onsolidated metadata", "ignore:.*multiple fill values"
)
SHAPE = (2, 3)


@dataclass
class Marking:
    """A variable as netCDF4 writes it. In `kinds`, 0 is data; 1 and 2 are missing."""

    format: str
    dtype: str
    fill_value: float | None
    missing_value: int | None
    packing: dict
    is_limited: bool
    kinds: list
    data: list

    def write(self, path):
        dtype = np.dtype(self.dtype)
        # Bytes have no default fill value, though netCDF4 masks it in variables that are prefilled.
        has_default = dtype.itemsize > 1 and "_Unsigned" not in self.packing
        default = netCDF4.default_fillvals[self.dtype] if has_default else None
        first = default if self.fill_value is None else self.fill_value
        markers = [first, 110 if self.is_limited else self.missing_value]
        values = np.array(self.data, dtype)
        for cell, kind in enumerate(self.kinds):
            if kind and markers[kind - 1] is not None:
                values[cell] = markers[kind - 1]
        with netCDF4.Dataset(path, "w", format=self.format) as file:
            dims = [file.createDimension("t", None), file.createDimension("x", SHAPE[1])]
            variable = file.createVariable("v", dtype, dims, fill_value=self.fill_value)
            variable[:] = values.reshape(SHAPE)
            variable.setncatts(self.packing)
            if self.missing_value is not None:
                variable.missing_value = dtype.type(self.missing_value)
            if self.is_limited:
                variable.valid_range = np.array([0, 60], dtype)
        return path


@st.composite
def markings(draw):
    format = draw(st.sampled_from(["NETCDF4", "NETCDF3_CLASSIC"]))
    more = ["u1", "u2", "i8"] if format == "NETCDF4" else []
    dtype = draw(st.sampled_from(["f4", "i2", "f8", "i4", "i1", *more]))
    packings = [{}, {}, {"scale_factor": np.float32(0.5), "add_offset": np.float32(3)}]
    packings += [{"_Unsigned": "true"}] if dtype in ("i1", "i2") else []
    cells = {"min_size": 6, "max_size": 6}
    return Marking(
        format,
        dtype,
        draw(st.sampled_from([None, None, 99, *([np.nan] if dtype[0] == "f" else [])])),
        draw(st.sampled_from([None, None, 77])),
        draw(st.sampled_from(packings)),
        draw(st.sampled_from([False, False, False, True])),
        draw(st.lists(st.integers(0, 2), **cells)),
        draw(st.lists(st.integers(0, 60), **cells)),
    )


def judged(path):
    with netCDF4.Dataset(path) as file:
        return file["v"][...]


def in_memory(values):
    return np.ma.masked_where(np.ma.getdata(values != values), values)


def saved(data, folder, **options):
    slabio.save(data, folder / "out.nc", **options)
    return judged(folder / "out.nc")


def converted(source, folder, **options):
    slabio.convert(source, folder / "out.nc", **options)
    return judged(folder / "out.nc")


def copied_through(suffix):
    def route(source, folder, reading):
        slabio.convert(source, between := folder / f"between{suffix}", **reading)
        return converted(between, folder, rename="v").reshape(SHAPE)

    return route


def saved_through(suffix):
    def route(source, folder, reading):
        slabio.save(slabio.load(source, **reading), between := folder / f"between{suffix}")
        return saved(slabio.load(between), folder, name="v").reshape(SHAPE)

    return route


def converted_with(**options):
    return lambda source, folder, reading: converted(source, folder, **reading, **options)


def joined_with(suffix):
    def route(source, folder, reading):
        slabio.convert(source, other := folder / f"other{suffix}", **reading)
        return converted([other, source], folder, concat="t", **reading)[SHAPE[0] :]

    return route


def stacked(source, folder, reading):
    return in_memory(slabio.load([source, source], stack="run", **reading).gather()[1])


def appended(source, folder, reading):
    first = slabio.distribute(np.zeros(SHAPE, "f8"), dims=("t", "x"), name="v")
    slabio.save(first, folder / "out.nc", append="t", fill_value=-5)
    return saved(slabio.load(source, **reading), folder, append="t")[SHAPE[0] :]


def stepped(source, folder, reading):
    with slabio.Writer(folder / "out.nc", append="t") as out:
        for step in range(SHAPE[0]):
            out.write({"v": slabio.load(source, select=step, **reading)})
    return judged(folder / "out.nc")


def into_region(source, folder, reading):
    slabio.convert(source, folder / "out.nc", **reading)
    # A variable without _FillValue gets NaN, since xarray would take netCDF's default for data.
    return in_memory(saved(slabio.load(source, **reading), folder, region=...))


def streamed(source, folder, reading):
    blocks = slabio.open(source, **reading)["v"].stream("t", memory=1024)
    return in_memory(np.ma.concatenate([block.gather() for block in blocks]))


def indexed(source, folder, reading):
    slabio.index(source, folder / "index.json")
    return in_memory(slabio.load(folder / "index.json", **reading).gather())


def by_layout(source, folder, reading):
    layout = slabio.Layout(SHAPE, (slice(None), [2, 0, 1]), dims=("t", "x"))
    return saved(layout.wrap(layout.load(source, **reading)), folder, name="v")


def by_engine(source, folder, reading):
    if reading:
        return judged(source)
    with xr.open_dataset(source, engine="slabio") as dataset:
        return saved(dataset, folder)


def undecoded(source, folder, reading):
    return saved(slabio.load(source, decode=False), folder)


ROUTES = {
    "load": lambda source, _, reading: in_memory(slabio.load(source, **reading).gather()),
    "load as floats": lambda s, _, r: in_memory(slabio.load(s, dtype="f4", **r).gather()),
    "small reads": lambda s, _, r: in_memory(slabio.open(s, **r)["v"].read_many([0, 1])),
    "to_xarray": lambda s, _, r: in_memory(slabio.load(s, **r).to_xarray().values),
    "load and save": lambda s, folder, r: saved(slabio.load(s, **r), folder),
    "load and pack": lambda s, folder, r: saved(slabio.load(s, dtype="f8", **r), folder, pack="i2"),
    "save a dataset": lambda s, folder, r: saved(slabio.open(s, **r), folder),
    "save a variable": lambda s, folder, r: saved(slabio.open(s, **r)["v"], folder),
    "convert": converted_with(),
    "convert to f8": converted_with(dtype="f8"),
    "convert and pack": converted_with(pack="int16"),
    "convert and round": converted_with(keepbits=7),
    "convert with an error": converted_with(max_error=0.1),
    **{f"copy through {s}": copied_through(s) for s in (".h5", ".zarr", ".npy", ".csv", ".pfb")},
    **{f"save through {s}": saved_through(s) for s in (".h5", ".zarr", ".npy", ".csv", ".pfb")},
    **{f"join with {s}": joined_with(s) for s in (".nc", ".h5")},
    **{
        route.__name__: route
        for route in (
            *(stacked, appended, stepped, into_region, streamed),
            *(indexed, by_layout, by_engine, undecoded),
        )
    },
}


def test_missing_cells_go_back_into_a_packed_variable_without_a_fill_value(tmp_path):
    packing = {"scale_factor": np.float32(0.5)}
    marking = Marking("NETCDF4", "i2", None, None, packing, False, [0] * 5 + [1], [4] * 6)
    found = into_region(marking.write(tmp_path / "in.nc"), tmp_path, {})
    assert found.tolist() == [[2, 2, 2], [2, 2, None]]


OFTEN = ("load", "load and save", "convert", "convert and pack", "copy through .h5")


@pytest.mark.parametrize(
    "route", [r if r in OFTEN else pytest.param(r, marks=pytest.mark.sweep) for r in ROUTES]
)
@settings(max_examples=500 if SOAK else 40)
@given(marking=markings())
def test_netcdf4_masks_the_same_cells(route, marking):
    # A save drops a valid range that leaves no cell at all.
    assume(route != "undecoded" or 0 in marking.kinds)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = judged(source := marking.write(folder / "in.nc"))
        reading = {"decode": "mask"} if marking.is_limited else {}
        if route.endswith(".npy") and expected.dtype.kind != "f" and np.ma.is_masked(expected):
            with pytest.raises(TypeError, match="no NaN for missing cells"):
                ROUTES[route](source, folder, reading)
            return
        found = ROUTES[route](source, folder, reading)
    assert np.ma.getmaskarray(found).tolist() == np.ma.getmaskarray(expected).tolist()
    np.testing.assert_allclose(found.compressed(), expected.compressed(), atol=0.15)
