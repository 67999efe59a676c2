"""Starting a kernel while those ahead of it still run, by programmatic dependent launch.

Between `let_next_start` and `await_inputs`, a kernel must write nothing, and may read only what no
such kernel writes: the weights, and the step's layout.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from reward_server.runtime import is_hopper


def overlapping(device: torch.device) -> dict[str, bool]:
    """Return the keywords with which to launch such a kernel."""
    return dict.fromkeys(("OVERLAP", "launch_pdl"), is_hopper(device))


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers, OVERLAP: tl.constexpr):
    """Have the 32 bytes at each address brought into the L2 cache."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait until all earlier kernels have ended."""
    if OVERLAP:
        gdc_wait()
