"""Sources that wrap sources: selections, joins, CF decoding and casts."""
