"""What can be found wrong with a recipe before anything large is downloaded or loaded."""

from __future__ import annotations

import importlib
import logging
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from reward_server.client import RewardClient
from reward_server.corpora import Example
from reward_server.errors import InputError, explain_missing
from reward_server.families import (
    check_model,
    codec_identity,
    model_family,
)
from reward_server.files import SCORING_CODE, dotted
from reward_server.rewards import load_reward
from reward_server.scoring import Scorer, check_against_server, check_scorer_inputs
from reward_server.settings import AUTO, Settings, family_file
from reward_server.text import explain_unknown_tag, listed_tags, tags_in
from training.policy.lengths import spoken_length
from training.policy.origin import Origin
from training.recipe.schema import Recipe, process_count

if TYPE_CHECKING:
    from training.policy.prompt_format import PromptFormat

logger = logging.getLogger(__name__)

_CONNECT_RETRIES = 3

# The clipping limits that each of these losses lacks.
_UNUSED_CLIPS = {"cispo": ("epsilon", "delta"), "sapo": ("epsilon", "epsilon_high", "delta")}


class _IdleKey(NamedTuple):
    """A key that does nothing, and the key whose value is the reason."""

    key: str
    cause: str
    sentence: str  # which follows the key


def check_keys_are_used(
    recipe: Recipe, file_keys: Collection[str], set_keys: Collection[str], resumed: Recipe | None
) -> None:
    """Refuse a key with no effect if `--set` gave it, and warn of one in the user's own file.

    A file serves many commands, whose `--set` may overrule it. A run that is `resumed` may keep
    the values that it had.
    """
    values, defaults = dotted(recipe.model_dump()), dotted(Recipe().model_dump())
    earlier = dotted(resumed.model_dump()) if resumed else defaults
    for key in set_keys:
        if not recipe.uses(key):
            own = f"{recipe.section}.{key.rpartition('.')[2]}"
            advice = f"Give {own} instead." if own in values else "Leave it out."
            raise InputError(f"{key} has no effect in `{recipe.command}`. {advice}")
    for key, cause, sentence in _idle_keys(recipe):
        if values[key] == defaults[key] or not recipe.uses(key):
            continue
        if key in set_keys and values[key] != earlier[key]:
            raise InputError(f"{key} {sentence}. Leave it out, or change {cause}.")
        if key in set_keys or key in file_keys:
            logger.warning("%s %s.", key, sentence)


def _idle_keys(recipe: Recipe) -> Iterator[_IdleKey]:
    yield from _idle_reward_keys(recipe)
    yield from _idle_trl_keys(recipe)
    if not (recipe.data.train and recipe.data.mix):
        cause = "data.mix" if recipe.data.train else "data.train"
        yield _IdleKey("data.weight", cause, "has no effect without both data.train and data.mix")

    sampling = recipe.sampling
    if sampling.vllm:
        engine = "sampling.vllm_url" if sampling.vllm_url else "sampling.vllm"
        yield _IdleKey("sampling.transformers", engine, f"has no effect with {engine}")
    else:
        sentence = "has no effect while sampling.vllm is false"
        yield _IdleKey("sampling.vllm_url", "sampling.vllm", sentence)

    if recipe.stepping.warmup_steps >= recipe.stepping.steps:
        own = recipe.section
        sentence = f"is not below {own}.steps, so the run never reaches {own}.learning_rate"
        yield _IdleKey(f"{own}.warmup_steps", f"{own}.steps", sentence)
    has_own_share = recipe.sft.interleave not in (0, Recipe().sft.interleave)
    if has_own_share and not prompt_format_of(recipe).can_interleave:
        yield _IdleKey(
            "sft.interleave", "model", "has no effect, since only CosyVoice has such rows"
        )


