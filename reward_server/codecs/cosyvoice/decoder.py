"""Tokens to waveform: the flow and the vocoder behind one call."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from reward_server.codecs.cosyvoice.checkpoint import load_checkpoint
from reward_server.codecs.cosyvoice.config import SAMPLE_RATE, CosyVoiceConfig, read_config
from reward_server.codecs.cosyvoice.flow import Flow
from reward_server.codecs.cosyvoice.hift import Hift
from reward_server.codecs.prompt import Prompt
from reward_server.runtime.packing import upload

DECODER_FILES = ("flow.pt", "hift.pt")


class Decoder(nn.Module):
    sample_rate = SAMPLE_RATE

    def __init__(self, config: CosyVoiceConfig) -> None:
        super().__init__()
        self.config = config
        self.flow = Flow(config.flow)
        self.hift = Hift(config.hift)
        self.requires_grad_(False)

    @classmethod
    def load(cls, folder: Path, flow_steps: int | None = None) -> Decoder:
        decoder = cls(read_config(folder).with_steps(flow_steps))
        load_checkpoint(decoder.flow, folder / "flow.pt")
        load_checkpoint(decoder.hift, folder / "hift.pt")
        return decoder

    @property
    def device(self) -> torch.device:
        return self.flow.noise.device

    def accelerated(self, dtype: torch.dtype) -> Decoder:
        """A half-precision copy, which on CUDA runs on fused kernels."""
        fast = copy.deepcopy(self)
        fast.flow.accelerate(dtype)
        fast.hift.accelerate(dtype)
        return fast

    @torch.inference_mode()
    def mels(self, tokens: Sequence[Sequence[int]], prompts: Sequence[Prompt]) -> list[Tensor]:
        joined = upload(np.concatenate(tokens, dtype=np.int64), self.device)
        return self.flow(joined.split([len(row) for row in tokens]), prompts)

    @torch.inference_mode()
    def forward(
        self, tokens: Sequence[Sequence[int]], prompts: Sequence[Prompt], seeds: Sequence[int]
    ) -> list[Tensor]:
        """One waveform a row, on the device. Rows are non-empty and their codes in range."""
        return self.hift(self.mels(tokens, prompts), seeds)
