"""CosyVoice2's `llm.pt`, whose speech tables stand apart, as one Hugging Face model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, Qwen2Config, Qwen2Model

from reward_server.errors import InputError
from reward_server.files.atomic import atomic_path
from reward_server.files.checkpoints import check_tensors, read_checkpoint
from reward_server.tokens import COSYVOICE2
from training.policy.model import MASKED, SpeechQwen2Config, SpeechQwen2ForCausalLM
from training.policy.tokenizer import first_speech_id, speech_tokenizer

BACKBONE_FOLDER = "CosyVoice-BlankEN"
POLICY_FILES = ("llm.pt", f"{BACKBONE_FOLDER}/*.json", f"{BACKBONE_FOLDER}/*.txt")
SPEECH_ROWS = COSYVOICE2.stop_ids.stop
ROW_MULTIPLE = 128
_BACKBONE = "llm.model.model."
_TEXT_TABLE = f"{_BACKBONE}embed_tokens.weight"


def import_policy(folder: Path, target: Path) -> None:
    """Write the policy of a released folder to `target`, in fp32."""
    backbone = folder / BACKBONE_FOLDER
    try:
        config = Qwen2Config.from_json_file(backbone / "config.json")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {backbone / 'config.json'}. Download the model's whole folder."
        ) from error
    tokenizer = speech_tokenizer(backbone)
    path = folder / "llm.pt"
    model = from_native(read_checkpoint(path), config, first_speech_id(tokenizer), path)
    model.config.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
    with atomic_path(target) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)


def from_native(
    native: Mapping[str, Tensor], backbone: Qwen2Config, first: int, source: str | Path
) -> SpeechQwen2ForCausalLM:
    """`first` is the id of speech code 0. Text tokens can be read but never written."""
    check_tensors(native, _expected(backbone), source)
    if first > backbone.vocab_size:
        raise InputError(
            f"{source} has {backbone.vocab_size} text rows, but its tokenizer {first}."
        )
    rows = [native[_TEXT_TABLE][:first], native["speech_embedding.weight"]]
    table = torch.cat([*rows, native["llm_embedding.weight"]]).float()
    table = torch.cat([table, table.new_zeros(-len(table) % ROW_MULTIPLE, table.shape[1])])
    weight, bias = torch.zeros_like(table), torch.full((len(table),), MASKED)
    weight[first : first + SPEECH_ROWS] = native["llm_decoder.weight"]
    bias[first : first + SPEECH_ROWS] = native["llm_decoder.bias"]
    state = {
        f"model.{key.removeprefix(_BACKBONE)}": tensor.float()
        for key, tensor in native.items()
        if key.startswith(_BACKBONE)
    } | {"model.embed_tokens.weight": table, "lm_head.weight": weight, "lm_head.bias": bias}

    stops = [first + stop for stop in COSYVOICE2.stop_ids]
    settings = {k: v for k, v in backbone.to_dict().items() if k not in ("model_type", "dtype")}
    settings |= {"vocab_size": len(table), "tie_word_embeddings": False}
    settings |= {"bos_token_id": None, "eos_token_id": stops[0]}
    config = SpeechQwen2Config(**settings)
    model = SpeechQwen2ForCausalLM.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32
    )
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=1.0, top_p=0.8, top_k=25, eos_token_id=stops
    )
    return model


def _expected(backbone: Qwen2Config) -> dict[str, Tensor]:
    with torch.device("meta"):
        state = {_BACKBONE + key: value for key, value in Qwen2Model(backbone).state_dict().items()}
        speech = torch.empty(SPEECH_ROWS, backbone.hidden_size)
        return state | {
            "llm.model.lm_head.weight": state[_TEXT_TABLE],
            "llm_embedding.weight": speech[: len(COSYVOICE2.markers)],
            "speech_embedding.weight": speech,
            "llm_decoder.weight": speech,
            "llm_decoder.bias": speech[:, 0],
        }
