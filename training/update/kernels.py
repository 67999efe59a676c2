"""Triton kernels behind `update.ops`, with their gradients. No length makes one compile again."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from training.generation.architecture import Architecture

SWIGLU_BLOCK = 1024  # channels in one program
NORM_GRADIENT_ROWS = 16  # in one program, which sums their gradients for the gain


@triton.jit
def _add_and_normalise(
    x, update, gain, total, normed, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPSILON: tl.constexpr
):
    channels = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + channels
    inside = channels < WIDTH
    row = tl.load(x + offsets, inside, 0.0)
    if update is not None:
        row += tl.load(update + offsets, inside, 0.0).to(tl.float32)
    tl.store(total + offsets, row, inside)
    scale = tl.math.rsqrt(tl.sum(row * row) / WIDTH + EPSILON)
    tl.store(normed + offsets, row * scale * tl.load(gain + channels, inside, 0.0), inside)


@triton.jit(do_not_specialize=["tokens"])
def _add_and_normalise_backward(
    total,
    gain,
    total_grad,
    normed_grad,
    x_grad,
    update_grad,
    gain_grads,
    tokens,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
):
    channels = tl.arange(0, BLOCK)
    gains = tl.load(gain + channels, channels < WIDTH, 0.0)
    gain_grad = tl.zeros([BLOCK], tl.float32)
    for index in range(ROWS):
        token = tl.program_id(0).to(tl.int64) * ROWS + index
        offsets = token * WIDTH + channels
        inside = (channels < WIDTH) & (token < tokens)
        row = tl.load(total + offsets, inside, 0.0)
        incoming = tl.load(normed_grad + offsets, inside, 0.0).to(tl.float32)
        scale = tl.math.rsqrt(tl.sum(row * row) / WIDTH + EPSILON)
        unit = row * scale
        gain_grad += incoming * unit
        unit_grad = incoming * gains
        grad = scale * (unit_grad - unit * (tl.sum(unit_grad * unit) / WIDTH))
        grad += tl.load(total_grad + offsets, inside, 0.0)
        tl.store(x_grad + offsets, grad, inside)
        tl.store(update_grad + offsets, grad, inside)
    tl.store(gain_grads + tl.program_id(0) * WIDTH + channels, gain_grad, channels < WIDTH)


class AddAndNormalise(torch.autograd.Function):
    """`ops.add_and_normalise` in one kernel each way."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, gain: Tensor, epsilon: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        total = torch.empty_like(x)
        normed = torch.empty_like(x, dtype=dtype)
        width = x.shape[1]
        _add_and_normalise[(len(x),)](
            x, update, gain, total, normed, width, triton.next_power_of_2(width), epsilon
        )
        ctx.save_for_backward(total, gain)
        ctx.epsilon = epsilon
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, total_grad: Tensor, normed_grad: Tensor) -> Any:
        total, gain = ctx.saved_tensors
        tokens, width = total.shape
        programs = triton.cdiv(tokens, NORM_GRADIENT_ROWS)
        x_grad = torch.empty_like(total)
        update_grad = torch.empty_like(total, dtype=normed_grad.dtype)
        gain_grads = total.new_empty(programs, width)
        _add_and_normalise_backward[(programs,)](
            total,
            gain,
            total_grad.contiguous(),
            normed_grad.contiguous(),
            x_grad,
            update_grad,
            gain_grads,
            tokens,
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            EPSILON=ctx.epsilon,
            ROWS=NORM_GRADIENT_ROWS,
        )
        _, update_needs_grad, gain_needs_grad, _, _ = ctx.needs_input_grad
        return (
            x_grad,
            update_grad if update_needs_grad else None,
            gain_grads.sum(0) if gain_needs_grad else None,
            None,
            None,
        )


