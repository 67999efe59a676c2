"""The policy: a Qwen2 that writes speech tokens, and its checkpoints."""
