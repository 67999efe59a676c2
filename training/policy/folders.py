"""The families that can be trained, and loading a policy from any form in which it is stored."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from reward_server.errors import InputError
from reward_server.families import FAMILY_FILE_ADVICE, local_model, model_family
from reward_server.files import check_tensors, matching_files, read_json
from reward_server.settings import KEPT_FAMILY_FILE, family_file
from training.policy.cosyvoice.policy import CosyVoice2Policy, CosyVoice3Policy
from training.policy.model import SpeechQwen2Config
from training.policy.origin import Origin
from training.policy.policy import (
    POLICY_VERSION,
    Policy,
    read_weights,
    stored_tensors,
)
from training.policy.prompt_format import PromptFormat
from training.policy.qwen3_tts.policy import TalkerPolicy
from training.policy.spark import SparkPolicy

logger = logging.getLogger(__name__)

_POLICY_CLASSES: dict[str, type[Policy]] = {
    each.format_class.family.name: each
    for each in (CosyVoice2Policy, CosyVoice3Policy, SparkPolicy, TalkerPolicy)
}
# What a policy loads from a Hugging Face folder.
_HUGGING_FACE_FILES = (
    "config.json",
    "model*.safetensors",
    "tokenizer*.json",
    "*_tokens*.json",
    "vocab.json",
    "merges.txt",
    KEPT_FAMILY_FILE,
)


def policy_class(model: str, hub: str = "auto") -> type[Policy]:
    """Return the class of the policies that a base model speaks for. No weights are downloaded."""
    family = model_family(model, hub)
    if family_file(model):
        from training.policy.from_file import file_policy_class

        return file_policy_class(family)
    if family.name not in _POLICY_CLASSES:
        raise InputError(f"The tokens of {family.title} can be scored, but its policy cannot run.")
    return _POLICY_CLASSES[family.name].for_family(family)


def read_policy(source: str, hub: str = "auto", base: str | None = None) -> Policy:
    """Load the policy that `source` names, in any of the forms that `Origin` lists.

    `base` is the model that it was trained from, for a source that does not say.
    """
    transformers.logging.disable_progress_bar()
    origin = Origin.of(source)
    takes_any_folder = base and family_file(base) and origin.form != "released"
    if base and (origin.lacks_base or origin.base_is_guessed or takes_any_folder):
        origin = replace(origin, base=base, base_is_guessed=False)
        origin.check_finished()
    else:
        origin.check_stands_alone()
    if origin.form == "run" and origin.step:
        logger.info("%s stands for its policy of step %d.", origin.path, origin.step)
    if origin.form in ("run", "hugging_face"):
        folder = _hugging_face_folder(origin)
        policy = replace(_read_hugging_face(folder, origin, hub), source=folder)
        if checkpoint := origin.later_checkpoint:
            return replace(policy, model=_with_checkpoint(policy.model, checkpoint))
        return policy
    return _read_released(origin, hub)


def policy_files(source: str, hub: str = "auto") -> dict[str, Path]:
    """Return the files of the policy's weights and tokenizer, by their names in its folder."""
    origin = Origin.of(source)
    if origin.form in ("run", "hugging_face"):
        folder = _hugging_face_folder(origin)
        paths = sorted(path for pattern in _HUGGING_FACE_FILES for path in folder.glob(pattern))
        if checkpoint := origin.later_checkpoint:
            paths += sorted(checkpoint.glob("*.safetensors"))
        return {path.name: path for path in paths}
    policies = policy_class(origin.base, hub)
    folder = policies.released_folder(origin.base, hub)
    files = matching_files(folder, policies.files)
    if weights_file := model_family(origin.base, hub).policy_weights:
        files[weights_file] = origin.checkpoint or folder / weights_file
    return files


def policy_base(source: str) -> str:
    """Return the model whose decoder speaks for the policy, without loading its weights."""
    origin = Origin.of(source)
    if origin.base_is_guessed:
        return read_prompt_format(_hugging_face_folder(origin)).family.name
    return origin.base


