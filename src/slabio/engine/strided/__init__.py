"""Arrays that are stored uncompressed, as strided blocks of a file."""
