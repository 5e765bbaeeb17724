"""A file that is kept open for the steps of a simulation."""

from __future__ import annotations

import atexit
import errno
import os
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from slabio import activity
from slabio.construct import with_distarrays
from slabio.engine.storage.files import is_folder
from slabio.file_formats import registry
from slabio.labels import step_coordinate
from slabio.loading.catalogs import warn
from slabio.loading.paths import PathLike
from slabio.parallel.comm import Comm, steps_of
from slabio.parallel.launch import is_only_process
from slabio.saving.appending import Appender
from slabio.saving.background import SAVES
from slabio.saving.collecting import Collector
from slabio.saving.items import Contents
from slabio.saving.rewinding import continue_file, continue_series
from slabio.saving.settings import Settings
from slabio.verbs.save import check_communicators, communicator_of, settings_of

_open: dict[Writer, int] = {}
"""The writers that have written and are not closed, each with the process that it belongs to."""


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
        With ``mode="a"``: first drop the steps whose coordinate is greater than this number, date
        or ``(number, attrs)``.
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
        self._attrs = options.pop("attrs", None)
        self._collect = Collector(options.pop("name", None), self._attrs, append)
        self._asked_comm = options.pop("comm", None)
        self._flush_every, self._background = flush_every, bool(background)
        self._appender: Appender | None = None
        self._comm: Comm | None = None
        self._length, self._is_closed = 0, False
        self._old_files: dict[str, int] = {}

        def check() -> Settings:
            given = {"durable": True, **options, "mode": "x" if mode is None else mode}
            return self._checked(settings_of(path, append=append, **given), rewind)

        if mode != "a":
            # No message is needed yet, and only the data may tell which ranks take part.
            self._settings = check()
            if mode is None and is_only_process(self._asked_comm):
                _refuse_existing(self._settings)
            return
        communicator = communicator_of((), self._asked_comm)
        with activity.call("Writer", path, communicator):
            steps = steps_of(communicator)
            settings = steps.agree(check)
            steps.same(lambda: {"path": settings.path, "append": append, "rewind": repr(rewind)})
            self._settings, self._length = steps.from_root(lambda: _continued(settings, rewind))

    def __repr__(self) -> str:
        state = (
            "closed " if self._is_closed or (self._appender and self._appender.is_closed) else ""
        )
        settings = self._settings
        return f"<{state}Writer of {settings.path}: {self.steps} steps along {settings.append!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, _: object) -> None:
        if error is None:
            self.close()
        elif (failure := self._leave()) is not None:
            error.add_note(
                f"{self._settings.path} was left at its last commit, with {self.steps} steps: "
                f"{failure}"
            )

    @property
    def steps(self) -> int:
        """The number of steps, those that the file had included."""
        return self._length if self._appender is None else self._appender.length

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
        self._check_open()
        data = with_distarrays(data, self._asked_comm)
        if self._appender is None:
            self._comm = communicator_of(data, self._asked_comm)
            steps = steps_of(self._comm)
            self._appender = Appender(
                steps, self._settings, self._length, self._flush_every, self._background
            )
            _open[self] = os.getpid()
            steps.before_finalize(_close_all)

        def contents() -> Contents:
            assert self._comm is not None
            check_communicators(data, self._asked_comm, self._comm)
            if self._settings.mode == "x" and not (self.steps or self._comm.rank):
                _refuse_existing(self._settings)
            return self._collect(data, at)

        self._appender.write(contents)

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
        self._check_open()
        if self._appender is not None:
            self._appender.flush()

    def close(self) -> None:
        """Commit and close. Collective. If no step was written, the path is left as it was.

        Examples
        --------
        >>> out = slabio.Writer("gauge.h5")
        >>> out.write({"level": 1.5})
        >>> out.close()
        """
        if self._appender is not None and not self._appender.is_closed:
            self._appender.close()
            self._warn_of_old_files()
        self._is_closed = True
        _open.pop(self, None)

    def _leave(self) -> Exception | None:
        """Close without relying on the other ranks. Return the error, if the commit has failed."""
        self._is_closed = True
        _open.pop(self, None)
        try:
            if self._appender is not None and not self._appender.is_closed:
                self._appender.leave()
        except Exception as error:
            return error
        return None

    def _check_open(self) -> None:
        appender, path = self._appender, self._settings.path
        if appender is not None and appender.error is not None:
            raise ValueError(
                f"the writer of {path} was closed by an error, and the file has {self.steps} steps"
            ) from appender.error
        if self._is_closed or (appender is not None and appender.is_closed):
            raise ValueError(f"the writer of {path} is closed")

    def _checked(self, settings: Settings, rewind: Any) -> Settings:
        """The settings of the first write, after every check that needs no data."""
        path, every = settings.path, self._flush_every
        if settings.append is None or settings.region is not None:
            raise ValueError(f"{path}: a writer appends along a dimension, and takes no region=")
        if every is not None and (not isinstance(every, Integral) or every is True or every < 1):
            raise ValueError(f"{path}: flush_every takes a number from 1 up, not {every!r}")
        if rewind is not None and settings.mode != "a":
            raise ValueError(f'{path}: rewind= continues a file, so it needs mode="a"')
        folder = os.path.dirname(path)
        # The groups of a Zarr store are made as they are needed.
        if not (registry.is_url(path) or ".zarr/" in path or is_folder(folder)):
            raise FileNotFoundError(
                errno.ENOENT, f"cannot write {path}: there is no folder {folder}"
            )
        SAVES.wait_for(path)
        settings = replace(settings, replaces=settings.mode != "a")
        format = settings.choose_format()
        if (files := format.numbered_files(path)) is None:
            settings.check(format, 1, bool(self._attrs))
            return settings
        if settings.mode == "w":
            self._old_files = {paths[-1]: os.stat(paths[-1]).st_ino for paths in files.values()}
        series = replace(settings, replaces=True, first_step=0)
        replace(series, mode="w").check(format, 1, bool(self._attrs))
        return series

    def _warn_of_old_files(self) -> None:
        """The files of a series are replaced one by one, so a shorter run leaves some behind."""
        left = []
        for path, inode in self._old_files.items():
            with suppress(FileNotFoundError):
                left += [path] * (os.stat(path).st_ino == inode)
        if left:
            warn(
                [f"{len(left)} files of an earlier run, from {left[0]} on, are still in the series"]
            )


def _refuse_existing(settings: Settings) -> None:
    """An object store is asked only by the transaction, which refuses in the same way."""
    path, format = settings.path, settings.choose_format()
    if not registry.is_url(path) and (
        format.numbered_files(path) or format.stage(path, settings.options).exists()
    ):
        raise FileExistsError(
            errno.EEXIST, f'{path} exists; mode="w" would replace it, and mode="a" continue it'
        )


def _continued(settings: Settings, rewind: Any) -> tuple[Settings, int]:
    """For ``mode="a"``: the settings of the first write, and the number of steps before it."""
    format = settings.choose_format()
    point = None if rewind is None else step_coordinate(str(settings.append), rewind)
    if point is not None and point.values.ndim:
        raise ValueError(f"{settings.path}: rewind takes one number or date, not {rewind!r}")
    if settings.first_step is None:
        return settings, continue_file(settings, format, point)
    numbers = continue_series(settings, format, point)
    return replace(settings, mode="w", first_step=max(numbers, default=-1) + 1), len(numbers)


@atexit.register
def _close_all() -> None:
    """Commit the writers that the program has forgotten to close."""
    for writer, process in list(_open.items()):
        if process == os.getpid() and (failure := writer._leave()) is not None:
            activity.logger.warning("%r has lost its last steps: %s", writer, failure)
