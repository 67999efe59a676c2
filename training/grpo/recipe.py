"""A recipe: every setting of a run. The defaults are those of CosyVoice's own recipe."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from reward_server.errors import InputError
from reward_server.files.text import read_text
from reward_server.settings import Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
PACKAGED = Path(__file__).parents[1] / "recipes"
_PATH_KEYS = ("model", "data.train", "data.held_out", "reward.prompts", "reward.asr")
_SCORER_KEYS = {field.name for field in fields(Settings)}

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Data(_Section):
    train: str | None = None
    held_out: str | None = None  # set aside from `train` by default
    held_out_texts: Count = 200


class Reward(_Section):
    """Where rewards come from. Without `url`, the settings after `retries` set up the scorer."""

    url: str | None = None
    mode: Literal["auto", "server", "in-process"] = "auto"
    timeout: Positive = 600
    retries: Annotated[int, Field(ge=0)] = 10
    prompts: str | None = None
    voices: int | None = None
    voice_per: str | None = None
    asr: str | None = None
    reward: str | None = None
    max_tokens: int | None = None
    device: str | None = None
    backend: str | None = None
    flow_steps: int | None = None
    prompt_seconds: float | None = None


class Sampling(_Section):
    temperature: Positive = 0.8
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.95
    top_k: Annotated[int, Field(ge=0)] = 25
    max_tokens: Count = 512


class Grpo(_Section):
    steps: Count = 2500
    texts_per_step: Count = 32
    rollouts_per_text: Annotated[int, Field(ge=2)] = 4
    micro_batch: Count = 16  # rollouts a backward pass
    learning_rate: Positive = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    kl: Annotated[float, Field(ge=0)] = 0.0


class Recipe(_Section):
    version: Literal[1] = 1
    model: str = Settings.model
    hub: str = Settings.hub
    device: Literal["auto", "cpu"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: Data = Data()
    reward: Reward = Reward()
    sampling: Sampling = Sampling()
    grpo: Grpo = Grpo()

    def scorer_options(self) -> dict[str, Any]:
        inherited = self.model_dump(include={"model", "hub", "device", "seed"})
        return inherited | self.reward.model_dump(include=_SCORER_KEYS, exclude_none=True)


def load_recipe(name: str, changes: Sequence[str] = ()) -> Recipe:
    """`changes` are KEY=VALUE. Everything that can be checked without a model is checked here."""
    settings = _read(name)
    for change in changes:
        key, equals, value = change.partition("=")
        if not equals:
            raise InputError(f"--set {change}: write it as KEY=VALUE, such as grpo.steps=20.")
        settings[key.strip()] = value.strip() or None  # the schema converts text to its type
    try:
        recipe = Recipe(**_nested(settings))
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors())
        raise InputError(f"The recipe {name} cannot be used:{problems}") from None
    scorer = Settings(**recipe.scorer_options())
    if recipe.data.train is None:
        raise InputError("The recipe has no texts to train on. Add --set data.train=FILE.")
    if recipe.reward.url is None:
        scorer.prompt_source(setting="--set reward.prompts=")
    return recipe


def _read(name: str) -> dict[str, Any]:
    """Settings by dotted key, over those of the packaged recipe that `base` names."""
    packaged = {path.stem: path for path in sorted(PACKAGED.glob("*.toml"))}
    path = packaged.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"{name!r} is neither a TOML file nor one of: {', '.join(packaged)}.")
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if document.get("version", VERSION) != VERSION:
        raise InputError(
            f"{path} has version {document['version']!r}, but this speech-grpo reads version "
            f"{VERSION}. Upgrade it, or correct the version."
        )
    base = document.pop("base", None)
    if base is not None and base not in tuple(packaged):
        raise InputError(f"{path}: base is {base!r}. Choose one of: {', '.join(packaged)}.")

    settings = {} if base is None else _read(base)
    for section, values in document.items():
        if isinstance(values, dict):
            settings |= {f"{section}.{key}": value for key, value in values.items()}
        else:
            settings[section] = values
    for key in _PATH_KEYS:  # a path is relative to its recipe, if it exists there
        value = settings.get(key)
        if isinstance(value, str) and value not in packaged and (path.parent / value).exists():
            settings[key] = str(path.parent / value)
    return settings


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if dot != "." * isinstance(document.setdefault(section, {} if dot else value), dict):
            raise InputError(f"{section} cannot be both a value and a section. Look at {key}.")
        if dot:
            document[section][name] = value
    return document


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return f"{key} is {problem['input']!r}. {problem['msg']}."
    owner: Any = Recipe
    for section in problem["loc"][:-1]:
        owner = owner.model_fields[section].annotation
    return f"There is no setting {key}. Beside it are: {', '.join(owner.model_fields)}."
