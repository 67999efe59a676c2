"""A score from a transcription: the weighted mean of the terms, times the penalties."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from reward_server.asr.transcription import Transcription
from reward_server.audio.pitch import pitch_range
from reward_server.files.digests import file_digest, value_digest
from reward_server.files.fingerprint import Fingerprint
from reward_server.files.user_code import UserCode
from reward_server.records import Rollout, RowError, Score
from reward_server.rewards.config import RewardConfig
from reward_server.rewards.guards import guard_penalties
from reward_server.rewards.terms.accuracy import AccuracyTerm
from reward_server.rewards.terms.custom import ClassTerm, custom_term
from reward_server.rewards.terms.likelihood import LikelihoodTerm
from reward_server.rewards.terms.quality import QualityTerm, opinion_score
from reward_server.rewards.terms.speaker import SpeakerTerm, speaker_network_files
from reward_server.rewards.terms.tags import EmotionTerm, EventTerm
from reward_server.rewards.terms.term import HeardRow, Term, TermNetworks, run_isolated
from reward_server.text.comparison import TextComparer
from reward_server.text.language import UNDETERMINED
from reward_server.text.unit_times import timed_units

BUILT_IN_TERMS: dict[str, Callable[[RewardConfig], Term]] = {
    "accuracy": AccuracyTerm,
    "likelihood": LikelihoodTerm,
    "speaker": SpeakerTerm,
    "quality": QualityTerm,
    "emotion": EmotionTerm,
    "event": EventTerm,
}
_MEASURED_TERMS = ("speaker", "quality")  # for a rollout that asks, whatever the reward


class Reward:
    """The Scorer's last stage. `measure` takes a batch of rows, and then `score` takes each.

    `loaded_at` is when another process loaded this reward, if this one takes its place.
    `family_tags` is as `TextComparer` takes it.
    """

    def __init__(
        self,
        config: RewardConfig,
        loaded_at: float | None = None,
        family_tags: Callable[[], Collection[str]] | None = None,
    ) -> None:
        origins = [term.target.rpartition(":")[0] for term in config.custom.values()]
        self.code = UserCode(origins, loaded_at)
        self._config = config
        self._weights = config.term_weights()
        self._terms = {
            name: custom_term(name, config.custom[name], self.code)
            if name in config.custom
            else BUILT_IN_TERMS[name](config)
            for name in config.measured_terms()
        }
        # The terms behind `Score.measures`, which run again unless they are the reward's own.
        self._measuring = {name: BUILT_IN_TERMS[name](config) for name in _MEASURED_TERMS}
        self._comparer = TextComparer(config.compare, family_tags)

    def fingerprint(self, hub: str = "auto") -> Fingerprint:
        """Describe the reward by its settings and its terms' source and data, wherever they are."""
        settings = self._config.deciding_settings()
        sources = {}
        for name, term in self._config.custom.items():
            origin, _, attribute = term.target.rpartition(":")
            if origin in self.code.files:
                settings[f"custom.{name}.{'function' if term.function else 'class'}"] = attribute
                sources[f"the file of {name}"] = self.code.files[origin].digest
            if isinstance(running := self._terms[name], ClassTerm):
                sources |= running.data_digests
        sources |= self.code.module_digests()
        if model := settings.pop("terms.speaker.model", None):
            files = speaker_network_files(model, hub)
            sources["the speaker model"] = value_digest(list(map(file_digest, files.values())))
        return Fingerprint({"reward file": settings, "custom terms": sources})

    def languages(self, rollout: Rollout) -> tuple[str, str]:
        """Return the language that a recogniser should listen for, and that of the text.

        Raise `RowError` if it has none. Its other faults show only in `read_text`.
        """
        compare = self._config.compare
        code = self._comparer.language_code(rollout.text, rollout.language)
        if compare.language == "text":
            return "auto" if code == UNDETERMINED else code, code
        # A reading that is not ours has no languages, and hears every text alike, as upstream does.
        return compare.language, code if compare.reading == "spoken" else compare.language

    def read_text(self, rollout: Rollout) -> None:
        """Work out and keep the text's readings, or raise `RowError` if it cannot be scored."""
        self._comparer.expect(rollout.text, rollout.pinyin, rollout.language)

    def row(self, rollout: Rollout, transcription: Transcription, voice: str | None) -> HeardRow:
        return HeardRow(rollout, transcription, voice, self._comparer)

    def needs_speaker(self, rollout: Rollout) -> bool:
        return rollout.measure or "speaker" in self._terms

    def measure(self, rows: Sequence[HeardRow], networks: TermNetworks) -> None:
        """Run the terms that use the device. The rows' audio must all have one sample rate."""
        for name, term in self._terms.items():
            term.prepare(rows, networks)
            if term.on_device and rows:
                for row, value in zip(rows, run_isolated(term, rows), strict=True):
                    row.values[name] = value

        asking = [row for row in rows if row.rollout.measure and row.speech_on_host is not None]
        with ThreadPoolExecutor() as threads:  # These work while the device measures the rest.
            ranges = threads.map(pitch_range, [row.speech_on_host for row in asking])
            self._measure_terms(asking, networks)
        for row, semitones in zip(asking, ranges, strict=True):
            if semitones is not None:
                row.measured["pitch_range"] = semitones

    def _measure_terms(self, rows: Sequence[HeardRow], networks: TermNetworks) -> None:
        for name, term in self._measuring.items():
            if type(self._terms.get(name)) is type(term):
                values = [row.values[name] for row in rows]
            else:
                term.prepare(rows, networks)
                values = run_isolated(term, rows) if rows else []
            for row, value in zip(rows, values, strict=True):
                if not isinstance(value, RowError):
                    row.measured[name] = value

    def score(self, row: HeardRow) -> Score:
        """Run the other terms, and combine them all, or raise `RowError`."""
        rollout, transcription, comparison = row.rollout, row.transcription, row.comparison
        terms, failures = {}, []
        for name, term in self._terms.items():
            value = row.values[name] if term.on_device else run_isolated(term, [row])[0]
            if not isinstance(value, RowError):
                terms[name] = value
            elif name in self._weights:  # One that is only watched fails no row.
                failures.append(value)
        if failures:  # A fault of the input comes first, since trying again would not help.
            raise min(failures, key=lambda failure: failure.score.cause != "input")
        weighted_sum = sum(weight * terms[name] for name, weight in self._weights.items())
        mean = weighted_sum / sum(self._weights.values())

        timing, tags = transcription.timing, transcription.tags
        penalties = guard_penalties(self._config.guards, row)
        times, stretches = transcription.times, timing.stretches if timing else ()
        return Score(
            status="ok",
            reward=mean * math.prod(penalties.values()),
            transcript=transcription.transcript,
            error_rate=comparison.error_rate,
            voice=row.voice,
            duration=timing.duration if timing else None,
            speaking_rate=timing.speaking_rate(comparison.heard_syllables) if timing else None,
            trailing_silence=timing.trailing_silence if timing else None,
            truncated=bool(rollout.truncated),
            terms=terms,
            penalties=penalties,
            alignment=comparison.edits(),
            timed_units=None if times is None else timed_units(comparison.steps, times, stretches),
            measures=_measures(row) if rollout.measure else None,
            labels={"emotion": tags.emotion, "event": tags.event} if tags else None,
            speech=row.speech_on_host if rollout.keep_speech else None,
        )


def _measures(row: HeardRow) -> dict[str, float]:
    """Return what could be measured of how the row sounds."""
    measures = {}
    if "speaker" in row.measured:
        measures["similarity"] = row.measured["speaker"]
    if "quality" in row.measured:
        measures["quality"] = opinion_score(row.measured["quality"])
    if "pitch_range" in row.measured:
        measures["pitch_range"] = row.measured["pitch_range"]
    return measures
