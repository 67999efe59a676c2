"""Which of transformers' models our own forward passes run, and the sizes that they need."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reward_server.runtime import half_type

_MODEL_TYPES = ("llama", "qwen2", "qwen3", "speech_qwen2", "speech_qwen3")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # The others change with a sequence's length.
_KERNEL_HEAD_WIDTHS = (16, 32, 64, 128)
_KERNEL_WIDTH_MULTIPLE = 8  # A tensor descriptor's rows take multiples of 16 bytes.


def why_not_fast(config: Any) -> str | None:
    """Say what keeps a model off our own forward passes, if anything does."""
    if config.model_type not in _MODEL_TYPES:
        return f"it is a {config.model_type}, and not a Llama, a Qwen2 or a Qwen3"
    if (rope_type := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        return f"its rope_type is {rope_type}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "it has a sliding window"
    if config.hidden_act != "silu":
        return f"its hidden_act is {config.hidden_act}"
    if getattr(config, "mlp_bias", False):
        return "it has mlp_bias"
    return None


def product_type(config: Any, device: torch.device, half: bool) -> torch.dtype:
    """Return the type of a model's matrix products, in the generator and in the update alike."""
    if half and (why_not_fast(config) or _suits_kernels(config)):
        return half_type(device)
    return torch.float32


def plain_model(model: Any) -> Any:
    """Return the transformers model itself. Any LoRA is within its layers, and still takes part."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@dataclass(frozen=True)
class Architecture:
    """What a forward pass needs of a Llama, a Qwen2 or a Qwen3, besides its weights."""

    head_width: int
    kv_heads: int
    epsilon: float
    rotary_rates: Tensor  # [head width / 2]: the angle for each position
    rotary_gain: float

    @classmethod
    def of(cls, model: Any, device: torch.device) -> Architecture:
        config = model.config
        rotary = type(model.get_decoder().rotary_emb)(config)  # The model's may have been rounded.
        return cls(
            _head_width(config),
            config.num_key_value_heads,
            config.rms_norm_eps,
            rotary.inv_freq.to(device),
            rotary.attention_scaling,
        )

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each [positions, head width / 2]."""
        angles = positions[:, None] * self.rotary_rates
        if self.rotary_gain == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.rotary_gain, angles.sin() * self.rotary_gain


def _suits_kernels(config: Any) -> bool:
    widths = config.hidden_size, config.intermediate_size
    are_round = all(width % _KERNEL_WIDTH_MULTIPLE == 0 for width in widths)
    return are_round and _head_width(config) in _KERNEL_HEAD_WIDTHS


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
