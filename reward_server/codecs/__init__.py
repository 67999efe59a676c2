"""The networks that turn speech tokens into audio, and their checkpoint loaders."""
