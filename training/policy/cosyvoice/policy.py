"""A CosyVoice policy: from `llm.pt`, or from a Hugging Face folder of ours or of upstream's."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reward_server.corpora import Example
from reward_server.errors import InputError
from reward_server.families import model_folder
from reward_server.files import (
    check_tensors,
    read_checkpoint,
    read_json,
    read_safetensors,
    read_tagged_yaml,
    write_json,
)
from training.policy.cosyvoice.native import (
    LAYOUTS,
    TEXT_HEAD,
    TEXT_TABLE,
    expected_tensors,
    from_native,
    native_leftovers,
    to_native,
)
from training.policy.cosyvoice.prompt_format import CosyVoice2Format, CosyVoice3Format
from training.policy.cosyvoice.stored_voices import VOICES_FILE, add_stored_voices
from training.policy.cosyvoice.tokenizer import chat_template, speech_tokenizer
from training.policy.front_end import has_front_end
from training.policy.named_voices import NAMED_VOICES, read_named_voices
from training.policy.policy import (
    LEFTOVERS_FILE,
    MINI_BACKBONE,
    Policy,
    read_backbone_config,
    read_weights,
)
from training.policy.prompt_format import Conditioning, PromptFormat
from training.policy.sampling import MAX_REPETITION_WINDOW, Sampling

logger = logging.getLogger(__name__)

BACKBONE_FOLDER = "CosyVoice-BlankEN"
_NEGLIGIBLE_BIAS = 0.01  # Dropping it changes a token's odds by 1%, less than bfloat16 does.
_NUCLEUS = Sampling(top_p=0.8, top_k=25)  # the defaults of CosyVoice's samplers


class CosyVoicePolicy(Policy):
    """What the policies of CosyVoice2 and CosyVoice3 share, which is all but their prompts."""

    files = ("llm.pt", f"{BACKBONE_FOLDER}/*.json", f"{BACKBONE_FOLDER}/*.txt")
    other_policies = (
        "llm?*.pt",  # such as CosyVoice3's llm.rl.pt
        "llm.*.zip",
        "epoch_*",  # what CosyVoice's own trainer saves
        "vllm",  # where CosyVoice caches its weights for vLLM
        "vllm/*",
    )

    @classmethod
    def from_released(cls, folder: Path, checkpoint: Path | None, base: str) -> Policy:
        family = cls.format_class.family
        weights = checkpoint or folder / family.policy_weights
        backbone = read_backbone_config(folder / BACKBONE_FOLDER)
        tokenizer = speech_tokenizer(folder / BACKBONE_FOLDER, family.vocabulary)
        prompt_format = cls.format_class(tokenizer)
        first_speech_id = prompt_format.first_speech_id
        native = _read_native(weights)
        model = from_native(native, backbone, first_speech_id, LAYOUTS[family.name], weights)
        return cls(model, prompt_format, base, native_leftovers(native, first_speech_id))

    @classmethod
    def from_hugging_face(cls, folder: Path, prompt_format: PromptFormat, base: str) -> Policy:
        """Load by way of the native layout, so that the text rows are masked in any case."""
        config = read_backbone_config(folder)
        state = read_weights(folder)
        _check_is_cosyvoice(folder, state, prompt_format)
        first_speech_id = prompt_format.first_speech_id
        layout = LAYOUTS[prompt_format.family.name]
        table = state["model.embed_tokens.weight"]

        # Upstream's converter, and training in verl, drop some of the released model.
        losses = []
        if "lm_head.bias" not in state:
            state["lm_head.bias"] = torch.zeros(len(table))
            if layout.biased and not getattr(config, "has_folded_bias", False):
                losses.append("the output head's bias, so each token's odds differ")
        if table.dtype == torch.bfloat16:
            losses.append("all precision beyond bfloat16")
        leftovers = {}  # Only we write that file. Without it, an export turns to the base model.
        if (folder / LEFTOVERS_FILE).exists():
            leftovers = read_safetensors(folder / LEFTOVERS_FILE)
        if losses:
            logger.warning(
                "%s has lost %s. Importing the released folder loses nothing.",
                folder,
                "; ".join(losses),
            )
        speech_bias = state["lm_head.bias"][first_speech_id : first_speech_id + layout.speech_rows]
        if not layout.biased and speech_bias.max() - speech_bias.min() > _NEGLIGIBLE_BIAS:
            raise InputError(
                f"{folder} has learnt a bias in its output head, for which CosyVoice3 has no "
                "place. Train with lm_head.bias frozen, or set its speech rows to 0 to accept a "
                "policy that differs from the trained one."
            )

        config.vocab_size = first_speech_id  # the text rows that the model keeps
        prompt_format.tokenizer.chat_template = chat_template(prompt_format.vocabulary)
        native = to_native(state, first_speech_id, layout, {"covered_rows": table[:0].float()})
        model = from_native(native, config, first_speech_id, layout, folder)
        return cls(model, prompt_format, base, leftovers)

    @classmethod
    def tokenizer_like_released(cls) -> Any:
        return speech_tokenizer(MINI_BACKBONE, cls.format_class.family.vocabulary)

    @classmethod
    def served_sampling(cls, model: str, hub: str) -> Sampling:
        return _read_sampling(model_folder(model, [], hub) / cls.format_class.family.marker)

    def _released_state(self, folder: Path) -> dict[str, Tensor]:
        layout = LAYOUTS[self.prompt_format.family.name]
        first_speech_id = self.prompt_format.first_speech_id
        expected = expected_tensors(read_backbone_config(folder / BACKBONE_FOLDER), layout)
        leftovers = self.leftovers
        # A policy from upstream's converter has lost these rows, so they come from the base model.
        if not len(leftovers.get("covered_rows", ())):
            released = _read_native(folder / self.prompt_format.family.policy_weights)
            leftovers = native_leftovers(released, first_speech_id)
        if leftovers["covered_rows"].shape[1] != self.model.config.hidden_size:
            raise InputError(f"The policy is not as wide as that of {folder}. Give its own base.")
        native = to_native(self.model.state_dict(), first_speech_id, layout, leftovers)
        check_tensors(native, expected, f"the policy, for {folder},")
        return native

    def _complete_export(self, folder: Path) -> None:
        """CosyVoice's own code finds a named voice only in its file of speakers."""
        if not (folder / NAMED_VOICES).is_dir():
            return
        prompt_format, front_end = self.prompt_format, self.prompt_format.front_end()
        voices = []
        for voice in read_named_voices(folder, prompt_format.family.load_encoder(folder)):
            text = voice.text
            text = front_end.transcript(text) if has_front_end(Example(text)) else text
            _, *text_ids, _ = prompt_format.prompt_ids("", Conditioning(transcript=text))
            voices.append((voice, text_ids))
        add_stored_voices(folder / VOICES_FILE, voices)


