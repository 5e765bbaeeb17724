"""What runs in GEMSEO's environment, through its public interface alone."""

import importlib.metadata
import sys
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp

from tests.cache.support import assert_same

NODE = "study/wing"
# Inputs whose hashes differ between versions 2 and 3.
VARIED = [
    {"x": np.array([-0.0, 2.5]), "y": np.array([4])},
    {"x": np.array([1.5, -0.0], ">f4")},
    {"x": np.array([[True], [False]])},
    {"x": np.array([2**63 + 1], "u8")},
    {"x": np.array([complex(-0.0, 1), complex(2, -0.0)], "c8")},
    {"x": np.array([3 + 0j], "c8")},
    {"x": np.array(["wing", "it's"], "U12")},
    {"x": np.array(["né", "翼"])},
]


def case(number):
    """Return inputs, outputs and a Jacobian of the kinds that both libraries hold."""
    inputs = {
        "flags": np.array([True, False]),
        "matrix": np.arange(4, dtype="i4").reshape(2, 2).T,
        "mode": np.array(["up", "landing"], "U9"),
        "x": np.array([number, 1 / 3]),
        "é": np.array([0.5], "f4"),
    }
    outputs = {"field": np.arange(300.0) * number, "status": np.array(["ok"])}
    blocks = {"matrix": sp.csr_array(np.eye(3) * number), "x": np.full((3, 2), number / 7)}
    return inputs, outputs, {"field": blocks} if number % 2 else {}


def by_name(values):
    return {k: by_name(v) if isinstance(v, dict) else v for k, v in sorted(values.items())}


def check(entry, number, *, narrow_text=False):
    """GEMSEO 7 stores and returns text in the narrowest type that holds it."""
    expected = case(number)
    if narrow_text:
        expected[0]["mode"] = expected[0]["mode"].astype("U7")
    for found, given in zip((entry.inputs, entry.outputs, entry.jacobian), expected, strict=True):
        assert_same(by_name(found), given)


def entry_of(inputs, found):
    """GEMSEO 7 leaves the inputs out of what it finds."""
    return SimpleNamespace(inputs=inputs, outputs=found[-2], jacobian=found[-1])


def main(theirs, ours):
    from gemseo.core.discipline import Discipline

    is_7 = importlib.metadata.version("gemseo").startswith("7.")
    module = "gemseo.core.cache.hdf5" if is_7 else "gemseo.caches.hdf5_cache"
    HDF5Cache = importlib.import_module(module).HDF5Cache

    class Double(Discipline):
        default_grammar_type = Discipline.GrammarType.SIMPLE

        def __init__(self, path):
            super().__init__()
            self.io.input_grammar.update_from_types({"x": float, "n": int, "mode": str})
            self.io.output_grammar.update_from_types({"y": float})
            self.set_cache("HDF5Cache", hdf_file_path=path, hdf_node_path="scalars")

        def _run(self, input_data):
            return {"y": input_data["x"] * 2}

    def extend(cache, numbers):
        for inputs, outputs, jacobian in map(case, numbers):
            cache.cache_outputs(inputs, outputs)
            if jacobian:
                cache.cache_jacobian(inputs, jacobian)

    extend(HDF5Cache(hdf_file_path=theirs, hdf_node_path=NODE), range(1, 13))
    Double(theirs).execute({"x": 1.5, "n": 2, "mode": "up"})

    cache = HDF5Cache(hdf_file_path=ours, hdf_node_path=NODE)
    assert len(cache) == 12
    entries = [entry_of(*item) for item in cache.items()] if is_7 else [*cache.get_all_entries()]
    assert len(entries) == 12
    for number, entry in enumerate(entries, 1):
        check(entry, number, narrow_text=is_7)
        inputs = case(number)[0]
        check(entry_of(inputs, cache[inputs]), number)
    cache.cache_jacobian(case(2)[0], case(3)[2])
    extend(cache, range(11, 16))
    # -1 is not what the discipline would compute, so this is a hit.
    assert Double(ours).execute({"x": 1.5, "n": 2, "mode": "up"})["y"] == -1
    near = HDF5Cache(hdf_file_path=ours, hdf_node_path="large", tolerance=1e-6)
    block = near[{"x": np.array([1 + 1e-8])}][-1]["y"]["x"]
    assert_same(block, sp.eye_array(100_000, format="csr"))
    if is_7:
        cache = HDF5Cache(hdf_file_path=theirs, hdf_node_path="varied")
        for number, inputs in enumerate(VARIED):
            cache.cache_outputs(inputs, {"y": np.array([number])})
        cache = HDF5Cache(hdf_file_path=ours, hdf_node_path="varied")
        assert [cache[inputs][0]["y"][0] for inputs in VARIED] == list(range(len(VARIED)))


if __name__ == "__main__":
    main(*sys.argv[1:])
