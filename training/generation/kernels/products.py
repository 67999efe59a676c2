"""A layer's matrix products, each in one kernel with the arithmetic that follows it."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from reward_server.runtime import is_hopper, launch
from training.generation.kernels.overlap import await_inputs, let_next_start, overlapping, prefetch
from training.generation.kernels.plans import Plan, plans_for
from training.generation.ops import TokenLayout
from training.generation.weights import LayerWeights


@triton.jit
def _add_product(acc, tile, weights, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.dot(weights, tl.trans(tile), acc)
    else:
        return tl.dot(tile, tl.trans(weights), acc)


@triton.jit
def _multiply(
    x,
    weight,
    outputs,
    tokens,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Return the numbers of ROWS rows of `x`, and their products with `outputs` of the weights.

    The grid's axes are the rows, the outputs, and the PARTS of the DEPTH input channels.
    """
    let_next_start(OVERLAP)
    STEPS: tl.constexpr = (DEPTH + STEP * PARTS - 1) // (STEP * PARTS)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start = 0 if PARTS == 1 else tl.program_id(2) * (STEPS * STEP)
    weight += outputs[:, None].to(tl.int64) * DEPTH
    if tl.program_id(0) == 0:
        ahead = start + tl.minimum(16 * tl.arange(0, 64), STEPS * STEP - 1)
        prefetch(weight + tl.minimum(ahead, DEPTH - 1)[None, :], OVERLAP)

    x += rows * DEPTH
    first = start + tl.arange(0, STEP)[None, :]
    COLUMNS: tl.constexpr = outputs.shape[0]
    acc = tl.zeros([COLUMNS, ROWS] if TRANSPOSED else [ROWS, COLUMNS], tl.float32)
    if STEPS == 1:
        weights = tl.load(weight + first, first < DEPTH, 0.0)
        await_inputs(OVERLAP)
        tile = tl.load(x + first, (first < DEPTH) & (rows < tokens), 0.0)
        acc = _add_product(acc, tile, weights, TRANSPOSED)
    else:
        await_inputs(OVERLAP)
        for step in range(STEPS):
            channels = first + step * STEP
            tile = tl.load(x + channels, (channels < DEPTH) & (rows < tokens), 0.0)
            weights = tl.load(weight + channels, channels < DEPTH, 0.0)
            acc = _add_product(acc, tile, weights, TRANSPOSED)
    return rows, tl.trans(acc) if TRANSPOSED else acc


@triton.jit
def _in_pairs(first, apart, COLUMNS: tl.constexpr):
    """List outputs from `first` on, each followed by the one that is `apart` after it."""
    columns = tl.arange(0, COLUMNS)
    return first + columns // 2 + columns % 2 * apart


@triton.jit
def _split_pairs(tile):
    return tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 2, 2]))


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x,
    weight,
    tokens,
    bias,
    out,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = tl.minimum(columns, WIDTH - 1)
    rows, acc = _multiply(x, weight, outputs, tokens, DEPTH, PARTS, ROWS, STEP, TRANSPOSED, OVERLAP)
    part = tl.program_id(2)
    if bias is not None:
        acc += tl.where(part == 0, tl.load(bias + outputs).to(tl.float32), 0.0)[None, :]
    out += (part * tokens + rows) * WIDTH + columns[None, :]
    inside = (rows < tokens) & (columns < WIDTH)[None, :]
    if ADD:
        acc += tl.load(out, inside, 0.0)
    tl.store(out, acc, inside)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    x,
    weight,
    tokens,
    out,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    first = tl.program_id(1) * (COLUMNS // 2)
    outputs = tl.minimum(_in_pairs(first, WIDTH, COLUMNS), 2 * WIDTH - 1)
    rows, acc = _multiply(x, weight, outputs, tokens, DEPTH, PARTS, ROWS, STEP, TRANSPOSED, OVERLAP)
    gates, values = _split_pairs(acc)
    columns = first + tl.arange(0, COLUMNS // 2)[None, :]
    gated = gates * tl.sigmoid(gates) * values
    tl.store(out + rows * WIDTH + columns, gated, (rows < tokens) & (columns < WIDTH))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _queries_keys_and_values(
    x,
    weight,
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
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program takes one head, of COLUMNS channels. Keys and values go into the cache."""
    HALF: tl.constexpr = COLUMNS // 2
    head = tl.program_id(1)
    outputs = _in_pairs(head * COLUMNS, HALF, COLUMNS)
    rows, acc = _multiply(x, weight, outputs, tokens, DEPTH, PARTS, ROWS, STEP, TRANSPOSED, OVERLAP)
    inside = rows < tokens
    is_value = head >= HEADS + KV_HEADS  # These have no norm, and turn by an angle of 0.
    if bias is not None:
        acc += tl.load(bias + outputs).to(tl.float32)[None, :]
    if head_gains is not None:
        scale = tl.math.rsqrt(tl.sum(acc * acc, 1) / COLUMNS + EPSILON)[:, None]
        acc *= tl.where(is_value, 1.0, scale * tl.load(head_gains + outputs, ~is_value)[None, :])
    a, b = _split_pairs(acc)
    channels = tl.arange(0, HALF)[None, :]
    c = tl.load(cos + rows * HALF + channels, inside & ~is_value, 1.0)
    s = tl.load(sin + rows * HALF + channels, inside & ~is_value, 0.0)
    slot = tl.load(slots + rows, inside, 0)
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
    constants |= {"DEPTH": depth, "PARTS": parts, **overlapping(x.device)}
    # Only Hopper gains by it, and Triton cannot compile it for a B200.
    plan = plan._replace(transposed=plan.transposed and is_hopper(x.device))
    tilings = plan.tilings(triton.cdiv(depth, parts))
    launch(kernel, lambda _: grid, tilings, x, weight, rows, *args, **constants)


def product(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, add: bool = False
) -> None:
    """Write the product's parts to `out` [parts, rows, outputs], or `add` it to its one part."""
    parts, _, width = out.shape
    _launch(_product, plan, x, weight, bias, out, parts=parts, WIDTH=width, ADD=add)


def expand(x: Tensor, weight: Tensor) -> Tensor:
    rows, width = x.shape[0], weight.shape[0] // 2
    out = x.new_empty(rows, width)
    _launch(_expand, plans_for(rows).expand, x, weight, out, WIDTH=width)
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
