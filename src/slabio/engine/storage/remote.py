"""Stores on S3, Google Cloud Storage, Azure and web servers, through obstore.

Only a 404 means that an object is missing. obstore itself retries 5xx answers, time-outs and
dropped connections; whatever is left after that is an error.
"""

from __future__ import annotations

import base64
import errno
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from slabio import activity
from slabio.engine.overlap import claim, overlap_requests, overlapped_map, share_of
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.inflated import spooled, spools
from slabio.engine.storage.ranges import NETWORK, Access, File, RequestReader, cut_short, joined
from slabio.engine.storage.stores import Opened, Store
from slabio.engine.storage.urls import Url, is_url, redacted, secrets_in
from slabio.errors import FileChangedError, require
from slabio.geometry.index import Array
from slabio.lru import LRU
from slabio.parallel.scratch import Scratch

BLOCK = 8 * 1024
CAPACITY = 32 * 2**20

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


UNKNOWN_SIZE = 2**62
LARGEST_WITHOUT_RANGES = 2**30
"""From a server that ignores ranges, an object of up to this size is copied to a temporary file."""
_HEAD = 128 * 1024
_LEAST_AHEAD = 32 * 1024
_MOST_AHEAD = 4 * 2**20
_UNCACHED = 256 * 1024
"""A read of this size is one of values. Keeping it would only push metadata out of the cache."""
_REQUESTS = NETWORK.requests or 1


class NoRangesError(OSError):
    """The server answered a request for a range with the whole object."""


class BeyondEndError(OSError):
    """A range starts past the end of the object."""


def version_of(meta: Mapping[str, Any]) -> str:
    """Return an object's ETag, or its time of modification if the server gives none."""
    return str(meta["e_tag"] or meta["last_modified"].isoformat())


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
        if edge < 0 and not store.has_suffix_ranges:
            file._ask_for_version()
            size = file._first[0][0]
            data = file.get(max(size + edge, 0), size) if size else np.empty(0, np.uint8)
        else:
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
            if self.token not in spools:
                with suppress(NoRangesError):
                    return self._get_range(start, stop)
            spool = spooled(self.token, self._download)
            start, stop = (max(spool.size + start, 0), spool.size) if start < 0 else (start, stop)
            with spool.open(self.path) as reader:
                data = reader.read(start, max(min(stop, spool.size) - start, 0))
            return np.frombuffer(data, np.uint8)
        except FileNotFoundError:
            if self.version is None and not self._first:
                raise
            raise FileChangedError(f"{self.path} has been removed since it was opened") from None

    def _download(self) -> Iterator[bytes]:
        with self.store.asking(self.key) as (client, path):
            answer = client.get(path)
            self.accept(answer.meta)
            if (size := answer.meta["size"]) > LARGEST_WITHOUT_RANGES:
                raise OSError(
                    errno.EFBIG,
                    f"{self.path} has {size:,} bytes, and its server ignores requests for ranges; "
                    f"that works up to {LARGEST_WITHOUT_RANGES:,} bytes, so download the file",
                )
            yield from answer.stream(2**20)

    def _get_range(self, start: int, stop: int) -> Array:
        wanted = {"suffix": -start} if start < 0 else (start, stop)
        try:
            with activity.phase("reading"), self.store.asking(self.key) as (client, path):
                answer = client.get(path, options={"range": wanted})
                self.accept(answer.meta)
                data, (first, last) = np.frombuffer(answer.bytes(), np.uint8), answer.range
        except BeyondEndError:
            self._ask_for_version()
            if max(start, 0) < self._first[0][0]:
                raise
            return np.empty(0, np.uint8)
        activity.count("reading", len(data))
        if len(data) != last - first:
            raise OSError(
                errno.EIO, f"{self.path}: the server sent {len(data)} of {last - first} bytes"
            )
        return data

    def _ask_for_version(self) -> None:
        with self.store.asking(self.key) as (client, path):
            self.accept(client.head(path))

    def accept(self, meta: Mapping[str, Any]) -> None:
        """Raise `FileChangedError` unless an answer is about this version."""
        found = size, version = meta["size"], version_of(meta)
        if not self._first:
            self._first.append(found)
        is_expected = self.size in (size, UNKNOWN_SIZE) and self.version in (version, None)
        if not is_expected or found != self._first[0]:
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
        return self.peek(offset, size) or self._range_exactly(offset, size)

    def _range_exactly(self, offset: int, size: int) -> bytes:
        (data,) = self.read_extents([offset], [size], Scratch())
        assert data is not None
        return data.tobytes()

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


