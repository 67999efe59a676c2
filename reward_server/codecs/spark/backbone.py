"""The stacks of ConvNeXt blocks on either side of the semantic codebook."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.codecs.spark.config import BackboneConfig
from reward_server.runtime import ops
from reward_server.runtime.layers import Conv
from reward_server.runtime.packing import Packing

EPSILON = 1e-6


class Norm(nn.LayerNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=EPSILON)

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return super().forward(x)


class SpeakerNorm(nn.Module):
    """A layer norm whose gain and bias come from each row's speaker."""

    def __init__(self, width: int, speaker_width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Linear(speaker_width, width), nn.Linear(speaker_width, width)

    def forward(self, x: Tensor, speakers: Tensor, packing: Packing) -> Tensor:
        scale, shift = (layer(speakers)[packing.owner] for layer in (self.scale, self.shift))
        return torch.addcmul(shift, F.layer_norm(x, x.shape[1:], eps=EPSILON), scale)


def _norm(width: int, speaker_width: int) -> nn.Module:
    return SpeakerNorm(width, speaker_width) if speaker_width else Norm(width)


class Block(nn.Module):
    def __init__(self, config: BackboneConfig, speaker_width: int) -> None:
        super().__init__()
        width = config.width
        self.dwconv, self.norm = Conv(width, width, 7, groups=width), _norm(width, speaker_width)
        self.pwconv1, self.pwconv2 = (
            nn.Linear(width, config.hidden),
            nn.Linear(config.hidden, width),
        )
        self.gamma = nn.Parameter(torch.full((width,), 1 / config.layers))

    def forward(self, x: Tensor, speakers: Tensor | None, packing: Packing) -> Tensor:
        hidden = ops.linear_gelu(
            self.norm(self.dwconv(x, packing), speakers, packing), self.pwconv1
        )
        return packing.clear_gaps(torch.addcmul(x, self.gamma, self.pwconv2(hidden)))


class Backbone(nn.Module):
    def __init__(
        self, inputs: int, config: BackboneConfig, layers: int, speaker_width: int = 0
    ) -> None:
        super().__init__()
        self.embed, self.norm = Conv(inputs, config.width, 7), _norm(config.width, speaker_width)
        self.convnext = nn.ModuleList(Block(config, speaker_width) for _ in range(layers))
        self.final_layer_norm = Norm(config.width)

    def forward(self, x: Tensor, packing: Packing, speakers: Tensor | None = None) -> Tensor:
        """The gaps of `x` may hold anything, and those of the result do."""
        x = self.norm(self.embed(packing.clear_gaps(x), packing), speakers, packing)
        x = packing.clear_gaps(x)
        for block in self.convnext:
            x = block(x, speakers, packing)
        return self.final_layer_norm(x)


class Resamplings(nn.ModuleList):
    """At a ratio of 1, each sums three paths that all pass their input through."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(Backbone(config.width, config, 2) for _ in range(config.resamplings))

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        for backbone in self:
            x = backbone(3 * x, packing)
        return x
