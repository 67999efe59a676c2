"""A GRPO step as lengths alone. Speed depends on neither the tokens' values nor the weights."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from reward_server.corpora.tables import read_table
from reward_server.errors import InputError
from reward_server.families.decoder import Decoder
from reward_server.families.family import Family
from reward_server.records import Rollout, Token
from reward_server.settings import MINI, Settings
from reward_server.voices.bank import Voice, VoiceBank

_TOKENS_PER_SECOND = 25  # in a workload; a faster codec gets more tokens, for the same durations
_TOKENS_PER_CHARACTER = 6  # Mandarin read at an ordinary pace
_MAX_PROMPT_TOKENS = 750
_COMMON_CODES = 6561  # Every family has at least this many.


@dataclass(frozen=True)
class GroupLengths:
    """The lengths in one group of rollouts, which share a prompt, at 25 tokens a second."""

    prompt_tokens: int
    rollout_tokens: tuple[int, ...]


def read_workload(path: Path) -> list[GroupLengths]:
    groups = []
    for row in read_table(path, ("prompt_tokens",)):
        prompt = row.get("prompt_tokens")
        rollouts = row.get("rollout_tokens")
        if not _is_valid_group(prompt, rollouts):
            raise InputError(
                f'{row.place}: expected {{"prompt_tokens": 120, "rollout_tokens": [160, 155]}}, '
                f"with prompts up to {_MAX_PROMPT_TOKENS} and rollouts up to {Settings.max_tokens}."
            )
        groups.append(GroupLengths(prompt, tuple(rollouts)))
    if not groups:
        raise InputError(f"{path} has no groups.")
    return groups


def _is_valid_group(prompt: object, rollouts: object) -> bool:
    if not _is_length(prompt, _MAX_PROMPT_TOKENS) or not isinstance(rollouts, list) or not rollouts:
        return False
    return all(_is_length(rollout, Settings.max_tokens) for rollout in rollouts)


def _is_length(value: object, limit: int) -> bool:
    return isinstance(value, int) and 1 <= value <= limit


def typical_step(group_count: int, seed: int) -> list[GroupLengths]:
    """Draw groups of four, as in CosyVoice's recipe: prompts of 3 to 7 s, rollouts of 3 to 10 s."""
    rng = random.Random(seed)
    mean_lengths = [rng.randint(70, 255) for _ in range(group_count)]
    groups = []
    for mean_length in mean_lengths:
        prompt = rng.randint(80, 180)
        rollouts = tuple(round(mean_length * rng.uniform(0.92, 1.08)) for _ in range(4))
        groups.append(GroupLengths(prompt, rollouts))
    return groups


class RandomRollouts:
    """Turns lengths into rollouts with random tokens and real sentences.

    `bank` holds a random voice for each of the `groups`.
    """

    def __init__(self, groups: Sequence[GroupLengths], decoder: Decoder, family: Family) -> None:
        self._family = family
        self._rng = random.Random(0)
        rows = read_table(MINI / "sentences/train.tsv", ["text"])
        self._sentences = [row.get("text") for row in rows]
        generator = torch.Generator().manual_seed(0)
        self._voice_names = {group: str(number) for number, group in enumerate(groups)}
        voices = []
        for group, name in self._voice_names.items():
            prompt = decoder.random_prompt(tokens_of(family, group.prompt_tokens), generator)
            voices.append(Voice(name, "", prompt))
        self.bank = VoiceBank(voices, encoder="", skipped={})

    def draw(self, groups: Sequence[GroupLengths]) -> list[Rollout]:
        """Draw new rollouts on every call, so that no cache can help a later timing."""
        rollouts = []
        for group in groups:
            text = ""
            while len(text) < group.rollout_tokens[0] / _TOKENS_PER_CHARACTER:
                text += self._rng.choice(self._sentences)
            for length in group.rollout_tokens:
                tokens = self._random_tokens(tokens_of(self._family, length))
                rollouts.append(Rollout(text, tokens, voice=self._voice_names[group]))
        return rollouts

    def _random_tokens(self, count: int) -> list[Token]:
        if codebooks := self._family.vocabulary.codebooks:
            each = range(self._family.vocabulary.codes)
            return [tuple(self._rng.choices(each, k=codebooks)) for _ in range(count)]
        frame = self._family.vocabulary.frame
        codes_a_place = self._family.vocabulary.codes_a_place
        codes = self._rng.choices(range(min(_COMMON_CODES, codes_a_place)), k=count)
        return [code + position % frame * codes_a_place for position, code in enumerate(codes)]


def tokens_of(family: Family, length: int) -> int:
    """Convert a workload's length to the family's tokens for as long a time, in whole frames."""
    frame = family.vocabulary.frame
    return frame * round(length * family.tokens_a_second / _TOKENS_PER_SECOND / frame)
