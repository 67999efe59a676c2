"""Where a run's rewards come from: a server's URL, a server of its own, or this process."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from reward_server.client import RewardClient
from reward_server.commands.flags import flag
from reward_server.extras import explain_missing
from reward_server.records import Rollout, Score
from reward_server.wire import REWARD_MODEL
from training.grpo.recipe import Recipe

logger = logging.getLogger(__name__)

Scoring = Callable[[Sequence[Rollout]], list[Score]]


@contextmanager
def reward_source(recipe: Recipe, server_log: Path) -> Iterator[Scoring]:
    reward, options = recipe.reward, recipe.scorer_options()

    def remote(url: str) -> Scoring:
        logger.info("Rewards come from the server at %s.", url)
        return RewardClient(url, timeout=reward.timeout, retries=reward.retries).score

    if reward.url is not None:
        yield remote(reward.url)
    elif reward.mode == "server" or (
        reward.mode == "auto" and importlib.util.find_spec("pytriton")
    ):
        with explain_missing("server"):
            importlib.import_module("pytriton")
        from reward_server.serving.launch import running_server

        logger.info("Starting the reward server. Its log is %s.", server_log)
        flags = [f"{flag(name)}={value}" for name, value in options.items()]
        # One GPU: the trainer wants the others, and more can serve from `reward.url`.
        flags += [f"--model-name={REWARD_MODEL}", "--number-of-devices=1"]
        with running_server(flags, server_log) as server:
            yield remote(server.url)
        logger.info("Stopped the reward server.")
    else:
        from reward_server.pipeline import Scorer

        logger.info("Rewards are computed in this process.")
        scorer = Scorer(**options)
        scorer.warm_up()
        yield scorer.score
