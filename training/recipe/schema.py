"""A recipe: every setting of a run. The defaults are those of CosyVoice's own recipe."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, create_model

from reward_server.asr import recognisers_within
from reward_server.corpora import FORMATS
from reward_server.errors import InputError
from reward_server.files import Section, dotted, read_settings, read_toml, validated
from reward_server.rewards import PRESETS, load_reward
from reward_server.settings import AUTO, MINI_VOICES, Settings, family_file, setting_specs
from training.policy.lengths import DEFAULT_MAX_CHARACTERS
from training.policy.sampling import MAX_TEMPERATURE, Sampling
from training.recipe.trl_settings import TrlSection

RECIPE_VERSION = 1
NO_JUDGE = "none"
PACKAGED_RECIPES = Path(__file__).parent / "packaged"
_PATH_KEYS = (
    "model",
    "policy",
    "data.train",
    "data.held_out",
    "reward.prompts",
    "reward.reward",
    "reward.shortcuts",
)
_RECOGNISER_KEYS = ("reward.asr", "reward.judge")
_SETTING_SPECS = setting_specs(Settings)
# The scorer's settings are keys of `[reward]`, except those that the whole run shares.
SCORER_KEYS = {
    name: spec for name, spec in _SETTING_SPECS.items() if name not in ("model", "hub", "seed")
}

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]


def _key(default: Any, meaning: str) -> Any:
    """Declare a key of the recipe. `speech-grpo train --help` shows its default and meaning."""
    return Field(default, description=meaning)


Format = Literal[FORMATS]  # type: ignore[valid-type]
# A column's name, or a field's number.
Column = Annotated[str, BeforeValidator(lambda given: str(given) if type(given) is int else given)]


class NamedSet(Section):
    """`[data.held_out_sets.NAME]`: a corpus, and how to read it if not as `[data]` says."""

    source: str
    format: Format | None = None
    text_column: Column | None = None
    language: str | None = None


class MixedSet(NamedSet):
    """`[data.mix.NAME]`: a further corpus to train on."""

    weight: Positive = 1.0


class DataSection(Section):
    """`[data]`: the texts, and what the policy is told along with each."""

    train: str | None = _key(None, "the texts: any corpus, or the folder that `prepare` writes")
    format: Format | None = _key(None, "their form, if it cannot be told from the file")
    text_column: Column | None = _key(None, "the column that holds them, or its number from 1")
    audio_column: Column | None = _key(None, "likewise that of the recordings, for `finetune`")
    language: str | None = _key(None, "of the rows that name none, such as zh or en")
    mix: dict[str, MixedSet] = _key(
        {}, "further sets to train on, as data.mix.NAME.source and data.mix.NAME.weight"
    )
    weight: Positive = _key(1.0, "the weight of data.train; sets share each step by weight")
    held_out: str | None = _key(None, "texts to measure on; if there are none, some are set aside")
    held_out_sets: dict[str, NamedSet] = _key(
        {}, "further sets to measure on, as data.held_out_sets.NAME.source"
    )
    held_out_texts: Count = _key(200, "use at most this many texts of each held-out set")
    max_characters: Count = _key(DEFAULT_MAX_CHARACTERS, "longer texts are dropped")
    text_frontend: bool = _key(True, "spell out figures and end sentences, as when served")
    zero_shot: bool = _key(False, "continue a prompt's speech, as in voice cloning")
    create_voices: bool = _key(False, "let Spark-TTS make up voices, in place of cloning them")
    layout: Literal["whole", "streaming"] | None = _key(
        None, "whether Qwen3-TTS reads its whole text first; unset, as the policy is served"
    )

    def sources(self) -> list[str]:
        named = [each.source for each in (*self.mix.values(), *self.held_out_sets.values())]
        return [source for source in (self.train, self.held_out, *named) if source]


_SCORER_FIELDS: dict[str, Any] = {
    name: (spec.kind | None, _key(None, spec.help)) for name, spec in SCORER_KEYS.items()
}
_ScorerSection: Any = create_model("ScorerSection", __base__=Section, **_SCORER_FIELDS)


class RewardSection(_ScorerSection):
    """`[reward]`: where rewards come from.

    It inherits a key for each of the scorer's settings. Without `url`, those set up the run's
    own scorer. With it, they are checked against the server.
    """

    judge: Annotated[str, BeforeValidator(lambda name: name or NO_JUDGE)] = _key(
        AUTO,
        "another recogniser, as reward.asr names one, that judges the held-out texts; or none. "
        "auto chooses one from another family, except for mini",
    )
    url: str | None = _key(None, "use the reward server that is running at this address")
    mode: Literal["auto", "server", "in-process"] = _key(
        "auto",
        "how rewards are computed without a url; auto is server if PyTriton is installed, unless "
        "they share a GPU of up to 32 GB with training",
    )
    timeout: Positive = _key(600, "seconds that a server may take over one step's rewards")
    patience: Annotated[float, Field(ge=0)] = _key(1800, "seconds to wait out a server's outage")

    def scorer_keys(self) -> dict[str, Any]:
        """Return the scorer's settings that are given. The trainer itself tunes the shortcuts."""
        given = self.model_dump(include=set(SCORER_KEYS), exclude_none=True)
        if self.shortcuts == AUTO:
            del given["shortcuts"]
        if self.has_bank:
            given.pop("voices", None)
        return given

    @property
    def has_judge(self) -> bool:
        return self.judge != NO_JUDGE

    @property
    def has_bank(self) -> bool:
        """Whether the prompts are a voice bank, whose voices have been chosen already."""
        return str(self.prompts).endswith(".safetensors")

    @property
    def source(self) -> Literal["url", "own server", "in-process"]:
        if self.url is not None:
            return "url"
        if self.mode == "server" or (self.mode == "auto" and importlib.util.find_spec("pytriton")):
            return "own server"
        return "in-process"


