"""Text normalisation: numbers to words, traditional to simplified, no punctuation."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from importlib.metadata import version

from reward_server.extras import explain_missing
from reward_server.files.atomic import atomic_path
from reward_server.files.cache import cache_entry

Normaliser = Callable[[str], str]

END_OF_INSTRUCTION = "<|endofprompt|>"
# CosyVoice2's tags for breaths, laughs and emphasis, in the order that decides their token ids.
CONTROL_TAGS = (
    *("[breath]", "<strong>", "</strong>", "[noise]", "[laughter]", "[cough]", "[clucking]"),
    *("[accent]", "[quick_breath]", "<laughter>", "</laughter>", "[hissing]", "[sigh]"),
    *("[vocalized-noise]", "[lipsmack]", "[mn]"),
)
_UNSPOKEN = re.compile("|".join([r"<\|\w+\|>", *map(re.escape, CONTROL_TAGS)]))


def has_speech(text: str) -> bool:
    """Whether any letter or digit is left once the instruction and the tags are gone."""
    return any(c.isalnum() for c in _UNSPOKEN.sub("", text.rpartition(END_OF_INSTRUCTION)[2]))


def wetext_normaliser() -> Normaliser:
    import wetext

    return wetext.Normalizer(
        lang="zh", operator="tn", traditional_to_simple=True, full_to_half=True, remove_puncts=True
    ).normalize


def upstream_normaliser() -> Normaliser:
    """WeTextProcessing with the options of CosyVoice's recipe."""
    with explain_missing("upstream"):
        from tn.chinese.normalizer import Normalizer

    logging.getLogger("wetext").setLevel(logging.WARNING)
    options = {"remove_erhua": False, "remove_interjections": False, "remove_puncts": True}
    # It ignores its options when it finds grammars in `cache_dir`, as it does in the default one.
    with cache_entry(f"wetextprocessing-{version('WeTextProcessing')}") as grammars:
        if not grammars.exists():
            with atomic_path(grammars) as draft:
                Normalizer(cache_dir=str(draft), overwrite_cache=True, **options)
        return Normalizer(cache_dir=str(grammars), **options).normalize
