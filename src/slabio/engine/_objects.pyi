from slabio.geometry.index import Array

def read_files(paths: bytes, room: Array, limit: int, /) -> list[int]:
    """Read the first few files into `room`, back to back. Their sizes; -1 for a missing one.

    Each path ends in a null byte.
    """

def write_file(path: bytes, data: Array, target: bytes, /) -> bool:
    """Create a file, and rename it to `target` unless that is empty. Tells if all went well."""
