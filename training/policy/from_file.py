"""The prompts and the policy of a family that a file describes."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import tomlkit
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, GenerationConfig

from reward_server.errors import InputError
from reward_server.families import model_family
from reward_server.families.from_file.family import FileFamily
from reward_server.families.from_file.schema import FIELD, FamilyFile, Template, fields_of
from reward_server.files import atomic_path, read_pretrained, read_pretrained_tokenizer, read_text
from reward_server.settings import KEPT_FAMILY_FILE
from reward_server.text import END_OF_INSTRUCTION
from training.policy.policy import MINI_BACKBONE, Policy
from training.policy.prompt_format import Conditioning, PromptFormat
from training.policy.sampling import Sampling

logger = logging.getLogger(__name__)

# A chat template may show today's date, which would change the prompts from day to day. This is
# the one that Llama's templates fall back on.
_TEMPLATE_DATE = date(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class FileFormat(PromptFormat):
    """Fills in the file's templates. A voice is one of its names, or a clip to clone."""

    family: FileFamily
    needs_voice = True

    @classmethod
    def read_tokenizer(cls, folder: Path) -> Any:
        return read_pretrained_tokenizer(folder)

    def _token_ids(self) -> dict[str, int]:
        ids = self.tokenizer.get_vocab()
        self._check_tokens(ids)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.vocabulary.stops[0]
        return {token: ids[token] for token in self.vocabulary.spellings}

    def _check_tokens(self, ids: dict[str, int]) -> None:
        family, tokens = self.family, self.family.file.tokens
        lacks = f"{family.path}: the tokenizer of {self.tokenizer.name_or_path} lacks"
        numbers = family.vocabulary.numbers
        for template in tokens.spellings:
            spelled = (template.replace("{}", str(numbers.start + n)) for n in range(len(ids) + 1))
            count, missing = next((n, each) for n, each in enumerate(spelled) if each not in ids)
            if count == 0:
                raise InputError(f"{lacks} {missing}. Correct tokens.speech or tokens.first.")
            if not len(numbers) <= count <= len(numbers) + tokens.spare:
                raise InputError(
                    f"{family.path} gives {len(numbers)} codes as {template}, but the tokenizer "
                    f"has {count}, up to the one before {missing}. Correct tokens.codes or "
                    "tokens.frame. If the last ones are not codes, count them in tokens.spare."
                )
        for key, needed in (("tokens.stops", tokens.stops), ("[prompt]", family.markers)):
            if absent := [token for token in needed if token not in ids]:
                raise InputError(f"{lacks} {absent[0]}. Correct it in {key}.")
        if len(set(self.vocabulary.spellings)) < len(self.vocabulary.spellings):
            raise InputError(f"{family.path}: tokens.stops has a code, or a stop twice.")

    def _writable_and_ends(self, added_ids: dict[str, int]) -> tuple[list[int], list[int]]:
        return sorted(added_ids.values()), [added_ids[stop] for stop in self.vocabulary.stops]

    @classmethod
    def check_conditioning(cls, conditioning: Conditioning) -> None:
        if conditioning.style is not None:
            raise InputError("Only Spark-TTS can make up a voice.")
        prompt = cls.family.file.prompt
        fields = fields_of(prompt.plain) | fields_of(prompt.cloning)
        if conditioning.instruction and "instruction" not in fields:
            raise InputError(f"{cls.family.title} has no {{instruction}} in its prompts.")
        if conditioning.transcript and "prompt_text" not in fields:
            raise InputError(f"{cls.family.title} has no {{prompt_text}} in prompt.cloning.")

    def prompt_ids(self, text: str, conditioning: Conditioning) -> list[int]:
        return self.tokenizer.encode(self.prompt(text, conditioning), add_special_tokens=False)

    def _prompt_parts(self, text: str, conditioning: Conditioning) -> list[str]:
        instruction, _, text = text.rpartition(END_OF_INSTRUCTION)
        given = {
            "text": text,
            "instruction": conditioning.instruction + instruction,
            "prompt_text": conditioning.transcript,
        }
        template, voice = self._template_and_voice(conditioning)
        for name, value in given.items():
            if value and name not in fields_of(template):
                raise InputError(f"This voice's prompt in {self.family.title} has no {{{name}}}.")
            if token := re.search(self.family.token_pattern, value):
                raise InputError(f"A text may not hold {token[0]}, which steers the policy.")
        return [self._filled(template, given | voice)]

    def _template_and_voice(self, conditioning: Conditioning) -> tuple[Template, dict[str, str]]:
        prompt, voice, title = self.family.file.prompt, conditioning.voice, self.family.title
        if voice is None or len(voice.speaker):
            name = self.family.own_voices()[0 if voice is None else int(voice.speaker)]
            assert prompt.plain is not None
            return prompt.plain, {"voice": name}
        if prompt.cloning is None:
            raise InputError(
                f"{title} has no prompt.cloning, so it cannot speak in a clip's voice."
            )
        if not len(voice.tokens) or (self.needs_transcript and not conditioning.transcript):
            raise InputError(f"{title} clones a voice only from a clip together with its text.")
        return prompt.cloning, {"prompt_codes": self._spell(voice.tokens.tolist())}

    def _filled(self, template: Template, values: dict[str, str]) -> str:
        def fill(text: str) -> str:
            return FIELD.sub(lambda field: values[field[1]], text)

        if isinstance(template, str):
            bos = self.tokenizer.bos_token
            adds_bos = bos and self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
            is_needed = adds_bos and self.family.file.prompt.bos and bos not in template
            return (bos if is_needed else "") + fill(template)
        is_open = template[-1].role == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": each.role, "content": fill(each.content)} for each in template],
                tokenize=False,
                continue_final_message=is_open,
                add_generation_prompt=not is_open,
                chat_template=_TODAY.sub(
                    lambda call: repr(_TEMPLATE_DATE.strftime(call[2])),
                    self.tokenizer.get_chat_template(),
                ),
            )
        except (ValueError, TemplateError) as error:
            raise InputError(f"The chat template of {self.family.title} failed: {error}") from error


