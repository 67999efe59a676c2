"""The `reward-server` entry point."""

from __future__ import annotations

from collections.abc import Sequence

from reward_server.commands import bench, check, score, serve, voices
from reward_server.commands.dispatch import dispatch


def main(argv: Sequence[str] | None = None) -> None:
    commands = {"serve": serve, "score": score, "voices": voices, "check": check, "bench": bench}
    dispatch("reward-server", "Rewards for speech-token language models.", commands, argv)
