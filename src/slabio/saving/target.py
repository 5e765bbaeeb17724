"""Rank 0's part in a session: it inspects the path, lays the file out and commits."""

from __future__ import annotations

import enum
import errno
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from slabio.cf.references import data_variables
from slabio.engine.collective.schedule import GrowingTrack
from slabio.engine.collective.stepper import Stepper
from slabio.engine.commit.recovery import settled
from slabio.engine.commit.transaction import Stage, Transaction
from slabio.engine.sink import Sink
from slabio.engine.source import Source
from slabio.engine.storage.files import FileVersion
from slabio.engine.storage.output import Output
from slabio.errors import FileChangedError, FormatError
from slabio.file_formats.base import (
    OUTLINE,
    Ability,
    Catalog,
    Change,
    FileWriter,
    Format,
    Plan,
    finish_alone,
)
from slabio.file_formats.registry import is_url
from slabio.geometry.index import whole
from slabio.parallel import interrupts
from slabio.saving.inputs import Payload
from slabio.saving.jobs import Budget, Job, with_stepping
from slabio.saving.options import Settings
from slabio.saving.plan import make_plan
from slabio.saving.update import counterparts
from slabio.schema import group_of
from slabio.structs import replace

T = TypeVar("T")


class After(enum.Enum):
    """What follows a commit. A paused session lets other writers in, until it is resumed."""

    CLOSE, STAY_OPEN, PAUSE = range(3)


def naming_errors(path: str, work: Callable[[], T]) -> Callable[[], T]:
    """Have `work` name `path` in a system error that names no file, or one in the hidden folder."""

    def named() -> T:
        try:
            return work()
        except OSError as error:
            is_bare = error.errno and error.strerror == os.strerror(error.errno)
            if is_bare and (error.filename is None or ".slabio" in str(error.filename)):
                raise OSError(error.errno, error.strerror, path) from error
            raise

    return named


def outline(path: str, settings: Settings, format: Format) -> Catalog:
    """Return the catalog of the file that a save finds, with no variable inspected yet."""
    return finish_alone(format.inspect(path, OUTLINE, _read_options(settings, format)))


def _read_options(settings: Settings, format: Format) -> dict[str, object]:
    return {k: v for k, v in settings.options.items() if k in format.read_options}


def inspect_whole(path: str, settings: Settings, format: Format) -> Catalog:
    return outline(path, settings, format).including(None)


