"""Starting or resuming a run: fixing its reward and inputs, and putting its folder in order."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from reward_server.asr import local_recognisers
from reward_server.errors import InputError
from reward_server.families import local_model, model_family
from reward_server.files import RUN_FOLDER, Fingerprint, check_output, file_digest
from reward_server.scoring import Scorer, scorer_inputs
from reward_server.settings import AUTO, Settings
from training.policy.origin import Origin
from training.policy.sampler_choice import SamplerChoice
from training.recipe.checks import connect, prompts_carry_voices
from training.recipe.judge import check_is_no_copy, judge_files, judge_settings
from training.recipe.schema import NO_JUDGE, Recipe
from training.runs.folder import RunFolder
from training.runs.migrations import separate_weights_files, set_aside_incomparable_scores
from training.runs.record import RunRecord

logger = logging.getLogger(__name__)

_RELEASED_WEIGHTS = ("llm.pt", "LLM/model*.safetensors", "model*.safetensors")
_INITIAL_POLICY = "the initial policy"  # a part of the inputs' fingerprint
_SAVED_WEIGHTS = ("model*.safetensors",)


def check_run_output(
    folder: RunFolder, recipe: Recipe, recipe_name: str | None, parent: RunFolder | None
) -> None:
    """Raise unless the folder is new or a run's, and the run would harm none of its inputs.

    `parent` is the run that it forks from.
    """
    settings = Settings(**recipe.scorer_options())
    named = recipe.data.sources()
    if recipe_name and Path(recipe_name).is_file():
        named.append(recipe_name)
    if parent:
        named.append(str(parent.path))
    models = [_local_policy(recipe), *_local_judges(recipe)]
    inputs = itertools.chain(named, models, scorer_inputs(settings))
    endangered = (
        path for path in inputs if path and not folder.is_beside_own_files(Path(path).expanduser())
    )
    check_output(folder.path, RUN_FOLDER, endangered)

    if folder.step > 0:
        return
    output = Path(os.path.realpath(folder.path))
    prompts = Path(settings.prompts).expanduser() if settings.prompts else None
    read = [*_local_models(recipe), ("reward.prompts", prompts)]
    if recipe.uses("data.audio_column"):  # The run's own clips would join a folder of recordings.
        read += [("data", Path(source).expanduser()) for source in recipe.data.sources()]
    for key, path in read:
        if path and output.is_relative_to(os.path.realpath(path)):
            raise InputError(
                f"--output {folder.path} is inside {path}, which the run reads as its {key}. "
                "Choose a folder outside it."
            )


def check_folder_state(folder: RunFolder, recipe: Recipe) -> None:
    """Raise if carrying on would mix two runs, or replace something that cannot be made again."""
    if folder.step == 0 and folder.has_results:
        raise InputError(
            f"{folder.path} holds a run whose checkpoints are gone. To go on, give --output a new "
            f"folder, and start from one of its policies, as with --set policy={folder.policy}."
        )
    if not folder.record.exists():
        return
    stored = RunRecord.read(folder)
    if recipe.export and stored.export_step is None and folder.has_export:
        raise InputError(
            f"{folder.export} holds a model that this run did not write. Move it away, or add "
            "--set export=false."
        )
    if folder.step > 0:
        stored.check_settings(recipe, folder)
        if not folder.is_finished(recipe.stepping.steps):
            folder.check_checkpoint_is_whole(folder.step)


def _local_policy(recipe: Recipe) -> Path | None:
    return local_model(recipe.policy) if recipe.policy else None


def _local_judges(recipe: Recipe) -> list[Path]:
    return [] if recipe.reward.judge in (AUTO, NO_JUDGE) else local_recognisers(recipe.reward.judge)


def _local_models(recipe: Recipe) -> Iterator[tuple[str, Path | None]]:
    """Yield each key that may name a model's folder, and its path unless it is a built-in name."""
    yield "model", local_model(recipe.model)
    yield "policy", _local_policy(recipe)
    yield from (("reward.judge", path) for path in _local_judges(recipe))
    for path in local_recognisers(recipe.reward.asr) if recipe.reward.asr else ():
        yield "reward.asr", path


def start_run(record: RunRecord, folder: RunFolder) -> None:
    """Leave the folder at its last checkpoint, with a first policy and the record completed.

    A run that may not be resumed is refused with nothing changed.
    """
    recipe = record.recipe
    check_folder_state(folder, recipe)  # Another run may have used it before it was locked.
    stored = RunRecord.read(folder) if folder.record.exists() else None
    record = replace(record, export_step=stored.export_step if stored else None)
    if stored is None or folder.step == 0:
        _start_afresh(record, folder)
        return

    stored = replace(stored, carried_over=record.carried_over)
    stored.check_texts(record.texts, folder)
    if stored.is_repeated_by(recipe, folder):
        stored.check_contents(_with_local_fingerprints(record, stored), folder)
    else:
        _resume(stored, record, folder)
    folder.roll_back(recipe.stepping.steps, recipe.stepping.keep_checkpoints)
    separate_weights_files(folder)


