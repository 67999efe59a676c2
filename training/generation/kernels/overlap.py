"""Starting a kernel while those ahead of it still run, by programmatic dependent launch.

Before `await_inputs`, a kernel must write nothing, and may read only what no such kernel writes:
the weights, and the step's layout.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from reward_server.runtime import is_hopper


def overlapping(device: torch.device, is_first: bool = False) -> dict[str, bool]:
    """Return the keywords with which to launch such a kernel.

    The first of a step does not start early, so that the step's layout is ready for them all.
    """
    return {"OVERLAP": is_hopper(device), "launch_pdl": is_hopper(device) and not is_first}


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch(first, stride, pieces, values, OVERLAP: tl.constexpr):
    """Have up to 256 pieces of so many 16-bit values, `stride` apart, brought into the L2 cache."""
    if OVERLAP:
        numbers = tl.arange(0, 256)
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;}",
            "=r,l,r",
            [first + numbers.to(tl.int64) * stride, tl.where(numbers < pieces, 2 * values, 0)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait until all earlier kernels have ended. The next may then start, if it has not."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
