"""Trials of the training loop, which keep nothing. `check_loop` is that of `speech-grpo check`."""

from __future__ import annotations

import itertools
import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import SaveStrategy

from reward_server.corpora import Corpus, Example
from reward_server.errors import InputError, SpeechGrpoError
from reward_server.families import model_family
from reward_server.records import Rollout, Scoring
from reward_server.scoring import Scorer
from reward_server.settings import Settings, family_file
from training.generation.architecture import why_not_fast
from training.grpo.trainer import SpeechTrainer, trainer_config
from training.policy.lengths import spoken_length
from training.policy.policy import Policy
from training.policy.prompt_format import PromptFormat
from training.policy.sampler_choice import SamplerChoice
from training.policy.tasks import TaskMaker
from training.recipe.judge import check_is_no_copy, checked_judge, naming_the_key, reward_families
from training.recipe.schema import NO_JUDGE, Recipe, load_recipe
from training.synthesis.manifest import peak_mebibytes

SENTENCES = 8
ERROR_RATE_LIMIT = 0.3
TRUNCATED_LIMIT = 0.25  # of the sentences
# Speech takes 0.22 to 0.3 s a character. These leave room for a short sentence's silences.
SECONDS_A_CHARACTER = (0.1, 0.6)
ENGLISH_SENTENCES = (
    "The kettle is still warm from this morning.",
    "Please leave the parcel beside the green door.",
    "She walked to the station before it got dark.",
    "How many people are coming to dinner tonight?",
    "The garden looks much better after the rain.",
    "I could not find my glasses anywhere.",
    "We should take the earlier train on Monday.",
    "His brother teaches music at a small school.",
)


@contextmanager
def scratch_trainer(
    recipe: Recipe, policy: Policy, task_of: TaskMaker, texts: Sequence[Example], score: Scoring
) -> Iterator[SpeechTrainer]:
    """Yield the trainer that a run of this recipe would have, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="speech-grpo-") as path:
        initial_policy = Path(path, "policy")
        policy.save(initial_policy)
        config = trainer_config(recipe, Path(path, "checkpoints"))
        config.save_strategy = SaveStrategy.NO
        yield SpeechTrainer(recipe, config, initial_policy, task_of, texts, score)


def take_steps(trainer: SpeechTrainer) -> list[dict[str, Any]]:
    """Train to the last step, and return each step's metrics."""
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row]


def trial_judge(name: str, settings: Settings, texts: Sequence[Example]) -> str:
    """Choose and check a judge as a run does. With none, the reward's recogniser is returned."""
    judge = replace(settings, asr=name, reward="default")
    with naming_the_key("--judge"):
        name = checked_judge(judge, partial(reward_families, settings), texts)
        if name == NO_JUDGE:
            return settings.recogniser
        reward = Scorer.from_settings(settings).fingerprint(["recogniser"])
        check_is_no_copy(replace(judge, asr=name), reward)
    return name


def check_loop(
    policy: Policy, settings: Settings, judge: str, texts: Sequence[Example]
) -> list[str]:
    """Print what the policy does, and return what has failed, each with its likely cause.

    `settings` are the scorer's, whose model is the policy's base.
    """
    policy.check_fits(settings.model, settings.hub)
    prompt_format = policy.prompt_format
    recipe = _one_step_recipe(settings, policy, len(texts))
    scorer = Scorer.from_settings(settings)
    task_of = TaskMaker.of(prompt_format, settings, texts, text_frontend=recipe.data.text_frontend)
    with scratch_trainer(recipe, policy, task_of, texts, scorer.score) as trainer:
        sampler = SamplerChoice()
        print(f"\nThe policy speaks. Sampler: {sampler.describe(settings.model, settings.hub)}")
        tasks = [task_of(text) for text in texts]
        print(f"  The first prompt: {_shown_prompt(prompt_format, tasks[0]['prompt'])}")
        try:
            served = trainer.sampler.served_with(sampler.sampling(settings.model, settings.hub))
            completions = trainer.generate(tasks, sampler=served)
        except SpeechGrpoError as error:
            return [f"the policy cannot speak. {error} Its file may be damaged"]
        rollouts = served.rollouts(tasks, completions)
        hearing = scorer
        if judge != settings.recogniser:
            hearing = Scorer.from_settings(replace(settings, asr=judge, reward="default"))
        failures = _check_transcripts(hearing, rollouts)
        del hearing
        failures += _check_endings(settings.model, prompt_format, rollouts, completions)
        return failures + _check_update(trainer)


def trial_sentences(settings: Settings, source: str | None) -> list[Example]:
    """Return the first of the user's texts, or else our own in the model's language."""
    language = model_family(settings.model, settings.hub).language
    if source is None and language == "en":
        return [Example(text, language=language) for text in ENGLISH_SENTENCES]
    if source is None and language != "zh":
        raise InputError(f"The model speaks {language}. Give it some sentences, with --texts.")
    examples = itertools.islice(Corpus(source or "mini:held_out"), SENTENCES)
    own_language = language if family_file(settings.model) else None
    return [Example(each.text, language=each.language or own_language) for each in examples]


