"""Triton kernels behind `update.ops`, with their gradients. No length makes one compile again."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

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
def _rotate_heads(source, target, c, s, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """Copy one token's heads, turning each by the angles whose cosines and sines are given."""
    HALF_WIDTH: tl.constexpr = c.shape[1]
    heads = tl.arange(0, BLOCK)[:, None]
    offsets = heads * (2 * HALF_WIDTH) + tl.arange(0, HALF_WIDTH)[None, :]
    a = tl.load(source + offsets, heads < HEADS, 0.0).to(tl.float32)
    b = tl.load(source + offsets + HALF_WIDTH, heads < HEADS, 0.0).to(tl.float32)
    tl.store(target + offsets, a * c - b * s, heads < HEADS)
    tl.store(target + offsets + HALF_WIDTH, b * c + a * s, heads < HEADS)


@triton.jit
def _split_and_rotate(
    qkv,
    q,
    k,
    v,
    cos,
    sin,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Fill q, k and v from `qkv`. Backward, fill `qkv` from them, and turn the other way."""
    token = tl.program_id(0).to(tl.int64)
    angles = token * (HEAD_WIDTH // 2) + tl.arange(0, HEAD_WIDTH // 2)[None, :]
    c, s = tl.load(cos + angles), tl.load(sin + angles)
    one, zero = tl.full(c.shape, 1.0, tl.float32), tl.zeros(c.shape, tl.float32)
    joined_q = qkv + token * ((HEADS + 2 * KV_HEADS) * HEAD_WIDTH)
    joined_k = joined_q + HEADS * HEAD_WIDTH
    joined_v = joined_k + KV_HEADS * HEAD_WIDTH
    q += token * (HEADS * HEAD_WIDTH)
    k += token * (KV_HEADS * HEAD_WIDTH)
    v += token * (KV_HEADS * HEAD_WIDTH)
    if BACKWARD:
        _rotate_heads(q, joined_q, c, -s, HEADS, BLOCK)
        _rotate_heads(k, joined_k, c, -s, KV_HEADS, BLOCK)
        _rotate_heads(v, joined_v, one, zero, KV_HEADS, BLOCK)
    else:
        _rotate_heads(joined_q, q, c, s, HEADS, BLOCK)
        _rotate_heads(joined_k, k, c, s, KV_HEADS, BLOCK)
        _rotate_heads(joined_v, v, one, zero, KV_HEADS, BLOCK)


def _launch_split_and_rotate(
    qkv: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *, backward: bool
) -> None:
    tokens, heads, head_width = q.shape
    block = triton.next_power_of_2(heads)
    _split_and_rotate[(tokens,)](
        qkv, q, k, v, cos, sin, heads, k.shape[1], head_width, block, backward
    )


class SplitAndRotate(torch.autograd.Function):
    """Maps `qkv` to the rotated q and k, and v, each as [tokens, heads, head width]."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        head_width = 2 * cos.shape[1]
        heads = qkv.shape[1] // head_width - 2 * kv_heads
        q, k, v = (
            qkv.new_empty(len(qkv), count, head_width) for count in (heads, kv_heads, kv_heads)
        )
        _launch_split_and_rotate(qkv, q, k, v, cos, sin, backward=False)
        ctx.save_for_backward(cos, sin)
        ctx.width = qkv.shape[1]
        return q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        q, k, v = (grad.contiguous() for grad in grads)
        qkv = q.new_empty(len(q), ctx.width)
        _launch_split_and_rotate(qkv, q, k, v, cos, sin, backward=True)
        return qkv, None, None, None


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