_STORES = {
    "s3": "S3Store",
    "gs": "GCSStore",
    "az": "AzureStore",
    "http": "HTTPStore",
    "https": "HTTPStore",
}
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_", "MSI_")
"""How the names of obstore's environment variables start."""
_RANGE_ERRORS = (
    ("Range request not supported", NoRangesError),
    ("non-partial", NoRangesError),
    ("416 Range", BeyondEndError),
)
_clients = LRU[str, Any](16)
"""A client keeps its connections and credentials, so it is worth reusing."""
_first_user: list[int] = []


def check_process(name: str) -> None:
    """obstore's threads start at its first request, and a forked child would wait for them."""
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user[0] != os.getpid():
        raise RuntimeError(
            f"{name}: obstore cannot be used in a process that was forked after its first use; "
            'start workers with "spawn" or "forkserver"'
        )


def _settings() -> list[tuple[str, str]]:
    return sorted((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))


@dataclass(frozen=True)
class Remote(Store):
    origin: str
    """The scheme with the bucket or host."""
    prefix: str
    options: Mapping[str, Any] = field(repr=False, hash=False)
    """For ``from_url`` of obstore's store."""
    user: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    """A web server's, such as a signature. It is sent with every request."""

    access = NETWORK

    @classmethod
    def at(cls, url: str, options: Mapping[str, Any] | None) -> Remote:
        url = Url.of(url)
        match = re.fullmatch(r"((s3|gs|az|https?)://[^/?#]+)/*(.*?)/*", url, re.DOTALL)
        if match is None:
            raise ValueError(f"{url} is not an s3://, gs://, az://, https:// or http:// URL")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"{url}: storage_options must be a dict, not {type(options).__name__}")
        is_web = match[2].startswith("http")
        if url.user and not is_web:
            raise ValueError(f"{url}: credentials belong in storage_options, not in the URL")
        require("obstore", "remote")
        prefix = unquote(match[3]) if is_web else match[3]
        return cls(match[1], prefix, dict(options or {}), url.user, url.query)

    @property
    def has_suffix_ranges(self) -> bool:
        """Whether the end of an object can be asked for without knowing its size."""
        return not self.origin.startswith("az:")

    @property
    def is_web(self) -> bool:
        """A web server can be neither listed nor written."""
        return self.origin.startswith("http")

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return not self.is_web

    def _path(self, key: str) -> str:
        return f"{self.prefix}/{key}".strip("/")

    def name(self, key: str) -> str:
        path = self._path(key)
        return f"{self.origin}/{quote(path) if self.is_web else path}".rstrip("/")

    @property
    def client(self) -> Any:
        check_process(self.origin)
        return self._client

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @cached_property
    def _client(self) -> Any:
        identity = repr((self.origin, self.user, self.query, self.options, _settings()))
        return _clients.get_or_make(identity, self._connect)

    def _connect(self) -> Any:
        import obstore.store

        options = dict(self.options)
        client_options = dict(options.pop("client_options", None) or {})
        addresses = self.origin, options.get("endpoint"), options.get("base_url")
        if any(str(url).startswith("http://") for url in addresses):
            client_options.setdefault("allow_http", True)
        if self.user:
            name, _, password = map(unquote, self.user.partition(":"))
            login = base64.b64encode(f"{name}:{password}".encode()).decode()
            headers = client_options.get("default_headers") or {}
            client_options["default_headers"] = {"Authorization": f"Basic {login}", **headers}
        kind = getattr(obstore.store, _STORES[self.origin.partition(":")[0]])
        url = f"{self.origin}?{self.query}" if self.query else self.origin
        try:
            return kind.from_url(url, client_options=client_options or None, **options)
        except Exception as error:
            raise ValueError(f"{self.name('')}: bad storage_options: {self._gist(error)}") from None

    @contextmanager
    def asking(self, key: str) -> Iterator[tuple[Any, str]]:
        """The client and the object's path there. obstore's errors become built-in ones."""
        from obstore import exceptions

        client = self.client
        try:
            yield client, self._path(key)
        except (FileNotFoundError, exceptions.NotFoundError):
            raise FileNotFoundError(errno.ENOENT, f"{self.name(key)} is not found") from None
        except exceptions.BaseError as error:
            gist, refusals = self._gist(error), ("PermissionDeniedError", "UnauthenticatedError")
            # A listing reports a refusal as a general error.
            is_refused = type(error).__name__ in refusals or re.search(r"\b40[13] [A-Z]", gist)
            kind = next((kind for text, kind in _RANGE_ERRORS if text in gist), OSError)
            code = errno.EACCES if is_refused else errno.EIO
            raise kind(code, f"{self.name(key)}: {gist}") from None

    def _gist(self, error: Exception) -> str:
        """Return obstore's message without credentials.

        obstore adds a dump of its inner state, and the body of the answer, where servers quote the
        request's key and signature. Of the body, only the error's code is kept.
        """
        text = str(error).partition("\n\nDebug source")[0]
        if answer := re.search(r"(?s)(status code: \d+[^:]*):(.*)", text):
            code = re.search(r"<Code>(\w+)</Code>", answer[2])
            text = text[: answer.end(1)] + (f" ({code[1]})" if code else "")
        secrets = [*secrets_in(self.options), *secrets_in(dict(_settings())), self.user, self.query]
        return " ".join(redacted(text, secrets).split())[:600]

    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> Iterator[Array | None]:
        for key in keys:
            data = None
            with suppress(FileNotFoundError), self.asking(key) as (client, path):
                with activity.phase("reading"):
                    answer = client.get(path)
                if (size := answer.meta["size"]) > limit:
                    raise self.too_large(key, size, limit)
                claim(size)
                with activity.phase("reading", size):
                    data = np.frombuffer(answer.bytes(), np.uint8)
            yield data

    def open(self, key: str, edge: int) -> Opened | None:
        with suppress(FileNotFoundError):
            file, data = RemoteFile.with_edge(self, key, edge)
            return Opened(file.open(), file.size, data)
        return None

    def has(self, key: str) -> bool:
        with suppress(FileNotFoundError), self.asking(key) as (client, path):
            return client.head(path) is not None
        return False

    def put(self, key: str, data: Array) -> None:
        with activity.phase("writing", len(data)), self.asking(key) as (client, path):
            client.put(path, data.tobytes())

    def remove(self, key: str) -> None:
        self.remove_all([key])

    def remove_all(self, keys: Sequence[str]) -> None:
        """Remove objects, many with each request where the server can do that."""
        try:
            if keys:
                with self.asking(keys[0]) as (client, _):
                    client.delete([self._path(key) for key in keys])
        except FileNotFoundError:
            # Azure and GCS answer 404 for a missing key, at which obstore gives up the rest.
            overlapped_map(self.remove, keys if len(keys) > 1 else (), _REQUESTS)

    def copy(self, source: str, target: str) -> None:
        """On the server's side."""
        with self.asking(target) as (client, path):
            client.copy(self._path(source), path)

    def children(self, key: str) -> list[str]:
        with self.asking(key) as (client, path):
            found = client.list_with_delimiter(path or None)["common_prefixes"]
        return sorted(name.rstrip("/").rpartition("/")[2] for name in found)

    def entries(self, key: str) -> list[str]:
        """The names of the objects and folders directly under `key`."""
        with self.asking(key) as (client, path):
            found = client.list_with_delimiter(path or None)
        paths = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
        return sorted({name.rstrip("/").rpartition("/")[2] for name in paths if name != path})

    def objects(self, key: str) -> Iterator[tuple[str, int]]:
        """The keys and sizes of all objects under `key`, without its own folder marker."""
        with self.asking(key) as (client, path):
            for page in client.list(path or None, chunk_size=1000):
                for entry in page:
                    # obstore lists the marker "a/b/" under the name "a/b".
                    if entry["path"] != path:
                        yield entry["path"].removeprefix(self.prefix).lstrip("/"), entry["size"]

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
