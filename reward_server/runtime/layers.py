"""Convolution layers over packed tensors, with weights shaped as in PyTorch's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.runtime import ops
from reward_server.runtime.packing import Packing


def _uniform(fan_in: int, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5)


class Conv(nn.Module):
    """Keeps the frame rate. Centred, unless `left` says how many frames it looks back."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, *, dilation: int = 1, left: int | None = None
    ) -> None:
        super().__init__()
        # Shaped [out, in, kernel] but stored [out, kernel, in], as `ops.conv` reads it.
        self.weight = nn.Parameter(_uniform(inputs * kernel, outputs, kernel, inputs).mT)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.dilation = dilation
        self.left = (kernel - 1) * dilation // 2 if left is None else left

    def forward(self, x: Tensor, packing: Packing, **options: Any) -> Tensor:
        taps = self.weight.transpose(1, 2).contiguous()
        return ops.conv(
            x, packing, taps, self.bias, left=self.left, dilation=self.dilation, **options
        )


def _in_three_strides(weight: Tensor, stride: int, padding: int) -> Tensor:
    """[a, b, kernel] to [a, b, 3, stride]: the taps in the previous, own and next frame."""
    before = stride - padding
    return F.pad(weight, (before, 3 * stride - before - weight.shape[2])).unflatten(2, (3, stride))


class Upsample(nn.Module):
    """A transposed convolution, computed as all `stride` output phases at the input's rate."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(_uniform(inputs * kernel // stride, inputs, outputs, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.stride = stride

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """`packing` is the layout of `x`."""
        padding = (self.weight.shape[2] - self.stride) // 2
        taps = _in_three_strides(self.weight, self.stride, padding).flip(2)
        taps = taps.permute(3, 1, 2, 0).flatten(0, 1).contiguous()
        y = ops.conv(x, packing, taps, self.bias.repeat(self.stride), left=1)
        return y.view(-1, len(self.bias))


class Downsample(nn.Module):
    """A convolution two strides wide, computed on frames folded `stride` to a row."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(_uniform(inputs * 2 * stride, outputs, inputs, 2 * stride))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.stride = stride

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """`packing` is the layout of the result."""
        taps = _in_three_strides(self.weight, self.stride, self.stride // 2)
        taps = taps.permute(0, 2, 3, 1).flatten(2).contiguous()
        return ops.conv(x.view(packing.size, -1), packing, taps, self.bias, left=1)
