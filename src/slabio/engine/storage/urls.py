"""URLs, and keeping the credentials in them out of messages."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_PARTS = re.compile(r"([a-z][a-z0-9+]+://)(?:([^/?#]*)@)?(.*)", re.DOTALL)
_SECRET_NAME = re.compile("key|secret|token|password|header|sas|proxy_url", re.IGNORECASE)
_SHORTEST_SECRET = 5
"""Shorter text would match parts of ordinary words."""


def is_url(path: str) -> bool:
    return "://" in path and _PARTS.match(path) is not None


class Url(str):
    """A URL as it may be shown. Its user, password and query are kept apart from its text.

    So a message or a file that names a presigned URL never holds the signature.
    """

    user: str
    """``name:password``, or empty."""
    query: str

    @classmethod
    def of(cls, text: str) -> Url:
        if isinstance(text, Url):
            return text
        if (match := _PARTS.match(text)) is None:
            raise ValueError(f"{text} is not a URL")
        scheme, user, rest = match.groups("")
        # In a bucket, a question mark is a wildcard.
        is_web = scheme.startswith("http")
        rest, _, query = rest.partition("#")[0].partition("?") if is_web else (rest, "", "")
        url = cls(scheme + rest)
        url.user, url.query = user, query
        return url


class StoreUrl(Url):
    """Stands for a ``Store`` object of zarr-python's where a path is expected."""

    store: Any
    user = query = ""

    @classmethod
    def of_object(cls, given: object) -> StoreUrl | None:
        """Return the name for a ``Store``, or None for anything else. It does not import zarr."""
        if not isinstance(given, getattr(sys.modules.get("zarr.abc.store"), "Store", ())):
            return None
        url = cls(f"zarr://{type(given).__name__}-{id(given):x}")
        url.store = given
        return url

    def __repr__(self) -> str:
        return f"<{type(self.store).__name__}>"  # Ranks compare this, and each has its own object.


def shown(path: str) -> str:
    """Return a path or URL as a message may name it."""
    return Url.of(path) if is_url(path) else path


def secrets_in(settings: Mapping[Any, Any], *, is_secret: bool = False) -> Iterator[str]:
    """Yield those values of options or environment variables that may be credentials."""
    for name, value in settings.items():
        hidden = is_secret or _SECRET_NAME.search(str(name)) is not None
        if isinstance(value, Mapping):
            yield from secrets_in(value, is_secret=hidden)
        elif hidden and isinstance(value, str | bytes):
            yield value if isinstance(value, str) else value.decode("latin1")


def redacted(message: str, secrets: list[str]) -> str:
    """Return a message without `secrets`, and without the users and queries of its URLs."""
    from urllib.parse import unquote  # A local load does without it.

    message = re.sub(r"(?<=://)[^/\s]*@", "", message)
    message = re.sub(r"(://[^\s?]*)\?\S*", r"\1", message)
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "***")
    return message
