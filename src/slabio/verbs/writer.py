"""A file that is kept open for the steps of a simulation."""

from __future__ import annotations

import errno
import os
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from slabio.construct import with_distarrays
from slabio.engine.storage.files import is_folder
from slabio.file_formats import registry
from slabio.loading.paths import PathLike
from slabio.parallel.comm import Comm, collective_call
from slabio.parallel.launch import is_only_process
from slabio.saving.append import Appender
from slabio.saving.background import SAVES
from slabio.saving.options import Settings
from slabio.verbs.save import check_communicators, communicator_of, settings_of


class Writer:
    """A netCDF or HDF5 file, a Zarr store or a series of PFB files that takes step after step.

    It is planned once, so a step costs little more than its bytes. Steps become visible, and
    survive a kill or a power cut, when they are committed. Use it in a ``with`` block. All its
    calls are collective.

    Parameters
    ----------
    path
        The file or store, or a name with a number for each step, such as ``"press.%05d.pfb"``.
    append
        The dimension of the steps.
    mode
        By default, or with ``"x"``, an existing file is refused. ``"w"`` replaces it at the first
        commit, and ``"a"`` continues a file or creates it.
    rewind
        With ``mode="a"``: drop the steps whose coordinate is greater than this number, date or
        ``(number, attrs)``, by more than a rounding error. That happens once the first new step is
        known to fit, or in `flush` or `close` if none was tried.
    flush_every
        Commit after this many calls of `write`. By default a `write` commits if two seconds have
        passed since the last commit.
    background
        Have `write` copy the data and return, while a thread encodes and writes it.
    **options
        Those of `save`, but for ``region``. ``durable`` is True by default.

    Examples
    --------
    >>> with slabio.Writer("run.nc", "time", compression="gzip") as out:
    ...     for hour in range(3):
    ...         rain = slabio.from_local(np.full((2, 4), 0.5), dims=("y", "x"))
    ...         out.write({"rain": rain, "total": 4.0}, at=(hour, {"units": "h"}))
    >>> slabio.open("run.nc")["rain"]
    <Variable 'rain' (time: 3, y: 2, x: 4) float64>
    """

    __module__ = "slabio"

    def __init__(
        self,
        path: PathLike,
        append: str = "time",
        *,
        mode: str | None = None,
        rewind: Any = None,
        flush_every: int | None = None,
        background: bool = False,
        **options: Any,
    ) -> None:
        name, attrs, self._asked_comm = (options.pop(k, None) for k in ("name", "attrs", "comm"))
        self._comm: Comm | None = None

        def check() -> Settings:
            given = {"durable": True, **options, "mode": "x" if mode is None else mode}
            settings = settings_of(path, append=append, **given)
            self._settings = _checked(settings, rewind, flush_every, bool(attrs))
            self._appender = Appender(self._settings, name, attrs, flush_every, bool(background))
            return self._settings

        if mode != "a":
            # No message is needed yet, and only the data may tell which ranks take part.
            check()
            if mode is None and is_only_process(self._asked_comm):
                _refuse_existing(self._settings)
            return
        with collective_call("Writer", path, communicator_of((), self._asked_comm)) as team:
            team.same(lambda: {"path": check().path, "append": append, "rewind": repr(rewind)})
            self._appender.continue_file(team, rewind)

    def __repr__(self) -> str:
        state, settings = "closed " * self._appender.is_closed, self._settings
        return f"<{state}Writer of {settings.path}: {self.steps} steps along {settings.append!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, _: object) -> None:
        try:
            self._appender.close(alone=error is not None)
        except Exception as failure:
            # Python would print no note on such an exit, and report success.
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
            error.add_note(
                f"{self._settings.path} was left at its last commit, with {self.steps} steps: "
                f"{failure}"
            )

    @property
    def steps(self) -> int:
        """The number of steps, those that the file had included."""
        return self._appender.length

    def write(self, data: Any, at: Any = None) -> None:
        """Append one step or many, as ``save(data, append=...)`` would. Collective.

        The caller may change its arrays as soon as this returns. Steps with other variables,
        shapes or types than the first, or with values that cannot be stored, are refused on every
        rank, and the writer stays usable.

        Parameters
        ----------
        data
            Anything that `save` takes. A variable without the dimension is one step, except in a
            `xarray.Dataset` whose other variables have it: there it is stored once.
        at
            The coordinate of the step: a number, a date, or ``(number, attrs)``. For many steps, a
            sequence in place of the number or date.

        Examples
        --------
        >>> with slabio.Writer("gauge.h5") as out:
        ...     out.write({"level": 1.5}, at=np.datetime64("2030-01-01T06"))
        ...     out.steps
        1
        """
        data = with_distarrays(data, self._asked_comm)
        comm = self._comm = self._comm or communicator_of(data, self._asked_comm)

        def check() -> None:
            check_communicators(data, self._asked_comm, comm)
            if self._settings.mode == "x" and not (self.steps or comm.rank):
                _refuse_existing(self._settings)

        self._appender.write(comm, data, at, check)

    def flush(self) -> None:
        """Commit, so that every step so far is visible to readers and survives a kill. Collective.

        Examples
        --------
        >>> with slabio.Writer("gauge.h5") as out:
        ...     out.write({"level": 1.5}, at=0.0)
        ...     out.flush()
        ...     slabio.load("gauge.h5", "level").local
        array([1.5])
        """
        self._appender.flush()

    def close(self) -> None:
        """Commit and close. Collective. Without steps or `rewind`, the path stays as it was.

        Examples
        --------
        >>> out = slabio.Writer("gauge.h5")
        >>> out.write({"level": 1.5})
        >>> out.close()
        """
        self._appender.close()


def _checked(settings: Settings, rewind: Any, every: Any, has_attrs: bool) -> Settings:
    """The settings of the first write, after every check that needs no data."""
    path = settings.path
    if settings.append is None or settings.region is not None:
        raise ValueError(f"{path}: a writer appends along a dimension, and takes no region=")
    if every is not None and (not isinstance(every, Integral) or every is True or int(every) < 1):
        raise ValueError(f"{path}: flush_every takes a number from 1 up, not {every!r}")
    if rewind is not None and settings.mode != "a":
        raise ValueError(f'{path}: rewind= continues a file, so it needs mode="a"')
    folder = os.path.dirname(path)
    # The groups of a Zarr store are made as they are needed.
    if not (registry.is_url(path) or ".zarr/" in path or is_folder(folder)):
        raise FileNotFoundError(errno.ENOENT, f"cannot write {path}: there is no folder {folder}")
    SAVES.wait_for(path)
    settings = replace(settings, replaces=settings.mode != "a")
    format = settings.choose_format()
    if format.numbered_files(path) is None:
        settings.check(format, 1, has_attrs)
        return settings
    series = replace(settings, replaces=True, first_step=0)
    replace(series, mode="w").check(format, 1, has_attrs)
    return series


def _refuse_existing(settings: Settings) -> None:
    """An object store is asked only by the transaction, which refuses in the same way."""
    path, format = settings.path, settings.choose_format()
    if not registry.is_url(path) and (
        format.numbered_files(path) or format.stage(path, settings.options).exists()
    ):
        raise FileExistsError(
            errno.EEXIST, f'{path} exists; mode="w" would replace it, and mode="a" continue it'
        )
