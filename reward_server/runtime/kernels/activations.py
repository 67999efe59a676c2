"""Normalisation and activations on a tile, for use inside kernels."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def layer_norm(x, gain, bias, EPSILON: tl.constexpr):
    """Normalise `x`, which is [rows, all channels]. `gain` and `bias` are pointers."""
    channels = tl.arange(0, x.shape[1])
    centred = x - tl.sum(x, 1)[:, None] * (1.0 / x.shape[1])
    scale = tl.math.rsqrt(tl.sum(centred * centred, 1) * (1.0 / x.shape[1]) + EPSILON)
    scaled = centred * scale[:, None] * tl.load(gain + channels).to(tl.float32)[None, :]
    return scaled + tl.load(bias + channels).to(tl.float32)[None, :]


@triton.jit
def padded_layer_norm(x, gain, bias, WIDTH: tl.constexpr, EPSILON: tl.constexpr):
    """`layer_norm` of the first WIDTH channels of `x`. The others must be zeros."""
    channels = tl.arange(0, x.shape[1])[None, :]
    centred = tl.where(channels < WIDTH, x - tl.sum(x, 1)[:, None] * (1.0 / WIDTH), 0.0)
    scale = tl.math.rsqrt(tl.sum(centred * centred, 1) * (1.0 / WIDTH) + EPSILON)
    scaled = centred * scale[:, None] * tl.load(gain + channels, channels < WIDTH).to(tl.float32)
    return scaled + tl.load(bias + channels, channels < WIDTH).to(tl.float32)


@triton.jit
def gelu(x):
    """Compute GELU's tanh form with the hardware's tanh.

    It differs from exact GELU by about as much as fp16 rounds. An fp16 tile is taken two values
    at a time, and any other in fp32.
    """
    # The constants are sqrt(2 / pi), and 0.044715 times that.
    if x.dtype == tl.float16:
        inner = x * (0.7978845608 + 0.0356774081 * x * x)
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f16x2 $0, $1;", "=r,r", [inner], dtype=tl.float16, is_pure=True, pack=2
        )
    else:
        x = x.to(tl.float32)
        inner = x * (0.7978845608 + 0.0356774081 * x * x)
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [inner], dtype=tl.float32, is_pure=True, pack=1
        )
    half = 0.5 * x
    return half + half * tanh


@triton.jit
def mish(x):
    # tanh(softplus(x)) = n / (n + 2), with n = e^x (e^x + 2). It rounds to 1 beyond x = 20.
    exp = tl.exp(tl.minimum(x, 20.0))
    n = exp * (exp + 2.0)
    return x * libdevice.fast_dividef(n, n + 2.0)


@triton.jit
def snake(x, alphas, inside, TO_BETA: tl.constexpr):
    """`alphas` points to each column's α, and its β lies TO_BETA values further on."""
    sine = libdevice.fast_sinf(x * tl.load(alphas, inside, 1.0).to(tl.float32))
    return x + sine * sine * (1.0 / (tl.load(alphas + TO_BETA, inside, 1.0).to(tl.float32) + 1e-9))
