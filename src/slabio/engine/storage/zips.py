"""The members of a zip file, as files and as a store.

`zipfile` reads the directory. A member is then an extent of the archive: its local header, followed
by its bytes. No member is ever written under its own name, and none may reach into the next, which
is how an archive of a few kilobytes can claim terabytes.
"""

from __future__ import annotations

import re
import struct
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slabio.engine.storage.fileobj import WatchedStream
from slabio.engine.storage.inflated import Inflated, blocks_of, checked, inflate, over_limit
from slabio.engine.storage.ranges import Access, File, Window
from slabio.engine.storage.stores import Opened, PackedStore, opened
from slabio.errors import FormatError
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass, replace

_LOCAL = b"PK\x03\x04"
"""The signature of a member's local header."""
_HEADER = struct.Struct("<4s22xHH")
"""A local header: the signature, and the lengths of the name and the extra field that follow."""
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_ENCRYPTED, _UTF8 = 1, 0x800
_ENTRY = b"PK\x01\x02"
"""The signature of an entry of the directory."""
_DAMAGE = (EOFError, zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError)
_SUSPECTS = 64
"""How many headers of a remote archive are fetched on account of one missing object."""


class Member(NamedTuple):
    start: int
    stop: int
    """Its header and its bytes lie between these offsets."""
    stored_size: int
    size: int
    crc: int
    is_deflated: bool


