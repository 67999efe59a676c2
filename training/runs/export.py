"""A run's export/: which of its policies goes there, and when."""

from __future__ import annotations

from dataclasses import replace

from reward_server.settings import family_file
from training.recipe.schema import Recipe
from training.runs.folder import RunFolder
from training.runs.model_card import write_model_card
from training.runs.record import RunRecord


def export_policy(recipe: Recipe, folder: RunFolder) -> None:
    """Export the final policy, or the best if that is clearly better, unless export/ has it."""
    record = RunRecord.read(folder)
    step = _step_to_export(folder, record)
    if (record.export_step, record.exported_policy) == (folder.step, step) and folder.has_export:
        return
    from training.policy.folders import read_policy

    source = folder.policy if step == folder.step else folder.best_policy(step)
    policy = read_policy(str(source))
    replace(record, export_step=0, exported_policy=None).write(folder)
    # Only the policy's own family file has the names of the speakers that it has learnt.
    keeps_family = record.is_finetuning and family_file(recipe.model)
    policy.export(folder.export, None if keeps_family else recipe.model, recipe.hub)
    write_model_card(folder.export, source, recipe.model, recipe.hub, kl=None)
    replace(record, export_step=folder.step, exported_policy=step).write(folder)


def _step_to_export(folder: RunFolder, record: RunRecord) -> int:
    last, best = folder.step, folder.read_summary()["best"]["step"]
    if best == last or record.is_finetuning:
        return best
    from training.runs.view import RunAudio, read_held_out

    scores = read_held_out(folder, record, RunAudio(folder, record))
    if not {0, best, last} <= scores.evaluations.keys():  # The user has deleted them.
        return best if record.exported_policy == best else last
    is_worse = scores.is_clearly_worse(last, than=best) or scores.is_clearly_worse(last, than=0)
    return best if is_worse else last
