"""Mixed-precision training: products of 8-bit operands, with float32 weights, sums and activations."""
