"""A voice as global tokens: from a mel to them, and from them to the decoder's vector."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.codecs.spark.config import DIGITS, GLOBAL_TOKENS, LEVELS, BiCodecConfig

# Spark-TTS fixes these in code.
TDNN_WIDTH, TDNN_SPLITS, SQUEEZED_WIDTH = 512, 8, 128
HEADS, HEAD_WIDTH, PERCEIVER_LAYERS = 8, 64, 2


def _place_values(device: torch.device) -> Tensor:
    return LEVELS ** torch.arange(DIGITS, device=device)


class SpeakerVector(nn.Module):
    def __init__(self, config: BiCodecConfig) -> None:
        super().__init__()
        self.from_digits = nn.Linear(DIGITS, config.latent_width)
        self.to_vector = nn.Linear(config.latent_width * GLOBAL_TOKENS, config.width)

    def forward(self, tokens: Tensor) -> Tensor:
        """[rows, 32] to [rows, width]."""
        digits = tokens[..., None] // _place_values(tokens.device) % LEVELS
        return self.to_vector(self.from_digits(digits / (LEVELS // 2) - 1).mT.flatten(1))


class ConvUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding="same")
        self.bn = nn.BatchNorm1d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(F.relu(self.conv(x)))


class TdnnBlock(nn.Module):
    """Slices of the channels convolved in a chain, then gated by the clip's mean."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        part = TDNN_WIDTH // TDNN_SPLITS
        self.before, self.after = ConvUnit(TDNN_WIDTH, TDNN_WIDTH), ConvUnit(TDNN_WIDTH, TDNN_WIDTH)
        self.chain = nn.ModuleList(
            ConvUnit(part, part, 3, dilation) for _ in range(TDNN_SPLITS - 1)
        )
        self.squeeze = nn.Linear(TDNN_WIDTH, SQUEEZED_WIDTH)
        self.excite = nn.Linear(SQUEEZED_WIDTH, TDNN_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.before(x).chunk(TDNN_SPLITS, dim=1))
        for index, unit in enumerate(self.chain):
            parts[index] = unit(parts[index] + parts[index - 1] if index else parts[0])
        hidden = self.after(torch.cat(parts, dim=1))
        return x + hidden * self.excite(F.relu(self.squeeze(hidden.mean(2)))).sigmoid()[..., None]


class PerceiverLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width * 8 // 3
        self.to_q = nn.Linear(width, HEADS * HEAD_WIDTH, bias=False)
        self.to_kv = nn.Linear(width, 2 * HEADS * HEAD_WIDTH, bias=False)
        self.to_out = nn.Linear(HEADS * HEAD_WIDTH, width, bias=False)
        self.expand, self.contract = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, latents: Tensor, context: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(1, (HEADS, -1)).transpose(0, 1)
            for part in (self.to_q(latents), *self.to_kv(torch.cat([latents, context])).chunk(2, 1))
        )
        attended = F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
        latents = latents + self.to_out(attended)
        value, gate = self.expand(latents).chunk(2, dim=1)
        return latents + self.contract(F.gelu(gate) * value)


class SpeakerTokenizer(nn.Module):
    """ECAPA-TDNN's frames, drawn together by a perceiver and rounded."""

    def __init__(self, config: BiCodecConfig) -> None:
        super().__init__()
        width = config.latent_width
        self.entry = ConvUnit(config.mel.bins, TDNN_WIDTH, 5)
        self.tdnn = nn.ModuleList(TdnnBlock(dilation) for dilation in (2, 3, 4))
        self.merge = nn.Conv1d(3 * TDNN_WIDTH, 3 * TDNN_WIDTH, 1)
        self.to_context = nn.Linear(3 * TDNN_WIDTH, width)
        self.latents = nn.Parameter(torch.randn(GLOBAL_TOKENS, width))
        self.perceiver = nn.ModuleList(PerceiverLayer(width) for _ in range(PERCEIVER_LAYERS))
        self.gain = nn.Parameter(torch.ones(width))
        self.to_digits = nn.Linear(width, DIGITS)

    def perceive(self, mel: Tensor) -> Tensor:
        """[frames, bins] to [32, width]."""
        outputs = [self.entry(mel.T[None])]
        for block in self.tdnn:
            outputs.append(block(outputs[-1]))
        context = self.to_context(F.relu(self.merge(torch.cat(outputs[1:], dim=1)))[0].T)
        latents: Tensor = self.latents
        for layer in self.perceiver:
            latents = layer(latents, context)
        return F.normalize(latents, dim=1) * math.sqrt(len(self.gain)) * self.gain

    def bounded(self, latents: Tensor) -> Tensor:
        """[32, 6], which round to -2, -1, 0 or 1."""
        span = (LEVELS - 1) * 1.001 / 2
        return (self.to_digits(latents) + math.atanh(0.5 / span)).tanh() * span - 0.5

    def forward(self, mel: Tensor) -> Tensor:
        digits = self.bounded(self.perceive(mel)).round().long() + LEVELS // 2
        return (digits * _place_values(mel.device)).sum(1)
