"""Files to rows of text, text to ids, and ids to batches."""
