"""The work of `mine` and `pairs`: from a set of texts to a file of hard texts, or of pairs."""

from __future__ import annotations

import itertools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reward_server.corpora import Corpus, ReadOptions, source_path
from reward_server.errors import InputError
from reward_server.families import model_family
from reward_server.files import (
    MINED_TEXTS,
    PREFERENCE_PAIRS,
    OutputKind,
    check_output,
    write_json_lines,
)
from reward_server.scoring import check_scorer_inputs, scorer_inputs
from reward_server.settings import Settings
from training.data.columns import check_prompts
from training.data.texts import read_texts
from training.policy.origin import Origin
from training.policy.sampler_choice import SamplerChoice

if TYPE_CHECKING:
    from training.data.mining import TextGroups

logger = logging.getLogger(__name__)

MINED_VERSION = 1
PAIRS_VERSION = 1


@dataclass(frozen=True)
class GroupRequest:
    """Which texts to sample and how, and the file to write."""

    source: str
    output: Path
    settings: Settings  # whose model is the policy
    sampler: SamplerChoice
    reading: ReadOptions
    samples: int
    limit: int | None
    max_characters: int
    zero_shot: bool


class MinedCounts(NamedTuple):
    """How many texts `mine` found of each kind."""

    scored: int
    failed: int  # at least once
    suspect: int
    written: int


def mine(request: GroupRequest, hardest: int | None = None) -> MinedCounts:
    """Write the texts, the hardest first. With `hardest`, write only so many that were failed."""
    groups = _text_groups(request, MINED_TEXTS)
    from training.data.mining import difficulty, hardest_first

    with groups.sampled(
        request.source, request.output, MINED_TEXTS, lambda group, _: difficulty(group.scores)
    ) as texts:
        rows = [
            example.as_row() | columns | {"format_version": MINED_VERSION}
            for example, columns in texts
            if columns
        ]
        failed = [row for row in rows if row["failed_share"]]
        suspect = sum(row["suspect"] for row in rows)
        chosen = [row for row in failed if not row["suspect"]] if hardest else rows
        if not chosen:
            raise InputError(
                f"The policy failed {len(failed)} of {len(rows)} texts, and {suspect} are suspect. "
                "That leaves none for --hardest. Give more texts, or more --samples."
            )
        chosen = hardest_first(chosen)[:hardest]
        write_json_lines(request.output, chosen)
    return MinedCounts(len(rows), len(failed), suspect, len(chosen))


def pairs(request: GroupRequest, margin: float) -> tuple[int, int]:
    """Write the pairs whose rewards differ by over `margin`. Count them, and the scored texts."""
    if not 0 <= margin < 1:
        raise InputError(f"--margin is {margin}, but must be at least 0 and below 1.")
    if request.samples < 2:
        raise InputError("A pair needs --samples of 2 or more.")
    groups = _text_groups(request, PREFERENCE_PAIRS)
    from training.data.mining import preference_pair

    with groups.sampled(request.source, request.output, PREFERENCE_PAIRS, preference_pair) as texts:
        rows = [
            pair | {"format_version": PAIRS_VERSION}
            for _, pair in texts
            if pair and pair["chosen_reward"] - pair["rejected_reward"] > margin
        ]
        if not rows:
            raise InputError(
                "No text has rollouts whose rewards differ by more than --margin. Give more texts, "
                "more --samples or a higher --temperature."
            )
        write_json_lines(request.output, rows)
    return len(rows), len(texts)


def _text_groups(request: GroupRequest, kind: OutputKind) -> TextGroups:
    """Make every check that needs no model, read the texts, and only then load the models."""
    model = request.settings.model
    origin = Origin.of(model)
    origin.check_stands_alone()
    settings = replace(request.settings, model=origin.base)
    check_scorer_inputs(settings)
    settings.prompt_source()
    if kind is PREFERENCE_PAIRS and model_family(settings.model, settings.hub).vocabulary.codebooks:
        raise InputError(f"Pairs are text, in which the frames of {model} cannot be written.")
    policy = [] if origin.form == "released" else [origin.path]
    inputs = itertools.chain([source_path(request.source)], policy, scorer_inputs(settings))
    check_output(request.output, kind, inputs)

    options = replace(request.reading, split="train", needs_audio=False)
    texts = read_texts(Corpus(request.source, options), request.max_characters)
    if texts.dropped:
        logger.info("%s: %s.", request.source, texts.summary())
    examples = [text.example for text in texts.kept[: request.limit]]
    check_prompts(examples)
    from training.data.mining import TextGroups

    return TextGroups(
        model, settings, request.sampler, examples, request.samples, zero_shot=request.zero_shot
    )
