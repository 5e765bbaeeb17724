"""Sources that wrap sources: selections, CF decoding and casts."""
