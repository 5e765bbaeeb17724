"""One file serves slabio and GEMSEO 6.3.3, or slabio and GEMSEO 7."""

import json
import os
import shutil
import signal

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from slabio.cache import Cache
from slabio.cache.handle import describe
from tests.cache.gemseo_side import NODE, VARIED, by_name, case, check
from tests.cache.support import alone, assert_same, fill, xs


def arrays(described):
    return {
        name: np.array(item["values"], item["dtype"]).reshape(item["shape"])
        for name, item in sorted(described.items())
    }


def test_the_shared_file_is_read_and_rewritten_entry_for_entry(data, path):
    source = shutil.copyfile(data / "cache/cache_v2.h5", path.with_name("theirs.h5"))
    expected = json.loads((data / "cache/cache_v2.expected.json").read_text())["entries"]
    assert describe(source) == {"node": 11, "study/wing/aero": 3}
    for item in expected:
        with Cache(source, item["node"]) as cache, Cache(path, item["node"]) as copy:
            entry = cache.lookup(arrays(item["inputs"]))
            copy.update([entry])
        assert entry.index == item["index"]
        assert_same(entry.inputs, arrays(item["inputs"]))
        assert_same(entry.outputs, arrays(item["outputs"]))
        assert entry.jacobian.keys() == item["jacobian"].keys()
        for output, row in item["jacobian"].items():
            found = entry.jacobian[output]
            assert {k: sp.issparse(v) for k, v in found.items()} == {
                k: v["stored_sparse"] for k, v in row.items()
            }
            dense = {k: v.toarray() if sp.issparse(v) else v for k, v in found.items()}
            assert_same(dense, arrays(row))
        with h5py.File(path) as file:
            assert file[f"{item['node']}/{item['index']}/hash"][0].decode() == item["hash"]
    assert source.read_bytes() == (data / "cache/cache_v2.h5").read_bytes()


PYTHONS = {2: "SLABIO_GEMSEO_PYTHON", 3: "SLABIO_GEMSEO7_PYTHON"}
# GEMSEO sees these under another name, or as other text.
UNUSUAL = {"a/b": 1, "": 2.0, "text": "\udc80"}


def version_of(path):
    with h5py.File(path) as file:
        return file.attrs["version"]


def empty_cache(path, version):
    with h5py.File(path, "w") as file:
        file.attrs["version"] = version
    return path


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((2, 2), id="6"),
        pytest.param((3, 2), id="7 upgrades", marks=pytest.mark.sweep),
        pytest.param((3, 3), id="7 in version 3", marks=pytest.mark.sweep),
    ],
)
def exchanged(request, tmp_path_factory, program):
    """A file that GEMSEO wrote, one of ours that it has hit and extended, and their version."""
    version, our_version = request.param
    python = os.environ.get(PYTHONS[version])
    if not python:
        pytest.skip(f"{PYTHONS[version]} does not name the Python of a GEMSEO environment")
    folder = tmp_path_factory.mktemp("gemseo")
    theirs, ours = folder / "theirs.h5", empty_cache(folder / "ours.h5", our_version)
    with Cache(ours, NODE) as cache:
        for number in range(1, 13):
            cache.store(*case(number))
    with Cache(ours, "scalars") as cache:
        cache.store({"x": 1.5, "n": 2, "mode": "up"}, {"y": -1.0})
    with Cache(ours, "large") as cache:
        cache.store({"x": 1.0}, {"y": 1.0}, {"y": {"x": sp.eye_array(100_000)}})
    with Cache(ours, "varied") as cache:
        for number, inputs in enumerate([*VARIED, UNUSUAL]):
            cache.store(inputs, {"y": np.array([number])})
    assert version_of(ours) == our_version
    program("gemseo_side", theirs, ours, python=os.path.abspath(shutil.which(python) or python))
    return theirs, ours, version


def test_what_gemseo_wrote_is_hit_and_extended(exchanged):
    theirs, _, version = exchanged
    with Cache(theirs, NODE) as cache:
        for number in range(1, 13):
            check(cache.lookup(case(number)[0]), number, narrow_text=version == 3)
        assert [cache.store(*case(number)) for number in (12, 13)] == [12, 13]
    with Cache(theirs, "scalars") as cache:
        assert cache.lookup({"x": 1.5, "n": 2, "mode": "up"}).outputs == {"y": [3.0]}
    if version == 3:
        with Cache(theirs, "varied") as cache:
            assert [cache.lookup(inputs).index for inputs in VARIED] == [*range(1, len(VARIED) + 1)]
    assert version_of(theirs) == version


