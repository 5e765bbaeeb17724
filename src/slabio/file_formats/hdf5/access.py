"""Opening a file with h5py for reading, in whichever storage it lies and whoever else has it open.

A process that writes with HDF5 locks the file, and we wait for it. A writer in SWMR mode holds no
lock, and admits only readers that ask for that mode. Within one process HDF5 shares an open file:
the settings must match, and the writer's latest values may not be on disk yet.

HDF5 opens a local file itself. It reads any other through a Python file object, and cannot always
tell a failure of that object from damage or from a missing link. So the object keeps its first
error, and that is what the caller gets.
"""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

import h5py
from h5py import h5f, h5g, h5l

from slabio.engine.commit.locks import NO_LOCKS, patience, retry
from slabio.engine.commit.recovery import WAIT_FOR_WRITER, HiddenFolder, recover
from slabio.engine.native.h5py_internals import ExitHandler
from slabio.engine.overlap import share_of
from slabio.engine.storage.fileobj import FileObject
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File, RangeReader
from slabio.errors import FormatError
from slabio.file_formats.hdf5 import SIGNATURE

T = TypeVar("T")

ELSEWHERE = "its values lie in other files, which only a file on a local disk can lead to"
_AT_EXIT = ExitHandler()
_MOST_ATTEMPTS = 24
_LINKS_TO_A_NODE = 64
"""Twice HDF5's default ``K`` for the B-tree of a chunk index."""
_ARRAY_BLOCK = 16 * 1024
_WAIT_FOR_OTHER_PROGRAM = 3.0
_MARKED_AS_OPEN = "already open for write"
"""The words in HDF5's error for a file whose superblock records a writer."""
_SWMR_WRITER = 0b100
"""The superblock flag that marks a writer in SWMR mode."""
_OTHER_SETTINGS: list[dict[str, Any]] = [
    {"locking": locking, "swmr": swmr}
    for swmr in (False, True)
    for locking in (None, False, True, "best-effort")
][1:]
"""The arguments of `h5py.File` to try in turn when the default ones are refused."""


@contextmanager
def opened(path: str) -> Iterator[tuple[h5py.File, FileRef]]:
    """Yield the open file and its version. HDF5's errors inside the block become `FormatError`."""
    patience(0)  # A bad setting is no damage to the file.
    with _as_format_errors(path):
        flush_writers(path)
        h5, file = _open_when_free(path)
        with h5:
            may_change = is_live(h5)
            yield h5, file
        if not may_change:
            file.check()


@contextmanager
def opened_file(file: File) -> Iterator[tuple[h5py.File, File]]:
    """Like `opened`, for a file in any storage. Of a local file it yields the latest version."""
    if isinstance(file, FileRef):
        with opened(file.path) as found:
            yield found
        return
    with file.open() as reader:
        stream = _Hdf5Stream(reader, file.size)
        try:
            with _as_format_errors(file.path), h5py.File(stream, "r") as h5:
                yield h5, file
        except Exception:
            if stream.error is None:
                raise
        finally:
            # The error's traceback holds HDF5's property list, and that holds the stream. The
            # garbage collector cannot see this cycle, and HDF5 would crash on it at exit.
            failure, stream.error = stream.error, None
        if failure is not None:
            raise failure


@contextmanager
def opened_root(file: File) -> Iterator[h5f.FileID]:
    """Like `opened_file`, but yield the low-level handle, and do not wait for a writer."""
    if isinstance(file, FileRef):
        with closing(h5f.open(os.fsencode(file.path), h5f.ACC_RDONLY)) as root:
            yield root
    else:
        with opened_file(file) as (h5, _):
            yield h5.id


def is_complaint(error: Exception) -> bool:
    """Tell whether an error may be one of HDF5's.

    h5py sorts those into several types, by what was being done and not by their cause.
    """
    if isinstance(error, OSError):
        return type(error) is OSError and not error.errno
    kinds = LookupError, RuntimeError, ValueError, TypeError, OverflowError
    return isinstance(error, kinds) and not isinstance(error, FormatError)


