"""The command ``slabio doctor``, which checks the installation on every rank."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import field

import slabio
from slabio.cli import output, process
from slabio.engine.native import h5py_internals, symbols
from slabio.engine.storage.output import uses_mpiio
from slabio.file_formats import registry
from slabio.file_formats.zarr import internals as zarr_internals
from slabio.parallel import cores
from slabio.parallel.comm import Team, team_of
from slabio.parallel.environment import launcher
from slabio.structs import dataclass

_LIBRARIES = ("numpy", "h5py", "zarr", "numcodecs", "imagecodecs", "isal", "polars")
_EXTRAS = {"mpi4py": "mpi", "xarray": "xarray", "matplotlib": "plot", "obstore": "remote"}
_C_ROUTINES = {
    "slabio.engine.native._copies": "copying cells",
    "slabio.engine.native._kernels": "compression",
    "slabio.engine.native._objects": "handling small files",
    "slabio.file_formats.csv._kernel": "CSV",
}
# Words in the version text of an MPI library or launcher. Intel MPI and MVAPICH derive from MPICH.
_FAMILIES = {
    "Open MPI": ("open mpi", "openrte", "prrte"),
    "MPICH": ("mpich", "hydra", "intel", "mvapich"),
}


@dataclass
class _Rank:
    """What one rank finds where it runs."""

    host: str
    cores: frozenset[int]
    versions: dict[str, str | None]
    threads: int = 0
    transport: str = "unknown"
    problems: list[str] = field(default_factory=list)
    slow: list[str] = field(default_factory=list)
    """The fast paths that are unavailable. Results are the same without them."""


def run() -> int:
    problems = []
    try:
        team = team_of(process.ranks())
    except (ImportError, RuntimeError) as error:
        team = Team()
        problems.append(str(error))
    ranks = team.from_all(lambda: _look_around(team))
    mpi, mpi_problems = team.from_root(lambda: _mpi(probe_launcher=launcher() is None))
    problems += dict.fromkeys(problem for rank in ranks for problem in rank.problems)
    problems += [*(mpi_problems if launcher() is None else ()), *_between(ranks, team.hosts)]
    first, hosts = ranks[0], list(dict.fromkeys(rank.host for rank in ranks))
    absent = {name: f'not installed; pip install "slabio[{e}]"' for name, e in _EXTRAS.items()}
    threads = sorted({rank.threads for rank in ranks})
    rows = [
        *((name, v or absent.get(name, "not installed")) for name, v in first.versions.items()),
        ("formats", ", ".join(name for name, usable in registry.formats().items() if usable)),
        *mpi.items(),
        ("ranks", f"{team.size}{'' if launcher() else ', without a launcher'}"),
        ("hosts", f"{team.hosts}: {', '.join(hosts[:8])}{', ...' if hosts[8:] else ''}"),
        ("threads", f"{' or '.join(map(str, threads))} on each rank" if threads[0] else "unknown"),
        ("transport", first.transport),
        *(("slow", line) for line in dict.fromkeys(line for rank in ranks for line in rank.slow)),
    ]
    for line in [*output.table(rows), ""]:
        output.say(line)
    for line in [f"problem: {problem}" for problem in problems] or ["no problems found"]:
        output.say(line)
    return 1 if problems else 0


def _look_around(team: Team) -> _Rank:
    """Collect this rank's versions, settings and problems."""
    versions = {"slabio": slabio.__version__, "Python": platform.python_version()}
    installed = {name: _version(name) for name in (*_LIBRARIES, *_EXTRAS)}
    rank = _Rank(platform.node(), cores.usable(), {**versions, **installed})
    try:
        rank.threads = cores.threads()
    except ValueError as error:
        rank.problems.append(str(error))
    try:
        rank.transport = "mpiio" if uses_mpiio(team.size, team.hosts) else "posix"
    except ValueError as error:
        rank.problems.append(str(error))
    unusable = []
    for format in registry.built_in():
        try:
            for library in format.libraries:
                importlib.import_module(library)
        except Exception as error:  # A library built for another NumPy may raise anything.
            unusable.append(f"{format.name} is unusable ({error}); install slabio anew")
    rank.problems += unusable
    for name in registry.formats():
        try:
            registry.by_name(name)
        except ImportError as error:  # It says which plug-in is broken, and why.
            rank.problems.append(str(error))
    if not unusable:
        rank.problems += zarr_internals.problems()
        rank.slow += _lost_fast_paths()
    return rank


