"""Packed tensors, the operations on them, and their CUDA fast paths."""
