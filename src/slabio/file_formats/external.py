"""The contract of a plug-in, and the `Format` that holds a plug-in to it.

`slabio.plugins` is the public face of these classes.
"""

from __future__ import annotations

import copy
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import field
from typing import Any
from urllib.parse import unquote

from slabio.cf.references import link_coordinates
from slabio.engine.source import Source
from slabio.engine.storage.files import FileRef
from slabio.engine.storage.ranges import File, cut_short
from slabio.engine.storage.remote import RemoteFile
from slabio.errors import FormatError, naming
from slabio.file_formats.base import Catalog
from slabio.file_formats.single import FileFormat
from slabio.schema import group_of
from slabio.structs import dataclass


@dataclass(frozen=True)
class InputFile:
    """One version of a file: a local one, an object at a URL, or a user's open file.

    It holds nothing open, so a callback may keep it. Reading a file that has changed since it was
    inspected raises `OSError`.
    """

    _file: File

    @property
    def path(self) -> str:
        """The path or URL, for messages. It need not be something that `open` can open."""
        return self._file.path

    @property
    def name(self) -> str:
        """The last part of the path."""
        name = os.path.basename(self.path)
        return unquote(name) if self.path.startswith("http") else name

    @property
    def size(self) -> int:
        """The length in bytes."""
        return self._file.size

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Return `size` bytes from `offset`, by default to the end. Fewer are a `FormatError`."""
        size = self.size - offset if size is None else size
        if offset < 0 or size < 0 or offset + size > self.size:
            raise cut_short(self.path, offset, size, self.size)
        with self._file.open() as reader:
            return reader.read(offset, size)

    def sibling(self, name: str) -> InputFile:
        """Return the file `name` of the same folder, for a format whose header is a file apart."""
        if name in ("", ".", "..") or "/" in name:
            raise FormatError(f"{self.path} refers to {name!r}, which is not in its own folder")
        if isinstance(self._file, FileRef):
            return InputFile(FileRef.of(os.path.join(os.path.dirname(self.path), name)))
        if isinstance(self._file, RemoteFile) and (above := self._file.store.parent()):
            return InputFile(RemoteFile.of(above[0], name))  # type: ignore[arg-type]
        raise ValueError(f"{self.path} needs the file {name} beside it; pass its path or URL")


@dataclass(frozen=True)
class Contents:
    """What `Plugin.inspect` has found in a file.

    Attributes
    ----------
    variables : dict
        By name, or ``"group/name"``, the results of `strided`, `chunked`, `callback` and
        `in_memory`. As in netCDF, a variable that is named after its dimension, or is listed in
        another's attribute ``coordinates``, is a coordinate.
    attrs : dict
        The attributes of the file; none by default.
    """

    variables: Mapping[str, Source]
    attrs: Mapping[str, Any] = field(default_factory=dict)


class Plugin(ABC):
    """The base class of a format from outside. It is made without arguments, once in a process.

    Examples
    --------
    A format with a signature, two lengths, and then big-endian floats:

    >>> import struct
    >>> from slabio import plugins
    >>> class Grid(plugins.Plugin):
    ...     name, suffixes = "grid", (".grid",)
    ...     def recognises(self, head):
    ...         return head.startswith(b"GRID")
    ...     def inspect(self, file):
    ...         shape = struct.unpack(">ii", file.read(4, 8))
    ...         height = plugins.strided(file, shape, ">f4", offset=12, dims=("y", "x"))
    ...         return plugins.Contents({"height": height})
    >>> plugins.register(Grid)
    >>> with open("hill.grid", "wb") as out:
    ...     _ = out.write(struct.pack(">4sii6f", b"GRID", 2, 3, *range(6)))
    >>> slabio.load("hill.grid", select={"y": 1}).gather()
    array([3., 4., 5.], dtype=float32)
    """

    name: str
    """What ``format=`` takes, in lower case. It is also the name of the entry point."""
    suffixes: tuple[str, ...] = ()
    """The extensions of the files, with the dot. A built-in format keeps its own."""

    def recognises(self, head: bytes) -> bool:
        """Tell whether a file's first 4 KiB, or all of a shorter file, have the format's signature.

        A format without a signature leaves this out, and is known by its suffixes alone.
        """
        return False

    @abstractmethod
    def inspect(self, file: InputFile) -> Contents:
        """Describe the variables of a file, without reading their values.

        It runs on one rank. For a damaged file it raises `slabio.FormatError`.
        """


class PluginFormat(FileFormat):
    """A plug-in as a read-only format. Whatever the plug-in does wrong is reported by its name."""

    def __init__(self, kind: Any) -> None:
        if not (isinstance(kind, type) and issubclass(kind, Plugin)):
            raise TypeError(
                f"a plug-in is a subclass of slabio.plugins.Plugin, and {kind!r} is not"
            )
        self._plugin = kind()
        name, suffixes = getattr(self._plugin, "name", None), self._plugin.suffixes
        if not (isinstance(name, str) and name and name == name.lower()):
            raise ValueError(f"{kind.__name__}.name must be text in lower case, not {name!r}")
        if not isinstance(suffixes, tuple | list) or not all(
            isinstance(suffix, str) and suffix[:1] == "." and suffix[1:] for suffix in suffixes
        ):
            raise ValueError(f'{kind.__name__}.suffixes must be like (".abc",), not {suffixes!r}')
        vars(self).update(name=name, suffixes=tuple(suffix.lower() for suffix in suffixes))

    def recognises(self, path: str, head: bytes) -> bool:
        try:
            return bool(head and self._plugin.recognises(head))
        except Exception as error:
            message = f"the plug-in {self.name!r} is passed over: its recognises() raised {error!r}"
            warnings.warn(message, stacklevel=1)
            return False

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog:
        try:
            return _catalog(self._plugin.inspect(InputFile(file)))
        except FormatError as error:
            raise naming(file.path, error) from error.__cause__
        except OSError:
            raise
        except Exception as error:
            raise FormatError(
                f"{file.path}: the plug-in {self.name!r} cannot read it "
                f"({type(error).__name__}: {error})"
            ) from error


def _catalog(contents: Contents) -> Catalog:
    if not isinstance(contents, Contents):
        raise TypeError(f"inspect() must return Contents, not {type(contents).__name__}")
    groups: dict[str, Mapping[str, Any]] = {"": dict(contents.attrs)}
    for name, source in contents.variables.items():
        if not (isinstance(name, str) and all(name.split("/")) and isinstance(source, Source)):
            raise TypeError(f"the variable {name!r} needs a name, and a result of a constructor")
        while name := group_of(name):
            groups.setdefault(name, {})
    # Linking changes the schemas, and a plug-in may keep a variable for the next file.
    variables = {name: copy.copy(source) for name, source in contents.variables.items()}
    link_coordinates(variables)
    return Catalog(variables, groups)
