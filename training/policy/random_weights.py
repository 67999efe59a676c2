"""A policy of the released size with random weights, for a benchmark."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from training.policy.folders import policy_class
from training.policy.model import MASKED, SpeechQwen2Config, SpeechQwen2ForCausalLM
from training.policy.policy import Policy

# The policies of CosyVoice and Spark-TTS are a Qwen2.5-0.5B. Spark-TTS's ties its head to its
# embeddings, so this has more weights to update than that has.
RELEASED_POLICY: dict[str, Any] = {
    "vocab_size": 158336,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_LLAMA_3_2: dict[str, Any] = {
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
RELEASED_LLAMAS: dict[str, dict[str, Any]] = {
    "llasa": _LLAMA_3_2 | dict(zip(_SIZES, (193800, 2048, 16, 32), strict=True)),
    "orpheus": _LLAMA_3_2 | dict(zip(_SIZES, (156940, 3072, 28, 24), strict=True)),
}
_HEAD_GAIN = 2.0  # the spread of random logits, so that they are as uneven as a trained policy's
_UNLIKELY = -20


@torch.no_grad()
def random_policy(family: str, device: torch.device) -> Policy:
    """It writes only speech codes, and hardly ever stops by itself."""
    kind = policy_class(family)
    if own := kind.random(family, device):
        return own
    prompt_format = kind.format_class(kind.tokenizer_like_released())
    with device:
        if family in RELEASED_LLAMAS:
            config = LlamaConfig(**RELEASED_LLAMAS[family])
            llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            return kind(llama.eval(), prompt_format, family)
        model = SpeechQwen2ForCausalLM(SpeechQwen2Config(**RELEASED_POLICY)).eval()
    head, vocabulary = model.lm_head, prompt_format.vocabulary
    head.weight.normal_(std=_HEAD_GAIN * head.in_features**-0.5)
    head.bias.fill_(MASKED)
    head.bias[prompt_format.writable] = _UNLIKELY
    codes = vocabulary.spellings[: vocabulary.codes]
    head.bias[prompt_format.tokenizer.convert_tokens_to_ids(codes)] = 0
    return kind(model, prompt_format, family)
