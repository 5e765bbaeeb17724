"""What the three ways to commit have in common.

New files are renamed into place, an existing file is updated under an undo log, and on an object
store the metadata is written last. A save sees all three as a `Transaction`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Self

from slabio.engine.commit.lineage import Stamp
from slabio.engine.storage.output import Output


class Transaction(ABC):
    """The changes of one save to one path, on rank 0. They become visible together, or never.

    Entering the ``with`` block keeps other writers out. Leaving it without a commit undoes all.
    """

    path: str
    shared_folder: str | None = None
    """A folder that every rank must be able to see, if the ranks write through a file system."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def exists(self) -> bool:
        """Whether something is stored at the path already."""

    @abstractmethod
    def commit(self) -> None:
        """Make the changes visible. Every rank has closed its files by now."""

    @abstractmethod
    def close(self) -> None:
        """Undo what is not committed, and let other writers in."""

    def would_wait(self) -> bool:
        """Whether a commit would have to wait for a program that is reading the path."""
        return False

    def renew(self) -> None:
        """After a commit, begin a further append to the file, without letting a writer in."""
        raise NotImplementedError

    def seal(self) -> Stamp | None:
        """After a commit, a stamp that any later change of the file breaks. None if it has none."""
        return None

    def take_if_unchanged(self, seal: Stamp | None) -> bool:
        """Begin an append, if the file still has its `seal`."""
        return False

    def scratch_file(self) -> Output:
        """An empty file in `shared_folder` that is removed at the end."""
        raise NotImplementedError
