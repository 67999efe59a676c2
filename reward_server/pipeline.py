"""Scorer: the one path from rollouts to rewards, for the server, commands and trainer alike."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from reward_server.extras import explain_missing
from reward_server.files.audio import read_speech, rollout_audio
from reward_server.records import Rollout, RowError, Score
from reward_server.rewards.pinyin import PinyinReward
from reward_server.settings import Settings
from reward_server.tokens import COSYVOICE2

if TYPE_CHECKING:
    from reward_server.hearing import Heard, Hearing
    from reward_server.voicing import Utterance


class Scorer:
    """Scores rollouts in this process. Each model loads when a row first needs it.

    `options` are the scoring flags of `reward-server`, with underscores. Calls from several
    threads take turns.
    """

    def __init__(self, model: str = Settings.model, **options: Any) -> None:
        self._settings = Settings(model, **options)
        self._reward = PinyinReward(self._settings.reward)
        self._lock = threading.Lock()

    @cached_property
    def hearing(self) -> Hearing:
        with explain_missing("scorer"):
            from reward_server.hearing import Hearing
        return Hearing(self._settings)

    def warm_up(self, *, decoder: bool = True) -> None:
        """Load the models and compile their kernels now, and not in the first call."""
        with self._lock:
            self.hearing.warm_up(decoder=decoder)

    def score(self, rollouts: Iterable[Rollout]) -> list[Score]:
        """One score a rollout, in order. A row that cannot be scored says so in its status."""
        with self._lock:
            return self._score(list(rollouts))

    def transcribe(self, clips: Iterable[np.ndarray]) -> list[str | None]:
        """Transcripts of mono 16 kHz clips; None for a clip that could not be heard."""
        with self._lock:
            heard = self.hearing.hear_audio([read_speech(clip) for clip in clips])
        return [None if isinstance(row, RowError) else row.transcript for row in heard]

    def speak(self, rollouts: Iterable[Rollout]) -> tuple[list[np.ndarray | None], int]:
        """The audio that each rollout's tokens are scored on, if any, and its sample rate."""
        with self._lock:
            wanted: list[Utterance | None] = []
            for rollout in rollouts:
                try:
                    wanted.append(self._utterance(rollout))
                except RowError:
                    wanted.append(None)
            audio = self.hearing.speak([u for u in dict.fromkeys(wanted) if u is not None])
            return [audio[u] if u else None for u in wanted], self.hearing.voicing.sample_rate

    def _score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        scores: dict[int, Score] = {}
        spoken: defaultdict[Utterance, list[int]] = defaultdict(list)
        recorded: dict[int, np.ndarray] = {}
        for row, rollout in enumerate(rollouts):
            try:
                self._reward.check_text(rollout.text)
                if rollout.transcript is not None:
                    scores[row] = self._judge(rollout, rollout.transcript)
                elif rollout.audio is not None:
                    recorded[row] = rollout_audio(rollout.audio)
                else:
                    spoken[self._utterance(rollout)].append(row)
            except RowError as failure:
                scores[row] = failure.score

        def finish(row: int, heard: Heard | RowError, voice: str | None) -> None:
            if isinstance(heard, RowError):
                scores[row] = heard.score
            else:
                scores[row] = self._judge(rollouts[row], heard.transcript, voice, heard.seconds)

        if recorded:
            clips = list(recorded.values())
            for row, heard in zip(recorded, self.hearing.hear_audio(clips), strict=True):
                finish(row, heard, None)
        for batch in self.hearing.hear_tokens(list(spoken)) if spoken else ():
            for utterance, heard in batch.items():
                for row in spoken[utterance]:
                    finish(row, heard, utterance.voice)
        return [scores[row] for row in range(len(rollouts))]

    def _utterance(self, rollout: Rollout) -> Utterance:
        codes = COSYVOICE2.audio_codes(COSYVOICE2.ids(rollout), self._settings.max_tokens)
        return self.hearing.voicing.utterance(rollout, codes)

    def _judge(
        self,
        rollout: Rollout,
        transcript: str,
        voice: str | None = None,
        seconds: float | None = None,
    ) -> Score:
        try:
            reward, error_rate = self._reward(rollout.text, transcript)
        except RowError as failure:
            return failure.score
        return Score(
            status="ok",
            reward=reward,
            transcript=transcript,
            error_rate=error_rate,
            voice=voice,
            duration=seconds,
        )
