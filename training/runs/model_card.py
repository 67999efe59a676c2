"""An export's README.md: its base, its licence, its recipe and its held-out figures.

A card is made to be published, so it has no path or address, and none of the texts.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from reward_server.families import FAMILIES, model_family
from reward_server.files import atomic_path, dotted
from training.policy.origin import Origin
from training.runs.folder import RunFolder
from training.runs.record import RunRecord

CARD = "README.md"
BASE_CARD = "README.base.md"
_CREDIT = "Exported with speech-grpo"
_SHOWN_KEYS = re.compile(r"seed|(grpo|sft|sampling|trl|reward)\..*|data\.(zero_shot|text_frontend)")
_PRIVATE_KEYS = ("reward.prompts", "reward.url", "sampling.vllm_url", "trl.run_name", "trl.project")


def write_model_card(target: Path, source: Path, base: str, hub: str, kl: float | None) -> None:
    """`source` is the policy's folder or its run's. The base model's own card is kept beside."""
    family = model_family(base, hub)
    is_named = any(base in each.models for each in FAMILIES.values())
    name = base if is_named else family.base_name
    licence = family.licence or "that of its base model"
    lines = [
        "---\npipeline_tag: text-to-speech\n---\n",
        f"# A speech model from {name}\n",
        f"{_CREDIT}, from the base model `{name}`.",
        f"Its licence is {licence}.\n",
    ]
    if kl is not None:
        lines.append(
            "This is a stock Qwen2, with its head's bias and mask folded into its weights. "
            f"Its KL from the native policy is {kl:.2g} nats a token.\n"
        )
    lines += _training(source)

    card = target / CARD
    if card.is_file() and _CREDIT not in card.read_text("utf-8", errors="replace"):
        card.replace(target / BASE_CARD)
    with atomic_path(card) as draft:
        draft.write_text("\n".join(lines), "utf-8")


def _training(source: Path) -> list[str]:
    from training.runs.view import RunAudio, policy_name, read_held_out

    source = Path(os.path.abspath(source))
    runs = map(RunFolder, (source, *source.parents[:2]))
    folder = next((run for run in runs if run.record.is_file()), None)
    if folder is None or not (step := _step_of(source, folder)):
        return ["The export has no record of any training.\n"]
    record = RunRecord.read(folder)
    results = read_held_out(folder, record, RunAudio(folder, record))
    figures = "This step was not scored on held-out texts."
    if {0, step} <= set(results.steps):
        comparison = results.comparison(step, policy_name(step))
        verdict = re.sub(r"\S*/", "", comparison.verdict)  # It may name a judge by its path.
        figures = f"{verdict} {results.caveat}".rstrip() + f"\n\nSampler: {record.sampler}."
    settings = dotted(record.recipe.model_dump(exclude_none=True))
    rows = [
        f"| `{key}` | {value} |"
        for key, value in settings.items()
        if _SHOWN_KEYS.fullmatch(key) and key not in _PRIVATE_KEYS and record.recipe.uses(key)
        if re.fullmatch(r"[\w+-]+|[\d.e+-]+", str(value))  # a word or a number, and so no path
    ]
    method = "fine-tuned on recordings" if record.is_finetuning else "trained with GRPO"
    forks = ", ".join(str(fork.step) for fork in record.forks)
    since = f" It was forked after step {forks}, so these are the last settings." if forks else ""
    return [
        f"## Held-out texts\n\n{figures}\n",
        f"## Recipe\n\nIt was {method} for {step} steps.{since}\n",
        "| Key | Value |\n| --- | --- |",
        *rows,
        "",
    ]


def _step_of(source: Path, folder: RunFolder) -> int | None:
    if source == folder.path:
        return Origin.of(str(source)).step
    if source == folder.policy:
        summary = folder.read_summary()
        return summary.get("chosen_step") or summary.get("steps")
    return next(
        (step for step in folder.kept_best_steps() if folder.best_policy(step) == source), 0
    )