class Target:
    """The transaction and the format's writer of a session. On other ranks it stays empty."""

    def __init__(
        self,
        settings: Settings,
        mpiio: bool,
        hosts: int,
        ranks: int,
        adds: bool,
        obsolete: Callable[[], Sequence[str]],
    ) -> None:
        self._adds, self._obsolete = adds, obsolete
        self._existing: Catalog | None = None
        self._settings, self._mpiio, self._hosts, self._ranks = settings, mpiio, hosts, ranks
        self.writer: FileWriter | None = None
        self._last_writer: FileWriter | None = None
        """The writer whose commit has closed the file, if further steps are to come."""
        self._stage: Transaction | None = None
        self._is_new, self._process = False, os.getpid()
        self._seal: FileVersion | None = None

    @interrupts.uninterrupted
    def counterparts(self, payload: Payload, names: Sequence[str]) -> dict[str, Source]:
        """Before `lay_out`: return the cells of the file that these items must equal."""
        self._open(payload)
        if self._existing is None:
            return {}
        return counterparts(names, payload, self._settings, self._existing)

    @interrupts.uninterrupted
    def lay_out(
        self, payload: Payload, budget: Budget | None
    ) -> tuple[dict[str, tuple[Job, Sink]], str | None]:
        """The jobs with their sinks, and the folder that all ranks must see."""
        stage = self._stage or self._open(payload)
        settings, existing, self._existing = self._settings, self._existing, None
        plan, jobs = make_plan(payload, settings, self._format, existing, adds=self._adds)
        if existing is not None and not (jobs or plan.groups):
            return {}, stage.shared_folder
        if settings.first_step is not None:
            plan = replace(plan, first_step=settings.first_step)
        elif settings.append is not None and budget is not None:
            plan, jobs = with_stepping(plan, jobs, payload, settings.append, budget, self._ranks)
        for path in self._obsolete():
            assert isinstance(stage, Stage)
            stage.move(None, path)
        sinks, self._is_new = self._start(stage, plan), existing is None
        return {name: (jobs[name], sink) for name, sink in sinks.items()}, stage.shared_folder

    @interrupts.uninterrupted
    def lay_out_further(self, tracks: Mapping[GrowingTrack, int]) -> dict[str, Sink]:
        """Begin a transaction where the last commit has closed the file.

        Each track is lengthened by its number of cells now, and may get more later.
        """
        settings = replace(self._settings, mode="a", replaces=False)
        stage, changes = self._enter(settings), {}
        last, self._last_writer = self._last_writer, None
        if last is not None and last.can_resume(stage.path):
            self.writer = last
            return dict(last.resume(stage))
        existing = outline(stage.path, settings, self._format).including(t.name for t in tracks)
        for track, count in tracks.items():
            found = existing.variables.get(track.name)
            if existing.nameless and len(existing.variables) == 1:
                (found,) = existing.variables.values()
            if found is None or found.schema.shape != track.shape_with(track.length):
                raise FileChangedError(
                    f"{settings.path}: another program has changed {track.name!r} since the last "
                    "commit"
                )
            shape = track.shape_with(track.length + count)
            # A sink keeps the old cells only of the chunks that the change touches.
            new = range(track.length, track.length + max(count, 1))
            changes[track.name] = Change(shape, track.with_steps(whole(shape), new))
        stepping = {track.name: track.axis for track in tracks}
        return self._start(
            stage, Plan({}, changes, {}, settings.options, existing, stepping=stepping)
        )

    def scratch_file(self) -> Output:
        assert self._stage is not None
        return self._stage.scratch_file()

    def would_wait(self) -> bool:
        return self._stage is not None and self._stage.would_wait()

    @interrupts.uninterrupted
    def commit(self, steppers: Sequence[Stepper], after: After) -> dict[str, Sink] | None:
        """Return the sinks of the next transaction: none for a pause, and None after a close."""
        writer, stage = self.writer, self._stage
        if writer is not None and stage is not None:  # Else the file has all the steps already.
            for stepper in steppers:
                stepper.extend_all(writer)
            # After the save that creates a file, nothing says yet that a loop of appends follows.
            if is_last := after is After.CLOSE or (after is After.PAUSE and self._is_new):
                writer.finish()
            resumes = not is_last and writer.flush()
            stage.commit()
            if resumes and after is After.STAY_OPEN:
                stage.renew()
                return dict(writer.resume(stage))
            if resumes and (seal := stage.seal()) is not None:
                self._seal, self._stage = seal, None
                stage.close()
                return {}
        self.close()
        self._last_writer = writer if after is After.STAY_OPEN else None
        return None

    @interrupts.uninterrupted
    def resume(self) -> dict[str, Sink] | None:
        """Begin a transaction after a pause, and give its sinks. None if the file has changed."""
        assert self.writer is not None
        stage = self._enter(self._settings)
        if self.writer.can_resume(stage.path) and stage.take_if_unchanged(self._seal):
            return dict(self.writer.resume(stage))
        self.close()
        return None

    @interrupts.uninterrupted
    def close(self) -> None:
        writer, stage, self.writer, self._stage = self.writer, self._stage, None, None
        try:
            if writer is not None:
                writer.close()
        finally:
            if stage is not None and os.getpid() == self._process:  # A forked child leaves it be.
                stage.close()

    def _open(self, payload: Payload) -> Transaction:
        """Begin the transaction, and inspect the file that it updates."""
        settings = self._settings
        format = self._format = settings.choose_format()
        settings.check(format, len(payload.data), bool(payload.groups.get("")))
        stage = self._enter(settings, brief=_is_small(payload) and settings.append is None)
        if settings.updates and stage.exists():
            self._existing = _inspect(stage, payload, settings, format)
        elif settings.needs_file:
            raise FileNotFoundError(
                errno.ENOENT, f"region= needs an existing file, and there is no {settings.path}"
            )
        elif settings.mode is None and stage.exists():
            _check_nothing_vanishes(stage.path, payload, settings, format)
        return stage

    def _enter(self, settings: Settings, *, brief: bool = False) -> Transaction:
        self._stage = self._format.stage(
            settings.path,
            settings.options,
            update=settings.updates,
            exclusive=settings.mode == "x",
            durable=settings.durable,
            mpiio=self._mpiio,
            appends=settings.append is not None and settings.duplicates != "last",
            brief=brief,
            hosts=self._hosts,
        ).__enter__()
        return self._stage

    def _start(self, stage: Transaction, plan: Plan) -> dict[str, Sink]:
        self.writer = self._format.writer(stage, plan)
        return dict(self.writer.lay_out())


def _is_small(payload: Payload) -> bool:
    """Tell whether the values lie in memory, and take only milliseconds to write."""
    if payload.origin is not None:  # HDF5 may copy any number of datasets beside the items.
        return False
    items = payload.items.values()
    return all(i.local is not None for i in items) and sum(i.schema.nbytes for i in items) <= 2**25


def _inspect(stage: Transaction, payload: Payload, settings: Settings, format: Format) -> Catalog:
    """Return what the file holds, as far as an update needs to know."""
    names = list(payload.items)
    for name, item in payload.items.items():
        names += [posixpath.join(group_of(name), dim) for dim in item.schema.dims]
        if settings.append is not None:  # Its neighbours may have to grow with it.
            names.append(f"{group_of(name)}/")
    found = finish_alone(format.outline_in(stage, _read_options(settings, format)))
    found = found.including(dict.fromkeys(names))
    # An unknown name is an error, whose message lists the names that there are.
    expected = [*(settings.variables or ()), *(payload.data if settings.needs_file else ())]
    known = {*found.variables, *(() if settings.needs_file else payload.items)}
    return found if known.issuperset(expected) and not payload.nameless else found.including(None)


def _check_nothing_vanishes(
    path: str, payload: Payload, settings: Settings, format: Format
) -> None:
    """Raise `FileExistsError` if the file has data variables that `payload` would not renew."""
    if Ability.LABELS not in format.abilities:
        return
    look = partial(inspect_whole, path, settings, format)
    try:
        existing = look() if is_url(path) else settled(path, look)  # Another job may replace it.
    except (FormatError, FileNotFoundError):
        return  # An empty or broken file, such as a crashed program leaves, has no variables.
    names = [*data_variables(existing), *existing.unreadable]
    copied = payload.origin.unreadable if payload.origin else ()
    if lost := [name for name in names if name not in payload.items and name not in copied]:
        more = f" and {len(lost) - 10} more" if len(lost) > 10 else ""
        raise FileExistsError(
            errno.EEXIST,
            f"{settings.path} holds {', '.join(map(repr, lost[:10]))}{more}, which this call would "
            'erase; pass mode="w" to replace the file, or mode="a" to add to it',
        )
