"""From speech to an utterance's row: its transcript, errors, reward and likeness to its prompt."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reward_server.audio import SPEECH_RATE
from reward_server.corpora import Example
from reward_server.errors import FaultySpeechError, InputError
from reward_server.families import speaker_digests
from reward_server.files import Fingerprint
from reward_server.limits import MAX_TEXT_CHARACTERS, check_rollout
from reward_server.records import Rollout, RowError, Score
from reward_server.scoring import Scorer
from reward_server.settings import Settings
from reward_server.text import has_speech
from training.evaluation.rows import UtteranceRow, measured
from training.evaluation.sets import EvaluationSet
from training.evaluation.sources.speech import Attempt, SpeechSource, SpokenText
from training.evaluation.statistics.comparison import REWARD

if TYPE_CHECKING:
    from reward_server.families import PromptEncoder

_Heard = tuple[Example, SpokenText, np.ndarray]  # with the samples that were transcribed


def reward_judge_warning(judge: str) -> str:
    return (
        f"The judge, {judge}, is the recogniser that gives the training reward. A policy can learn "
        "to please it without speaking better, so evaluate with another --asr too."
    )


def refuse_unusable(item: Example) -> SpokenText | None:
    """Return a failure for a text that no model should be asked to say, and None for any other."""
    if item.problem:
        return SpokenText(failure=Score.failed("error", item.problem))
    try:
        check_rollout(Rollout(item.text, transcript=""))
    except RowError as failure:
        return SpokenText(failure=failure.score)
    if not has_speech(item.text):
        return SpokenText(failure=Score.failed("bad_text", "The text has nothing to pronounce."))
    return None


def has_damaged_audio(speech: SpokenText) -> bool:
    return speech.audio is not None and isinstance(_rollout_or_failure(Example(""), speech), Score)


class Judge:
    """Turns speech into rows. A subclass says who scores it."""

    recogniser: str | None  # None if it is given transcripts
    settings: dict[str, Any]  # by name, for comparing with a folder that has no fingerprint
    rules: Fingerprint

    def reward_fingerprint(self) -> Fingerprint:
        raise NotImplementedError

    def models_fingerprint(self) -> Fingerprint:
        """Describe the networks that it uses by their files, which this may download."""
        return Fingerprint()

    def warm_up(self) -> None:
        """Load the networks now, so that a fault in one is found before any speech is made."""

    def score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        raise NotImplementedError

    def rows(
        self, attempts: Sequence[Attempt], speech: Sequence[SpokenText], folder: Path
    ) -> list[UtteranceRow]:
        """Return a row for each attempt, in order. `folder` is the evaluation's."""
        rollouts = [
            _rollout_or_failure(attempt.item, spoken)
            for attempt, spoken in zip(attempts, speech, strict=True)
        ]
        results = self._results(rollouts)
        heard = {
            number: (attempts[number].item, speech[number], np.asarray(rollout.audio))
            for number, rollout in enumerate(rollouts)
            if isinstance(rollout, Rollout)
            and speech[number].audio
            and results[number].status == "ok"
        }
        similarities = dict(zip(heard, self._similarities(list(heard.values())), strict=True))

        reward = self.reward_fingerprint().parts.get("reward file", {})
        silent_tags = reward.get("compare.silent_tags", ())
        rows = []
        for number, ((item, sample), spoken) in enumerate(zip(attempts, speech, strict=True)):
            file = spoken.audio.whole_file if spoken.audio and number in heard else None
            similarity = spoken.similarity
            row = measured(
                item.id,
                sample,
                item.text,
                results[number],
                audio=_stored_path(file, folder),
                similarity=similarities.get(number) if similarity is None else similarity,
                tokens=spoken.rollout.tokens if spoken.rollout else None,
                truncated=spoken.truncated,
                labels={
                    "category": item.category,
                    "silent_tags": silent_tags,
                    **item.reward_columns,
                },
            )
            rows.append(row)
        return rows

    def _results(self, rollouts: Sequence[Rollout | Score]) -> list[Score]:
        """Score the rollouts among the failures."""
        scores = iter(self.score([each for each in rollouts if isinstance(each, Rollout)]))
        return [next(scores) if isinstance(each, Rollout) else each for each in rollouts]

    def _similarities(self, heard: Sequence[_Heard]) -> list[float | None]:
        return [None] * len(heard)


