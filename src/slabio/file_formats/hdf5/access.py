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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import h5py
from h5py import h5f, h5g, h5l

from slabio.engine.commit.locks import NO_LOCKS, patience, retry
from slabio.engine.commit.recovery import WAIT_FOR_WRITER, HiddenFolder, recover
from slabio.engine.native.h5py_internals import ExitHandler
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File
from slabio.errors import FormatError
from slabio.file_formats.hdf5 import SIGNATURE

T = TypeVar("T")

ELSEWHERE = "its values lie in other files, which only a file on a local disk can lead to"
_AT_EXIT = ExitHandler()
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


def opened_file(file: File) -> AbstractContextManager[tuple[h5py.File, File]]:
    """Like `opened`, for a file in any storage. Of a local file it yields the latest version."""
    return opened(file.path) if isinstance(file, FileRef) else _streamed(file)


@contextmanager
def _streamed(file: File) -> Iterator[tuple[h5py.File, File]]:
    from slabio.file_formats.hdf5.stream import Hdf5Stream

    with file.open() as reader:
        stream = Hdf5Stream(reader, file.size)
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


def without_waiting(file: File, look: Callable[[], T]) -> T:
    """Call `look`, which reads `file` with h5py and changes nothing. It may be called again."""
    if file.access.requests is None:
        return look()
    from slabio.file_formats.hdf5.stream import in_attempts

    return in_attempts(file, file.access.requests, look)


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


def has_link(group: h5py.Group, leaf: str | bytes) -> bool:
    """Tell whether the name is taken in `group`, even by a link that leads nowhere."""
    return bool(group.id.links.exists(leaf if isinstance(leaf, bytes) else leaf.encode()))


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
        identifier = h5f.open(os.fsencode(path), h5f.ACC_RDONLY)  # Half the cost of mode "r".
    except BlockingIOError:
        raise
    except OSError as error:
        if error.errno in NO_LOCKS or _MARKED_AS_OPEN in str(error) or "locking" in str(error):
            for settings in _OTHER_SETTINGS:
                with suppress(OSError):
                    return h5py.File(path, "r", **settings)
        raise
    try:
        return h5py.File(identifier)
    except BaseException:
        identifier.close()  # The traceback would keep the file open, and so locked.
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
