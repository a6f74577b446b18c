"""Tensors, parameters and modules, and the runs that decide what an op does with them."""
