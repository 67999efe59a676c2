"""A recipe's texts: those to train on, and those held out."""

from __future__ import annotations

import hashlib
import itertools
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from reward_server.corpora import Corpus, Example, ReadOptions
from reward_server.errors import InputError
from reward_server.rewards import load_reward
from reward_server.settings import Settings
from training.data.columns import is_prompt_missing
from training.data.mixture import WeightedSet
from training.data.texts import (
    TRAINED_PARTS,
    KeptText,
    read_texts,
    set_aside,
    without_held_out,
)
from training.recipe.schema import DataSection, NamedSet, Recipe

logger = logging.getLogger(__name__)

MAIN_SET = "train"  # what `data.train` is called among those of `data.mix`
MAIN_HELD_OUT = "held_out"


@dataclass(frozen=True)
class Split:
    """The texts of a run. Nothing that is said in one list is said in the other."""

    train: list[Example]
    held_out: list[Example]
    training_sets: list[WeightedSet] = field(default_factory=list)  # if there are several
    held_out_sets: list[str] = field(default_factory=list)  # each text's, if any is named

    @property
    def examples(self) -> list[Example]:
        return [*self.train, *self.held_out]

    @property
    def fingerprint(self) -> str:
        """Runs store this, so the way in which it is computed must not change."""
        texts = ([each.text for each in self.train], [each.text for each in self.held_out])
        digest = hashlib.sha256(ascii(texts).encode())
        for number, example in enumerate(self.examples):
            if any(columns := _columns(example)):
                digest.update(ascii((number, columns)).encode())
        if self.training_sets or self.held_out_sets:
            digest.update(ascii((self.training_sets, self.held_out_sets)).encode())
        return digest.hexdigest()


def recipe_split(
    recipe: Recipe, held_out_texts: Collection[str] = (), held_out_from: DataSection | None = None
) -> Split:
    """Read the recipe's texts. If it names none to hold out, set some of the others aside.

    `held_out_texts` are the ones to hold out, where that has been decided already. They are among
    the recipe's own texts, or else among those of `held_out_from`.
    """
    data = recipe.data
    training = _SetReader(recipe, data).training_sets()
    reader = _SetReader(recipe, held_out_from or data)
    given = reader.held_out_sets()
    if held_out_texts:
        sets = given or (reader.training_sets() if held_out_from else training)
        held_out = {
            name: [text for text in texts if text.example.text in held_out_texts]
            for name, texts in sets.items()
        }
    elif given:
        held_out = {name: _first_texts(name, texts, data) for name, texts in given.items()}
    else:
        held_out = {
            name: _drawn_held_out(texts, data, recipe.seed) for name, texts in training.items()
        }
    # What is left of a held-out file may be evaluated on later, so it is not trained on either.
    withheld = list(itertools.chain(*(given or held_out).values()))

    train: list[Example] = []
    training_sets = []
    for name, texts in training.items():
        kept = without_held_out(texts, withheld)
        if len(kept) < len(texts) - (0 if given else len(held_out.get(name, ()))):
            logger.info(
                "%d texts of %s are held out too, and are not trained on.",
                *(len(texts) - len(kept), _key_of(name)),
            )
        if not kept and len(training) > 1:
            raise InputError(
                f"{_key_of(name)} has no text left once the held-out texts are set aside."
            )
        weight = data.mix[name].weight if name in data.mix else data.weight
        training_sets.append(WeightedSet(name, range(len(train), len(train) + len(kept)), weight))
        train += [text.example for text in kept]
    if len(train) < recipe.grpo.texts_per_step:
        raise InputError(
            f"{data.train or 'data.mix'} leaves {len(train)} texts once the held-out ones are set "
            f"aside, but a step takes {recipe.grpo.texts_per_step}. Add texts, or lower "
            "grpo.texts_per_step."
        )

    has_names = len(held_out) > 1 or bool((held_out_from or data).held_out_sets)
    return Split(
        train,
        [text.example for texts in held_out.values() for text in texts],
        training_sets if len(training_sets) > 1 else [],
        [name for name, texts in held_out.items() for _ in texts] if has_names else [],
    )


def text_sets(recipe: Recipe) -> Split:
    """Read only `data.held_out_sets`, for a run whose other sets are recordings."""
    data = recipe.data.model_copy(update={"train": None, "held_out": None})
    sets = _SetReader(recipe, data).held_out_sets()
    texts = {name: _first_texts(name, kept, data) for name, kept in sets.items()}
    names = [name for name, kept in texts.items() for _ in kept]
    return Split([], [text.example for kept in texts.values() for text in kept], [], names)


