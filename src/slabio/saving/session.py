"""The collective phases of writing to a path: plan and lay out, write, commit.

A `Session` goes through them, and for an append it can go on with further steps and commits by
the same plan.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from slabio import activity
from slabio.engine.collective.schedule import GrowingTrack, Slabs, Track
from slabio.engine.collective.stepper import Stepper, Steps, VaryingTrack
from slabio.engine.collective.stripes import RelayedOutputs, choose_writers
from slabio.engine.collective.write import Progress, write
from slabio.engine.sink import Sink
from slabio.engine.source import MemorySource
from slabio.engine.storage.files import is_folder
from slabio.engine.storage.output import Outputs, may_use_threads, uses_mpiio
from slabio.engine.threads import unthreaded
from slabio.errors import FileChangedError
from slabio.loading.catalogs import warn
from slabio.loading.digest import summary
from slabio.parallel import interrupts
from slabio.parallel.comm import Team
from slabio.saving.inputs import Payload
from slabio.saving.jobs import Budget, Job, next_steps
from slabio.saving.options import Settings
from slabio.saving.survey import surveyed
from slabio.saving.target import After, Target, naming_errors
from slabio.saving.update import check_own_cells


class Session:
    """The writing of one path by one plan. Every method but `abandon` is collective.

    An error is raised on every rank, once all that was not committed has been undone and the
    session is closed.

    With `adds`, an append may bring variables that the file lacks. `obsolete` lists, on rank 0,
    other files of the folder that the first commit removes.
    """

    def __init__(
        self,
        team: Team,
        settings: Settings,
        *,
        adds: bool = False,
        obsolete: Callable[[], Sequence[str]] = list,
    ) -> None:
        self.team, self.settings = team, settings
        self._mpiio = team.agree(lambda: uses_mpiio(team.size, team.hosts))
        self._target = Target(settings, self._mpiio, team.hosts, team.size, adds, obsolete)
        writers = choose_writers(team)
        self._new_files = partial(RelayedOutputs, team, writers) if writers else Outputs
        self._files = self._new_files()
        self._naming = partial(naming_errors, settings.path)
        self._is_laid_out = False
        self.jobs: dict[str, Job] = {}
        self.stepper: Stepper | None = None
        """Set by `begin` if further steps can follow."""
        self.steppers: list[Stepper] = []
        """That one, and those that `adopt` has added."""
        self.has_changes = False
        """Whether anything has been written since the last commit."""

    def begin(
        self,
        payload: Payload,
        budget: Budget | None,
        *,
        progress: Progress | None = None,
        drain: bool = False,
    ) -> None:
        """Plan, lay out and write `payload`.

        An append that stays within `budget` is written by a `Stepper`. `drain` says that a commit
        comes next.
        """
        team, settings = self.team, self.settings
        if team.size > 1:
            team.same(lambda: facts_of(payload, settings) | {"SLABIO_IO": str(self._mpiio)})
        if settings.updates:
            payload = team.agree(partial(_detached, payload, settings))
        with self._guarded():
            payload = surveyed(team, payload, settings)
            if settings.updates and (split := _split_constants(payload)):
                find = partial(self._target.counterparts, payload, split)
                stored = team.from_root(self._naming(find))
                team.agree(partial(check_own_cells, payload, stored, settings))
            lay_out = self._naming(partial(self._target.lay_out, payload, budget))
            jobs, folder = team.from_root(lay_out)
            self.jobs = {name: job for name, (job, _) in jobs.items()}
            self._is_laid_out = self.has_changes = True
            team.agree(partial(self._check_start, folder))
            copied = payload.bytes_copied_beside(jobs)
            written = sum(payload.items[j.item].schema.nbytes for j, _ in jobs.values())
            activity.count("data", copied + written)
            progress = progress and partial(_with_head_start, progress, copied)
            whole = {name: pair for name, pair in jobs.items() if pair[0].stored is None}
            if whole or not jobs:
                self._write_once(payload, whole, progress, has_folder=folder is not None)
            if len(whole) < len(jobs):
                self._begin_steps(payload, {n: p for n, p in jobs.items() if n not in whole}, drain)
            team.agree(lambda: None)

    def adopt(self, steppers: Sequence[Stepper]) -> None:
        """Go on with the steppers of an earlier session too, whose dimensions are others.

        The format's writer knows only the variables of its own plan, so this must follow a commit
        that has let go of the file.
        """
        self.steppers += steppers

    def append(
        self,
        stepper: Stepper,
        steps: Steps,
        *,
        drain: bool,
        check: Callable[[], object] | None,
        wish: Callable[[], bool] = bool,
    ) -> bool:
        """Write further steps, as `Stepper.write` does, unless `check` raises on some rank.

        Without a `check`, the last collective must have called `Stepper.pack`.
        """

        def pack(check: Callable[[], object]) -> None:
            check()
            stepper.pack(steps)

        def lay_out() -> dict[str, Sink]:
            added = {track: 0 for one in self.steppers for track in one.tracks}
            added |= {track: steps.added_to(track) for track in stepper.tracks}
            return self._target.lay_out_further(added)

        with self._guarded():
            if check is not None:
                self.team.agree(partial(pack, check))
            if not self._is_laid_out:
                self._continue_in(self.team.from_root(self._naming(lay_out)))
            self.has_changes = True
            activity.count("data", stepper.bytes_of(steps))
            return stepper.write(steps, self._files, self._target.writer, drain=drain, wish=wish)

    def commit(self, after: After) -> bool:
        """Make all that was written visible. True if the format's writer lives on."""
        with self._guarded():
            if not self.has_changes:
                if after is After.CLOSE:
                    self.team.agree(self._target.close)
                return after is not After.CLOSE
            for stepper in self.steppers:
                stepper.drain(self._files, self._target.writer)
            self.team.agree(self._naming(self._files.close))
            self._files, self._is_laid_out = self._new_files(), False
            commit = partial(self._target.commit, self.steppers, after)
            sinks, self.has_changes = self.team.from_root(self._naming(commit)), False
            if sinks:
                self._continue_in(sinks)
            else:
                self.team.agree(lambda: None)
            return sinks is not None

    def resume(self) -> bool:
        """Take the file again. False if it has changed since the pause; the session then ends."""
        with self._guarded():
            sinks = self.team.from_root(self._naming(self._target.resume))
            if sinks is not None:
                self._continue_in(sinks)
            return sinks is not None

    def commit_would_wait(self) -> bool:
        """On rank 0: whether another program is reading the file. Not collective."""
        return self._target.would_wait()

    def abandon(self) -> None:
        """Undo what is not committed, without a word to the other ranks."""
        self._files.abandon()
        self._target.close()

    def _check_start(self, folder: str | None) -> None:
        warn(message for job in self.jobs.values() for message in job.warnings)
        # On a disk of its own, a rank would create a store's folders anew and fill them unseen.
        if self.team.rank and folder is not None and not is_folder(folder):
            raise FileNotFoundError(
                errno.ENOENT,
                f"cannot write {self.settings.path}: this rank does not see the folder that rank 0 "
                "writes to; use a file system that all ranks share",
            )

    def _write_once(
        self,
        payload: Payload,
        jobs: dict[str, tuple[Job, Sink]],
        progress: Progress | None,
        *,
        has_folder: bool,
    ) -> None:
        tracks, blocks, nbytes = [], {}, self.settings.round_bytes
        for name, (job, sink) in jobs.items():
            data, conversion = job.data_of(payload.items[job.item]), job.conversion
            dtype = data.local.dtype if isinstance(data, Slabs) else data.schema.dtype
            track = Track(
                name, sink, job.placement, dtype, stored_itemsize=conversion.dtype.itemsize
            )
            track.convert = None if conversion.leaves_alone(dtype) else conversion
            if isinstance(data, Slabs):
                track.partition, blocks[name] = data.partition, data.local
            elif isinstance(data, MemorySource):
                blocks[name] = data.values
            else:
                track.source = data
            tracks.append(track)
        root, scratch_file = self._target.writer, self._target.scratch_file if has_folder else None
        write(self.team, tracks, blocks, self._files, root, nbytes, scratch_file, progress)

    def _begin_steps(
        self, payload: Payload, jobs: dict[str, tuple[Job, Sink]], drain: bool
    ) -> None:
        tracks, partitions, counts = list[GrowingTrack](), {}, {}
        for name, (job, sink) in jobs.items():
            assert job.axis is not None
            data, new = job.data_of(payload.items[job.item]), job.placement.target[job.axis]
            slabs = data.partition if isinstance(data, Slabs) else None
            if job.varies and slabs:
                partitions[name], slabs = slabs, None
            kind = VaryingTrack if job.varies else GrowingTrack
            tracks.append(kind(name, sink, job.axis, int(new[0]), job.conversion.dtype, slabs))
            counts[job.varies] = len(new)
        count = counts.get(False) or counts[True]
        stepper = self.stepper = Stepper(self.team, tracks, count)
        self.steppers = [stepper]

        def pack() -> Steps:
            blocks = {
                name: job.conversion(next_steps(payload.items[job.item], job))
                for name, (job, _) in jobs.items()
            }
            stepper.pack(steps := Steps(blocks, count, partitions))
            return steps

        stepper.write(self.team.agree(pack), self._files, self._target.writer, drain=drain)

    def _continue_in(self, sinks: Mapping[str, Sink]) -> None:
        def take() -> None:
            if not all(stepper.continue_in(sinks) for stepper in self.steppers):
                raise FileChangedError(f"{self.settings.path} was replaced while it was written")

        self.team.agree(take)
        self._is_laid_out = True

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A block that ends with a step. No rank raises before rank 0 has cleared up."""
        with interrupts.held(), nullcontext() if may_use_threads(self._mpiio) else unthreaded():
            try:
                with self.team.together(ends_with_collective=True):
                    yield
            except BaseException:
                try:
                    self._files.abandon()
                    self.team.agree(lambda: None)  # Every rank has let go of the files.
                finally:
                    with self.team.together():
                        self._target.close()
                raise


def _detached(payload: Payload, settings: Settings) -> Payload:
    from slabio.saving.aliasing import detached  # Its imports are many, and only updates need it.

    return detached(payload, settings)


def _with_head_start(progress: Progress, copied: int, done: int, total: int) -> None:
    """Report as done the bytes that the format's library has copied while it laid the file out."""
    progress(copied + done, copied + total)


def _split_constants(payload: Payload) -> list[str]:
    """Return the coordinates and static variables that rank 0 cannot compare with the file's."""
    return [
        name
        for name, item in payload.items.items()
        if isinstance(item.data, Slabs) and (item.is_label or item.is_static)
    ]


def facts_of(payload: Payload, settings: Settings) -> dict[str, str]:
    """What must be equal on all ranks, by a name for an error message."""
    facts = {key: summary(value) for key, value in vars(settings).items()}
    facts["the variables"] = summary(list(payload.items))
    return facts | {repr(name): item.facts() for name, item in payload.items.items()}
