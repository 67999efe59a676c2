"""BiCodec's way in: wav2vec2 features to semantic tokens, and a mel to global ones."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.audio.features import slaney_filters
from reward_server.codecs.spark.backbone import Backbone, Resamplings
from reward_server.codecs.spark.config import CODES, SAMPLE_RATE, BiCodecConfig
from reward_server.codecs.spark.speaker import SpeakerTokenizer
from reward_server.runtime.layers import Conv
from reward_server.runtime.packing import Packing

GAP = 3  # the reach of a convolution


class FeatureEncoder(nn.Module):
    def __init__(self, config: BiCodecConfig) -> None:
        super().__init__()
        self.encoder = Backbone(config.feature_width, config.encoder, config.encoder.layers)
        self.downsample = Resamplings(config.encoder)
        self.project = nn.Linear(config.encoder.width, config.width)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        return self.project(self.downsample(self.encoder(x, packing), packing))


class BiCodecTokenizer(nn.Module):
    def __init__(self, config: BiCodecConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = FeatureEncoder(config)
        self.to_code = Conv(config.width, config.code_width, 1)
        self.codebook = nn.Embedding(CODES, config.code_width)
        self.speaker = SpeakerTokenizer(config)
        self.eval().requires_grad_(False)

    def semantic_tokens(self, features: Tensor) -> Tensor:
        """[frames, wav2vec2's width] to [frames]: the nearest codes by angle."""
        packing = Packing.of([len(features)], GAP, features.device)
        (x,) = packing.unpack(
            self.to_code(self.encoder(packing.pack([features]), packing), packing)
        )
        return (x @ F.normalize(self.codebook.weight, dim=1).T).argmax(1)

    def mel(self, speech: Tensor) -> Tensor:
        """[samples] to linear magnitudes [frames, bins]."""
        mel, device = self.config.mel, speech.device
        window = torch.hann_window(mel.window, device=device)
        spectrum = torch.stft(speech, mel.fft, mel.hop, mel.window, window, return_complex=True)
        filters = slaney_filters(SAMPLE_RATE, mel.fft, mel.bins, mel.max_hz, device, mel.min_hz)
        return spectrum.abs().T @ filters

    def global_tokens(self, speech: Tensor) -> Tensor:
        return self.speaker(self.mel(speech))
