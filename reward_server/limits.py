"""Limits on rows, requests, audio and files. All are far above real use."""

from __future__ import annotations

import re
from operator import length_hint

from reward_server.records import Rollout, RowError, codebooks_of

MAX_IDS = 65_536  # in a row, with its stops, its padding and every code of a frame
MAX_COMPLETION_CHARACTERS = 32 * MAX_IDS
MAX_TEXT_CHARACTERS = 4000  # of a text or transcript; five minutes of speech is about 1,500
MAX_FIELD_CHARACTERS = 65_536  # of a group, a voice's name or pinyin
MAX_FIELDS_CHARACTERS = 1 << 20  # of a row's other columns, as JSON, when sent to a server
MAX_PROMPT_MIB = 32  # of a row's own prompt
MAX_REQUEST_MIB = 128
MAX_QUEUED_REQUESTS = 4096
MAX_GROWTH_MIB = 4096  # of a worker's host memory

MIN_SAMPLE_RATE = 4000
MAX_SAMPLE_RATE = 384_000
MAX_AUDIO_SAMPLES = 120_000_000  # in all channels; 300 s of stereo at 192 kHz are just fewer
MAX_PACKED_CLIP_MIB = 64  # of a prompt in an archive

MAX_LINE_MIB = 32  # A line of JSON may hold a prompt's samples.
MAX_CONFIG_MIB = 1  # of a recipe, a reward file or a model's configuration
MAX_YAML_VALUES = 100_000  # with aliases and references written out
MAX_NESTING = 32  # levels of JSON, TOML or YAML
MAX_DIGITS = 100  # of an integer in those
TOO_DEEP = f"it is nested over {MAX_NESTING} levels deep, which is the limit"
TOO_MANY_DIGITS = f"an integer has over {MAX_DIGITS} digits, which is the limit"

LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_CHARACTER_LIMITS = {
    "text": MAX_TEXT_CHARACTERS,
    "transcript": MAX_TEXT_CHARACTERS,
    "pinyin": MAX_FIELD_CHARACTERS,
    "group": MAX_FIELD_CHARACTERS,
    "voice": MAX_FIELD_CHARACTERS,
}


def check_rollout(rollout: Rollout) -> None:
    """Raise `RowError` if a row is over a limit, or has a field that is not valid Unicode.

    Call it before work that grows with the row.
    """
    if length_hint(rollout.tokens) * (codebooks_of(rollout.tokens) or 1) > MAX_IDS:
        raise RowError("too_long", f"The row has over {MAX_IDS} tokens, which is the limit.")
    if len(rollout.completion or "") > MAX_COMPLETION_CHARACTERS:
        raise RowError(
            "too_long",
            f"The completion has over {MAX_COMPLETION_CHARACTERS} characters, which is the limit.",
        )
    if isinstance(rollout.prompt_audio, bytes) and len(rollout.prompt_audio) > MAX_PROMPT_MIB << 20:
        raise RowError(
            "error", f"The prompt is over {MAX_PROMPT_MIB} MiB, which is the limit.", cause="input"
        )
    if isinstance(rollout.group, int) and abs(rollout.group) >= 10**MAX_DIGITS:
        raise RowError("error", f"The group cannot be used: {TOO_MANY_DIGITS}.", cause="input")
    for name, limit in _CHARACTER_LIMITS.items():
        value = getattr(rollout, name)
        if isinstance(value, str) and len(value) > limit:
            raise RowError(
                "error",
                f"The {name} has {len(value)} characters. The limit is {limit}.",
                cause="input",
            )
    for name in (*_CHARACTER_LIMITS, "completion"):
        if problem := unicode_problem(name, getattr(rollout, name)):
            raise RowError("error", problem, cause="input")


def unicode_problem(name: str, value: object) -> str | None:
    """Return a message if the field of this name holds a lone surrogate, and otherwise None.

    JSON escapes, file names and arguments can bring one, and no tokenizer or encoding takes it.
    """
    if not isinstance(value, str) or not (match := LONE_SURROGATE.search(value)):
        return None
    return (
        f"The {name} is not valid Unicode: character {match.start() + 1} is the lone surrogate "
        f"U+{ord(match[0]):04X}. It is half of a character, or a byte that is not UTF-8. "
        "Remove or retype it."
    )
