"""Hugging Face checkpoints, read onto our own layers and written back. An architecture is a file here."""
