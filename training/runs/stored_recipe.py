"""A run's own recipe, for a command that is given only the run's folder.

That folder may have come from someone else. So its recipe may not name code to run, or a place to
send to, unless a user of this machine has named the same.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from reward_server.errors import InputError
from reward_server.files import cache_entry, dotted
from reward_server.rewards import PRESETS
from reward_server.settings import PACKAGED_FAMILIES, family_file
from training.recipe.schema import Recipe, changed_recipe, paths_within
from training.runs.folder import RunFolder
from training.runs.record import RunRecord


def stored_recipe(folder: RunFolder, changes: Mapping[str, Any]) -> Recipe:
    """Return the recipe that the run was last started with, and then changed."""
    record = RunRecord.read(folder)
    settings = settings_from_here(record)
    check_was_named({key: value for key, value in settings.items() if key not in changes}, folder)
    return changed_recipe(settings, changes, f"The recipe of {folder.path}", type(record.recipe))


def check_was_named(settings: Mapping[str, Any], folder: RunFolder) -> None:
    """Raise if these settings of the folder's need trust, and no user has given it."""
    unknown = []
    for key, value in _trusting_settings(settings).items():
        with _entry(key, value) as entry:
            if not entry.exists():
                unknown.append(f"{key} is {value}")
    if unknown:
        raise InputError(
            f"The run in {folder.path} may run code or send data, since {' and '.join(unknown)}. "
            "If you trust that, say so once, by giving the same with --set."
        )


def settings_from_here(record: RunRecord) -> dict[str, Any]:
    """Return the run's settings by key, with paths that hold in today's working directory."""
    settings = dotted(record.recipe.model_dump(exclude_none=True))
    if record.directory not in (None, os.getcwd()):
        settings |= paths_within(Path(str(record.directory)), settings)
    return settings


def remember_as_named(recipe: Recipe) -> None:
    for key, value in _trusting_settings(dotted(recipe.model_dump(exclude_none=True))).items():
        with _entry(key, value) as entry:
            entry.touch()


def _trusting_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that could run code or send data, with their paths made absolute."""
    keys = ["reward.url", "sampling.vllm_url", "trl.report_to"]
    keys += [key for key in ("reward.asr", "reward.judge") if ":" in settings.get(key, "")]
    if settings.get("reward.reward") not in {path.stem for path in PRESETS.glob("*.toml")}:
        keys.append("reward.reward")
    if family_file(settings.get("model", "")) not in (None, *PACKAGED_FAMILIES.values()):
        keys.append("model")
    given = {key: settings[key] for key in keys if settings.get(key)}
    return given | paths_within(Path.cwd(), given)


def _entry(key: str, value: Any) -> AbstractContextManager[Path]:
    return cache_entry(f"named/{hashlib.sha256(ascii((key, value)).encode()).hexdigest()}")
