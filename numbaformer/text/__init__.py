"""Text to token ids and back, chat templates, words and sentences."""
