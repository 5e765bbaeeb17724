"""Objects in a bucket or on a web server: as a `Store`, and each as a `File`.

Only a 404 means that an object is missing. Every answer tells the object's size and ETag, and is
refused unless they are those of the first answer. So a read never mixes two versions, and costs no
request to make sure of that.
"""

from __future__ import annotations

import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import numpy as np

from slabio import activity
from slabio.engine.overlap import claim, overlap_requests, overlapped_map, share_of
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.inflated import spooled, spools
from slabio.engine.storage.ranges import (
    NETWORK,
    Access,
    File,
    Reply,
    RequestReader,
    cut_short,
    joined,
)
from slabio.engine.storage.stores import Opened, Store
from slabio.engine.storage.urls import Url, is_url
from slabio.errors import FileChangedError, require
from slabio.geometry.index import Array
from slabio.lru import LRU
from slabio.parallel.scratch import Scratch
from slabio.structs import dataclass, replace

if TYPE_CHECKING:
    from slabio.engine.storage.buckets import BucketClient
    from slabio.engine.storage.web import WebClient

T = TypeVar("T")

BLOCK = 8 * 1024
CAPACITY = 32 * 2**20
UNKNOWN_SIZE = 2**62
LARGEST_WITHOUT_RANGES = 2**30
"""From a server that ignores ranges or encodes its replies, this much is copied to a spool."""
_HEAD = 128 * 1024
_LEAST_AHEAD = 32 * 1024
_MOST_AHEAD = 4 * 2**20
_UNCACHED = 256 * 1024
"""A read of this size is one of values. Keeping it would only push metadata out of the cache."""
_REQUESTS = NETWORK.requests or 1
_UNESCAPED = "/%:@!$&'()*+,;="
"""What the path of a web URL may hold as it is."""

