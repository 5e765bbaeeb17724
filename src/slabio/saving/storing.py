"""The collective steps of a save: plan and lay out, write, commit."""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from slabio.engine.collective import rechunking, routing
from slabio.engine.collective.writing import Writing
from slabio.engine.commit.transaction import Transaction
from slabio.engine.sink import Sink
from slabio.engine.source import MemorySource, Source
from slabio.engine.storage.output import Output, Outputs, may_use_threads, uses_mpiio
from slabio.engine.storage.probing import is_folder
from slabio.engine.threads import unthreaded
from slabio.file_formats.base import Catalog, FileWriter, Format, finish_alone
from slabio.geometry.index import is_whole, lengths, whole
from slabio.loading.digest import summary
from slabio.parallel import interrupts
from slabio.parallel.comm import Steps
from slabio.saving.aliasing import detached_from
from slabio.saving.items import Contents, Item
from slabio.saving.jobs import Job
from slabio.saving.planning import make_plan
from slabio.saving.ranges import with_ranges
from slabio.saving.settings import Settings
from slabio.saving.small import write_small

Progress = Callable[[int, int], object]


def store(
    steps: Steps,
    contents: Contents,
    settings: Settings,
    *,
    nbytes: int = routing.ROUND_BYTES,
    progress: Progress | None = None,
) -> None:
    """Write `contents`, with about `nbytes` of values in hand at a time on each rank."""
    mpiio = steps.agree(lambda: uses_mpiio(steps.size, steps.hosts))
    if steps.size > 1:
        steps.same(lambda: _facts(contents, settings) | {"SLABIO_IO": str(mpiio)})
    if settings.region is not None:
        contents = steps.agree(partial(detached_from, settings.path, contents))
    contents = with_ranges(steps, contents, settings)
    root = _Root(contents, settings, mpiio, steps.hosts)
    with _closing(steps, root.close):
        jobs, folder = steps.from_root(_naming(settings.path)(root.lay_out))
        if steps.size > 1 and folder is not None:
            steps.agree(partial(_check_visible, folder, settings.path))
        scratch_file = None if folder is None else root.scratch_file
        meter = _Meter(steps, progress, sum(_size(job) for job, _ in jobs.values()))
        with nullcontext() if may_use_threads(mpiio) else unthreaded(), Outputs() as files:
            if written := write_small(steps, contents.items, jobs, files):
                meter.add(0 if steps.rank else sum(written.values()))
            for name, (job, sink) in jobs.items():
                if name in written:
                    continue
                data = _data(steps, contents.items[job.item], job, sink, nbytes, scratch_file)
                itemsize = max(routing.itemsize_of(data), job.conversion.dtype.itemsize)
                writing = Writing(steps, name, sink, files, root.writer, job.conversion, itemsize)
                _write(writing, data, job, nbytes, meter)
            steps.agree(_naming(settings.path)(files.close))
        steps.from_root(_naming(settings.path)(root.commit))
        if settings.losses is not None:
            settings.losses.gather(steps, contents, {name: job for name, (job, _) in jobs.items()})


def _facts(contents: Contents, settings: Settings) -> dict[str, str]:
    facts = {key: summary(value) for key, value in vars(settings).items()}
    facts["the variables"] = summary(list(contents.items))
    return facts | {repr(name): item.facts() for name, item in contents.items.items()}


def _check_visible(folder: str, path: str) -> None:
    """On a disk of its own, a rank would create a store's folders anew and fill them unseen."""
    if not is_folder(folder):
        raise FileNotFoundError(
            errno.ENOENT,
            f"cannot write {path}: this rank does not see the folder that rank 0 writes to; use a "
            "file system that all ranks share",
        )


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """The system's errors name no file, or one in the hidden folder, which the user never sees."""
    try:
        yield
    except OSError as error:
        is_bare = error.errno and error.strerror == os.strerror(error.errno)
        if is_bare and (error.filename is None or ".slabio" in str(error.filename)):
            raise OSError(error.errno, error.strerror, path) from error
        raise


@contextmanager
def _closing(steps: Steps, close: Callable[[], None]) -> Iterator[None]:
    """No rank returns, with an error or without, before rank 0 has cleared up."""
    with interrupts.held():
        try:
            with steps.together():
                yield
        except BaseException:
            try:
                steps.agree(lambda: None)  # Every rank has let go of the files.
            finally:
                with steps.together():
                    close()
            raise
        with steps.together():
            close()


