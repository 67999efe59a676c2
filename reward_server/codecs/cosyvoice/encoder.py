"""The flow's encoders: token embeddings at 25 Hz to features at 50 Hz."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.codecs.cosyvoice.config import FRAMES_PER_TOKEN, DitFlowConfig, UnetFlowConfig
from reward_server.runtime.attention import attention
from reward_server.runtime.layers import Conv
from reward_server.runtime.packing import Packing


def distance_encoding(longest: int, width: int, device: torch.device) -> Tensor:
    """[2 x longest - 1, width]: interleaved sines and cosines of 1 - longest ... longest - 1."""
    distances = torch.arange(1 - longest, longest, device=device)
    rates = torch.exp(torch.arange(0, width, 2, device=device) * -(math.log(10000) / width))
    angles = distances[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class Block(nn.Module):
    """Attention by relative position, then a Swish feed-forward layer.

    The residual stream stays in fp32 whatever the weights' type: it starts sqrt(width) times
    as large as what a block adds to it.
    """

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, eps=1e-12)
        self.qkv = nn.Linear(width, 3 * width)
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, width // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, width // heads))
        self.project = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width, eps=1e-12)
        self.expand = nn.Linear(width, hidden)
        self.contract = nn.Linear(hidden, width)

    def forward(self, x: Tensor, distances: Tensor, packing: Packing) -> Tensor:
        dtype = self.qkv.weight.dtype
        relative = (self.position(distances.to(dtype)), self.content_bias, self.position_bias)
        qkv = self.qkv(self.attention_norm(x).to(dtype))
        x = x + self.project(attention(qkv, packing, len(self.content_bias), relative))
        return x + self.contract(F.silu(self.expand(self.feed_forward_norm(x).to(dtype))))


class Embed(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x.to(self.linear.weight.dtype)).float()) * x.shape[1] ** 0.5


class LookAhead(nn.Module):
    def __init__(self, width: int, hidden: int, tokens: int) -> None:
        super().__init__()
        self.ahead = Conv(width, hidden, tokens + 1, left=0)
        self.back = Conv(hidden, width, 3, left=2)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """A streaming row's last tokens lie in the gap after it, and are read only here."""
        hidden = F.leaky_relu(self.ahead(x.to(self.ahead.weight.dtype), packing))
        return x + self.back(hidden, packing)


class RepeatingEncoder(nn.Module):
    """CosyVoice3's. It is so small that it stays in fp32."""

    def __init__(self, config: DitFlowConfig) -> None:
        super().__init__()
        self.look = LookAhead(config.encoder_width, config.lookahead_width, config.lookahead)

    def forward(self, x: Tensor, given: Packing, tokens: Packing, frames: Packing) -> Tensor:
        return self.look(given.clear_gaps(x), tokens).repeat_interleave(FRAMES_PER_TOKEN, dim=0)

    def cast_matrices(self, dtype: torch.dtype) -> None:
        pass


class Encoder(nn.Module):
    """CosyVoice2's."""

    def __init__(self, config: UnetFlowConfig) -> None:
        super().__init__()
        width = config.encoder_width

        def blocks(count: int) -> nn.ModuleList:
            return nn.ModuleList(
                Block(width, config.encoder_heads, config.encoder_hidden) for _ in range(count)
            )

        self.token_embed = Embed(width)
        self.look = LookAhead(width, width, config.lookahead)
        self.token_blocks = blocks(config.token_blocks)
        self.smooth = Conv(width, width, 2 * FRAMES_PER_TOKEN + 1, left=2 * FRAMES_PER_TOKEN)
        self.frame_embed = Embed(width)
        self.frame_blocks = blocks(config.frame_blocks)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, given: Packing, tokens: Packing, frames: Packing) -> Tensor:
        """[given.size, width] to [frames.size, width], in fp32. Gaps are undefined.

        `tokens` is `given` without those that are there only to be looked ahead to.
        """
        dtype = self.smooth.weight.dtype
        x = self.look(given.clear_gaps(self.token_embed(x)), tokens)
        x = tokens.clear_gaps(_run(self.token_blocks, x, tokens))
        x = self.smooth(x.to(dtype).repeat_interleave(FRAMES_PER_TOKEN, dim=0), frames)
        return self.norm(_run(self.frame_blocks, self.frame_embed(x), frames))

    def cast_matrices(self, dtype: torch.dtype) -> None:
        self.to(dtype)
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.float()


def _run(blocks: nn.ModuleList, x: Tensor, packing: Packing) -> Tensor:
    distances = distance_encoding(max(packing.lengths), x.shape[1], x.device)
    for block in blocks:
        x = block(x, distances, packing)
    return x
