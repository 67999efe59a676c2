"""Triton kernels behind `generation.ops` and `generation.draws`.

A step has so few tokens that a kernel takes about as long to start, and to get its first bytes, as
to do its work. So a layer has few kernels, and on Hopper each starts while the one before it runs.
"""
