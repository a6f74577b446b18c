"""Compiling and launching kernels, and their memory."""
