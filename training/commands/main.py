"""The `speech-grpo` entry point."""

from __future__ import annotations

from collections.abc import Sequence

from reward_server.commands.dispatch import dispatch
from training.commands import train


def main(argv: Sequence[str] | None = None) -> None:
    dispatch("speech-grpo", "GRPO for speech-token language models.", {"train": train}, argv)
