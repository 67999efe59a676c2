"""Train a policy with GRPO, and score held-out texts before and after."""

from __future__ import annotations

import argparse
from pathlib import Path

EXTRA = "train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a TOML file, or mini or cosyvoice2")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the run folder")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one setting, such as grpo.steps=20 or reward.url=http://HOST:8000",
    )


def run(args: argparse.Namespace) -> None:
    from training.grpo.recipe import load_recipe
    from training.grpo.run_folder import RunFolder
    from training.grpo.texts import recipe_texts

    recipe = load_recipe(args.recipe, args.set)
    texts = recipe_texts(recipe)
    with RunFolder(args.output, recipe) as folder:
        from training.grpo.run import train

        summary = train(recipe, texts, folder)
    before, after, change = summary["before"], summary["after"], summary["change"]
    print(f"\nOn {change['texts']} held-out texts:")
    for name in ("reward", "error_rate"):
        low, high = change[name]["interval"]
        print(
            f"  {name.replace('_', ' '):<11}{before[name]:.4f} -> {after[name]:.4f}"
            f"   (95% interval of the change: {low:+.4f} to {high:+.4f})"
        )
    print(f"The policy, the audio and reward.png are in {args.output}.")
