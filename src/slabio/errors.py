"""Error types."""

import importlib
from types import ModuleType


class FormatError(ValueError):
    """A file is damaged, inconsistent or ambiguous."""

    __module__ = "slabio"


class FileChangedError(OSError):
    """A file was rewritten between the reading of its metadata and of its data."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which cannot be imported ({error}); "
            f'install it with: pip install "slabio[{extra}]"'
        ) from error
