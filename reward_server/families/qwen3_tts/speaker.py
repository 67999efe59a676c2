"""The speaker network, an ECAPA-TDNN, whose vector the policy takes as one of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reward_server.audio.features import prompt_mel


class _Delay(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(
            inputs, outputs, kernel, dilation=dilation, padding="same", padding_mode="reflect"
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).relu()


class _Block(nn.Module):
    """A chain of convolutions over parts of the channels, which are then weighed by their means."""

    def __init__(self, width: int, kernel: int, dilation: int, parts: int, squeezed: int) -> None:
        super().__init__()
        part = width // parts
        self.tdnn1 = _Delay(width, width)
        chain = nn.ModuleList(_Delay(part, part, kernel, dilation) for _ in range(parts - 1))
        self.res2net_block: Any = nn.ModuleDict({"blocks": chain})
        self.tdnn2 = _Delay(width, width)
        self.se_block: Any = nn.ModuleDict(
            {"conv1": nn.Conv1d(width, squeezed, 1), "conv2": nn.Conv1d(squeezed, width, 1)}
        )

    def forward(self, x: Tensor) -> Tensor:
        chain = self.res2net_block.blocks
        parts = list(self.tdnn1(x).chunk(len(chain) + 1))
        for n, link in enumerate(chain, 1):
            parts[n] = link(parts[n] + parts[n - 1] if n > 1 else parts[n])
        y = self.tdnn2(torch.cat(parts))
        squeezed = self.se_block.conv1(y.mean(1, keepdim=True)).relu()
        return x + y * self.se_block.conv2(squeezed).sigmoid()


class EcapaTdnn(nn.Module):
    """Maps one clip at 24 kHz to its vector. It takes a model's `speaker_encoder_config`."""

    def __init__(
        self,
        enc_dim: int = 1024,
        enc_channels: Sequence[int] = (512, 512, 512, 512, 1536),
        enc_kernel_sizes: Sequence[int] = (5, 3, 3, 3, 1),
        enc_dilations: Sequence[int] = (1, 2, 3, 4, 1),
        enc_attention_channels: int = 128,
        enc_res2net_scale: int = 8,
        enc_se_channels: int = 128,
        mel_dim: int = 128,
        **_: Any,
    ) -> None:
        super().__init__()
        first, *middle, last = zip(enc_channels, enc_kernel_sizes, enc_dilations, strict=True)
        blocks = (_Block(*sizes, enc_res2net_scale, enc_se_channels) for sizes in middle)
        width = last[0]
        self._bins = mel_dim
        self.blocks = nn.ModuleList([_Delay(mel_dim, *first), *blocks])
        self.mfa = _Delay(width, *last)
        self.asp: Any = nn.ModuleDict(
            {
                "tdnn": _Delay(3 * width, enc_attention_channels),
                "conv": nn.Conv1d(enc_attention_channels, width, 1),
            }
        )
        self.fc = nn.Conv1d(2 * width, enc_dim, 1)

    def forward(self, clip: Tensor) -> Tensor:
        x = prompt_mel(clip, None, fft=1024, bins=self._bins).T
        outputs = []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        x = self.mfa(torch.cat(outputs[1:]))
        overall = _mean_and_deviation(x, 1 / x.shape[1]).expand(-1, x.shape[1])
        weights = self.asp.conv(self.asp.tdnn(torch.cat([x, overall])).tanh()).softmax(1)
        return self.fc(_mean_and_deviation(x, weights))[:, 0]


def _mean_and_deviation(x: Tensor, weights: Tensor | float) -> Tensor:
    """Map [channels, frames] to [2 x channels, 1]."""
    mean = (weights * x).sum(1, keepdim=True)
    variance = (weights * (x - mean).square()).sum(1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()])