def _idle_trl_keys(recipe: Recipe) -> Iterator[_IdleKey]:
    grpo, trl = recipe.grpo, recipe.trl
    if trl.loss_type == "cispo" and (trl.epsilon_high or 0) <= 1:
        sentence = "is the highest ratio itself under cispo, so it must be above 1, such as 5"
        yield _IdleKey("trl.epsilon_high", "trl.loss_type", sentence)
    for name in _UNUSED_CLIPS.get(str(trl.loss_type), ()):
        yield _IdleKey(f"trl.{name}", "trl.loss_type", f"is no part of the loss {trl.loss_type}")
    if grpo.updates_per_batch == 1:
        sentence = "has no effect while grpo.updates_per_batch is 1, since every ratio is 1"
        for name in ("epsilon", "epsilon_high", "delta"):
            yield _IdleKey(f"trl.{name}", "grpo.updates_per_batch", sentence)
    if trl.loss_type != "sapo":
        for name in ("sapo_temperature_pos", "sapo_temperature_neg"):
            sentence = "has no effect unless trl.loss_type is sapo"
            yield _IdleKey(f"trl.{name}", "trl.loss_type", sentence)
    if grpo.combine == "normalised":
        sentence = "has no effect while grpo.combine is normalised"
        yield _IdleKey("trl.scale_rewards", "grpo.combine", sentence)
    if not recipe.sampling.vllm or recipe.sampling.vllm_url:
        cause = "sampling.vllm_url" if recipe.sampling.vllm else "sampling.vllm"
        yield _IdleKey("trl.vllm_gpu_memory_utilization", cause, "needs vLLM on the trainer's GPUs")
    if not trl.report_to:
        for name in ("run_name", "project"):
            yield _IdleKey(f"trl.{name}", "trl.report_to", "has no effect without trl.report_to")


def _idle_reward_keys(recipe: Recipe) -> Iterator[_IdleKey]:
    reward = recipe.reward
    if reward.url is not None:
        if reward.mode == "in-process":
            yield _IdleKey("reward.mode", "reward.url", "has no effect with reward.url")
        sentence = "has no effect with reward.url, whose server chooses its own hardware"
        for name in ("device", "backend"):
            yield _IdleKey(f"reward.{name}", "reward.url", sentence)
    elif reward.source == "in-process":
        sentence = "has no effect, since rewards are computed in this process"
        for name in ("timeout", "patience"):
            yield _IdleKey(f"reward.{name}", "reward.mode", sentence)
    if reward.has_bank:
        sentence = "has no effect on a voice bank, which is read whole"
        yield _IdleKey("reward.voices", "reward.prompts", sentence)
    if reward.voice_per == "rollout" and prompts_carry_voices(recipe):
        cause = "data.zero_shot" if recipe.data.zero_shot else "model"
        sentence = "draws no voice, since each text's prompt has its own"
        yield _IdleKey("reward.voice_per", cause, sentence)


def check_names(recipe: Recipe, *, is_resumed: bool) -> None:
    """Check the models and packages that the recipe names, which takes no time."""
    check_model(recipe.model)
    if recipe.policy and not is_resumed:  # A resumed run has its own copy.
        origin = Origin.of(recipe.policy)
        origin.check_finished()
        if origin.form == "released":
            check_model(recipe.policy)
    check_scorer_inputs(Settings(**recipe.scorer_options()))
    _check_frame_keys(recipe)
    if recipe.sampling.vllm and recipe.uses("sampling.vllm"):
        with explain_missing("vllm"):
            importlib.import_module("vllm")
    if recipe.trl.report_to:
        _check_trackers(recipe.trl.report_to)


def _check_frame_keys(recipe: Recipe) -> None:
    """Some keys are only for a policy whose tokens are frames, and some only for any other."""
    sampling = recipe.sampling
    for_frames = {
        "grpo.codebooks": recipe.grpo.codebooks == "all",
        "data.layout": recipe.data.layout,
    }
    for_others = {"sampling.vllm": sampling.vllm, "sampling.transformers": sampling.transformers}
    if any((for_frames | for_others).values()):
        family = model_family(recipe.model, recipe.hub)
        for key, is_set in (for_others if family.vocabulary.codebooks else for_frames).items():
            if is_set and recipe.uses(key):
                raise InputError(f"{key} cannot be used with {family.title}. Leave it out.")


