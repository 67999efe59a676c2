"""The labels from which Spark-TTS makes up a voice."""

from __future__ import annotations

import random
from typing import NamedTuple

from reward_server.errors import InputError

GENDERS = ("female", "male")
LEVELS = ("very_low", "low", "moderate", "high", "very_high")


class Style(NamedTuple):
    gender: int
    pitch: int
    speed: int

    @classmethod
    def parse(cls, text: str) -> Style:
        try:
            gender, pitch, speed = (word.strip().lower() for word in text.split(","))
            return cls(GENDERS.index(gender), LEVELS.index(pitch), LEVELS.index(speed))
        except ValueError:
            raise InputError(
                f"{text!r} is not GENDER,PITCH,SPEED. The first is {' or '.join(GENDERS)}, and "
                f"the others are each one of: {', '.join(LEVELS)}."
            ) from None

    @classmethod
    def drawn(cls, rng: random.Random) -> Style:
        return cls(*(rng.randrange(len(labels)) for labels in (GENDERS, LEVELS, LEVELS)))
