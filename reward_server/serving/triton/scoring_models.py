"""The scoring models: their tensors, and requests to rollouts and back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from reward_server.audio.io import SPEECH_RATE
from reward_server.client.tensors import RequestRow, TensorSpec
from reward_server.client.wire import (
    NO_REWARD,
    NO_SEED,
    REWARD_MODEL,
    fields_from_json,
    score_to_json,
    shortcuts_from_json,
)
from reward_server.errors import InputError
from reward_server.limits import MAX_IDS, check_rollout
from reward_server.records import Rollout, Score, Token, readable, with_results
from reward_server.serving.dispatcher import Dispatcher
from reward_server.serving.metrics import ServerMetrics
from reward_server.serving.triton.requests import (
    QueuedModel,
    TritonReply,
    TritonRequest,
    failure_reply,
    read_rows,
    string_tensor,
)
from reward_server.serving.workers.bundles import bundle_clips
from reward_server.serving.workers.jobs import SpokenClip
from reward_server.serving.workers.pool import WorkerPool

SCORING_MODELS = ("token2wav_asr", "sensevoice", REWARD_MODEL)
_SENSEVOICE_LANGUAGES = {3: "zh", 4: "en", 7: "yue", 11: "ja", 12: "ko"}  # by its own ids


class ScoringModels:
    """Answers requests to upstream's `token2wav_asr` and `sensevoice`, and to our `reward`."""

    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher, metrics: ServerMetrics) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._digest = pool.fingerprint().digest

    def by_name(self) -> dict[str, QueuedModel]:
        token2wav_asr = QueuedModel(
            inputs=[
                TensorSpec("TOKENS", np.int32),
                TensorSpec("TOKEN_LENS", np.int32),
                TensorSpec("GT_TEXT", bytes),
            ],
            outputs=[TensorSpec("REWARDS", np.float32), TensorSpec("TRANSCRIPTS", bytes)],
            answer=self._answer_token2wav_asr,
        )
        sensevoice = QueuedModel(
            inputs=[
                TensorSpec("WAV", np.float32),
                TensorSpec("WAV_LENS", np.int32),
                TensorSpec("LANGUAGE", np.int32),
                TensorSpec("TEXT_NORM", np.int32),  # As upstream, it writes numbers as spoken.
            ],
            outputs=[TensorSpec("TRANSCRIPTS", bytes)],
            answer=self._answer_sensevoice,
        )
        reward = QueuedModel(
            inputs=[
                TensorSpec("GT_TEXT", bytes),
                TensorSpec("TOKENS", np.int32, optional=True),
                TensorSpec("TOKEN_LENS", np.int32, optional=True),
                TensorSpec("CODEBOOKS", np.int32, optional=True),
                TensorSpec("COMPLETION", bytes, optional=True),
                TensorSpec("WAV", np.float32, optional=True),
                TensorSpec("WAV_LENS", np.int32, optional=True),
                TensorSpec("TRANSCRIPT", bytes, optional=True),
                TensorSpec("PINYIN", bytes, optional=True),
                TensorSpec("GROUP", bytes, optional=True),
                TensorSpec("VOICE", bytes, optional=True),
                TensorSpec("SEED", np.int64, optional=True),
                TensorSpec("TRUNCATED", np.bool_, optional=True),
                TensorSpec("SHORTCUTS", bytes, optional=True),
                TensorSpec("LANGUAGE", bytes, optional=True),
                TensorSpec("PROMPT_AUDIO", bytes, optional=True),
                TensorSpec("FIELDS", bytes, optional=True),
                TensorSpec("MEASURE", bytes, optional=True),
                TensorSpec("KEEP_SPEECH", bytes, optional=True),
            ],
            outputs=[
                TensorSpec("REWARDS", np.float32),
                TensorSpec("TRANSCRIPTS", bytes),
                TensorSpec("STATUS", bytes),
                TensorSpec("DETAILS", bytes),
                TensorSpec("FINGERPRINT", bytes),
            ],
            answer=self._answer_reward,
        )
        return {"token2wav_asr": token2wav_asr, "sensevoice": sensevoice, REWARD_MODEL: reward}

    async def score_for_route(self, row: Rollout | Score) -> Score:
        """Score a row of `POST /score`, and count it as one of a model called `score`."""
        (score,) = await self._score("score", [row])
        return score

    async def _answer_token2wav_asr(self, request: TritonRequest) -> TritonReply:
        scores = await self._score("token2wav_asr", read_rows(request, _read_rollout))
        return failure_reply(scores) or _rewards_and_transcripts(scores)

    async def _answer_reward(self, request: TritonRequest) -> TritonReply:
        scores = await self._score(REWARD_MODEL, read_rows(request, _read_rollout))
        reply = _rewards_and_transcripts(scores)
        reply["STATUS"] = string_tensor([score.status for score in scores])
        reply["DETAILS"] = string_tensor([score_to_json(score, self._digest) for score in scores])
        reply["FINGERPRINT"] = string_tensor([self._digest] * len(scores))
        return reply

    async def _answer_sensevoice(self, request: TritonRequest) -> TritonReply:
        rows = read_rows(request, _read_clip)
        clips: list[SpokenClip] = readable(rows)
        heard = await self._dispatcher.run(
            "sensevoice", self._pool.transcribe, clips, bundle_clips(clips)
        )
        transcripts = with_results(rows, iter(heard))
        return failure_reply(transcripts) or {"TRANSCRIPTS": string_tensor(transcripts)}

    async def _score(self, model: str, rows: Sequence[Rollout | Score]) -> list[Score]:
        rollouts: list[Rollout] = readable(rows)
        bundles = self._pool.bundles(rollouts)
        results = await self._dispatcher.run(model, self._pool.score, rollouts, bundles)
        scores = with_results(rows, iter(results))
        for score in scores:
            self._metrics.record_score(score)
        return scores