def _shown_prompt(prompt_format: PromptFormat, ids: Sequence[int]) -> str:
    """Spell it out, with each run of speech tokens counted."""
    writable = set(() if prompt_format.vocabulary.codebooks else prompt_format.writable)
    parts = []
    for is_speech, run in itertools.groupby(ids, writable.__contains__):
        own = list(run)
        is_long = is_speech and len(own) > 2
        parts.append(f"[{len(own)} codes]" if is_long else prompt_format.tokenizer.decode(own))
    return repr("".join(parts))


def _one_step_recipe(settings: Settings, policy: Policy, texts: int) -> Recipe:
    name = "mini" if settings.model == "mini" else policy.prompt_format.family.name
    if family_file(settings.model):
        name = "llasa"  # It trains LoRA, which leaves room for a large model.
    changes = [
        f"model={settings.model}",
        "data.train=mini:held_out",
        f"reward.prompts={settings.prompt_source()}",
        f"device={'cpu' if settings.device == 'cpu' else 'auto'}",
        "grpo.steps=1",
        f"grpo.texts_per_step={texts}",
    ]
    if why_not_fast(policy.model.config):  # peft refuses some architectures.
        changes.append("grpo.lora_rank=0")
    return load_recipe(name, changes)


def _check_transcripts(judge: Scorer, rollouts: Sequence[Rollout]) -> list[str]:
    scores = judge.score(rollouts)
    for rollout, score in zip(rollouts, scores, strict=True):
        print(f"  {rollout.text}  ->  {score.message or score.transcript}")
    if unscored := [score for score in scores if score.error_rate is None]:
        return [f"the judge could not hear {len(unscored)} sentences. {unscored[0].message}"]
    mean = statistics.fmean(score.error_rate or 0.0 for score in scores)
    name = judge.settings.recogniser
    print(f"  Error rate by {name}: {mean:.3f}; the limit is {ERROR_RATE_LIMIT}.")
    if mean <= ERROR_RATE_LIMIT:
        return []
    return [
        "the policy does not say its texts. If the round trip passed, its weights or its "
        "tokenizer probably do not belong with this decoder"
    ]


def _check_endings(
    model: str,
    prompt_format: PromptFormat,
    rollouts: Sequence[Rollout],
    completions: Sequence[Sequence[int]],
) -> list[str]:
    ended = [row for row, rollout in enumerate(rollouts) if not rollout.truncated]
    stops = Counter(prompt_format.speech_ids(completions[row][-1] for row in ended))
    truncated = len(rollouts) - len(ended)
    listed = ", ".join(f"{id_} ({count} times)" for id_, count in stops.most_common())
    print(f"  Stop ids: {listed or 'none'}. {truncated} sentences reached the token limit.")
    tokens = sum(len(rollout.tokens or ()) for rollout in rollouts)
    tokens_a_character = tokens / sum(spoken_length(rollout.text) for rollout in rollouts)
    low, high = (limit * prompt_format.family.tokens_a_second for limit in SECONDS_A_CHARACTER)
    print(f"  Tokens a character: {tokens_a_character:.1f}; {low:g} to {high:g} is speech.")

    if family_file(model) and not ended:
        stops_listed = " or ".join(prompt_format.vocabulary.stops)
        return [
            f"{stops_listed} is never drawn. Correct tokens.stops or [prompt] in "
            f"{family_file(model)}"
        ]
    if truncated > TRUNCATED_LIMIT * len(rollouts):
        return ["the policy does not stop. Its head may have lost its bias, or its stop rows"]
    if not low <= tokens_a_character <= high:
        return ["the speech is far too short or long. The policy may be of another family or stage"]
    return []


def _check_update(trainer: SpeechTrainer) -> list[str]:
    step: dict[str, Any]
    try:
        (step,) = take_steps(trainer)
    except (SpeechGrpoError, torch.OutOfMemoryError) as error:
        return [f"the update did not run. {error}"]
    device = trainer.args.device
    print(
        f"\nOne update on {device}: reward {step['reward']:.3f}, gradient norm "
        f"{step['grad_norm']:.3g}, {step['seconds']:.1f} s with its start-up."
    )
    if step["no_spread_share"] == 1:
        print("  Every group's rewards were equal, so these sentences had nothing to teach.")
    if peak := peak_mebibytes(device):
        print(f"  Peak memory: {peak / 1024:.1f} GiB.")
    if not math.isfinite(step["grad_norm"]) and not trainer.args.fp16:  # fp16 skips such a step.
        return ["the gradient is not a number. The weights may overflow half precision"]
    return []
