"""How tokens are drawn. Light to import."""

from __future__ import annotations

from dataclasses import dataclass

from reward_server.errors import InputError

MAX_TEMPERATURE = 100
MAX_REPETITION_WINDOW = 1000


@dataclass(frozen=True)
class Sampling:
    """How each token is drawn from the policy's distribution. It checks itself when it is made."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # no limit
    # CosyVoice's rule: top_p counts within the whole distribution, not within the top k. A draw
    # that occurs `repetition_limit` times in the window is banned, and made again from the whole.
    repetition_aware: bool = False
    repetition_window: int = 10  # the most recent tokens
    repetition_limit: int = 1
    # The logit of a token that the prompt or the speech already has is made smaller by this factor.
    repetition_penalty: float = 1.0
    # Whether a frame's later codes are drawn in this way too, and not as their model is served.
    whole_frames: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.temperature < MAX_TEMPERATURE:
            raise InputError(
                f"The temperature is {self.temperature}, but must be above 0 and below "
                f"{MAX_TEMPERATURE}."
            )
        if not 0 < self.top_p <= 1:
            raise InputError(f"Top-p is {self.top_p}, but must be above 0 and at most 1.")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise InputError(f"Top-k is {self.top_k}, but must be a whole number, or 0 for all.")

    def describe(self) -> str:
        words = (
            f"temperature {self.temperature:g}, top-p {self.top_p:g}, top-k {self.top_k or 'all'}"
        )
        if self.repetition_penalty != 1:
            words += f", repetition penalty {self.repetition_penalty:g}"
        if self.repetition_aware:
            words += f", no repeats within {self.repetition_window} tokens"
            if self.repetition_limit > 1:
                words += f" beyond {self.repetition_limit}"
        return words
