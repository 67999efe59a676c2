"""Each recording is read once, heard and turned into tokens. Both results are cached by content."""

from __future__ import annotations

import hashlib
import json
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from reward_server.audio import MAX_PROMPT_SECONDS, SPEECH_RATE, Audio, usable_prompt
from reward_server.corpora import Example
from reward_server.errors import InputError
from reward_server.families import PromptEncoder, encode_recordings
from reward_server.files import cache_entry, value_digest
from reward_server.records import Rollout, Token
from reward_server.scoring import Scorer
from training.data.texts import why_unusable
from training.supervised.corpus import audio_digests

CACHE_FILE = "recordings/v1.sqlite"
LONGEST_TEXT = 1000  # characters, which is more than a clip can say
_BUSY_SECONDS = 600  # for which another run may be writing the cache


class ExaminedClip(NamedTuple):
    """What a recording holds. One with a `fault` has nothing else."""

    fault: str | None = None
    seconds: float = 0
    codes: Sequence[Token] = ()
    speaker: Sequence[
        float
    ] = ()  # the tokens or the vector by which a policy is told the voice, if it is
    transcript: str | None = None
    error_rate: float | None = None  # None if it was not heard


class ClipCache:
    """JSON values by key, in one file however many there are."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS clips (key BLOB PRIMARY KEY, value TEXT)")

    @classmethod
    @contextmanager
    def opened(cls, path: Path | None = None) -> Iterator[ClipCache]:
        if path is None:
            with cache_entry(CACHE_FILE) as path:
                pass
        try:
            with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as database:
                yield cls(database)
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot use the cache {path}: {error}. Delete it, or set SPEECH_GRPO_CACHE to a "
                "folder on a local disk that has room."
            ) from error

    def get(self, keys: Mapping[int, bytes]) -> dict[int, Any]:
        query = "SELECT value FROM clips WHERE key = ?"
        found = {row: self._database.execute(query, [key]).fetchone() for row, key in keys.items()}
        return {row: json.loads(value[0]) for row, value in found.items() if value}

    def put(self, keys: Mapping[int, bytes], values: Mapping[int, Any]) -> None:
        pairs = [(keys[row], json.dumps(value)) for row, value in values.items()]
        with self._database:
            self._database.executemany("REPLACE INTO clips VALUES (?, ?)", pairs)


class ClipExaminer:
    """Examines a batch of clips at a time. Without a `scorer`, it does not hear them."""

    def __init__(
        self, encoder: PromptEncoder, scorer: Scorer | None, cache: ClipCache, token_pattern: str
    ) -> None:
        self._encoder = encoder
        self._scorer = scorer
        self._cache = cache
        self._own_tokens = re.compile(token_pattern)
        self._hearing = scorer and value_digest(scorer.fingerprint(["recogniser"]).to_json())

    def __call__(self, examples: Sequence[Example]) -> list[ExaminedClip]:
        faults = {row: fault for row, each in enumerate(examples) if (fault := self._fault(each))}
        code_keys, hearing_keys = {}, {}
        for row, (each, digest) in enumerate(zip(examples, audio_digests(examples), strict=True)):
            if row not in faults:
                code_keys[row] = _key(self._encoder.fingerprint, digest)
                if self._scorer:
                    said = each.text, each.language, each.pinyin
                    hearing_keys[row] = _key(self._hearing, digest, said)
        encoded, heard = self._cache.get(code_keys), self._cache.get(hearing_keys)

        unread = sorted((code_keys.keys() - encoded) | (hearing_keys.keys() - heard))
        with ThreadPoolExecutor() as pool:
            results = pool.map(self._audio_or_fault, [examples[row] for row in unread])
        clips = {}
        for row, result in zip(unread, results, strict=True):
            if isinstance(result, str):
                faults[row] = result
            else:
                clips[row] = result

        def add(known: dict[int, Any], keys: dict[int, bytes], work: Callable[..., Any]) -> None:
            if new := {row: clip for row, clip in clips.items() if row in keys.keys() - known}:
                values = work(new)
                self._cache.put(keys, values)
                known |= values

        add(encoded, code_keys, self._encode)
        add(heard, hearing_keys, lambda new: self._hear(new, examples))
        return [
            ExaminedClip(faults[row])
            if row in faults
            else ExaminedClip(None, *encoded[row], *heard.get(row, ()))
            for row in range(len(examples))
        ]

    def _fault(self, example: Example) -> str | None:
        if example.audio is None:
            return "its row holds no audio"
        if reason := why_unusable(example, LONGEST_TEXT):
            return f"its text cannot be used ({reason})"
        if token := self._own_tokens.search(example.text + example.instruction):
            return f"its text has {token[0]}, which steers the policy"
        return None

    def _audio_or_fault(self, example: Example) -> Audio | str:
        rate = getattr(self._encoder, "sample_rate", SPEECH_RATE)
        try:
            return Audio(read_clip(example).at(rate), rate)
        except InputError as reason:
            return str(reason)

    def _encode(self, clips: Mapping[int, Audio]) -> dict[int, Any]:
        prompts = encode_recordings(self._encoder, list(clips.values()))
        return {
            row: (clip.seconds, prompt.tokens.tolist(), prompt.speaker.tolist())
            for (row, clip), prompt in zip(clips.items(), prompts, strict=True)
        }

    def _hear(self, clips: Mapping[int, Audio], examples: Sequence[Example]) -> dict[int, Any]:
        """A clip on which the recogniser fails is left out, to be tried again another time."""
        assert self._scorer is not None
        scores = self._scorer.score(as_rollout(examples[row], clip) for row, clip in clips.items())
        return {
            row: (score.transcript, score.error_rate)
            for row, score in zip(clips, scores, strict=True)
            if score.status == "ok"
        }


def as_rollout(example: Example, clip: Audio) -> Rollout:
    columns = example.reward_columns
    return Rollout(example.text, audio=clip.samples, sample_rate=clip.rate, **columns)


def read_clip(example: Example) -> Audio:
    """Read a row's recording at its own rate. An `InputError` gives only the reason."""
    assert example.audio is not None
    return usable_prompt(example.audio.read(MAX_PROMPT_SECONDS))


def _key(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:16]