class SamplingSection(Section):
    """`[sampling]`: how rollouts are drawn, and by which engine."""

    temperature: Annotated[float, Field(gt=0, lt=MAX_TEMPERATURE)] = _key(0.8, "divides the logits")
    top_p: Annotated[float, Field(gt=0, le=1)] = _key(
        0.95, "draw from the likeliest tokens that make up this probability"
    )
    top_k: Annotated[int, Field(ge=0)] = _key(25, "draw from this many tokens; 0 is all")
    max_tokens: Count | None = _key(
        None, "a rollout is cut off at this length; unset, at that of its text's slowest reading"
    )
    transformers: bool = _key(False, "use transformers' `generate` in place of our generator")
    vllm: bool = _key(False, "generate with vLLM, on the trainer's GPUs")
    vllm_url: str | None = _key(None, "generate with the vLLM server at this address")

    def for_generator(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k)


class GrpoSection(Section):
    """`[grpo]`: the algorithm, the size of a step, and the optimiser."""

    algorithm: Literal["grpo", "dapo"] = _key(
        "grpo", "dapo replaces the groups whose rewards are all equal"
    )
    credit: Literal["rollout", "syllable"] = _key(
        "rollout",
        "syllable gives each token the advantage of the syllable or word that it sounds in",
    )
    codebooks: Literal["first", "all"] = _key(
        "first", "those of Qwen3-TTS that are trained; all trains its code predictor too"
    )
    combine: Literal["sum", "normalised"] = _key(
        "sum", "normalised puts each term on one scale within its group, and then weighs them"
    )
    updates_per_batch: Count = _key(1, "optimiser steps on each step's rollouts")
    steps: Count = _key(2500, "the step at which the run ends")
    texts_per_step: Count = _key(32, "groups in a step, over all processes")
    rollouts_per_text: Annotated[int, Field(ge=2)] = _key(4, "rollouts in a group")
    micro_batch: Count | None = _key(
        None, "the most rollouts in one pass; unset, as many as fit in memory"
    )
    learning_rate: Positive = _key(1e-6, "the highest rate of the schedule")
    schedule: Literal["constant", "linear", "cosine"] = _key(
        "constant", "linear and cosine take the rate to 0 at the end"
    )
    warmup_steps: Annotated[int, Field(ge=0)] = _key(0, "steps in which the rate rises from 0")
    kl: Annotated[float, Field(ge=0)] = _key(0.0, "the weight of the KL penalty")
    lora_rank: Annotated[int, Field(ge=0)] = _key(0, "above 0, train LoRA on the backbone")
    checkpoint_every: Count = _key(100, "steps between checkpoints, which are also scored")
    keep_checkpoints: Count = _key(1, "how many of the latest are kept, for `train --from`")

    def rollouts_in_each(self, processes: int) -> int:
        """Return one process's share of a step's rollouts."""
        if self.texts_per_step % processes:
            raise InputError(
                f"grpo.texts_per_step must be a multiple of the {processes} processes."
            )
        return self.texts_per_step * self.rollouts_per_text // processes