class CosyVoice2Policy(CosyVoicePolicy):
    """The policy of CosyVoice2, whose head has a bias."""

    format_class = CosyVoice2Format


class CosyVoice3Policy(CosyVoicePolicy):
    """The policy of CosyVoice3."""

    format_class = CosyVoice3Format

    def _complete_export(self, folder: Path) -> None:
        """vLLM-Omni would otherwise look for the model's type in the folder's name."""
        super()._complete_export(folder)
        config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
        write_json(folder / "config.json", {"model_type": "cosyvoice3"} | config)


def _check_is_cosyvoice(
    folder: Path, state: dict[str, Tensor], prompt_format: PromptFormat
) -> None:
    """Raise unless the model has a head of its own, and its speech tokens are in one run."""
    ids = prompt_format.tokenizer.convert_tokens_to_ids(prompt_format.vocabulary.spellings)
    first = prompt_format.first_speech_id
    has_tables = "model.embed_tokens.weight" in state and "lm_head.weight" in state
    if not has_tables or ids != list(range(first, first + len(ids))):
        raise InputError(f"{folder} is not a CosyVoice policy: its speech tokens or head differ.")


def _read_native(path: Path) -> dict[str, Tensor]:
    """Read an `llm.pt`. DeepSpeed leaves out the text head, which is tied and never used."""
    native = read_checkpoint(path)
    if TEXT_TABLE in native:
        native.setdefault(TEXT_HEAD, native[TEXT_TABLE])
    return native


def _read_sampling(path: Path) -> Sampling:
    """Read `llm.sampling`. A folder that names none, such as mini's, has no repetition rule."""
    llm = read_tagged_yaml(path).get("llm")
    arguments = llm.get("sampling") if isinstance(llm, dict) else None
    if arguments is None:
        return _NUCLEUS
    function = getattr(arguments, "tag", "").rpartition(".")[2]
    if function not in ("ras_sampling", "nucleus_sampling"):
        raise InputError(
            f"{path}: llm.sampling is neither CosyVoice's ras_sampling nor its nucleus_sampling, "
            "which are the samplers that can be reproduced."
        )
    try:
        window = int(arguments.get("win_size", 10))
        if not 1 <= window <= MAX_REPETITION_WINDOW:
            raise ValueError(f"win_size runs from 1 to {MAX_REPETITION_WINDOW}.")
        return Sampling(
            top_p=float(arguments.get("top_p", _NUCLEUS.top_p)),
            top_k=int(arguments.get("top_k", _NUCLEUS.top_k)),
            repetition_aware=function == "ras_sampling",
            repetition_window=window,
            repetition_limit=math.ceil(window * float(arguments.get("tau_r", 0.1))),
        )
    except (InputError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: llm.sampling cannot be used. {error}") from error