@contextmanager
def _as_format_errors(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_complaint(error):
            raise
        if _MARKED_AS_OPEN in str(error):
            raise FormatError(
                f"{path} is marked as open for writing; close it in the program that writes it, "
                "or if that has died, remove the mark with `h5clear -s`"
            ) from error
        raise FormatError(f"{path} is damaged or not HDF5: {error}") from error


def links_of(group: h5g.GroupID, most: int | None = None) -> dict[bytes, int | None]:
    """Return a group's links in h5py's order: each hard one with its address, others with None.

    It opens no member. Given `most`, it reads only so many links, in the order of their storage.
    """
    links: dict[bytes, int | None] = {}

    def note(name: bytes, link: h5l.LinkInfo) -> bool | None:
        links[name] = link.u if link.type == h5l.TYPE_HARD else None
        return len(links) == most or None  # Anything but None ends the iteration.

    group = h5g.open(group, b".")  # It may be a file's id, which has the file's properties.
    is_ordered = group.get_create_plist().get_link_creation_order()
    index = h5py.h5.INDEX_CRT_ORDER if is_ordered else h5py.h5.INDEX_NAME
    order = h5py.h5.ITER_NATIVE if most else h5py.h5.ITER_INC
    group.links.iterate(note, info=True, idx_type=index, order=order)
    return links


def is_live(h5: h5py.File) -> bool:
    """Tell whether another process may be writing the file in SWMR mode."""
    return bool(h5.id.get_intent() & h5f.ACC_SWMR_READ)


def flush_writers(path: str) -> bool:
    """Flush what this process has written to the file with h5py; tell whether it has it open."""
    is_target: dict[Any, bool] = {}
    # A dataset or a group keeps its file open after the `h5py.File` is gone.
    for identifier in h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET):
        # Another thread may close it meanwhile, and only the default driver has a descriptor.
        with suppress(ValueError, RuntimeError, TypeError):
            if (number := identifier.fileno) not in is_target:
                is_target[number] = False
                is_target[number] = _writes(h5py.h5i.get_file_id(identifier), path)
            if is_target[number]:
                h5f.flush(identifier)
    return any(is_target.values())


def refuse_other_writers(path: str) -> int:
    """Before an update, look for the writers that hold no lock and that HDF5 would not notice.

    HDF5 ignores the superblock's mark when it works on a Python file object. Returns the version
    of the superblock.
    """
    if flush_writers(path):
        raise BlockingIOError(errno.EWOULDBLOCK, f"{path} is open for writing in h5py; close it")
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        offsets = (0, *(2**power for power in range(9, size.bit_length())))
        heads = (os.pread(file.fileno(), 12, offset) for offset in offsets)
        head = next((head for head in heads if head[:-4] == SIGNATURE), bytes(12))
    version, flags = head[8], head[11]
    if version >= 3 and flags & _SWMR_WRITER:
        raise BlockingIOError(
            errno.EWOULDBLOCK,
            f"{path} has a writer in SWMR mode; close it there, or if that program has died, "
            "remove its mark with `h5clear -s`",
        )
    return version


def _writes(file: h5f.FileID, path: str) -> bool:
    return bool(file.get_intent() & h5f.ACC_RDWR) and os.path.samestat(
        os.fstat(file.get_vfd_handle()), os.stat(path)
    )


def _open(path: str) -> h5py.File:
    try:
        return h5py.File(h5f.open(os.fsencode(path), h5f.ACC_RDONLY))  # Half the cost of "r".
    except BlockingIOError:
        raise
    except OSError as error:
        if error.errno in NO_LOCKS or _MARKED_AS_OPEN in str(error) or "locking" in str(error):
            for settings in _OTHER_SETTINGS:
                with suppress(OSError):
                    return h5py.File(path, "r", **settings)
        raise


def _open_when_free(path: str) -> tuple[h5py.File, FileRef]:
    """Open the file, waiting a while for a writer's lock."""
    results: list[tuple[h5py.File, FileRef]] = []

    def attempt() -> bool:
        file = FileRef.of(path)
        with suppress(BlockingIOError):
            results.append((_open(path), file))
        return bool(results)

    def attempt_again() -> bool:
        recover(path)
        return attempt()

    if not attempt():
        ours = os.path.isdir(HiddenFolder(path).folder)
        if not retry(attempt_again, patience(WAIT_FOR_WRITER if ours else _WAIT_FOR_OTHER_PROGRAM)):
            raise BlockingIOError(
                errno.EWOULDBLOCK, f"another process holds {path} open for writing; close it there"
            )
    return results[0]