def _start_afresh(record: RunRecord, folder: RunFolder) -> None:
    from training.policy.folders import read_policy

    recipe = record.recipe
    policy = read_policy(recipe.policy or recipe.model, recipe.hub, base=recipe.model)
    policy.check_fits(recipe.model, recipe.hub)
    ships_a_voice = recipe.uses("sft.speaker") and recipe.sft.speaker
    if layout := recipe.data.layout or (ships_a_voice and policy.prompt_format.named_voice_layout):
        policy = policy.with_layout(layout)
    _fetch_for_export(recipe)
    record = replace(record, reward=_reward_fingerprint(recipe), sampler=_held_out_sampler(recipe))
    if recipe.reward.has_judge:
        check_is_no_copy(judge_settings(recipe), record.reward)
    record.write(folder)  # This comes first, since it marks the folder as a run's.
    folder.roll_back(recipe.stepping.steps, recipe.stepping.keep_checkpoints)
    folder.remove_policy(folder.initial_policy)
    with ThreadPoolExecutor(1) as thread:  # Hashing its source takes as long as saving it.
        source = thread.submit(_policy_fingerprint, recipe)
        policy.save(folder.initial_policy)
        inputs = _inputs_fingerprint(recipe, folder) | source.result()
    replace(record, inputs=inputs).write(folder)


def _resume(stored: RunRecord, record: RunRecord, folder: RunFolder) -> None:
    recipe = record.recipe
    reward, inputs = _reward_fingerprint(recipe), _inputs_fingerprint(recipe, folder)
    # The run has a copy, so it can go on when the policy that it started from has been deleted.
    if recipe.policy != stored.recipe.policy or not _is_absent(recipe.policy):
        inputs |= _policy_fingerprint(recipe, stored)
    stored.check_contents(replace(record, reward=reward, inputs=inputs), folder)
    if not stored.reward.parts:
        logger.warning(
            "This run has no fingerprint of its reward, so earlier changes cannot be detected."
        )
    _fetch_for_export(recipe)
    set_aside_incomparable_scores(folder, stored.sampler)
    resumed = replace(stored, recipe=recipe, reward=reward, sampler=_held_out_sampler(recipe))
    replace(resumed, inputs=stored.inputs | inputs, directory=record.directory).write(folder)


def completed_record(record: RunRecord, folder: RunFolder, parent: RunRecord) -> RunRecord:
    """Add the fingerprints to the record of a fork, whose folder has its parent's first policy."""
    recipe = record.recipe
    _fetch_for_export(recipe)
    reward = _reward_fingerprint(recipe)
    if recipe.reward.has_judge:
        check_is_no_copy(judge_settings(recipe), reward)
    inputs = _inputs_fingerprint(recipe, folder) | parent.inputs.only([_INITIAL_POLICY])
    return replace(record, reward=reward, inputs=inputs, sampler=_held_out_sampler(recipe))


def _held_out_sampler(recipe: Recipe) -> str:
    return SamplerChoice("served").describe(recipe.model, recipe.hub)


def _fetch_for_export(recipe: Recipe) -> None:
    """Download now what the export will copy, so that the run needs no network after step 1."""
    from training.policy.folders import policy_class

    if recipe.export:
        policy_class(recipe.model, recipe.hub).folder_to_export(recipe.model, recipe.hub)


def _with_local_fingerprints(record: RunRecord, stored: RunRecord) -> RunRecord:
    """Add what can be had with no download and no server, as a finished run needs neither."""
    recipe = record.recipe
    if recipe.policy and not _is_absent(recipe.policy) and local_model(recipe.policy):
        record = replace(record, inputs=_policy_fingerprint(recipe, stored))
    if recipe.reward.source == "url":
        return record
    prompts = recipe.reward.prompts
    parts = ["voices"] if prompts and Path(prompts).expanduser().exists() else []
    return replace(record, reward=Scorer(**recipe.scorer_options()).fingerprint(parts))


def _reward_fingerprint(recipe: Recipe) -> Fingerprint:
    if recipe.reward.source == "url":
        return connect(recipe).fingerprint()
    return Scorer(**recipe.scorer_options()).fingerprint()


def _inputs_fingerprint(recipe: Recipe, folder: RunFolder) -> Fingerprint:
    parts = {"initial_policy/": _digests(folder.initial_policy, _SAVED_WEIGHTS)}
    if prompting := model_family(recipe.model, recipe.hub).prompting():
        parts["the family file"] = prompting
    if prompts_carry_voices(recipe):
        voices = Scorer(**recipe.scorer_options()).fingerprint(["voices"]).parts["voices"]
        parts["the prompts' voices"] = voices
    judge = judge_files(judge_settings(recipe)) if recipe.reward.has_judge else Fingerprint()
    return Fingerprint(parts) | judge


def _policy_fingerprint(recipe: Recipe, stored: RunRecord | None = None) -> Fingerprint:
    """Describe the weights that the run starts from, in whichever form they are stored."""
    source = recipe.policy or recipe.model
    origin = Origin.of(source)
    if origin.form == "checkpoint":
        digests = {"llm.pt": file_digest(origin.path)}
    elif origin.form == "released":
        from training.policy.folders import policy_class

        released = policy_class(source, recipe.hub).released_folder(source, recipe.hub)
        digests = _digests(released, _RELEASED_WEIGHTS)
    elif origin.form == "run":
        digests = _digests(origin.path / "policy", _SAVED_WEIGHTS)
        # That run may have been extended since this one started from its final policy.
        is_known = stored is not None and stored.inputs.parts.get(_INITIAL_POLICY) == digests
        if origin.later_checkpoint and not is_known:
            digests = _digests(origin.later_checkpoint, ("*.safetensors",))
    else:
        digests = _digests(origin.path, _SAVED_WEIGHTS)
    return Fingerprint({_INITIAL_POLICY: digests})


def _is_absent(policy: str | None) -> bool:
    path = local_model(policy) if policy else None
    return path is not None and not path.exists()


def _digests(folder: Path, patterns: tuple[str, ...]) -> dict[str, str]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in paths}