def model_with_its_voices(source: str, model: str, hub: str) -> str:
    """Return `model`, or else the policy's own copy of that family file, if their voices differ.

    Fine-tuning adds its speakers' names to that copy alone.
    """
    origin = Origin.of(source)
    if origin.form == "released" or not (family_file(model) and family_file(origin.base)):
        return model
    from training.policy.from_file import family_with_voices_of

    return family_with_voices_of(origin.base, model, hub)


def read_prompt_format(folder: Path) -> PromptFormat:
    if family_file(str(folder)):
        return policy_class(str(folder)).format_class.read(folder)
    model_type = _read_config(folder).get("model_type")
    for each in _POLICY_CLASSES.values():
        if model_type and each.model_type == model_type:
            return each.format_class.read(folder)
    if model_type not in ("qwen2", SpeechQwen2Config.model_type):
        raise InputError(f"{folder} holds a {model_type} of no known family. {FAMILY_FILE_ADVICE}")
    return prompt_format_of(PromptFormat.read_tokenizer(folder))


def prompt_format_of(tokenizer: Any) -> PromptFormat:
    """Tell a policy's family from the tokens that were added to its tokenizer."""
    format_classes = [each.format_class for each in _POLICY_CLASSES.values() if not each.model_type]
    for format_class in format_classes:
        if format_class.fits(tokenizer):
            return format_class(tokenizer)
    *others, last = (format_class.family.title for format_class in format_classes)
    raise InputError(
        f"{tokenizer.name_or_path} is not a policy of {', '.join(others)} or {last}: its "
        f"tokenizer lacks their speech tokens. {FAMILY_FILE_ADVICE}"
    )


def _hugging_face_folder(origin: Origin) -> Path:
    if origin.later_checkpoint:
        return origin.path / "initial_policy"  # to which a checkpoint adds only weights
    return origin.path / "policy" if origin.form == "run" else origin.path


def _with_checkpoint(model: Any, checkpoint: Path) -> Any:
    """Give a run's initial model the weights of one of its checkpoints, with any LoRA merged in."""
    model = model.float()  # What was learnt is finer than half precision can hold.
    if (checkpoint / "adapter_config.json").is_file():
        from peft import PeftModel

        merged = PeftModel.from_pretrained(model, checkpoint, torch_device="cpu").merge_and_unload()
        return merged.requires_grad_()
    weights = read_weights(checkpoint)
    check_tensors(weights, stored_tensors(model), checkpoint)
    model.load_state_dict(weights, strict=False)  # A head that is tied is not stored.
    return model


def _read_released(origin: Origin, hub: str) -> Policy:
    policies = policy_class(origin.base, hub)
    folder = policies.released_folder(origin.base, hub)
    policy = policies.from_released(folder, origin.checkpoint, _portable(origin.base))
    return replace(policy, source=folder)


def _portable(base: str) -> str:
    """A base is saved with its policy, so a path must not depend on the working directory."""
    path = local_model(base)
    return os.path.abspath(path) if path and path.exists() else base


def _read_hugging_face(folder: Path, origin: Origin, hub: str) -> Policy:
    saved = _read_config(folder).get("speech_grpo", {})
    if saved.get("format_version", POLICY_VERSION) > POLICY_VERSION:
        raise InputError(f"{folder} was written by a newer speech-grpo. Upgrade to read it.")
    base = _portable(origin.base)
    if family_file(base):
        policies = policy_class(base, hub)
        return policies.from_hugging_face(folder, policies.format_class.read(folder), base)
    prompt_format = read_prompt_format(folder)
    family = prompt_format.family
    base = family.name if origin.base_is_guessed else base
    return _POLICY_CLASSES[family.name].from_hugging_face(folder, prompt_format, base)


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise InputError(f"Cannot read {folder}/config.json. Download the model's whole folder.")
    return read_json(folder / "config.json")