_blocks = LRU[tuple[str, int], bytes](CAPACITY // BLOCK)
"""The metadata of remote files, by the token of the file and the number of the block."""


def keep(token: str, start: int, data: Array) -> None:
    """Keep bytes of the file `token`. They start at a block, and end with one or with the file."""
    starts = range(0, len(data), BLOCK)
    _blocks.update(
        ((token, (start + at) // BLOCK), data[at : at + BLOCK].tobytes()) for at in starts
    )


def find(token: str, start: int, stop: int) -> bytes | None:
    """Return a range of a file, if all of it is kept."""
    parts = []
    for number in range(start // BLOCK, -(-stop // BLOCK)):
        if (block := _blocks.get((token, number))) is None:
            return None
        parts.append(block)
    data = b"".join(parts)[start % BLOCK :][: stop - start]
    return data if len(data) == stop - start else None


def missing(token: str, start: int, stop: int) -> list[int]:
    """Return the offsets of the blocks of a range that are not kept."""
    numbers = range(start // BLOCK, -(-stop // BLOCK))
    return [number * BLOCK for number in numbers if (token, number) not in _blocks]


def _strong(version: str) -> str:
    """Return an ETag without the marks that caches and Apache add when they compress a reply."""
    return re.sub(r'^W/|-(gzip|br|zstd)(?="$)', "", version)


def _up_to(limit: int, reply: Reply, error: Callable[[int], Exception]) -> Iterator[bytes]:
    """Yield a reply's body, but raise the `error` for a size as soon as it is beyond `limit`."""
    if (reply.size or 0) > limit:
        raise error(reply.size or 0)
    size = 0
    for block in reply.blocks:
        if (size := size + len(block)) > limit:
            raise error(size)
        yield block


def _array(blocks: Iterable[bytes]) -> Array:
    parts = list(blocks)
    data = np.frombuffer(parts[0] if len(parts) == 1 else b"".join(parts), np.uint8)
    activity.count("reading", len(data))
    return data


@dataclass(frozen=True)
class RemoteFile:
    """One version of an object. Without a size and a version, it is that of the first answer."""

    store: Remote
    key: str
    size: int = UNKNOWN_SIZE
    version: str | None = None
    token: str = field(default_factory=lambda: os.urandom(12).hex(), compare=False, repr=False)
    """Names its blocks in the cache. Each opening has its own, since some servers give no ETag."""
    _first: list[tuple[int, str]] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def of(cls, store: Remote, key: str) -> RemoteFile:
        """Return the object as it is now. The same request brings its first bytes to the cache."""
        file, head = cls.with_edge(store, key, _HEAD)
        keep(file.token, 0, head)
        return file

    @classmethod
    def with_edge(cls, store: Remote, key: str, edge: int) -> tuple[RemoteFile, Array]:
        """Return the object with its first `edge` bytes, or its last if `edge` is negative."""
        file = cls(store, key)
        data = file.get(min(edge, 0), max(edge, 0))
        return cls(store, key, *file._first[0], file.token), data

    @property
    def path(self) -> str:
        return self.store.name(self.key)

    @property
    def access(self) -> Access:
        return NETWORK

    def check(self) -> None:
        """Every answer is checked as it arrives."""

    def open(self) -> RemoteReader:
        return RemoteReader(self)

    def get(self, start: int, stop: int) -> Array:
        """Request a range, cut short by the end. A negative `start` asks for the last bytes."""
        try:
            if (found := spools.get(self.token)) is None:
                with activity.phase("reading"):
                    found = self.store.get(self.key, (start, stop), partial(self._take, start))
        except FileNotFoundError:
            if self.version is None and not self._first:
                raise
            raise FileChangedError(f"{self.path} has been removed since it was opened") from None
        if isinstance(found, np.ndarray):
            return found
        start, stop = (max(found.size + start, 0), found.size) if start < 0 else (start, stop)
        with found.open(self.path) as reader:
            return np.frombuffer(
                reader.read(start, max(min(stop, found.size) - start, 0)), np.uint8
            )

    def _take(self, start: int, reply: Reply) -> Any:
        """Return the range in a reply, or a `Spool` if the server sends the whole object."""
        if reply.size is not None:
            self._accept(reply.size, reply.version)
            if reply.is_range or reply.size <= max(start, 0):
                return _array(reply.blocks if reply.is_range else ())
        return spooled(self.token, partial(self._whole, reply))

    def _whole(self, reply: Reply) -> Iterator[bytes]:
        def too_large(_: int) -> OSError:
            return OSError(
                errno.EFBIG,
                f"the server of {self.path} ignores requests for ranges; that works up to "
                f"{LARGEST_WITHOUT_RANGES:,} bytes, so download the file",
            )

        size = 0
        for block in _up_to(LARGEST_WITHOUT_RANGES, reply, too_large):
            size += len(block)
            yield block
        self._accept(size, reply.version)

    def _accept(self, size: int, version: str) -> None:
        """Raise `FileChangedError` unless an answer is about this version of the object."""
        if not self._first:
            self._first.append((size, version))
        for known_size, known in (self._first[0], (self.size, self.version or version)):
            if known_size not in (size, UNKNOWN_SIZE) or _strong(str(known)) != _strong(version):
                raise FileChangedError(f"{self.path} changed while it was read; open it again")


class RemoteReader(RequestReader):
    """Metadata comes through the block cache. Values do so only if they happen to be there."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, self.path = file, file.path
        self._ahead, self._fetched_to = _HEAD, _HEAD

    def request(self, ranges: Sequence[tuple[int, int]]) -> list[Array]:
        claim(sum(stop - start for start, stop in ranges))
        return overlapped_map(lambda ends: self._range(*ends), ranges, _REQUESTS)

    def _range(self, start: int, stop: int) -> Array:
        if (kept := find(self.file.token, start, stop)) is not None:
            return np.frombuffer(kept, np.uint8)
        if stop - start <= 2 * NETWORK.request_bytes:
            return self.file.get(start, stop)
        self._read_in_parts(data := np.empty(stop - start, np.uint8), start)
        return data

    def _read_in_parts(self, buffer: Array, offset: int) -> None:
        def fetch(at: int) -> None:
            part = buffer[at : at + step]
            part[:] = self._exactly(offset + at, offset + at + len(part))

        step = NETWORK.request_bytes
        overlap_requests(fetch, list(range(0, len(buffer), step)), min(share_of(_REQUESTS), 8))

    def _exactly(self, start: int, stop: int) -> Array:
        if len(data := self.file.get(start, stop)) != stop - start:
            raise cut_short(self.path, start, stop - start, start + len(data))
        return data

    def peek(self, offset: int, size: int) -> bytes | None:
        return find(self.file.token, offset, offset + size)

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.file.size:
            raise cut_short(self.path, offset, size, self.file.size)
        if (kept := self.peek(offset, size) if size else b"") is not None:
            return kept
        if size < _UNCACHED and self.file.size != UNKNOWN_SIZE:
            # A reader that goes on where the last request ended gets ever more at a time.
            goes_on = offset - _LEAST_AHEAD <= self._fetched_to <= offset + size
            self._ahead = min(2 * self._ahead, _MOST_AHEAD) if goes_on else _LEAST_AHEAD
            self._fetched_to = -(-(offset + size + self._ahead) // BLOCK) * BLOCK
            self.prefetch([(offset, size + self._ahead)])
        return self.peek(offset, size) or super().read(offset, size)

    def prefetch(self, extents: Sequence[tuple[int, int]]) -> None:
        def fetch(group: tuple[int, int, list[int]]) -> None:
            keep(token, group[0], self._exactly(group[0], min(group[1], size)))

        token, size = self.file.token, self.file.size
        starts = {
            at for offset, n in extents for at in missing(token, offset, min(offset + n, size))
        }
        wanted = sorted(starts)[: CAPACITY // BLOCK // 2]
        groups = joined(wanted, [BLOCK] * len(wanted), BLOCK, 2**20)
        overlap_requests(fetch, groups, _REQUESTS)


_SETTING = re.compile("^(AWS|GOOGLE|AZURE|SERVICE|IDENTITY|MSI|SSL)_|^NETRC$|_(proxy|PROXY)$")
"""The names of the environment variables that a client depends on."""
_clients = LRU[str, Any](16)
"""A client keeps its connections, credentials and cookies, so it is worth reusing."""


@dataclass(frozen=True)
class Remote(Store):
    origin: str
    """The scheme with the bucket or host."""
    prefix: str
    """The path from there. A web server's is kept as it was given, escapes included."""
    options: Mapping[str, Any] = field(repr=False)
    user: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    """A web server's, such as a signature. It is sent with every request."""

    access = NETWORK

    def __hash__(self) -> int:
        return hash((self.origin, self.prefix))

    @classmethod
    def at(cls, url: str, options: Mapping[str, Any] | None) -> Remote:
        url = Url.of(url)
        match = re.fullmatch(r"((s3|gs|az|https?)://[^/?#]+)/?(.*)", url, re.DOTALL)
        if match is None:
            raise ValueError(f"{url} is not an s3://, gs://, az://, https:// or http:// URL")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"{url}: storage_options must be a dict, not {type(options).__name__}")
        is_web = match[2].startswith("http")
        if url.user and not is_web:
            raise ValueError(f"{url}: credentials belong in storage_options, not in the URL")
        prefix = quote(match[3], _UNESCAPED) if is_web else match[3].strip("/")
        return cls(match[1], prefix, dict(options or {}), url.user, url.query)

    @property
    def is_web(self) -> bool:
        """A web server can be neither listed nor written."""
        return self.origin.startswith("http")

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return not self.is_web

    def _path(self, key: str) -> str:
        return (
            posixpath.join(self.prefix, quote(key) if self.is_web else key) if key else self.prefix
        )

    def name(self, key: str) -> str:
        return f"{self.origin}/{self._path(key)}".rstrip("/")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @property
    def client(self) -> WebClient | BucketClient:
        """This process's own, since a forked child must not use its parent's connections."""
        process, client = vars(self).get("_client", (0, None))
        if process != os.getpid():
            settings = sorted(item for item in os.environ.items() if _SETTING.search(item[0]))
            key = repr((os.getpid(), self.origin, self.user, self.query, self.options, settings))
            client = _clients.get_or_make(key, self._connect)
            vars(self)["_client"] = os.getpid(), client
        return client  # type: ignore[no-any-return]

    @property
    def _bucket(self) -> BucketClient:
        return self.client  # type: ignore[return-value]

    def _connect(self) -> WebClient | BucketClient:
        try:
            if self.is_web:
                require("urllib3", "remote")
                from slabio.engine.storage.web import WebClient

                return WebClient(self.origin, self.options, self.user, self.query)
            from slabio.engine.storage.buckets import BucketClient

            return BucketClient(self.origin, self.options)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.name('')}: bad storage_options: {error}") from None

    def get(self, key: str, wanted: tuple[int, int] | None, use: Callable[[Reply], T]) -> T:
        """Request an object or a range of it, and return what `use` makes of the reply."""
        return self.client.get(self._path(key), wanted, use)

    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> Iterator[Array | None]:
        def take(key: str, reply: Reply) -> Array:
            claim(min(reply.size or NETWORK.request_bytes, limit))
            return _array(_up_to(limit, reply, lambda size: self.too_large(key, size, limit)))

        for key in keys:
            data = None
            with suppress(FileNotFoundError), activity.phase("reading"):
                data = self.get(key, None, partial(take, key))
            yield data

    def open(self, key: str, edge: int) -> Opened | None:
        with suppress(FileNotFoundError):
            file, data = RemoteFile.with_edge(self, key, edge)
            return Opened(file.open(), file.size, data)
        return None

    def has(self, key: str) -> bool:
        return self._bucket.has(self._path(key))

    def put(self, key: str, data: Array) -> None:
        with activity.phase("writing", len(data)):
            self._bucket.put(self._path(key), data.tobytes())

    def remove(self, key: str) -> None:
        self.remove_all([key])

    def remove_all(self, keys: Sequence[str]) -> None:
        if keys:
            self._bucket.remove(list(map(self._path, keys)))

    def copy(self, source: str, target: str) -> None:
        """Have the server copy an object."""
        self._bucket.copy(self._path(source), self._path(target))

    def children(self, key: str) -> list[str]:
        return self.entries(key, objects=False)

    def entries(self, key: str, *, objects: bool = True) -> list[str]:
        """Return the names of the folders, and of the objects, directly under `key`."""
        found = self._bucket.listing(self._path(key), deep=False)
        return sorted({path.rpartition("/")[2] for path, size in found if objects or size is None})

    def objects(self, key: str) -> Iterator[tuple[str, int | None]]:
        """Yield the keys and sizes of all objects under `key`."""
        for path, size in self._bucket.listing(self._path(key), deep=True):
            yield path.removeprefix(self.prefix).lstrip("/"), size

    def within(self, key: str) -> Remote:
        return replace(self, prefix=self._path(key))

    def parent(self) -> tuple[Store, str] | None:
        above, _, name = self.prefix.rpartition("/")
        return (replace(self, prefix=above), name) if name else None


def file_at(path: str, options: Mapping[str, Any] | None) -> File:
    """Return the current version of a local file, a URL's object, or a caller's open file."""
    if isinstance(path, OpenFileName):
        return path.file
    return RemoteFile.of(Remote.at(path, options), "") if is_url(path) else FileRef.of(path)
