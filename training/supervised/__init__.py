"""Supervised fine-tuning: from recordings to rows of tokens, and the trainer of those rows."""
