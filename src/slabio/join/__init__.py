"""Many catalogs as one: concatenated, stacked, laid out as tiles, or merged by variable.

`catalogs.join` is the entry. The files themselves are found and inspected in `slabio.loading`.
"""
