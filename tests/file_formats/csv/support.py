import numpy as np

from tests.support import SOAK


def examples(count):
    return count * (60 if SOAK else 1)


def labels(array):
    return list(array.coords["column"].values) if "column" in array.coords else None


def assert_identical(actual, expected):
    """Equal in type, shape and value, with NaN equal to NaN and -0.0 unlike 0.0."""
    expected = np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    known = expected == expected
    np.testing.assert_array_equal(np.signbit(actual[known]), np.signbit(expected[known]))