class FilePolicy(Policy):
    """Any causal language model of transformers. It is stored and exported as a stock folder."""

    format_class: ClassVar[type[FileFormat]]
    files = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "model*.safetensors")

    @classmethod
    def released_folder(cls, model: str, hub: str) -> Path:
        return cls.format_class.family.policy_folder.fetch(*cls.files)

    @classmethod
    def from_released(cls, folder: Path, checkpoint: Path | None, base: str) -> Policy:
        if checkpoint:
            raise InputError(f"{checkpoint} is a .pt file, but this family's policy is a folder.")
        return cls.from_hugging_face(folder, cls.format_class.read(folder), base)

    @classmethod
    def from_hugging_face(cls, folder: Path, prompt_format: PromptFormat, base: str) -> Policy:
        model = read_pretrained(AutoModelForCausalLM, folder, dtype="auto")
        rows = model.get_input_embeddings().weight.shape[0]
        if max(prompt_format.writable) >= rows:
            raise InputError(
                f"{folder} has embeddings for {rows} tokens, but its speech tokens go up to the id "
                f"{max(prompt_format.writable)}. Was it saved without `resize_token_embeddings`?"
            )
        sampling = cls.format_class.family.file.sampling.model_dump()
        model.generation_config = GenerationConfig(
            do_sample=True, eos_token_id=prompt_format.ends, **sampling
        )
        return cls(model, prompt_format, base)

    @classmethod
    def tokenizer_like_released(cls) -> Any:
        family = cls.format_class.family
        tokenizer = PromptFormat.read_tokenizer(MINI_BACKBONE)
        tokenizer.add_tokens([*family.vocabulary.spellings, *family.markers])
        tokenizer.chat_template = (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        )
        return tokenizer

    @classmethod
    def served_sampling(cls, model: str, hub: str) -> Sampling:
        return Sampling(**cls.format_class.family.file.sampling.model_dump())

    @classmethod
    def folder_to_export(cls, model: str, hub: str) -> Path:
        return cls.format_class.family.path.parent  # An export copies nothing from it.

    def check_fits(self, model: str, hub: str) -> None:
        if model_family(model, hub).vocabulary != self.prompt_format.vocabulary:
            raise InputError(f"The policy's speech tokens are not those of {model}.")

    def export(self, target: Path, base: str | None, hub: str) -> None:
        if base is None:
            self.save(target)
            return
        self.check_fits(base, hub)
        family = model_family(base, hub)
        assert isinstance(family, FileFamily)
        policies = file_policy_class(family)
        policies(self.model, policies.format_class(self.prompt_format.tokenizer), base).save(target)

    def _save_beside(self, folder: Path) -> None:
        self.format_class.family.keep(folder)

    @classmethod
    def name_voices(cls, folder: Path, names: Sequence[str]) -> None:
        """The first becomes the default."""
        document = tomlkit.parse(read_text(folder / KEPT_FAMILY_FILE)).unwrap()
        own = cls.format_class
        earlier = own.family.own_voices() if own.reads_voice_names else []
        document["prompt"]["voices"] = list(dict.fromkeys([*names, *earlier]))
        with atomic_path(folder / KEPT_FAMILY_FILE) as draft:
            draft.write_text(tomlkit.dumps(document), "utf-8")


def family_with_voices_of(policy: str, model: str, hub: str) -> str:
    """Choose between the family file `model` and the copy in the folder `policy`."""
    given = model_family(model, hub)
    assert isinstance(given, FileFamily)
    names = FamilyFile.read(Path(policy, KEPT_FAMILY_FILE)).prompt.voices
    listed = given.file.prompt.voices
    if listed[: len(names)] == names:
        return model
    own = model_family(policy, hub)
    assert isinstance(own, FileFamily)
    lists_others = len(names) > 1 and not set(listed) <= set(names)
    if lists_others or not own.differs_only_in_voices(given):
        raise InputError(
            f"{policy} has the voices {', '.join(names)}, and {given.path} would lose them. Put "
            "them first in its prompt.voices, or give that folder as the model."
        )
    logger.info("The model is %s, whose voices are %s.", policy, ", ".join(names))
    return policy


@cache
def file_policy_class(described: FileFamily) -> type[FilePolicy]:
    class Format(FileFormat):
        family = described
        reads_voice_names = "voice" in fields_of(described.file.prompt.plain)
        can_finetune = described.has_own_voices
        needs_transcript = "prompt_text" in fields_of(described.file.prompt.cloning)

    class DescribedPolicy(FilePolicy):
        format_class = Format

    return DescribedPolicy
