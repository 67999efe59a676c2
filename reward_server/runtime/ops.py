"""Operations on packed `[frames, channels]` tensors.

Each is defined here in plain PyTorch. From Ampere on, half-precision inference goes to a fused
kernel that computes the same function.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.runtime.devices import runs_kernels
from reward_server.runtime.packing import Packing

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
    """Say whether a fused kernel can take `x`, if it must hold each of `widths` in one tile."""
    return (
        runs_kernels(x.device)
        and x.dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn)
        and not torch.is_grad_enabled()
        and _fusing.get()
        and all(width in (32, 64, 128, 256) for width in widths)
    )


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    """Compute x + sin²(αx) / β. Zeros stay zeros.

    `alpha` holds α and β as [2, channels], or is [channels] where they are equal.
    """
    if is_fused(x):
        from reward_server.runtime.kernels import conv as kernels

        return kernels.snake(x, alpha)
    alpha, beta = alpha.expand(2, -1)
    return torch.addcmul(x, (x * alpha).sin().square(), (beta + 1e-9).reciprocal())


def conv(
    x: Tensor,
    packing: Packing,
    taps: Tensor,
    bias: Tensor,
    *,
    left: int,
    dilation: int = 1,
    norm: nn.LayerNorm | None = None,
    activation: Literal["mish", "gelu"] | None = None,
    snake_alpha: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Convolve along frames, then apply the given options in the order they are listed.

    `taps` is [out, kernel, in a group] and its first tap looks `left` frames back. The gaps of
    `x` must be zeros; those of the result are.
    """
    if packing.prefixes and left > 0:
        packing.lend_context(x, left)
    groups = int(x.shape[1] // taps.shape[2])
    # The kernel needs all the outputs of a norm, or of a group, in one tile.
    tile_widths = [len(bias) // groups] if norm is not None or groups > 1 else []
    if is_fused(x, *tile_widths):
        from reward_server.runtime.kernels import conv as kernels

        return kernels.conv(
            x, packing, taps, bias, left, dilation, norm, activation, snake_alpha, shift, residual
        )
    if x.is_cuda and not torch.is_grad_enabled():
        # cuDNN plans anew for every length and rounds to TF32; matrix products do neither.
        y = _conv_by_products(x, taps, bias, left, dilation, groups)
    else:
        y = _conv_as_image(x, taps, bias, left, dilation, groups)
    if norm is not None:
        y = norm(y)
    if activation is not None:
        y = getattr(F, activation)(y)
    if snake_alpha is not None:
        y = snake(y, snake_alpha)
    if shift is not None:
        y = y + shift
    if residual is not None:
        y = y + residual
    return packing.clear_gaps(y)


def _conv_by_products(
    x: Tensor, taps: Tensor, bias: Tensor, left: int, dilation: int, groups: int
) -> Tensor:
    """Convolve by adding up one matrix product for each tap."""
    frames = x.shape[0]
    right = (taps.shape[1] - 1) * dilation - left
    padded = F.pad(x, (0, 0, left, right))
    y = bias.repeat(frames, 1)
    for tap in range(taps.shape[1]):
        shifted = padded[tap * dilation : tap * dilation + frames]
        weight = taps[:, tap]
        if groups == 1:
            y.addmm_(shifted, weight.T)
        elif groups == len(bias) == x.shape[1]:  # depthwise
            y.addcmul_(shifted, weight[:, 0])
        else:
            shifted = shifted.unflatten(1, (groups, -1))
            weight = weight.unflatten(0, (groups, -1))
            y += torch.einsum("fgi,goi->fgo", shifted, weight).flatten(1)
    return y


def _conv_as_image(
    x: Tensor, taps: Tensor, bias: Tensor, left: int, dilation: int, groups: int
) -> Tensor:
    """Convolve as a channels-last image of height 1, which needs no transposed copy."""
    frames = x.shape[0]
    right = (taps.shape[1] - 1) * dilation - left
    padding = max(left, right)  # conv2d pads both sides alike, so the excess is cut off below
    image = x[None, None].permute(0, 3, 1, 2)
    weight = taps[:, None].permute(0, 3, 1, 2)
    y = F.conv2d(image, weight, bias, padding=(0, padding), dilation=(1, dilation), groups=groups)
    return y[0, :, 0].t()[padding - left : padding - left + frames].contiguous()


def linear(x: Tensor, layer: nn.Linear, packing: Packing, **options: Any) -> Tensor:
    """Apply `layer` as a convolution of one tap, with the options of `conv`. Gaps become zeros."""
    return conv(x, packing, layer.weight[:, None], layer.bias, left=0, **options)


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
    next_norm: nn.LayerNorm | None,
) -> tuple[Tensor, Tensor | None]:
    """Run all of a pre-norm GELU transformer block that follows attention. Gaps become zeros.

    Also return the result's `next_norm`, which is the input of the next block's attention.
    """
    if is_fused(x, x.shape[1]) and packing.graphed:
        # With so few frames, the single kernel's large tiles would leave most of the GPU idle.
        x = linear(attended, project, packing, residual=x)
        hidden = linear(layer_norm(x, norm), expand, packing, activation="gelu")
        x = linear(hidden, contract, packing, residual=x)
    elif is_fused(x, x.shape[1]) and attended.shape[1] % 64 == 0:
        from reward_server.runtime.kernels import transformer as kernels

        return kernels.project_and_feed_forward(
            x, attended, packing.live, project, norm, expand, contract, next_norm
        )
    else:
        x = x + project(attended)
        x = packing.clear_gaps(x + contract(F.gelu(expand(norm(x)))))
    return x, None if next_norm is None else layer_norm(x, next_norm)


def modulate(
    x: Tensor,
    offset: Tensor,
    shift: Tensor,
    scale: Tensor,
    epsilon: float,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return the layer norm of `x + offset`, with a gain of `1 + scale`, in `dtype` if given.

    `offset` is in fp32.
    """
    if is_fused(x) and x.shape[1].bit_count() == 1:  # the width must be a power of two
        from reward_server.runtime.kernels import dit as kernels

        return kernels.modulate(x, offset, shift, scale, epsilon, dtype)
    total = x + offset.to(shift.dtype)
    normed = F.layer_norm(total, (len(shift),), 1 + scale, shift, epsilon)
    return normed if dtype is None else normed.to(dtype)


def add_gated_product(x: Tensor, inputs: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
    """Return `x + gate * (inputs @ weight.T)`. This may overwrite `x`."""
    if is_fused(x):
        # With the gate in the weights, the matrix product adds to `x` as it writes.
        return x.addmm_(inputs, (gate[:, None] * weight).T)
    return x + gate * F.linear(inputs, weight)


def rotate_first_head(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent pairs among the first channels of q and k. This may overwrite `qkv`.

    `cos` and `sin` are [frames, pairs].
    """
    if is_fused(qkv, 2 * cos.shape[1]):
        from reward_server.runtime.kernels import dit as kernels

        return kernels.rotate_first_head(qkv, cos, sin)
    q, k, v = qkv.chunk(3, dim=1)
    head_width = 2 * cos.shape[1]
    parts = []
    for x in (q, k):
        a, b = x[:, 0:head_width:2].float(), x[:, 1:head_width:2].float()
        pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=2)
        parts += [pairs.flatten(1).to(qkv.dtype), x[:, head_width:]]
    return torch.cat([*parts, v], dim=1)


def linear_gelu(x: Tensor, layer: nn.Linear, approximate: str = "none") -> Tensor:
    """Apply `layer`, then GELU.

    The fused path always takes the tanh form, which is off by about as much as fp16 rounds.
    """
    if is_fused(x):
        return torch._addmm_activation(layer.bias, x, layer.weight.T, use_gelu=True)
    return F.gelu(layer(x), approximate=approximate)


def linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if is_fused(x):
        return torch._addmm_activation(bias, x, weight.T)
    return F.linear(x, weight, bias).relu_()


class Memory(NamedTuple):
    """A depthwise convolution along frames, which `add_and_layer_norm` adds as well."""

    values: Tensor  # [frames, width], whose gaps may hold anything
    taps: Tensor  # [kernel, width] in fp32
    left: int  # how many frames the first tap looks back
    packing: Packing


def add_and_layer_norm(
    x: Tensor, update: Tensor, norm: nn.LayerNorm, memory: Memory | None = None
) -> Tensor:
    """Add to the residual stream `x` in place, and return its norm in `update`'s type.

    `x` is of `norm`'s type, which is fp32 if there is a memory.
    """
    # With a memory, the kernel needs a width that is a power of two.
    if is_fused(update) and (memory is None or x.shape[1].bit_count() == 1):
        from reward_server.runtime.kernels import sanm as kernels

        if memory is None:
            return kernels.add_and_layer_norm(x, update, norm)
        return kernels.add_and_layer_norm(x, update, norm, *memory)
    x += update
    if memory is not None:
        values = memory.packing.clear_gaps(memory.values.to(x.dtype, copy=True))
        taps = memory.taps.T[:, :, None]
        x += conv(values, memory.packing, taps, x.new_zeros(x.shape[1]), left=memory.left)
    return norm(x).to(update.dtype)
