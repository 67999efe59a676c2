"""A policy's weights laid out for generation, with one cache of keys and values for all rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reward_server.runtime import memory_limit
from training.generation import ops
from training.generation.architecture import Architecture, product_type
from training.generation.weights import LayerWeights, head_weights

CACHE_SHARE = 0.2  # of the device's memory, at most


class PolicyBackbone:
    """Runs a policy's forward pass for generation, with its own cache of keys and values.

    `model` is a Llama or a Qwen, with or without LoRA. Logits are computed only for the token ids
    in `head_rows`. `dtype` is that of its matrix products, and `fused` says whether it runs on the
    kernels, rather than in plain PyTorch.
    """

    longest_sequence: int | None = None  # Rotary positions have no end.

    def __init__(
        self,
        model: Any,
        head_rows: Sequence[int],
        device: torch.device,
        half: bool,
        cache_tokens: int,
    ) -> None:
        self.device = device
        self.dtype = product_type(model.config, device, half)
        self.fused = ops.is_fused(device, self.dtype)
        self._residual = _residual_class(self.fused)
        self._head_rows = torch.tensor(head_rows)
        self._architecture = architecture = Architecture.of(model, device)

        self._weights: list[Any] = [
            None if weight is None else weight.detach().to(device)
            for weight in self._read_weights(model)
        ]
        self._embedding, self._final_gain, self._head, self._head_bias, *by_layer = self._weights
        per_layer = len(LayerWeights._fields)
        self._layers = [
            LayerWeights(*by_layer[start : start + per_layer])
            for start in range(0, len(by_layer), per_layer)
        ]
        slot_shape = (2, architecture.kv_heads, architecture.head_width)
        token_bytes = len(self._layers) * math.prod(slot_shape) * self.dtype.itemsize
        fitting = int(CACHE_SHARE * memory_limit(device) / token_bytes)
        self.cache_tokens = min(cache_tokens, fitting)
        cache_shape = (len(self._layers), self.cache_tokens, *slot_shape)
        self._cache = torch.empty(cache_shape, dtype=self.dtype, device=device)

    def refresh(self, model: Any) -> None:
        """Copy in the model's current weights, in place, since CUDA graphs point at them."""
        for stored, weight in zip(self._weights, self._read_weights(model), strict=True):
            if weight is not None:
                stored.copy_(weight.detach())

    def __call__(
        self, ids: Tensor, positions: Tensor, slots: Tensor, prompts: Sequence[int], wanted: Tensor
    ) -> Tensor:
        """Feed tokens, and return fp32 logits [wanted, head rows] for those numbered in `wanted`.

        `ids`, `positions` and `slots` have an entry for each token, in the order that
        `ops.TokenLayout` describes. `prompts` holds the lengths of the whole prompts among them.
        """
        embedded = self._embedding.index_select(0, ids).float()
        hidden = self.hidden_states(embedded, self.layout(positions, slots, prompts))
        return self.logits(hidden.index_select(0, wanted))

    def logits(self, hidden: Tensor, columns: slice = slice(None)) -> Tensor:
        """Return these of the head's rows' logits, in fp32."""
        return self._residual.logits(
            hidden.contiguous(), self._head[columns], self._head_bias[columns]
        )

    def layout(
        self, positions: Tensor, slots: Tensor, prompts: Sequence[int] = ()
    ) -> ops.TokenLayout:
        rotation = self._architecture.rotation(positions)
        return ops.TokenLayout(positions, slots, *rotation, prompts, self.longest_sequence)

    def hidden_states(self, embedded: Tensor, layout: ops.TokenLayout) -> Tensor:
        """Feed fp32 embeddings, which are overwritten, and return the last norm of each."""
        x = self._residual(embedded, self._architecture.epsilon, self.dtype)
        for layer, cache in zip(self._layers, self._cache, strict=True):
            x.add_product(x.attend(layer, layout, cache), layer.project, layer.project_bias)
            x.add_product(x.expand(layer.feed_forward_gain, layer.expand), layer.contract)
        return x.normalised(self._final_gain)

    @torch.no_grad()
    def _read_weights(self, model: Any) -> Iterator[Tensor | None]:
        """Yield the embedding, the final gain, the head and its bias, then each `LayerWeights`."""
        decoder = model.get_decoder()
        yield decoder.embed_tokens.weight
        yield decoder.norm.weight.float()
        head, bias = head_weights(model, self._head_rows)
        yield head.to(self.dtype) if self.fused else head
        yield bias
        for module in decoder.layers:
            layer = LayerWeights.of(module, self.dtype)
            # Each gate is put beside its value, so that one tile of the weights has both.
            in_pairs = layer.expand.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
            yield from layer._replace(expand=in_pairs)


def _residual_class(fused: bool) -> type[ops.Residual]:
    if not fused:
        return ops.Residual
    from training.generation.kernels.residual import FusedResidual

    return FusedResidual
