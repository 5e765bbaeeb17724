"""A file that is kept open for the steps of a simulation."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from slabio.construct import with_distarrays
from slabio.engine.storage.files import is_folder
from slabio.file_formats import registry
from slabio.file_formats.base import Ability
from slabio.loading.paths import PathLike
from slabio.parallel.comm import Comm, collective_call
from slabio.parallel.launch import is_only_process
from slabio.saving.append import Appender, WriterOptions
from slabio.saving.background import SAVES
from slabio.saving.inputs import Payload, arrays_in, collect, copied
from slabio.saving.numbered import NumberedFiles, places_for_number
from slabio.saving.options import Settings
from slabio.schema import leaf_of
from slabio.structs import replace
from slabio.verbs.save import check_communicators, communicator_of


class Writer:
    """A netCDF or HDF5 file, a Zarr store or a series of PFB files that takes step after step.

    It is planned once, so a step costs little more than its bytes. Steps become visible, and
    survive a kill or a power cut, when they are committed. Use it in a ``with`` block. All its
    calls are collective. A variable that is new in a continued file is missing in earlier steps.

    Parameters
    ----------
    path
        The file or store. A name with a place for a number, such as ``"his.%04d.nc"``, stands for
        numbered files from 0 on.
    append
        The dimension of the steps.
    mode
        By default, or with ``"x"``, an existing file is refused. ``"w"`` replaces it at the first
        commit, and ``"a"`` continues a file or creates it.
    rewind
        With ``mode="a"``: drop the steps whose coordinate is greater than this number, date or
        ``(number, attrs)``, by more than a rounding error. A dict gives one for each dimension of
        steps. That happens once the first new step is known to fit, or in `flush` or `close` if
        none was tried.
    static
        A dict of variables without steps, such as the grid. They are copied now, and written with
        the first step of each file. A file that has them already must have equal values.
    ragged
        A dimension whose length differs from step to step, or a list of such. It is stored as CF's
        contiguous ragged array: the steps follow one another along it, and for ``"particle"`` the
        variable ``particle_count`` has the length of each.
    steps_per_file
        With numbered files: the steps along `append` that fill one, by default 1. A file of NPY,
        CSV or PFB holds one step and no time, so `rewind` takes its number.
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
      time (time: 3) float64 [h] 0 to 2 by 1

    Particles whose number changes, in a file for each two steps:

    >>> with slabio.Writer("drift.%02d.nc", ragged="particle", steps_per_file=2) as out:
    ...     for hour in range(4):
    ...         out.write({"x": slabio.from_local(np.ones(hour), dims=("particle",))}, at=hour)
    >>> slabio.load("drift.01.nc", "particle_count").local
    array([2, 3])
    """

    __module__ = "slabio"

    def __init__(
        self,
        path: PathLike,
        append: str = "time",
        *,
        mode: str | None = None,
        rewind: Any = None,
        static: Mapping[str, Any] | None = None,
        ragged: str | Sequence[str] = (),
        steps_per_file: int | None = None,
        flush_every: int | None = None,
        background: bool = False,
        **options: Any,
    ) -> None:
        name, attrs, self._asked_comm = (options.pop(k, None) for k in ("name", "attrs", "comm"))
        self._comm: Comm | None = None

        def check() -> Settings:
            given = {"durable": True, **options, "mode": "x" if mode is None else mode}
            settings = Settings.given(path, append=append, **given)
            files = _numbered_files(settings, steps_per_file)
            own = WriterOptions(
                name, attrs, flush_every, bool(background), _ragged_dims(ragged, settings), files
            )
            constants = _static_payload(static, name, settings)
            self._settings = _checked(settings, rewind, own, 1 + bool(constants or own.ragged))
            self._files, self._ragged = files, own.ragged
            self._appender = Appender(self._settings, own, constants)
            return self._settings

        static = with_distarrays(static, self._asked_comm)
        self._static_comms = [array.comm for array in arrays_in(static)]
        if mode != "a":
            # No message is needed yet, and only the data may tell which ranks take part.
            check()
            if mode is None and is_only_process(self._asked_comm):
                self._refuse_existing()
            return
        with collective_call("Writer", path, communicator_of(static, self._asked_comm)) as team:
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
        """The number of steps along ``append``, with those of a continued file. Not collective."""
        return self._appender.length

    def write(self, data: Any, at: Any = None, *, along: str | None = None) -> None:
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
        along
            Another dimension of steps than the writer's, with its own variables and rate. Classic
            netCDF has room for only one.

        Examples
        --------
        >>> with slabio.Writer("gauge.h5") as out:
        ...     out.write({"level": 1.5}, at=np.datetime64("2030-01-01T06"))
        ...     out.write({"highest": 1.7}, at=np.datetime64("2030-01-01"), along="day")
        ...     out.steps
        1
        """
        data = with_distarrays(data, self._asked_comm)
        if self._comm is None and self._static_comms and not arrays_in(data):
            self._comm = self._static_comms[0]
        comm = self._comm = self._comm or communicator_of(data, self._asked_comm)

        def check() -> None:
            for other in (self._asked_comm, *(() if self.steps else self._static_comms)):
                check_communicators(data, other, comm)
            if along is not None:
                self._check_dimension(along)
            if self._settings.mode == "x" and not (self._appender.has_begun or comm.rank):
                self._refuse_existing()

        self._appender.write(comm, data, at, along, check)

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

    def _check_dimension(self, along: Any) -> None:
        path = self._settings.path
        if not (isinstance(along, str) and along) or along in self._ragged:
            raise TypeError(f"{path}: along takes the name of a dimension of steps, not {along!r}")
        can_grow = self._files.can_grow if self._files else self._settings.first_step is None
        if not can_grow and along != self._settings.append:
            raise ValueError(f"{path}: these files hold one step each, and no second dimension")

    def _refuse_existing(self) -> None:
        """An object store is asked only by the transaction, which refuses in the same way."""
        settings, format = self._settings, self._settings.choose_format()
        if not registry.is_url(path := settings.path) and (
            self._files.existing()
            if self._files
            else format.numbered_files(path) or format.stage(path, settings.options).exists()
        ):
            raise FileExistsError(
                errno.EEXIST, f'{path} exists; mode="w" would replace it, and mode="a" continue it'
            )


