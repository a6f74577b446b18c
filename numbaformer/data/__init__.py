"""Users' files to rows, rows to what a task learns from, and token ids to batches."""
