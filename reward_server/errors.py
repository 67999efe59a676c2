"""The failures that a user can act on. Commands print these without a traceback."""

from __future__ import annotations


class SpeechGrpoError(Exception):
    """A failure whose message names the cause and the way out."""


class InputError(SpeechGrpoError, ValueError):
    """A file, flag or value that cannot be used."""


class RewardServerError(SpeechGrpoError, RuntimeError):
    """No reward could be had: the server is down, refused the request or failed on it."""