def _is_count(number: Any) -> bool:
    return isinstance(number, Integral) and number is not True and int(number) >= 1


def _numbered_files(settings: Settings, steps: Any) -> NumberedFiles | None:
    """None for one file, and for a format that numbers its files itself."""
    path = settings.path
    places = 0 if registry.is_url(path) else places_for_number(path, is_asked=steps is not None)
    if steps is not None and not _is_count(steps):
        raise ValueError(f"{path}: steps_per_file takes a number from 1 up, not {steps!r}")
    if places > 1 or (steps is not None and not places):
        raise ValueError(
            f"{path}: numbered files need a local name with one place for the number, as in "
            '"his.%04d.nc"'
        )
    if not places or not is_folder(os.path.dirname(path)):
        return None
    can_grow = Ability.APPEND in (format := settings.choose_format()).abilities
    if steps not in (None, 1) and not can_grow:
        raise ValueError(f"{path}: a {format.name} file holds one step, not steps_per_file={steps}")
    is_own = format.numbered_files(path) is not None
    return None if is_own else NumberedFiles(path, int(steps or 1), can_grow)


def _ragged_dims(ragged: Any, settings: Settings) -> tuple[str, ...]:
    dims = tuple(ragged) if isinstance(ragged, list | tuple) else (ragged,) * (ragged is not None)
    if not all(isinstance(dim, str) and dim and dim != settings.append for dim in dims):
        raise TypeError(
            f"{settings.path}: ragged takes the names of dimensions other than that of the steps, "
            f"not {ragged!r}"
        )
    return dims


def _static_payload(static: Any, group: str | None, settings: Settings) -> Payload | None:
    if static is not None and not isinstance(static, Mapping):
        raise TypeError(f"{settings.path}: static takes a dict of variables by name")
    if static is None or not len(static):
        return None
    payload = copied(collect(static, group, None))
    for name, item in payload.items.items():
        if settings.append in item.schema.dims or leaf_of(name) == settings.append:
            raise ValueError(f"{settings.path}: {name} is static, so it has no {settings.append!r}")
    marked = {name: replace(payload.items[name], is_static=True) for name in payload.data}
    return replace(payload, items={**payload.items, **marked})


def _checked(settings: Settings, rewind: Any, own: WriterOptions, variables: int) -> Settings:
    """The settings of the first write, after every check that needs no data."""
    path, every, has_attrs = settings.path, own.flush_every, bool(own.attrs)
    if settings.append is None or settings.region is not None:
        raise ValueError(f"{path}: a writer appends along a dimension, and takes no region=")
    if every is not None and not _is_count(every):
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
    if own.files is not None and not own.files.can_grow:
        replace(settings, append=None, mode="w").check(format, variables, has_attrs)
        return settings
    if format.numbered_files(path) is None:
        settings.check(format, variables, has_attrs)
        return settings
    series = replace(settings, replaces=True, first_step=0)
    replace(series, mode="w").check(format, variables, has_attrs)
    return series
