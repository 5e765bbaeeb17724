"""Requests to S3, Google Cloud Storage and Azure, through obstore.

obstore itself retries 5xx answers, time-outs and dropped connections; whatever is left after that
is an error. boto3, where it is installed, supplies the profiles in ``~/.aws``.
"""

from __future__ import annotations

import asyncio
import errno
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

from slabio.engine.overlap import overlapped_map
from slabio.engine.storage.ranges import NETWORK, Reply
from slabio.engine.storage.urls import redacted, secrets_in
from slabio.errors import require

T = TypeVar("T")

_STORES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_", "MSI_")
"""How the names of obstore's environment variables start."""
_FSSPEC = {
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "client_kwargs": "endpoint and region, each as an option of its own",
    "config_kwargs": "client_options and retry_config",
    "requester_pays": "request_payer",
}
"""fsspec's names of options, and obstore's."""
_ODD = re.compile(r"/\.{0,2}/|[\x00-\x1f\x7f]")
_AT_ONCE = 256 * 2**20
_PROBE_SECONDS = 10
_first_user: list[int] = []


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_SETTINGS)}


def check_process(name: str) -> None:
    """Raise in a forked child of a process that has used obstore, where a request would hang.

    obstore starts its threads once, and a fork does not copy them. Whether other code has started
    them cannot be asked, so they are given a task in memory, to see if one takes it.
    """
    if not _first_user:
        is_alive = "obstore" not in sys.modules
        with ThreadPoolExecutor(1) as beside:  # This thread may be running an event loop.
            is_alive = is_alive or beside.submit(asyncio.run, _has_threads()).result()
        _first_user.append(os.getpid() if is_alive else 0)
    if _first_user[0] != os.getpid():
        raise RuntimeError(
            f"{name}: obstore cannot be used in a process that was forked after its first use; "
            'start workers with "spawn" or "forkserver"'
        )


async def _has_threads() -> bool:
    from obstore.store import MemoryStore

    with suppress(TimeoutError):
        await asyncio.wait_for(MemoryStore().put_async("probe", b""), _PROBE_SECONDS)
        return True
    return False


class _RangeError(OSError):
    """The server ignores ranges, or the range starts past the end of the object."""


class _OddKeyError(OSError):
    """A listing has a key that obstore cannot represent, such as one with two slashes in a row."""


