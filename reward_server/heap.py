"""Giving freed heap back to the system, which slows a process's growth but does not end it.

Batches of ever new shapes leave holes in glibc's heap, which it would hold for good: over a
gigabyte within ten minutes on a CPU.
"""

from __future__ import annotations

import ctypes
import sys
import time

TRIM_SECONDS = 10  # pages must be faulted in again, so trimming after every batch costs 13%

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_trimmed_at = time.monotonic()


def release_freed_memory() -> None:
    """Call it between batches, as often as is handy."""
    global _trimmed_at
    if _trim and time.monotonic() - _trimmed_at >= TRIM_SECONDS:
        _trim(0)
        _trimmed_at = time.monotonic()
