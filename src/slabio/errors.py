"""The exceptions of slabio, and helpers that make error messages more useful."""

import importlib
import sys
import traceback
from types import ModuleType


class FormatError(ValueError):
    """A file is damaged, inconsistent or ambiguous."""

    __module__ = "slabio"


class FileChangedError(OSError):
    """A file was rewritten between the reading of its metadata and of its data."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an `ImportError` that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which cannot be imported ({error}); "
            f'install it with: pip install "slabio[{extra}]"'
        ) from error


def naming(path: str, error: Exception) -> Exception:
    """Put the path in front of an error's message, unless it is there already; return the error."""
    if error.args and isinstance(error.args[0], str) and path not in error.args[0]:
        error.args = (f"{path}: {error.args[0]}", *error.args[1:])
    return error


def user_stacklevel() -> int:
    """The ``stacklevel`` at which a warning of the caller points at the user's own line."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    return next(
        (n for n, (f, _) in frames if not f.f_globals.get("__name__", "").startswith("slabio")), 1
    )
