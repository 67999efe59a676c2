"""A benchmark's rollouts of set lengths, which the generator learns only as each one ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from training.generation.generator import Generation
from training.generation.sampler import PolicySampler

LIMIT_SECONDS = 20.48  # 512 tokens of CosyVoice
TIED_SHARE = 0.4  # of the groups, as on mini


@dataclass(eq=False)
class _EndingGeneration(Generation):
    """Its draw becomes the end token once it has `length` tokens."""

    length: int = 0
    end: int = 0

    def extend(self, ids: list[int]) -> None:
        room = self.length - len(self.ids)
        super().extend(ids if len(ids) <= room else [*ids[:room], self.end])


@dataclass(frozen=True)
class RaggedSampler(PolicySampler):
    """Ends the rollouts of each text at its `lengths`. A step's first one runs on to the limit."""

    lengths: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def generation(
        self, prompt: Sequence[int], text: str, seed: Sequence[int], token_limit: int
    ) -> Generation:
        row, lengths = seed[1], self.lengths[text]  # A trainer's seeds number its rows.
        length = lengths[row % len(lengths)] if row else token_limit
        end = self.prompt_format.ends[0]
        return _EndingGeneration(prompt, seed, token_limit, token_limit, length=length, end=end)
