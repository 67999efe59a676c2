"""The texts to train on, and those held out."""

from __future__ import annotations

import logging
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from reward_server.errors import InputError
from reward_server.files.tables import TABLE_SUFFIXES, read_table
from reward_server.files.text import numbered_lines
from reward_server.rewards.tags import has_speech
from reward_server.settings import MINI
from training.grpo.recipe import Recipe

logger = logging.getLogger(__name__)

TEXT_COLUMNS = ("text", "target_text", "sentence", "transcript")
MAX_CHARACTERS = 500
_SPEECH_TOKEN = re.compile(r"<\|(s_\d+|eos\d|sos|task_id)\|>")


@dataclass(frozen=True)
class Texts:
    train: list[str]
    held_out: list[str]


def recipe_texts(recipe: Recipe) -> Texts:
    data, needed = recipe.data, recipe.grpo.texts_per_step
    train = read_texts(str(data.train))
    if data.held_out is None:
        count = min(data.held_out_texts, max(len(train) // 10, 1))
        held_out = random.Random(recipe.seed).sample(train, count)
    else:
        held_out = read_texts(data.held_out)[: data.held_out_texts]
    unseen = set(map(_letters, held_out))
    train = [text for text in train if _letters(text) not in unseen]
    if len(train) < needed:
        raise InputError(
            f"{data.train} leaves {len(train)} texts once the held-out ones are set aside, but a "
            f"step takes {needed}. Add texts, or lower grpo.texts_per_step."
        )
    return Texts(train, held_out)


def read_texts(source: str) -> list[str]:
    """The usable texts of a file, or of mini's `mini:train`, `:development` or `:held_out`."""
    path = Path(source).expanduser()
    if source.startswith("mini:"):
        path = MINI / "sentences" / f"{source.removeprefix('mini:')}.tsv"
    texts: dict[str, str] = {}
    dropped: Counter[str] = Counter()
    for text in _each_text(path):
        if len(text) > MAX_CHARACTERS:
            dropped[f"over {MAX_CHARACTERS} characters"] += 1
        elif not has_speech(text):
            dropped["with nothing to pronounce"] += 1
        elif _SPEECH_TOKEN.search(text):
            dropped["with speech tokens in them"] += 1
        elif _letters(text) in texts:
            dropped["repeats"] += 1
        else:
            texts[_letters(text)] = text
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
    if not texts:
        raise InputError(f"{source} has no usable text{reasons and f' ({reasons})'}.")
    if dropped:
        logger.info("%s: kept %d texts and dropped %s.", source, len(texts), reasons)
    return list(texts.values())


def _each_text(path: Path) -> Iterator[str]:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        yield from (line for _, line in numbered_lines(path))
        return
    for row in read_table(path, TEXT_COLUMNS):
        if row.problem:
            raise InputError(f"{row.place}: the row is {row.problem}.")
        if not any(column in row.cells for column in TEXT_COLUMNS):
            raise InputError(f"{row.place} has none of these columns: {', '.join(TEXT_COLUMNS)}.")
        yield str(row.get(*TEXT_COLUMNS) or "").strip()


def _letters(text: str) -> str:
    """Texts that differ only in punctuation, spacing or case are one text."""
    return "".join(c for c in text.casefold() if c.isalnum())
