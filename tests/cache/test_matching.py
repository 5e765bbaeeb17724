"""Which inputs hit."""

import numpy as np
import pytest

from slabio.cache import Cache, matching
from tests.cache.support import alone, fill


def test_inputs_that_share_a_hash_are_separate_entries(path):
    zeros = [np.zeros(2), np.zeros((2, 1)), np.zeros(4, "f4"), np.zeros(2, "i8"), 0j, "", "\0"]
    with Cache(path) as cache:
        assert [cache.store({"x": x}) for x in zeros] == list(range(1, 8))
    with Cache(alone(path)) as cache:
        assert [cache.lookup({"x": x}).index for x in zeros] == list(range(1, 8))


def test_order_of_names_and_wrapping_of_scalars_do_not_matter(path):
    with Cache(path) as cache:
        cache.store({"a": 1.5, "b": "up"})
        assert {"b": np.array(["up"]), "a": [1.5]} in cache
        assert {"a": 1.5} not in cache
        assert {"a": np.nextafter(1.5, 2), "b": "up"} not in cache


@pytest.mark.parametrize("tolerance", [0, 1e-3])
def test_every_nan_hits(path, tolerance):
    with Cache(path, tolerance=tolerance) as cache:
        cache.store({"x": np.array([np.nan, 0.0])})
        assert {"x": np.array([np.nan, 0.0])} in cache
        assert {"x": np.array([-np.nan, 0.0])} in cache
        assert {"x": np.array([0.0, np.nan])} not in cache
        assert {"x": np.array([0.0, 0.0])} not in cache
        assert ({"x": np.array([-np.nan, -0.0])} in cache) == bool(tolerance)


def test_the_bound_is_inclusive_and_scales_with_the_stored_value(path):
    with Cache(path, tolerance=0.25) as cache:
        cache.store({"x": 3.0})
        inside = [{"x": x} in cache for x in (np.nextafter(2, 0), 2.0, 4.0, np.nextafter(4, 5))]
    assert inside == [False, True, True, False]


@pytest.mark.parametrize("tolerance", [0.5, 10.0])
def test_all_but_floats_must_be_equal(path, tolerance):
    stored = {"x": np.array([1.0, np.inf]), "n": 100, "mode": "up", "z": 1 + 1e-30j}
    with Cache(path, tolerance=tolerance) as cache:
        cache.store(stored)
        assert stored | {"x": np.array([1.1, np.inf])} in cache
        for change in (
            {"n": 101},
            {"mode": "uq"},
            {"z": 1 + 0j},
            {"extra": 0.0},
            {"x": np.array([1.0, 1e308])},
            {"x": np.array([1.0, -np.inf])},
            {"x": np.array([[1.0, np.inf]])},
        ):
            assert stored | change not in cache


def test_exact_wins_then_nearest_then_first(path):
    with Cache(path, tolerance=1.0) as cache:
        fill(cache, [1.0, 1.5, 0.0, -0.0])
        found = [cache.lookup({"x": x}).index for x in (1.5, -0.0, 1.3, 1.2, 1.25)]
    assert found == [2, 4, 2, 1, 1]


@pytest.mark.parametrize("tolerance", [1e-12, 1e-3, 0.3, 0.998, 2.0])
def test_the_index_agrees_with_a_scan(path, tolerance):
    rng = np.random.default_rng(5)
    points = rng.normal(size=(120, 2)) * 10.0 ** rng.integers(-3, 9, size=(120, 1))
    hits = 0
    cache = Cache(path, tolerance=tolerance)
    for count, point in enumerate(points, 1):
        cache.store({"x": point})
        stored = points[:count]
        near = stored[rng.integers(count)]
        query = near + tolerance * (1 + abs(near)) * rng.choice([-1.1, -0.999, 0.5, 0.999], 2)
        inside = (abs(query - stored) <= tolerance * (1 + abs(stored))).all(axis=1)
        distance = np.where(inside, np.linalg.norm(query - stored, axis=1), np.inf)
        entry = cache.lookup({"x": query})
        assert (entry and entry.index) == (distance.argmin() + 1 if inside.any() else None)
        hits += entry is not None
    assert hits > 40


def test_a_near_lookup_compares_few_entries_of_a_grid(path, monkeypatch):
    compared, nearest = [], matching.nearest
    monkeypatch.setattr(
        matching, "nearest", lambda *args: compared.append(len(args[1])) or nearest(*args)
    )
    cache = Cache(path, tolerance=1e-6)
    for pressure in np.linspace(1e5, 2e5, 25):
        for length in np.linspace(0.1, 0.2, 25):
            cache.store({"pressure": pressure, "length": length})
    assert cache.lookup({"pressure": 1.5e5 + 0.01, "length": 0.15}).index == 313
    assert sum(compared) <= 3
