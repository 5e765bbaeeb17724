"""The command as a process: under mpiexec, on a terminal, and when it is told to stop."""

import contextlib
import itertools
import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import slabio
from slabio.cli import cells, doctor, main
from slabio.parallel import interrupts
from tests import support

SLABIO = str(Path(sys.executable).with_name("slabio"))


def test_help_loads_no_format_library_and_no_mpi(mpi):
    heavy = "h5py netCDF4 zarr numcodecs imagecodecs polars mpi4py xarray matplotlib pandas"
    script = (
        "import sys, slabio.cli\n"
        "assert slabio.cli.main(['--help']) == slabio.cli.main(['convert', '--help']) == 0\n"
        f"assert not set(sys.modules) & {set(heavy.split())}"
    )
    assert mpi(2, "-c", script).stdout.count("Usage: slabio [OPTIONS]") == 1


def test_version_and_no_arguments(cli):
    assert cli("--version").out == f"slabio {slabio.__version__}\n"
    assert "Commands:" in cli("").out
    assert "see slabio --help" in cli("frobnicate", status=2).err


@pytest.mark.sweep
def test_ranks_print_once_what_one_process_prints(mpi, cli, tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=(60, 50, 40))
    np.save("a.npy", values)
    values[41, 3, 7] += 1
    slabio.save(values, "b.pfb")
    lines = {
        "convert a.npy c.h5 --overwrite --compression gzip --chunks 9 --memory 200kB": 0,
        "info c.h5 --stats --json": 0,
        "diff c.h5 b.pfb": 1,
        "pfb check b.pfb --topology 2,3,1": 1,
        "pfb dist b.pfb --topology 2,3,1": 0,
        "plot b.pfb -o b.svg": 0,
        "convert a.npy c.h5": 2,
    }
    script = (
        "import slabio.cli, slabio.cli.cells\n"
        "slabio.cli.cells.TILE_BYTES = 2**16\n"
        f"for line, status in {lines}.items(): assert slabio.cli.main(line.split()) == status"
    )
    monkeypatch.setattr(cells, "TILE_BYTES", 2**16)
    alone = [cli(line, status=status) for line, status in lines.items()]
    slabio.save(values, "b.pfb", topology=(1, 1, 1))
    together = mpi(3, "-c", script, cwd=tmp_path)
    summary, *rest = together.stdout.splitlines()
    assert "on 3 ranks" in summary and rest == "".join(r.out for r in alone[1:]).splitlines()
    assert together.stderr == alone[-1].err
    with h5py.File("c.h5") as file:
        support.assert_same(file["data"][...], np.load("a.npy"))


@pytest.mark.parametrize("line", ["info absent.nc", "info --colour"])
def test_an_error_under_mpiexec_is_one_line(mpi, tmp_path, line):
    result = mpi(2, "-m", "slabio", *line.split(), check=False, cwd=tmp_path)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert result.stderr.count("slabio: error:") == 1


def test_a_closed_pipe_is_no_error(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        result = subprocess.run(
            [SLABIO, "info", tmp_path / "a.npy"], stdout=pipe, stderr=subprocess.PIPE, timeout=60
        )
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.fixture
def endless(tmp_path):
    """The arguments of a conversion that takes minutes, onto a file that must stay as it is."""
    np.lib.format.open_memmap(tmp_path / "zeros.npy", "w+", "f8", (2**14, 2**10, 2**10))
    (tmp_path / "old.h5").write_bytes(b"old")
    options = "--overwrite --compression gzip --chunks 1,-1,-1 --memory 32MiB"
    yield ["convert", str(tmp_path / "zeros.npy"), str(tmp_path / "old.h5"), *options.split()]
    assert sorted(os.listdir(tmp_path)) == ["old.h5", "zeros.npy"]
    assert (tmp_path / "old.h5").read_bytes() == b"old"
    (tmp_path / "zeros.npy").unlink()


@contextlib.contextmanager
def started(command, **streams):
    def as_in_a_shell():
        for number in (signal.SIGINT, signal.SIGHUP):  # `&` and nohup have them ignored.
            signal.signal(number, signal.SIG_DFL)

    environment = {**os.environ, **support._LAUNCHER_ENV, "TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=environment, preexec_fn=as_in_a_shell, **streams
    ) as process:
        try:
            yield process
        finally:
            process.kill()


SIGNALS = [(2, signal.SIGINT), (2, signal.SIGTERM), (0, signal.SIGTERM), (0, signal.SIGHUP)]


@pytest.mark.parametrize(("ranks", "number"), SIGNALS if support.SOAK else SIGNALS[:2])
@pytest.mark.sweep
def test_a_signal_leaves_nothing_behind(tmp_path, endless, ranks, number):
    launch = [support.launcher(), "-n", str(ranks)] if ranks else []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with started([*launch, SLABIO, *endless], **pipes) as process:
        while not any(p.stat().st_size > 2**15 for p in tmp_path.glob(".*.slabio/work-*/1")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(number)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 128 + number or (ranks and process.returncode)
    # Open MPI passes on no output once it is ending the job.
    is_heard = not ranks or "HYDRA" in doctor._version_text(support.launcher())
    assert is_heard <= len(re.findall("slabio: (interrupted|terminated|hung up)", err)) <= 1
    assert "Traceback" not in err


def test_progress_and_ctrl_c_on_a_terminal(endless):
    ours, theirs = pty.openpty()
    screen = b""
    with started([SLABIO, *endless], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        while not re.search(rb"old\.h5.*128\.0 GiB.*iB/s.*\d:\d\d:\d\d.*left", screen):
            screen += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal as an error.
            while more := os.read(ours, 4096):
                screen += more
        assert process.wait(60) == 130
    os.close(ours)
    hide_cursor, show_cursor = b"\x1b[?25l", b"\x1b[?25h"
    assert screen.rindex(show_cursor) > screen.rindex(hide_cursor)
    assert screen.endswith(b"slabio: interrupted\r\n")


@pytest.mark.collective
def test_a_signal_to_one_rank_at_any_step(folder, comm, monkeypatch):
    source, target = folder / "a.npy", folder / "b.pfb"
    slabio.save(np.ones((4, 4)), source)
    allowing, outcomes = interrupts.allowing, []

    def signalling(work):
        if next(countdown) == 0 and comm.rank == comm.size - 1:
            signal.raise_signal(signal.SIGTERM)
        return allowing(work)

    for step in itertools.count(0, 1 if comm.size == 1 or support.SOAK else 11):
        countdown = itertools.count(step, -1)
        with monkeypatch.context() as patch:
            patch.setattr(interrupts, "allowing", signalling)
            status = main(["convert", str(source), str(target), "--overwrite"])
        assert set(support.from_all(status)) in ({0}, {143})
        outcomes.append((status, support.on_root(lambda: " ".join(sorted(os.listdir(folder))))))
        if not status:
            break
    whole = "a.npy b.pfb b.pfb.dist"
    assert (
        {(143, "a.npy"), (0, whole)} <= set(outcomes) <= {(143, "a.npy"), (143, whole), (0, whole)}
    )
