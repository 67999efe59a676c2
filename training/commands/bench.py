"""Measure generation against transformers' own, and the time to a stream's first audio.

With --step it measures whole GRPO steps instead, and with --finetune supervised ones. Without
--model it runs a family at its released size with random weights.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from reward_server.console import (
    add_scorer_flags,
    given_settings,
    positive,
    refuse_flags,
    shortcut_flags,
)
from reward_server.errors import InputError, SpeechGrpoError
from reward_server.families import FAMILY_NAMES
from reward_server.files import FIGURES, check_output, write_figures
from reward_server.settings import SHORTCUT_SETTINGS, Settings, Shortcuts

EXTRA = "train"
LOG_PROB_LIMIT = 0.3  # the largest error against fp32; rounding to bf16 gives about 0.1
GRADIENT_ERROR_RATIO = 1.5  # of ours to transformers' own in the same precision
FP32_GRADIENT_LIMIT = 1e-4
_STEP_FLAGS = ("ragged", "lora_rank", "memory_gib", "credit", "updates_per_batch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--family",
        choices=FAMILY_NAMES,
        default=Settings.model,
        help="the family to build with random weights, without --model",
    )
    add(
        "--rollouts", type=positive, default=128, metavar="N", help="at once (default: %(default)s)"
    )
    add("--tokens", type=positive, default=256, metavar="N", help="in each (default: %(default)s)")
    add("--output", type=Path, metavar="FILE.json", help="save every figure")
    add_scorer_flags(parser, ("model", "asr", "device", "backend", "hub", *SHORTCUT_SETTINGS))
    add = parser.add_argument_group("whole steps").add_argument
    add("--step", action="store_true", help="generate, score and update, as a run does")
    add("--ragged", action="store_true", help="with a real step's uneven lengths and tied groups")
    add("--lora-rank", type=positive, default=0, metavar="N", help="train LoRA of this rank")
    add("--credit", choices=("rollout", "syllable"), default="rollout", help="as grpo.credit")
    add("--updates-per-batch", type=positive, default=1, metavar="N", help="as in a recipe")
    add("--memory-gib", type=positive, metavar="N", help="cap the GPU's memory, the scorer's too")
    add = parser.add_argument_group("fine-tuning, with --rollouts clips in a step").add_argument
    add("--finetune", action="store_true", help="tokenise recordings, and take supervised steps")
    add("--minutes", type=positive, default=60, metavar="N", help="of audio (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    if args.model:
        refuse_flags(args, ["family"], "with --model, which has a family of its own")
    else:
        refuse_flags(args, ["asr"], "without --model, since the recogniser is then a random one")
    if args.finetune:
        unused = {"step", "tokens", "asr", "backend", *_STEP_FLAGS, *SHORTCUT_SETTINGS}
        refuse_flags(args, sorted(unused - {"lora_rank"}), "with --finetune")
    else:
        refuse_flags(args, ["minutes"], "without --finetune")
    if not (args.step or args.finetune):
        refuse_flags(args, ("asr", *_STEP_FLAGS, *SHORTCUT_SETTINGS), "without --step")
    if args.ragged:
        refuse_flags(args, ["tokens"], "with --ragged, which has lengths of its own")
    if args.output:
        check_output(args.output, FIGURES, [args.model, args.shortcuts])
    options: dict[str, Any] = {"model": args.family} | given_settings(args)
    settings = Settings(**options)
    if (args.step or args.finetune) and settings.device.startswith("cuda:"):
        raise InputError("The trainer takes the first GPU. Choose it with CUDA_VISIBLE_DEVICES.")
    if args.finetune:
        _run_finetuning(args, settings)
    elif args.step:
        _run_steps(args, settings)
    else:
        _run_speech(args, settings)


def _run_finetuning(args: argparse.Namespace, settings: Settings) -> None:
    from training.supervised.benchmark import time_finetuning

    report = time_finetuning(
        settings, args.rollouts, args.lora_rank, args.minutes, real_weights=args.model is not None
    )
    if args.output:
        write_figures(args.output, report)
    lines = [
        "On {device}, torch {torch}:",
        "A step of {clips} clips, or {step_tokens:.0f} tokens, takes {seconds:.3f} s. That is "
        "{tokens_a_second:,.0f} tokens a second, and {passes_tokens_a_second:,.0f} in the forward "
        "and backward passes alone.",
    ]
    if "seconds_an_hour" in report:
        lines.append("An hour of WAV files becomes tokens in {seconds_an_hour:.1f} s.")
    if "peak_gib" in report:
        lines.append("Peak memory: {peak_gib:.1f} GiB.")
    print("\n".join(lines).format(**report))


def _run_steps(args: argparse.Namespace, settings: Settings) -> None:
    from training.runs.benchmark import GROUP_SIZE, StepBenchmark, StepPlan

    if args.rollouts % GROUP_SIZE:
        raise InputError(f"With --step, --rollouts must be a multiple of {GROUP_SIZE}.")
    plan = StepPlan(
        args.rollouts, args.tokens, **{name: getattr(args, name) for name in _STEP_FLAGS}
    )
    report = StepBenchmark(settings, plan, real_weights=args.model is not None).run()
    if args.output:
        write_figures(args.output, report)
    _print_steps(report)
    limit = max(GRADIENT_ERROR_RATIO * report["transformers_gradient_error"], FP32_GRADIENT_LIMIT)
    if not report["gradient_error"] <= limit:
        raise SpeechGrpoError("The gradient is too far from fp32's, so these times mean nothing.")


def _print_steps(report: dict[str, Any]) -> None:
    shortcuts = shortcut_flags(Shortcuts(**report["shortcuts"]))
    rewards = f"the shortcuts {shortcuts}" if shortcuts else "exact rewards"
    lines = [
        f"On {{device}}, torch {{torch}}, with {rewards}:",
        "A step of {rollouts} rollouts of {tokens:.0f} tokens on average takes {seconds:.2f} s: "
        "{generate_seconds:.2f} to generate, {reward_seconds:.2f} for rewards and "
        "{update_seconds:.2f} to update.",
        "The gradient differs from fp32's by {gradient_error:.1e}; transformers' own differs by "
        "{transformers_gradient_error:.1e}.",
        "A checkpoint of {checkpoint_gib:.1f} GiB holds the steps up for {checkpoint_pause:.2f} s, "
        "and is written in {checkpoint_seconds:.1f} s.",
    ]
    if "peak_gib" in report:
        lines.append("Peak memory: {peak_gib:.1f} GiB, {reserved_gib:.1f} reserved.")
    print("\n".join(lines).format(**report))


def _run_speech(args: argparse.Namespace, settings: Settings) -> None:
    from training.synthesis.benchmark import SpeechBenchmark

    benchmark = SpeechBenchmark(settings, real_weights=args.model is not None)
    report = benchmark.run(args.rollouts, args.tokens)
    if args.output:
        write_figures(args.output, report)
    _print_speech(report)
    if not report["largest_log_prob_error"] <= LOG_PROB_LIMIT:  # NaN fails this too.
        raise SpeechGrpoError("The logits are too far from fp32's, so these times mean nothing.")


def _print_speech(report: dict[str, Any]) -> None:
    seconds = report["generate"]
    if baseline := report.get("transformers_generate"):
        speed = (
            f", against {baseline:.2f} s with transformers: {baseline / seconds:.1f} times as fast"
        )
        trainer = f"; the trainer's own differ by {report['trainer_log_prob_error']:.4f} on average"
    else:
        speed = f". As requests, they make {report['audio_a_second']:.0f} s of audio a second"
        trainer = ""
    first_audio_ms = [1000 * delay for delay in report["first_audio"].values()]
    print(
        f"On {report['device']}, torch {report['torch']}:\n"
        f"{report['rollouts']} rollouts of {report['tokens']} tokens take {seconds:.2f} s{speed}.\n"
        f"Log-probabilities differ from fp32's by {report['log_prob_error']:.4f} on average and "
        f"{report['largest_log_prob_error']:.4f} at most{trainer}.\n"
        f"The first audio leaves after {min(first_audio_ms):.0f} to {max(first_audio_ms):.0f} ms, "
        "by the prompt's length."
    )
