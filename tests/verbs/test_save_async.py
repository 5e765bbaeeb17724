"""Saves in the background."""

import threading

import numpy as np
import pytest

import slabio
from slabio.verbs import save_async
from tests.support import assert_same, from_all
from tests.verbs.steps import RUN, field, theirs


@pytest.fixture
def gate(monkeypatch):
    """No save begins before this event is set."""
    event, store = threading.Event(), save_async.store
    monkeypatch.setattr(save_async, "store", lambda *given: event.wait(60) and store(*given))
    yield event
    event.set()


@pytest.mark.collective
@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_the_data_is_copied_and_the_caller_may_communicate_meanwhile(folder, comm, gate, name):
    state, attrs = field(RUN[0]), {"history": ["first"]}
    saving = slabio.save_async(state, folder / name, "h", attrs=attrs, compression="gzip")
    state.local[...], attrs["history"][0] = 0, "changed"
    assert not saving.done() and from_all(comm.rank) == [*range(comm.size)]
    gate.set()
    assert state.gather().sum() == 0
    saving.wait()
    assert saving.done()
    assert_same(theirs(folder / name, "h"), RUN[0])
    assert np.ravel(slabio.open(folder / name).attrs["history"]).tolist() == ["first"]


@pytest.mark.collective
def test_saves_to_one_path_happen_in_order(folder):
    for values in RUN[:6]:
        slabio.save_async(field(values), folder / "a.h5", "h", append="time")
    slabio.save(field(RUN[6]), folder / "a.h5", "h", append="time")
    assert_same(theirs(folder / "a.h5", "h"), RUN[:7])


@pytest.mark.collective
def test_an_error_is_every_ranks_and_the_old_file_stays(folder, comm):
    slabio.save_async([1], path := folder / "a.h5", "v").wait()
    large = slabio.from_local([300 * (comm.rank == comm.size - 1)])
    with pytest.raises(ValueError, match="out of its range"):
        slabio.save_async(large, path, "v", dtype="i1").wait()
    with pytest.raises(ValueError, match="mode must be"):
        slabio.save_async(large, path, "v", mode="r")
    assert theirs(path, "v").tolist() == [1]


@pytest.mark.parametrize(
    "ending", ["", "slabio.world().mpi and __import__('mpi4py').MPI.Finalize()"]
)
@pytest.mark.sweep
def test_the_process_waits_at_exit_and_tells_of_errors_that_nobody_saw(mpi, tmp_path, ending):
    script = f"""if True:
        import time, slabio
        from slabio.verbs import save_async
        store = save_async.store
        save_async.store = lambda *given: time.sleep(0.2) or store(*given)
        slabio.save_async(slabio.from_local([slabio.world().rank]), "a.npy")
        slabio.save_async([1], "absent/b.npy")
        {ending}
    """
    result = mpi(2, "-c", script, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert np.load(tmp_path / "a.npy").tolist() == [0, 1]
    assert "absent/b.npy has failed: FileNotFoundError" in result.stderr
