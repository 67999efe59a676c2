"""A layer's matrix products, each in one kernel with the arithmetic that follows it.

A kernel takes its inputs `x` and its `weight` both as pointers and from `tiles_of`.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from reward_server.runtime import Tiling, is_hopper, load_tile, tiles_of, with_first_that_fits
from training.generation.kernels.overlap import await_inputs, let_next_start, overlapping, prefetch
from training.generation.kernels.plans import Plan, in_one_wave, plans_for
from training.generation.ops import TokenLayout
from training.generation.weights import LayerWeights

MOST_PREFETCHED_BYTES = 20 << 20  # More would push each other out of the L2 cache.


@triton.jit
def _add_product(acc, tile, weights, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.dot(weights, tl.trans(tile), acc)
    else:
        return tl.dot(tile, tl.trans(weights), acc)


@triton.jit
def _own_rows(ROWS: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _multiply(
    x,
    x_tiles,
    weight,
    weight_tiles,
    tokens,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Await the inputs, and return this program's tile of the product, as [ROWS, COLUMNS].

    The grid's axes are the rows, the outputs, and the PARTS of the DEPTH input channels.
    """
    STEPS: tl.constexpr = (DEPTH + STEP * PARTS - 1) // (STEP * PARTS)
    first_output = tl.program_id(1) * COLUMNS
    start = 0 if PARTS == 1 else tl.program_id(2) * (STEPS * STEP)
    acc = tl.zeros([COLUMNS, ROWS] if TRANSPOSED else [ROWS, COLUMNS], tl.float32)
    if STEPS == 1:
        weights = load_tile(weight_tiles, first_output, start, OUTPUTS)
        await_inputs(OVERLAP)
        rows, channels = _own_rows(ROWS), start + tl.arange(0, STEP)[None, :]
        tile = tl.load(x + rows * DEPTH + channels, (channels < DEPTH) & (rows < tokens), 0.0)
        acc = _add_product(acc, tile, weights, TRANSPOSED)
    else:
        if PREFETCH and tl.program_id(0) == 0:
            first = weight + first_output.to(tl.int64) * DEPTH + start
            outputs = tl.minimum(OUTPUTS - first_output, COLUMNS)
            prefetch(first, DEPTH, outputs, tl.minimum(DEPTH - start, STEPS * STEP), OVERLAP)
        await_inputs(OVERLAP)
        for step in range(STEPS):
            tile = load_tile(x_tiles, tl.program_id(0) * ROWS, start + step * STEP, tokens)
            weights = load_tile(weight_tiles, first_output, start + step * STEP, OUTPUTS)
            acc = _add_product(acc, tile, weights, TRANSPOSED)
    return tl.trans(acc) if TRANSPOSED else acc


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x,
    x_tiles,
    weight,
    weight_tiles,
    tokens,
    bias,
    out,
    ADD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    let_next_start(OVERLAP)
    rows, part = _own_rows(ROWS), tl.program_id(2)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if bias is not None:
        biases = tl.load(bias + columns, (columns < OUTPUTS) & (part == 0), 0.0).to(tl.float32)
    acc = _multiply(
        *(x, x_tiles, weight, weight_tiles, tokens),
        *(OUTPUTS, DEPTH, PARTS, ROWS, COLUMNS, STEP, TRANSPOSED, PREFETCH, OVERLAP),
    )
    if bias is not None:
        acc += biases
    out += (part * tokens + rows) * OUTPUTS + columns
    inside = (rows < tokens) & (columns < OUTPUTS)
    if ADD:
        acc += tl.load(out, inside, 0.0)
    tl.store(out, acc, inside)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    x,
    x_tiles,
    weight,
    weight_tiles,
    tokens,
    out,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    let_next_start(OVERLAP)
    acc = _multiply(
        *(x, x_tiles, weight, weight_tiles, tokens),
        *(OUTPUTS, DEPTH, PARTS, ROWS, COLUMNS, STEP, TRANSPOSED, PREFETCH, OVERLAP),
    )
    WIDTH: tl.constexpr = OUTPUTS // 2
    gates, values = tl.split(tl.reshape(acc, [ROWS, COLUMNS // 2, 2]))
    rows = _own_rows(ROWS)
    columns = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    gated = gates * tl.sigmoid(gates) * values
    tl.store(out + rows * WIDTH + columns, gated, (rows < tokens) & (columns < WIDTH))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _queries_keys_and_values(
    x,
    x_tiles,
    weight,
    weight_tiles,
    tokens,
    bias,
    head_gains,
    cos,
    sin,
    slots,
    queries,
    cache,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    EPSILON: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program takes one head, of COLUMNS channels. Keys and values go into the cache.

    It lets no kernel start before its own inputs are ready. Otherwise the rest of this layer would
    take up the multiprocessors while the layer before still needs them.
    """
    HALF: tl.constexpr = COLUMNS // 2
    rows, head = _own_rows(ROWS), tl.program_id(1)
    outputs = head * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channels = tl.arange(0, HALF)[None, :]
    inside = rows < tokens
    is_value = head >= HEADS + KV_HEADS  # These have no norm, and turn by an angle of 0.
    c = tl.load(cos + rows * HALF + channels, inside & ~is_value, 1.0)
    s = tl.load(sin + rows * HALF + channels, inside & ~is_value, 0.0)
    slot = tl.load(slots + rows, inside, 0)
    if bias is not None:
        biases = tl.load(bias + outputs).to(tl.float32)
    if head_gains is not None:
        gains = tl.load(head_gains + outputs, ~is_value, 1.0)
    acc = _multiply(
        *(x, x_tiles, weight, weight_tiles, tokens),
        *(OUTPUTS, DEPTH, PARTS, ROWS, COLUMNS, STEP, TRANSPOSED, PREFETCH, OVERLAP),
    )
    if bias is not None:
        acc += biases
    if head_gains is not None:
        scale = tl.math.rsqrt(tl.sum(acc * acc, 1) / COLUMNS + EPSILON)[:, None]
        acc *= tl.where(is_value, 1.0, scale) * gains
    a, b = tl.split(tl.permute(tl.reshape(acc, [ROWS, 2, HALF]), (0, 2, 1)))
    if head < HEADS:
        out = queries + (rows * HEADS + head) * COLUMNS + channels
    else:
        out = cache + (slot * (2 * KV_HEADS) + head - HEADS) * COLUMNS + channels
    tl.store(out, a * c - b * s, inside)
    tl.store(out + HALF, b * c + a * s, inside)


def _launch(
    kernel: Any, plan: Plan, x: Tensor, weight: Tensor, *args: Any, parts: int = 1, **constants: Any
) -> None:
    (rows, depth), outputs = x.shape, weight.shape[0]
    grid = triton.cdiv(rows, plan.rows), triton.cdiv(outputs, plan.columns), parts
    constants |= {"OUTPUTS": outputs, "DEPTH": depth, "PARTS": parts, **overlapping(x.device)}
    constants["PREFETCH"] = plan.prefetches and weight.nbytes <= MOST_PREFETCHED_BYTES
    # Only Hopper gains by it, and Triton cannot compile it for a B200.
    plan = plan._replace(transposed=plan.transposed and is_hopper(x.device))

    def run(tiling: Tiling) -> None:
        x_tiles = tiles_of(x, plan.rows, tiling["STEP"])
        weight_tiles = tiles_of(weight, plan.columns, tiling["STEP"])
        kernel[grid](x, x_tiles, weight, weight_tiles, rows, *args, **constants, **tiling)

    variant = kernel.__name__, x.device, *constants.values()
    with_first_that_fits(plan.tilings(triton.cdiv(depth, parts)), run, variant)


def product(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, add: bool = False
) -> None:
    """Write the product's parts to `out` [parts, rows, outputs], or `add` it to its one part."""
    _launch(_product, plan, x, weight, bias, out, parts=len(out), ADD=add)


def expand(x: Tensor, weight: Tensor) -> Tensor:
    rows, width = x.shape[0], weight.shape[0] // 2
    out = x.new_empty(rows, width)
    plan = in_one_wave(plans_for(rows).expand, rows, weight)
    _launch(_expand, plan, x, weight, out)
    return out


def queries(
    x: Tensor, layer: LayerWeights, layout: TokenLayout, cache: Tensor, epsilon: float
) -> Tensor:
    """Return the rotated queries [rows, heads, head width], and cache the keys and values."""
    rows, (kv_heads, head_width) = x.shape[0], cache.shape[2:]
    heads = layer.qkv.shape[0] // head_width - 2 * kv_heads
    out = x.new_empty(rows, heads, head_width)
    _launch(
        _queries_keys_and_values,
        plans_for(rows).qkv._replace(columns=head_width),
        *(x, layer.qkv, layer.qkv_bias, layer.head_gains),
        *(layout.cos, layout.sin, layout.slots, out, cache),
        HEADS=heads,
        KV_HEADS=kv_heads,
        EPSILON=epsilon,
    )
    return out
