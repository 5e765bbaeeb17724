"""Studies that run in GEMSEO's environment, with slabio as its plug-in."""

import logging
import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
from gemseo import create_design_space, create_discipline, create_mda, sample_disciplines
from gemseo.core.discipline import Discipline

import slabio

SAMPLES = 40


class Square(Discipline):
    """It logs each run, and kills all its processes in the run number `fatal`."""

    def __init__(self, folder, fatal=0, cache="SlabioCache"):
        super().__init__()
        self.log, self.fatal = Path(folder, "runs.log"), fatal
        self.log.touch()
        self.io.input_grammar.update_from_names(["x"])
        self.io.output_grammar.update_from_names(["y"])
        self.io.input_grammar.defaults = {"x": np.zeros(2)}
        self.set_cache(cache, hdf_file_path=f"{folder}/study.h5", hdf_node_path="square")

    def runs(self):
        return self.log.stat().st_size

    def _run(self, input_data):
        if self.fatal and self.runs() >= self.fatal:
            os.killpg(0, signal.SIGKILL)
        with self.log.open("a") as log:
            log.write(".")
        return {"y": input_data["x"] ** 2}


def doe(folder, fatal):
    space = create_design_space()
    space.add_variable("x", 2, lower_bound=0.0, upper_bound=1.0)
    samples = np.random.default_rng(0).random((SAMPLES, 2))
    found = sample_disciplines(
        [Square(folder, int(fatal))],
        space,
        "y",
        algo_name="CustomDOE",
        samples=samples,
        n_processes=3,
    )
    assert np.array_equal(found.get_view(variable_names="y").to_numpy(), samples**2)


def interface(folder):
    square, x = Square(folder), {"x": np.array([1.0, 3.0])}
    assert not square.cache.last_entry.outputs and not square.cache[x].outputs
    square.execute(x)
    square.cache.tolerance = 0.01
    assert square.execute({"x": x["x"] + 1e-4})["y"].tolist() == [1, 9] and square.runs() == 1
    # Finite differences take steps within the tolerance, which must not be hits.
    square.set_jacobian_approximation()
    jacobian = square.linearize(x, compute_all_jacobians=True)["y"]["x"]
    np.testing.assert_allclose(jacobian, np.diag([2, 6]), atol=1e-4)
    copy = pickle.loads(pickle.dumps(square))
    assert np.array_equal(copy.cache[x].jacobian["y"]["x"], jacobian)
    assert len(copy.cache) == 3 and copy.cache.to_dataset().shape == (3, 4)
    assert (copy.cache.input_names, copy.cache.output_names) == (["x"], ["y"])

    (other := Path(folder, "other")).mkdir()
    theirs = Square(other, cache="HDF5Cache")
    theirs.execute({"x": np.array([5.0, 6.0])})
    square.cache.update(theirs.cache)
    assert square.cache[{"x": np.array([5.0, 6.0])}].outputs["y"].tolist() == [25, 36]
    square.cache.clear()
    assert not len(copy.cache)

    disciplines = create_discipline(["Sellar1", "Sellar2"])
    expected = create_mda("MDAGaussSeidel", disciplines).execute()["y_1"].copy()
    mda = create_mda("MDAGaussSeidel", disciplines, warm_start=True)
    for one in (mda, *disciplines):
        one.set_cache("SlabioCache", hdf_file_path=f"{folder}/mda.h5", hdf_node_path=one.name)
    assert mda.execute()["y_1"] == expected == mda.execute()["y_1"]
    mda.execute({"x_1": np.array([0.5])})
    assert len(mda.cache) == 2 and len(disciplines[0].cache) > 4


def memoized(folder):
    """GEMSEO's own cache hits and extends a node that records its function."""

    def square(x):
        return {"y": -x}

    with slabio.Cache(f"{folder}/study.h5", "square") as cache:
        cache.memoize(square)(np.ones(2))
    theirs = Square(folder, cache="HDF5Cache")
    assert theirs.execute({"x": np.ones(2)})["y"].tolist() == [-1, -1]
    theirs.execute({"x": np.full(2, 3.0)})
    with slabio.Cache(f"{folder}/study.h5", "square") as cache:
        assert cache.memoize(square)(np.full(2, 3.0))["y"].tolist() == [9, 9]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    globals()[sys.argv[1]](*sys.argv[2:])
