"""Operations on a cache file as a whole."""

import os

import h5py

from slabio.cache import groups
from slabio.cache.files import CacheFiles
from slabio.cache.handle import CacheHandle
from slabio.errors import FormatError


def describe(path: str | os.PathLike[str]) -> dict[str, int] | None:
    """Return the number of entries by node, or None if the HDF5 file is no usable cache.

    Entries that wait in the journal are counted. Nothing on disk is changed or created.
    """
    files = CacheFiles(path)
    if not h5py.is_hdf5(files.path):
        os.stat(files.path)
        return None
    with files.lock(exclusive=False, writer=False):
        files.recover(writer=False)
        with files.read() as file, groups.damage_reported(files.path):
            if groups.version_of(file) not in groups.VERSIONS:
                return None
            empty = not len(file)
    counts = CacheHandle(path, readonly=True).counts()
    # Other programs call an attribute "version" too.
    return counts if counts or empty else None


def upgrade(path: str | os.PathLike[str]) -> None:
    """Convert a cache older than version 2 in place, by computing its hashes anew."""
    files = CacheFiles(path)
    # The edit has a lock of its own, and no cache can be open on a file of an older version.
    with files.lock(exclusive=False, writer=False):
        files.recover(writer=True)
        with files.read() as file:
            if not _entries_to_upgrade(files.path, file):
                return
    with files.lock(exclusive=False, writer=False), files.edit() as file:
        for node, index in _entries_to_upgrade(files.path, file):
            groups.rehash(files.path, file, node, index)
        groups.set_version(file)


def _entries_to_upgrade(path: str, file: h5py.File) -> list[tuple[str, int]]:
    with groups.damage_reported(path):
        groups.refuse_newer(path, file)
        if groups.version_of(file) in groups.VERSIONS or not len(file):
            return []
        nodes = groups.find_nodes(file)
    if not nodes:
        raise FormatError(f"{path} holds no cache entries, so there is nothing to upgrade")
    return [(node, index) for node, indices in nodes.items() for index in indices]