class SftSection(Section):
    """`[sft]`: supervised fine-tuning on recordings."""

    speaker: Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=50)] | None = _key(
        None, "the name under which the speaker's voice ships with the model"
    )
    screen: bool = _key(True, "set aside the clips that do not say their transcripts")
    steps: Count = _key(1000, "the step at which the run ends")
    clips_per_step: Count = _key(32, "recordings in a step, over all processes")
    micro_batch: Count | None = _key(
        None, "the most recordings in one pass; unset, as many as fit in memory"
    )
    interleave: Annotated[float, Field(ge=0, le=1)] = _key(
        0.5, "the share of CosyVoice's rows whose text and speech take turns, as in streaming"
    )
    learning_rate: Positive = _key(1e-5, "the highest rate of the schedule")
    schedule: Literal["constant", "linear", "cosine"] = _key(
        "constant", "linear and cosine take the rate to 0 at the end"
    )
    warmup_steps: Annotated[int, Field(ge=0)] = _key(0, "steps in which the rate rises from 0")
    lora_rank: Annotated[int, Field(ge=0)] = _key(0, "above 0, train LoRA on the backbone")
    checkpoint_every: Count = _key(100, "steps between checkpoints, among which one is chosen")

    keep_checkpoints: ClassVar[int] = 1


class Recipe(Section):
    """A whole recipe file, as `train` takes it. Its fields are the file's keys and sections."""

    command: ClassVar[str] = "train"
    section: ClassVar[str] = "grpo"  # which says how the command takes its steps
    # A file may serve both commands, each of which has no use for some of its keys.
    unused_keys: ClassVar[str] = r"sft\..*|data\.audio_column"

    version: Literal[1] = _key(1, "of the recipe's format")
    model: str = _key(Settings.model, _SETTING_SPECS["model"].help)
    policy: str | None = _key(None, "start from this policy in place of the model's own")
    export: bool = _key(True, "write export/ at the end")
    hub: str = _key(Settings.hub, _SETTING_SPECS["hub"].help)
    device: Literal["auto", "cpu"] = _key("auto", "where to train; auto takes a GPU")
    seed: Annotated[int, Field(ge=0, lt=2**31)] = _key(0, "for everything that is drawn")
    rollouts_mib: Annotated[float, Field(ge=0)] = _key(256, "the most that kept rollouts may take")
    data: DataSection = DataSection()
    reward: RewardSection = RewardSection()
    sampling: SamplingSection = SamplingSection()
    grpo: GrpoSection = GrpoSection()
    sft: SftSection = SftSection()
    trl: TrlSection = TrlSection()

    @classmethod
    def uses(cls, key: str) -> bool:
        return not re.fullmatch(cls.unused_keys, key)

    @property
    def stepping(self) -> GrpoSection | SftSection:
        return getattr(self, self.section)

    def scorer_options(self) -> dict[str, Any]:
        """Return the arguments of the run's `Scorer`. Keys of `[reward]` override the run's."""
        shared = self.model_dump(include={"model", "hub", "device", "seed"})
        return shared | self.reward.scorer_keys()

    def with_judge(self, judge: str) -> Recipe:
        return self.model_copy(update={"reward": self.reward.model_copy(update={"judge": judge})})


class FinetuneRecipe(Recipe):
    """A recipe as `finetune` takes it."""

    command = "finetune"
    section = "sft"
    unused_keys = (
        r"rollouts_mib|grpo\..*|data\.(max_characters|zero_shot|create_voices)"
        r"|sampling\.(?!max_tokens).*"
        r"|reward\.(?!(asr|judge|reward|max_tokens|device|backend)$).*"
        r"|trl\.(?!adam_|max_grad_norm|weight_decay|report_to|run_name|project).*"
    )

    def scorer_options(self) -> dict[str, Any]:
        """Each held-out text brings its voice, so the bank that a decoder needs is a stand-in."""
        own = self.reward.scorer_keys()
        options = self.model_dump(include={"model", "hub", "device", "seed"})
        options |= {name: value for name, value in own.items() if self.uses(f"reward.{name}")}
        return (
            options if family_file(self.model) else options | {"prompts": MINI_VOICES, "voices": 1}
        )


def load_recipe(
    name: str, changes: Mapping[str, Any] | Sequence[str] = (), kind: type[Recipe] = Recipe
) -> Recipe:
    """Read a recipe, apply `changes`, and check all that needs no model.

    The changes are values by dotted key, or else words of the form KEY=VALUE.
    """
    settings = read_settings(name, PACKAGED_RECIPES, RECIPE_VERSION)
    settings |= paths_within(Path(name).parent, settings)
    changed = dict(changes) if isinstance(changes, Mapping) else parse_changes(changes)
    has_own_texts = not str((settings | changed).get("data.train")).startswith("mini:")
    if has_own_texts and "data.held_out" not in own_keys(name) | changed.keys():
        settings.pop("data.held_out", None)  # A packaged recipe's go with its own training texts.
    return changed_recipe(settings, changed, f"The recipe {name}", kind)


