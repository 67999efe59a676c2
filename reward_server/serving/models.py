"""The served models: their tensors, and requests to rollouts and back.

An exception here would fail every request that Triton merged into the batch, so whatever is
wrong with a row becomes that row's result.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

from reward_server.errors import InputError
from reward_server.records import Rollout, Score
from reward_server.serving.pool import WorkerPool
from reward_server.wire import NO_REWARD, NO_SEED, REWARD_MODEL, score_to_json

logger = logging.getLogger(__name__)

Request = Mapping[str, np.ndarray]
Reply = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    infer: Callable[[Sequence[Request]], list[Reply]]


def _tensors(optional: bool = False, **dtypes: Any) -> list[Tensor]:
    return [
        Tensor(name=name, dtype=dtype, shape=(-1,), optional=optional)
        for name, dtype in dtypes.items()
    ]


class Models:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._unscored_as_zero = 0
        self.by_name = {
            "token2wav_asr": Model(
                _tensors(TOKENS=np.int32, TOKEN_LENS=np.int32, GT_TEXT=bytes),
                _tensors(REWARDS=np.float32, TRANSCRIPTS=bytes),
                self._token2wav_asr,
            ),
            "sensevoice": Model(
                _tensors(WAV=np.float32, WAV_LENS=np.int32, LANGUAGE=np.int32, TEXT_NORM=np.int32),
                _tensors(TRANSCRIPTS=bytes),
                self._sensevoice,
            ),
            REWARD_MODEL: Model(
                _tensors(GT_TEXT=bytes)
                + _tensors(True, TOKENS=np.int32, TOKEN_LENS=np.int32, COMPLETION=bytes)
                + _tensors(True, WAV=np.float32, WAV_LENS=np.int32, TRANSCRIPT=bytes)
                + _tensors(
                    True, PINYIN=bytes, GROUP=bytes, VOICE=bytes, SEED=np.int64, TRUNCATED=np.bool_
                ),
                _tensors(REWARDS=np.float32, TRANSCRIPTS=bytes, STATUS=bytes, DETAILS=bytes),
                self._reward,
            ),
        }

    def _token2wav_asr(self, requests: Sequence[Request]) -> list[Reply]:
        replies = self._score(requests)
        for score in (score for scores in replies for score in scores if score.reward is None):
            self._unscored_as_zero += 1
            logger.warning(
                "token2wav_asr has no null, so an unscored row got reward 0 (%d so far). %s: %s",
                *(self._unscored_as_zero, score.status, score.message),
            )
        return [_rewards(scores, missing=0.0) for scores in replies]

    def _reward(self, requests: Sequence[Request]) -> list[Reply]:
        return [
            _rewards(scores, missing=NO_REWARD)
            | {
                "STATUS": _strings([score.status for score in scores]),
                "DETAILS": _strings([score_to_json(score) for score in scores]),
            }
            for scores in self._score(requests)
        ]

    def _sensevoice(self, requests: Sequence[Request]) -> list[Reply]:
        """Like upstream, it ignores LANGUAGE and TEXT_NORM. A failed row is heard as empty."""
        replies = _each_row(requests, lambda row: row.sequence("WAV"), self._pool.transcribe)
        for heard in (heard for rows in replies for heard in rows if not isinstance(heard, str)):
            logger.warning("sensevoice gave a row an empty transcript. %s", heard.message)
        return [
            {"TRANSCRIPTS": _strings([heard if isinstance(heard, str) else "" for heard in rows])}
            for rows in replies
        ]

    def _score(self, requests: Sequence[Request]) -> list[list[Score]]:
        return _each_row(requests, _Row.rollout, self._pool.score)


@dataclass(frozen=True)
class _Row:
    request: Request
    index: int

    def rollout(self) -> Rollout:
        seed = self._one("SEED")
        return Rollout(
            self._text("GT_TEXT") or "",
            self.sequence("TOKENS").tolist() if "TOKENS" in self.request else None,
            completion=self._text("COMPLETION"),
            audio=self.sequence("WAV") if "WAV" in self.request else None,
            transcript=self._text("TRANSCRIPT"),
            pinyin=self._text("PINYIN") or None,
            group=self._text("GROUP") or None,
            voice=self._text("VOICE") or None,
            seed=None if seed in (None, NO_SEED) else int(seed),
            truncated=bool(self._one("TRUNCATED")),
        )

    def sequence(self, name: str) -> np.ndarray:
        lengths = f"{name.removesuffix('S')}_LENS"
        values, length = self.request[name][self.index], self._one(lengths)
        if length is not None and not 0 <= length <= len(values):
            raise InputError(f"{lengths} is {length}, but {name} holds {len(values)} values.")
        return values[:length]

    def _text(self, name: str) -> str | None:
        value = self._one(name)
        try:
            return None if value is None else bytes(value).decode("utf-8")
        except UnicodeDecodeError as error:
            raise InputError(f"{name} is not valid UTF-8.") from error

    def _one(self, name: str) -> Any:
        if name not in self.request:
            return None
        values = self.request[name][self.index]
        if len(values) != 1:
            raise InputError(f"{name} should hold one value a row, not {len(values)}.")
        return values[0]


def _each_row(
    requests: Sequence[Request], read: Callable[[_Row], Any], run: Callable[[list[Any]], list[Any]]
) -> list[list[Any]]:
    """Run every readable row of every request as one batch. The others get a failed `Score`."""
    replies: list[list[Any]] = [[None] * len(next(iter(r.values()))) for r in requests]
    items = {}
    for at, request in enumerate(requests):
        for index in range(len(replies[at])):
            try:
                items[at, index] = read(_Row(request, index))
            except InputError as error:
                replies[at][index] = Score.failed("error", str(error))
    for (at, index), result in zip(items, run(list(items.values())), strict=True):
        replies[at][index] = result
    return replies


def _rewards(scores: Sequence[Score], missing: float) -> Reply:
    """Upstream's client reads the first output as the reward."""
    rewards = [[missing if score.reward is None else score.reward] for score in scores]
    return {
        "REWARDS": np.array(rewards, dtype=np.float32),
        "TRANSCRIPTS": _strings([score.transcript or "" for score in scores]),
    }


def _strings(texts: Sequence[str]) -> np.ndarray:
    return np.array([[text.encode("utf-8", "replace")] for text in texts], dtype=object)
