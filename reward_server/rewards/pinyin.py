"""The reward of CosyVoice's recipe: 1 - tanh(3 x the error rate over toned pinyin)."""

from __future__ import annotations

import math
from functools import lru_cache

import jiwer
from pypinyin import Style, lazy_pinyin

from reward_server.records import RowError
from reward_server.rewards.normalise import has_speech, upstream_normaliser, wetext_normaliser

MAX_TEXT_CHARACTERS = 4000  # five minutes of speech is about 1,500
_NORMALISERS = {"default": wetext_normaliser, "upstream": upstream_normaliser}


class PinyinReward:
    def __init__(self, name: str) -> None:
        self._normalise = _NORMALISERS[name]()
        # A group repeats its text, and good rollouts repeat their transcript.
        self._pinyin = lru_cache(maxsize=4096)(self._spell)

    def check_text(self, text: str) -> None:
        """Raise unless rollouts of `text` can be scored."""
        if not has_speech(text) or not self._pinyin(text).strip():
            raise RowError("bad_text", "The text has nothing to pronounce.")

    def __call__(self, text: str, transcript: str) -> tuple[float, float]:
        """The reward and the error rate, which can exceed 1."""
        error_rate = float(jiwer.wer(self._pinyin(text), self._pinyin(transcript)))
        return 1.0 - math.tanh(3.0 * error_rate), error_rate

    def _spell(self, text: str) -> str:
        if len(text) > MAX_TEXT_CHARACTERS:
            raise RowError(
                "error", f"{len(text)} characters of text, over the limit of {MAX_TEXT_CHARACTERS}."
            )
        try:
            normalised = self._normalise(text).lower()
        except Exception as error:  # the grammars raise bare errors on input they cannot parse
            raise RowError(
                "error", f"Could not normalise {text[:40]!r}: {type(error).__name__}: {error}"
            ) from error
        return " ".join(
            lazy_pinyin(
                normalised, style=Style.TONE3, tone_sandhi=True, neutral_tone_with_five=True
            )
        )
