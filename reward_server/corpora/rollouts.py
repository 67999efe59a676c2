"""A corpus as rollouts to score, and the score files that are made from them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from reward_server.audio.io import MAX_SPEECH_SECONDS, SPEECH_RATE
from reward_server.corpora.audio_sources import AudioSource
from reward_server.corpora.columns import column_key
from reward_server.corpora.corpus import Corpus
from reward_server.corpora.example import Example
from reward_server.corpora.messages import are_messages
from reward_server.corpora.rows import TableRow, is_blank, parse_label
from reward_server.errors import InputError, RunOnError
from reward_server.limits import MAX_IDS
from reward_server.records import Rollout, Score, Token, codebooks_of

SCORE_FILE_VERSION = 1
FRAMES_VERSION = 2  # of a row whose tokens are frames, which an earlier release cannot score
_TOKEN_COLUMNS = ("tokens", "code", "completion")
_VERL_COMPLETION = "output"  # in the rollouts that verl dumps, beside `gts`
# A score has these too, but they may be a row's input, which an unset one must not erase.
_INPUT_COLUMNS = ("voice", "transcript", "truncated")
_OWN_TRANSCRIPT = "own_transcript"  # marks a scored row whose transcript came with its audio
_OWN_COLUMNS = (*_TOKEN_COLUMNS, "group", "seed", "format_version", _OWN_TRANSCRIPT)
_SCORE_COLUMNS = tuple(field.name for field in fields(Score) if field.name != "speech")


def read_rollouts(corpus: Corpus, start: int = 0) -> Iterator[tuple[TableRow, Rollout | Score]]:
    """Pair each row with its rollout, or with a failed score that says what is wrong with it."""
    for row in itertools.islice(corpus.rows(), start, None):
        try:
            yield row, _parse_rollout(corpus.parse(row), row)
        except RunOnError as error:
            yield row, Score.failed("too_long", str(error))
        except InputError as error:
            message = str(error)
            yield row, Score.failed("error", re.sub("^the ", "The ", message), cause="input")


def has_tokens(row: TableRow) -> bool:
    return bool(_token_columns(row))


def has_own_transcript(example: Example, row: TableRow) -> bool:
    """Tell whether a row brings audio with a transcript, other than that of an earlier score."""
    is_earlier_result = row.get("format_version") is not None and not row.get(_OWN_TRANSCRIPT)
    has_both = example.audio is not None and not is_blank(example.transcript)
    return has_both and not is_earlier_result and not has_tokens(row)


def with_score(
    columns: Mapping[str, Any], score: Score, own_transcript: bool = False
) -> dict[str, Any]:
    """Make a row of a score file. What an earlier score left among `columns` is replaced."""
    cells = (cell for name, cell in columns.items() if column_key(name) in _TOKEN_COLUMNS)
    version = FRAMES_VERSION if any(map(_holds_frames, cells)) else SCORE_FILE_VERSION
    added = score.as_dict() | {"format_version": version}
    if own_transcript:
        added[_OWN_TRANSCRIPT] = True
    kept = {}
    for name, value in columns.items():
        key = column_key(name)
        if key not in added:
            kept[name] = _without_bytes(value)
        elif key in _INPUT_COLUMNS and added[key] is None:
            added[key] = value
    return kept | added


def _without_bytes(cell: Any) -> Any:
    """JSON cannot hold embedded audio. What is left fails if it is scored again, as it should."""
    if isinstance(cell, bytes):
        return {"bytes": None}
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):
        return cell | {"bytes": None}
    return cell


def _parse_rollout(example: Example, row: TableRow) -> Rollout:
    text = row.cells.get(example.columns.get("text", "text"))
    if text is None:
        raise InputError(f"The row has no text. It has: {', '.join(row.fields)}.")
    is_scored = "format_version" in row.cells
    left_out = (*_OWN_COLUMNS, *_token_columns(row), *(_SCORE_COLUMNS if is_scored else ()))
    group, seed = row.get("group"), row.get("seed")
    # A score file names the voice that was drawn, unless the row's own prompt was used.
    has_own_prompt = example.prompt_audio is not None and not (is_scored and example.voice)
    speech = _speech_argument(example, row)
    is_audible = list(speech) != ["transcript"]
    return Rollout(
        example.text if isinstance(text, dict) or are_messages(text) else text,
        **speech,
        pinyin=example.pinyin,
        language=example.language,
        group=None if group is None else parse_label(group),
        voice=None if has_own_prompt else example.voice,
        prompt_audio=_prompt(example) if has_own_prompt and is_audible else None,
        seed=None if seed is None else _parse_integer(seed, "seed"),
        truncated=example.truncated,
        fields={
            name: value
            for name, value in example.fields.items()
            if column_key(name) not in left_out
        },
    )


def _prompt(example: Example) -> Any:
    """A file is left to the scorer, which reads it only if the row needs its voice."""
    assert example.prompt_audio is not None
    return example.prompt_audio.whole_file or example.prompt_content()


def _token_columns(row: TableRow) -> list[str]:
    columns = [column for column in _TOKEN_COLUMNS if row.cells.get(column) is not None]
    if not columns and "gts" in row.cells and _VERL_COMPLETION in row.cells:
        return [_VERL_COMPLETION]
    return columns


def _speech_argument(example: Example, row: TableRow) -> dict[str, Any]:
    """Return the keyword arguments of `Rollout` that carry the row's speech."""
    token_columns = _token_columns(row)
    columns = [column for column in token_columns if not is_blank(row.cells[column])]
    # Beside tokens, a column such as `wav` or `path` is where they came from.
    if example.audio and (not columns or example.columns["audio"] == "audio"):
        columns.append("audio")
    if not columns and example.transcript:  # A score file has one beside the speech.
        columns = ["transcript"]
    if not columns:  # A lone blank cell is an attempt that says nothing.
        columns = token_columns
    if not columns and example.transcript is not None:
        columns = ["transcript"]
    if len(columns) != 1:
        raise InputError(
            "A row needs exactly one of tokens (or code), completion, audio and transcript; "
            f"this one has {' and '.join(columns) or 'none'}."
        )

    (column,) = columns
    if column == "audio" and example.audio:
        own = {"transcript": example.transcript} if has_own_transcript(example, row) else {}
        return _audio_arguments(example.audio) | own
    value = row.cells[column]
    if column in ("tokens", "code"):
        return {"tokens": _parse_tokens(value, column)}
    if not isinstance(value, str):
        raise InputError(f"{column} must be a string, not {type(value).__name__}.")
    return {"transcript" if column == "transcript" else "completion": value}


