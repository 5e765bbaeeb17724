"""Pure index arithmetic: selections, grids, and the partition of an array among ranks."""
