"""Writing extents of a file that ranks share, through POSIX or MPI-IO."""

from __future__ import annotations

import errno
import importlib.util
import os
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol, Self, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slabio import activity
from slabio.engine.storage import undo
from slabio.engine.storage.files import Buffer, start_writeback, sync_files
from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.structs import dataclass

_PENDING_BYTES = 16 * 2**20
_MOST_PARTS = 1024
_WORTH_ALLOCATING = 2**20
"""Writes of so many bytes are nearly twice as fast into space that is allocated already."""
_WORTH_SENDING = 2**18
_READ_OVER = 2**14
"""Extents that start fewer bytes apart than this are read with one call, gaps included."""
_OFFSET_BYTES = 40
"""The memory that one offset takes in a list."""


def uses_mpiio(ranks: int, hosts: int) -> bool:
    """NFS clients may overwrite each other's bytes within a page, unless MPI-IO locks them."""
    setting = os.environ.get("SLABIO_IO", "")
    if setting not in ("", "posix", "mpiio"):
        raise ValueError(f"SLABIO_IO must be posix or mpiio, not {setting!r}")
    mpiio = ranks > 1 and (setting == "mpiio" if setting else hosts > 1)
    if mpiio and importlib.util.find_spec("mpi4py") is None:  # The ranks are PyTorch's.
        raise ImportError(
            'ranks on several hosts write through MPI-IO; pip install "slabio[mpich]", or set '
            "SLABIO_IO=posix if the file system keeps their writes coherent or the format is Zarr"
        )
    return mpiio


def mpiio_hints() -> dict[str, str]:
    """Return the hints that ``SLABIO_HINTS`` gives as ``name=value,name=value``."""
    setting = os.environ.get("SLABIO_HINTS", "")
    pairs = [item.partition("=")[::2] for item in setting.split(",") if item.strip()]
    hints = {name.strip(): value.strip() for name, value in pairs}
    unit = hints.get("striping_unit", "1")
    if not all(map(all, hints.items())) or not unit.isdecimal() or not int(unit):
        raise ValueError(
            f"SLABIO_HINTS takes hints such as striping_factor=16,striping_unit=1048576, not "
            f"{setting!r}"
        )
    return hints


def stripe_of(path: str) -> int:
    """Return a file's stripe size: as hinted, or else its block size, but at least 1 MiB."""
    return int(mpiio_hints().get("striping_unit", 0)) or max(os.stat(path).st_blksize, 2**20)


def may_use_threads(mpiio: bool) -> bool:
    if not mpiio:
        return True
    from slabio.parallel.mpi import allows_threads

    return allows_threads()


@dataclass(frozen=True)
class Output:
    """An existing file to write into, as every rank is told of it."""

    path: str
    target: str
    """The name that the user knows it by."""
    sync: bool = False
    mpiio: bool = False
    kept: int = 0
    """The size that the file had before this update. Bytes below it are journalled."""
    journal: str = ""
    """The folder of the undo log."""
    deferred: str = ""
    """In an append, the folder in which writes over old bytes wait for the commit."""
    stripe: int = 2**20
    """The bytes that the file system locks as one."""


class _Transport(Protocol):
    def read(self, buffer: memoryview, offset: int) -> int: ...
    def write(self, buffer: memoryview, offset: int) -> int: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class _Posix:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, buffer: memoryview, offset: int) -> int:
        return os.preadv(self._descriptor, [buffer], offset)

    def write(self, buffer: memoryview, offset: int) -> int:
        return os.pwrite(self._descriptor, buffer, offset)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        self._descriptor = -1  # Its number may soon be another file's.


def _view(buffer: Buffer) -> memoryview:
    return buffer.data if isinstance(buffer, np.ndarray) else memoryview(buffer)


