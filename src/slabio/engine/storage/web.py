"""Requests to web servers, through urllib3.

The options are those of obstore's HTTP store, so that one set serves buckets and web servers alike.
Redirects are followed here, because each hop gets its own host's cookies, login and proxy.
"""

from __future__ import annotations

import base64
import errno
import http.cookiejar
import logging
import netrc
import os
import random
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin

import certifi
import urllib3
from urllib3.util import parse_url

from slabio.engine.storage.ranges import NETWORK, Reply
from slabio.engine.storage.urls import redacted, secrets_in, shown
from slabio.lru import LRU

T = TypeVar("T")

_BLOCK = 4 * 2**20
_MOST_REDIRECTS = 10
_ERRORS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT}
_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NEVER = "Thu, 01 Jan 1970 00:00:00 GMT"

# urllib3 logs each request's query, which may be a signature. So ours are kept out of its log.
_is_ours = ContextVar("is_ours", default=False)
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda _: not _is_ours.get())


class _PassingError(OSError):
    """A fault of the server that may be over when the request is repeated."""


class WebClient:
    """The connections and cookies for one server. Threads share it.

    `user` is the ``name:password`` of the URL, and `query` is sent with every request.
    """

    def __init__(self, origin: str, options: Mapping[str, Any], user: str, query: str) -> None:
        if unknown := options.keys() - {"client_options", "retry_config"}:
            raise ValueError(
                f"a web server takes client_options and retry_config, not {min(unknown)}"
            )
        self._origin, self._query = origin, query
        settings = self._settings = options.get("client_options") or {}
        headers = settings.get("default_headers") or {}
        self._private = urllib3.HTTPHeaderDict({"Authorization": _basic(user)} if user else {})
        self._private.update(
            {k: v if isinstance(v, str) else v.decode() for k, v in headers.items()}
        )
        self._secrets = [*secrets_in(options), user, query]
        self._timeout = urllib3.Timeout(
            connect=_seconds(settings.get("connect_timeout", 5)),
            read=_seconds(settings.get("read_timeout", settings.get("timeout", 30))),
        )
        retry = options.get("retry_config") or {}
        backoff = {"init_backoff": 0.1, "max_backoff": 15, "base": 2, **retry.get("backoff", {})}
        first, most = _seconds(backoff["init_backoff"]), _seconds(backoff["max_backoff"])
        powers = (backoff["base"] ** min(n, 64) for n in range(retry.get("max_retries", 10)))
        self._pauses = [min(first * power, most) for power in powers]
        self._patience = _seconds(retry.get("retry_timeout", 180))
        self._cookies = http.cookiejar.CookieJar()
        self._routes = LRU[str, tuple[urllib3.PoolManager, Mapping[str, str]]](16)

    def get(self, path: str, wanted: tuple[int, int] | None, use: Callable[[Reply], T]) -> T:
        """Request an object or a range of it, and return what `use` makes of the reply.

        A negative start asks for the last bytes. If the transfer fails, `use` is called again.
        """
        url, began, pauses = f"{self._origin}/{path}", time.monotonic(), iter(self._pauses)
        while True:
            try:
                with self._response(
                    f"{url}?{self._query}" if self._query else url, wanted
                ) as found:
                    if (reply := _reply(url, found, wanted)) is not None:
                        return use(reply)
                wanted = None
            except (_PassingError, urllib3.exceptions.HTTPError) as error:
                pause = next(pauses, None)
                is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
                if pause is None or is_untrusted or time.monotonic() - began > self._patience:
                    raise OSError(errno.EIO, redacted(f"{url}: {error}", self._secrets)) from None
                time.sleep(pause * random.uniform(0.5, 1))

    @contextmanager
    def _response(self, url: str, wanted: tuple[int, int] | None) -> Iterator[Any]:
        """Follow the redirects from `url`, and yield the last response with its body unread."""
        headers = {"User-Agent": self._settings.get("user_agent", "slabio")}
        if wanted is not None:
            start, stop = wanted
            headers["Range"] = f"bytes={start}" if start < 0 else f"bytes={start}-{stop - 1}"
        for _ in range(_MOST_REDIRECTS):
            origin = _origin_of(url)
            pool, private = self._routes.get_or_make(origin, partial(self._route, origin))
            request = urllib.request.Request(url)
            self._cookies.add_cookie_header(request)
            token = _is_ours.set(True)
            try:
                response: Any = pool.urlopen(
                    "GET",
                    url,
                    headers={**request.unredirected_hdrs, **private, **headers},
                    redirect=False,
                    retries=False,
                    preload_content=False,
                    timeout=self._timeout,
                )
            finally:
                _is_ours.reset(token)
            try:
                if "Set-Cookie" in response.headers:
                    self._cookies.extract_cookies(response, request)
                if not (location := response.get_redirect_location()):
                    yield response
                    return
            finally:
                _release(response)
            url = urljoin(url, location)
            if not url.startswith("https:" if origin.startswith("https") else ("http:", "https:")):
                raise OSError(
                    errno.EIO, f"{origin} redirects to {shown(url)}, which is less secure"
                )
        raise OSError(errno.ELOOP, f"{shown(url)} redirects more than {_MOST_REDIRECTS} times")

    def _route(self, origin: str) -> tuple[urllib3.PoolManager, Mapping[str, str]]:
        """Return the connections to a host, and the headers that no other host may see."""
        settings, parts = self._settings, parse_url(origin)
        private = self._private.copy()
        if origin not in (own := _origin_of(self._origin), own.replace("http:", "https:")):
            private.clear()
        with suppress(OSError, netrc.NetrcParseError):
            # Its entry "default" is left out, since a redirect can lead anywhere.
            if login := netrc.netrc(os.environ.get("NETRC")).hosts.get(str(parts.host)):
                private.setdefault("Authorization", _basic(f"{quote(login[0])}:{quote(login[2])}"))
        proxies = urllib.request.getproxies()
        proxy = settings.get("proxy_url") or proxies.get(str(parts.scheme), proxies.get("all"))
        excluded = {"no": settings.get("proxy_excludes", proxies.get("no", ""))}
        pooling: dict[str, Any] = {"maxsize": 2 * (NETWORK.requests or 1)}
        if parts.scheme == "https":
            context = pooling["ssl_context"] = _tls(settings)
            pooling["cert_reqs"] = context.verify_mode
        if not proxy or urllib.request.proxy_bypass_environment(parts.netloc, excluded):  # type: ignore[attr-defined]
            return urllib3.PoolManager(**pooling), private
        try:
            user = parse_url(proxy := proxy if "://" in proxy else f"http://{proxy}").auth
        except ValueError:
            raise ValueError("the proxy in storage_options or the environment is no URL") from None
        headers = {"Proxy-Authorization": _basic(user)} if user else None
        return urllib3.ProxyManager(proxy, proxy_headers=headers, **pooling), private


