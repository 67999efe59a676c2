"""A policy's steps over rows that are each one token of some sequence.

Each is defined here in plain PyTorch. From Ampere on, half precision goes to `FusedResidual`, whose
kernels compute the same functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from reward_server.runtime import runs_kernels
from training.generation.weights import LayerWeights


def is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether a policy's steps in this type go to the kernels, in the update too."""
    return dtype != torch.float32 and runs_kernels(device)


@dataclass(frozen=True)
class TokenLayout:
    """Where each row of a step lies in its sequence and in the cache.

    Whole prompts come first, then the rows that each continue a sequence by one token.
    """

    positions: Tensor  # within the row's sequence
    slots: Tensor  # in the cache, where a sequence's tokens are adjacent
    cos: Tensor  # [rows, head width / 2]
    sin: Tensor
    prompt_lengths: Sequence[int]
    longest: int | None = None  # that any sequence can ever be

    def part(self, rows: slice) -> TokenLayout:
        """Return the layout of some of its rows. It must have no whole prompts."""
        tensors = self.positions, self.slots, self.cos, self.sin
        positions, slots, cos, sin = (each[rows] for each in tensors)
        return TokenLayout(positions, slots, cos, sin, (), self.longest)

    @cached_property
    def history(self) -> tuple[Tensor, Tensor]:
        """The slots [rows, longest] of each continuing row's sequence, and which are real."""
        prompt_rows = sum(self.prompt_lengths)
        positions = self.positions[prompt_rows:, None]
        slots = self.slots[prompt_rows:, None]
        longest = int(positions.max()) + 1
        tokens_back = positions - torch.arange(longest, device=slots.device)
        return slots - tokens_back.clamp(min=0), (tokens_back >= 0)[:, None, None]


class Residual:
    """The residual stream [rows, width] in fp32, and the products that read it or add to it.

    `dtype` is that of the weights.
    """

    def __init__(self, x: Tensor, epsilon: float, dtype: torch.dtype) -> None:
        self._x = x
        self._epsilon = epsilon
        self._dtype = dtype

    def normalised(self, gain: Tensor) -> Tensor:
        return F.rms_norm(self._x, gain.shape, gain, self._epsilon).to(self._dtype)

    def attend(self, layer: LayerWeights, layout: TokenLayout, cache: Tensor) -> Tensor:
        """Store each row's keys and values in `cache`, and attend causally.

        `cache` is [slots, 2, key heads, head width]. The result is [rows, heads x head width].
        """
        qkv = F.linear(self.normalised(layer.attention_gain), layer.qkv, layer.qkv_bias)
        return _attend(normalise_heads(qkv, layer.head_gains, self._epsilon), layout, cache)

    def expand(self, gain: Tensor, weight: Tensor) -> Tensor:
        """Gate each odd channel of the product by the SiLU of the one before it."""
        gates, values = F.linear(self.normalised(gain), weight).unflatten(1, (-1, 2)).unbind(2)
        return F.silu(gates) * values

    def add_product(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self._x += F.linear(inputs, weight, bias)

    @staticmethod
    def logits(hidden: Tensor, head: Tensor, bias: Tensor) -> Tensor:
        """Return the head's product in fp32."""
        return F.linear(hidden.float(), head, bias)


def normalise_heads(qkv: Tensor, gains: Tensor | None, epsilon: float) -> Tensor:
    """Give each query and key head its RMS norm, if the model has `gains` for them."""
    if gains is None:
        return qkv
    heads = qkv[:, : gains.numel()].unflatten(1, gains.shape).float()
    normed = F.rms_norm(heads, gains.shape[1:], eps=epsilon) * gains
    return torch.cat([normed.flatten(1).to(qkv.dtype), qkv[:, gains.numel() :]], dim=1)


def _attend(qkv: Tensor, layout: TokenLayout, cache: Tensor) -> Tensor:
    kv_heads, head_width = cache.shape[2:]
    heads = qkv.unflatten(1, (-1, head_width))  # query heads, key heads, then value heads
    rotated = rotate(heads[:, :-kv_heads], layout.cos[:, None], layout.sin[:, None])
    q = rotated[:, :-kv_heads]
    kv = torch.stack([rotated[:, -kv_heads:], heads[:, -kv_heads:]], 1)
    cache[layout.slots] = kv

    attended = []
    start = 0
    for length in layout.prompt_lengths:
        attended.append(
            _attend_within_prompt(q[start : start + length], kv[start : start + length])
        )
        start += length
    if start < len(q):
        attended.append(_attend_to_cache(q[start:], layout, cache))
    return torch.cat(attended)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions to [rows, heads, head width], whose two halves make the pairs."""
    a, b = x.chunk(2, dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).to(x.dtype)


def _attend_within_prompt(q: Tensor, kv: Tensor) -> Tensor:
    q, k, v = (x[None].transpose(1, 2) for x in (q, kv[:, 0], kv[:, 1]))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)


def _attend_to_cache(q: Tensor, layout: TokenLayout, cache: Tensor) -> Tensor:
    slots, visible = layout.history
    past = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape)
    k, v = past.permute(2, 0, 3, 1, 4)  # each [rows, key heads, longest, head width]
    grouped = q.unflatten(1, (cache.shape[2], -1))  # heads that share keys stand as queries
    return F.scaled_dot_product_attention(grouped, k, v, visible).flatten(1)
