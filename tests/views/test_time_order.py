"""The warning for times that repeat or run backwards."""

import numpy as np
import pytest

from slabio.cf.times import time_order_warning

DAYS = np.array(["2020-01-02", "NaT", "2020-01-01"], "M8[D]")


@pytest.mark.parametrize(
    ("last", "times", "message"),
    [
        (None, [0, 1], None),
        (0.5, [np.nan, 1], None),
        (2**60, [2**60 + 1], None),
        (2, 2, "t: the time 2 is repeated"),
        (2, [1, 1], "t: the time runs backwards, from 2 to 1 (2 times in all are out of order)"),
        (None, DAYS, "t: the time runs backwards, from 2020-01-02 to 2020-01-01"),
    ],
)
def test_times_must_rise_from_the_last(last, times, message):
    assert time_order_warning(last, np.asarray(times), "t") == message
