"""What to say when an optional dependency is not installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from reward_server.errors import SpeechGrpoError


class MissingExtraError(SpeechGrpoError, ImportError):
    pass


@contextmanager
def explain_missing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which is not installed. "
            f'In the speech-grpo checkout, run: pip install ".[{extra}]"'
        ) from error
