"""The one way from texts to a policy's tokens, for training, judging and speaking."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import regex
import torch

from reward_server.records import Rollout
from reward_server.rewards import SECONDS_PER_NOISE, GuardsConfig
from reward_server.text import TAG
from training.generation.frames import generator_class
from training.generation.generator import Generation, TokenGenerator
from training.policy.policy import Policy
from training.policy.prompt_format import PromptFormat
from training.policy.sampling import Sampling
from training.policy.tasks import Task

_GUARDS = GuardsConfig()
_SPARE_SECONDS = 2 * _GUARDS.edge_silence + 1
_DIGIT_OR_SIGN = regex.compile(r"[\p{N}\p{S}%‰&@#/]")
_SMALL_LETTER_OR_SPACE = regex.compile(r"[\p{Ll}\s]")


@dataclass(frozen=True)
class PolicySampler:
    """Completes a policy's prompts.

    With `as_served`, a completion keeps within the lengths that the family's own code allows for
    its text. Training's steps go without, so that the policy has to learn when to stop.
    """

    generator: TokenGenerator
    prompt_format: PromptFormat
    as_served: bool = True

    @classmethod
    def of(
        cls, policy: Policy, sampling: Sampling, device: torch.device, *, half: bool
    ) -> PolicySampler:
        kind = generator_class(policy.model)
        generator = kind(policy.model, policy.prompt_format, sampling, device, half=half)
        return cls(generator, policy.prompt_format)

    def served_with(self, sampling: Sampling) -> PolicySampler:
        """Return a sampler on the same weights and cache, which draws as the policy is served."""
        return replace(self, generator=self.generator.with_sampling(sampling), as_served=True)

    def generation(
        self, prompt: Sequence[int], text: str, seed: Sequence[int], token_limit: int
    ) -> Generation:
        """Prepare one completion, for a caller that steps the generator itself."""
        if not self.as_served:
            return Generation(prompt, seed, token_limit)
        min_tokens, max_tokens = self.prompt_format.token_limits(text)
        max_tokens = max(min(max_tokens, token_limit), 1)
        return Generation(prompt, seed, max_tokens, min(min_tokens, max_tokens))

    def complete(
        self,
        tasks: Sequence[Task],
        seeds: Iterable[Sequence[int]],
        token_limit: Callable[[str], int],
    ) -> list[list[int]]:
        """Return each task's completion, in the tokenizer's ids. `token_limit` takes its text."""
        generations = [
            self.generation(task["prompt"], task["text"], seed, token_limit(task["text"]))
            for task, seed in zip(tasks, seeds, strict=True)
        ]
        return self.generator.run(generations)

    def rollouts(
        self, tasks: Sequence[Task], completions: Sequence[Sequence[int]]
    ) -> list[Rollout]:
        return [
            self.prompt_format.rollout(task["text"], ids, **task["columns"])
            for task, ids in zip(tasks, completions, strict=True)
        ]


def token_limit(text: str, tokens_a_second: float) -> int:
    """Return how many tokens a rollout of the text may have.

    That is room for the slowest reading that the default guards accept, since to cut off slow
    speech is to reward haste. A digit or a sign counts as three syllables, a small letter or a
    space as a third of one, and any other character as one, be it a capital or a comma's pause.
    A tag has the time that they allow for a sound.
    """
    text, tags = TAG.subn("", text)
    syllables = len(text) + 2 * len(_DIGIT_OR_SIGN.findall(text))
    syllables -= 2 * len(_SMALL_LETTER_OR_SPACE.findall(text)) // 3
    seconds = syllables / _GUARDS.slowest + tags * SECONDS_PER_NOISE + _SPARE_SECONDS
    return math.ceil(seconds * tokens_a_second)
