"""FlashAttention: tiled attention with an online softmax, which never holds all the scores."""
