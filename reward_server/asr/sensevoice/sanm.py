"""SenseVoice's encoder on packed frames: attention with a convolutional memory, called SANM.

funasr builds the network and loads its weights. Its own forward pass takes padded batches and
about 25 kernels a layer, where this one takes 7.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.runtime import ops
from reward_server.runtime.attention import attention
from reward_server.runtime.graphs import GraphedFunction
from reward_server.runtime.packing import Packing


class _Linear:
    """A linear layer's weights in the type that the encoder computes in."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        self.weight = layer.weight.detach().to(dtype)
        self.bias = layer.bias.detach().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _SanmLayer:
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        sanm = layer.self_attn
        self.attention_norm = layer.norm1
        self._heads = sanm.h
        self._qkv = _Linear(sanm.linear_q_k_v, dtype)
        self._project = _Linear(sanm.linear_out, dtype)
        self._feed_forward_norm = layer.norm2
        self._expand = _Linear(layer.feed_forward.w_1, dtype)
        self._contract = _Linear(layer.feed_forward.w_2, dtype)
        # The memory is the values plus their depthwise convolution, so one tap gains a 1.
        self._left, right = sanm.pad_fn.padding
        self._memory_taps = sanm.fsmn_block.weight.detach()[:, 0].T.contiguous()
        self._memory_taps[self._left] += 1
        self.reach = max(self._left, right)

    def __call__(self, x: Tensor, normed: Tensor, packing: Packing) -> Tensor:
        """Add the attention's output to `x` in place, and return the feed-forward layer's."""
        qkv = self._qkv(normed)
        update = self._project(attention(qkv, packing, self._heads))
        memory = ops.Memory(qkv[:, -x.shape[1] :], self._memory_taps, self._left, packing)
        normed = ops.add_and_layer_norm(x, update, self._feed_forward_norm, memory)
        return self._contract(ops.linear_relu(normed, self._expand.weight, self._expand.bias))


class SanmEncoder:
    """Computes funasr's `SenseVoiceEncoderSmall`, with its matrix products in `dtype`.

    The residual stream stays in fp32. A packing needs gaps of `gap` frames.
    """

    def __init__(self, encoder: Any, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._width = encoder.output_size()
        self._layers = [
            _SanmLayer(layer, dtype) for layer in (*encoder.encoders0, *encoder.encoders)
        ]
        self._norm = encoder.after_norm
        self._last_layers = [_SanmLayer(layer, dtype) for layer in encoder.tp_encoders]
        self._last_norm = encoder.tp_norm
        self.gap = self._layers[0].reach
        self._on_graphs: GraphedFunction | None = None
        first = encoder.encoders0[0]
        frame = first.norm1.weight.new_zeros(first.in_size)
        with torch.inference_mode():
            is_fused = ops.is_fused(frame.to(dtype), first.self_attn.d_k)
            if frame.is_cuda and is_fused and self._width.bit_count() == 1:
                self._on_graphs = GraphedFunction(self._encode, frame, frame[:0])

    def __call__(self, features: Tensor, packing: Packing) -> Tensor:
        """Map [frames, features] in fp32 to [frames, width] in `dtype`. Gaps are undefined."""
        return (self._on_graphs or self._encode)(features, features[0, :0], packing)

    def _encode(self, features: Tensor, _: Tensor, packing: Packing) -> Tensor:
        inputs = features * self._width**0.5 + _sinusoids(packing.position + 1, features.shape[1])
        # An input of another width than the layers' is left out of the residual stream.
        x = inputs if inputs.shape[1] == self._width else inputs.new_zeros(len(inputs), self._width)
        x = self._norm(self._run(self._layers, x, inputs, packing))
        if self._last_layers:
            x = self._run(self._last_layers, x, x, packing)
        return self._last_norm(x).to(self._dtype)

    def _run(self, layers: list[_SanmLayer], x: Tensor, inputs: Tensor, packing: Packing) -> Tensor:
        """Add the layers' outputs to `x`. The first layer reads `inputs`, and the rest read `x`."""
        first, *others = layers
        update = first(x, first.attention_norm(inputs).to(self._dtype), packing)
        for layer in others:
            update = layer(x, ops.add_and_layer_norm(x, update, layer.attention_norm), packing)
        return x + update


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    """Encode positions [n] as [n, width]: sines, then cosines."""
    half = width // 2
    rates = torch.exp(torch.arange(half, device=positions.device) * -(math.log(10000) / (half - 1)))
    angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)
