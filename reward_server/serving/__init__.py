"""The PyTriton server: its models, its worker processes, and starting it."""
