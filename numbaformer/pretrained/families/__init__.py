"""A file a pre-trained family."""