class BucketClient:
    """The connections and credentials for one bucket. Threads share it."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        check_process(origin)
        stores, options = require("obstore.store", "remote"), dict(options)
        self._origin, self._scheme = origin, origin.partition(":")[0]
        self._secrets = [*secrets_in(options), *secrets_in(environment())]
        if foreign := [f"for {k}, {_FSSPEC[k]}" for k in options if k in _FSSPEC]:
            raise ValueError(f"they are obstore's and not fsspec's; write, {'; '.join(foreign)}")
        given = {**environment(), **(options.get("config") or {}), **options}
        self._settings = {key.lower().removeprefix("aws_"): value for key, value in given.items()}
        self._profile = self._choose_profile(options) if self._scheme == "s3" else None
        if self._profile is not None:
            options = {**self._from_profile(), **options}
            self._secrets += secrets_in(options)
        client = dict(options.pop("client_options", None) or {})
        addresses = [
            v for k, v in (given | options).items() if re.search("(?i)endpoint|base_url", k)
        ]
        if any(str(address).startswith("http://") for address in addresses):
            client.setdefault("allow_http", True)
        if "timeout" not in client and "timeout" not in self._settings:
            # obstore's limit of 30 seconds is for a whole transfer, however steady it is.
            client = {"timeout": "1day", "read_timeout": "30s", **client}
        try:
            kind = getattr(stores, _STORES[self._scheme])
            self._store = kind.from_url(origin, client_options=client, **options)
        except Exception as error:
            raise ValueError(self._gist(error)) from None

    def _setting(self, *names: str) -> Any:
        return next(filter(None, map(self._settings.get, names)), None)

    @property
    def _is_anonymous(self) -> bool:
        return str(self._setting("skip_signature")).lower() in ("true", "1", "on", "yes", "y")

    def _choose_profile(self, options: dict[str, Any]) -> str | None:
        """Return the profile to take credentials from, as AWS's own tools would choose it."""
        if (named := options.pop("profile", None)) is not None:
            return str(named)
        others = ("access_key_id", "credential_provider", "web_identity_token_file")
        if self._is_anonymous or self._setting(*others) or not importlib.util.find_spec("boto3"):
            return None
        keys = os.path.expanduser(self._setting("shared_credentials_file") or "~/.aws/credentials")
        with suppress(OSError), open(keys) as file:
            if "[default]" in file.read():
                return self._setting("profile") or "default"
        return self._setting("profile") or None

    @cached_property
    def _boto(self) -> tuple[Any, Any]:
        """boto3's session and client for the same bucket and credentials."""
        boto3, botocore = (require(name, "aws") for name in ("boto3", "botocore.config"))
        keys = {
            f"aws_{name}": self._setting(name)
            for name in ("access_key_id", "secret_access_key", "session_token")
            if self._profile is None
        }
        region = self._setting("region", "default_region")
        session = boto3.Session(profile_name=self._profile, region_name=region, **keys)
        unsigned = sys.modules["botocore"].UNSIGNED if self._is_anonymous else None
        endpoint = self._setting("endpoint", "endpoint_url_s3", "endpoint_url")
        config = botocore.Config(signature_version=unsigned)
        return session, session.client("s3", endpoint_url=endpoint, config=config)

    def _from_profile(self) -> dict[str, Any]:
        """Return obstore's options for the profile: its credentials, region and endpoint."""
        try:
            session, client = self._boto
            provider = require("obstore.auth.boto3", "aws").Boto3CredentialProvider(session)
        except ImportError:
            raise
        except Exception as error:  # botocore has a class for each thing that a profile may lack.
            raise ValueError(f"the profile {self._profile!r} cannot be used: {error}") from None
        endpoint = client.meta.endpoint_url
        is_own = self._setting("endpoint", "endpoint_url") or ".amazonaws.com" in endpoint
        return {"credential_provider": provider, **({} if is_own else {"endpoint": endpoint})}

    @contextmanager
    def _asking(self, path: str) -> Iterator[Any]:
        """Yield obstore's store, and turn its errors about `path` into built-in ones."""
        from obstore import exceptions

        name = f"{self._origin}/{path}".rstrip("/")
        try:
            yield self._store
        except (FileNotFoundError, exceptions.NotFoundError):
            raise FileNotFoundError(errno.ENOENT, f"{name} is not found") from None
        except exceptions.BaseError as error:
            gist, kind = self._gist(error), OSError
            if re.search("Range request not supported|non-partial|416 Range", gist):
                kind = _RangeError
            elif re.search("empty path segment|illegal character sequence", gist):
                kind = _OddKeyError
            refusals = exceptions.PermissionDeniedError, exceptions.UnauthenticatedError
            # A listing reports a refusal as a general error.
            is_refused = isinstance(error, refusals) or re.search(r"\b40[13] [A-Z]", gist)
            raise kind(errno.EACCES if is_refused else errno.EIO, f"{name}: {gist}") from None

    def _gist(self, error: Exception) -> str:
        """Return obstore's message without credentials.

        obstore adds a dump of its inner state, and the body of the answer, where servers quote the
        request's key and signature. Of the body, only the error's code is kept.
        """
        text = str(error).partition("\n\nDebug source")[0]
        if answer := re.search(r"(?s)(status code: \d+[^:]*):(.*)", text):
            code = re.search(r"<Code>(\w+)</Code>", answer[2])
            text = text[: answer.end(1)] + (f" ({code[1]})" if code else "")
        return " ".join(redacted(text, self._secrets).split())[:600]

    def get(self, path: str, wanted: tuple[int, int] | None, use: Callable[[Reply], T]) -> T:
        """Request an object or a range of it, as `WebClient.get` does."""
        with suppress(*[_RangeError] if wanted else []), self._asking(path) as store:
            extent: Any = {"suffix": -wanted[0]} if wanted and wanted[0] < 0 else wanted
            if isinstance(extent, dict) and self._scheme == "az":  # It has no such ranges.
                size = store.head(path)["size"]
                extent = (max(size - extent["suffix"], 0), size) if size else None
            answer = store.get(path, options={"range": extent} if extent else None)
            meta = answer.meta
            version = meta["e_tag"] or meta["last_modified"].isoformat()
            return use(Reply(meta["size"], version, bool(extent), _body(answer)))
        return self.get(path, None, use)

    def has(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._asking(path) as store:
            return store.head(path) is not None
        return False

    def put(self, path: str, data: bytes) -> None:
        with self._asking(path) as store:
            store.put(path, data)

    def copy(self, source: str, target: str) -> None:
        with self._asking(target) as store:
            store.copy(source, target)

    def remove(self, paths: Sequence[str]) -> None:
        """Remove those of the objects that exist, many with each request where that can be done."""
        try:
            with self._asking(paths[0]) as store:
                store.delete(paths)
        except FileNotFoundError:
            # Azure and GCS answer 404 for a missing key, at which obstore gives up the rest.
            singles = [[path] for path in paths if len(paths) > 1]
            overlapped_map(self.remove, singles, NETWORK.requests or 1)

    def listing(self, path: str, *, deep: bool) -> Iterator[tuple[str, int | None]]:
        """Yield the paths and sizes of the objects in a folder, and its folders without a size.

        A `deep` listing has the objects of all the folders within, and no folders.
        """
        last = ""
        try:
            with self._asking(path) as store:
                if deep:
                    objects = (
                        entry
                        for page in store.list(path or None, chunk_size=1000)
                        for entry in page
                    )
                else:
                    found = store.list_with_delimiter(path or None)
                    yield from ((name.rstrip("/"), None) for name in found["common_prefixes"])
                    objects = found["objects"]
                for entry in objects:
                    # obstore lists the folder's own marker, "a/b/", under the name "a/b".
                    if (last := entry["path"]) != path:
                        yield last, entry["size"]
        except _OddKeyError as error:
            if self._scheme != "s3" or not importlib.util.find_spec("boto3"):
                error.add_note(
                    "Remove that key, or name the objects; on S3, boto3 can list past it."
                )
                raise
            yield from self._listing_by_boto(path, deep, last)

    def _listing_by_boto(
        self, path: str, deep: bool, after: str
    ) -> Iterator[tuple[str, int | None]]:
        """Go on with a listing `after` a key, and leave out those that obstore could not read."""
        prefix, bucket = f"{path}/".lstrip("/"), self._origin.partition("://")[2]
        where = {
            "Bucket": bucket,
            "Prefix": prefix,
            "StartAfter": after,
            "Delimiter": "/" * (not deep),
        }
        pages = self._boto[1].get_paginator("list_objects_v2").paginate(**where)
        try:
            for page in pages:
                found = [(entry["Prefix"][:-1], None) for entry in page.get("CommonPrefixes", ())]
                found += [(entry["Key"], entry["Size"]) for entry in page.get("Contents", ())]
                yield from (pair for pair in found if not _ODD.search(f"/{pair[0]}/"))
        except Exception as error:  # botocore's errors share no base class.
            raise OSError(errno.EIO, f"{self._origin}/{path}: {self._gist(error)}") from None


def _body(answer: Any) -> Iterator[Any]:
    """Yield an answer's bytes: at once, which saves a copy, unless they are many."""
    start, stop = answer.range
    yield from [answer.bytes()] if stop - start <= _AT_ONCE else answer.stream(2**20)
