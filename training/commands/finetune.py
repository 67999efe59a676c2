"""Fine-tune a policy on recordings, choose its checkpoint by ear, and ship the speaker's voice.

Ctrl-C saves the run, and the same command resumes it. So does `finetune RUN`.
"""

from __future__ import annotations

import argparse

from reward_server.console import CommandParser
from training.commands.train import add_run_arguments, run_to_the_end

EXTRA = "train"


def add_arguments(parser: CommandParser) -> None:
    add_run_arguments(parser, "data.train=CORPUS or sft.speaker=NAME", is_supervised=True)


def run(args: argparse.Namespace) -> None:
    run_to_the_end(args, "finetune")
