"""Linear layers in fp8. Each is defined here in plain PyTorch, and runs as a fused kernel."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from reward_server.runtime.ops import is_fused

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights [..., outputs, inputs] in fp8, and the fp32 scale of each output."""
    scales = weight.float().abs().amax(-1).clamp(min=1e-12) / LARGEST
    return (weight / scales[..., None]).to(FP8), scales


class Fp8Linear(NamedTuple):
    """It computes `(x @ weight.T) * scales + bias`, for an `x` in fp8."""

    weight: Tensor
    scales: Tensor
    bias: Tensor

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        out = x.new_empty(len(x), len(self.weight), dtype=dtype)
        return self._run(x, None, out, add=False)

    def then_gelu(self, x: Tensor, gain: Tensor) -> Tensor:
        """Return GELU's tanh form of the result, times the number `gain`, in fp8."""
        return self._run(x, gain, x.new_empty(len(x), len(self.weight)), add=False)

    def add_to(self, total: Tensor, x: Tensor) -> None:
        self._run(x, None, total, add=True)

    def _run(self, x: Tensor, gain: Tensor | None, out: Tensor, add: bool) -> Tensor:
        if is_fused(x):
            from reward_server.runtime.kernels import fp8 as kernels

            kernels.product(x, *self, gain, out, add)
            return out
        y = F.linear(x.float(), self.weight.float()) * self.scales + self.bias
        if gain is not None:
            y = F.gelu(y, approximate="tanh") * gain
        return out.add_(y) if add else out.copy_(y)
