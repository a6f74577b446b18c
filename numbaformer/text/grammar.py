"""Moved to `demo_sentences.py`."""

from numbaformer.text.demo_sentences import HELD_OUT, sentence_pairs

__all__ = ["HELD_OUT", "sentence_pairs"]
