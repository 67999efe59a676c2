"""The check of a scorer's installation and weights, which prints what it finds."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from reward_server.console.flags import shortcut_flags
from reward_server.diagnostics.sample_rollouts import clip_rollouts, groups_with_mistakes
from reward_server.families.catalog import model_family
from reward_server.records import Rollout, Score
from reward_server.scoring.scorer import Scorer
from reward_server.scoring.shortcut_files import with_shortcuts_read
from reward_server.settings import MINI_VOICES, Settings, Shortcuts
from reward_server.voices.build import load_voice_bank

ROUND_TRIP_LIMIT = 0.3  # mean error rate; mismatched weights or features give about 1


def check_scorer(asked: Settings, given_rollouts: Sequence[Rollout] = ()) -> list[str]:
    """Test the backend, the round trip and the shortcuts, and return what has failed."""
    asked = with_shortcuts_read(asked)
    settings = replace(asked, **asdict(Shortcuts()))
    family = model_family(settings.model, settings.hub)
    has_round_trip = family.encodes or settings.prompts != MINI_VOICES
    if not has_round_trip:
        settings = replace(settings, prompts=None)
    scorer = Scorer.from_settings(settings)
    scorer.token2wav.runner.with_shortcuts(asked.given_shortcuts)  # It refuses any that it lacks.
    failures = _check_self_test(scorer)
    rollouts = given_rollouts
    if has_round_trip:
        voices = load_voice_bank(settings).voices[: settings.voices]  # A saved bank is read whole.
        clips = clip_rollouts(scorer, voices)
        failures += _check_round_trip(scorer, clips)
        rollouts = rollouts or groups_with_mistakes(clips, family.vocabulary.frame)
    else:
        print("The codec decodes random codes. It has no encode, and so no round trip.")
        if not rollouts:
            return failures

    reference = ScoringTrial.run(scorer, rollouts)
    backend = scorer.token2wav.runner.backend
    flow_steps = scorer.token2wav.runner.exact.steps
    del scorer  # Each further trial loads models of its own.

    def run_trial(**changes: Any) -> ScoringTrial:
        return ScoringTrial.run(Scorer.from_settings(replace(settings, **changes)), rollouts)

    print(f"\nRewards of {len(rollouts)} rollouts")
    if backend != "fp32":
        drift = RewardDrift.between(run_trial(backend="fp32"), reference, rollouts)
        print(f"  {backend}, against fp32: {_describe(drift)}")
        if drift.unscored:
            failures.append(f"{backend} left {drift.unscored} rollouts unscored")
    for shortcuts in _shortcuts_to_try(asked.given_shortcuts, flow_steps):
        drift = RewardDrift.between(reference, run_trial(**asdict(shortcuts)), rollouts)
        print(f"  {shortcut_flags(shortcuts)}, against none: {_describe(drift)}")
    return failures


def _check_self_test(scorer: Scorer) -> list[str]:
    """Print how the backend compared with fp32 as it loaded, and return any failure."""
    runner = scorer.token2wav.runner
    if not runner.verdicts:
        print("Self-test: none is needed, since this is fp32.")
        return []
    for backend, verdict in runner.verdicts.items():
        print(f"Self-test of {backend} against fp32: {verdict}")
    return [
        f"{tried} did not pass its self-test"
        for tried in runner.verdicts
        if tried != runner.backend
    ]


def _check_round_trip(scorer: Scorer, clips: Sequence[Rollout]) -> list[str]:
    """Print the transcript of each clip's decoded tokens, and return any failure."""
    scores = scorer.score(clips)
    print("\nRound trip: clip, tokens, audio, transcript")
    for clip, score in zip(clips, scores, strict=True):
        print(f"  {clip.text}  ->  {score.message or score.transcript}")
    error_rates = [1.0 if score.error_rate is None else score.error_rate for score in scores]
    mean = statistics.fmean(error_rates)
    print(f"  Mean error rate {mean:.3f}; the limit is {ROUND_TRIP_LIMIT}.")
    return [] if mean <= ROUND_TRIP_LIMIT else ["the clips do not survive the round trip"]


def _shortcuts_to_try(given: Shortcuts, flow_steps: int | None) -> list[Shortcuts]:
    """Return the user's shortcuts together, or else each usual one alone."""
    if given.taken():
        return [given]
    if not flow_steps:  # Only a decoder with a flow has shortcuts.
        return []
    return [Shortcuts(flow_steps=math.ceil(flow_steps / 2)), Shortcuts(prompt_seconds=1)]


def _describe(drift: RewardDrift) -> str:
    return (
        f"{drift.speed_up:.2f} times the speed; rewards move by {drift.mean_change:.4f} on average "
        f"and {drift.largest_change:.4f} at most; the ranking changes in {drift.reranked_groups} "
        f"of {drift.groups} groups."
    )


@dataclass(frozen=True)
class ScoringTrial:
    """One scorer's scores of some rollouts, and how long it took over them."""

    scores: list[Score]
    seconds: float

    @classmethod
    def run(cls, scorer: Scorer, rollouts: Sequence[Rollout]) -> ScoringTrial:
        # An untimed pass comes first, so that neither loading nor the text cache favours a trial.
        scorer.score(rollouts)
        started = time.perf_counter()
        scores = scorer.score(rollouts)
        return cls(scores, time.perf_counter() - started)


class _RewardPair(NamedTuple):
    reference: float
    trial: float


@dataclass(frozen=True)
class RewardDrift:
    """How a trial's speed and rewards differ from those of a reference trial."""

    speed_up: float
    mean_change: float  # absolute, in reward
    largest_change: float
    reranked_groups: int  # in which a pair changed order, or became or ceased to be a tie
    groups: int
    unscored: int  # rollouts that only the reference could score

    @classmethod
    def between(
        cls, reference: ScoringTrial, trial: ScoringTrial, rollouts: Sequence[Rollout]
    ) -> RewardDrift:
        groups: defaultdict[Hashable, list[_RewardPair]] = defaultdict(list)
        changes = []
        unscored = 0
        for rollout, old, new in zip(rollouts, reference.scores, trial.scores, strict=True):
            if old.reward is None:
                continue
            if new.reward is None:
                unscored += 1
                continue
            groups[rollout.text, rollout.group].append(_RewardPair(old.reward, new.reward))
            changes.append(abs(new.reward - old.reward))
        return cls(
            speed_up=reference.seconds / trial.seconds,
            mean_change=statistics.fmean(changes) if changes else 0.0,
            largest_change=max(changes, default=0.0),
            reranked_groups=sum(1 for group in groups.values() if _is_reranked(group)),
            groups=len(groups),
            unscored=unscored,
        )


def _is_reranked(group: Sequence[_RewardPair]) -> bool:
    return any(
        (first.reference > second.reference) != (first.trial > second.trial)
        for first, second in itertools.permutations(group, 2)
    )
