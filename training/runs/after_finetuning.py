"""`train --from` a fine-tuning: a new GRPO run, which starts from the policy that was chosen."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reward_server.errors import InputError
from reward_server.settings import family_file
from training.policy.named_voices import NAMED_VOICES
from training.recipe.schema import Recipe, changed_recipe, load_recipe, own_keys
from training.runs.folder import RunFolder
from training.runs.forks import ForkPoint
from training.runs.record import RunRecord
from training.runs.stored_recipe import check_was_named, settings_from_here


def recipe_after_finetuning(
    point: ForkPoint, name: str | None, changes: Mapping[str, Any]
) -> Recipe:
    """It speaks in the voice that ships, and holds out the texts that the fine-tuning did.

    `name` is a recipe to take in place of the fine-tuning's own, with its own texts.
    """
    run, record = RunFolder(Path(os.path.abspath(point.run.path))), RunRecord.read(point.run)
    for key in changes.keys() & {"model", "policy"}:
        raise InputError(f"--from gives the policy and its model, so leave out {key}.")
    stored = settings_from_here(record)
    policy = str(_policy_of(point, run))
    handed_on: dict[str, Any] = {"model": stored["model"], "policy": policy}
    if family_file(stored["model"]):  # Only the policy's own copy has the speakers' names.
        handed_on = {"model": policy, "policy": None}
    elif "reward.prompts" not in (stored if name is None else own_keys(name)):
        voices = run.initial_policy / NAMED_VOICES
        handed_on["reward.prompts"] = str(voices if voices.is_dir() else run.held_out_list)
    if name is not None:
        return load_recipe(name, handed_on | dict(changes))
    check_was_named({key: value for key, value in stored.items() if key not in changes}, run)
    handed_on["data.held_out"] = str(run.held_out_list)
    return changed_recipe(stored | handed_on, changes, f"The recipe of {point.run.path}")


def _policy_of(point: ForkPoint, run: RunFolder) -> Path:
    chosen, kept = run.read_summary().get("chosen_step"), run.kept_best_steps()
    if chosen and point.step in (None, chosen):
        return run.policy
    if point.step in kept:
        return run.best_policy(point.step)
    if not kept:
        raise InputError(f"{point.run.path} has no trained policy yet. Let it go on first.")
    state = "keeps only the policy that was chosen" if chosen else "has not finished"
    raise InputError(f"{point.run.path} {state}. Give --from {point.run.path}@{kept[-1]}.")
