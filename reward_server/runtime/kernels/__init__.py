"""Triton kernels behind `runtime.ops`. Imported only when a CUDA tensor needs them."""
