"""The blocks of CosyVoice3's estimator, with their matrix products in fp8.

Each product's input is scaled by a bound that follows from the weights and the time alone. So no
value can overflow, and a frame's result does not depend on its batch. The bounds are loose, but
fp8 is as precise over a range of 28,000 to 1.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from reward_server.families.cosyvoice.dit import EPSILON, DitEstimator
from reward_server.runtime import ops
from reward_server.runtime.attention import attention
from reward_server.runtime.fp8 import FP8, LARGEST, Fp8Linear, quantise
from reward_server.runtime.packing import Packing


class _Stacked:
    """One linear layer of every block."""

    def __init__(self, blocks: Any, name: str) -> None:
        layers = [getattr(block, name) for block in blocks]
        self._weights, self.scales = quantise(torch.stack([layer.weight for layer in layers]))
        self._bias = torch.stack([layer.bias for layer in layers]).float()
        self._norms = torch.stack([layer.weight.float().norm(dim=1) for layer in layers])

    def output_bound(self, input_norm: Tensor, outputs: slice = slice(None)) -> Tensor:
        """Bound these outputs in each block, [blocks, 1], by Cauchy and Schwarz's inequality."""
        return (input_norm * self._norms + self._bias.abs())[:, outputs].amax(1, keepdim=True)

    def layers(self, input_bound: Tensor, gain: Tensor | float) -> list[Fp8Linear]:
        """Each takes inputs scaled so that their bound is fp8's, and gives outputs times `gain`."""
        scales = self.scales * (input_bound / LARGEST * gain)
        return list(map(Fp8Linear, self._weights, scales, self._bias * gain))


class _Fp8Blocks:
    """It takes the place of `DitEstimator.run_blocks`."""

    def __init__(self, blocks: Any) -> None:
        self._heads = blocks[0].heads
        names = "qkv", "project", "expand", "contract"
        self._stacks = [_Stacked(blocks, name) for name in names]

    def __call__(
        self, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, packing: Packing
    ) -> tuple[Tensor, Tensor]:
        qkv, project, expand, contract = self._stacks
        width = x.shape[1]
        # Each is [attention or feed-forward, blocks, width].
        shift, scale, gate = modulation.float().view(-1, 2, 3, width).permute(2, 1, 0, 3)
        norms = width**0.5 * (1 + scale).abs().amax(2, True) + shift.norm(dim=2, keepdim=True)
        shift, scale = shift * (LARGEST / norms), (1 + scale) * (LARGEST / norms) - 1

        values = slice(2 * qkv.scales.shape[1] // 3, None)
        value_bound = qkv.output_bound(norms[0], values)  # Attention only averages the values.
        qkv_gain = torch.ones_like(qkv.scales)
        qkv_gain[:, values] = LARGEST / value_bound
        hidden_bound = expand.output_bound(norms[1])  # GELU makes nothing larger.
        blocks = zip(
            qkv.layers(norms[0], qkv_gain),
            project.layers(value_bound, gate[0]),
            expand.layers(norms[1], 1.0),
            contract.layers(hidden_bound, gate[1]),
            *(LARGEST / hidden_bound, shift.unbind(1), scale.unbind(1)),
            strict=True,
        )
        offset = x.new_zeros(width, dtype=torch.float32)
        for to_qkv, from_heads, to_hidden, from_hidden, hidden_gain, shifts, scales in blocks:
            normed = ops.modulate(x, offset, shifts[0], scales[0], EPSILON, FP8)
            rotated = ops.rotate_first_head(to_qkv(normed, x.dtype), cos, sin)
            from_heads.add_to(x, attention(rotated, packing, self._heads, dtype=FP8))
            normed = ops.modulate(x, offset, shifts[1], scales[1], EPSILON, FP8)
            from_hidden.add_to(x, to_hidden.then_gelu(normed, hidden_gain))
        return x, offset


@torch.no_grad()
def in_fp8(estimator: DitEstimator) -> DitEstimator:
    """Return an estimator that shares all its other weights with this one."""
    quantised: Any = copy.copy(estimator)
    quantised.run_blocks = _Fp8Blocks(estimator.blocks)
    return quantised
