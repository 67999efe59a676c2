"""A recipe's recordings, read as a stream, and what one pass over them tells without any model."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from reward_server.asr import recognisers_hearing
from reward_server.corpora import Corpus, Example, ReadOptions
from reward_server.errors import InputError
from reward_server.scoring import Scorer
from reward_server.settings import Settings
from reward_server.text import language_of
from training.data.columns import check_instructions, check_prompts
from training.data.splits import MAIN_HELD_OUT, MAIN_SET, Split, named_options, text_sets
from training.recipe.checks import prompt_format_of
from training.recipe.judge import naming_the_key
from training.recipe.schema import Recipe

Item = TypeVar("Item")

CLIPS_AT_ONCE = 64
SAMPLED_TEXTS = 1000  # by whose languages the judge is chosen
SPEAKER_COLUMNS = ("speaker", "spk", "speaker_id", "spk_id", "client_id")
_USED_PARTS = ("text", "id", "audio", "language", "pinyin", "instruction", "voice", "category")


class CorpusRow(NamedTuple):
    """A row of one of the recipe's corpora."""

    set_name: str
    example: Example

    @property
    def speaker(self) -> str:
        """It is empty if the corpus names none."""
        fields = {name.strip().lower(): cell for name, cell in self.example.fields.items()}
        cells = (self.example.voice, *map(fields.get, SPEAKER_COLUMNS))
        return next((str(cell) for cell in cells if cell not in (None, "")), "")

    @property
    def source(self) -> str:
        """Who is likely to speak it. A corpus that names nobody often has a folder for each."""
        path = self.example.audio.path if self.example.audio else None
        return self.speaker or str(path.parent if path else self.set_name)

    @property
    def language(self) -> str:
        return language_of(self.example.text, self.example.language)


@dataclass(frozen=True)
class RecordedCorpus:
    """The recordings of `data.train`, `data.mix` and `data.held_out`, in that order."""

    corpora: dict[str, Corpus]
    size: int
    fingerprint: str
    speaker: str | None  # the name under which a voice ships
    speakers: list[str]  # those that `data.train` names, the commonest first
    heard_languages: set[str]  # by the reward's recogniser
    sample: list[Example]  # of texts like those that will be held out, without their audio
    general: Split  # whose held-out texts are those of `data.held_out_sets`

    def __iter__(self) -> Iterator[CorpusRow]:
        for name, corpus in self.corpora.items():
            yield from (CorpusRow(name, example) for example in corpus)

    def speaker_of(self, row: CorpusRow) -> str:
        """`sft.speaker` names all of a corpus that has no more than one."""
        is_own = row.set_name in (MAIN_SET, MAIN_HELD_OUT) and len(self.speakers) <= 1
        return self.speaker if self.speaker and is_own else row.speaker

    @classmethod
    def of(cls, recipe: Recipe) -> RecordedCorpus:
        """Read every row, and hash every recording. Raise for what would stop the run later."""
        corpora, prompt_format = _open_corpora(recipe), prompt_format_of(recipe)
        general = text_sets(recipe)
        check_prompts(general.held_out)
        check_instructions(general.held_out, prompt_format)
        digest = hashlib.sha256(general.fingerprint.encode())
        speakers: Counter[str] = Counter()
        by_language: dict[str, list[Example]] = {}
        nameless: dict[str, CorpusRow] = {}  # the first of each set
        size = 0
        for name, corpus in corpora.items():
            has_audio = False
            for examples in in_chunks(corpus.survey((*_USED_PARTS, "fields"))):
                check_instructions(examples, prompt_format)
                for example, audio in zip(examples, audio_digests(examples), strict=True):
                    row = CorpusRow(name, example)
                    manner = example.language, example.pinyin, example.instruction, row.speaker
                    digest.update(ascii((name, example.text, audio, manner)).encode())
                    has_audio |= example.audio is not None
                    speakers[row.speaker] += name == MAIN_SET
                    if not row.speaker:
                        nameless.setdefault(name, row)
                    if name in (MAIN_SET, MAIN_HELD_OUT):
                        texts = by_language.setdefault(row.language, [])
                        if len(texts) < SAMPLED_TEXTS:
                            texts.append(Example(example.text, language=row.language))
                size += len(examples)
            if not has_audio:
                raise InputError(
                    f"{corpus.source} has no recordings. Name their column with "
                    "data.audio_column. Texts alone can be measured on, as "
                    "data.held_out_sets.NAME.source."
                )

        named = [name for name, count in speakers.most_common() if name and count]
        speaker = recipe.sft.speaker
        if speaker and len(named) > 1 and speaker not in named:
            raise InputError(
                f"sft.speaker is {speaker}, but {recipe.data.train} has {len(named)} speakers, "
                f"such as {', '.join(named[:5])}. Give the one whose voice is to ship, or none."
            )
        heard = _heard_languages(recipe, by_language)
        sample = [text for code in heard for text in by_language[code]] + general.held_out
        read = cls(corpora, size, digest.hexdigest(), speaker, named, set(heard), sample, general)
        for row in nameless.values():
            if prompt_format.reads_voice_names and not read.speaker_of(row):
                raise InputError(
                    f"{row.example.place}: this model is told each speaker's name, and the row has "
                    "none. Give it a column speaker, or name all of data.train with sft.speaker."
                )
        return read


def in_chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, CLIPS_AT_ONCE)):
        yield chunk


def audio_digests(examples: Iterable[Example]) -> list[str | None]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda each: each.audio.digest if each.audio else None, examples))


def _open_corpora(recipe: Recipe) -> dict[str, Corpus]:
    data = recipe.data
    options = ReadOptions(
        data.format, data.text_column, data.audio_column, data.language, prefix="data."
    )
    corpora = {MAIN_SET: Corpus(str(data.train), replace(options, split="train"))}
    for name, mixed in data.mix.items():
        own = named_options(options, mixed, f"data.mix.{name}.", "train")
        corpora[name] = Corpus(mixed.source, own)
    if data.held_out:
        own = replace(options, split="test", inherited=True)
        corpora[MAIN_HELD_OUT] = Corpus(data.held_out, own)
    return corpora


def _heard_languages(recipe: Recipe, languages: Iterable[str]) -> list[str]:
    settings, languages = Settings(**recipe.scorer_options()), list(languages)
    heard = [code for code in languages if recognisers_hearing(settings, code)]
    if not heard:
        with naming_the_key("reward.asr", "Without one, no checkpoint can be chosen by ear."):
            Scorer.from_settings(settings).check_language(languages[0])
    return heard or languages[:1]
