from slabio.geometry.index import Array

def read_files(paths: bytes, buffer: Array, limit: int, /) -> list[int]:
    """Read the first few files into `buffer`, back to back. Their sizes; -1 for a missing one.

    Each path ends in a null byte.
    """

def write_files(files: list[tuple[bytes, bytes, Array]], /) -> int:
    """Create the first few files, and tell how many.

    Each has a path, a target to which it is renamed unless that is empty, and its bytes.
    """
