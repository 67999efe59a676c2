"""What a worker does, whether it is a local process or a Ray actor.

A job is pickled by name, so it must be a function at the top of a module. That module must not
import PyTriton, which the nodes of a Ray cluster may lack.
"""

from __future__ import annotations

import gc
import logging
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import psutil

from reward_server.audio.io import SPEECH_RATE, read_speech
from reward_server.errors import (
    InputError,
    MissingExtraError,
    RewardChangedError,
    SpeechGrpoError,
    explain_missing,
)
from reward_server.files.fingerprint import Fingerprint
from reward_server.records import Rollout, Score
from reward_server.runtime.meter import Usage
from reward_server.scoring.scorer import Scorer
from reward_server.serving.workers.errors import JobFailedError, JobInterruptedError
from reward_server.serving.workers.hangs import interrupted_if_stuck
from reward_server.settings import Settings

logger = logging.getLogger(__name__)

# `job(scorer, items)` returns a result for each item, which is a failed `Score` if the item failed.
Job = Callable[[Scorer, Any], list[Any]]


class SpokenClip(NamedTuple):
    """Audio to transcribe, at 16 kHz. With no language, the recogniser detects it."""

    samples: np.ndarray
    language: str | None


@dataclass(frozen=True)
class JobOutcome:
    """A job's results, and what the worker reports about itself."""

    results: list[Any]
    usage: Usage
    growth_mib: float  # of the worker's host memory, since its first batch
    fingerprint: Fingerprint  # of all that the worker has loaded
    snapshot: bytes | None  # a pickled `ScorerSnapshot`, if the worker has read more files


class JobRunner:
    """Runs jobs inside a worker, on the worker's own Scorer.

    Given the `snapshot` of an earlier worker, it gives that worker's rewards or none. It calls
    `report_progress` now and then while a job advances, to tell the server that it has not hung.
    """

    def __init__(
        self, settings: Settings, snapshot: bytes | None, report_progress: Callable[[], object]
    ) -> None:
        self._settings = settings
        self._snapshot = snapshot
        self._report_progress = report_progress
        self._reported = Fingerprint()
        self._baseline_mib: float | None = None
        self._recognisers_loaded = 0

    @cached_property
    def _scorer(self) -> Scorer:
        if self._snapshot is None:
            return Scorer.from_settings(self._settings)
        scorer = Scorer.from_snapshot(self._settings, pickle.loads(self._snapshot))
        self._snapshot = None
        self._reported = scorer.fingerprint(parts=())
        return scorer

    def run(
        self, job: Job, argument: Any, seconds: float | None = None
    ) -> JobOutcome | SpeechGrpoError:
        """Run a job in time. An error is returned, in a class that any process can unpickle."""
        try:
            with interrupted_if_stuck(seconds, self._report_progress), explain_missing("scorer"):
                results = job(self._scorer, argument)
        except JobInterruptedError as error:
            return JobInterruptedError(str(error))
        except RewardChangedError as error:
            return RewardChangedError(str(error))
        except MissingExtraError as error:  # Only some rows may need it, and they fail alone.
            return JobFailedError(str(error))
        except SpeechGrpoError as error:
            return SpeechGrpoError(str(error))
        except Exception as error:
            logger.exception("A worker's job failed.")
            self._exit_if_gpu_is_lost()
            return JobFailedError(f"{type(error).__name__}: {error}")
        self._exit_if_gpu_is_lost()

        fingerprint = self._scorer.fingerprint(parts=())
        snapshot = None if fingerprint == self._reported else pickle.dumps(self._scorer.snapshot())
        self._reported = fingerprint
        # The warm-up sets no baseline, since a custom term may load a model when first called.
        growth_mib = 0 if job is warm_up else self._growth_mib()
        return JobOutcome(results, self._scorer.meter.take(), growth_mib, fingerprint, snapshot)

    def _growth_mib(self) -> float:
        allocated_mib = _allocated_mib()
        loaded = len(self._scorer.panel.transcribers)  # One that a new language brings is no leak.
        if self._baseline_mib is None or loaded != self._recognisers_loaded:
            self._baseline_mib, self._recognisers_loaded = allocated_mib, loaded
        return allocated_mib - self._baseline_mib

    def _exit_if_gpu_is_lost(self) -> None:
        # After an error such as an illegal access, every later call in the process fails too.
        torch = sys.modules.get("torch")
        try:
            if torch and torch.cuda.is_initialized():
                torch.cuda.synchronize(self._scorer.hardware.device)
        except RuntimeError as error:
            logger.error("The GPU can no longer be used from this process: %s", error)
            os._exit(1)


def _allocated_mib() -> float:
    """Return this process's resident memory, less mapped files such as weights."""
    if not psutil.LINUX:  # No other system reports the shared part.
        return 0
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def warm_up(scorer: Scorer, networks: Collection[str]) -> list[Any]:
    """Load any of `decoder`, `recogniser` and `encoder`. The others load when first needed."""
    if "recogniser" in networks:
        scorer.warm_up(decoder="decoder" in networks)
    elif "decoder" in networks:
        _ = scorer.token2wav
    if "encoder" in networks:
        _warm_up_encoder(scorer)
    gc.freeze()  # Otherwise a batch now and then stalls while all of the models are traversed.
    return []


def _warm_up_encoder(scorer: Scorer) -> None:
    import torch

    tone = torch.linspace(0, 1000, SPEECH_RATE).sin()
    scorer.prompt_encoder.tokens(tone)
    scorer.prompt_encoder.speaker(tone)


def read_fingerprint(scorer: Scorer, part_lists: Sequence[Collection[str]]) -> list[Fingerprint]:
    return [scorer.fingerprint(parts) for parts in part_lists]


def read_term_names(scorer: Scorer, _: object) -> list[str]:
    return list(scorer.snapshot().config.measured_terms())


def score(scorer: Scorer, rollouts: Sequence[Rollout]) -> list[Score]:
    logger.debug("Worker %d takes %d rollouts", os.getpid(), len(rollouts))
    return scorer.score(rollouts)


def transcribe(scorer: Scorer, clips: Sequence[SpokenClip]) -> list[str | Score]:
    """Return a transcript for each clip, or a failed score that says why it has none."""
    results: dict[int, str | Score] = {}
    by_language: defaultdict[str | None, dict[int, np.ndarray]] = defaultdict(dict)
    for row, (samples, language) in enumerate(clips):
        try:
            by_language[language][row] = read_speech(samples, SPEECH_RATE)
        except InputError as error:
            results[row] = Score.failed("error", str(error), cause="input")
    for language, usable in by_language.items():
        try:
            heard = scorer.transcribe(usable.values(), language, sample_rate=SPEECH_RATE)
        except InputError as error:  # The recogniser does not know the language.
            results |= dict.fromkeys(usable, Score.failed("error", str(error), cause="input"))
            continue
        for row, transcript in zip(usable, heard, strict=True):
            failure = Score.failed("error", "The recogniser failed.")
            results[row] = failure if transcript is None else transcript
    return [results[row] for row in range(len(clips))]
