"""A Llama's or a Qwen's weights, in the form that our own forward passes take.

Gradients flow from what is returned here to the model's weights, or to its LoRA adapters.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LayerWeights(NamedTuple):
    """One transformer layer's weights, with the projections that share an input joined."""

    attention_gain: Tensor
    feed_forward_gain: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    head_gains: Tensor | None  # Qwen3's, for each query head and then each key head
    project: Tensor
    project_bias: Tensor | None
    expand: Tensor  # the gate's rows, then the value's. `PolicyBackbone` keeps them in pairs.
    contract: Tensor

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype) -> LayerWeights:
        """Read a layer. The norms' gains are in fp32, and the rest in `dtype`."""
        attention, mlp = layer.self_attn, layer.mlp
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        return cls(
            attention_gain=layer.input_layernorm.weight.float(),
            feed_forward_gain=layer.post_attention_layernorm.weight.float(),
            qkv=torch.cat([merged_weight(linear, dtype) for linear in qkv]),
            qkv_bias=_joined_bias(qkv, dtype),
            head_gains=_head_gains(attention),
            project=merged_weight(attention.o_proj, dtype),
            project_bias=_joined_bias([attention.o_proj], dtype),
            expand=torch.cat(
                [merged_weight(mlp.gate_proj, dtype), merged_weight(mlp.up_proj, dtype)]
            ),
            contract=merged_weight(mlp.down_proj, dtype),
        )


def _joined_bias(linears: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
    if linears[0].bias is None:
        return None
    return torch.cat([linear.bias for linear in linears]).to(dtype)


def _head_gains(attention: Any) -> Tensor | None:
    if not hasattr(attention, "q_norm"):
        return None
    config = attention.config
    for_queries = attention.q_norm.weight.expand(config.num_attention_heads, -1)
    for_keys = attention.k_norm.weight.expand(config.num_key_value_heads, -1)
    return torch.cat([for_queries, for_keys]).float()


def head_weights(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output head's weight and bias for these token ids alone, in fp32."""
    head = model.get_output_embeddings()
    ids = ids.to(head.weight.device)
    weight = head.weight.index_select(0, ids).float()
    if head.bias is None:
        return weight, weight.new_zeros(len(ids))
    return weight, head.bias.index_select(0, ids).float()


def merged_weight(linear: Any, dtype: torch.dtype) -> Tensor:
    """Add in any LoRA adapter that is switched on."""
    weight = linear.weight
    if hasattr(linear, "lora_A") and not linear.disable_adapters:
        for adapter in linear.active_adapters:
            weight = weight + linear.get_delta_weight(adapter)
    return weight.to(dtype)
