"""`training.train` and `training.finetune`: a run from its recipe to its export."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from reward_server.errors import (
    InputError,
    explain_missing,
)
from reward_server.files import RUN_FOLDER, naming_a_full_disk
from reward_server.settings import AUTO, family_file
from training.data.columns import check_instructions, check_prompts
from training.data.splits import recipe_split
from training.evaluation.rows import TERM_PREFIX
from training.policy.origin import Origin
from training.recipe.checks import (
    check_finetuning_setup,
    check_keys_are_used,
    check_names,
    check_setup,
    prompt_format_of,
)
from training.recipe.judge import checked_run_judge
from training.recipe.schema import (
    FinetuneRecipe,
    Recipe,
    by_key,
    is_packaged,
    load_recipe,
    own_keys,
)
from training.runs.after_finetuning import recipe_after_finetuning
from training.runs.export import export_policy
from training.runs.folder import RunFolder
from training.runs.forks import ForkPoint, fork_split, planned_forks, start_fork
from training.runs.migrations import resumed_split, with_earlier_defaults
from training.runs.record import RunRecord
from training.runs.resuming import check_folder_state, check_run_output, start_run
from training.runs.signals import (
    Interrupted,
    one_run_at_a_time,
    stopping_on_signals,
)
from training.runs.stored_recipe import check_was_named, remember_as_named, stored_recipe


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken."""

    folder: Path
    summary: dict[str, Any] = field(repr=False)  # as in the folder's `summary.json`

    @property
    def policy(self) -> Path:
        """The folder of the final policy."""
        return RunFolder(self.folder).policy

    @property
    def report(self) -> Path:
        """The page that shows the run."""
        return RunFolder(self.folder).report

    def __str__(self) -> str:
        """Give the result in a few lines, and say where the run's policies are."""
        return _closing_message(RunFolder(self.folder))

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    recipe: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    reward: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    from_run: str | os.PathLike[str] | None = None,
) -> Run:
    """Train a policy with GRPO in the folder `output`, or resume the run that is there.

    `recipe` is a TOML file or the name of a packaged one, and `settings` overrule its keys. A
    run's folder in its place resumes that run. `from_run` is `RUN` or `RUN@STEP`, which is forked.
    `reward` is short for the setting `reward.reward`: a preset, a reward file, or a dict with the
    keys of one. Ctrl-C saves the run, and then raises `KeyboardInterrupt`.
    """
    changes = by_key(settings or {})
    if reward is not None:
        if "reward.reward" in changes:
            raise InputError("The reward is given twice. Leave out reward.reward or reward=.")
        changes |= by_key({"reward.reward": reward})
    point = None if from_run is None else ForkPoint.parse(os.path.expanduser(from_run))
    name, folder = _recipe_and_folder(recipe, output, is_fork=point is not None)
    return _run(partial(_train, name, changes, point, folder), folder)


