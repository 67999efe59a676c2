"""A whole run: import the policy, score held-out texts, train, and score them again."""

from __future__ import annotations

import logging
import shutil
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer

from reward_server.catalog import codec_folder
from reward_server.devices import usable_devices
from reward_server.files.atomic import atomic_path, write_json_lines
from reward_server.files.audio import write_wav
from reward_server.files.rollouts import with_score
from reward_server.pipeline import Scorer
from reward_server.records import Rollout, Score
from reward_server.settings import Settings
from reward_server.tokens import COSYVOICE2
from training.evaluation.paired import compare
from training.grpo.plot import plot_run
from training.grpo.recipe import Recipe
from training.grpo.reward_source import Scoring, reward_source
from training.grpo.run_folder import RunFolder
from training.grpo.texts import Texts
from training.grpo.trainer import build_trainer
from training.policy.model import SpeechQwen2ForCausalLM
from training.policy.native import POLICY_FILES, import_policy
from training.policy.sampling import sample_rollouts

logger = logging.getLogger(__name__)

AUDIO_SAMPLES = 12


@dataclass(frozen=True)
class HeldOut:
    rollouts: list[Rollout]
    scores: list[Score]


def train(recipe: Recipe, texts: Texts, folder: RunFolder) -> dict[str, Any]:
    started = time.monotonic()
    transformers.logging.disable_progress_bar()
    usable_devices(Settings(recipe.model, device=recipe.device), decoding=True)
    with reward_source(recipe, folder.server_log) as score:
        score([Rollout(texts.train[0], transcript="")])  # an outage shows before a long download
        shutil.rmtree(folder.initial_policy, ignore_errors=True)
        import_policy(codec_folder(recipe.model, POLICY_FILES, recipe.hub), folder.initial_policy)
        model = SpeechQwen2ForCausalLM.from_pretrained(folder.initial_policy, dtype=torch.float32)
        # The trainer makes its tokenizer's end token the model's, so it has to be the stop.
        tokenizer = AutoTokenizer.from_pretrained(
            folder.initial_policy, padding_side="left", eos_token=COSYVOICE2.stops[0]
        )
        trainer = build_trainer(recipe, model, tokenizer, texts.train, score, folder)

        held_out = {"before": _held_out("before", recipe, trainer, texts, score, folder)}
        trainer.train()
        with atomic_path(folder.policy) as draft:
            model.config.use_cache = True  # the trainer turns it off
            model.save_pretrained(draft)
            AutoTokenizer.from_pretrained(folder.initial_policy).save_pretrained(draft)
        held_out["after"] = _held_out("after", recipe, trainer, texts, score, folder)

    summary = compare(held_out["before"].scores, held_out["after"].scores)
    summary |= {"steps": recipe.grpo.steps, "seconds": round(time.monotonic() - started, 1)}
    folder.write_summary(summary)
    plot_run(folder.metrics(), summary, folder.plot)
    _write_audio(recipe, held_out, folder)
    return summary


def _held_out(
    stage: str, recipe: Recipe, trainer: Any, texts: Texts, score: Scoring, folder: RunFolder
) -> HeldOut:
    logger.info("Scoring %d held-out texts %s training.", len(texts.held_out), stage)
    sampling = recipe.sampling.model_dump()
    sampling["max_new_tokens"] = sampling.pop("max_tokens")
    # Training wraps the model's forward in autocast, so "before" is given the same.
    with trainer.accelerator.autocast():
        rollouts = sample_rollouts(
            trainer.model, trainer.processing_class, texts.held_out, recipe.seed, **sampling
        )
    scores = score(rollouts)
    rows = (
        with_score({"id": n, "text": r.text, "tokens": r.tokens, "truncated": r.truncated}, s)
        for n, (r, s) in enumerate(zip(rollouts, scores, strict=True))
    )
    write_json_lines(folder.held_out / f"{stage}.jsonl", rows)
    return HeldOut(rollouts, scores)


def _write_audio(recipe: Recipe, held_out: dict[str, HeldOut], folder: RunFolder) -> None:
    """The first texts, not the best. A server returns no audio, so it is decoded again here."""
    settings = Settings(**recipe.scorer_options())
    if not (settings.prompts or settings.preset.prompts):
        logger.info("No audio is saved, since the recipe has no reward.prompts to speak with.")
        return
    scorer = Scorer(**asdict(settings))
    for stage, heard in held_out.items():
        waveforms, rate = scorer.speak(heard.rollouts[:AUDIO_SAMPLES])
        for number, waveform in enumerate(waveforms):
            if waveform is not None:
                write_wav(folder.audio / f"{number:03}_{stage}.wav", waveform, rate)
