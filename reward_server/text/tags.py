"""The marks in a text that steer a model, and a recogniser's notes. Neither is spoken."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import filterfalse

END_OF_INSTRUCTION = "<|endofprompt|>"
SPECIAL_TOKEN = re.compile(r"<\|[\w/ ]{1,40}\|>")  # which is silent under every family
# A pattern for anything in a tag's brackets, tag or not. It is never split or spelled out.
MARKUP = r"<\|[^|]{1,40}\|>|\[[^\]\s]{1,20}\]|</?[a-z]{1,12}>"

# The sounds that a speaker makes, as recognisers and tags name them in several languages.
_SPEAKERS_SOUND = (
    "(?:laugh|chuckl|giggl|sigh|cough|gasp|groan|grunt|sniff|sniffl|sneez|yawn|sobb?|scoff|breath|"
    "inhal|exhal|whisper|humm?|snort|gulp|hiccup|whistl|scream|moan)(?:e|e?s|ing|ter)?|"
    "cr(?:y|ies|ying)|clear(?:s|ing)? (?:his |her )?throat|lip ?smacks?|"
    "lach(?:t|en)|gelächter|seufzt|hustet|rires?|soupirs?|toux|risas?|suspiros?|risat[ae]|"
    "смех|сме[её]тся|кашель|вздох|笑[声聲い]?|大笑|咳嗽|[叹嘆][气氣]|ため息|웃음|기침|한숨"
)
# A note of speech, such as [inaudible], is not among these, or babble would cost nothing.
_OTHER_SOUND = (
    "music|applause|applauds|clap(?:s|ping)|cheer(?:s|ing)|noises?|static|silence|pause|wind|"
    "(?:blank|no)[ _]audio|beep(?:s|ing)?|click(?:s|ing)?|bells?|chimes?|birds|footsteps|sound|"
    "musik|applaus|musique|applaudissements|m[uú]sica|aplausos|applausi|музыка|аплодисменты|"
    "音[乐樂楽]|掌[声聲]|拍手|음악|박수"
)
_MANNER = (
    "audience|crowd|background|soft|softly|gentle|light|lightly|loud|loudly|quiet|quietly|deep|"
    "deeply|heavy|heavily|sharp|sharply|long|short|nervous|nervously|upbeat|dramatic|piano|intro|"
    "outro|theme|playing|plays|continues|fades|blowing|chirping|ringing|rings"
)
_OPENING, _CLOSING = r"[\[(<*（【]\s?", r"\.?\s?[\])>*）】]"


def _note_of(sound: str) -> str:
    return rf"{_OPENING}(?i:(?:(?:{_MANNER}) ){{0,2}}(?:{sound})(?: (?:{_MANNER}))?{_CLOSING})"


# What a recogniser writes for a sound that is not speech: (laughs), [upbeat music].
NOTE = re.compile(_note_of(f"{_SPEAKERS_SOUND}|{_OTHER_SOUND}"))
_KEY = "enter|return|tab|esc|escape|space|shift|ctrl|alt|del|delete|backspace"
# Whatever has the form of a tag, under any family. A phrase in brackets is an editor's, as are
# [he] and [sic]. Nor are CosyVoice3's pronunciations tags: [j][iang], [EH1].
TAG = re.compile(
    rf"(?={_OPENING})(?:"  # Each has a bracket, and looking for that first is far quicker.
    + "|".join(
        [
            SPECIAL_TOKEN.pattern,
            _note_of(_SPEAKERS_SOUND),
            rf"(?=[\[<【]){NOTE.pattern}",
            r"(?<!\[[a-z]\])(?<!\[[zcs]h\])\[(?:[a-z][a-z0-9-]{3,19}|mn|S[1-9])\]",
            r"\[[A-Za-z]{1,15}(?:_[A-Za-z0-9]{1,15}){1,3}\]",
            rf"<(?!(?:{_KEY})>)/?[a-z][a-z0-9_-]{{1,19}}(?: [a-z:-]+=[^<>]{{1,60}})? ?/?>",
        ]
    )
    + ")"
)
_SPACED_SCRIPT = re.compile("[!-\u0dff]{2}")  # Thai and the scripts of East Asia come later.
_LISTED_TAG = re.compile(r"[^\w\s].{0,58}[^\w\s]")


def without_instruction(text: str) -> str:
    return text.rpartition(END_OF_INSTRUCTION)[2]


def has_speech(text: str) -> bool:
    """Return whether any letter or digit is left once the instruction and the tags are gone."""
    return any(character.isalnum() for character in TAG.sub("", without_instruction(text)))


def check_listed_tag(tag: str) -> str:
    if not _LISTED_TAG.fullmatch(tag):
        raise ValueError(
            f"{tag[:70]!r} is not a tag. Write one of up to 60 characters with its brackets, such "
            "as <laugh> or [sigh]"
        )
    return tag


def listed_tags(tags: Collection[str]) -> re.Pattern[str]:
    """Return a pattern for these tags. A `*` within one stands for any text without brackets."""
    patterns = []
    # A special token is silent anyway, and must stay in the text to name its language.
    for tag in sorted(filterfalse(SPECIAL_TOKEN.fullmatch, tags), key=len, reverse=True):
        inside = r"[^][<>(){}|\n]{0,60}?".join(map(re.escape, tag[1:-1].split("*")))
        patterns.append(re.escape(tag[0]) + inside + re.escape(tag[-1]))
    return re.compile("|".join(patterns) or "(?!)")


def tags_in(text: str, listed: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Return the text's listed tags, and then its others but for special tokens."""
    speech = SPECIAL_TOKEN.sub("", without_instruction(text))
    return listed.findall(speech), TAG.findall(listed.sub("", speech))


def space_for(tag: re.Match[str]) -> str:
    """Return what takes a tag's place. It parts two words, unless it only marks a part of one."""
    text, start, end = tag.string, tag.start(), tag.end()
    is_spaced = _SPACED_SCRIPT.fullmatch(text[start - 1 : start] + text[end : end + 1])
    is_of_pair = tag[0][1] == "/" or f"{tag[0][0]}/{tag[0][1:]}" in text
    return " " if is_spaced and not is_of_pair else ""


def explain_unknown_tag(tag: str) -> str:
    return (
        f"{tag} is not one of this model's tags. If it is not to be spoken, list it in the "
        "reward's [compare] silent_tags. Otherwise, remove its brackets."
    )


def count_noises(tags: Sequence[str]) -> int:
    """Count the tags that take time. A pair such as <strong> and </strong> only marks words."""
    closing = {tag for tag in tags if tag[1] == "/"}
    marking = closing | {tag.replace("/", "", 1) for tag in closing}
    return sum(1 for tag in tags if tag not in marking or NOTE.match(tag.replace("/", "")))
