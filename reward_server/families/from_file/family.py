"""The family that a file describes."""

from __future__ import annotations

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tomlkit

from reward_server.errors import InputError
from reward_server.families.family import Family
from reward_server.families.from_file.codec_source import CodecSource
from reward_server.families.from_file.schema import FamilyFile, template_text
from reward_server.families.from_file.tokens import FrameVocabulary
from reward_server.files.catalog import Catalog
from reward_server.files.digests import value_digest
from reward_server.files.hub import ModelFolder, Repository
from reward_server.language_names import language_code
from reward_server.settings import KEPT_FAMILY_FILE, Settings

if TYPE_CHECKING:
    import torch

    from reward_server.families.decoder import Decoder
    from reward_server.families.prompt import PromptEncoder

_MARKER = re.compile(r"<\|[^|<>\s]+\|>|<\w*_\w*>")  # what can only be meant as one token
_families: dict[tuple[Path, bytes, str, bool], FileFamily] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class FileFamily(Family):
    """Its codec takes no voice: the policy's tokens carry that."""

    vocabulary: FrameVocabulary
    path: Path
    file: FamilyFile
    codec: CodecSource
    markers: tuple[str, ...]  # the tokens that its prompts spell out
    hub: str

    @property
    def policy_folder(self) -> ModelFolder:
        policy = self.file.policy
        folder = self.path.parent / Path(policy).expanduser()
        if folder.is_dir():
            return ModelFolder(folder, self.hub)
        if not Repository.is_id(policy):
            raise InputError(f"{self.path}: policy is {policy}, but {folder} is not a folder.")
        return ModelFolder(Catalog({}).locate(policy), self.hub)

    @property
    def base_name(self) -> str:
        return self.file.base or Path(self.file.policy).name

    def own_voices(self) -> list[str]:
        if not self.has_own_voices:
            raise InputError(f"{self.title} speaks only by cloning. Give it clips, with --prompts.")
        return self.file.prompt.voices or ["default"]

    def load_decoder(self, folder: Path, device: torch.device) -> Decoder:
        from reward_server.families.from_file.decoder import CodecDecoder

        return CodecDecoder(self.codec, self.vocabulary, device)

    def random_decoder(self, device: torch.device) -> Decoder:
        from reward_server.families.from_file.decoder import CodecDecoder
        from reward_server.families.from_file.random_weights import write_random_weights

        with tempfile.TemporaryDirectory(prefix="speech-grpo-") as folder:
            write_random_weights(self.codec.name, Path(folder))
            section = self.file.codec.model_copy(update={"weights": folder})
            source = CodecSource(section, self.path, self.hub, is_named=False)
            return CodecDecoder(source, self.vocabulary, device)

    def load_encoder(self, folder: Path, device: torch.device | None = None) -> PromptEncoder:
        from reward_server.families.from_file.prompt_encoder import CodecEncoder

        return CodecEncoder(self.codec, self.vocabulary, device)

    def identity(self, folder: Path) -> str:
        digest = value_digest([self._layout(), self.codec.digests(download=False)])
        return f"the codec {self.codec.name} ({digest[-12:]})"

    def digests(self, folder: Path) -> dict[str, str]:
        return {"its tokens": self._layout()} | self.codec.digests(download=True)

    def prompting(self) -> dict[str, str]:
        sections = self.file.model_dump(include={"prompt", "sampling"})
        return {f"[{name}]": value_digest(keys) for name, keys in sections.items()}

    def differs_only_in_voices(self, other: FileFamily) -> bool:
        """Tell whether both prompt, sample and decode alike, whatever their policies are."""

        def described(family: FileFamily) -> tuple[object, ...]:
            file, codec = family.file, family.identity(family.path.parent)
            return codec, file.language, file.sampling, file.prompt.model_dump(exclude={"voices"})

        return described(self) == described(other)

    def check_settings(self, settings: Settings) -> None:
        if settings.prompt_seconds is not None:
            raise InputError("This model's codec takes no prompt, so leave out --prompt-seconds.")

    def keep(self, folder: Path) -> None:
        """Write a family file into a policy's folder, which then needs no other."""
        document = self.file.model_dump(exclude_unset=True)
        document |= {"version": self.file.version, "policy": ".", "codec": self.codec.keep(folder)}
        document["base"] = self.base_name
        (folder / KEPT_FAMILY_FILE).write_text(tomlkit.dumps(document), "utf-8")

    def _layout(self) -> str:
        return value_digest(self.file.tokens.model_dump())


def read_family(path: Path, hub: str, *, is_named: bool) -> FileFamily:
    """`is_named` says that the user gave the file itself, and not a folder that holds it."""
    path = Path(os.path.abspath(path))
    if not path.is_file():
        raise InputError(f"The family file {path} does not exist.")
    key = path, path.read_bytes(), hub, is_named
    if key not in _families or not _families[key].codec.is_current():
        _families[key] = _family(path, hub, is_named)
    return _families[key]


def _family(path: Path, hub: str, is_named: bool) -> FileFamily:
    file = FamilyFile.read(path)
    codec = CodecSource(file.codec, path, hub, is_named=is_named)
    vocabulary = FrameVocabulary.of(file.tokens)
    templates = template_text(file.prompt.plain) + template_text(file.prompt.cloning)
    markers = tuple(dict.fromkeys(_MARKER.findall(templates)))
    controls = [re.escape(marker) for marker in markers if marker not in file.tokens.tags]
    family = FileFamily(
        name=path.stem,
        title=str(path),
        models={},
        licence=file.licence,
        vocabulary=vocabulary,
        tokens_a_second=codec.tokens_a_second,
        token_pattern="|".join([vocabulary.pattern, *controls]),
        tags=tuple(file.tokens.tags),
        encodes=codec.encodes,
        has_own_voices=file.prompt.plain is not None,
        language=language_code(file.language or "en") or "en",
        marker=path.name,
        policy_weights="",
        decoder_files=(),
        tokenizer_files=(),
        speaker_files=(),
        path=path,
        file=file,
        codec=codec,
        markers=markers,
        hub=hub,
    )
    if file.prompt.cloning and not family.encodes:
        raise InputError(f"{path} has prompt.cloning, so its codec needs a method encode(clips).")
    return family
