"""An exception in a form that can be sent to other ranks and raised there."""

from __future__ import annotations

import pickle
from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """The type and message of an exception that one rank raised."""

    rank: int
    lineage: tuple[bytes, ...]
    """The pickled exception type and its base classes, nearest first."""
    message: str
    errno: int | None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Failure:
        lineage = []
        for kind in type(error).__mro__:
            # NumPy's private MemoryError and the like cannot be built from a message.
            if issubclass(kind, BaseException) and _takes_message(kind):
                try:
                    lineage.append(pickle.dumps(kind))
                except (pickle.PicklingError, AttributeError):
                    continue
        errno = error.errno if isinstance(error, OSError) else None
        return cls(rank, tuple(lineage), describe(error), errno)

    def rebuild(self) -> BaseException:
        """Return an exception with the same message, of the nearest type that can be loaded."""
        for pickled in self.lineage:
            try:
                kind = pickle.loads(pickled)
            except (ImportError, AttributeError):
                continue
            error: BaseException = kind(f"{self.message} (on rank {self.rank})")
            if isinstance(error, OSError):
                error.errno = self.errno
            return error
        raise AssertionError("BaseException ends every lineage")


def describe(error: BaseException) -> str:
    """Return the message of an error, without the quotes that `KeyError` adds."""
    if isinstance(error, KeyError) and len(error.args) == 1:
        return str(error.args[0])
    try:
        return str(error) or type(error).__name__
    except Exception:
        return type(error).__name__


def _takes_message(kind: type[BaseException]) -> bool:
    try:
        return "probe" in str(kind("probe"))
    except Exception:
        return False