def _lost_fast_paths() -> Iterator[str]:
    for module, job in _C_ROUTINES.items():
        try:
            importlib.import_module(module)
        except ImportError:
            yield f"{job} is slower, since its C routine is not built; install with a C compiler"
    yield from symbols.lost_fast_paths()
    yield from h5py_internals.lost_fast_paths()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _mpi(*, probe_launcher: bool) -> tuple[dict[str, str], list[str]]:
    """Return facts about the MPI library and ``mpiexec``, and the problems found with them."""
    if importlib.util.find_spec("mpi4py") is None:
        return {"MPI": "none, so every process works alone"}, []
    if "mpi4py.MPI" not in sys.modules:
        # The library tells its version without being started, which some sites forbid here.
        importlib.import_module("mpi4py").rc.initialize = False
    try:
        version = importlib.import_module("mpi4py.MPI").Get_library_version()
    except (ImportError, RuntimeError) as error:
        return {"MPI": "none"}, [
            f"mpi4py finds no MPI library ({str(error).splitlines()[0]}); load the site's MPI "
            'module, or pip install "slabio[mpich]"'
        ]
    library = " ".join(version.strip("\0 \n").splitlines()[0].split(",")[0].split())
    if not probe_launcher:
        return {"MPI": library}, []
    mpiexec = shutil.which("mpiexec")
    ours, theirs = _family(library), mpiexec and _family(_version_text(mpiexec))
    problems = [
        f"{mpiexec} belongs to {theirs}, but mpi4py uses {library}, so each rank would believe "
        "it is alone; put that library's mpiexec first on PATH"
    ]
    facts = {"MPI": library, "mpiexec": mpiexec or "not on PATH"}
    return facts, problems if ours and theirs and ours != theirs else []


def _version_text(program: str) -> str:
    try:
        done = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (done.stdout + done.stderr).decode(errors="replace")


def _family(text: str) -> str | None:
    names = (name for name, words in _FAMILIES.items() if any(w in text.lower() for w in words))
    return next(names, None)


def _between(ranks: list[_Rank], hosts: int) -> Iterator[str]:
    """Yield the problems that show only when the ranks are compared."""
    for name, version in ranks[0].versions.items():
        if odd := [(n, r) for n, r in enumerate(ranks) if r.versions.get(name) != version]:
            number, rank = odd[0]
            yield (
                f"{name} is {version} on rank 0, but {rank.versions.get(name)} on rank {number} "
                f"({rank.host}); give all ranks one environment"
            )
    if len({rank.transport for rank in ranks}) > 1:
        yield "SLABIO_IO differs between the ranks; have the launcher pass it to all"
    elif hosts > 1 and os.environ.get("SLABIO_IO") == "posix":
        yield (
            f"SLABIO_IO=posix on {hosts} hosts can lose data on NFS, whose clients overwrite each "
            "other's bytes; unset it"
        )
    by_host = defaultdict(list)
    for rank in ranks:
        by_host[rank.host].append(rank)
    for host, neighbours in by_host.items():
        usable = len(frozenset().union(*(rank.cores for rank in neighbours)))
        if (threads := sum(rank.threads for rank in neighbours)) > max(usable, len(neighbours)):
            yield (
                f"{host} would run {threads} threads on {output.counted(usable, 'core')}; "
                "lower SLABIO_THREADS or unset it"
            )