class _Spellings:
    """Names of one length in a directory, to be compared with those in the members' headers."""

    def __init__(self, entries: Sequence[tuple[int, bytes]]) -> None:
        self.entries, self.is_confirmed = entries, np.zeros(len(entries), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spellings, (self.entries,)

    def suspects(self, wanted: bytes, count: int) -> list[int]:
        """Return which of the `count` names that may most likely be `wanted` are unconfirmed.

        Those are the names that differ from it least, and those that are unlike the others.
        """
        if count >= len(self.entries):
            return np.flatnonzero(~self.is_confirmed).tolist()
        names, is_usual = self._table
        distances = (names != np.frombuffer(wanted, np.uint8)).sum(1) * is_usual
        return [n for n in np.argpartition(distances, count)[:count] if not self.is_confirmed[n]]

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        names = [name for _, name in self.entries]
        forms = [re.sub(rb"\d", b"0", name) for name in names]
        counts, repeats = Counter(forms), Counter(names)
        is_usual = [counts[f] > 1 and repeats[n] == 1 for f, n in zip(forms, names, strict=True)]
        return np.frombuffer(b"".join(names), np.uint8).reshape(len(names), -1), np.array(is_usual)


@dataclass(frozen=True, eq=False)
class Archive(PackedStore):
    file: File
    members: Mapping[str, Member] = field(repr=False)
    limit: int
    """The most that one member may inflate to."""
    spellings: Mapping[int, _Spellings] = field(repr=False)
    """The names in the directory, by their length."""
    prefix: str = ""
    """The folder, with its slash, that the keys are within."""

    @classmethod
    def of(cls, file: File, limit: int) -> Archive:
        with file.open() as reader:
            stream = WatchedStream(reader, file.size)
            try:
                with zipfile.ZipFile(stream) as archive:
                    entries = archive.infolist()
            except _DAMAGE as error:
                if stream.failure is not None:
                    raise stream.failure from None
                raise FormatError(f"{file.path} is damaged or not a zip file: {error}") from error
        starts = sorted(entry.header_offset for entry in entries)
        stops = dict(zip(starts, [*starts[1:], file.size], strict=False))
        if len(stops) < len(entries):
            raise FormatError(f"{file.path} is damaged: several members share their bytes")
        names: dict[int, list[tuple[int, bytes]]] = {}
        members = {}
        for entry in entries:
            name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8 else "cp437")
            if _ENTRY in name + entry.extra + entry.comment:
                raise FormatError(f"{file.path} is damaged: entries of its directory overlap")
            names.setdefault(len(name), []).append((entry.header_offset, _slashed(name)))
            member, text = _member(entry, stops, file), entry.filename
            with suppress(UnicodeDecodeError):
                text = name.decode()  # Info-ZIP and macOS store UTF-8 without saying so.
            # Of members with one name, the last counts: that is how an archive is updated.
            if (key := _key(text, file)) and not text.endswith("/"):
                members[key] = member
        return cls(file, members, limit, {n: _Spellings(found) for n, found in names.items()})

    def within(self, folder: str) -> Archive:
        prefix = f"{folder}/" if folder else ""
        inside = {k[len(prefix) :]: m for k, m in self.members.items() if k.startswith(prefix)}
        return replace(self, members=inside, prefix=self.prefix + prefix)

    @property
    def access(self) -> Access:  # type: ignore[override]
        return self.file.access

    def name(self, key: str) -> str:
        return f"{self.file.path}/{self.prefix}{key}".rstrip("/")

    def listed_keys(self) -> Iterable[str]:
        return self.members

    def are_near(self, first: str, second: str) -> bool:
        a, b = self.members.get(first), self.members.get(second)
        return a is None or b is None or 0 <= b.start - a.stop <= self.file.access.gap

    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> list[Array | None]:
        members = [self.members.get(key) for key in keys]
        for key, member in zip(keys, members, strict=True):
            if member is None:
                self._confirm_absent(key)
            elif (size := max(member.size, member.stored_size // 2)) > limit:
                raise self.too_large(key, size, limit)
            else:
                self._check_limit(key, member)
        offsets = [member.start if member else -1 for member in members]
        sizes = [member.stop - member.start if member else 0 for member in members]
        with self.file.open() as reader:
            extents = reader.read_extents(offsets, sizes, scratch)
            return [
                None if member is None or extent is None else self._unpacked(key, member, extent)
                for key, member, extent in zip(keys, members, extents, strict=True)
            ]

    def _confirm_absent(self, key: str) -> None:
        """Make sure that a missing chunk, which reads as fill values, is not a misspelt one.

        The directory has no checksum, but each local header repeats its member's name. Those of
        this name's length are compared, once. In a remote archive each takes a request, so there
        only the likeliest are.
        """
        wanted = (self.prefix + key).encode()
        if (spellings := self.spellings.get(length := len(wanted))) is None:
            return
        numbers = spellings.suspects(wanted, _SUSPECTS if self.requests else len(spellings.entries))
        if not (entries := [spellings.entries[number] for number in numbers]):
            return
        offsets = [min(start + _HEADER.size, self.file.size - length) for start, _ in entries]
        with self.file.open() as reader:
            found = reader.read_extents(offsets, [length] * len(entries), Scratch())
        for (_, name), data in zip(entries, found, strict=True):
            if data is None or _slashed(data.tobytes()) != name:
                raise FormatError(
                    f"{self.file.path} is damaged: the member that its directory calls {name!r} "
                    "has another name in its header"
                )
        spellings.is_confirmed[numbers] = True

    def _unpacked(self, key: str, member: Member, extent: Array) -> Array:
        data = extent[self._header_size(key, member, extent[: _HEADER.size].tobytes()) :]
        path, blocks = self.name(key), [data[: member.stored_size].data]
        contents = inflate(path, blocks, member.size + 1) if member.is_deflated else blocks
        parts = list(checked(path, contents, member.size, member.crc))
        return np.frombuffer(parts[0] if len(parts) == 1 else b"".join(parts), np.uint8)

    def _header_size(self, key: str, member: Member, header: bytes) -> int:
        signature, *lengths = _HEADER.unpack(header)
        size: int = _HEADER.size + sum(lengths)
        if signature != _LOCAL or member.start + size + member.stored_size > member.stop:
            raise FormatError(f"{self.name(key)} is damaged: its header does not fit the directory")
        return size

    def _check_limit(self, key: str, member: Member) -> None:
        if member.is_deflated and member.size > self.limit:
            raise over_limit(self.name(key), self.limit)

    def member(self, key: str) -> Inflated | Window:
        """Return a member for reading by range. A stored one's CRC is left to `verify`."""
        member = self.members[key]
        self._check_limit(key, member)
        with self.file.open() as reader:
            header = self._header_size(key, member, reader.read(member.start, _HEADER.size))
        stored = Window(self.name(key), self.file, member.start + header, member.stored_size)
        if member.is_deflated:
            return Inflated(stored.path, stored, member.size, member.crc)
        return stored

    def verify(self, key: str) -> None:
        if isinstance(file := self.member(key), Window):
            verify(file, self.members[key].crc, blocks_of(file))

    def open(self, key: str, edge: int) -> Opened | None:
        if key in self.members:
            return opened(self.member(key), edge)
        self._confirm_absent(key)
        return None


def verify(member: File, crc: int, contents: Iterable[bytes | memoryview]) -> None:
    """Raise `FormatError` unless all the `contents` of a member have its CRC."""
    deque(checked(member.path, contents, member.size, crc), maxlen=0)


def _slashed(name: bytes) -> bytes:
    """Some programs for Windows have backslashes in only one of the two copies of a name."""
    return name.replace(b"\\", b"/")


def _key(name: str, file: File) -> str:
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if name.startswith(("/", "\\")) or ".." in parts:
        raise FormatError(f"{file.path}: the name {name!r} leads outside the archive")
    return "/".join(parts)


def _member(entry: zipfile.ZipInfo, stops: Mapping[int, int], file: File) -> Member:
    start, is_deflated = entry.header_offset, entry.compress_type == zipfile.ZIP_DEFLATED
    where = f"{file.path}/{entry.filename}"
    if entry.flag_bits & _ENCRYPTED or not (
        is_deflated or entry.compress_type == zipfile.ZIP_STORED
    ):
        raise FormatError(
            f"{where} is encrypted, or compressed by another method than deflate; unpack it"
        )
    stop = min(stops[start], start + _LONGEST_HEADER + entry.compress_size, file.size)
    if start < 0 or start + _HEADER.size + entry.compress_size > stop:
        raise FormatError(f"{where} is damaged: it reaches into the next member, or past the end")
    if not is_deflated and entry.file_size != entry.compress_size:
        raise FormatError(f"{where} is damaged: it declares two sizes, but is not compressed")
    sizes = entry.compress_size, entry.file_size
    return Member(start, stop, *sizes, entry.CRC, is_deflated)