def changed_recipe(
    earlier: Mapping[str, Any], changed: Mapping[str, Any], title: str, kind: type[Recipe] = Recipe
) -> Recipe:
    """Lay values by dotted key over others, and check the recipe that they make."""
    settings = {**earlier, **changed}
    if family_file(str(settings.get("model"))):  # Its texts are served as they are written.
        settings.setdefault("data.text_frontend", False)
    # The address alone asks for vLLM. Given by --set, it also overrides a file's `vllm = false`.
    overrides_file = "sampling.vllm_url" in changed and "sampling.vllm" not in changed
    if settings.get("sampling.vllm_url") and (overrides_file or "sampling.vllm" not in settings):
        settings["sampling.vllm"] = True
    recipe = validated(kind, settings, title)
    _check_complete(recipe)
    return recipe


def own_keys(name: str) -> set[str]:
    """Return the keys that the user's own recipe file sets. A packaged recipe has none."""
    return set() if is_packaged(name) else set(dotted(read_toml(Path(name), RECIPE_VERSION)))


def is_packaged(name: str) -> bool:
    return name in (path.stem for path in PACKAGED_RECIPES.glob("*.toml"))


def by_key(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a program's settings as a file would give them, with each table's keys dotted."""
    if not isinstance(settings, Mapping):
        raise InputError(f'The settings are {settings!r}. Give a dict, as {{"grpo.steps": 20}}.')
    values = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, os.PathLike):
            values[key] = os.fspath(value)
        elif not isinstance(value, Mapping):
            values[key] = value
        elif key == "reward.reward":
            values[key] = Settings(reward=value).reward  # type: ignore[arg-type]
        else:
            values |= by_key(value, f"{key}.")
    return values


def parse_changes(changes: Sequence[str]) -> dict[str, Any]:
    """Return the values of `--set`, by key. The schema converts each to its key's type."""
    values = {}
    for change in changes:
        key, equals, value = change.partition("=")
        if not equals:
            raise InputError(f"--set {change}: write it as KEY=VALUE, such as grpo.steps=20.")
        values[key.strip()] = value.strip() or None  # An empty value unsets the key.
    return values


def is_set_source(key: str) -> bool:
    return key.startswith("data.") and key.endswith(".source")


def process_count() -> int:
    """Return how many processes the launcher has started for the run."""
    return int(os.environ.get("WORLD_SIZE", 1))


def paths_within(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Resolve the paths that exist relative to the recipe's folder.

    The name of a packaged recipe or reward stays a name, even if a file there has it too.
    """
    packaged = [*PACKAGED_RECIPES.glob("*.toml"), *PRESETS.glob("*.toml")]
    packaged_names = {path.stem for path in packaged} | {AUTO}
    paths = {}
    for key in (*_PATH_KEYS, *filter(is_set_source, settings)):
        value = settings.get(key)
        if isinstance(value, str) and value not in packaged_names and (folder / value).exists():
            paths[key] = str(folder / value)
    for key in _RECOGNISER_KEYS:
        if isinstance(value := settings.get(key), str) and value not in ("", AUTO, NO_JUDGE):
            paths[key] = recognisers_within(folder, value)
    return paths


def _check_complete(recipe: Recipe) -> None:
    """Raise for what the schema cannot see: a key that is missing or conflicts, or a bad reward."""
    scorer_settings = Settings(**recipe.scorer_options())
    replace(scorer_settings, shortcuts=recipe.reward.shortcuts)  # Auto goes with no other shortcut.
    if isinstance(recipe, FinetuneRecipe):
        _check_can_finetune(recipe)
    if recipe.data.train is None and not recipe.data.mix:
        raise InputError("The recipe has no texts to train on. Add --set data.train=FILE.")
    if "train" in recipe.data.mix or "held_out" in recipe.data.held_out_sets:
        raise InputError("The names train and held_out are taken by data.train and data.held_out.")
    if recipe.data.zero_shot and recipe.data.create_voices:
        raise InputError("data.zero_shot and data.create_voices exclude each other.")
    has_own_scorer = recipe.reward.url is None
    if has_own_scorer or recipe.data.zero_shot:
        scorer_settings.prompt_source(setting="--set reward.prompts=")
    if has_own_scorer:
        load_reward(scorer_settings.reward)


def _check_can_finetune(recipe: Recipe) -> None:
    if (recipe.data.train or "mini:").startswith("mini:"):
        raise InputError("The recipe has no recordings to train on. Add --set data.train=CORPUS.")
    if "held_out" in recipe.data.mix:
        raise InputError("The name held_out is taken by data.held_out.")
    if recipe.reward.url:
        raise InputError("Fine-tuning hears speech in its own process, so unset reward.url.")
    if recipe.sft.clips_per_step % process_count():
        raise InputError(
            f"sft.clips_per_step must be a multiple of the {process_count()} processes."
        )
