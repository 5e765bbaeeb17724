"""The CF conventions: missing cells, packing, times, and references between variables."""