class OutputFile:
    """One rank's handle on an `Output`. Threads may share it, for disjoint extents.

    Writes over old bytes are held back and journalled in batches, so a read does not see them.
    Leaving the ``with`` block without an error completes all writes.
    """

    def __init__(self, output: Output) -> None:
        self.output = output
        self._pending: list[tuple[Sequence[int], memoryview]] = []
        self._pending_bytes = 0
        self._turn = threading.Lock()
        try:
            self._descriptor = os.open(output.path, os.O_RDWR)
        except OSError as error:
            raise self._named(error) from error
        self._transport: _Transport = _Posix(self._descriptor)
        if output.mpiio:
            try:
                from slabio.parallel.mpi import MpiFile

                self._transport = MpiFile(output.path, self._descriptor)
            except BaseException:
                os.close(self._descriptor)
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        (self.close if kind is None else self.abandon)()

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def allocate(self, offset: int, size: int) -> None:
        """Reserve an extent: a full disk shows at once, and writing into it is faster."""
        try:
            if size >= _WORTH_ALLOCATING and _allocates_quickly(self._descriptor):
                os.posix_fallocate(self._descriptor, offset, size)
            elif self.size() < offset + size:
                os.ftruncate(self._descriptor, offset + size)
        except OSError as error:
            raise self._named(error) from error

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def read_some(self, buffer: Buffer, offset: int) -> int:
        """Read up to the end of the file, and tell how many bytes that was."""
        view, done = _view(buffer), 0
        while done < len(view) and (count := self._transport.read(view[done:], offset + done)):
            done += count
        return done

    def read_into(self, buffer: Array, offset: int) -> None:
        if self.read_some(buffer, offset) < len(buffer):
            raise FormatError(
                f"{self.output.target} is cut short before byte {offset + len(buffer)}"
            )

    def write(self, buffer: Buffer, offset: int) -> None:
        view = _view(buffer)
        if (old := self.output.kept - offset) > 0 and view:
            self.overwrite([offset], view[:old])
            view, offset = view[old:], offset + old
        if view:
            self._write(view, offset)

    def overwrite(self, offsets: Sequence[int], buffer: Buffer) -> None:
        """Replace old bytes: ascending extents of one size, which `buffer` has back to back."""
        view = memoryview(bytes(buffer))
        with self._turn:
            self._pending.append((offsets, view))
            self._pending_bytes += len(view) + _OFFSET_BYTES * len(offsets)
            if self._pending_bytes >= _PENDING_BYTES:
                self._write_pending()

    def write_parts(self, parts: Sequence[Buffer], offset: int) -> None:
        """Write bytes that follow one another, with as few calls as the system allows."""
        is_plain = not self.output.mpiio and offset >= self.output.kept
        size = sum(map(len, parts)) if is_plain else 0
        if size >= _WORTH_ALLOCATING and _allocates_quickly(self._descriptor):
            with suppress(OSError):  # The write will report what is wrong.
                os.posix_fallocate(self._descriptor, offset, size)
        for first in range(0, len(parts), _MOST_PARTS):
            some, done = parts[first : first + _MOST_PARTS], 0
            if is_plain and len(some) > 1:
                try:
                    with activity.phase("writing"):
                        done = os.pwritev(self._descriptor, cast(Sequence[bytes], some), offset)
                    activity.count("writing", done)
                except OSError as error:
                    raise self._named(error) from error
                self._send_ahead(offset, done)
            for part in some:
                if (done := done - (size := len(part))) < 0:
                    self.write(_view(part)[done:], offset + size + done)
                    done = 0
                offset += size

    def close(self) -> None:
        try:
            if (held := deferred_here.get(self.output.deferred)) is not None:
                held += _extents(self._pending)
                self._pending = []
            self._write_pending()
            if self.output.sync:
                with activity.phase("syncing"):
                    self._transport.sync()
            self._release()
        except OSError as error:
            raise self._named(error) from error
        finally:
            self.abandon()

    def abandon(self) -> None:
        with suppress(OSError):
            self._release()

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            try:
                self._transport.close()
            finally:
                os.close(descriptor)

    def _write(self, view: memoryview, offset: int) -> None:
        try:
            while view:
                with activity.phase("writing", len(view)):
                    count = self._transport.write(view, offset)
                if not count:
                    raise OSError(errno.EIO, "nothing was written")
                self._send_ahead(offset, count)
                view, offset = view[count:], offset + count
        except OSError as error:
            raise self._named(error) from error

    def _send_ahead(self, offset: int, size: int) -> None:
        """Let the disk take an extent while the save goes on, if its commit will wait for that."""
        if size >= _WORTH_SENDING and (self.output.sync or self.output.deferred):
            start_writeback(self._descriptor, offset, size)

    def _write_pending(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        if pending:
            try:
                if self.output.deferred:
                    _set_aside(self.output.deferred, _extents(pending))
                    return
                undo.record(self.output.journal, self._old_bytes(pending))
            except OSError as error:
                raise self._named(error) from error
            for offset, view in _extents(pending):
                self._write(view, offset)

    def _old_bytes(
        self, pending: list[tuple[Sequence[int], memoryview]]
    ) -> Iterator[tuple[Sequence[int], memoryview, memoryview]]:
        for offsets, view in pending:
            size, first = len(view) // len(offsets), offsets[0]
            if len(offsets) > 1 and offsets[-1] - first < _READ_OVER * (len(offsets) - 1):
                span = np.empty(offsets[-1] - first + size, np.uint8)
                self.read_into(span, first)
                old = sliding_window_view(span, size)[np.subtract(offsets, first)]
            else:
                old = np.empty((len(offsets), size), np.uint8)
                for offset, extent in zip(offsets, old, strict=True):
                    self.read_into(extent, offset)
            yield offsets, old.reshape(-1).data, view

    def _named(self, error: OSError) -> OSError:
        return OSError(error.errno, error.strerror or str(error), self.output.target)


def _extents(pending: list[tuple[Sequence[int], memoryview]]) -> Iterator[tuple[int, memoryview]]:
    for offsets, view in pending:
        size = len(view) // len(offsets)
        for number, offset in enumerate(offsets):
            yield offset, view[number * size : (number + 1) * size]


def _allocates_quickly(descriptor: int) -> bool:
    """Where a file system cannot allocate, the C library writes a byte to every block instead.

    Local file systems, which can, sit on a real device; network ones have major number 0, or
    far larger blocks.
    """
    status = os.fstat(descriptor)
    is_local = os.major(status.st_dev) != 0 and status.st_blksize <= 4096
    return is_local and hasattr(os, "posix_fallocate")


class Outputs:
    """The files that one rank has open during a save."""

    def __init__(self) -> None:
        self._closing = ExitStack()
        self._files: dict[str, OutputFile] = {}
        self._unsynced: dict[str, list[str]] = {}
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        (self.close if kind is None else self.abandon)()

    def get(self, output: Output) -> OutputFile:
        """The handle on a file that many units share. It is closed at the end of the save."""
        with self._turn:
            if output.path not in self._files:
                self._files[output.path] = self._closing.enter_context(OutputFile(output))
            return self._files[output.path]

    def deliver(self) -> None:
        """End a round of writes. Collective, where other ranks write for this one."""

    def release(self, outputs: Iterable[Output]) -> None:
        """Close temporary files now, so that all ranks can read what this one has written."""
        for output in outputs:
            if (file := self._files.pop(output.path, None)) is not None:
                file.close()

    def sync_at_end(self, folder: str, keys: Sequence[str]) -> None:
        """Note files below `folder`. Those of all variables are synced together, at the end."""
        with self._turn:
            if folder not in self._unsynced:
                self._unsynced[folder] = []
                self._closing.push(lambda kind, *_: None if kind else self._sync(folder))
            self._unsynced[folder] += keys

    def close(self) -> None:
        """Complete all writes, and close the files."""
        self._closing.close()

    def abandon(self) -> None:
        """Close the files without completing their writes."""
        self._closing.pop_all()
        for file in self._files.values():
            file.abandon()

    def _sync(self, folder: str) -> None:
        sync_files(folder, self._unsynced.pop(folder))


_EXTENT = struct.Struct("<QQ")
_PREFIX = "deferred-"
deferred_here: dict[str, list[tuple[int, memoryview]]] = {}
"""By the folder of an append that this process will commit: deferred writes that need no file."""


def _set_aside(folder: str, writes: Iterable[tuple[int, memoryview]]) -> None:
    """Keep writes, each an offset and its new bytes, where the rank that commits can find them."""
    with open(os.path.join(folder, _PREFIX + os.urandom(8).hex()), "xb") as file:
        for offset, data in writes:
            file.write(_EXTENT.pack(offset, len(data)))
            file.write(data)


def take_deferred(folder: str) -> Iterator[tuple[int, bytes | memoryview]]:
    """Remove and yield the writes that were set aside. They are disjoint, so any order will do."""
    yield from deferred_here.pop(folder, ())
    for name in os.listdir(folder):
        if name.startswith(_PREFIX):
            with open(path := os.path.join(folder, name), "rb") as file:
                while header := file.read(_EXTENT.size):
                    offset, size = _EXTENT.unpack(header)
                    yield offset, file.read(size)
            os.unlink(path)