def _audio_arguments(audio: AudioSource) -> dict[str, Any]:
    if audio.whole_file:
        return {"audio": audio.whole_file}
    try:
        return {"audio": audio.read(MAX_SPEECH_SECONDS).at(SPEECH_RATE), "sample_rate": SPEECH_RATE}
    except InputError as reason:
        raise type(reason)(f"Cannot use {audio.name}: {reason}.") from reason


def _holds_frames(cell: Any) -> bool:
    """In a text, "[[1, 2, 3]]" is a batch of one row, and "[[1], [2]]" a column."""
    if isinstance(cell, str):
        return bool(re.match(r"\s*\[\s*\[\s*[-0-9.]+[\s,;]+[-0-9][^][]*\][\s,;]*\[", cell))
    return bool(codebooks_of(cell))


def _parse_tokens(value: Any, column: str) -> list[Token]:
    if not _holds_frames(value):
        return _parse_codes(value, column)
    if isinstance(value, str):
        matches = itertools.islice(re.finditer(r"[^][\s,;][^][]*", value), MAX_IDS + 1)
        value = [match[0] for match in matches]
    return [_parse_codes(frame, column) for frame in value]


def _parse_codes(value: Any, column: str) -> list[int]:
    if isinstance(value, str):  # "[1, 2, 3]" or "1 2 3" in a cell
        # One token past the limit is enough to fail the row.
        matches = itertools.islice(re.finditer(r"[^\s,;\[\]]+", value), MAX_IDS + 1)
        value = [match[0] for match in matches]
    if not isinstance(value, list):
        raise InputError(f"{column} must be a list of integers, not {value!r}.")
    return [token if type(token) is int else _parse_integer(token, column) for token in value]


def _parse_integer(value: Any, column: str) -> int:
    """Accept 12.0 as well as 12, since pandas writes that in a column that has gaps."""
    if re.fullmatch(r"-?[0-9]{1,18}(\.0*)?", str(value).strip()):
        return int(str(value).partition(".")[0])
    raise InputError(f"{column} holds {str(value)[:40]!r}, which is not an integer.")
