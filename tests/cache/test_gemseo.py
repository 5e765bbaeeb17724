"""One file serves slabio and GEMSEO 6.3.3."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from slabio.cache import Cache
from slabio.cache.maintenance import describe
from tests.cache.gemseo_side import NODE, by_name, case, check
from tests.cache.support import assert_same, fill, xs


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


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory, program):
    """A file that GEMSEO wrote, and one of ours that it has read, hit and extended."""
    python = os.environ.get("SLABIO_GEMSEO_PYTHON")
    if not python:
        pytest.skip("SLABIO_GEMSEO_PYTHON does not name the Python of a GEMSEO environment")
    folder = tmp_path_factory.mktemp("gemseo")
    theirs, ours = folder / "theirs.h5", folder / "ours.h5"
    with Cache(ours, NODE) as cache:
        for number in range(1, 13):
            cache.store(*case(number))
    with Cache(ours, "scalars") as cache:
        cache.store({"x": 1.5, "n": 2, "mode": "up"}, {"y": -1.0})
    with Cache(ours, "large") as cache:
        cache.store({"x": 1.0}, {"y": 1.0}, {"y": {"x": sp.eye_array(100_000)}})
    program("gemseo_side", theirs, ours, python=os.path.abspath(shutil.which(python) or python))
    return theirs, ours


def test_what_gemseo_wrote_is_hit_and_extended(exchanged):
    with Cache(exchanged[0], NODE) as cache:
        for number in range(1, 13):
            check(cache.lookup(case(number)[0]), number)
        assert [cache.store(*case(number)) for number in (12, 13)] == [12, 13]
    with Cache(exchanged[0], "scalars") as cache:
        assert cache.lookup({"x": 1.5, "n": 2, "mode": "up"}).outputs == {"y": [3.0]}


def test_gemseo_hits_and_extends_what_we_wrote(exchanged):
    with Cache(exchanged[1], NODE) as cache:
        assert len(cache) == 15
        check(cache.lookup(case(15)[0]), 15)
        assert_same(by_name(cache.entry(2).jacobian), case(3)[2])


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
