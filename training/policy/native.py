"""Between `llm.pt`'s tensors, whose speech tables stand apart, and one Hugging Face model's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, Qwen2Config, Qwen2Model

from reward_server.errors import InputError
from reward_server.files.checkpoints import check_tensors
from reward_server.tokens import COSYVOICE2
from training.policy.model import MASKED, SpeechQwen2Config, SpeechQwen2ForCausalLM

SPEECH_ROWS = COSYVOICE2.stop_ids.stop
ROW_MULTIPLE = 128
TEXT_TABLE = "llm.model.model.embed_tokens.weight"
_NATIVE = "llm.model."
_TEXT_HEAD = "llm.model.lm_head.weight"  # never used, and tied to the table in a released model


def from_native(
    native: Mapping[str, Tensor], backbone: Qwen2Config, first: int, source: str | Path
) -> SpeechQwen2ForCausalLM:
    """In fp32. `first` is the id of speech code 0. Text tokens can be read but never written."""
    check_tensors(native, expected_tensors(backbone), source)
    if first > backbone.vocab_size:
        raise InputError(
            f"{source} has {backbone.vocab_size} text rows, but its tokenizer {first}."
        )
    rows = [native[TEXT_TABLE][:first], native["speech_embedding.weight"]]
    table = torch.cat([*rows, native["llm_embedding.weight"]]).float()
    table = torch.cat([table, table.new_zeros(-len(table) % ROW_MULTIPLE, table.shape[1])])
    weight, bias = torch.zeros_like(table), torch.full((len(table),), MASKED)
    weight[first : first + SPEECH_ROWS] = native["llm_decoder.weight"]
    bias[first : first + SPEECH_ROWS] = native["llm_decoder.bias"]
    state = {
        key.removeprefix(_NATIVE): tensor.float()
        for key, tensor in native.items()
        if key.startswith(_NATIVE)
    } | {"model.embed_tokens.weight": table, "lm_head.weight": weight, "lm_head.bias": bias}

    stops = [first + stop for stop in COSYVOICE2.stop_ids]
    settings = {k: v for k, v in backbone.to_dict().items() if k not in ("model_type", "dtype")}
    settings |= {"vocab_size": len(table), "tie_word_embeddings": False}
    settings |= {"bos_token_id": None, "eos_token_id": stops[0]}
    model = SpeechQwen2ForCausalLM.from_pretrained(
        None, config=SpeechQwen2Config(**settings), state_dict=state, dtype=torch.float32
    )
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=1.0, top_p=0.8, top_k=25, eos_token_id=stops
    )
    return model


def leftovers(native: Mapping[str, Tensor], first: int) -> dict[str, Tensor]:
    """What the Hugging Face model has no place for: speech ids cover the text table's last rows."""
    kept = {"covered_rows": native[TEXT_TABLE][first:].clone()}
    if not torch.equal(native[_TEXT_HEAD], native[TEXT_TABLE]):
        kept["text_head"] = native[_TEXT_HEAD].clone()
    return kept


def to_native(
    state: Mapping[str, Tensor], first: int, kept: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """In the dtype that it came in, unless that would round away some training."""
    table, covered, end = (
        state["model.embed_tokens.weight"],
        kept["covered_rows"],
        first + SPEECH_ROWS,
    )
    native = {_NATIVE + key: t for key, t in state.items() if key.startswith("model.")} | {
        TEXT_TABLE: torch.cat([table[:first].cpu(), covered]),
        "speech_embedding.weight": table[first:end],
        "llm_embedding.weight": table[end : end + len(COSYVOICE2.markers)],
        "llm_decoder.weight": state["lm_head.weight"][first:end],
        "llm_decoder.bias": state["lm_head.bias"][first:end],
    }
    exact = all(torch.equal(t.to(covered.dtype).to(t.dtype), t) for t in native.values())
    dtype = covered.dtype if exact else torch.float32
    native = {key: tensor.to("cpu", dtype, copy=True) for key, tensor in native.items()}
    return native | {_TEXT_HEAD: kept.get("text_head", native[TEXT_TABLE])}


def expected_tensors(backbone: Qwen2Config) -> dict[str, Tensor]:
    with torch.device("meta"):
        state = {f"{_NATIVE}model.{key}": t for key, t in Qwen2Model(backbone).state_dict().items()}
        speech = torch.empty(SPEECH_ROWS, backbone.hidden_size)
    return state | {
        _TEXT_HEAD: state[TEXT_TABLE],
        "llm_embedding.weight": speech[: len(COSYVOICE2.markers)],
        "speech_embedding.weight": speech,
        "llm_decoder.weight": speech,
        "llm_decoder.bias": speech[:, 0],
    }
