"""The commands ``slabio convert`` and ``slabio index``, which write a source to a target."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import Any

import slabio
from slabio.activity import format_size
from slabio.cli import output, process
from slabio.cli.arguments import Select, Wanted, require_cells
from slabio.file_formats import registry
from slabio.file_formats.base import Ability, Catalog
from slabio.loading.paths import as_path
from slabio.loading.request import Decoding
from slabio.parallel.comm import team_of
from slabio.saving.lossy import Losses
from slabio.structs import replace


def run_convert(wanted: Wanted, target: str, progress: bool | None, **settings: Any) -> int:
    comm = process.ranks()
    team = team_of(comm)
    team.from_root(lambda: _check_target(wanted, target, settings["format"]))
    if settings["append"] and "duplicates" in wanted.options:
        # It also settles the steps that the target has, and so needs no join.
        options = dict(wanted.options)
        settings["duplicates"], wanted = options.pop("duplicates"), replace(wanted, options=options)
    select = settings["select"] or ()
    picks = select.values() if isinstance(select, dict) else select
    if any(isinstance(pick, slice | list) for pick in picks):
        catalog = wanted.open(team, Decoding.WHERE_NEEDED, target=as_path(target))
        team.agree(partial(_check_selection, catalog, wanted, select))
    start, losses = time.monotonic(), Losses()
    with output.progress_bar(os.path.basename(target.rstrip("/")), progress) as report:
        slabio.convert(
            wanted.source,
            target,
            wanted.names,
            stack=wanted.stack,
            concat=wanted.concat,
            source_format=wanted.format,
            source_options=wanted.options,
            progress=report,
            losses=losses,
            comm=comm,
            **settings,
            **wanted.choice,
        )
    # Small variables that the format's library copies take no rounds, and so report no progress.
    seconds, written = time.monotonic() - start, report.done or losses.given_bytes
    if settings["append"] and not written:
        output.say(f"{target} has all these steps already")
        return 0
    # The size of a target that has been added to says nothing of this run, and is slow to find.
    stored = (
        0 if settings["mode"] == "a" else team.from_root(lambda: _size_on_disk(as_path(target)))
    )
    output.say(
        f"wrote {target}: {format_size(written)} of values in {seconds:.1f} s "
        f"({format_size(written / seconds)}/s) on {output.counted(comm.size, 'rank')}"
        + _largest_error(losses)
        + (f", size ratio {losses.given_bytes / stored:.2f}" if stored else "")
        + (f", {format_size(stored)} on disk" if stored else "")
    )
    return 0


def _check_selection(catalog: Catalog, wanted: Wanted, select: Select) -> None:
    sources = list(catalog.variables.values())
    if wanted.variable or isinstance(select, tuple):
        sources = [wanted.variable_in(catalog)[1]]
    for source in sources:
        require_cells(select, source.schema.shape, source.schema.dims)


def _largest_error(losses: Losses) -> str:
    if not losses.errors:
        return ""
    name = max(losses.errors, key=losses.errors.__getitem__)
    return f", largest error {losses.errors[name]:.3g} in {name}"


def _check_target(wanted: Wanted, target: str, format: str | None) -> None:
    """Raise the error for an unknown format with the flag ``--to``, and not ``--format``."""
    path = as_path(target)
    if format or registry.by_suffix(path) or registry.is_url(path) or os.path.exists(path):
        return
    if not (suffix := os.path.splitext(path)[1]) or not wanted.files()[0].endswith(suffix):
        names = ", ".join(f.name for f in registry.built_in() if Ability.WRITE in f.abilities)
        raise ValueError(
            f"cannot tell the format of {target}; give it an extension such as .nc, .h5 or .zarr, "
            f"or pass --to ({names})"
        )


def _size_on_disk(path: str) -> int:
    """Return the bytes of a local file or folder, and 0 for any other path."""
    if os.path.isfile(path):
        return os.path.getsize(path)
    return sum(
        os.path.getsize(os.path.join(folder, name))
        for folder, _, names in os.walk(path)
        for name in names
    )


def run_index(wanted: Wanted, target: str, progress: bool | None, **settings: Any) -> int:
    comm, start = process.ranks(), time.monotonic()
    with output.progress_bar(os.path.basename(target.rstrip("/")), progress, "files") as report:
        slabio.index(
            wanted.source,
            target,
            wanted.names,
            concat=wanted.concat,
            stack=wanted.stack,
            format=wanted.format,
            progress=report,
            comm=comm,
            **settings,
            **wanted.options,
            **wanted.choice,
        )
    output.say(
        f"wrote {target}: references to {output.counted(report.total, 'file')} in "
        f"{time.monotonic() - start:.1f} s on {output.counted(comm.size, 'rank')}"
    )
    return 0
