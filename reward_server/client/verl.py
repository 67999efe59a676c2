"""Reward functions for verl, with the signature of the one in CosyVoice's recipe."""

from __future__ import annotations

import re
from typing import Any

from reward_server.client.http import RewardClient
from reward_server.errors import RewardServerError
from reward_server.records import Rollout, Score

_STOP = re.compile(r"<\|(?:eos\d|im_end|endoftext)\|>")


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: dict[str, Any] | None = None,
    *,
    debug_dump: bool = False,
    url: str | None = None,
) -> float:
    """The reward, from 0 to 1, of the speech tokens in `solution_str` as a reading of the text.

    Raises `RewardServerError` where upstream would return 0 for an outage or a fault. A text
    with nothing to pronounce gets 0, which its whole group shares and so learns nothing from.
    """
    (score,) = RewardClient(url).score([Rollout(ground_truth, completion=solution_str)])
    if debug_dump:
        print(f"[{data_source}] {ground_truth!r}: {score}")
    return _reward(score, ground_truth)


async def compute_score_async(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: dict[str, Any] | None = None,
    *,
    url: str | None = None,
    max_tokens: int | None = None,
    timeout: float = 1800,
    **_: Any,
) -> dict[str, float]:
    """As `compute_score`, with figures for verl to log. An outage is waited out for `timeout` s.

    A rollout of `max_tokens` tokens and no stop counts as truncated, since verl does not say.
    """
    written = solution_str.count("<|") - len(_STOP.findall(solution_str))
    truncated = max_tokens is not None and written >= max_tokens
    rollout = Rollout(ground_truth, completion=solution_str, truncated=truncated)
    (score,) = await RewardClient(url, timeout=timeout, retries=10**6).score_async([rollout])
    return {
        "score": _reward(score, ground_truth),
        "error_rate": score.error_rate or 0.0,
        "trailing_silence": score.trailing_silence or 0.0,
        "truncated": float(truncated),
        "bad_text": float(score.status == "bad_text"),
    }


def _reward(score: Score, text: str) -> float:
    if score.status == "error":
        raise RewardServerError(f"A rollout of {text!r} has no reward. {score.message}")
    return score.reward or 0.0
