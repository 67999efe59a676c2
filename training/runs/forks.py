"""Forks: a new run that goes on from another's checkpoint, with other settings."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reward_server.errors import InputError
from reward_server.files import atomic_folder, dotted, validated
from reward_server.settings import AUTO
from training.data.splits import Split, names_held_out, recipe_split
from training.recipe.schema import DataSection, Recipe
from training.runs.folder import RunFolder
from training.runs.migrations import resumed_split
from training.runs.record import Fork, RunRecord
from training.runs.resuming import completed_record
from training.runs.stored_recipe import settings_from_here

logger = logging.getLogger(__name__)

# A checkpoint fits no other.
_FIXED_KEYS = ("model", "policy", "grpo.lora_rank", "grpo.codebooks", "data.layout")
# These bear on how held-out texts are spoken or scored, beyond what the fingerprints cover.
_HELD_OUT_KEYS = re.compile(
    r"seed|sampling\.max_tokens|reward\.judge|data\.(text_frontend|zero_shot|create_voices)"
)


@dataclass(frozen=True)
class ForkPoint:
    """What `RUN` or `RUN@STEP` names. With no step, it is the run's latest checkpoint."""

    run: RunFolder
    step: int | None

    @classmethod
    def parse(cls, name: str) -> ForkPoint:
        path, _, step = name.rpartition("@")
        if path and step.isdecimal() and not os.path.isdir(name):
            return cls(RunFolder(Path(path)), int(step))
        return cls(RunFolder(Path(name)), None)

    def checked_step(self) -> int:
        if not self.run.record.is_file():
            raise InputError(
                f"{self.run.path} is not a run's folder. Give the --output of `train`."
            )
        steps = self.run.checkpoint_steps()
        step = self.run.step if self.step is None else self.step
        if step not in steps:
            kept = f"It has those of steps {str(steps)[1:-1]}" if steps else "It has none"
            raise InputError(
                f"{self.run.path} has no checkpoint of step {step}. {kept}, and "
                "grpo.keep_checkpoints keeps more. To start from a policy alone, with a new "
                "optimiser, give it as --set policy=FOLDER."
            )
        self.run.check_checkpoint_is_whole(step)
        return step

    def check_may_fill(self, folder: RunFolder) -> None:
        self.checked_step()
        is_inside = folder.path.resolve().is_relative_to(self.run.path.resolve())
        if is_inside and not self.run.is_beside_own_files(folder.path):
            raise InputError(
                f"--output {folder.path} is a part of the run to fork. Choose another."
            )

    def check_is_origin_of(self, folder: RunFolder) -> None:
        """Raise unless the run in the folder is this fork, which the command then resumes."""
        for fork in RunRecord.read(folder).forks[-1:]:
            if fork.run == os.path.abspath(self.run.path) and self.step in (None, fork.step):
                return
        raise InputError(f"{folder.path} holds another run. Give --output a new folder.")


def planned_forks(point: ForkPoint, recipe: Recipe, given: Collection[str]) -> list[Fork]:
    """Return the new run's `forks`, or raise if it cannot go on from there with this recipe."""
    step, parent = point.checked_step(), RunRecord.read(point.run)
    old, new = settings_from_here(parent), dotted(recipe.model_dump(exclude_none=True))
    changes = {
        key: [old.get(key), new.get(key)] for key in old | new if old.get(key) != new.get(key)
    }
    for key in changes.keys() & _FIXED_KEYS:
        raise InputError(f"A fork keeps {key}, which is {old.get(key)!r}. Start a new run instead.")
    if recipe.grpo.steps <= step:
        raise InputError(
            f"The fork goes on from step {step}, but grpo.steps is {recipe.grpo.steps}. Raise it, "
            f"as with --set grpo.steps={2 * step}."
        )
    fork = Fork(os.path.abspath(point.run.path), step, changes)
    earlier_split = _parents_split(parent, point.run)
    if not names_held_out(recipe.data):
        if "data.held_out_texts" in changes and "data.held_out_texts" in given:
            raise InputError("A fork keeps its held-out texts. For others, set data.held_out.")
        if earlier_split is None:
            raise InputError(
                f"The texts of {point.run.path} have changed, so those that it held out cannot be "
                "told. Put them back and give the new ones in another file, or set data.held_out."
            )
        inherited = parent.forks[-1].held_out_data if parent.forks else None
        data = inherited or _recipe_of(old).data.model_dump()
        texts = [example.text for example in earlier_split.held_out]
        fork = replace(fork, held_out_data=data, held_out_texts=texts)
    has_same_texts = earlier_split and _held_out(earlier_split) == _held_out(
        fork_split(recipe, fork)
    )
    keeps_scores = bool(has_same_texts) and not any(map(_HELD_OUT_KEYS.fullmatch, changes))
    earlier_forks = [each for each in parent.forks if each.step <= step]
    return [*earlier_forks, replace(fork, keeps_scores=keeps_scores)]


def fork_split(recipe: Recipe, fork: Fork) -> Split:
    """Hold out what the parent did, unless the recipe says otherwise. It trained on the rest."""
    if fork.held_out_data is None or names_held_out(recipe.data):
        return recipe_split(recipe)
    return recipe_split(recipe, set(fork.held_out_texts), DataSection(**fork.held_out_data))


def start_fork(record: RunRecord, parent_folder: RunFolder, folder: RunFolder) -> None:
    """Fill the folder as if its run had been stopped at the fork."""
    *earlier_forks, fork = record.forks
    parent = RunRecord.read(parent_folder)
    folder.roll_back(record.recipe.grpo.steps, 1)  # A first attempt may have left something.
    folder.remove_policy(folder.initial_policy)
    with atomic_folder(folder.path, key_file=folder.record.name) as path:
        draft = RunFolder(path)
        try:
            parent_folder.copy_checkpoint(fork.step, draft)
        except (FileNotFoundError, shutil.Error) as error:
            raise InputError(f"Cannot copy step {fork.step} of {fork.run}: {error}") from error
        record = completed_record(record, draft, parent)
        is_same = record.reward == parent.reward and record.inputs == parent.inputs
        fork = replace(fork, keeps_scores=fork.keeps_scores and is_same)
        if fork.keeps_scores:
            parent_folder.copy_scores(fork.step, draft)
        if record.recipe.reward.shortcuts == AUTO and is_same:
            record = replace(record, tuned_shortcuts=parent.tuned_shortcuts)
        replace(record, forks=[*earlier_forks, fork]).write(draft)
    logger.info("%s", fork.describe())


def _parents_split(parent: RunRecord, folder: RunFolder) -> Split | None:
    """Read the parent's texts again. Return None if they are no longer what it had."""
    recipe = _recipe_of(settings_from_here(parent))
    try:
        if parent.carried_over:
            split, texts, carried = resumed_split(
                recipe, parent.texts, parent.carried_over, folder.step
            )
            parent = replace(parent, carried_over=carried)
        else:
            split = fork_split(recipe, parent.forks[-1]) if parent.forks else recipe_split(recipe)
            texts = split.fingerprint
        parent.check_texts(texts, folder)
    except InputError:
        return None
    return split


def _recipe_of(settings: dict[str, Any]) -> Recipe:
    return validated(Recipe, settings, "The run's recipe")


def _held_out(split: Split) -> str:
    return Split([], split.held_out, held_out_sets=split.held_out_sets).fingerprint
