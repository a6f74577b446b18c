"""Tiles in registers, and the pointers through which they are loaded and stored."""
