"""Texts to prompts, and a policy's ids to rollouts."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from reward_server.records import Rollout
from reward_server.tokens import COSYVOICE2
from training.policy.tokenizer import first_speech_id, prompt_for

if TYPE_CHECKING:
    from reward_server.voices.bank import Voice

TEXTS_A_BATCH = 50


class Task(TypedDict):
    prompt: str
    text: str
    voice: str | None


def task_for(text: str, voices: Sequence[Voice] = (), seed: int = 0) -> Task:
    """With `voices`, zero-shot: the policy continues one's speech, and is then heard in it."""
    if not voices:
        return Task(prompt=prompt_for(text), text=text, voice=None)
    voice = random.Random(f"{seed} {text}").choice(voices)
    speech = "".join(f"<|s_{code}|>" for code in voice.prompt.tokens.tolist())
    return Task(prompt=prompt_for(voice.text + text) + speech, text=text, voice=voice.name)


def to_rollout(text: str, ids: Sequence[int], first: int, **fields: Any) -> Rollout:
    """`ids` are the tokenizer's, and may run on past the stop. `first` is that of code 0."""
    tokens: list[int] = []
    for token in (id_ - first for id_ in ids):
        if token in COSYVOICE2.stop_ids:
            return Rollout(text, tokens, **fields)
        tokens.append(token if 0 <= token < COSYVOICE2.codes else COSYVOICE2.not_speech)
    return Rollout(text, tokens, truncated=True, **fields)


@torch.no_grad()
def sample_rollouts(
    model: Any, tokenizer: Any, tasks: Sequence[Task], seed: int, **sampling: Any
) -> list[Rollout]:
    """One a task. Two policies given one seed meet the same random numbers at every token."""
    rollouts: list[Rollout] = []
    was_training, first = model.training, first_speech_id(tokenizer)
    model.eval()
    try:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            for at in range(0, len(tasks), TEXTS_A_BATCH):
                batch = tasks[at : at + TEXTS_A_BATCH]
                prompts = tokenizer(
                    [task["prompt"] for task in batch],
                    padding=True,
                    padding_side="left",
                    return_tensors="pt",
                ).to(model.device)
                torch.manual_seed(seed + at)
                ids = model.generate(**prompts, do_sample=True, use_cache=True, **sampling)
                for task, row in zip(
                    batch, ids[:, prompts.input_ids.shape[1] :].tolist(), strict=True
                ):
                    rollouts.append(to_rollout(task["text"], row, first, voice=task["voice"]))
    finally:
        model.train(was_training)
    return rollouts
