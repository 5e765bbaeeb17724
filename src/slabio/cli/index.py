"""``slabio index``."""

from __future__ import annotations

import os
import time

from slabio.cli import output, running
from slabio.cli.sources import Wanted
from slabio.verbs.index import index


def run(wanted: Wanted, target: str, progress: bool | None, *, mode: str, unsupported: str) -> int:
    comm, start, files = running.ranks(), time.monotonic(), 0
    with output.progress_bar(os.path.basename(target.rstrip("/")), progress, "files") as advance:

        def report(done: int, total: int) -> None:
            nonlocal files
            files = total
            advance(done, total)

        index(
            wanted.source,
            target,
            wanted.variable,
            concat=wanted.concat,
            stack=wanted.stack,
            format=wanted.format,
            mode=mode,
            unsupported=unsupported,
            progress=report,
            comm=comm,
            **wanted.options,
        )
    output.say(
        f"wrote {target}: references to {output.counted(files, 'file')} in "
        f"{time.monotonic() - start:.1f} s on {output.counted(comm.size, 'rank')}"
    )
    return 0
