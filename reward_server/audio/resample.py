"""Band-limited resampling on the device, for rates in a simple ratio such as 24 to 16 kHz."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

ZERO_CROSSINGS = 32
CUTOFF = 0.96  # of the lower Nyquist frequency
KAISER_BETA = 8.0
BLOCK = 32  # periods of the ratio per matrix row: fewer overlapping copies, a few more products


@cache
def _filter(inputs: int, outputs: int, device: torch.device) -> tuple[Tensor, int]:
    """[inputs + 2 x margin, outputs]: a block of samples and its margins to the new block."""
    cutoff = CUTOFF * min(1, outputs / inputs)
    margin = math.ceil(ZERO_CROSSINGS / cutoff)
    sources = torch.arange(-margin, inputs + margin, dtype=torch.float64)
    distance = (sources[:, None] - torch.arange(outputs).double() * inputs / outputs) * cutoff
    inside = (1 - (distance / ZERO_CROSSINGS).square()).clamp(min=0)
    window = torch.special.i0(KAISER_BETA * inside.sqrt()) * (inside > 0)
    taps = torch.sinc(distance) * window
    return (taps / taps.sum(0)).float().to(device), margin


def resampled_length(samples: int, source_rate: int, target_rate: int) -> int:
    return samples * target_rate // source_rate


def resample(audio: Tensor, source_rate: int, target_rate: int) -> Tensor:
    """[..., samples] to the new rate. Zeros appended to a row do not change its samples."""
    if source_rate == target_rate:
        return audio
    common = math.gcd(source_rate, target_rate)
    inputs, outputs = source_rate // common * BLOCK, target_rate // common * BLOCK
    taps, margin = _filter(inputs, outputs, audio.device)
    samples = audio.shape[-1]
    blocks = F.pad(audio, (margin, margin + -samples % inputs)).unfold(-1, len(taps), inputs)
    return (blocks @ taps).flatten(-2)[..., : resampled_length(samples, source_rate, target_rate)]
