"""When a writer commits, how it ends, and what a step costs."""

import errno
import gc
import os
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import slabio
from slabio.engine import threads
from slabio.engine.storage import files
from slabio.engine.storage.output import OutputFile
from slabio.parallel import protocol
from slabio.saving import append
from tests.counting import io_counters
from tests.support import SOAK, from_all, on_root
from tests.verbs.steps import RUN, SHAPE, assert_steps, field, step, write


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.collective
def test_an_exception_on_one_rank_commits_the_whole_steps(folder, comm, background):
    steps, is_last = [step(n) for n in range(4)], comm.rank == comm.size - 1

    def solve():
        with slabio.Writer(folder / "a.nc", background=background) as out:
            for n, data in enumerate(steps):
                if n == 3 and is_last:
                    raise ZeroDivisionError
                out.write(data, at=n / 2)

    with pytest.raises(ZeroDivisionError if is_last else RuntimeError):
        solve()
    assert_steps(folder / "a.nc", range(3))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.collective
def test_a_full_disk_closes_the_writer_at_its_last_commit(folder, comm, monkeypatch, background):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def solve(out):
        write(out, range(2))
        out.flush()
        with monkeypatch.context() as patch:
            patch.setattr(OutputFile, "write_parts", full if comm.rank == 0 else lambda *_: None)
            write(out, range(2, 6))
            out.flush()

    monkeypatch.setenv("SLABIO_WRITERS", "0")  # The writers of stripes do not call `write_parts`.
    out = slabio.Writer(path := folder / "a.h5", background=background, chunks={"time": 1, "y": 1})
    with pytest.raises(OSError, match="No space"):
        solve(out)
    assert from_all(out.steps) == [2] * comm.size
    with pytest.raises(ValueError, match="closed by an error, and the file has 2 steps"):
        write(out, [2])
    out.close()
    assert_steps(path, range(2))


@pytest.mark.collective
def test_a_write_commits_once_the_time_has_passed(folder, monkeypatch):
    monkeypatch.setattr(append, "COMMIT_SECONDS", 1e9)
    with slabio.Writer(path := folder / "a.nc") as out:
        write(out, range(2))
        assert not on_root(path.exists)
        monkeypatch.setattr(append, "COMMIT_SECONDS", 0)
        write(out, [2])
        assert_steps(path, range(3))


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.collective
@pytest.mark.parametrize("is_small", [False, True])
def test_a_step_makes_at_most_six_collective_calls(
    folder, comm, monkeypatch, name, count, is_small
):
    monkeypatch.setenv("SLABIO_WRITERS", "0")  # test_stripes.py counts the calls with writers.
    monkeypatch.setattr(append, "_MOST_GATHERED", 8 * is_small)
    if comm.size == 1:
        pytest.skip("needs several ranks")
    data, calls = dict.fromkeys(map("v{}".format, range(count)), field(RUN[0])), []
    kind = type(comm._team)
    with slabio.Writer(
        folder / name, flush_every=99, compression="gzip", chunks={"time": 1}
    ) as out:
        out.write(data, at=0)
        with monkeypatch.context() as patch:
            for method in {"swap", *protocol.ParallelTeam.__abstractmethods__}:
                real = getattr(kind, method)
                patch.setattr(kind, method, lambda *a, f=real: calls.append(f) or f(*a))
            out.write(data, at=1)
    assert 0 < len(calls) <= (1 if is_small else 6)


@pytest.mark.collective
@pytest.mark.parametrize("background", [False, True])
def test_more_small_steps_than_are_gathered_at_a_time(target, monkeypatch, background):
    monkeypatch.setattr(append, "_MOST_GATHERED", 4)
    path, options = target
    with slabio.Writer(path, background=background, **options) as out:
        write(out, range(7))
        mass = slabio.distribute(np.array([7, 8]) * 1.5, None, dims=["time"])
        out.write({"h": field(RUN[7:9]), "u": field(-RUN[7:9], "x"), "mass": mass}, [3.5, 4.0])
        write(out, range(9, 12))
    assert_steps(path, range(12))


def test_labels_that_change_between_steps_are_noticed(tmp_path):
    x = np.arange(10.0)
    layout = slabio.Layout(SHAPE, dims=("y", "x"), coords={"x": x}, comm=slabio.SELF)
    h = layout.wrap(RUN[0], attrs={"units": "m"})
    with slabio.Writer(tmp_path / "a.nc") as out:
        for number in range(3):
            out.write({"h": h}, at=number)
        h.attrs["units"] = "km"
        with pytest.raises(ValueError, match="units"):
            out.write({"h": h}, at=3)
        h.attrs["units"] = "m"
        out.write({"h": h}, at=3)
        h.coords["x"].values[0] = -1
        with pytest.raises(ValueError, match="'x'"):
            out.write({"h": h}, at=4)
    assert out.steps == 4


