"""Bounds on what torch's libraries keep for each shape of input.

Nearly every batch has a new shape, so old entries are never used again. They also lie scattered
through the heap, which keeps the space between them from being reused: at the default sizes,
mini on a CPU grows by over a gigabyte.
"""

from __future__ import annotations

import os
from contextlib import AbstractContextManager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# Enough for the convolutions that a batch repeats in every block and Euler step.
CAPACITIES = {
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": 64,  # oneDNN's compiled kernels
    "LRU_CACHE_CAPACITY": 16,  # torch's descriptions of them
    # cuDNN's plans, with room for the several hundred that DNSMOS uses again. torch keeps 10,000.
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT": 2048,
}
FFT_PLANS = 64  # cuFFT's, of about 55 KiB on the host each; torch would keep 4,096


def bound_shape_caches(device: torch.device) -> None:
    """Set the bounds. Call this before any network runs, since a library reads its setting once."""
    for variable, entries in CAPACITIES.items():
        os.environ.setdefault(variable, str(entries))
    if device.type == "cuda":
        torch.backends.cuda.cufft_plan_cache[device].max_size = FFT_PLANS


def unplanned_attention() -> AbstractContextManager[object]:
    """Keep torch's attention off cuDNN, which takes about 50 ms to plan for each new shape."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
