"""Timing whole GRPO steps: the real trainer and scorer on one device, as a run has them."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from reward_server.corpora import Corpus, Example
from reward_server.diagnostics import WarmScorer, tokens_of, typical_step
from reward_server.errors import InputError
from reward_server.records import Rollout, Score
from reward_server.runtime import device_name, timed
from reward_server.settings import Settings
from reward_server.voices import Voice
from training.grpo.trainer import SpeechTrainer
from training.policy.folders import policy_base, read_policy
from training.policy.policy import Policy
from training.policy.random_weights import random_policy
from training.policy.tasks import TaskMaker
from training.recipe.schema import Recipe
from training.runs.ragged import LIMIT_SECONDS, TIED_SHARE, RaggedSampler
from training.runs.trial import scratch_trainer, take_steps
from training.update.parity import gradient_errors

GROUP_SIZE = 4
WARM_UP_STEPS = 2  # The first compiles kernels, and the second is the first with Adam's state.
TIMED_STEPS = 4
CHECKED_ROLLOUTS = 4
CHARACTERS_A_SECOND = 25 / 6
_TIMES = ("seconds", "generate_seconds", "reward_seconds", "update_seconds")


@dataclass(frozen=True)
class StepPlan:
    """The size of a step, and what it may use."""

    rollouts: int
    tokens: int  # in each rollout. Real weights may stop sooner.
    ragged: bool = False  # in place of `tokens`: uneven lengths, and groups whose rewards tie
    lora_rank: int = 0
    memory_gib: int | None = None
    credit: str = "rollout"
    updates_per_batch: int = 1


class StepBenchmark:
    """The measurements of `speech-grpo bench --step`. `real_weights` is as for `WarmScorer`."""

    def __init__(self, settings: Settings, plan: StepPlan, real_weights: bool) -> None:
        self._plan = plan
        self._real_weights = real_weights
        self._rng = random.Random(0)
        base = policy_base(settings.model) if real_weights else settings.model
        voices = typical_step(Settings.voices, seed=0)
        step_groups = plan.rollouts // GROUP_SIZE
        self._warm = WarmScorer(replace(settings, model=base), voices, real_weights, step_groups)
        self._device = self._warm.device
        if plan.memory_gib is not None:
            self._cap_memory(plan.memory_gib)
        self._policy: Policy
        if real_weights:
            self._policy = read_policy(settings.model, settings.hub)
        else:
            self._policy = random_policy(base, self._device)
            self._policy.model.cpu()  # The trainer loads a copy of its own.
        self._rate = self._policy.prompt_format.family.tokens_a_second

    def run(self) -> dict[str, Any]:
        """Return every figure by name. A time is the median of the steps after the warm-up."""
        prompt_format = self._policy.prompt_format
        voices: Sequence[Voice] = (
            self._warm.rollouts.bank.voices if prompt_format.needs_voice else ()
        )
        task_of = TaskMaker(prompt_format, voices=voices)
        lengths = self._random_texts()
        texts = list(map(Example, lengths))
        with scratch_trainer(self._recipe(), self._policy, task_of, texts, self._score) as trainer:
            if self._plan.ragged or not self._real_weights:  # A random policy may stop at once.
                generator = trainer.sampler.generator
                trainer.sampler = RaggedSampler(generator, prompt_format, lengths=lengths)
            steps = take_steps(trainer)[WARM_UP_STEPS:]
            report = {
                "device": device_name(self._device),
                "torch": torch.__version__,
                "rollouts": self._plan.rollouts,
                "ragged": self._plan.ragged,
                "tied_share": statistics.fmean(step["no_spread_share"] for step in steps),
                "tokens": statistics.fmean(step["tokens"] for step in steps),
                "shortcuts": self._warm.scorer.settings.given_shortcuts.taken(),
                "backend": self._warm.token2wav.runner.backend,
                **{name: statistics.median(step[name] for step in steps) for name in _TIMES},
                "each_step": [step["seconds"] for step in steps],
                **self._peak_memory(),
            }
            return report | self._time_checkpoint(trainer) | self._gradient_errors(trainer, texts)

    def _recipe(self) -> Recipe:
        limit = round(LIMIT_SECONDS * self._rate) if self._plan.ragged else self._plan.tokens
        settings: dict[str, Any] = {
            "device": "cpu" if self._device.type == "cpu" else "auto",
            "sampling": {"max_tokens": limit},
            "grpo": {
                "steps": WARM_UP_STEPS + TIMED_STEPS,
                "texts_per_step": self._plan.rollouts // GROUP_SIZE,
                "rollouts_per_text": GROUP_SIZE,
                "lora_rank": self._plan.lora_rank,
                "credit": self._plan.credit,
                "updates_per_batch": self._plan.updates_per_batch,
            },
        }
        return Recipe(**settings)

    def _random_texts(self) -> dict[str, list[int]]:
        """Make a new text for every group, with the lengths of rollouts that could say it."""
        sentences = [example.text for example in Corpus("mini:train")]
        count = (WARM_UP_STEPS + TIMED_STEPS) * self._plan.rollouts // GROUP_SIZE
        family = self._policy.prompt_format.family
        texts: dict[str, list[int]] = {}
        for group in typical_step(count, seed=0):
            ragged = [tokens_of(family, length) for length in group.rollout_tokens]
            lengths = ragged if self._plan.ragged else [self._plan.tokens]
            text = ""
            while len(text) < lengths[0] / self._rate * CHARACTERS_A_SECOND or text in texts:
                text += self._rng.choice(sentences)
            texts[text] = lengths
        return texts

    def _score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        """Do all the work. Random weights earn no reward, so draw one to have a gradient."""
        groups = range(len(rollouts) // GROUP_SIZE)
        tied = self._rng.sample(groups, round(TIED_SHARE * len(groups)) * self._plan.ragged)
        return [
            replace(score, reward=1.0 if row // GROUP_SIZE in tied else self._rng.random())
            for row, score in enumerate(self._warm.score(rollouts))
        ]

    def _cap_memory(self, gib: int) -> None:
        if self._device.type != "cuda":
            raise InputError("--memory-gib caps a GPU's memory, and there is no GPU.")
        _, total = torch.cuda.mem_get_info(self._device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(gib * 2**30 / total, 1.0), self._device)

    def _peak_memory(self) -> dict[str, float]:
        if self._device.type != "cuda":
            return {}
        return {
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }

    def _time_checkpoint(self, trainer: SpeechTrainer) -> dict[str, float]:
        """Time a second checkpoint, since the first also allocates the host's memory."""
        trainer.save_now()
        trainer.writer.wait()
        trainer.forget_copied_weights()
        started = time.perf_counter()
        pause = timed(self._device, trainer.save_now)
        trainer.writer.wait()
        files = Path(str(trainer.args.output_dir)).glob("*/*")
        return {
            "checkpoint_pause": pause,
            "checkpoint_seconds": time.perf_counter() - started,
            "checkpoint_gib": sum(path.stat().st_size for path in files) / 2**30,
        }

    def _gradient_errors(
        self, trainer: SpeechTrainer, texts: Sequence[Example]
    ) -> dict[str, float]:
        """Each text is taken twice, so that the check covers a shared prompt."""
        tasks = [trainer.task_of(text) for text in texts[: CHECKED_ROLLOUTS // 2] for _ in range(2)]
        prompts, completions = [task["prompt"] for task in tasks], trainer.generate(tasks)
        legal = self._policy.prompt_format.legal
        if self._plan.memory_gib is not None:  # The cap is for training, and not for the reference.
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)
        # accelerate has put autocast around its forward pass, which would round the reference too.
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        return gradient_errors(model.float(), legal, trainer.kernel_dtype, prompts, completions)