@triton.jit
def _load_halves(heads, offsets, inside):
    a = tl.load(heads + offsets, inside, 0.0)
    b = tl.load(heads + offsets + offsets.shape[1], inside, 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _store_halves(heads, offsets, inside, a, b):
    tl.store(heads + offsets, a, inside)
    tl.store(heads + offsets + offsets.shape[1], b, inside)


@triton.jit
def _mean_of_halves(a, b):
    return tl.sum(a + b, 1)[:, None] / (2 * a.shape[1])


@triton.jit
def _rotate_heads(
    qkv,
    heads,
    gains,
    qkv_grad,
    gain_grads,
    c,
    s,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
):
    """Fill one token's `heads` from the FIRST of `qkv` on, normalised if there are `gains`.

    Each is turned by the angles whose cosines and sines are given. With a `qkv_grad`, this goes
    backward: `heads` holds their gradients, and that and `gain_grads` are filled.
    """
    HALF_WIDTH: tl.constexpr = c.shape[1]
    numbers = tl.arange(0, BLOCK)[:, None]
    inside = numbers < HEADS
    apart = numbers * (2 * HALF_WIDTH) + tl.arange(0, HALF_WIDTH)[None, :]
    joined = apart + FIRST * 2 * HALF_WIDTH
    if gains is not None or qkv_grad is None:
        a, b = _load_halves(qkv, joined, inside)
    if gains is not None:
        scale = tl.math.rsqrt(_mean_of_halves(a * a, b * b) + EPSILON)
        unit_a, unit_b = a * scale, b * scale
        gain_a, gain_b = _load_halves(gains, joined, inside)
        a, b = unit_a * gain_a, unit_b * gain_b
    if qkv_grad is None:
        _store_halves(heads, apart, inside, a * c - b * s, b * c + a * s)
    else:
        a, b = _load_halves(heads, apart, inside)
        a, b = a * c + b * s, b * c - a * s
        if gains is not None:
            _store_halves(gain_grads, joined, inside, a * unit_a, b * unit_b)
            a, b = a * gain_a, b * gain_b
            along = _mean_of_halves(a * unit_a, b * unit_b)
            a, b = scale * (a - unit_a * along), scale * (b - unit_b * along)
        _store_halves(qkv_grad, joined, inside, a, b)


@triton.jit
def _split_and_rotate(
    qkv,
    gains,
    cos,
    sin,
    q,
    k,
    v,
    qkv_grad,
    gain_grads,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
):
    """Run `_rotate_heads` for one token's q, k and v. The last have no norm, and do not turn."""
    VALUES: tl.constexpr = HEADS + KV_HEADS  # the first of their heads
    token = tl.program_id(0).to(tl.int64)
    angles = token * (HEAD_WIDTH // 2) + tl.arange(0, HEAD_WIDTH // 2)[None, :]
    c, s = tl.load(cos + angles), tl.load(sin + angles)
    one, zero = tl.full(c.shape, 1.0, tl.float32), tl.zeros(c.shape, tl.float32)
    if qkv is not None:
        qkv += token * ((VALUES + KV_HEADS) * HEAD_WIDTH)
    if qkv_grad is not None:
        qkv_grad += token * ((VALUES + KV_HEADS) * HEAD_WIDTH)
    if gain_grads is not None:
        gain_grads += token * (VALUES * HEAD_WIDTH)
    q += token * (HEADS * HEAD_WIDTH)
    k += token * (KV_HEADS * HEAD_WIDTH)
    v += token * (KV_HEADS * HEAD_WIDTH)
    _rotate_heads(qkv, q, gains, qkv_grad, gain_grads, c, s, 0, HEADS, BLOCK, EPSILON)
    _rotate_heads(qkv, k, gains, qkv_grad, gain_grads, c, s, HEADS, KV_HEADS, BLOCK, EPSILON)
    _rotate_heads(qkv, v, None, qkv_grad, None, one, zero, VALUES, KV_HEADS, BLOCK, EPSILON)


class SplitAndRotate(torch.autograd.Function):
    """Maps `qkv` to the normalised and rotated q and k, and v, as [tokens, heads, head width]."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        gains: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        architecture: Architecture,
    ) -> tuple[Tensor, Tensor, Tensor]:
        head_width, kv_heads = architecture.head_width, architecture.kv_heads
        heads = qkv.shape[1] // head_width - 2 * kv_heads
        q, k, v = (
            qkv.new_empty(len(qkv), count, head_width) for count in (heads, kv_heads, kv_heads)
        )
        ctx.sizes = heads, kv_heads, head_width, triton.next_power_of_2(heads), architecture.epsilon
        _split_and_rotate[(len(qkv),)](qkv, gains, cos, sin, q, k, v, None, None, *ctx.sizes)
        ctx.save_for_backward(None if gains is None else qkv, gains, cos, sin)
        ctx.shape = qkv.shape
        return q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        qkv, gains, cos, sin = ctx.saved_tensors
        q, k, v = (grad.contiguous() for grad in grads)
        qkv_grad = q.new_empty(ctx.shape)
        gain_grads = None if gains is None else gains.new_empty(len(q), *gains.shape)
        _split_and_rotate[(len(q),)](
            qkv, gains, cos, sin, q, k, v, qkv_grad, gain_grads, *ctx.sizes
        )
        return qkv_grad, None if gain_grads is None else gain_grads.sum(0), None, None, None


def causal_attention(q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor, longest: int) -> Tensor:
    """Run torch's own FlashAttention on sequences that lie end to end.

    The operator is called directly, since its public wrapper takes shared key heads only in
    later versions of torch than the oldest that we support.
    """
    attended, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        boundaries,
        boundaries,
        longest,
        longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
    )
    return attended.flatten(1)


@triton.jit
def _swiglu(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = x + row * (2 * WIDTH) + channels
    inside = channels < WIDTH
    gate = tl.load(source, inside).to(tl.float32)
    value = tl.load(source + WIDTH, inside).to(tl.float32)
    tl.store(out + row * WIDTH + channels, gate * tl.sigmoid(gate) * value, inside)


@triton.jit
def _swiglu_backward(hidden, gated, hidden_grad, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """`gated` comes as the gradient of the gated values, and leaves as those values themselves."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    offsets = token * (2 * WIDTH) + channels
    gate = tl.load(hidden + offsets, inside).to(tl.float32)
    value = tl.load(hidden + offsets + WIDTH, inside).to(tl.float32)
    incoming = tl.load(gated + token * WIDTH + channels, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(hidden_grad + offsets, incoming * value * (sigmoid + silu * (1.0 - sigmoid)), inside)
    tl.store(hidden_grad + offsets + WIDTH, incoming * silu, inside)
    tl.store(gated + token * WIDTH + channels, silu * value, inside)


class SwigluAndContract(torch.autograd.Function):
    """`ops.swiglu_and_contract`. The gated values are computed again rather than kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, contract: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, contract)
        width = hidden.shape[1] // 2
        gated = hidden.new_empty(len(hidden), width)
        _swiglu[(len(hidden), triton.cdiv(width, SWIGLU_BLOCK))](hidden, gated, width, SWIGLU_BLOCK)
        return gated @ contract.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, contract = ctx.saved_tensors
        gated = grad @ contract
        hidden_grad = torch.empty_like(hidden)
        width = gated.shape[1]
        _swiglu_backward[(len(hidden), triton.cdiv(width, SWIGLU_BLOCK))](
            hidden, gated, hidden_grad, width, SWIGLU_BLOCK
        )
        return hidden_grad, grad.T @ gated
