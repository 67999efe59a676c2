"""A model family's speech token ids, and how a policy spells them."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reward_server.records import Rollout, RowError

_PIECE = re.compile(r"<\|s_([0-9]{1,18})\|>|<\|\w+\|>|\S")
END_OF_TEXT = "<|endoftext|>"  # Qwen's own, which pads


def integer_tokens(tokens: Any) -> list[int]:
    """Lists, arrays and tensors alike, as plain integers."""
    try:
        return [
            operator.index(t) for t in (tokens.tolist() if hasattr(tokens, "tolist") else tokens)
        ]
    except TypeError as error:
        raise RowError("error", f"Tokens must be a flat list of integers: {error}.") from error


@dataclass(frozen=True)
class Vocabulary:
    """Ids count from the first speech token: the codes, then the stops, then the markers."""

    codes: int
    stops: tuple[str, ...]
    markers: tuple[str, ...]  # prompt structure, never audio
    first_hugging_face_id: int

    @property
    def spellings(self) -> list[str]:
        return [*(f"<|s_{code}|>" for code in range(self.codes)), *self.stops, *self.markers]

    @property
    def stop_ids(self) -> range:
        return range(self.codes, self.codes + len(self.stops))

    @property
    def not_speech(self) -> int:
        """The id that stands for any token of a completion that is neither a code nor a stop."""
        return self.stop_ids.stop

    @cached_property
    def _named(self) -> dict[str, int]:
        return {END_OF_TEXT: self.codes} | dict(zip(self.stops, self.stop_ids, strict=True))

    def ids(self, rollout: Rollout) -> list[int]:
        """The ids of a rollout that has tokens or a completion, not yet checked for range."""
        if rollout.completion is not None:
            return [
                int(piece[1]) if piece[1] else self._named.get(piece[0], self.not_speech)
                for piece in _PIECE.finditer(rollout.completion)
            ]
        return integer_tokens(rollout.tokens)

    def audio_codes(self, ids: Iterable[int], max_tokens: int) -> tuple[int, ...]:
        """Drop trailing stops and check the rest, so that only valid codes reach a device."""
        codes = list(ids)
        if codes and not 0 <= min(codes) <= max(codes) < self.not_speech + len(self.markers):
            raise RowError("error", self._explain(min(codes) if min(codes) < 0 else max(codes)))
        while codes and codes[-1] in self.stop_ids:
            codes.pop()
        if not codes:
            raise RowError("empty", "The rollout has no speech tokens.")
        if len(codes) > max_tokens:
            raise RowError("too_long", f"{len(codes)} tokens, over the limit of {max_tokens}.")
        if max(codes) >= self.codes:
            position = next(at for at, code in enumerate(codes) if code >= self.codes)
            raise RowError("invalid_token", f"The token at position {position} is not speech.")
        return tuple(codes)

    def _explain(self, stray: int) -> str:
        if stray < 0:
            cause = "It looks like padding or an ignored label: send only the real tokens."
        elif stray >= self.first_hugging_face_id:
            cause = f"It looks like a Hugging Face id: subtract {self.first_hugging_face_id}."
        else:
            cause = "It may be a text token's id, or come from another model family."
        return f"Token {stray} is outside the speech codes 0 to {self.codes - 1}. {cause}"


COSYVOICE2 = Vocabulary(
    codes=6561,
    stops=("<|eos1|>", "<|eos2|>", "<|eos3|>"),
    markers=("<|sos|>", "<|task_id|>"),
    first_hugging_face_id=151663,
)
