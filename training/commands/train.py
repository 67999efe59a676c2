"""Train a policy with GRPO, and score held-out texts before and after.

Ctrl-C saves the run, and the same command resumes it. So does `train RUN`.
"""

from __future__ import annotations

import argparse
import logging
import sys
from functools import partial
from pathlib import Path
from typing import Any

from reward_server.console import CommandParser
from training.runs.signals import Interrupted, stopping_on_signals

EXTRA = "train"


def add_arguments(parser: CommandParser) -> None:
    add_run_arguments(parser, "grpo.steps=20 or reward.url=http://HOST:8000", is_supervised=False)
    parser.add_argument(
        "--from",
        dest="from_run",
        metavar="RUN[@STEP]",
        help="go on from that run's checkpoint in a new folder, with its settings but for --set",
    )


def run(args: argparse.Namespace) -> None:
    run_to_the_end(args, "train", from_run=args.from_run)


def add_run_arguments(parser: CommandParser, examples: str, *, is_supervised: bool) -> None:
    parser.add_argument(
        "recipe",
        nargs=None if is_supervised else "?",
        metavar="RECIPE",
        help="a TOML file, a packaged one such as mini or cosyvoice2, or a run's folder to resume",
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help="the run folder")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"change one setting, such as {examples}",
    )
    parser.more_help = partial(_describe_keys, is_supervised)
    parser.advise_on_flag = partial(_advise_on_flag, is_supervised)


def run_to_the_end(args: argparse.Namespace, function: str, **options: Any) -> None:
    """Call that function of the API, and print its result, or how to resume after a signal."""
    from training.runs.folder import RunFolder

    folder = RunFolder(Path(args.output or args.recipe or "").expanduser())
    if not folder.is_main:
        logging.getLogger("training").setLevel(logging.ERROR)
    try:
        with stopping_on_signals(owns_process=True):
            from training.api import training
            from training.recipe.schema import parse_changes

            changes = parse_changes(args.set)
            finished = getattr(training, function)(args.recipe, args.output, changes, **options)
    except Interrupted as interrupted:
        if folder.is_main:
            name = interrupted.signal.name
            print(f"Stopped by {name}. {folder.resume_advice()}", file=sys.stderr)
        sys.exit(128 + interrupted.signal)  # as a shell reports it
    if folder.is_main:
        print(f"\n{finished}")


def _describe_keys(is_supervised: bool) -> str:
    try:
        from training.recipe.help import describe_keys
    except ModuleNotFoundError:
        return f"Once the extra `{EXTRA}` is installed, this also lists the keys of a recipe."
    return describe_keys(is_supervised)


def _advise_on_flag(is_supervised: bool, flag: str) -> str:
    advice = "A recipe's keys are given as --set KEY=VALUE, and --help lists them."
    try:
        from training.recipe.help import advise_on_flag
    except ModuleNotFoundError:
        return advice
    return f"{advise_on_flag(flag, is_supervised)} {advice}".lstrip()