def named_options(
    shared: ReadOptions, named: NamedSet, prefix: str, split: Literal["train", "test"]
) -> ReadOptions:
    options = replace(shared, prefix=prefix, split=split, inherited=True)
    if named.format or named.text_column:
        options = replace(
            options,
            format=named.format,
            text_column=named.text_column,
            audio_column=None,
            inherited=False,
        )
    return replace(options, language=named.language or options.language)


class _SetReader:
    """Reads each of a recipe's sets. The keys of `[data]` serve any that lacks its own."""

    def __init__(self, recipe: Recipe, data: DataSection) -> None:
        self._data = data
        self._options = ReadOptions(
            data.format, data.text_column, None, data.language, prefix="data.", needs_audio=False
        )
        self._used = (*TRAINED_PARTS, "fields") if _may_read_fields(recipe) else TRAINED_PARTS

    def training_sets(self) -> dict[str, list[KeptText]]:
        source, _ = main_sources(self._data)
        sets = {MAIN_SET: self._read(source, "train", is_main=True)} if source else {}
        for name, mixed in self._data.mix.items():
            sets[name] = self._read_named(mixed, f"data.mix.{name}.", "train")
        return sets

    def held_out_sets(self) -> dict[str, list[KeptText]]:
        _, source = main_sources(self._data)
        sets = {MAIN_HELD_OUT: self._read(source, "test")} if source else {}
        for name, named in self._data.held_out_sets.items():
            sets[name] = self._read_named(named, f"data.held_out_sets.{name}.", "test")
        return sets

    def _read(
        self, source: str, split: Literal["train", "test"], *, is_main: bool = False
    ) -> list[KeptText]:
        return self._usable(source, replace(self._options, split=split, inherited=not is_main))

    def _read_named(
        self, named: NamedSet, prefix: str, split: Literal["train", "test"]
    ) -> list[KeptText]:
        return self._usable(named.source, named_options(self._options, named, prefix, split))

    def _usable(self, source: str, options: ReadOptions) -> list[KeptText]:
        texts = read_texts(Corpus(source, options), self._data.max_characters, self._used)
        if texts.dropped:
            logger.info("%s: %s.", source, texts.summary())
        if "fields" in self._used:
            return texts.kept
        return [text._replace(example=replace(text.example, fields={})) for text in texts.kept]


def _may_read_fields(recipe: Recipe) -> bool:
    """A server at a URL has a reward of its own, so it is given them all."""
    if recipe.reward.url is not None:
        return True
    return load_reward(Settings(**recipe.scorer_options()).reward).reads_fields


def _columns(example: Example) -> tuple[object, ...]:
    """Return all that shapes a row's prompt, its reward or its figures, but for its text."""
    audio = None if is_prompt_missing(example) else example.prompt_audio
    prompt = audio and (audio.digest, example.prompt_text)
    manner = example.language, example.pinyin, example.instruction, example.voice, prompt
    return *manner, example.category, dict(example.fields)


def _key_of(name: str) -> str:
    return "data.train" if name == MAIN_SET else f"data.mix.{name}"


def _first_texts(name: str, texts: list[KeptText], data: DataSection) -> list[KeptText]:
    source = data.held_out_sets[name].source if name in data.held_out_sets else data.held_out
    source = source or data.train
    if len(texts) > data.held_out_texts:
        logger.info(
            "data.held_out_texts keeps the first %d of the %d texts in %s.",
            *(data.held_out_texts, len(texts), source),
        )
    elif len(texts) < data.held_out_texts and "held_out_texts" in data.model_fields_set:
        logger.info(
            "data.held_out_texts is %d, but %s has only %d.",
            *(data.held_out_texts, source, len(texts)),
        )
    return texts[: data.held_out_texts]


def _drawn_held_out(train: list[KeptText], data: DataSection, seed: int) -> list[KeptText]:
    texts = set_aside(train, data.held_out_texts, seed)
    if len(texts) < data.held_out_texts:
        logger.info(
            "data.held_out_texts is %d, but only %d are set aside, which is a tenth of the texts.",
            data.held_out_texts,
            len(texts),
        )
    return texts


def names_held_out(data: DataSection) -> bool:
    return bool(main_sources(data)[1] or data.held_out_sets)


def main_sources(data: DataSection) -> tuple[str | None, str | None]:
    """Return where the training and held-out texts are. A folder from `prepare` has both."""
    prepared_train = Path(str(data.train), "train.parquet")
    if not prepared_train.is_file():
        return data.train, data.held_out
    prepared_test = prepared_train.with_name("test.parquet")
    if not data.held_out and prepared_test.is_file():
        return str(prepared_train), str(prepared_test)
    return str(prepared_train), data.held_out
