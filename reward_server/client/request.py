"""Rollouts as requests to the `reward` model, in Triton's binary tensor format."""

from __future__ import annotations

import itertools
import json
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reward_server.audio.io import prompt_content, rollout_audio
from reward_server.client.wire import NO_SEED, fields_to_json, shortcuts_to_json
from reward_server.errors import InputError
from reward_server.limits import check_rollout
from reward_server.records import Rollout, RowError, codebooks_of, integer_tokens
from reward_server.runtime.batching import padded_batches

MAX_REQUEST_BYTES = 32_000_000  # unless the server's limit is lower
_DATATYPES = {"int32": "INT32", "int64": "INT64", "float32": "FP32", "bool": "BOOL"}
_LENGTH_TENSORS = {"TOKENS": "TOKEN_LENS", "WAV": "WAV_LENS"}

Column = np.ndarray | list[str] | list[bytes]  # one tensor's values, for every row


@dataclass(frozen=True)
class SpeechInput:
    """A rollout's speech, in whichever form it has, and the input tensor that carries it."""

    tensor_name: str
    value: np.ndarray | str
    # What the row brings besides, by tensor. A request has a tensor only if a row needs it.
    extras: Mapping[str, bytes] = field(default_factory=dict)
    codebooks: int = 0  # If its tokens are frames, `value` has one frame's codes after another's.

    @classmethod
    def of(cls, rollout: Rollout) -> SpeechInput:
        """Raise `RowError` if the rollout cannot be sent."""
        check_rollout(rollout)
        return replace(cls._of_speech(rollout), extras=_extras(rollout))

    @property
    def size(self) -> int:
        """The most bytes that it takes. A token, a sample and a character each take up to four."""
        return 4 * len(self.value) + sum(map(len, self.extras.values()))

    @classmethod
    def _of_speech(cls, rollout: Rollout) -> SpeechInput:
        if rollout.completion is not None:
            return cls("COMPLETION", rollout.completion)
        if rollout.audio is not None:
            return cls("WAV", rollout_audio(rollout.audio, rollout.sample_rate))
        if rollout.transcript is not None:
            return cls("TRANSCRIPT", rollout.transcript)
        tokens = integer_tokens(rollout.tokens)
        codebooks = codebooks_of(tokens)
        codes = list(itertools.chain(*tokens)) if codebooks else tokens
        if codes and max(map(abs, codes)) >= 2**31:
            raise RowError(
                "error", "A token does not fit in 32 bits, so it is no speech code.", cause="input"
            )
        return cls("TOKENS", np.array(codes, dtype=np.int32), codebooks=codebooks)


@dataclass(frozen=True)
class EncodedRequest:
    """The body of an HTTP request: a JSON header, and then each tensor's bytes."""

    body: bytes
    header_length: int

    @property
    def headers(self) -> dict[str, str]:
        return {"Inference-Header-Content-Length": str(self.header_length)}


def split_into_requests(
    speech: Mapping[int, SpeechInput], max_rows: int, max_bytes: int
) -> list[list[int]]:
    """Group row numbers into requests that each hold one form of speech and fit the limits."""
    rows_by_tensor: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
    for row, speech_input in speech.items():
        rows_by_tensor[speech_input.tensor_name, "TRANSCRIPT" in speech_input.extras].append(row)

    requests = []
    for rows in rows_by_tensor.values():
        lengths = [speech[row].size for row in rows]
        for indices in padded_batches(lengths, max_bytes):
            batch = [rows[index] for index in indices]
            for start in range(0, len(batch), max_rows):
                requests.append(batch[start : start + max_rows])
    return requests


def encode_request(rollouts: Sequence[Rollout], speech: Sequence[SpeechInput]) -> EncodedRequest:
    """Encode rollouts that all have the same form of speech."""
    inputs = []
    blobs = []
    columns = _common_columns(rollouts) | _speech_columns(speech)
    for name in sorted({name for row in speech for name in row.extras}):
        columns[name] = [row.extras.get(name, b"") for row in speech]
    if any(row.codebooks for row in speech):
        columns["CODEBOOKS"] = np.array([[row.codebooks] for row in speech], np.int32)
    for name, column in columns.items():
        if isinstance(column, list):
            blob = _encode_strings(column)
            tensor = {"shape": [len(column), 1], "datatype": "BYTES"}
        else:
            blob = column.astype(column.dtype.newbyteorder("<"), copy=False).tobytes()
            tensor = {"shape": list(column.shape), "datatype": _DATATYPES[column.dtype.name]}
        inputs.append({"name": name, **tensor, "parameters": {"binary_data_size": len(blob)}})
        blobs.append(blob)
    header = json.dumps({"inputs": inputs, "outputs": [{"name": "DETAILS"}]}).encode()
    return EncodedRequest(b"".join([header, *blobs]), len(header))


def _common_columns(rollouts: Sequence[Rollout]) -> dict[str, Column]:
    seeds = [[NO_SEED if rollout.seed is None else rollout.seed] for rollout in rollouts]
    return {
        "GT_TEXT": [rollout.text for rollout in rollouts],
        "GROUP": ["" if rollout.group is None else str(rollout.group) for rollout in rollouts],
        "PINYIN": [rollout.pinyin or "" for rollout in rollouts],
        "VOICE": [rollout.voice or "" for rollout in rollouts],
        "SEED": np.array(seeds, np.int64),
        "TRUNCATED": np.array([[rollout.truncated] for rollout in rollouts], bool),
    }


def _extras(rollout: Rollout) -> dict[str, bytes]:
    try:
        extras = {"FIELDS": fields_to_json(rollout.fields).encode()}
    except InputError as error:
        raise RowError("error", str(error), cause="input") from error
    extras["LANGUAGE"] = (rollout.language or "").encode()
    extras["SHORTCUTS"] = shortcuts_to_json(rollout.shortcuts).encode()
    extras["MEASURE"] = b"yes" if rollout.measure else b""
    extras["KEEP_SPEECH"] = b"yes" if rollout.keep_speech else b""
    if rollout.prompt_audio is not None:
        extras["PROMPT_AUDIO"] = prompt_content(rollout.prompt_audio)
        if not extras["PROMPT_AUDIO"]:
            raise RowError("error", "Cannot use the row's prompt: it is empty.", cause="input")
    extras = {name: value for name, value in extras.items() if value}
    if rollout.audio is not None and rollout.transcript is not None:
        extras["TRANSCRIPT"] = rollout.transcript.encode()  # An empty one says that none was heard.
    return extras


def _speech_columns(speech: Sequence[SpeechInput]) -> dict[str, Column]:
    name = speech[0].tensor_name
    if name not in _LENGTH_TENSORS:
        return {name: [str(row.value) for row in speech]}
    rows = [np.asarray(row.value) for row in speech]
    width = max(1, *map(len, rows))
    return {
        name: np.stack([np.pad(row, (0, width - len(row))) for row in rows]),
        _LENGTH_TENSORS[name]: np.array([[len(row)] for row in rows], np.int32),
    }


def _encode_strings(texts: Sequence[str | bytes]) -> bytes:
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    return b"".join(struct.pack("<I", len(text)) + text for text in encoded)
