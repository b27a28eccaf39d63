"""Compiling and interpreting kernels with no GPU."""
