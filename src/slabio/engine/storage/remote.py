"""Stores on S3 and on web servers, through obstore.

Only a 404 means that an object is missing. obstore itself retries 5xx answers, time-outs and
dropped connections; whatever is left after that is an error.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from slabio.engine.storage.stores import BRIDGED_GAP, Opened, Store, read_ranges
from slabio.errors import FileChangedError, require
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch

_KEPT_CLIENTS = 16
_clients: dict[str, Any] = {}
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


@dataclass(frozen=True)
class Remote(Store):
    origin: str
    """The scheme with the bucket or host."""
    prefix: str
    options: Mapping[str, Any] = field(repr=False)
    """For ``obstore.store.from_url``."""

    requests = 32

    @classmethod
    def at(cls, url: str, options: Mapping[str, Any] | None) -> Remote:
        match = re.fullmatch(r"((s3|https?)://[^/?#]+)/*(.*?)/*", url)
        if match is None:
            raise ValueError(f"{url} is not an s3://, https:// or http:// URL")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"{url}: storage_options must be a dict, not {type(options).__name__}")
        is_web = match[2] != "s3"
        if is_web and re.search("[?#]", match[3]):
            raise ValueError(f"{url}: a store's URL can have neither a query nor a fragment")
        require("obstore", "remote")
        return cls(match[1], unquote(match[3]) if is_web else match[3], dict(options or {}))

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
        check_process(self.name(""))
        settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        identity = repr((self.origin, self.options, settings))
        if (client := _clients.get(identity)) is None:
            if len(_clients) >= _KEPT_CLIENTS:
                _clients.clear()
            client = _clients[identity] = self._connect()
        return client

    def _connect(self) -> Any:
        from obstore.store import HTTPStore, S3Store

        options = dict(self.options)
        client_options = dict(options.pop("client_options", None) or {})
        if any(str(url).startswith("http://") for url in (self.origin, options.get("endpoint"))):
            client_options.setdefault("allow_http", True)
        kind: Any = HTTPStore if self.is_web else S3Store
        try:
            return kind.from_url(self.origin, client_options=client_options or None, **options)
        except Exception as error:
            raise ValueError(f"{self.name('')}: bad storage_options: {_gist(error)}") from None

    @contextmanager
    def asking(self, key: str) -> Iterator[tuple[Any, str]]:
        """The client and the object's path there. obstore's errors become built-in ones."""
        from obstore import exceptions

        try:
            yield self.client, self._path(key)
        except (FileNotFoundError, exceptions.NotFoundError):
            raise FileNotFoundError(errno.ENOENT, f"{self.name(key)} is not found") from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            raise PermissionError(errno.EACCES, f"{self.name(key)}: {_gist(error)}") from None
        except exceptions.BaseError as error:
            # A listing reports a refusal as a general error.
            code = errno.EACCES if re.search(r"\b40[13] [A-Z]", _gist(error)) else errno.EIO
            raise OSError(code, f"{self.name(key)}: {_gist(error)}") from None

    def fetch(self, keys: Sequence[str], limit: int, scratch: Scratch) -> Iterator[Array | None]:
        for key in keys:
            data = None
            with suppress(FileNotFoundError), self.asking(key) as (client, path):
                answer = client.get(path)
                if (size := answer.meta["size"]) > limit:
                    raise self.too_large(key, size, limit)
                data = np.frombuffer(answer.bytes(), np.uint8)
            yield data

    def open(self, key: str, edge: int) -> Opened | None:
        with suppress(FileNotFoundError):
            return _RemoteObject(self, key, edge)
        return None

    def put(self, key: str, data: Array) -> None:
        with self.asking(key) as (client, path):
            client.put(path, data.tobytes())

    def remove(self, key: str) -> None:
        self.remove_all([key])

    def remove_all(self, keys: Sequence[str]) -> None:
        if keys:
            with self.asking(keys[0]) as (client, _):
                client.delete([self._path(key) for key in keys])

    def copy(self, source: str, target: str) -> None:
        """On the server's side."""
        with self.asking(target) as (client, path):
            client.copy(self._path(source), path)

    def children(self, key: str) -> list[str]:
        with self.asking(key) as (client, path):
            found = client.list_with_delimiter(path or None)["common_prefixes"]
        return sorted(name.rstrip("/").rpartition("/")[2] for name in found)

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


def _gist(error: Exception) -> str:
    """obstore adds a dump of its inner state to the message."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:600]


class _RemoteObject:
    def __init__(self, store: Remote, key: str, edge: int) -> None:
        self._store, self._key = store, key
        self._whole: Array | None = None
        wanted = {"suffix": -edge} if edge < 0 else (0, edge)
        try:
            with store.asking(key) as (client, path):
                answer = client.get(path, options={"range": wanted})
                self.size, self._tag = answer.meta["size"], answer.meta["e_tag"]
                self.edge: Array = np.frombuffer(answer.bytes(), np.uint8)
        except OSError as error:
            # Some web servers ignore ranges, and none can give a range of an empty object.
            if not re.search("Range request not supported|non-partial|416 Range", str(error)):
                raise
            with store.asking(key) as (client, path):
                whole = self._whole = np.frombuffer(client.get(path).bytes(), np.uint8)
            self.size, self.edge = len(whole), whole[edge:] if edge < 0 else whole[:edge]

    def read(
        self, offsets: Sequence[int], sizes: Sequence[int], scratch: Scratch
    ) -> list[Array | None]:
        return read_ranges(self._get, offsets, sizes, self._store.name(self._key))

    def _get(self, ranges: Sequence[tuple[int, int]]) -> list[Array | None]:
        if self._whole is not None:
            return [self._whole[start:stop] for start, stop in ranges]
        with self._store.asking(self._key) as (client, path):
            if len(ranges) == 1:
                answer = client.get(path, options={"range": ranges[0]})
                meta, parts = answer.meta, [answer.bytes()]
            else:
                starts, ends = zip(*ranges, strict=True)
                parts = client.get_ranges(path, starts=starts, ends=ends, coalesce=BRIDGED_GAP)
                meta = client.head(path)
        if (meta["size"], meta["e_tag"]) != (self.size, self._tag):
            raise FileChangedError(f"{self._store.name(self._key)} changed while it was read")
        return [np.frombuffer(part, np.uint8) for part in parts]

    def close(self) -> None:
        self._whole = None
