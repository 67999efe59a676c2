"""A policy on disk: as released, as we save it, or as upstream's converter saves it."""

from __future__ import annotations

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import Qwen2Config, Qwen2Tokenizer

from reward_server.catalog import codec_folder
from reward_server.errors import InputError
from reward_server.files.atomic import atomic_path
from reward_server.files.checkpoints import check_tensors, read_checkpoint
from reward_server.tokens import COSYVOICE2
from training.policy.native import SPEECH_ROWS, expected_tensors, from_native, leftovers, to_native
from training.policy.tokenizer import CHAT_TEMPLATE, first_speech_id, speech_tokenizer

logger = logging.getLogger(__name__)

VERSION = 1
BACKBONE_FOLDER = "CosyVoice-BlankEN"
BACKBONE_FILES = (f"{BACKBONE_FOLDER}/*.json", f"{BACKBONE_FOLDER}/*.txt")
# Not named *.safetensors, since vLLM would load every such file as the model's weights.
LEFTOVERS_FILE = "native_leftovers.tensors"
QWEN_TEXT_ROWS = 151936
_NOT_EXPORTED = ("llm.pt", "vllm", ".*")  # CosyVoice caches its old LLM in vllm/


@dataclass(frozen=True)
class Policy:
    model: Any
    tokenizer: Any
    leftovers: dict[str, Tensor]
    base: str  # the model whose decoder speaks its tokens

    def save(self, target: Path) -> None:
        self.model.config.use_cache = True  # a trainer turns it off
        self.model.config.speech_grpo = {"format_version": VERSION, "base": self.base}
        for config in (self.model.config, self.model.generation_config):
            config.pad_token_id = self.tokenizer.pad_token_id
        with atomic_path(target) as draft:
            self.model.save_pretrained(draft)
            self.tokenizer.save_pretrained(draft)
            save_file(self.leftovers, draft / LEFTOVERS_FILE)

    def export(self, target: Path, base: str | None, hub: str) -> None:
        folder = codec_folder(base or self.base, ["*"], hub)
        backbone, first = _read_config(folder / BACKBONE_FOLDER), first_speech_id(self.tokenizer)
        native = to_native(self.model.state_dict(), first, self.leftovers)
        check_tensors(native, expected_tensors(backbone), f"the policy, for {folder},")
        ignore = shutil.ignore_patterns(*_NOT_EXPORTED)
        if target.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{target} is inside {folder}, which it would copy. Choose another.")
        with atomic_path(target) as draft:
            shutil.copytree(folder, draft, ignore=ignore, copy_function=shutil.copyfile)
            torch.save(native, draft / "llm.pt")


def read_policy(source: str, hub: str = "auto") -> Policy:
    transformers.logging.disable_progress_bar()
    path = Path(source).expanduser()
    if any(path.glob("model*.safetensors")) and not (path / "llm.pt").exists():
        return _read_hugging_face(path)
    folder = codec_folder(source, ["llm.pt", *BACKBONE_FILES], hub)
    backbone, tokenizer = (
        _read_config(folder / BACKBONE_FOLDER),
        speech_tokenizer(folder / BACKBONE_FOLDER),
    )
    native, first = read_checkpoint(folder / "llm.pt"), first_speech_id(tokenizer)
    model = from_native(native, backbone, first, folder / "llm.pt")
    base = os.path.abspath(folder) if folder == path else source
    return Policy(model, tokenizer, leftovers(native, first), base)


def _read_hugging_face(folder: Path) -> Policy:
    """By way of the native layout, which masks the text rows whatever the folder did to them."""
    config = _read_config(folder)
    ours = getattr(config, "speech_grpo", {})
    if ours.get("format_version", VERSION) > VERSION:
        raise InputError(f"{folder} was written by a newer speech-grpo. Upgrade to read it.")
    try:
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
        state = {
            k: t for f in sorted(folder.glob("model*.safetensors")) for k, t in load_file(f).items()
        }
        kept = load_file(folder / LEFTOVERS_FILE) if (folder / LEFTOVERS_FILE).exists() else None
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read the policy in {folder}: {error}") from error
    first, table = (
        tokenizer.get_vocab().get(COSYVOICE2.spellings[0]),
        state.get("model.embed_tokens.weight"),
    )
    markers = [tokenizer.get_vocab().get(marker) for marker in COSYVOICE2.markers]
    if (
        first is None
        or table is None
        or "lm_head.weight" not in state
        or markers != [first + SPEECH_ROWS, first + SPEECH_ROWS + 1]
    ):
        raise InputError(f"{folder} is not a CosyVoice2 policy: its speech tokens or head differ.")

    lost = []
    if "lm_head.bias" not in state:
        state["lm_head.bias"] = torch.zeros(len(table))
        lost.append("the output head's bias, so it was given zeros and each token's odds differ")
    if table.dtype == torch.bfloat16:
        lost.append("all precision beyond bfloat16")
    if kept is None:
        rows = QWEN_TEXT_ROWS - first if first == COSYVOICE2.first_hugging_face_id else 0
        kept = {"covered_rows": torch.zeros(rows, table.shape[1])}
        lost.append("the unused text rows under the speech ids, which export as zeros")
    if lost:
        logger.warning(
            "%s has lost %s. Importing the released folder loses nothing.", folder, "; ".join(lost)
        )
    config.vocab_size = first + len(kept["covered_rows"])
    tokenizer.chat_template = CHAT_TEMPLATE
    model = from_native(to_native(state, first, kept), config, first, folder)
    return Policy(model, tokenizer, kept, ours.get("base", "cosyvoice2"))


def _read_config(folder: Path) -> Any:
    try:
        return Qwen2Config.from_json_file(folder / "config.json")
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read {folder / 'config.json'}. Download the model's whole folder."
        ) from error
