"""Matrix multiplication (GEMM): a linear layer's forward pass and its two gradients."""
