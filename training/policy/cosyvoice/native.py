"""Converting between CosyVoice's own `llm.pt`, the native layout, and a Hugging Face model.

The native layout has one embedding table for text and another for speech, and a head for speech
alone. The Hugging Face model has one table and one head, in which speech ids follow the text's.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, Qwen2Config, Qwen2Model

from reward_server.errors import InputError
from reward_server.files import check_tensors
from training.policy.cosyvoice.prompt_format import CosyVoice2Format, CosyVoice3Format
from training.policy.model import MASKED, SpeechQwen2Config, SpeechQwen2ForCausalLM
from training.policy.policy import copy_losslessly

ROW_MULTIPLE = 128  # The joint table is padded to a multiple of this.
TEXT_TABLE = "llm.model.model.embed_tokens.weight"
TEXT_HEAD = "llm.model.lm_head.weight"  # never used, and tied to the table in a released model
_BACKBONE_PREFIX = "llm.model."
_SPEECH_CODES = CosyVoice2Format.family.vocabulary.codes  # CosyVoice3 has as many.


class NativeLayout(NamedTuple):
    """The speech tensors that a family's `llm.pt` has."""

    speech_rows: int  # of the speech table and of the head: the codes, then the stops
    marker_rows: int  # of `llm_embedding`, whose ids follow those
    biased: bool  # whether the head has a bias


LAYOUTS = {
    "cosyvoice2": NativeLayout(CosyVoice2Format.head_rows, marker_rows=2, biased=True),
    "cosyvoice3": NativeLayout(CosyVoice3Format.head_rows, marker_rows=0, biased=False),
}


def from_native(
    native: Mapping[str, Tensor],
    backbone: Qwen2Config,
    first_speech_id: int,
    layout: NativeLayout,
    source: str | Path,
) -> SpeechQwen2ForCausalLM:
    """Build an fp32 model that reads text and speech tokens, but can write only speech.

    `source` names the tensors in an error.
    """
    check_tensors(native, expected_tensors(backbone, layout), source)
    if first_speech_id > backbone.vocab_size:
        raise InputError(
            f"{source} has {backbone.vocab_size} text rows, but its tokenizer {first_speech_id}."
        )
    state = _hugging_face_state(native, first_speech_id, layout)

    # CosyVoice's own code stops at any row of the head after the codes.
    stops = list(range(first_speech_id + _SPEECH_CODES, first_speech_id + layout.speech_rows))
    # Without `llm_embedding`, the first of those rows is <|sos|>, and <|eos1|> is the second.
    usual_stop = stops[0] if layout.marker_rows else stops[1]
    settings = backbone.to_dict()
    for key in ("model_type", "dtype"):
        settings.pop(key, None)
    settings |= {
        "vocab_size": len(state["model.embed_tokens.weight"]),
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": usual_stop,
        "mask_only_bias": not layout.biased,
    }
    model = SpeechQwen2ForCausalLM.from_pretrained(
        None, config=SpeechQwen2Config(**settings), state_dict=state, dtype=torch.float32
    )
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=1.0, top_p=0.8, top_k=25, eos_token_id=stops
    )
    return model


def _hugging_face_state(
    native: Mapping[str, Tensor], first_speech_id: int, layout: NativeLayout
) -> dict[str, Tensor]:
    """Join the text, speech and marker rows in one table, with a head that masks all but speech."""
    parts = [native[TEXT_TABLE][:first_speech_id], native["speech_embedding.weight"]]
    if layout.marker_rows:
        parts.append(native["llm_embedding.weight"])
    padding = parts[0].new_zeros(-sum(map(len, parts)) % ROW_MULTIPLE, parts[0].shape[1])
    table = torch.cat([*parts, padding]).float()

    speech = slice(first_speech_id, first_speech_id + layout.speech_rows)
    # Nearly all of it stays 0, and NumPy's zeros take no memory until they are written.
    head_weight = torch.from_numpy(np.zeros(table.shape, np.float32))
    head_weight[speech] = native["llm_decoder.weight"]
    head_bias = torch.full((len(table),), MASKED)
    head_bias[speech] = native["llm_decoder.bias"] if layout.biased else 0.0

    state = {
        key.removeprefix(_BACKBONE_PREFIX): tensor.float()
        for key, tensor in native.items()
        if key.startswith(_BACKBONE_PREFIX)
    }
    state["model.embed_tokens.weight"] = table
    state["lm_head.weight"] = head_weight
    state["lm_head.bias"] = head_bias
    return state


def native_leftovers(native: Mapping[str, Tensor], first_speech_id: int) -> dict[str, Tensor]:
    """Return the tensors that an export needs, but that the Hugging Face model has no place for.

    They are the text table's last rows, which the speech ids cover, and a text head that is untied.
    """
    leftovers = {"covered_rows": native[TEXT_TABLE][first_speech_id:].clone()}
    if not torch.equal(native[TEXT_HEAD], native[TEXT_TABLE]):
        leftovers["text_head"] = native[TEXT_HEAD].clone()
    return leftovers


def to_native(
    state: Mapping[str, Tensor],
    first_speech_id: int,
    layout: NativeLayout,
    leftovers: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Undo `from_native`. For a model that has not been trained, the result is exact."""
    table = state["model.embed_tokens.weight"]
    covered_rows = leftovers["covered_rows"]
    speech = slice(first_speech_id, first_speech_id + layout.speech_rows)

    native = {
        _BACKBONE_PREFIX + key: tensor for key, tensor in state.items() if key.startswith("model.")
    }
    native[TEXT_TABLE] = torch.cat([table[:first_speech_id].cpu(), covered_rows])
    native["speech_embedding.weight"] = table[speech]
    native["llm_decoder.weight"] = state["lm_head.weight"][speech]
    if layout.marker_rows:
        native["llm_embedding.weight"] = table[speech.stop : speech.stop + layout.marker_rows]
    if layout.biased:
        native["llm_decoder.bias"] = state["lm_head.bias"][speech]

    native = copy_losslessly(native, covered_rows.dtype)  # the dtype of the released file
    native[TEXT_HEAD] = leftovers.get("text_head", native[TEXT_TABLE])
    return native


def expected_tensors(backbone: Qwen2Config, layout: NativeLayout) -> dict[str, Tensor]:
    """Return the names and shapes of an `llm.pt`, as tensors on the meta device."""
    with torch.device("meta"):
        backbone_state = Qwen2Model(backbone).state_dict()
        speech_table = torch.empty(layout.speech_rows, backbone.hidden_size)
    expected = {f"{_BACKBONE_PREFIX}model.{key}": tensor for key, tensor in backbone_state.items()}
    expected[TEXT_HEAD] = expected[TEXT_TABLE]
    expected["speech_embedding.weight"] = speech_table
    expected["llm_decoder.weight"] = speech_table
    if layout.marker_rows:
        expected["llm_embedding.weight"] = speech_table[: layout.marker_rows]
    if layout.biased:
        expected["llm_decoder.bias"] = speech_table[:, 0]
    return expected
