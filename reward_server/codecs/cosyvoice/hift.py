"""The HiFT vocoder: mel frames to a 24 kHz waveform, by filtering an excitation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.codecs.cosyvoice.config import MEL_BINS, SAMPLES_PER_FRAME, HiftConfig
from reward_server.codecs.cosyvoice.short_stft import ShortStft
from reward_server.codecs.cosyvoice.source import Excitation, PitchPredictor
from reward_server.runtime import ops
from reward_server.runtime.layers import Conv, Downsample, Upsample
from reward_server.runtime.packing import Packing

MAX_MAGNITUDE = 100.0


class ResidualUnit(nn.Module):
    def __init__(self, width: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.alpha1, self.alpha2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.conv1 = Conv(width, width, kernel, dilation=dilation)
        self.conv2 = Conv(width, width, kernel)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        hidden = self.conv1(ops.snake(x, self.alpha1), packing, snake_alpha=self.alpha2)
        return self.conv2(hidden, packing, residual=x)


class ResidualStack(nn.ModuleList):
    def __init__(self, width: int, kernel: int, dilations: Sequence[int]) -> None:
        super().__init__(ResidualUnit(width, kernel, dilation) for dilation in dilations)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        for unit in self:
            x = unit(x, packing)
        return x


class Filter(nn.Module):
    """Mel and the excitation's spectrum to the waveform's log magnitudes and phases."""

    def __init__(self, config: HiftConfig) -> None:
        super().__init__()
        self.config = config
        bins, rates = config.fft_size + 2, config.upsample_rates
        self.conv_pre = Conv(MEL_BINS, config.width, 7)
        self.ups, self.source_downs = nn.ModuleList(), nn.ModuleList()
        self.source_stacks, self.stacks = nn.ModuleList(), nn.ModuleList()
        for stage, rate in enumerate(rates):
            width, stride = config.width >> (stage + 1), math.prod(rates[stage + 1 :])
            self.ups.append(Upsample(2 * width, width, config.upsample_kernels[stage], rate))
            self.source_downs.append(
                Downsample(bins, width, stride) if stride > 1 else Conv(bins, width, 1)
            )
            self.source_stacks.append(
                ResidualStack(width, config.source_kernels[stage], config.source_dilations[stage])
            )
            self.stacks.extend(
                ResidualStack(width, kernel, dilations)
                for kernel, dilations in zip(config.kernels, config.dilations, strict=True)
            )
        self.conv_post = Conv(width, bins, 7)

    def forward(self, mel: Tensor, source: Tensor, packing: Packing) -> Tensor:
        config, dtype = self.config, self.conv_pre.weight.dtype
        x, source = self.conv_pre(mel.to(dtype), packing), source.to(dtype)
        count = len(config.kernels)
        for stage, rate in enumerate(config.upsample_rates):
            x = self.ups[stage](F.leaky_relu(x, config.slope), packing)
            last = stage == len(self.ups) - 1
            packing = packing.scaled(rate, extra=int(last))
            if last:  # a centred STFT has one more frame: reflect one in on the left
                x = x.roll(1, 0)
                x[packing.start_index] = x[packing.start_index + 2]
            x = x + self.source_stacks[stage](self.source_downs[stage](source, packing), packing)
            total = self.stacks[stage * count](x, packing)
            for index in range(1, count):
                total = total + self.stacks[stage * count + index](x, packing)
            x = total / count
        return self.conv_post(F.leaky_relu(x), packing).float()


class Hift(nn.Module):
    def __init__(self, config: HiftConfig) -> None:
        super().__init__()
        self.config = config
        self.pitch = PitchPredictor(config.pitch_width)
        self.excitation = Excitation(config)
        self.stft = ShortStft(config.fft_size, config.hop)
        self.filter = Filter(config)
        # In mel frames. Convolutions reach furthest in time just after the first upsampling.
        reach = max(conv.left for conv in self.filter.modules() if isinstance(conv, Conv))
        self.gap = max(3, math.ceil(reach / config.upsample_rates[0]))

    def accelerate(self, dtype: torch.dtype) -> None:
        self.filter.to(dtype)

    def forward(self, mels: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        """Each row's mel [n, 80] to its waveform [480 n]. Seeds choose the excitation noise."""
        packing = Packing.of([len(mel) for mel in mels], self.gap, mels[0].device)
        mel = packing.pack(mels)
        noise = self.excitation.noise(seeds, packing)
        source = self.excitation(self.pitch(mel, packing), noise, packing)
        waveform = self.render(mel, source, packing).clamp(-self.config.limit, self.config.limit)
        return [row.flatten() for row in packing.unpack(waveform)]

    def render(self, mel: Tensor, source: Tensor, packing: Packing) -> Tensor:
        """[frames, 80] and [frames, 480] to [frames, 480], not yet clipped."""
        hops = packing.scaled(SAMPLES_PER_FRAME // self.config.hop, extra=1)
        spectrum = self.stft(source.flatten(), packing.scaled(SAMPLES_PER_FRAME), hops)
        log_magnitude, angle = self.filter(mel, spectrum, packing).chunk(2, dim=1)
        magnitude, phase = log_magnitude.exp().clamp(max=MAX_MAGNITUDE), angle.sin()
        spectrum = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], dim=1)
        return self.stft.inverse(spectrum, hops).view(-1, SAMPLES_PER_FRAME)
