"""A run's `run.json`, and whether a command may carry that run on."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from reward_server.errors import InputError
from reward_server.files import Fingerprint, dotted, write_json
from reward_server.scoring import changes_by_user
from reward_server.settings import AUTO, Shortcuts
from training.recipe.schema import SCORER_KEYS, FinetuneRecipe, Recipe, is_set_source
from training.recipe.trl_settings import MAY_CHANGE
from training.runs.folder import FINETUNING_VERSION, RUN_FOLDER_VERSION, RunFolder
from training.runs.migrations import (
    CarriedOver,
    may_be_decoded_otherwise,
    migrated_record,
    with_recordings_of,
)

_RECORDED_PACKAGES = (
    "speech-grpo",
    "torch",
    "transformers",
    "trl",
    "accelerate",
    "funasr",
    "pypinyin",
)
# These say where and how long a run goes, and not what it learns.
_MAY_CHANGE_ON_RESUME = {
    "hub",
    "device",
    "export",
    "rollouts_mib",
    *(f"trl.{name}" for name in MAY_CHANGE),
    "data.train",  # The texts themselves are compared, by their fingerprint.
    "data.held_out",
    "data.format",
    "data.text_column",
    "data.audio_column",
    "grpo.steps",
    "grpo.micro_batch",
    "grpo.checkpoint_every",
    "grpo.keep_checkpoints",
    "sft.steps",
    "sft.micro_batch",
    "sft.checkpoint_every",
    "reward.url",
    "reward.mode",
    "reward.timeout",
    "reward.patience",
    "reward.device",
    "reward.backend",
    "sampling.vllm",
    "sampling.vllm_url",
    "sampling.transformers",
}
_SCORER_KEYS = {f"reward.{name}" for name in SCORER_KEYS}


@dataclass(frozen=True)
class Fork:
    """Where a run left the one that it goes on from."""

    run: str
    step: int
    changes: dict[str, list[Any]]  # each key's old and new value
    keeps_scores: bool = False  # whether the held-out results of the earlier steps still hold
    # If its recipe names no held-out texts: the `[data]` that those are in, and the texts.
    held_out_data: dict[str, Any] | None = None
    held_out_texts: list[str] = field(default_factory=list)

    def describe(self) -> str:
        changes = (f"{key} from {old} to {new}" for key, (old, new) in self.changes.items())
        listed = "; ".join(changes).replace(" None", " unset") or "no setting"
        return f"It goes on from step {self.step} of {self.run}, and changes {listed}."


@dataclass(frozen=True)
class RunRecord:
    """What a run was last started with."""

    recipe: Recipe
    texts: str  # the fingerprint of the training and held-out texts
    reward: Fingerprint = field(default_factory=Fingerprint)
    inputs: Fingerprint = field(default_factory=Fingerprint)  # the policy, its voices and the judge
    # The step at which export/ was written. It is 0 during an export, and None if there was none.
    export_step: int | None = None
    tuned_shortcuts: Shortcuts | None = None  # once `reward.shortcuts = "auto"` has chosen them
    sampler: str | None = None  # of the held-out texts, for people
    exported_policy: int | None = None  # the step whose policy export/ holds
    carried_over: CarriedOver | None = None  # if an earlier release began the run
    directory: str | None = field(default_factory=os.getcwd)  # of the recipe's relative paths
    forks: list[Fork] = field(default_factory=list)  # its ancestors', and then its own

    @classmethod
    def read(cls, folder: RunFolder) -> RunRecord:
        try:
            stored = json.loads(folder.record.read_text("utf-8"))
            if stored["format_version"] <= FINETUNING_VERSION:
                return cls._from_json(migrated_record(stored, folder))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder.record} is damaged. Give --output a new folder.") from error
        raise InputError(f"{folder.path} was written by a newer speech-grpo. Upgrade to resume it.")

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> RunRecord:
        tuned, carried = stored.get("tuned_shortcuts"), stored["carried_over"]
        kind = FinetuneRecipe if stored.get("command") == FinetuneRecipe.command else Recipe
        return cls(
            kind(**stored["recipe"]),
            stored["texts"],
            Fingerprint.from_json(stored.get("reward_fingerprint")),
            Fingerprint.from_json(stored.get("inputs_fingerprint")),
            stored["export_step"],
            None if tuned is None else Shortcuts(**tuned),
            stored.get("sampler"),
            stored["exported_policy"],
            None if carried is None else CarriedOver(**carried),
            stored.get("directory"),
            [Fork(**fork) for fork in stored.get("forks", ())],
        )

    @property
    def is_finetuning(self) -> bool:
        return isinstance(self.recipe, FinetuneRecipe)

    def write(self, folder: RunFolder) -> None:
        versions = {}
        for package in _RECORDED_PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        unused: Any = {"sft": True, "data": {"audio_column"}}
        stored = {
            "format_version": FINETUNING_VERSION if self.is_finetuning else RUN_FOLDER_VERSION,
            "command": self.recipe.command,
            "recipe": self.recipe.model_dump(exclude=None if self.is_finetuning else unused),
            "texts": self.texts,
            "reward_fingerprint": self.reward.to_json(),
            "inputs_fingerprint": self.inputs.to_json(),
            "export_step": self.export_step,
            "exported_policy": self.exported_policy,
            "tuned_shortcuts": self.tuned_shortcuts.taken() if self.tuned_shortcuts else None,
            "carried_over": asdict(self.carried_over) if self.carried_over else None,
            "directory": self.directory,
            "forks": list(map(asdict, self.forks)),
            "sampler": self.sampler,
            "versions": versions,
        }
        write_json(folder.record, stored)

    def is_repeated_by(self, recipe: Recipe, folder: RunFolder) -> bool:
        """Tell whether the recipe only asks again for a run that has finished."""
        return folder.is_finished(recipe.stepping.steps) and not self._changed_keys(recipe)

    def check_settings(self, recipe: Recipe, folder: RunFolder) -> None:
        """Raise if a key has changed, other than those that may or that `check_contents` judges."""
        differences = []
        by_content = self._keys_by_content(recipe)
        for key, stored_value, value in self._changed_keys(recipe):
            was_ignored = self.recipe.reward.url and key in _SCORER_KEYS and value is None
            # What the trainer tunes for itself is in no fingerprint.
            is_tuning = key == "reward.shortcuts" and AUTO in (stored_value, value)
            if is_tuning or (key not in by_content and not was_ignored):
                differences.append(f"{key} was {stored_value!r}")
        if folder.step > recipe.stepping.steps:
            differences.append(f"it is already at step {folder.step}")
        _refuse(differences, folder)

    def check_texts(self, texts: str, folder: RunFolder) -> None:
        adopted = self.carried_over.texts if self.carried_over else None
        if texts != (adopted or self.texts):
            what = "recordings or their texts" if self.is_finetuning else "texts"
            _refuse([f"the {what} were different"], folder)

    def check_contents(self, later: RunRecord, folder: RunFolder) -> None:
        """Raise if the user has changed the reward or an input, wherever its files now are."""
        reward, inputs = self.reward, self.inputs
        if may_be_decoded_otherwise(reward, later.recipe):
            reward = with_recordings_of(reward, later.reward)
            inputs = with_recordings_of(inputs, later.inputs)
        differences = []
        if changes := changes_by_user(reward, later.reward):
            differences.append(f"the reward was different ({changes})")
        if changes := inputs.changes(later.inputs):
            differences.append(f"the inputs were different ({changes})")
        if differences:
            differences += [
                f"{key} was {old!r}" for key, old, _ in self._changed_keys(later.recipe)
            ]
        _refuse(differences, folder)

    def _keys_by_content(self, recipe: Recipe) -> set[str]:
        keys = set()
        if self.reward.parts:
            keys |= _SCORER_KEYS
        if self.inputs.parts:
            keys.add("policy")
        if self.recipe.reward.has_judge and recipe.reward.has_judge:
            keys.add("reward.judge")
        return keys

    def _changed_keys(self, recipe: Recipe) -> list[tuple[str, Any, Any]]:
        """Return each changed key that bears on what is learnt, with its old and new values."""
        stored = dotted(self.recipe.model_dump())
        given = dotted(recipe.model_dump())
        if Path(self.directory or "", self.recipe.model) == Path.cwd() / recipe.model:
            given["model"] = self.recipe.model  # It is the same path, given from elsewhere.
        return [
            (key, stored.get(key), given.get(key))
            for key in stored | given
            if key not in _MAY_CHANGE_ON_RESUME
            and recipe.uses(key)
            and not is_set_source(key)
            and stored.get(key) != given.get(key)
        ]


def _refuse(differences: Sequence[str], folder: RunFolder) -> None:
    if differences:
        raise InputError(
            f"{folder.path} holds a run in which {', '.join(differences)}. Resume it as it was, or "
            "give --output a new folder."
        )