def _read_rollout(row: RequestRow) -> Rollout:
    seed = row.scalar("SEED")
    rollout = Rollout(
        text=row.text("GT_TEXT") or "",
        tokens=_read_tokens(row) if row.has("TOKENS") else None,
        completion=row.text("COMPLETION"),
        audio=_read_audio(row) if row.has("WAV") else None,
        sample_rate=SPEECH_RATE if row.has("WAV") else None,
        transcript=row.text("TRANSCRIPT"),
        pinyin=row.text("PINYIN") or None,
        group=row.text("GROUP") or None,
        voice=row.text("VOICE") or None,
        seed=None if seed in (None, NO_SEED) else int(seed),
        truncated=bool(row.scalar("TRUNCATED")),
        shortcuts=shortcuts_from_json(row.text("SHORTCUTS")),
        language=row.text("LANGUAGE") or None,
        prompt_audio=bytes(row.scalar("PROMPT_AUDIO") or b"") or None,
        fields=fields_from_json(row.text("FIELDS")),
        measure=bool(row.text("MEASURE")),
        keep_speech=bool(row.text("KEEP_SPEECH")),
    )
    check_rollout(rollout)
    return rollout


def _read_tokens(row: RequestRow) -> list[Token]:
    # One token past the limit is enough to fail the row, and a huge list is never built.
    codes = row.unpadded("TOKENS", "TOKEN_LENS")[: MAX_IDS + 1]
    codebooks = row.scalar("CODEBOOKS")
    if not codebooks or len(codes) > MAX_IDS:
        return codes.tolist()
    if codebooks < 0 or len(codes) % codebooks:
        raise InputError(f"The {len(codes)} TOKENS are not whole frames of {codebooks} CODEBOOKS.")
    return codes.reshape(-1, codebooks).tolist()


def _read_audio(row: RequestRow) -> np.ndarray:
    return row.unpadded("WAV", "WAV_LENS")


def _read_clip(row: RequestRow) -> SpokenClip:
    return SpokenClip(_read_audio(row), _SENSEVOICE_LANGUAGES.get(row.scalar("LANGUAGE")))


def _rewards_and_transcripts(scores: Sequence[Score]) -> TritonReply:
    rewards = [[NO_REWARD if score.reward is None else score.reward] for score in scores]
    return {
        "REWARDS": np.array(rewards, dtype=np.float32),  # Upstream's client reads the first output.
        "TRANSCRIPTS": string_tensor([score.transcript or "" for score in scores]),
    }
