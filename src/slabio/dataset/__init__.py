"""Reading the variables of a catalog: whole, by index, or block by block."""
