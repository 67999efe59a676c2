"""The `speech-grpo` entry point."""

from __future__ import annotations

from collections.abc import Sequence

from reward_server.console import run_program
from training.commands import (
    bench,
    check,
    compare,
    evaluate,
    export,
    finetune,
    import_,
    mine,
    pairs,
    prepare,
    report,
    serve,
    speak,
    train,
)

COMMANDS = {
    "train": train,
    "finetune": finetune,
    "report": report,
    "evaluate": evaluate,
    "compare": compare,
    "speak": speak,
    "serve": serve,
    "prepare": prepare,
    "mine": mine,
    "pairs": pairs,
    "import": import_,
    "export": export,
    "check": check,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> None:
    run_program("speech-grpo", "GRPO for speech-token language models.", COMMANDS, argv)
