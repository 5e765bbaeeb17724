"""The commands ``slabio pfb check`` and ``slabio pfb dist``.

ParFlow's rank ``r`` seeks to the ``r``-th number of the ``.dist`` file, reads one subgrid, and
stores its cells where the subgrid's header says, without asking whether they are its own.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from slabio.cli import output, process
from slabio.engine.commit.recovery import recover
from slabio.engine.storage.files import FileRef
from slabio.errors import FormatError
from slabio.file_formats.pfb.headers import FILE_HEADER, SUBGRID_HEADER, VALUE, Headers
from slabio.file_formats.pfb.reader import open_field
from slabio.file_formats.pfb.writer import Field
from slabio.geometry.index import Shape
from slabio.loading.paths import as_path, expand
from slabio.parallel.comm import team_of
from slabio.structs import dataclass
from slabio.verbs.convert import convert

_VELOCITY = re.compile(r"\.vel([xyz])\.")
_OFFSET = re.compile(rb"[+-]?[0-9]{1,18}")

Topology = tuple[int, int, int]


def parse_dist(text: bytes, ranks: int) -> list[int]:
    """Return the first `ranks` offsets of a ``.dist`` file. Like ParFlow, ignore the rest."""
    words = text.split(maxsplit=ranks)[:ranks]
    for number, word in enumerate(words):
        if not _OFFSET.fullmatch(word):
            shown = word[:20].decode("ascii", "backslashreplace")
            raise FormatError(f"entry {number + 1} of its .dist is {shown!r}, not an offset")
    if len(words) < ranks:
        offsets, needed = output.counted(len(words), "offset"), output.counted(ranks, "rank")
        raise FormatError(f"its .dist has {offsets} for {needed}")
    return [int(word) for word in words]


@dataclass(frozen=True)
class RunInput:
    """A PFB file as the input of a run."""

    name: str
    headers: Headers
    faces: str | None
    """The axis on whose faces the values lie, if the file is a velocity."""

    @classmethod
    def read(cls, name: str, faces: str | None) -> RunInput:
        recover(name)
        headers = open_field(name)[1]
        return cls(name, headers, _face_axis(name, headers, faces))

    def misfit(self, topology: Topology) -> str | None:
        """Return the reason why no file of this grid can suit the topology, or None."""
        shape = self.headers.shape
        for dim, n, ranks in zip("xyz", shape[::-1], topology, strict=True):
            cells = n - (dim == self.faces)
            if ranks > cells and not (dim == "z" and n == 1 and cells):
                return f"its {output.counted(cells, 'cell')} along {dim} cannot be cut in {ranks}"
        return None

    def problem(self, topology: Topology) -> str | None:
        """Return the first reason why a run on `topology` would not get the values, or None."""
        headers, ranks = self.headers, math.prod(topology)
        if len(headers.subgrids) != ranks:
            return self._cut(f"it has {output.counted(len(headers.subgrids), 'subgrid')}")
        try:
            with open(f"{self.name}.dist", "rb") as dist:
                offsets = parse_dist(dist.read(), ranks)
        except FileNotFoundError:
            return "it has no .dist file, which ParFlow needs even on one rank"
        except FormatError as error:
            return str(error)
        # The first rank starts at the top of the file, whatever the first entry says.
        offsets[0] = FILE_HEADER.size
        stored = {s.offset - SUBGRID_HEADER.size: (s.corner, s.shape) for s in headers.subgrids}
        axis = None if self.faces is None else "zyx".index(self.faces)
        owned = Field(headers.shape, headers.origin, headers.spacing, topology, axis).subgrids
        for rank, (offset, own) in enumerate(zip(offsets, owned, strict=True)):
            if offset not in stored:
                return f"its .dist sends rank {rank} to byte {offset}, where no subgrid starts"
            if stored[offset] != own:
                read = f"rank {rank} owns {_cells(*own)} but would read {_cells(*stored[offset])}"
                return self._cut(read) if headers.topology != topology else read
        return None

    def copies_differ(self) -> bool:
        """Whether layers of ranks have stored different values for the same part of a 2-D field."""
        subgrids = sorted(self.headers.subgrids)
        with FileRef.of(self.name).open() as reader:
            return any(
                (a.corner, a.shape) == (b.corner, b.shape)
                and reader.read(a.offset, a.records * VALUE.itemsize)
                != reader.read(b.offset, b.records * VALUE.itemsize)
                for a, b in itertools.pairwise(subgrids)
            )

    def _cut(self, problem: str) -> str:
        found = self.headers.topology
        return f"it is cut for {_text(found)}, so {problem}" if found else problem


def _face_axis(name: str, headers: Headers, asked: str | None) -> str | None:
    """Recognise a velocity's axis by subgrids that overlap by one face, or by the file's name."""
    if asked is not None:
        return None if asked == "none" else asked
    if headers.faces is not None:
        return headers.faces
    named = _VELOCITY.search(os.path.basename(name))
    return named[1] if named and headers.shape["zyx".index(named[1])] > 1 else None


def _text(topology: Sequence[int]) -> str:
    return ",".join(map(str, topology))


def _cells(corner: Shape, shape: Shape) -> str:
    axes = zip("xyz", corner[::-1], shape[::-1], strict=True)
    return ",".join(f"{dim}={start}:{start + n}" for dim, start, n in axes)


def run_check(names: Sequence[str], topology: Any, faces: str | None) -> int:
    team, failed = team_of(process.ranks()), False
    for name in team.from_root(partial(_files, names)):
        verdict, is_right = team.from_root(partial(_verdict, name, topology, faces))
        output.say(f"{name}: {verdict}")
        failed |= not is_right
    return int(failed)


def run_dist(names: Sequence[str], topology: Any, faces: str | None) -> int:
    comm = process.ranks()
    team = team_of(comm)
    # Every file is checked before the first is touched.
    plans = team.from_root(lambda: [_plan(name, topology, faces) for name in _files(names)])
    for file, is_right in plans:
        if is_right:
            output.say(f"{file.name}: already right for {_text(topology)}")
            continue
        grid = {"origin": file.headers.origin, "spacing": file.headers.spacing}
        options = {"topology": topology, "faces": file.faces, **grid}
        convert(file.name, file.name, decode=False, mode="w", comm=comm, target_options=options)
        output.say(f"{file.name}: rewritten for {_text(topology)}")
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
    wrong = f"wrong for {_text(topology)}"
    try:
        file = RunInput.read(name, faces)
    except FormatError as error:
        return f"{wrong}: {str(error).replace(name, 'it', 1)}", False
    if misfit := file.misfit(topology):
        return f"{wrong}: {misfit}", False
    if problem := file.problem(topology):
        return f"{wrong}: {problem}; slabio pfb dist mends that", False
    notes = [f"on {file.faces} faces"] if file.faces else []
    notes += ["but its layers of ranks get different values"] if file.copies_differ() else []
    return ", ".join([f"right for {_text(topology)}", *notes]), True


def _plan(name: str, topology: Topology, faces: str | None) -> tuple[RunInput, bool]:
    """Check that a file can be rewritten; return it, and whether it is right already."""
    file = RunInput.read(name, faces)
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
