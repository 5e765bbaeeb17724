"""The commands ``slabio pfb check`` and ``slabio pfb dist``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from slabio.cli import output, process
from slabio.errors import FormatError
from slabio.file_formats.pfb.inputs import InputFile, Topology, format_topology
from slabio.loading.paths import as_path, expand
from slabio.parallel.comm import steps_of
from slabio.verbs.convert import convert


def run_check(names: Sequence[str], topology: Any, faces: str | None) -> int:
    steps, failed = steps_of(process.ranks()), False
    for name in steps.from_root(partial(_files, names)):
        verdict, is_right = steps.from_root(partial(_verdict, name, topology, faces))
        output.say(f"{name}: {verdict}")
        failed |= not is_right
    return int(failed)


def run_dist(names: Sequence[str], topology: Any, faces: str | None) -> int:
    comm = process.ranks()
    steps = steps_of(comm)
    # Every file is checked before the first is touched.
    plans = steps.from_root(lambda: [_plan(name, topology, faces) for name in _files(names)])
    for file, is_right in plans:
        if is_right:
            output.say(f"{file.name}: already right for {format_topology(topology)}")
            continue
        grid = {"origin": file.headers.origin, "spacing": file.headers.spacing}
        options = {"topology": topology, "faces": file.faces, **grid}
        convert(file.name, file.name, decode=False, mode="w", comm=comm, target_options=options)
        output.say(f"{file.name}: rewritten for {format_topology(topology)}")
    return 0


def _files(names: Sequence[str]) -> list[str]:
    files: list[str] = []
    for name in names:
        found = expand(as_path(name), "pfb", None)
        paths = found if isinstance(found, list) else [name]
        files += paths if os.path.isabs(name) or paths == [name] else map(os.path.relpath, paths)
    for name in files:
        os.stat(name)
        if not name.endswith(".pfb"):
            raise ValueError(f"{name} is not a .pfb file, and ParFlow reads no other as input")
    return list(dict.fromkeys(files))


def _verdict(name: str, topology: Topology, faces: str | None) -> tuple[str, bool]:
    """Return the line that ``check`` prints for a file, and whether the file is right."""
    wrong = f"wrong for {format_topology(topology)}"
    try:
        file = InputFile.read(name, faces)
    except FormatError as error:
        return f"{wrong}: {str(error).replace(name, 'it', 1)}", False
    if misfit := file.misfit(topology):
        return f"{wrong}: {misfit}", False
    if problem := file.problem(topology):
        return f"{wrong}: {problem}; slabio pfb dist mends that", False
    notes = [f"on {file.faces} faces"] if file.faces else []
    notes += ["but its layers of ranks get different values"] if file.copies_differ() else []
    return ", ".join([f"right for {format_topology(topology)}", *notes]), True


def _plan(name: str, topology: Topology, faces: str | None) -> tuple[InputFile, bool]:
    """Check that a file can be rewritten; return it, and whether it is right already."""
    file = InputFile.read(name, faces)
    if misfit := file.misfit(topology):
        raise ValueError(f"{name}: {misfit}")
    is_right = file.problem(topology) is None
    if not is_right and os.path.islink(name):
        raise ValueError(
            f"{name} is a link, and other runs may rely on the file behind it; name that file, "
            "or put a copy in the link's place"
        )
    if not is_right and not os.access(name, os.W_OK):
        raise PermissionError(f"{name} is read-only")
    if not is_right and file.copies_differ():
        raise ValueError(
            f"{name} holds copies of a 2-D field that differ, and a rewrite would keep only the "
            "last; if that is wanted, use slabio convert with --topology"
        )
    return file, is_right