def finetune(
    recipe: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Fine-tune a policy on the recordings of `data.train`, or resume the run in `output`.

    The arguments are those of `train`. The run's policy is the checkpoint that was chosen by ear.
    """
    changes = by_key(settings or {})
    name, folder = _recipe_and_folder(recipe, output, is_fork=False)
    return _run(partial(_finetune, name, changes, folder), folder)


def _run(work: Callable[[], None], folder: RunFolder) -> Run:
    with one_run_at_a_time(), explain_missing("train"):
        _forget_peak_memory()
        try:
            with stopping_on_signals(), naming_a_full_disk(folder.path):
                work()
        except Interrupted as interrupted:
            interrupted.add_note(folder.resume_advice())
            raise
        finally:
            _free_memory()
    return Run(folder.path, folder.read_summary())


def _train(
    name: str | None, changes: Mapping[str, Any], point: ForkPoint | None, folder: RunFolder
) -> None:
    """Go from the cheapest check to the export. The main process does all but the training."""
    _check_is_run_of(Recipe, folder)
    recipe = None  # A fine-tuning is not forked. It gives the recipe of a new run.
    if point and point.run.record.is_file() and RunRecord.read(point.run).is_finetuning:
        recipe, point = recipe_after_finetuning(point, name, changes), None
    if point and folder.step > 0:
        point.check_is_origin_of(folder)
        point = None
    if point:
        point.check_may_fill(folder)
    if recipe is None:
        recipe = (
            load_recipe(name, changes)
            if name
            else stored_recipe(point.run if point else folder, changes)
        )
    file_keys = own_keys(name) if name else set()
    given = file_keys | changes.keys()
    remember_as_named(recipe)
    if folder.is_main:
        check_run_output(folder, recipe, name, point.run if point else None)
    stored = RunRecord.read(folder) if folder.step > 0 else None
    if stored and stored.carried_over:
        recipe = with_earlier_defaults(recipe, given, stored.recipe, stored.carried_over)
    earlier = RunRecord.read(point.run) if point else stored
    recipe = _with_its_policys_voices(recipe, earlier)
    if earlier:
        recipe = _with_lasting_settings(
            recipe, earlier.recipe, given, point.run if point else folder
        )
    has_work_to_check = folder.is_main and _check_recipe(
        recipe, file_keys, changes, earlier, folder
    )

    forks = planned_forks(point, recipe, given) if point else stored.forks if stored else []
    carried = stored.carried_over if stored else None
    if stored and carried:
        split, texts, carried = resumed_split(recipe, stored.texts, carried, folder.step)
    else:
        split = fork_split(recipe, forks[-1]) if forks else recipe_split(recipe)
        texts = split.fingerprint
    if has_work_to_check:
        check_prompts(split.examples)
        check_setup(recipe, split.examples, is_resumed=stored is not None)
        check_instructions(split.examples, prompt_format_of(recipe))
        with _without_progress_bars():
            recipe = recipe.with_judge(checked_run_judge(recipe, split.held_out))

    record = RunRecord(recipe, texts, carried_over=carried, forks=forks)
    with folder.locked(), _without_progress_bars():
        if folder.is_main and point and folder.step == 0:
            start_fork(record, point.run, folder)
        elif folder.is_main:
            start_run(record, folder)
        if not folder.is_finished(recipe.grpo.steps):
            from training.runs.run import finish_run  # TRL takes seconds to import.

            finish_run(recipe, split, folder)
        if folder.is_main and recipe.export:
            export_policy(recipe, folder)


def _finetune(name: str | None, changes: Mapping[str, Any], folder: RunFolder) -> None:
    """The main process prepares the rows, and the others find them in the folder."""
    _check_is_run_of(FinetuneRecipe, folder)
    recipe = load_recipe(name, changes, FinetuneRecipe) if name else stored_recipe(folder, changes)
    remember_as_named(recipe)
    stored = RunRecord.read(folder) if folder.step > 0 else None
    recipe = _with_its_policys_voices(recipe, stored)
    if stored:
        recipe = _with_lasting_settings(recipe, stored.recipe, changes, folder)
    if folder.is_main:
        from training.supervised.corpus import RecordedCorpus

        check_run_output(folder, recipe, name, None)
        has_work = _check_recipe(recipe, own_keys(name) if name else (), changes, stored, folder)
        if has_work:
            check_finetuning_setup(recipe)
        corpus = RecordedCorpus.of(recipe)
        if has_work:
            with _without_progress_bars():
                recipe = recipe.with_judge(checked_run_judge(recipe, corpus.sample))

    with folder.locked(), _without_progress_bars():
        if folder.is_main:
            start_run(RunRecord(recipe, corpus.fingerprint), folder)
        if not folder.is_finished(recipe.sft.steps):
            from training.runs.finetuning import finish_finetuning
            from training.runs.recordings import prepare_recordings

            if folder.is_main and folder.step == 0:
                prepare_recordings(corpus, folder)
                _free_memory()
            finish_finetuning(recipe, folder)
        if folder.is_main and recipe.export:
            export_policy(recipe, folder)


def _check_is_run_of(kind: type[Recipe], folder: RunFolder) -> None:
    if not RUN_FOLDER.is_ours(folder.path):
        return
    if (command := RunRecord.read(folder).recipe.command) != kind.command:
        onwards = f"--from {folder.path}" if kind is Recipe else f"--set policy={folder.path}"
        raise InputError(
            f"{folder.path} holds a run of `{command}`, which that command resumes. To go on from "
            f"its policy, give {onwards} and a new --output."
        )


def _check_recipe(
    recipe: Recipe,
    file_keys: Collection[str],
    set_keys: Collection[str],
    earlier: RunRecord | None,
    folder: RunFolder,
) -> bool:
    """Make the checks that take no time, and tell whether the run has any work left to check."""
    check_folder_state(folder, recipe)
    check_keys_are_used(recipe, file_keys, set_keys, earlier.recipe if earlier else None)
    is_resumed = folder.step > 0
    if earlier and is_resumed and earlier.is_repeated_by(recipe, folder):
        return False
    check_names(recipe, is_resumed=is_resumed)
    return True


def _with_its_policys_voices(recipe: Recipe, earlier: RunRecord | None) -> Recipe:
    """Take the policy's own family file as the model, if need be. A run never changes to it."""
    if not (recipe.policy and family_file(recipe.model)):
        return recipe
    if earlier and earlier.recipe.model != Origin.of(recipe.policy).base:
        return recipe
    from training.policy.folders import model_with_its_voices

    model = model_with_its_voices(recipe.policy, recipe.model, recipe.hub)
    recipe = recipe.model_copy(update={"model": model})
    remember_as_named(recipe)
    return recipe


def _with_lasting_settings(
    recipe: Recipe, earlier: Recipe, given: Collection[str], source: RunFolder
) -> Recipe:
    """A run keeps its judge or its lack of one, and its checkpoints, unless it is told not to."""
    if recipe.reward.judge == AUTO:
        check_was_named({"reward.judge": earlier.reward.judge}, source)
        recipe = recipe.with_judge(earlier.reward.judge)
    if "grpo.keep_checkpoints" in given:
        return recipe
    grpo = recipe.grpo.model_copy(update={"keep_checkpoints": earlier.grpo.keep_checkpoints})
    return recipe.model_copy(update={"grpo": grpo})


def _recipe_and_folder(
    recipe: str | os.PathLike[str] | None, output: str | os.PathLike[str] | None, is_fork: bool
) -> tuple[str | None, RunFolder]:
    """The recipe is None where it is a run's own."""
    name = None if recipe is None else os.path.expanduser(recipe)
    if name and not is_packaged(name) and RunFolder(Path(name)).record.is_file():
        if is_fork or (output and Path(output).expanduser().resolve() != Path(name).resolve()):
            raise InputError(f"{name} is a run. To fork it, write --from {name} --output NEW.")
        return None, RunFolder(Path(name))
    if name is None and not is_fork:
        raise InputError("Give a recipe, a run to resume, or a run to fork with --from.")
    if output is None:
        raise InputError("Give the new run's folder, with --output.")
    return name, RunFolder(Path(output).expanduser())


def _forget_peak_memory() -> None:
    """Keep the peak of this process's earlier work out of the run's `peak_gib`."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def _free_memory() -> None:
    """The trainer refers to itself, so its weights and its optimiser would outlast the call."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    import transformers

    were_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            transformers.logging.enable_progress_bar()


def _closing_message(folder: RunFolder) -> str:
    summary = folder.read_summary()
    if "chosen_step" in summary:
        return _finetuning_message(folder, summary)
    before, after, best = summary["before"], summary["after"], summary["best"]
    lines = [
        f"On {summary['change']['texts']} held-out texts, the reward went from "
        f"{before['reward']:.4f} to {after['reward']:.4f}."
    ]
    if "sampler" in summary:
        lines.append(f"Sampler: {summary['sampler']}.")
    if "verdict" in summary:
        lines.append(summary["verdict"])
    else:  # An early run has neither a verdict nor a report.
        lines.append(
            f"The error rate went from {before['error_rate']:.4f} to {after['error_rate']:.4f}."
        )

    for name, change in summary.get("differences", {}).items():
        if name.startswith(TERM_PREFIX):
            ending = change["baseline"] + change["difference"]
            term = name.removeprefix(TERM_PREFIX)
            lines.append(f"  The term {term}: {change['baseline']:.3f} to {ending:.3f}.")
    for kind in ("sets", "categories"):
        for name, group in summary.get(kind, {}).items():
            change = group["differences"]["pinyin_error_rate"]
            ending = change["baseline"] + change["difference"]
            lines.append(
                f"  {name}: {change['baseline']:.2%} to {ending:.2%} on {group['texts']} texts."
            )

    best_policy = folder.best_policy(best["step"])
    if best["step"] == 0:
        lines.append(f"Every checkpoint did worse than {best_policy}, which remains the best.")
    elif best["step"] == summary["steps"]:
        lines.append(f"The best checkpoint is the last one, {best_policy}.")
    else:
        whose = "the judge's" if summary.get("judge") else "a"
        reward = f"{best['reward']:.4f}"
        if "texts" in best:
            reward += f" against the last one's {best['after']:.4f}, on {best['texts']} texts"
        lines.append(f"The best checkpoint is {best_policy}, with {whose} reward of {reward}.")

    lines.append(f"The final policy is {folder.policy}.")
    record = RunRecord.read(folder)
    if folder.has_export and record.export_step is not None:
        lines.append(_export_sentence(folder, record, summary["steps"]))
    if folder.report.exists():
        lines.append(f"The report is {folder.report}")
    return "\n".join(lines)


def _finetuning_message(folder: RunFolder, summary: Mapping[str, Any]) -> str:
    from training.supervised.by_ear import HeardCheckpoint
    from training.supervised.screening import describe_screening

    chosen, record = summary["chosen_step"], RunRecord.read(folder)
    lines = [describe_screening(summary["recordings"]), *summary["recordings"]["warnings"]]
    for each in summary["checkpoints"]:
        if each["step"] in (0, chosen, summary["steps"]):
            lines.append(f"  Step {each['step']}: {HeardCheckpoint(**each).describe()}.")
    lines += [summary["verdict"], f"Step {chosen} is chosen by ear. Its policy is {folder.policy}."]
    if speaker := record.recipe.sft.speaker:
        lines.append(f"To hear it: speech-grpo speak TEXT --model {folder.path} --voice {speaker}")
    if folder.has_export and record.export_step == summary["steps"]:
        lines.append(f"In the released model's layout, it is in {folder.export}.")
    elif folder.has_export and record.export_step is not None:
        lines.append(_export_sentence(folder, record, summary["steps"]))
    return "\n".join([*lines, f"The report is {folder.report}"])


def _export_sentence(folder: RunFolder, record: RunRecord, last: int) -> str:
    step = record.exported_policy
    if record.export_step != last:
        return f"{folder.export} still holds an earlier policy, since export is false."
    opening = f"In the released model's layout, {folder.export} holds"
    if step == last:
        return f"{opening} the final policy, of step {last}."
    policy = f"the best checkpoint, of step {step}" if step else "the initial policy"
    return f"{opening} {policy}, since the final policy is clearly worse."
