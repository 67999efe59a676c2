"""Which rollouts should go to the same worker, and what each costs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import length_hint

import numpy as np

from reward_server.records import Rollout, RowError, Token, integer_tokens
from reward_server.serving.workers.jobs import SpokenClip

# The unit of cost is the time to decode one token.
_PROMPT_COST = 130
_SAMPLES_PER_COST = 6400  # Recognising takes about a tenth as long as decoding.
_SAMPLES_AT_DOUBLE_COST = 30 * 16000  # Attention makes each second of a long clip dearer.
_COMPLETION_CHARACTERS_PER_TOKEN = 10
_MAX_SHARING_ROLLOUTS = 16  # A larger group is split, so that it can keep several workers busy.


@dataclass
class Bundle:
    """The numbers of rows that should go to a worker together, and their estimated cost."""

    rows: list[int]
    cost: int


def bundle_clips(clips: Sequence[SpokenClip]) -> list[Bundle]:
    return [Bundle([row], _audio_cost(clip.samples)) for row, clip in enumerate(clips)]


def bundle_rollouts(rollouts: Sequence[Rollout], shares_prompts: bool) -> list[Bundle]:
    """Put together the rollouts that share some work.

    Equal rollouts are decoded once if they go together. So is a group's prompt, if the workers
    share prompts or the rollouts ask them to.
    """
    bundles: list[Bundle] = []
    open_bundles: dict[Hashable, Bundle] = {}  # the one that each group is filling
    for rows in _bundle_duplicates(rollouts):
        rollout = rollouts[rows[0]]
        bundle = Bundle(rows, _speech_cost(rollout) + len(rows) * _text_cost(rollout))
        is_sharing = rollout.shortcuts.shared_prompts if rollout.shortcuts else shares_prompts
        is_decoded = rollout.audio is None and rollout.transcript is None
        if is_sharing and is_decoded:
            key = _conditions(rollout)
            filling = open_bundles.get(key)
            if filling and len(filling.rows) < _MAX_SHARING_ROLLOUTS:
                filling.rows += rows
                filling.cost += bundle.cost - _PROMPT_COST
                continue
            open_bundles[key] = bundle
        bundles.append(bundle)
    return bundles


def _bundle_duplicates(rollouts: Sequence[Rollout]) -> list[list[int]]:
    """Group the row numbers of equal rollouts, which one worker then decodes only once."""
    duplicates: defaultdict[Hashable, list[int]] = defaultdict(list)
    for row, rollout in enumerate(rollouts):
        speech = rollout.completion or tuple(_tokens_of(rollout))
        key = (rollout.text, rollout.language, speech, _conditions(rollout)) if speech else row
        duplicates[key].append(row)
    return [
        rows[start : start + _MAX_SHARING_ROLLOUTS]
        for rows in duplicates.values()
        for start in range(0, len(rows), _MAX_SHARING_ROLLOUTS)
    ]


def _conditions(rollout: Rollout) -> tuple[object, ...]:
    """Return all that decides how a rollout's tokens are voiced."""
    group = rollout.text if rollout.group is None else rollout.group
    return group, rollout.voice, rollout.prompt_audio, rollout.seed, rollout.shortcuts


def _tokens_of(rollout: Rollout) -> list[Token]:
    """Return the tokens of a list or an array, or none if the worker will refuse them."""
    try:
        return [] if rollout.tokens is None else integer_tokens(rollout.tokens)
    except RowError:
        return []


def _speech_cost(rollout: Rollout) -> int:
    if rollout.tokens is not None:
        return _PROMPT_COST + len(_tokens_of(rollout))
    if rollout.completion is not None:
        return _PROMPT_COST + len(rollout.completion) // _COMPLETION_CHARACTERS_PER_TOKEN
    if isinstance(rollout.audio, np.ndarray):
        return _audio_cost(rollout.audio)
    return 1


def _audio_cost(samples: np.ndarray) -> int:
    return 1 + int(len(samples) / _SAMPLES_PER_COST * (1 + len(samples) / _SAMPLES_AT_DOUBLE_COST))


def _text_cost(rollout: Rollout) -> int:
    return length_hint(rollout.text) + length_hint(rollout.transcript)