def _reply(url: str, response: Any, wanted: tuple[int, int] | None) -> Reply | None:
    """Interpret a response, or return None if only a request for the whole object can serve."""
    status, headers = response.status, response.headers
    if status in (408, 429) or status >= 500:
        raise _PassingError(f"the server answers {status} {response.reason}")
    if status == 416 and wanted:
        return None
    if status != 200 and not (status == 206 and wanted):
        # The body is not shown, because servers quote the request's signature in it.
        cause = (
            " is not found" if status == 404 else f": the server answers {status} {response.reason}"
        )
        raise OSError(_ERRORS.get(status, errno.EIO), url + cause)
    encoding = headers.get("Content-Encoding", "").lower()
    # Apache labels any .gz file as encoded. Other labels, such as "utf-8", are mistakes.
    is_encoded = encoding in ("gzip", "x-gzip", "deflate", "br", "zstd")
    is_encoded &= not (status == 206 and url.endswith(".gz"))
    if is_encoded and encoding not in response.CONTENT_DECODERS:
        raise OSError(errno.EIO, f"{url} is sent as {encoding}; pip install urllib3[brotli,zstd]")
    version, blocks = _version(headers), response.stream(_BLOCK, decode_content=is_encoded)
    if wanted is None or status == 200:
        return Reply(None if is_encoded else response.length_remaining, version, False, blocks)
    extent = re.fullmatch(r"bytes[ =](\d+)-(\d+)/(\d+)", headers.get("Content-Range", ""))
    if is_encoded or extent is None:
        return None  # A range of the encoded bytes cannot be decoded.
    first, last, size = map(int, extent.groups())
    start, stop = (max(size + wanted[0], 0), size) if wanted[0] < 0 else wanted
    if (first, last + 1) != (start, min(stop, size)):
        raise OSError(
            errno.EIO, f"{url}: the server sends bytes {first} to {last}, not those asked for"
        )
    return Reply(size, version, True, _exactly(blocks, last + 1 - first))


def _exactly(blocks: Iterator[bytes], count: int) -> Iterator[bytes]:
    """Yield a body that must have `count` bytes, whether or not it declares its length."""
    for block in blocks:
        if (count := count - len(block)) < 0:
            break
        yield block
    if count:
        raise _PassingError("the server's answer does not have the length of its range")


def _version(headers: Mapping[str, str]) -> str:
    if tag := headers.get("ETag"):
        return tag
    try:
        modified = parsedate_to_datetime(headers.get("Last-Modified", _NEVER))
    except ValueError:
        return headers["Last-Modified"]
    return modified.replace(tzinfo=modified.tzinfo or UTC).isoformat()


def _release(response: Any) -> None:
    """Give the connection back to its pool, or close it if much of the body is unread."""
    if response.length_remaining is not None and response.length_remaining <= 2**16:
        response.drain_conn()
    response.close()
    response.release_conn()


def _origin_of(url: str) -> str:
    parts = parse_url(url)
    return f"{parts.scheme}://{parts.netloc}"


def _basic(user: str) -> str:
    return (
        f"Basic {base64.b64encode(unquote(user if ':' in user else f'{user}:').encode()).decode()}"
    )


def _tls(settings: Mapping[str, Any]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # Some builds of Python find no system store.
    for key in ("root_certificate", "proxy_ca_certificate"):
        if pem := settings.get(key):
            context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
    if settings.get("allow_invalid_certificates") in (True, "true"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _seconds(duration: float | str | timedelta) -> float:
    """Convert a duration, which as text is like ``"300ms"`` or ``"1m 30s"``."""
    if not isinstance(duration, str):
        return duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not (terms := re.findall(r"(\d+) *(ms|[smhd])", duration.replace("milli", "m"))):
        raise ValueError(f'{duration!r} is not a duration such as "30s"')
    return sum(int(count) * _SECONDS[unit] for count, unit in terms)
