"""The private arguments that `slabio.heat` gives to `save`, tested without Heat."""

import h5py
import netCDF4
import numpy as np
import pytest

import slabio
from slabio.saving.options import GrowingRegion, UnmarkedFill
from tests.support import on_root

pytestmark = pytest.mark.collective


def test_a_variable_is_added_and_lengthened_in_one_save(folder):
    def save(name, step, length, **options):
        region = GrowingRegion((step, slice(None)), (step + 1, 3), ("t", "x"), (length, 3))
        row = slabio.distribute(np.arange(3, dtype="i4") + step)
        slabio.save(row, folder / "a.nc", name, region=region, **options)

    def contents():
        with netCDF4.Dataset(folder / "a.nc") as file:
            return {name: variable[...].tolist() for name, variable in file.variables.items()}

    save("a", 0, 0, unlimited="t")
    save("b", 1, 1, unlimited="t", mode="a")
    save("a", 2, 2, mode="a")
    gap = [None] * 3
    assert on_root(contents) == {"a": [[0, 1, 2], gap, [2, 3, 4]], "b": [gap, [1, 2, 3], gap]}


def test_lzf_and_a_fill_value_that_marks_nothing(folder):
    values = slabio.distribute(np.arange(5))
    slabio.save(values, folder / "a.h5", "v", compression="lzf", fill_value=UnmarkedFill(3))
    with h5py.File(folder / "a.h5") as file:
        stored = file["v"]
        assert (stored.compression, stored.fillvalue) == ("lzf", 3)
        assert "_FillValue" not in stored.attrs and stored[...].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="compression must be one of"):
        slabio.save(values, folder / "a.nc", "v", compression="lzf")