class LocalJudge(Judge):
    """Transcribes and scores speech in this process, and measures how like its prompt it sounds.

    `speaker_model` is the model whose speaker network measures that, or None to skip it. Making a
    judge reads its reward, and loads no network.
    """

    def __init__(
        self,
        settings: Settings,
        speaker_model: str | None,
        items: EvaluationSet,
        source: SpeechSource,
    ) -> None:
        self._settings = settings
        self._speaker_model = speaker_model
        self._first_in_language = items.first_in_language
        self._scorer = Scorer.from_settings(settings)
        self.recogniser = settings.recogniser if source.gives_audio else None
        self.settings = {
            "asr": self.recogniser,
            "reward": settings.reward,
            "speaker": speaker_model,
        }
        self.rules = self._scorer.fingerprint(()).rules

        has_prompts = items.has_prompts and source.imitates_prompts
        has_voices = source.draws_voices and speaker_model == settings.model
        self.measures_similarity = bool(
            source.gives_audio and speaker_model and (has_prompts or has_voices)
        )

    def reward_fingerprint(self) -> Fingerprint:
        return self._scorer.fingerprint(()).only(REWARD.parts)

    def models_fingerprint(self) -> Fingerprint:
        recogniser: dict[str, str] = {}
        speaker: dict[str, str] = {}
        if self.recogniser:
            recogniser = self._scorer.fingerprint(["recogniser"]).parts["recogniser"]
        if self.measures_similarity:
            speaker = speaker_digests(str(self._speaker_model), self._settings.hub)
        return Fingerprint({"recogniser": recogniser, "speaker model": speaker})

    def warm_up(self) -> None:
        if self.recogniser:
            self._scorer.warm_up(decoder=False)
            self._check_languages()
        if self.measures_similarity:
            _ = self._encoder

    def score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        return self._scorer.score(rollouts)

    def _check_languages(self) -> None:
        for language, item in self._first_in_language.items():
            try:
                self._scorer.check_language(language)
            except InputError as error:
                raise InputError(f"{item.place}: {error}") from error

    @cached_property
    def _encoder(self) -> PromptEncoder:
        from reward_server.families import load_encoder

        settings = replace(self._settings, model=str(self._speaker_model))
        return load_encoder(settings, self._scorer.hardware.device, tokenizer=False)

    def _similarities(self, heard: Sequence[_Heard]) -> list[float | None]:
        """Compare each clip with its item's prompt, or else with the voice that spoke it."""
        if not self.measures_similarity or not heard:
            return [None] * len(heard)
        import torch

        device = self._scorer.hardware.device
        prompts = [_prompt_samples(item, speech) for item, speech, _ in heard]
        clips = [audio for _, _, audio in heard] + [each for each in prompts if each is not None]
        vectors = self._encoder.speaker_vectors(
            [torch.tensor(clip, device=device) for clip in clips]
        )
        prompt_vectors = iter(vectors[len(heard) :])
        similarities: list[float | None] = []
        for (_, speech, _), prompt, vector in zip(heard, prompts, vectors, strict=False):
            target = None
            if prompt is not None:
                target = next(prompt_vectors)
            elif speech.speaker is not None and self._speaker_model == self._settings.model:
                target = self._encoder.vector_of(speech.speaker)
            cosine = None if target is None else float(torch.cosine_similarity(vector, target, 0))
            similarities.append(cosine)
        return similarities


def _prompt_samples(item: Example, speech: SpokenText) -> np.ndarray | None:
    if speech.prompt_samples is not None:
        return speech.prompt_samples
    try:
        prompt = item.read_prompt()
    except InputError:  # Stored speech can be judged without its prompt.
        return None
    return None if prompt is None else prompt.at(SPEECH_RATE)


def _rollout_or_failure(item: Example, speech: SpokenText) -> Rollout | Score:
    if speech.failure:
        return speech.failure
    if speech.rollout:
        return speech.rollout
    if len(speech.transcript or "") > MAX_TEXT_CHARACTERS:
        return Score.failed(
            "too_long", f"The transcript runs past {MAX_TEXT_CHARACTERS} characters."
        )
    audio = None
    if speech.audio:
        try:
            audio = speech.read()
        except FaultySpeechError as reason:
            return Score.failed("too_long", f"{speech.audio.name} is not speech: {reason}.")
        except InputError as reason:  # A damaged file says nothing about the speaker.
            return Score.failed("error", f"Cannot use {speech.audio.name}: {reason}.")
    return Rollout(
        item.text,
        audio=audio,
        sample_rate=None if audio is None else SPEECH_RATE,
        transcript=speech.transcript,
        truncated=bool(speech.truncated),
        measure=True,
        **item.reward_columns,
    )


def _stored_path(audio: Path | None, folder: Path) -> str | None:
    """Make a path inside the evaluation's folder relative, so that the folder can be moved."""
    if audio is None:
        return None
    path = Path(os.path.abspath(audio))
    root = os.path.abspath(folder)
    if path.is_relative_to(root):
        path = path.relative_to(root)
    return path.as_posix()
