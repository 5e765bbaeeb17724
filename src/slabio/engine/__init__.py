"""Byte ranges, codecs, threads, transports and atomic commit: the same for every format."""
