"""The released Base models' configurations, for a benchmark. They are from others' copies."""

from __future__ import annotations

from typing import Any

_LAYERS = {
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    **{"rms_norm_eps": 1e-6, "rope_theta": 1e6},
}
_PREDICTOR = _LAYERS | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 5}
_WIDTHS = {"qwen3-tts": 1024, "qwen3-tts-1.7b": 2048}


def released_config(model: str) -> dict[str, Any]:
    width = _WIDTHS[model]
    talker = _LAYERS | {
        **{"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 28},
        **{"vocab_size": 3072, "text_vocab_size": 151936, "text_hidden_size": 2048},
        **{"codec_pad_id": 2148, "codec_bos_id": 2149, "codec_think_id": 2154},
        **{"codec_nothink_id": 2155, "codec_think_bos_id": 2156, "codec_think_eos_id": 2157},
        "codec_language_id": {},
        "code_predictor_config": _PREDICTOR,
    }
    text_ids = {"tts_pad_token_id": 151671, "tts_bos_token_id": 151672, "tts_eos_token_id": 151673}
    return {"tts_model_type": "base", "talker_config": talker, **text_ids}
