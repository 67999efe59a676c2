"""The keys of a family file."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from reward_server.files.typed_toml import Section, read_toml, validated
from reward_server.files.user_code import split_class_name

FAMILY_VERSION = 1
MAX_SPEECH_TOKENS = 1 << 20
FIELD = re.compile(r"\{(\w+)\}")
_PLAIN_FIELDS = {"text", "voice", "instruction"}
_CLONING_FIELDS = {"text", "instruction", "prompt_text", "prompt_codes"}

Name = Annotated[str, Field(min_length=1)]


class TokensSection(Section):
    """How the policy spells speech. A frame has one code for each of its places."""

    speech: Name | list[Name]  # with {} for the number; or one spelling for each place
    codes: Annotated[int, Field(ge=2)]  # at each place
    stops: Annotated[list[Name], Field(min_length=1)]
    frame: Annotated[int, Field(ge=1)] = 1  # places, whose numbers follow each other
    first: Annotated[int, Field(ge=0)] = 0  # the number of code 0
    spare: Annotated[int, Field(ge=0)] = 0  # tokens that are numbered on, but are not codes
    tags: list[Name] = Field(default_factory=list)

    @property
    def spellings(self) -> list[str]:
        return [self.speech] if isinstance(self.speech, str) else self.speech

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.spellings or any(each.count("{}") != 1 for each in self.spellings):
            raise ValueError('speech needs {} where the number goes, as in "<|s_{}|>"')
        if len(set(self.spellings)) < len(self.spellings):
            raise ValueError("speech lists a spelling twice. If places share tokens, give it once")
        if len(self.spellings) > 1 and "frame" in self.model_fields_set:
            raise ValueError("a list in speech already gives the frame, so leave out frame")
        if self.codes * self.frame * len(self.spellings) > MAX_SPEECH_TOKENS:
            raise ValueError(f"there may be {MAX_SPEECH_TOKENS:,} speech tokens at most")
        return self


class ChatMessage(Section):
    """One turn of a prompt."""

    role: Name
    content: str


Template = str | Annotated[list[ChatMessage], Field(min_length=1)]


def template_text(template: Template | None) -> str:
    if isinstance(template, list):
        return "\n".join(message.content for message in template)
    return template or ""


def fields_of(template: Template | None) -> set[str]:
    return set(FIELD.findall(template_text(template)))


class PromptSection(Section):
    """What the policy is given. A list of messages goes through the tokenizer's chat template."""

    plain: Template | None = None
    cloning: Template | None = None
    voices: list[Name] = Field(default_factory=list)
    bos: bool = True  # Begin a string with the tokenizer's own first token, if it adds one.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.plain is None and self.cloning is None:
            raise ValueError("give plain, cloning or both")
        for key, known, needed in (
            ("plain", _PLAIN_FIELDS, {"text"}),
            ("cloning", _CLONING_FIELDS, {"text", "prompt_codes"}),
        ):
            template = getattr(self, key)
            if unknown := fields_of(template) - known:
                names = ", ".join(f"{{{name}}}" for name in sorted(known))
                raise ValueError(f"{key} has {{{min(unknown)}}}, but its fields are {names}")
            if template is not None and (missing := needed - fields_of(template)):
                raise ValueError(f"{key} needs {{{min(missing)}}}")
        names_its_only_voice = self.plain is not None and len(self.voices) == 1
        if bool(self.voices) != ("voice" in fields_of(self.plain)) and not names_its_only_voice:
            raise ValueError("voices lists the names for {voice} in plain, so give both or neither")
        if len(set(self.voices)) < len(self.voices):
            raise ValueError("voices lists a name twice")
        return self


class CodecSection(Section):
    """The class that turns codes into audio, and its arguments."""

    target: str = Field(alias="class")
    weights: Name | None = None  # a file, a folder or a hub id, whose path the class is given
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not split_class_name(self.target):
            raise ValueError("class must be FILE.py:NAME or package.module:NAME")
        if self.weights and "weights" in self.options:
            raise ValueError("weights is given as an option too. Keep one of them")
        return self


class ServingSection(Section):
    """How the policy is served."""

    temperature: Annotated[float, Field(gt=0, lt=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    repetition_penalty: Annotated[float, Field(ge=1)] = 1.0


class FamilyFile(Section):
    """The whole file."""

    version: int = FAMILY_VERSION
    policy: Name  # a folder or a hub id
    base: Name | None = None  # what a model card calls the policy, if not by its folder's name
    licence: Name | None = None
    language: Name | None = None  # of the sentences that `check` has it say
    tokens: TokensSection
    prompt: PromptSection
    codec: CodecSection
    sampling: ServingSection = ServingSection()

    @classmethod
    def read(cls, path: Path) -> FamilyFile:
        return validated(cls, read_toml(path, FAMILY_VERSION), f"The family file {path}")
