"""An append warns of times that do not follow those of the file."""

import warnings

import numpy as np
import pytest

import slabio


@pytest.mark.collective
@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
@pytest.mark.parametrize("start", [0.0, np.datetime64("2020-01-01T00", "h")])
def test_a_repeated_or_earlier_time_warns_on_every_rank(folder, suffix, start):
    def append(hour):
        step = slabio.distribute(np.ones(4), dims=["x"], coords={"time": start + hour})
        slabio.save(step, folder / f"run{suffix}", "v", append="time")

    with warnings.catch_warnings(action="error", category=UserWarning):
        append(0)
        append(2)
    with pytest.warns(UserWarning, match="time: the time .* is repeated"):
        append(2)
    with pytest.warns(UserWarning, match="time: the time runs backwards"):
        append(1)
    assert slabio.open(folder / f"run{suffix}")["v"].shape == (4, 4)
