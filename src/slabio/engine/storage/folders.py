"""A store whose objects are the files of a folder."""

from __future__ import annotations

import errno
import os
import random
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np

from slabio import activity
from slabio.engine.storage.files import Reader, exists
from slabio.engine.storage.stores import Opened, Store, Upload
from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass

try:
    from slabio.engine.native import _objects

    compiled = True
except ImportError:
    compiled = False

_names = random.Random()
os.register_at_fork(after_in_child=_names.seed)

_FETCHED_BYTES = 2**20 + 2**16
"""For the objects of one fetch. One that is larger gets a buffer of its own."""
# Without it, opening a named pipe would wait for a writer.
_READING = os.O_RDONLY | os.O_NONBLOCK


@dataclass(frozen=True)
class Folder(Store):
    """Objects as files. Each is replaced atomically."""

    path: str

    def name(self, key: str) -> str:
        return f"{self.path}/{key}" if key else self.path

    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> list[Array | None]:
        found: list[Array | None] = []
        buffer, start = scratch.bytes("files", min(limit * len(keys), _FETCHED_BYTES)), 0
        while len(found) < len(keys):
            rest, sizes = keys[len(found) :], []
            if compiled:
                paths = os.fsencode("".join([f"{self.path}/{key}\0" for key in rest]))
                with activity.phase("reading"):
                    sizes = _objects.read_files(paths, buffer[start:], limit)
                activity.count("reading", sum(size for size in sizes if size > 0))
            for size in sizes:
                found.append(None if size < 0 else buffer[start : (start := start + size)])
            if not sizes:
                found.append(self._read(rest[0], limit, scratch if len(keys) == 1 else Scratch()))
        return found

    def _read(self, key: str, limit: int, scratch: Scratch) -> Array | None:
        if (found := self.open(key, 0)) is None:
            return None
        with found.reader as reader:
            if found.size > limit:
                raise self.too_large(key, found.size, limit)
            reader.read_into(data := scratch.bytes("stored", found.size), 0)
        return data

    def put(self, key: str, data: Array) -> None:
        self.put_all([(key, data)])

    def put_all(self, objects: Sequence[tuple[str, Array]]) -> None:
        done = 0
        while done < len(objects):
            if compiled:
                paths = [(self._paths(key), data) for key, data in objects[done:]]
                files = [(os.fsencode(a), os.fsencode(b), data) for (a, b), data in paths]
                with activity.phase("writing"):
                    count = _objects.write_files(files)
                activity.count("writing", sum(len(file[-1]) for file in files[:count]))
                done += count
            if done < len(objects):
                key, data = objects[done]
                with self.create(key) as upload:
                    upload(data, 0)
                done += 1

    def _paths(self, key: str) -> tuple[str, str]:
        """Return where an object is written, and what it is then renamed to, if anything."""
        return _beside(path := self.name(key)), path

    def open(self, key: str, edge: int) -> Opened | None:
        path = self.name(key)
        try:
            reader = Reader(path, os.open(path, _READING))
        except FileNotFoundError:
            return None
        except NotADirectoryError:
            raise FormatError(f"{path} is damaged: one of its folders is a file") from None
        try:
            if not stat.S_ISREG((status := os.fstat(reader.descriptor)).st_mode):
                raise FormatError(f"{path} is damaged: it is not a regular file")
            data = np.empty(min(abs(edge), status.st_size), np.uint8)
            reader.read_into(data, status.st_size - len(data) if edge < 0 else 0)
        except BaseException:
            reader.close()
            raise
        return Opened(reader, status.st_size, data)

    @contextmanager
    def create(self, key: str) -> Iterator[Upload]:
        draft, target = self._paths(key)
        try:
            with closing(file := _NewFile(draft, self.name(key))):
                yield file.write
            if file.exists and target:
                os.rename(draft, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.name(key))

    def children(self, key: str) -> list[str]:
        with os.scandir(self.name(key)) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())

    def parent(self) -> tuple[Store, str] | None:
        above, name = os.path.split(os.path.realpath(self.path))
        return (Folder(above), name) if name else None


@dataclass(frozen=True)
class Draft(Folder):
    """A folder whose new files are written under `hidden`, to be moved into it later.

    There, an empty file stands for a removal.
    """

    hidden: str
    aliases: tuple[tuple[str, str], ...] = (("", ""),)
    """Beginnings of keys, each with the text that replaces it under `hidden`. The first match wins.

    With ``("temp/c/", "at0-")``, the key ``temp/c/7/0`` is drafted as ``at0-7/0``. That saves
    making and removing copies of the folders that exist already.
    """
    syncs: bool = False
    """Whether each rank must sync the files that it writes."""

    def drafted(self, key: str) -> str:
        """Return the name of an object's file under `hidden`."""
        return next(new + key[len(old) :] for old, new in self.aliases if key.startswith(old))

    def _paths(self, key: str) -> tuple[str, str]:
        return f"{self.hidden}/{self.drafted(key)}", ""

    def remove(self, key: str) -> None:
        if exists(self.name(key)):
            os.close(_create(self._paths(key)[0]))


def _beside(path: str) -> str:
    """The name of a file until it is whole. zarr-python's end in the same word."""
    return f"{path}.{_names.getrandbits(48):012x}.partial"


def _create(path: str) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        with suppress(FileExistsError):  # Another thread or rank was first.
            os.makedirs(os.path.dirname(path))
        return os.open(path, flags, 0o666)


class _NewFile:
    """A file that is created by its first write. Errors name `target`."""

    def __init__(self, path: str, target: str) -> None:
        self._path, self._target, self._descriptor = path, target, -1
        self._turn = threading.Lock()

    @property
    def exists(self) -> bool:
        return self._descriptor >= 0

    def close(self) -> None:
        if self.exists:
            os.close(self._descriptor)

    def write(self, data: Array, offset: int) -> None:
        try:
            with self._turn:
                if not self.exists:
                    self._descriptor = _create(self._path)
            view = data.data
            while view:
                with activity.phase("writing", len(view)):
                    count = os.pwrite(self._descriptor, view, offset)
                if not count:
                    raise OSError(errno.EIO, "nothing was written")
                view, offset = view[count:], offset + count
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), self._target) from error