class _Attempt(threading.local):
    may_wait = True
    """False while this thread is within an attempt of `without_waiting`."""


_attempt = _Attempt()
_parsing = threading.Lock()
"""Attempts take turns whole, since handing h5py's lock over at every call is slower."""


class _NotFetchedError(Exception):
    """Ends an attempt that needs the `extents`, the first at once and the others soon."""

    def __init__(self, extents: list[tuple[int, int]]) -> None:
        self.extents = extents


def without_waiting(file: File, look: Callable[[], T]) -> T:
    """Call `look`, which reads `file` with h5py, so that other files are fetched meanwhile.

    h5py holds one lock for all files, also while its file object waits for a server, so a join of
    200 remote files would make their requests one after another. HDF5 can neither say beforehand
    which bytes it needs nor suspend a call, and it is not safe to enter from a second thread. Short
    of a process for each file, or a parser of our own, that leaves failing the read: the missing
    bytes are fetched outside the lock, and `look`, which must change nothing, starts again.

    This is done only among threads that read remote files side by side, and only on a file that is
    open for reading. After `_MOST_ATTEMPTS`, `look` waits.
    """
    requests = file.access.requests
    if requests is None or share_of(requests) == requests or not _attempt.may_wait:
        return look()
    with file.open() as reader:
        for _ in range(_MOST_ATTEMPTS):
            _attempt.may_wait = False
            try:
                with _parsing:
                    return look()
            except _NotFetchedError as error:
                (offset, size), *others = error.extents
            finally:
                _attempt.may_wait = True
            if others:
                reader.prefetch([(offset, size), *others])
            reader.read(offset, size)
            if reader.peek(offset, size) is None:
                break  # The cache does not keep it.
    return look()


class _Hdf5Stream(FileObject):
    """The file object through which HDF5 reads. It fetches the nodes of an index together."""

    def __init__(self, reader: RangeReader, size: int) -> None:
        super().__init__(reader, size)
        self.error: BaseException | None = None
        self._siblings: dict[int, list[tuple[int, int]]] = {}
        """For the offset of a node of a chunk index, the nodes that are best fetched with it."""

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = max(min(len(view), self.size - self.position), 0)
        if self.error is not None:
            raise self.error
        try:
            data = self._read(self.position, count) if count else b""
        except BaseException as error:
            self.error = error
            raise
        view[:] = data.ljust(len(view), b"\0")  # HDF5 expects zeros past the end of a file.
        self.position += count
        return count

    def _read(self, offset: int, size: int) -> bytes:
        if (data := self.reader.peek(offset, size)) is None:
            siblings = self._siblings.get(offset, [])
            if not _attempt.may_wait:
                raise _NotFetchedError([(offset, size), *siblings])
            self.reader.prefetch(siblings)
            data = self.reader.read(offset, size)
        children = [(at, n) for at, n in _children(data) if 0 < at < self.size]
        self._siblings.update((at, children) for at, _ in children)
        return data


def _children(node: bytes) -> list[tuple[int, int]]:
    """Return the extents that a node of a chunk index points to, if `node` is an inner one.

    They lie scattered among the chunks, and HDF5 would ask for one after the other. The result is
    only a hint for fetching, so an unusual file costs time and never gives a wrong value.
    """
    if node.startswith(b"TREE\1") and len(node) > 24 and node[5]:
        # A B-tree of version 1: after 24 bytes, keys and addresses take turns.
        key = (len(node) - 24 - 8 * _LINKS_TO_A_NODE) // (_LINKS_TO_A_NODE + 1)
        used = min(int.from_bytes(node[6:8], "little"), _LINKS_TO_A_NODE)
        places, size = [24 + key + n * (key + 8) for n in range(used)], len(node)
    elif node.startswith((b"EAIB", b"EASB")):
        # A block of an extensible array ends with addresses and a checksum.
        places, size = list(range(len(node) - 12, 13, -8)), _ARRAY_BLOCK
    else:
        return []
    return [(int.from_bytes(node[at : at + 8], "little"), size) for at in places]
