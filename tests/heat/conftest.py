"""These tests are written for any number of ranks; .ci/heat runs them on 1, 2 and 3."""

import warnings

import pytest


@pytest.fixture(autouse=True)
def no_stray_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the default type")
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        yield
