"""Bytes by range: from a file, a folder or an object store."""
