"""The HTTP client. It needs neither torch nor PyTriton, and runs on either NumPy."""

from reward_server.client.http import RewardClient
from reward_server.client.verl import compute_score, compute_score_async

__all__ = ["RewardClient", "compute_score", "compute_score_async"]
