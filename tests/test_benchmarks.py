"""The benchmark of shortcuts patches internals by name, which a renaming would break unseen."""

from pkgutil import resolve_name

import pytest

from benchmarks import shortcuts


@pytest.mark.parametrize("name", shortcuts.SWITCHES)
def test_a_switch_replaces_something_that_exists(name):
    for target, value in shortcuts.SWITCHES[name].items():
        place = f"slabio.{target}"
        assert resolve_name(place) is not value
        with shortcuts.switched_off({target: value}):
            assert resolve_name(place) is value


def test_the_memoised_functions_are_found_without_optional_packages():
    assert {"markers_of", *shortcuts.TOGETHER} <= {f.__name__ for f in shortcuts.memoised()}
