"""Train a speech-token language model on the reward server's scores, and evaluate it."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reward_server.errors import SpeechGrpoError, explain_missing

if TYPE_CHECKING:
    from training.api.comparison import compare
    from training.api.evaluation import evaluate
    from training.api.export import export
    from training.api.training import finetune, train

__all__ = ["compare", "evaluate", "export", "finetune", "train"]

# Imported on first use, since they take seconds and the bare install lacks what they need.
_LAZY = {
    "compare": "training.api.comparison",
    "evaluate": "training.api.evaluation",
    "export": "training.api.export",
    "finetune": "training.api.training",
    "train": "training.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing("train"):
        function = getattr(importlib.import_module(_LAZY[name]), name)
    return globals().setdefault(name, _naming_arguments(function))


def _naming_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """The commands share these functions, whose messages name `--set` and `--output` for them."""

    @functools.wraps(function)
    def for_programs(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except SpeechGrpoError as error:
            message = re.sub(r"--set (?=[\w.]+=)", "the setting ", str(error))
            error.args = (re.sub(r"--output\b(?! DIR)", "`output`", message),)
            raise

    for_programs.__module__ = __name__  # where pickle looks for it
    return for_programs


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
