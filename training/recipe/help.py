"""The recipe's keys as the command line explains them, all from the schema."""

from __future__ import annotations

import json
import textwrap
from typing import Any, Literal, get_args, get_origin

from reward_server.files import nearest_keys, setting_keys
from reward_server.settings import Settings, setting_specs
from training.recipe.schema import SCORER_KEYS, FinetuneRecipe, Recipe

_WIDTH = 100
_MEANING_COLUMN = 36


def describe_keys(is_supervised: bool) -> str:
    """List every key that the command uses, with its default and its meaning."""
    lines = ["keys of a recipe and of --set, with their defaults (a packaged recipe has its own):"]
    for key in _keys(is_supervised):
        default, meaning = _default_and_meaning(key)
        setting = f"  {key}" if default in (None, {}) else f"  {key} = {json.dumps(default)}"
        lines += textwrap.wrap(
            meaning,
            _WIDTH,
            initial_indent=f"{setting} ".ljust(_MEANING_COLUMN),
            subsequent_indent=" " * _MEANING_COLUMN,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def advise_on_flag(flag: str, is_supervised: bool) -> str:
    """Say how to give the key that an unknown flag resembles, such as `--steps`."""
    keys = _keys(is_supervised)
    settings = [f"--set {key}=VALUE" for key in nearest_keys(flag.lstrip("-"), keys)]
    return f"Try {' or '.join(settings)}." if settings else ""


def _keys(is_supervised: bool) -> list[str]:
    kind = FinetuneRecipe if is_supervised else Recipe
    return list(filter(kind.uses, setting_keys(Recipe)))


def _default_and_meaning(key: str) -> tuple[Any, str]:
    *sections, name = key.split(".")
    schema: Any = Recipe
    for section in sections:
        schema = schema.model_fields[section].annotation
    field = schema.model_fields[name]
    default, choices = field.default, None
    if get_origin(field.annotation) is Literal:
        choices = get_args(field.annotation)
    elif key == "hub" or (sections == ["reward"] and name in SCORER_KEYS):
        default, choices = getattr(Settings, name), setting_specs(Settings)[name].choices
    # The scorer's settings name one another as flags.
    meaning = field.description.replace("--prompts", "reward.prompts")
    if choices and len(choices) > 1:
        meaning += f" ({', '.join(choices)})"
    return default, meaning
