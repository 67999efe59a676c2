"""Qwen3-TTS's policy: its networks, its prompts, and its released layout."""