def check_setup(recipe: Recipe, examples: Sequence[Example], *, is_resumed: bool = False) -> None:
    """Check the recipe's family, its reward or server, its voices, and the devices."""
    from reward_server.diagnostics import candidate_shortcuts
    from reward_server.runtime import usable_devices

    usable_devices(Settings(recipe.model, device=recipe.device), needs_decoder=True)
    if recipe.data.create_voices and not prompt_format_of(recipe).makes_voices:
        raise InputError("data.create_voices is set, but only Spark-TTS can make up a voice.")
    if recipe.reward.shortcuts == AUTO:
        candidate_shortcuts(recipe.model, recipe.hub)  # This raises if the model has none.
    if recipe.reward.source == "url":
        _check_server(recipe)
    else:
        _check_own_scorer(recipe)
    _check_own_tokens(recipe, examples)
    _check_tags(recipe, examples, is_resumed)
    _check_lengths(recipe, examples, is_resumed)


def check_finetuning_setup(recipe: Recipe) -> None:
    """Check the recipe's family, its reward and the devices."""
    from reward_server.runtime import usable_devices

    usable_devices(Settings(recipe.model, device=recipe.device), needs_decoder=True)
    family = model_family(recipe.model, recipe.hub)
    if not family.encodes:
        raise InputError(
            f"{family.title} cannot turn recordings into tokens. Give its codec a method "
            "encode(clips)."
        )
    if not prompt_format_of(recipe).can_finetune:
        reason = "it has no prompt.plain" if family_file(recipe.model) else "it has no such layout"
        if family.vocabulary.codebooks:
            reason = "only its Base models can be told a new speaker"
        raise InputError(f"{family.title} cannot be fine-tuned on recordings here: {reason}.")
    _ = Scorer(**recipe.scorer_options()).hardware  # This loads the custom terms.


def prompts_carry_voices(recipe: Recipe) -> bool:
    """Tell whether the policy's prompts, and not just the decoder, use `reward.prompts`."""
    if recipe.data.create_voices:
        return False
    return recipe.data.zero_shot or _needs_voice(recipe)


def connect(recipe: Recipe) -> RewardClient:
    """Return a client for asking the server at `reward.url` about itself."""
    return RewardClient(recipe.reward.url, timeout=recipe.reward.timeout, retries=_CONNECT_RETRIES)


def _check_trackers(names: list[str]) -> None:
    from transformers.integrations import get_available_reporting_integrations
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    for name in names:
        if name == "tensorboard":
            raise InputError("trl.report_to needs no tensorboard, which every run writes.")
        if name not in INTEGRATION_TO_CALLBACK:
            known = ", ".join(other for other in INTEGRATION_TO_CALLBACK if other != "tensorboard")
            raise InputError(f"trl.report_to has {name!r}. Choose among: {known}.")
        if name not in get_available_reporting_integrations():
            raise InputError(f"trl.report_to has {name}, which is not installed. Install it.")


def _needs_voice(recipe: Recipe) -> bool:
    """Tell whether the family's prompts always carry a voice, or a style to make one up in."""
    return prompt_format_of(recipe).needs_voice


def prompt_format_of(recipe: Recipe) -> type[PromptFormat]:
    from training.policy.folders import policy_class

    return policy_class(recipe.model, recipe.hub).format_class


def _check_own_tokens(recipe: Recipe, examples: Sequence[Example]) -> None:
    """Texts with a built-in family's tokens have been dropped, but a family file has others."""
    pattern = re.compile(model_family(recipe.model, recipe.hub).token_pattern)
    for example in examples:
        if token := pattern.search(example.text):
            raise InputError(f"{example.place}: remove {token[0]}, which steers the policy.")


