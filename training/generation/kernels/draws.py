"""A whole draw from logits, with one program for each row and no sorting."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from training.policy.sampling import Sampling

MOST_COLUMNS = 8192  # that a program holds at once


@triton.jit
def _store_weights(logits, row, temperature, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Fill `row` with the probabilities, scaled so that the highest is 1, and return their sum."""
    highest = tl.cast(float("-inf"), tl.float32)
    for first in tl.static_range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < COLUMNS, float("-inf"))
        highest = tl.maximum(highest, tl.max(values))
    sums = tl.zeros([BLOCK], tl.float32)
    for first in tl.static_range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < COLUMNS, float("-inf"))
        weights = tl.exp((values - highest) / temperature)
        tl.store(row + columns, weights, columns < COLUMNS)
        sums += weights
    tl.debug_barrier()
    return tl.sum(sums)


@triton.jit
def _add_pairs(count, total, other_count, other_total):
    return count + other_count, total + other_total


@triton.jit
def _above(row, threshold, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the count and the sum of the row's weights that exceed `threshold`."""
    count, total = 0.0, 0.0
    for first in tl.static_range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COLUMNS, 0.0)
        is_above = (values > threshold).to(tl.float32)
        count += is_above
        total += is_above * values
    return tl.reduce((count, total), 0, _add_pairs)


@triton.jit
def _bisect(row, low, kept, total, top_k, mass, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Keep each weight above which there are under `top_k` others, with less than `mass`.

    `low` is the bits of a bound, and `kept` weights with this `total` reach it. All three are
    returned, for a bound that keeps no others. Bits are in the same order as their numbers.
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


@triton.jit
def _nucleus_bound(
    row, total, top_k, top_p, OF_TOP_K: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
):
    """Return a number that the weights of the nucleus reach, and no others do."""
    low, kept = tl.cast(0, tl.int32), tl.cast(COLUMNS, tl.float32)
    mass = top_p * total
    if OF_TOP_K:
        low, kept, total = _bisect(row, low, kept, total, top_k, 2 * total, COLUMNS, BLOCK)
        in_ties = (kept - top_k) * low.to(tl.float32, bitcast=True)
        mass = top_p * (total - in_ties)
    low, kept, total = _bisect(row, low, kept, total, top_k, mass, COLUMNS, BLOCK)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _kept(row, columns, bound, COLUMNS: tl.constexpr):
    values = tl.load(row + columns, columns < COLUMNS, 0.0)
    return tl.where(values >= bound, values, 0.0).to(tl.float64)


@triton.jit(do_not_specialize=["top_k", "stride"], do_not_specialize_on_alignment=["uniform"])
def _draw(
    logits,
    weights,
    uniform,
    out,
    stride,
    temperature,
    top_k,
    top_p,
    FAILED: tl.constexpr,
    OF_TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Draw the last column that is kept whose predecessors do not sum to more than the target."""
    share = tl.load(uniform + tl.program_id(0) * stride)
    row = weights + tl.program_id(0) * COLUMNS
    total = _store_weights(logits + tl.program_id(0) * COLUMNS, row, temperature, COLUMNS, BLOCK)
    bound = 0.0
    if (top_k < COLUMNS) | (top_p < 1):
        bound = _nucleus_bound(row, total, top_k, top_p, OF_TOP_K, COLUMNS, BLOCK)

    sums = tl.zeros([BLOCK], tl.float64)
    for first in range(0, COLUMNS, BLOCK):
        sums += _kept(row, first + tl.arange(0, BLOCK), bound, COLUMNS)
    left = share * tl.sum(sums)
    drawn = 0
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = _kept(row, columns, bound, COLUMNS)
        is_reached = (values > 0) & (tl.cumsum(values) - values <= left)
        drawn = tl.maximum(drawn, tl.max(tl.where(is_reached, columns, 0)))
        left -= tl.sum(values)
    tl.store(out + tl.program_id(0), tl.where(total > 0, drawn, FAILED))  # NaN is not above 0.


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling, failed: int) -> Tensor:
    rows, columns = logits.shape
    top_k = min(sampling.top_k or columns, columns)
    of_top_k = top_k < columns and sampling.top_p < 1 and not sampling.repetition_aware
    top_p = float(sampling.top_p) if sampling.top_p < 1 else 2.0  # A sum may round up.
    block = min(triton.next_power_of_2(columns), MOST_COLUMNS)
    logits, out = logits.contiguous(), logits.new_empty(rows, dtype=torch.long)
    _draw[(rows,)](
        *(logits, torch.empty_like(logits), uniform, out, uniform.stride(0)),
        *(float(sampling.temperature), top_k, top_p, failed, of_top_k, columns, block),
        num_warps=max(block // 512, 1),
    )
    return out
