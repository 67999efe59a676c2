"""Which of a machine's GPUs train, and which compute rewards."""

from __future__ import annotations

import logging
import os

import torch

from training.recipe.schema import Recipe

logger = logging.getLogger(__name__)

# Up to this size, a GPU has no room for a reward server beside a released policy's update.
SMALL_GPU_BYTES = 32 << 30


def reward_gpus(recipe: Recipe) -> list[int]:
    """Return a GPU for each training process of this machine, or none if there is no choice.

    The trainers have the first GPUs. Rewards take the next ones, and share only those they must.
    """
    if recipe.scorer_options()["device"] not in ("auto", "cuda") or not torch.cuda.is_available():
        return []
    gpus = torch.cuda.device_count()
    count = min(_trainers(), gpus)
    first = 0 if recipe.device == "cpu" else min(count, gpus - count)
    return list(range(first, first + count))


def scores_in_process(recipe: Recipe) -> bool:
    """Say whether the trainer computes its own rewards.

    Under `auto` it does so where they share a small GPU with training. The two then take turns
    with the same memory, whereas a server would hold its share all the time.
    """
    if not recipe.uses("reward.mode"):
        return True
    if recipe.reward.source != "own server" or recipe.reward.mode != "auto":
        return recipe.reward.source == "in-process"
    if recipe.device == "cpu" or not torch.cuda.is_available():
        return False
    training = list(range(min(_trainers(), torch.cuda.device_count())))
    named_first = training == [0] and recipe.scorer_options()["device"] == "cuda:0"
    return (named_first or reward_gpus(recipe) == training) and any(
        torch.cuda.get_device_properties(gpu).total_memory <= SMALL_GPU_BYTES for gpu in training
    )


def visible_devices(gpus: list[int]) -> str:
    """Return the `CUDA_VISIBLE_DEVICES` with which a child process sees only these GPUs of ours."""
    ours = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = ours.split(",") if ours else [str(gpu) for gpu in range(torch.cuda.device_count())]
    return ",".join(names[gpu].strip() for gpu in gpus)


def report_gpus(recipe: Recipe) -> None:
    """With several GPUs, say what each does, and how to use any that are idle."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus < 2 or recipe.device == "cpu":
        return
    training = range(min(_trainers(), gpus))
    rewards = reward_gpus(recipe) if recipe.reward.source != "url" else []
    message = f"Of {gpus} GPUs, training takes {_listed(training)}"
    if rewards:
        message += f" and rewards take {_listed(rewards)}"
    if len(training) < gpus:
        message += (
            ". To train on all of them, run `accelerate launch --multi_gpu -m training train` "
            "with the same arguments"
        )
    logger.info("%s.", message)


def _trainers() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _listed(gpus: range | list[int]) -> str:
    return ", ".join(f"cuda:{gpu}" for gpu in gpus)
