"""The C kernels, and what NumPy does in their place where no compiler built them."""
