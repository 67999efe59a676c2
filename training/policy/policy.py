"""What the trainer asks of a family: its policy, the folder that we save it as, and its export."""

from __future__ import annotations

import fnmatch
import itertools
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import Qwen2Config

from reward_server.errors import InputError
from reward_server.families import Family, model_family, model_folder
from reward_server.files import (
    atomic_folder,
    matching_files,
    read_json,
    read_safetensors,
    write_json,
)
from reward_server.settings import KEPT_FAMILY_FILE, MINI
from training.policy.named_voices import VOICE_FILES
from training.policy.prompt_format import PromptFormat
from training.policy.sampling import Sampling

logger = logging.getLogger(__name__)

POLICY_VERSION = 1
MINI_BACKBONE = MINI / "cosyvoice2/CosyVoice-BlankEN"
# Not named *.safetensors, since vLLM would load every such file as the model's weights.
LEFTOVERS_FILE = "native_leftovers.tensors"
_FILES_BESIDE_WEIGHTS = (
    *("config.json", "generation_config.json", LEFTOVERS_FILE),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("*.model", "vocab.*", "merges.txt", "added_tokens.json", "additional_chat_templates/*"),
    *(KEPT_FAMILY_FILE, "codec/**/*.py", *VOICE_FILES),
)


@dataclass(frozen=True)
class Policy:
    """A Hugging Face model that writes speech tokens.

    Each family has a subclass, which is listed in `folders.py`.
    """

    format_class: ClassVar[type[PromptFormat]]
    files: ClassVar[tuple[str, ...]]  # patterns of what it loads from a released folder
    # Patterns of any other policy that a released folder may have. An export leaves these out, or
    # whatever loaded one from it would speak with a policy that was never trained.
    other_policies: ClassVar[tuple[str, ...]] = ()
    model_type: ClassVar[str | None] = None  # of its saved config, if no tokens tell its family

    model: Any
    prompt_format: PromptFormat
    base: str  # the model whose decoder speaks its tokens
    leftovers: dict[str, Tensor] = field(default_factory=dict)  # which only an export needs
    source: Path | None = None  # the folder that it was read from, whose named voices go with it

    @classmethod
    def for_family(cls, family: Family) -> type[Policy]:
        """Return the class for one model, whose files may have added to what its family says."""
        return cls

    @classmethod
    def random(cls, name: str, device: torch.device) -> Policy | None:
        """Build a model of this name with random weights, unless it is a stock Llama or Qwen."""
        return None

    @classmethod
    def released_folder(cls, model: str, hub: str) -> Path:
        """Return the folder that `from_released` takes, with its `files` downloaded."""
        return model_folder(model, cls.files, hub)

    @classmethod
    def from_released(cls, folder: Path, checkpoint: Path | None, base: str) -> Policy:
        """Load a released folder's policy, or else a .pt `checkpoint` that was trained from it."""
        raise NotImplementedError

    @classmethod
    def from_hugging_face(cls, folder: Path, prompt_format: PromptFormat, base: str) -> Policy:
        raise NotImplementedError

    @classmethod
    def tokenizer_like_released(cls) -> Any:
        """Add the family's tokens to mini's text tokens, for a benchmark."""
        raise NotImplementedError

    @classmethod
    def served_sampling(cls, model: str, hub: str) -> Sampling:
        """Return the sampler that the family's own code would speak with, for this model."""
        raise NotImplementedError

    @classmethod
    def folder_to_export(cls, model: str, hub: str) -> Path:
        """Return the model's folder, with everything downloaded that its own code loads."""
        folder = model_folder(model, ["*", *(f"!{other}" for other in cls.other_policies)], hub)
        for pattern in cls.format_class.family.codec_files:
            if not any(folder.glob(pattern)):
                raise InputError(f"{folder} has no {pattern} to export. Download its whole folder.")
        return folder

    def save(self, target: Path) -> None:
        """Write a Hugging Face folder, which also records the base model.

        In a folder that exists, it replaces the policy's own files and keeps the others.
        """
        tokenizer = self.prompt_format.tokenizer
        self.model.config.use_cache = True  # a trainer turns it off
        self.model.config.speech_grpo = {"format_version": POLICY_VERSION, "base": self.base}
        for config in (self.model.config, self.model.generation_config):
            config.pad_token_id = tokenizer.pad_token_id
        with atomic_folder(target, key_file="config.json") as draft:
            self.model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            _write_for_transformers_4(draft)
            if self.leftovers:
                save_file(self.leftovers, draft / LEFTOVERS_FILE)
            self._copy_voices(draft)
            self._save_beside(draft)

    def _copy_voices(self, folder: Path) -> None:
        if self.source:
            _copy_matching(self.source, VOICE_FILES, folder)

    @classmethod
    def name_voices(cls, folder: Path, names: Sequence[str]) -> None:
        """Add names to those by which a saved policy is told its voice, if it `has_own_voices`."""
        raise NotImplementedError

    def with_layout(self, layout: str) -> Policy:
        """Return it with prompts in which the text comes `whole`, or `streaming`."""
        raise InputError(
            f"{self.prompt_format.family.title} has one layout. Leave out data.layout."
        )

    def _save_beside(self, folder: Path) -> None:
        """Write whatever else the family needs in order to load the folder again."""

    def check_fits(self, model: str, hub: str) -> None:
        """Raise unless the decoder of `model` takes this policy's tokens."""
        own_family = self.prompt_format.family.name
        family = model_family(model, hub).name
        if family != own_family:
            raise InputError(f"The policy writes {own_family}'s tokens, but {model} is a {family}.")

    def export(self, target: Path, base: str | None, hub: str) -> None:
        """Copy the released folder of `base`, or of its own base, with this policy's weights."""
        base = base or self.base
        self.check_fits(base, hub)
        folder = self.folder_to_export(base, hub)
        if target.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{target} is inside {folder}, which it would copy. Choose another.")
        state = self._released_state(folder)
        weights_file = self.prompt_format.family.policy_weights
        with atomic_folder(target, key_file=weights_file) as draft:
            _copy_without_policy(folder, weights_file, self.other_policies, draft)
            new_weights = draft / weights_file
            if new_weights.suffix == ".pt":
                torch.save(state, new_weights)
            else:
                save_file(state, new_weights, {"format": "pt"})
            self._copy_voices(draft)
            self._complete_export(draft)

    def _complete_export(self, folder: Path) -> None:
        """Add whatever a server needs that the released folder lacks."""

    def _released_state(self, folder: Path) -> dict[str, Tensor]:
        """Return the tensors that an export stores, checked against the model in `folder`."""
        raise NotImplementedError


