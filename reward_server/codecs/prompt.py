"""What a decoder needs to know about a voice."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Prompt:
    tokens: Tensor  # [n] int64
    mel: Tensor  # [2n, 80]
    speaker: Tensor  # [192]

    def ending(self, tokens: int) -> Prompt:
        """Its last `tokens`, which lead into the rollout. The speaker is the whole's."""
        return Prompt(self.tokens[-tokens:], self.mel[-2 * tokens :], self.speaker)

    def to(self, device: torch.device) -> Prompt:
        return Prompt(self.tokens.to(device), self.mel.to(device), self.speaker.to(device))
