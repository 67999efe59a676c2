"""Texts to rollouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from reward_server.records import Rollout
from reward_server.tokens import COSYVOICE2
from training.policy.tokenizer import first_speech_id, prompt_for

TEXTS_A_BATCH = 50


def to_rollout(text: str, ids: Sequence[int], first: int, group: str | None = None) -> Rollout:
    """`ids` are the tokenizer's, and may run on past the stop. `first` is that of code 0."""
    tokens: list[int] = []
    for token in (id_ - first for id_ in ids):
        if token in COSYVOICE2.stop_ids:
            return Rollout(text, tokens, group=group)
        tokens.append(token if 0 <= token < COSYVOICE2.codes else COSYVOICE2.not_speech)
    return Rollout(text, tokens, group=group, truncated=True)


@torch.no_grad()
def sample_rollouts(
    model: Any, tokenizer: Any, texts: Sequence[str], seed: int, **sampling: Any
) -> list[Rollout]:
    """One a text. Two policies given one seed meet the same random numbers at every token."""
    rollouts: list[Rollout] = []
    model.eval()
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        for at in range(0, len(texts), TEXTS_A_BATCH):
            batch = texts[at : at + TEXTS_A_BATCH]
            prompts = tokenizer(
                [prompt_for(text) for text in batch],
                padding=True,
                padding_side="left",
                return_tensors="pt",
            ).to(model.device)
            torch.manual_seed(seed + at)
            ids = model.generate(**prompts, do_sample=True, use_cache=True, **sampling)
            for text, row in zip(batch, ids[:, prompts.input_ids.shape[1] :].tolist(), strict=True):
                rollouts.append(to_rollout(text, row, first_speech_id(tokenizer)))
    return rollouts