def _copy_without_policy(
    folder: Path, weights_file: str, other_policies: Sequence[str], target: Path
) -> None:
    """Copy the folder, but for `weights_file`, any other policy, and hidden files."""

    def not_copied(parent: str, names: list[str]) -> list[str]:
        left_out = []
        for name in names:
            path = Path(parent, name).relative_to(folder).as_posix()
            if name.startswith(".") or path == weights_file:
                left_out.append(name)
            elif any(fnmatch.fnmatchcase(path, pattern) for pattern in other_policies):
                logger.info("%s is left out of the export, since it holds another policy.", path)
                left_out.append(name)
        return left_out

    shutil.copytree(
        folder, target, ignore=not_copied, copy_function=shutil.copyfile, dirs_exist_ok=True
    )


def _copy_matching(folder: Path, patterns: Sequence[str], target: Path) -> None:
    for name, path in matching_files(folder, patterns).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / name)


def save_with_weights(template: Path, weights: Mapping[str, Tensor], target: Path) -> None:
    """Write a copy of a folder that `Policy.save` wrote, with fp32 weights. It loads no model."""
    with atomic_folder(target, key_file="config.json") as draft:
        _copy_matching(template, _FILES_BESIDE_WEIGHTS, draft)
        # The template may be in half precision, to which a loader would then round these.
        write_json(draft / "config.json", read_json(draft / "config.json") | {"dtype": "float32"})
        _write_for_transformers_4(draft)
        save_file(dict(weights), draft / "model.safetensors", {"format": "pt"})


def _write_for_transformers_4(folder: Path) -> None:
    """Also give settings the names that they had before version 5, which reads both.

    Without `rope_theta`, version 4 would use a default of its own, and say nothing.
    """
    config = read_json(folder / "config.json")
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] != "default":
            config["rope_scaling"] = rope
    config["torch_dtype"] = config["dtype"]
    write_json(folder / "config.json", config)

    tokenizer_config = read_json(folder / "tokenizer_config.json")
    if isinstance(tokenizer_config.get("extra_special_tokens"), list):
        tokenizer_config["additional_special_tokens"] = tokenizer_config.pop("extra_special_tokens")
    write_json(folder / "tokenizer_config.json", tokenizer_config)


def read_backbone_config(folder: Path) -> Any:
    try:
        return Qwen2Config.from_json_file(folder / "config.json")
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read {folder / 'config.json'}. Download the model's whole folder."
        ) from error


def read_weights(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        files = [folder / "model.safetensors"]  # Reading it raises an error that names it.
    return {key: tensor for path in files for key, tensor in read_safetensors(path).items()}


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Return what a saved model has. A head that is tied to the embedding is left out."""
    stored = model.state_dict()
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in tensors if name in stored}


def copy_losslessly(state: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Copy the tensors to the CPU in `dtype`, or all in fp32 if that would round any of them."""
    if not all(torch.equal(tensor.to(dtype).to(tensor.dtype), tensor) for tensor in state.values()):
        dtype = torch.float32
    return {key: tensor.to("cpu", dtype, copy=True) for key, tensor in state.items()}
