"""Operations on packed `[frames, channels]` tensors.

Each is defined here in plain PyTorch. Half-precision CUDA inference goes to a fused kernel
that computes the same function.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.runtime.packing import Packing
from reward_server.runtime.padding import Padding

_fusing = ContextVar("fusing", default=True)


@contextmanager
def unfused() -> Iterator[None]:
    """Use the plain definitions in half precision too."""
    token = _fusing.set(False)
    try:
        yield
    finally:
        _fusing.reset(token)


def is_fused(x: Tensor, *widths: int) -> bool:
    """Whether kernels take `x`. They hold each of `widths` in one tile."""
    return (
        x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and not torch.is_grad_enabled()
        and _fusing.get()
        and all(width in (32, 64, 128, 256) for width in widths)
    )


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    """x + sin²(αx) / α, with one α a channel. Zeros stay zeros."""
    if is_fused(x):
        from reward_server.runtime.kernels import conv as kernels

        return kernels.snake(x, alpha)
    return torch.addcmul(x, (x * alpha).sin().square(), (alpha + 1e-9).reciprocal())


def conv(
    x: Tensor,
    packing: Packing,
    taps: Tensor,
    bias: Tensor,
    *,
    left: int,
    dilation: int = 1,
    norm_mish: nn.LayerNorm | None = None,
    gelu: bool = False,
    snake_alpha: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Convolve along frames, then apply the given options in the order they are listed.

    `taps` is [out, kernel, in] and its first tap looks `left` frames back. The gaps of `x`
    must be zeros; those of the result are.
    """
    if is_fused(x, *([len(bias)] if norm_mish else [])):
        from reward_server.runtime.kernels import conv as kernels

        return kernels.conv(
            x, packing, taps, bias, left, dilation, norm_mish, gelu, snake_alpha, shift, residual
        )
    y = _convolve(x, taps, bias, left, dilation)
    if norm_mish is not None:
        y = F.mish(norm_mish(y))
    if gelu:
        y = F.gelu(y)
    if snake_alpha is not None:
        y = snake(y, snake_alpha)
    if shift is not None:
        y = y + shift
    if residual is not None:
        y = y + residual
    return packing.clear_gaps(y)


def _convolve(x: Tensor, taps: Tensor, bias: Tensor, left: int, dilation: int) -> Tensor:
    frames, reach = x.shape[0], (taps.shape[1] - 1) * dilation
    if x.is_cuda and not torch.is_grad_enabled():
        # cuDNN plans anew for every length and rounds to TF32; matrix products do neither.
        padded = F.pad(x, (0, 0, left, reach - left))
        y = bias.repeat(frames, 1)
        for tap in range(taps.shape[1]):
            y.addmm_(padded[tap * dilation : tap * dilation + frames], taps[:, tap].T)
        return y
    # As a channels-last image of height 1, which the libraries convolve without a transpose.
    padding = max(left, reach - left)
    image = x[None, None].permute(0, 3, 1, 2)
    weight = taps[:, None].permute(0, 3, 1, 2)
    y = F.conv2d(image, weight, bias, padding=(0, padding), dilation=(1, dilation))
    return y[0, :, 0].t()[padding - left : padding - left + frames].contiguous()


def layer_norm(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    if is_fused(x, x.shape[1]):
        from reward_server.runtime.kernels import transformer as kernels

        return kernels.layer_norm(x, norm)
    return norm(x)


def project_and_feed_forward(
    x: Tensor,
    attended: Tensor,
    packing: Packing,
    project: nn.Linear,
    norm: nn.LayerNorm,
    expand: nn.Linear,
    contract: nn.Linear,
) -> Tensor:
    """All of a pre-norm GELU transformer block that follows attention. Gaps become zeros."""
    if is_fused(x, x.shape[1]) and packing.fine:

        def linear(x: Tensor, layer: nn.Linear, **options: Any) -> Tensor:
            return conv(x, packing, layer.weight[:, None], layer.bias, left=0, **options)

        x = linear(attended, project, residual=x)
        return linear(linear(layer_norm(x, norm), expand, gelu=True), contract, residual=x)
    if is_fused(x, x.shape[1]) and attended.shape[1] % 64 == 0:
        from reward_server.runtime.kernels import transformer as kernels

        return kernels.project_and_feed_forward(
            x, attended, packing.live, project, norm, expand, contract
        )
    x = x + project(attended)
    return packing.clear_gaps(x + contract(F.gelu(expand(norm(x)))))


def attention(
    qkv: Tensor,
    packing: Packing | Padding,
    heads: int,
    relative: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """Full self-attention within each sequence: [frames, 3 x width] to [frames, width].

    `relative` is Transformer-XL's (table, content bias, position bias). The table is
    [2L - 1, width] and its row L - 1 + i - j belongs to query i and key j. The biases are
    [heads, head width]. The gaps of the result are undefined.
    """
    if isinstance(packing, Padding):
        rows = qkv.reshape(*packing.mask.shape, -1)
        return _attend(rows, heads, relative, packing.mask).flatten(0, 1)
    if is_fused(qkv, qkv.shape[1] // (3 * heads)):
        from reward_server.runtime.kernels import attention as kernels

        return kernels.attention(qkv, packing.tiles, heads, relative)
    length, gap = packing.lengths[0], packing.starts[0]
    if packing == Packing.of([length] * len(packing.lengths), gap, packing.device):
        # Evenly spaced sequences of one length, as in training, are a batch already.
        slots = qkv[gap:].unflatten(0, (-1, length + gap))
        attended = F.pad(_attend(slots[:, :length], heads, relative), (0, 0, 0, gap))
        return F.pad(attended.flatten(0, 1), (0, 0, gap, 0))
    return packing.pack([_attend(row[None], heads, relative)[0] for row in packing.unpack(qkv)])


def _attend(
    qkv: Tensor,
    heads: int,
    relative: tuple[Tensor, Tensor, Tensor] | None,
    keys: Tensor | None = None,
) -> Tensor:
    """[batch, length, 3 x width] to [batch, length, width]. `keys` is false for padding."""
    q, k, v = qkv.reshape(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    bias = None
    if relative is not None:
        table, content_bias, position_bias = relative
        length, centre = q.shape[2], len(table) // 2
        table = table[centre - length + 1 : centre + length].unflatten(1, (heads, -1))
        by_distance = (q + position_bias[:, None]) @ table.permute(1, 2, 0) * q.shape[3] ** -0.5
        index = torch.arange(length, device=q.device)
        distance = index[:, None] - index + length - 1
        bias = by_distance.gather(3, distance.expand(*q.shape[:2], -1, -1))
        q = q + content_bias[:, None]
    if keys is not None:
        absent = torch.zeros_like(keys, dtype=q.dtype).masked_fill(~keys, -torch.inf)[:, None, None]
        bias = absent if bias is None else bias + absent
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(2)