@dataclass
class _Root:
    """What rank 0 holds during a save. On the other ranks it stays empty."""

    contents: Contents
    settings: Settings
    mpiio: bool
    hosts: int
    writer: FileWriter | None = None
    _stage: Transaction | None = None
    _exits: ExitStack = field(default_factory=ExitStack)

    @interrupts.held()
    def lay_out(self) -> tuple[dict[str, tuple[Job, Sink]], str | None]:
        """The jobs with their sinks, and the folder that all ranks must see."""
        settings, contents = self.settings, self.contents
        format = settings.choose_format()
        settings.check(format, len(contents.data), bool(contents.groups.get("")))
        stage = self._stage = self._exits.enter_context(
            format.stage(
                settings.path,
                settings.options,
                update=settings.updates,
                exclusive=settings.mode == "x",
                durable=settings.durable,
                mpiio=self.mpiio,
                appends=settings.append is not None,
                hosts=self.hosts,
            )
        )
        existing = None
        if settings.updates and stage.exists():
            existing = _inspect(stage.path, contents, settings, format)
        elif settings.needs_file:
            raise FileNotFoundError(
                errno.ENOENT, f"region= needs an existing file, and there is no {settings.path}"
            )
        plan, jobs = make_plan(contents, settings, format, existing)
        self.writer = format.writer(stage, plan)
        self._exits.callback(self.writer.close)
        sinks = self.writer.lay_out()
        return {name: (jobs[name], sink) for name, sink in sinks.items()}, stage.shared_folder

    def scratch_file(self) -> Output:
        assert self._stage is not None
        return self._stage.scratch_file()

    @interrupts.held()
    def commit(self) -> None:
        assert self.writer is not None and self._stage is not None
        self.writer.finish()
        self._stage.commit()

    def close(self) -> None:
        self._exits.close()


def _inspect(path: str, contents: Contents, settings: Settings, format: Format) -> Catalog:
    """What the file holds, as far as this save needs to know."""
    options = {k: v for k, v in settings.options.items() if k in format.read_options}
    if settings.append is None and settings.region is None and settings.variables is None:
        dims = {name: item.schema.dims for name, item in contents.items.items()}
        return finish_alone(format.inspect_for_adding(path, dims, options))
    return finish_alone(format.inspect(path, None, options))


def _size(job: Job) -> int:
    return math.prod(lengths(job.placement.target)) * job.conversion.dtype.itemsize


def _data(
    steps: Steps,
    item: Item,
    job: Job,
    sink: Sink,
    nbytes: int,
    scratch_file: Callable[[], Output] | None,
) -> routing.Slabs | Source:
    """The item's values, with the variable's axes, in a form that is cheap to read by units."""
    source = job.data_of(item)
    if isinstance(source, routing.Slabs | MemorySource) or not _size(job):
        return source
    cells = whole(source.schema.shape)
    located = steps.from_root(lambda: source.located(cells))
    tiles = steps.agree(
        partial(routing.tiles_for, located, sink, job.placement, nbytes, steps.size)
    )
    in_order = all(
        is_whole(a, n) for a, n in zip(job.placement.order, source.schema.shape, strict=True)
    )
    if in_order and source.schema.nbytes > nbytes and not source.schema.dtype.hasobject:
        waste = steps.agree(lambda: tiles.amplification(located.grain()))
        if scratch_file is not None and waste > rechunking.TOLERATED_AMPLIFICATION:
            return rechunking.restage(steps, located, tiles, nbytes, scratch_file)
    return located


def _write(
    writing: Writing, data: routing.Slabs | Source, job: Job, nbytes: int, meter: _Meter
) -> None:
    widening = max(writing.itemsize // routing.itemsize_of(data), 1)
    for batch in routing.feed(writing.steps, data, writing.sink, job.placement, nbytes // widening):
        writing.write(batch)
        meter.add(sum(block.size for _, block in batch) * job.conversion.dtype.itemsize)
        del batch  # Or its values would live on while the next are read.


class _Meter:
    """Tells the user's callback, on each rank that has one, how far all ranks have got."""

    def __init__(self, steps: Steps, progress: Progress | None, total: int) -> None:
        self._steps, self._progress, self._done, self._total = steps, progress, 0, total
        self._wanted = steps.most(lambda: progress is not None)
        self.add(0)

    def add(self, nbytes: int) -> None:
        if self._wanted:
            self._done += sum(self._steps.from_all(lambda: nbytes))
            self._steps.agree(lambda: self._progress and self._progress(self._done, self._total))