def _check_tags(recipe: Recipe, examples: Sequence[Example], is_resumed: bool) -> None:
    """A text with an unknown tag gets no reward, which is better found before the first step."""
    if recipe.reward.source == "url":
        reward = connect(recipe).fingerprint().parts["reward file"]
    else:
        reward = load_reward(Settings(**recipe.scorer_options()).reward).deciding_settings()
    if reward["compare.reading"] != "spoken":
        return
    known = listed_tags(
        [*model_family(recipe.model, recipe.hub).tags, *reward.get("compare.silent_tags", ())]
    )
    unknown = [(tags[0], each) for each in examples if (tags := tags_in(each.text, known)[1])]
    if unknown:
        tag, example = unknown[0]
        message = (
            f"{len(unknown)} of the texts can get no reward. The first is at {example.place}: "
            f"{explain_unknown_tag(tag)}"
        )
        if not is_resumed:
            raise InputError(message)
        logger.warning("%s", message)


def _check_lengths(recipe: Recipe, examples: Sequence[Example], is_resumed: bool) -> None:
    """To cut off slow speech is to reward haste, so only the user may set a limit that does."""
    given = {
        "sampling.max_tokens": recipe.sampling.max_tokens,
        "reward.max_tokens": recipe.reward.max_tokens,
    }
    limits = given | {"reward.max_tokens": _scored_tokens(recipe)}
    limit, key = min((limit, key) for key, limit in limits.items() if limit)
    seconds = Settings(recipe.model).preset.slowest_seconds_a_character
    rate = model_family(recipe.model, recipe.hub).tokens_a_second * seconds
    lengths = [spoken_length(example.text) for example in examples]
    if too_long := sum(length * rate > limit for length in lengths):
        message = (
            f"{too_long} texts may need more than the {limit} tokens of {key}, at {rate:g} a "
            "character. Their rollouts would be cut off, which rewards haste. Set "
            f"{key}={math.ceil(max(lengths) * rate)} or data.max_characters={int(limit // rate)}."
        )
        if given[key] is None and not is_resumed:
            raise InputError(message)
        logger.warning("%s", message)


def _scored_tokens(recipe: Recipe) -> int:
    """Return the length beyond which the reward gives a rollout 0."""
    if recipe.reward.source == "url":
        return connect(recipe).fingerprint().parts["max_tokens"]
    return Settings(**recipe.scorer_options()).max_tokens


def _check_own_scorer(recipe: Recipe) -> None:
    if recipe.reward.source == "own server":
        if int(os.environ.get("LOCAL_WORLD_SIZE", process_count())) < process_count():
            raise InputError("Training on several machines needs reward.url.")
        with explain_missing("server"):
            importlib.import_module("pytriton")
    scorer = Scorer(**recipe.scorer_options())  # This loads the custom terms.
    _ = scorer.hardware
    scorer.fingerprint(["voices"])  # This reads the clips, and needs no model.


def _check_server(recipe: Recipe) -> None:
    """The server must have the decoder of the recipe's model, and each scorer key that is set."""
    client = connect(recipe)
    served = client.fingerprint()
    if SCORING_CODE not in served.parts:  # Its `timed_units` have no start and end either.
        raise InputError(
            f"The server at {client.url} is of an older release than this trainer. Upgrade it, "
            "and start it again."
        )
    served_codec = client.codec()
    needed_codec = codec_identity(recipe.model, recipe.hub)
    if served_codec != needed_codec:
        raise InputError(
            f"The server at {client.url} speaks with {served_codec}, but {recipe.model} is "
            f"{needed_codec}. Start it with --model {recipe.model}."
        )
    # `check_keys_are_used` speaks for the hardware, which is not part of a reward.
    given = recipe.reward.scorer_keys()
    for name in ("device", "backend"):
        given.pop(name, None)
    if prompts_carry_voices(recipe):
        given["prompts"] = Settings(**recipe.scorer_options()).prompt_source(
            "--set reward.prompts="
        )
    given["hub"] = recipe.hub
    check_against_server(given, served, client.url, lambda name: f"reward.{name}")
