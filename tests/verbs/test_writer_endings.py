"""A writer beside signals, exits, forks, other writers of its path, and other programs."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import slabio
from slabio.errors import FileChangedError
from slabio.parallel import interrupts
from tests.support import on_root, snapshot
from tests.verbs.steps import RUN, assert_steps, step, theirs, write

collective = pytest.mark.collective


@pytest.fixture
def on_signal():
    """Installs a handler of SIGUSR1 for the time of a test."""
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, before)


class Calling:
    """An array that makes a call while slabio converts it."""

    def __init__(self, call):
        self.call = call

    def __array__(self, *_, **__):
        self.call()
        return np.ones(2)


SIGNALLING = Calling(lambda: signal.raise_signal(signal.SIGUSR1))


def test_a_handler_waits_for_a_short_call_and_may_then_save(tmp_path, on_signal):
    on_signal(lambda: slabio.save(slabio.load(tmp_path / "a.npy"), tmp_path / "b.npy"))
    handler = signal.getsignal(signal.SIGUSR1)
    slabio.save(SIGNALLING, tmp_path / "a.npy")
    assert np.load(tmp_path / "b.npy").tolist() == [1, 1]
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_a_handler_interrupts_a_long_call_but_cannot_call_slabio(tmp_path, on_signal, monkeypatch):
    monkeypatch.setattr(interrupts, "SHORT_CALL_SECONDS", -1)
    on_signal(lambda: slabio.save([1], tmp_path / "b.npy"))
    with pytest.raises(RuntimeError, match="in the middle of another call"):
        slabio.save(SIGNALLING, tmp_path / "a.npy")
    assert not os.listdir(tmp_path)


def test_a_call_within_a_call_of_a_writer_is_refused(tmp_path):
    with slabio.Writer(path := tmp_path / "a.h5") as out:
        out.write({"v": np.zeros(2)})
        with pytest.raises(RuntimeError, match="within another of its calls"):
            out.write({"v": Calling(out.flush)})
    assert theirs(path, "v").tolist() == [[0, 0]]


@collective
def test_one_ranks_handler_flushes_for_all(folder, comm, on_signal):
    steps = [step(n) for n in range(3)]
    with slabio.Writer(path := folder / "a.nc", flush_every=99) as out:
        on_signal(out.flush)
        for n, data in enumerate(steps):
            if n == 2 and comm.rank == comm.size - 1:
                signal.raise_signal(signal.SIGUSR1)
            out.write(data, at=n / 2)
        assert_steps(path, range(2))
    signal.raise_signal(signal.SIGUSR1)
    assert_steps(path, range(3))


@collective
@pytest.mark.parametrize("after", [0, 1])
def test_two_writers_keep_their_steps_when_one_rank_raises(folder, comm, after):
    steps, is_last = [step(n) for n in range(4)], comm.rank == comm.size - 1
    paths = [folder / "a.nc", folder / "b.zarr"]

    def solve():
        with ExitStack() as exits:
            writers = [exits.enter_context(slabio.Writer(p, flush_every=99)) for p in paths]
            for n, data in enumerate(steps):
                for turn, out in enumerate(writers):
                    if is_last and (n, turn) == (3, after):
                        raise ZeroDivisionError
                    out.write(data, at=n / 2)

    with pytest.raises(ZeroDivisionError if is_last else RuntimeError):
        solve()
    assert_steps(paths[0], range(3 + after))
    assert_steps(paths[1], range(3))


@collective
@pytest.mark.parametrize(("mode", "expected"), [("w", [5, 6]), ("a", [0, 1, 5, 6]), (None, [0, 1])])
def test_a_new_writer_closes_the_earlier_one_of_its_path(target, mode, expected):
    path, options = target
    write(first := slabio.Writer(path, flush_every=99, **options), range(2))
    with ExitStack() as exits:
        if mode is None:
            exits.enter_context(pytest.raises(FileExistsError, match='mode="a"'))
        write(exits.enter_context(slabio.Writer(path, mode=mode, **options)), [5, 6])
    with pytest.raises(ValueError, match="closed by a later Writer"):
        write(first, [2])
    first.close()
    assert_steps(path, expected)


@collective
@pytest.mark.parametrize("background", [False, True])
def test_a_save_adds_to_the_file_of_an_open_writer(target, background):
    path, options = target
    with slabio.Writer(path, background=background, **options) as out:
        write(out, range(2))
        slabio.save(np.ones(3), path, "depth", mode="a")
        write(out, range(2, 4))
        slabio.save_async(np.ones(3), path, "width", mode="a")
        write(out, range(4, 6))
    assert_steps(path, range(6))
    assert theirs(path, "depth").tolist() == theirs(path, "width").tolist() == [1, 1, 1]


@collective
def test_nothing_is_committed_over_a_later_save(target):
    path, options = target
    with slabio.Writer(path, mode="w", **options) as out:
        slabio.save(np.ones(3), path, "depth")
        with pytest.raises(ValueError, match="written since this Writer was made"):
            write(out, [0])
    with slabio.Writer(path, mode="w", **options) as out:
        write(out, range(2))
        slabio.save(np.zeros(3), path, "depth", mode="w")
        with pytest.raises(FileChangedError):
            write(out, [2])
    assert theirs(path, "depth").tolist() == [0, 0, 0]


@collective
def test_one_rank_cannot_save_beside_a_writer_of_all(folder, comm):
    if comm.size == 1:
        pytest.skip("needs several ranks")
    with slabio.Writer(path := folder / "a.nc") as out:
        write(out, [0])
        with pytest.raises(ValueError, match="open Writer on other ranks"):
            slabio.save([1], path, "v", mode="a", comm=slabio.SELF)


@collective
def test_writers_of_two_groups_of_a_store_take_turns(folder):
    paths = [folder / "a.zarr" / name for name in ("fast", "slow")]
    slabio.save(1.0, folder / "a.zarr", "depth")
    first, second = (slabio.Writer(path, format="zarr") for path in paths)
    with first, second:
        for n in range(3):
            write(first, [n])
            write(second, [n])
    for name in ("fast", "slow"):
        assert theirs(folder / "a.zarr", f"{name}/time").tolist() == [0, 0.5, 1]


@collective
def test_threads_may_each_have_a_writer(folder):
    steps = [step(n) for n in range(3)]

    def go_on(out, numbers):
        for n in numbers:
            out.write(steps[n], at=n / 2)

    with ExitStack() as exits:
        pool = exits.enter_context(ThreadPoolExecutor(2))
        writers = [exits.enter_context(slabio.Writer(folder / name)) for name in ("a.h5", "b.h5")]
        for out in writers:
            pool.submit(go_on, out, [0]).result()
        list(pool.map(go_on, writers, [[1, 2]] * 2))
    for name in ("a.h5", "b.h5"):
        assert_steps(folder / name, range(3))


@collective
@pytest.mark.parametrize("length", [3, 9])
@pytest.mark.parametrize("settings", [{}, {"flush_every": 1}, {"background": True}])
def test_a_file_that_is_copied_over_a_writers_own_is_left_whole(target, settings, length):
    path, options = target
    with slabio.Writer(other := path.with_stem("other"), **options) as out:
        for n in range(length):
            out.write(step(n, RUN[::-1]), at=n / 2)

    def copy():
        if path.is_dir():
            shutil.rmtree(path)
        (shutil.copytree if other.is_dir() else shutil.copyfile)(other, path)

    def solve():
        with slabio.Writer(path, **settings, **options) as out:
            write(out, range(3))
            out.flush()
            on_root(copy)
            write(out, range(3, 6))

    with pytest.raises(FileChangedError, match="replaced"):
        solve()
    assert on_root(lambda: snapshot(path) == snapshot(other))


PROGRAM = """if True:
    import os, resource, signal, sys, numpy as np, slabio
    from slabio.parallel import mpi
    from tests.verbs.steps import step, write
    path = sys.argv[1]

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
"""


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_a_forked_child_leaves_its_parents_writer_alone(mpi, tmp_path, name):
    program = """
    with slabio.Writer(path, background=path.endswith("zarr")) as out:
        for n in range(6):
            write(out, [n])
            if n == 2:
                out.flush()
            if not (child := os.fork()):
                try:
                    n % 2 and write(out, [n])
                except RuntimeError:
                    sys.exit(0)
                sys.exit(n % 2)
            assert os.waitpid(child, 0)[1] == 0
    """
    alone = PROGRAM.replace("from slabio.parallel import mpi", "")
    assert not mpi(0, "-W", "ignore", "-c", alone + program, tmp_path / name).stderr
    assert_steps(tmp_path / name, range(6))


@pytest.mark.sweep
def test_an_unclosed_writer_commits_text_at_exit(mpi, tmp_path):
    program = """if True:
        import slabio
        out = slabio.Writer("a.nc")
        for word in ("one", "two", "three"):
            out.write({"word": word})
    """
    assert not mpi(0, "-c", program, cwd=tmp_path).stderr
    assert slabio.load(tmp_path / "a.nc", "word").local.tolist() == ["one", "two", "three"]


@pytest.mark.sweep
@pytest.mark.parametrize("ending", ["", "with out: sys.exit(0)"])
def test_steps_that_are_lost_at_exit_make_the_status_1(mpi, tmp_path, ending):
    program = f"""
    write(out := slabio.Writer(path), range(3))
    print("buffered", end="")
    fill_the_disk()
    {ending}
    """
    result = mpi(0, "-c", PROGRAM + program, tmp_path / "a.h5", check=False)
    assert (result.returncode, result.stdout) == (1, "buffered") and "too large" in result.stderr


@pytest.mark.sweep
def test_ranks_end_where_the_signal_finds_one_of_them_in_another_call(mpi, tmp_path):
    program = """
    mpi._SIGNALLED_SECONDS = 0.2
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    with slabio.Writer(path) as out:
        write(out, range(3))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        if slabio.world().rank:
            signal.pause()
        slabio.from_local([1])
    """
    mpi(2, "-c", PROGRAM + program, tmp_path / "a.nc", timeout=60)
    assert_steps(tmp_path / "a.nc", range(3))
