"""Timing fine-tuning: the steps of the real trainer, and recordings on their way to tokens."""

from __future__ import annotations

import random
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import SaveStrategy

from reward_server.audio import write_wav
from reward_server.corpora import AudioSource, Corpus, Example
from reward_server.diagnostics import tokens_of, typical_step
from reward_server.errors import InputError
from reward_server.families import Prompt, load_encoder
from reward_server.runtime import Hardware, device_name, timed
from reward_server.settings import Settings
from training.data.splits import MAIN_SET
from training.policy.folders import read_policy
from training.policy.policy import Policy
from training.policy.prompt_format import Conditioning, PromptFormat
from training.policy.random_weights import random_policy
from training.policy.tasks import TaskMaker
from training.recipe.schema import FinetuneRecipe
from training.supervised.corpus import in_chunks
from training.supervised.examining import ClipCache, ClipExaminer
from training.supervised.rows import RowTable
from training.supervised.trainer import SupervisedTrainer, supervised_arguments

WARM_UP_STEPS = 2
TIMED_STEPS = 4
CHARACTERS_A_SECOND = 25 / 6
RECORDED_RATE = 24000


def time_finetuning(
    settings: Settings, clips: int, lora_rank: int, minutes: float, *, real_weights: bool
) -> dict[str, Any]:
    """Return every figure by name. `clips` are those of a step, and `minutes` are tokenised."""
    device = Hardware.choose(settings, needs_decoder=True).device
    if real_weights:
        policy = read_policy(settings.model, settings.hub)
        base = Settings(policy.base, hub=settings.hub)
        encoder: Any = load_encoder(base, device) if policy.prompt_format.family.encodes else None
    else:
        policy = random_policy(settings.model, device)
        encoder = policy.prompt_format.family.random_tokenizer(device)
    if not policy.prompt_format.can_finetune:
        raise InputError(f"{policy.prompt_format.family.title} cannot be fine-tuned.")
    report: dict[str, Any] = {
        "device": device_name(device),
        "torch": torch.__version__,
        "clips": clips,
    }
    if encoder is not None:
        report |= _time_tokenising(encoder, minutes, device)
    del encoder

    with _scratch_trainer(policy, clips, lora_rank, device) as trainer:
        trainer.train()
        steps: list[Any] = [row for row in trainer.state.log_history if "loss" in row]
        del steps[:WARM_UP_STEPS]
        tokens = sum(step["step_tokens"] for step in steps)
        passes = sum(
            timed(device, partial(trainer.backward, trainer.rows_of_step(step["step"] - 1)))
            for step in steps
        )
    return report | {
        "step_tokens": tokens / len(steps),
        "seconds": statistics.fmean(step["seconds"] for step in steps),
        "tokens_a_second": tokens / sum(step["seconds"] for step in steps),
        "passes_tokens_a_second": tokens / passes,
        **{name: steps[-1][name] for name in ("loss", "peak_gib") if name in steps[-1]},
    }


def random_rows(
    prompt_format: PromptFormat, count: int
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Make rows of 3 to 10 s of random codes, with real sentences that take about that long."""
    rng, family = random.Random(0), prompt_format.family
    sentences = [example.text for example in Corpus("mini:train")]
    vocabulary, frame = family.vocabulary, family.vocabulary.frame
    voice = None
    if vocabulary.voice_codes:
        nothing = torch.zeros(0)
        voice = Prompt(nothing, nothing, torch.arange(vocabulary.voice_length))
    elif vocabulary.codebooks:
        voice = Prompt(torch.zeros(0), torch.zeros(0), torch.ones(1))
    for group in typical_step(count, seed=0):
        length = tokens_of(family, group.rollout_tokens[0]) // frame * frame
        characters = round(length / family.tokens_a_second * CHARACTERS_A_SECOND)
        text = "".join(rng.sample(sentences, characters))[:characters]
        size = vocabulary.codes_a_place
        codes: list[Any] = [place % frame * size + rng.randrange(size) for place in range(length)]
        if vocabulary.codebooks:
            codes = [rng.choices(range(size), k=vocabulary.codebooks) for _ in codes]
        prompt = prompt_format.prompt_ids(text, Conditioning(voice))
        yield MAIN_SET, prompt, prompt_format.completion_ids(codes)


@contextmanager
def _scratch_trainer(
    policy: Policy, clips: int, lora_rank: int, device: torch.device
) -> Iterator[SupervisedTrainer]:
    steps = WARM_UP_STEPS + TIMED_STEPS
    settings: dict[str, Any] = {
        "device": "cpu" if device.type == "cpu" else "auto",
        "sft": {"steps": steps, "clips_per_step": clips, "lora_rank": lora_rank},
    }
    recipe = FinetuneRecipe(**settings)
    with tempfile.TemporaryDirectory(prefix="speech-grpo-") as name:
        folder = Path(name)
        policy.model.cpu()  # The trainer loads a copy of its own.
        policy.save(folder / "policy")
        RowTable.write(folder / "rows", random_rows(policy.prompt_format, steps * clips))
        arguments = supervised_arguments(recipe, folder / "checkpoints")
        arguments.save_strategy = SaveStrategy.NO
        with closing(RowTable(folder / "rows")) as table:
            task_of = TaskMaker(policy.prompt_format)
            yield SupervisedTrainer(recipe, arguments, folder / "policy", task_of, table)


def _time_tokenising(encoder: Any, minutes: float, device: torch.device) -> dict[str, float]:
    """This counts hashing, reading and resampling WAV files, and writing the cache."""
    rng, seconds = np.random.default_rng(0), 0.0
    examples: list[Example] = []
    with tempfile.TemporaryDirectory(prefix="speech-grpo-") as folder:
        while seconds < 60 * minutes or len(examples) < 2:
            samples = rng.random(round(rng.uniform(3, 10) * RECORDED_RATE), np.float32) - 0.5
            path = Path(folder, f"{len(examples)}.wav")
            write_wav(path, samples, RECORDED_RATE)
            seconds += len(samples) / RECORDED_RATE if examples else 0
            examples.append(Example("你好。", audio=AudioSource(str(path))))
        with ClipCache.opened(Path(folder, "cache")) as cache:
            examine = ClipExaminer(encoder, None, cache, token_pattern="^$")
            examine(examples[:1])  # This loads the network, and tests it.
            took = timed(device, lambda: list(map(examine, in_chunks(examples[1:]))))
    return {"audio_minutes": seconds / 60, "seconds_an_hour": took * 3600 / seconds}
