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
from slabio.engine.overlap import claim
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.objects import BeyondEndError, NoRangesError, RemoteFile
from slabio.engine.storage.ranges import NETWORK, File
from slabio.engine.storage.stores import Opened, Store
from slabio.engine.storage.urls import Url, is_url, redacted, secrets_in
from slabio.errors import require
from slabio.geometry.index import Array
from slabio.parallel.scratch import Scratch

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
        if (client := _clients.get(identity)) is None:
            if len(_clients) >= _KEPT_CLIENTS:
                _clients.clear()
            client = _clients[identity] = self._connect()
        return client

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

    def put(self, key: str, data: Array) -> None:
        with activity.phase("writing", len(data)), self.asking(key) as (client, path):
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
