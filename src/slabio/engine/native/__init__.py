"""The C routines, and the NumPy code that replaces them where no compiler built them."""
