"""The nucleus and the draw, with one program for each row and no sorting."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from training.policy.sampling import Sampling

MOST_COLUMNS = 8192  # that a program holds at once


@triton.jit
def _above(row, threshold, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the count and the sum of the row's probabilities that exceed `threshold`."""
    both = tl.zeros([BLOCK, 2], tl.float32)
    for first in tl.static_range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COLUMNS, 0.0)
        both += tl.where((values > threshold)[:, None], tl.join(1.0 + 0.0 * values, values), 0.0)
    return tl.split(tl.sum(both, 0))


@triton.jit
def _bisect(row, low, kept, total, top_k, mass, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Keep each probability above which there are under `top_k` others, with less than `mass`.

    `low` is the bits of a bound, and `kept` probabilities with this `total` reach it. All three
    are returned, for a bound that keeps no others. Bits are in the same order as their numbers.
    """
    high, above_high = 0x3F800000, 0.0  # the bits of 1
    while (low < high) & (kept - above_high > 1):
        middle = (low + high) // 2
        count, above = _above(row, middle.to(tl.float32, bitcast=True), COLUMNS, BLOCK)
        if (count < top_k) & (above < mass):
            high, above_high = middle, count
        else:
            low, kept, total = middle + 1, count, above
    return low, kept, total


@triton.jit(do_not_specialize=["top_k"])
def _nucleus(
    probabilities,
    out,
    top_k,
    top_p,
    OF_TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = probabilities + tl.program_id(0) * COLUMNS
    low, kept, total = tl.cast(0, tl.int32), tl.cast(COLUMNS, tl.float32), tl.cast(1, tl.float32)
    mass = top_p
    if OF_TOP_K:
        low, kept, total = _bisect(row, low, kept, total, top_k, 2.0, COLUMNS, BLOCK)
        mass *= total - (kept - top_k) * low.to(tl.float32, bitcast=True)  # less any that tie
    low, kept, total = _bisect(row, low, kept, total, top_k, mass, COLUMNS, BLOCK)
    for first in tl.static_range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COLUMNS)
        values = tl.where(values >= low.to(tl.float32, bitcast=True), values, 0.0)
        tl.store(out + tl.program_id(0) * COLUMNS + columns, values, columns < COLUMNS)


@triton.jit
def _draw(weights, uniform, out, stride, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Draw the last column of any weight whose predecessors do not sum to more than the target."""
    row = weights + tl.program_id(0) * COLUMNS
    sums = tl.zeros([BLOCK], tl.float64)
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        sums += tl.load(row + columns, columns < COLUMNS, 0.0).to(tl.float64)
    left = tl.load(uniform + tl.program_id(0) * stride) * tl.sum(sums)
    drawn = 0
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COLUMNS, 0.0).to(tl.float64)
        is_reached = (values > 0) & (tl.cumsum(values) - values <= left)
        drawn = tl.maximum(drawn, tl.max(tl.where(is_reached, columns, 0)))
        left -= tl.sum(values)
    tl.store(out + tl.program_id(0), drawn)


def _tiling(columns: int) -> dict[str, int]:
    block = min(triton.next_power_of_2(columns), MOST_COLUMNS)
    return {"COLUMNS": columns, "BLOCK": block, "num_warps": max(block // 512, 1)}


def nucleus(probabilities: Tensor, sampling: Sampling) -> Tensor:
    rows, columns = probabilities.shape
    top_k = min(sampling.top_k or columns, columns)
    of_top_k = top_k < columns and sampling.top_p < 1 and not sampling.repetition_aware
    top_p = float(sampling.top_p) if sampling.top_p < 1 else 2.0  # A sum may round up to 1.
    out = torch.empty_like(probabilities)
    _nucleus[(rows,)](probabilities, out, top_k, top_p, of_top_k, **_tiling(columns))
    return out


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    rows, columns = weights.shape
    out = weights.new_empty(rows, 1, dtype=torch.long)
    _draw[(rows,)](weights, uniform, out, uniform.stride(0), **_tiling(columns))
    return out