def test_a_writer_keeps_no_reference_to_the_callers_arrays(tmp_path):
    values = np.ones(SHAPE)
    references = sys.getrefcount(values)
    with slabio.Writer(tmp_path / "a.nc", comm=slabio.SELF) as out:
        for number in range(3):
            out.write({"a": values, "b": slabio.from_local(values, comm=slabio.SELF)}, at=number)
            assert sys.getrefcount(values) == references


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.sweep
def test_a_late_step_costs_what_an_early_one_does_and_memory_stays(tmp_path, name):
    data, costs, held = {"h": RUN[0], "mass": 1.0}, [], []
    with slabio.Writer(tmp_path / name, durable=False, flush_every=10**9) as out:
        tracemalloc.start()
        try:
            for length in (10, 300, 10_000 if SOAK else 1000):
                while out.steps < length:
                    out.write(data, at=out.steps)
                out.flush()
                with io_counters() as counted:
                    out.write(data, at=out.steps)
                    out.flush()
                costs.append(counted["rchar"] + counted["wchar"])
                threads._spare.clear()  # At most four, kept by the process and not by the writer.
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert costs[2] < 2 * costs[0]  # HDF5's B-trees gain a level or two.
    assert held[2] - held[1] < 200_000


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_the_syncs_of_an_append_do_not_grow_with_the_variables(tmp_path, monkeypatch, name):
    def syncs_of(count):
        data = {f"v{n}": RUN[0] for n in range(count)}
        slabio.save(data, path := tmp_path / f"{count}{name}", append="time")
        syncs.clear()
        slabio.save(data, path, append="time")
        return len(syncs)

    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    monkeypatch.setattr(files, "_sync_file_system", lambda folder: not syncs.append(folder))
    assert 0 < syncs_of(20) == syncs_of(60) <= 10


SOLVER = """if True:
    import sys, time, mpi4py
    mpi4py.rc.thread_level = sys.argv[2]
    import slabio
    from mpi4py import MPI
    from slabio.saving import append
    from tests.verbs.steps import write

    append.LEAVING_SECONDS = 0.3
    out = slabio.Writer(sys.argv[1], background=True)
    write(out, range(2))
    out.flush()
    write(out, range(2, 4))
"""


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"])
@pytest.mark.sweep
def test_a_writer_that_is_never_closed_commits_at_the_end(mpi, tmp_path, ending):
    mpi(2, "-c", f"{SOLVER}\n{ending}", tmp_path / "a.nc", "multiple")
    assert_steps(tmp_path / "a.nc", range(4))


@pytest.mark.sweep
def test_a_rank_that_leaves_alone_does_not_wait_for_ever(mpi, tmp_path):
    ending = """with out:
        assert not MPI.COMM_WORLD.rank, "the solver diverged"
        MPI.COMM_WORLD.Barrier()"""
    (script := tmp_path / "solver.py").write_text(f"{SOLVER}    {ending}")
    result = mpi(2, "-m", "mpi4py", script, tmp_path / "a.nc", "multiple", check=False, timeout=60)
    assert "diverged" in result.stderr and "left at its last commit, with 2 steps" in result.stderr
    assert len(slabio.open(tmp_path / "a.nc")["h"]) == 2
    assert_steps(tmp_path / "a.nc", range(2))


@pytest.mark.sweep
def test_without_threads_in_mpi_all_is_written_in_the_foreground_with_one_warning(mpi, tmp_path):
    ending = "out.close(); assert slabio.save_async([1.0], sys.argv[1] + '.npy').done()"
    result = mpi(2, "-W", "always", "-c", f"{SOLVER}\n{ending}", tmp_path / "a.nc", "funneled")
    assert result.stderr.count("without MPI_THREAD_MULTIPLE") == 2  # Once on each rank.
    assert_steps(tmp_path / "a.nc", range(4))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("as_data", [lambda values: values, lambda values: {"v": values}])
def test_a_writer_keeps_no_reference_to_a_step(tmp_path, as_data, background):
    with slabio.Writer(tmp_path / "a.nc", background=background, comm=slabio.SELF) as out:
        for _ in range(4):
            step = weakref.ref(values := np.ones((1200, 1200)))
            out.write(as_data(values))
            del values
            gc.collect()
            assert step() is None
