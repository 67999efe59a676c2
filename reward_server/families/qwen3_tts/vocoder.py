"""The decoder's convolutions, from latents to samples. All of them look only back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from reward_server.families.qwen3_tts.config import DOUBLINGS, FRAME_SAMPLES, RATES, CodecSizes
from reward_server.runtime import ops
from reward_server.runtime.layers import Conv, Upsample
from reward_server.runtime.packing import Packing

GAP_FRAMES = 3  # No single convolution looks further back.
REACH_FRAMES = 10  # Nor do all of them together.
_KERNEL = 7
_DILATIONS = (1, 3, 9)


def causal_conv(inputs: int, outputs: int, kernel: int, dilation: int = 1, groups: int = 1) -> Conv:
    left = (kernel - 1) * dilation
    return Conv(inputs, outputs, kernel, dilation=dilation, left=left, groups=groups)


class _CausalUpsample(Upsample):
    """Its kernel is whole strides wide, and what would follow the last frame is cut off."""

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        taps = self.weight.unflatten(2, (-1, self.stride)).flip(2)
        taps = taps.permute(3, 1, 2, 0).flatten(0, 1).contiguous()  # [stride x out, frames, in]
        y = ops.conv(x, packing, taps, self.bias.repeat(self.stride), left=taps.shape[1] - 1)
        return y.view(-1, len(self.bias))


class _SnakeBeta(nn.Module):
    """It stores logarithms, and gives `ops.snake` its α and β."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(width))
        self.beta = nn.Parameter(torch.zeros(width))

    def forward(self) -> Tensor:
        return torch.stack([self.alpha, self.beta]).exp()


class _Doubling(nn.Module):
    """A transposed convolution, and then a ConvNeXt block."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.up = _CausalUpsample(width, width, rate, rate)
        self.dwconv = causal_conv(width, width, _KERNEL, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1 = nn.Linear(width, 4 * width)
        self.pwconv2 = nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        x, packing = self.up(x, packing), packing.scaled(self.up.stride)
        hidden = ops.linear_gelu(self.norm(self.dwconv(x, packing)), self.pwconv1)
        return packing.clear_gaps(torch.addcmul(x, self.gamma, self.pwconv2(hidden)))


class _Unit(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.act1 = _SnakeBeta(width)
        self.conv1 = causal_conv(width, width, _KERNEL, dilation)
        self.act2 = _SnakeBeta(width)
        self.conv2 = causal_conv(width, width, 1)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        hidden = self.conv1(ops.snake(x, self.act1()), packing, snake_alpha=self.act2())
        return self.conv2(hidden, packing, residual=x)


class _Stage(nn.Module):
    """It halves the width and raises the rate."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.act = _SnakeBeta(width)
        self.up = _CausalUpsample(width, width // 2, 2 * rate, rate)
        self.units = nn.ModuleList(_Unit(width // 2, dilation) for dilation in _DILATIONS)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        x = self.up(ops.snake(x, self.act()), packing)
        for unit in self.units:
            x = unit(x, packing.scaled(self.up.stride))
        return x


class CausalVocoder(nn.Module):
    """Maps packed latents [frames, width] to samples [frames, 1920]."""

    def __init__(self, sizes: CodecSizes) -> None:
        super().__init__()
        width = sizes.decoder_dim
        self.doublings = nn.ModuleList(_Doubling(sizes.latent_dim, rate) for rate in DOUBLINGS)
        self.first = causal_conv(sizes.latent_dim, width, _KERNEL)
        self.stages = nn.ModuleList(_Stage(width >> n, rate) for n, rate in enumerate(RATES))
        self.act = _SnakeBeta(width >> len(RATES))
        self.last = causal_conv(width >> len(RATES), 1, _KERNEL)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        stage: Any
        for stage in self.doublings:
            x, packing = stage(x, packing), packing.scaled(stage.up.stride)
        x = self.first(x, packing)
        for stage in self.stages:
            x, packing = stage(x, packing), packing.scaled(stage.up.stride)
        x = self.last(ops.snake(x, self.act()), packing)
        return x.float().clamp(-1, 1).view(-1, FRAME_SAMPLES)
