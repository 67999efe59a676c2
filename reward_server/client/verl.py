"""A reward function with the signature of the one in CosyVoice's recipe."""

from __future__ import annotations

from typing import Any

from reward_server.client.http import RewardClient
from reward_server.errors import RewardServerError
from reward_server.records import Rollout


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
    if score.status == "error":
        raise RewardServerError(f"A rollout of {ground_truth!r} has no reward. {score.message}")
    if debug_dump:
        print(f"[{data_source}] {ground_truth!r}: {score}")
    return score.reward or 0.0