def test_gemseo_hits_and_extends_what_we_wrote(exchanged):
    _, ours, version = exchanged
    with Cache(ours, NODE) as cache:
        assert len(cache) == 15
        check(cache.lookup(case(15)[0]), 15, narrow_text=version == 3)
        assert_same(by_name(cache.entry(2).jacobian), case(3)[2])
    with Cache(ours, "varied") as cache:
        for index, inputs in enumerate([*VARIED, UNUSUAL], 1):
            assert cache.store(inputs, {"z": 1}) == index
    assert version_of(ours) == version


def test_version_3_is_kept_and_has_its_own_hashes(path):
    with Cache(empty_cache(path, 3)) as cache:
        cache.store({"x": [1.0, 2.0], "y": [3.0]})
        cache.store({"x": [-0.0, 2.5], "y": [4]})
        # These have the same hash, but are other inputs.
        assert cache.store({"x": [0.0, 2.5], "y": [4.0]}) == 3
    Cache.upgrade(path)
    with h5py.File(path) as file:
        assert file.attrs["version"] == 3
        hashes = [int(entry["hash"][0]) for entry in file["node"].values()]
    assert hashes == [13252388834746642440, 8108412811470742504, 8108412811470742504]
    assert describe(path) == {"node": 3}
    assert Cache(alone(path), readonly=True).lookup({"x": [0.0, 2.5], "y": [4.0]}).index == 3


def test_the_width_of_text_does_not_count_in_version_3(path):
    with Cache(empty_cache(path, 3), tolerance=1e-6) as cache:
        cache.store({"mode": np.array(["up"], "U9"), "x": 1.0})
        assert cache.store({"mode": "up", "x": 1.0}) == 1
        assert {"mode": "up", "x": 1 + 1e-9} in cache
        assert {"mode": "up\0", "x": 1.0} not in cache
        assert {"mode": b"up", "x": 1.0} not in cache


def test_pending_entries_follow_a_file_that_becomes_version_3(path):
    cache = Cache(path)
    cache.store({"x": [-0.0, 2.5], "y": [4]}, {"z": 1})
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 3
    assert cache.lookup({"x": [-0.0, 2.5], "y": [4]}).outputs == {"z": 1}
    cache.close()
    with h5py.File(path) as file:
        assert (file.attrs["version"], file["node/1/hash"][0]) == (3, b"8108412811470742504")


def test_a_name_with_a_slash_is_read_from_nested_groups(path):
    with h5py.File(path, "w") as file:
        file.attrs["version"] = 2
        # As GEMSEO writes {"a/b": [1.0]}.
        file["node/1/hash"] = np.array([b"3236250330632437987"])
        file["node/1/inputs/a/b"] = file["node/1/outputs/c/d"] = [1.0]
    with Cache(path) as cache:
        cache.store({"a/b": 1.0}, {"c": 2.0, "c/d": 3.0})
    with h5py.File(path, "r+") as file:
        file.attrs["touched"] = True
    assert Cache(path).lookup({"a/b": 1.0}).outputs == {"c/d": [1.0], "c": 2.0}


def test_the_journal_is_merged_with_what_another_program_added(path):
    cache = Cache(path)
    fill(cache, [1, 2, 3])
    with Cache(path.with_name("other.h5")) as other:
        fill(other, [7, 2])
    with h5py.File(other.path) as source, h5py.File(path, "r+") as file:
        source.copy("node", file)
    assert xs(cache) == [7, 2, 1, 3]
    cache.close()
    with h5py.File(path) as file:
        assert [file[f"node/{i}/inputs/x"][0] for i in file["node"]] == [7, 2, 1, 3]


@pytest.fixture(params=PYTHONS.values())
def study(request, program):
    if not (python := os.environ.get(request.param)):
        pytest.skip(f"{request.param} does not name the Python of a GEMSEO environment")
    return lambda *arguments, **options: program(
        "gemseo_study", *arguments, python=python, **options
    )


@pytest.mark.sweep
def test_a_parallel_design_of_experiments_is_killed_and_resumed(study, tmp_path, path):
    study("doe", tmp_path, 20, status=-signal.SIGKILL)
    kept, runs = len(Cache(path, "square")), (tmp_path / "runs.log").stat().st_size
    assert 20 - 2 <= kept <= runs < 40
    study("doe", tmp_path, 0)
    assert (tmp_path / "runs.log").stat().st_size == runs + 40 - kept
    assert describe(alone(path)) == {"square": 40}


@pytest.mark.sweep
def test_the_plug_in_serves_tolerances_jacobians_and_coupled_analyses(study, tmp_path):
    study("interface", tmp_path)
    assert describe(alone(tmp_path / "mda.h5"))["MDAGaussSeidel"] == 2


@pytest.mark.sweep
def test_gemseo_reads_a_node_that_records_its_function(study, tmp_path, path):
    study("memoized", tmp_path)
    assert describe(path) == {"square": 2}
