"""The `speech-grpo` entry point."""

from __future__ import annotations

from collections.abc import Sequence

from reward_server.commands.dispatch import dispatch
from training.commands import bench, export, import_, prepare, train


def main(argv: Sequence[str] | None = None) -> None:
    commands = {
        "train": train,
        "prepare": prepare,
        "import": import_,
        "export": export,
        "bench": bench,
    }
    dispatch("speech-grpo", "GRPO for speech-token language models.", commands, argv)
