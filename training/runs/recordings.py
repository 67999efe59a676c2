"""From a corpus of recordings to a run's rows, its held-out recordings and its named voice."""

from __future__ import annotations

import json
import logging
import random
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch

from reward_server.audio import SPEECH_RATE, Audio, write_wav
from reward_server.console import progress_bar
from reward_server.corpora import Example
from reward_server.errors import InputError
from reward_server.families import Prompt, PromptEncoder, load_encoder, model_family
from reward_server.files import atomic_path, json_line, value_digest, write_json, write_json_lines
from reward_server.scoring import Scorer
from reward_server.settings import Settings
from reward_server.text import spoken_key
from reward_server.voices import Voice
from training.data.splits import MAIN_HELD_OUT, MAIN_SET
from training.data.texts import set_aside
from training.evaluation.words import units
from training.policy.folders import policy_class, read_prompt_format
from training.policy.named_voices import read_named_voices, write_named_voice
from training.policy.prompt_format import PromptFormat
from training.policy.tasks import TaskMaker
from training.recipe.judge import judge_settings
from training.recipe.schema import Recipe
from training.runs.folder import RunFolder
from training.runs.record import RunRecord
from training.supervised.corpus import CorpusRow, RecordedCorpus, in_chunks
from training.supervised.examining import ClipCache, ClipExaminer, ExaminedClip, read_clip
from training.supervised.rows import RowTable
from training.supervised.screening import (
    BADLY_HEARD,
    describe_screening,
    is_mismatched,
    usual_rates,
)

logger = logging.getLogger(__name__)

MISMATCH = "it does not say its transcript"
SUSPECT_SHARE = 0.2  # of the clips, if so many are set aside for that
VOICE_CANDIDATES = 32
VOICE_SECONDS = (3, 10)  # of a clip that makes a good prompt
_NAMED_GROUPS = 5


def listener_settings(record: RunRecord, *, as_judge: bool = False) -> Settings:
    """Return those of a scorer that only counts errors, by the run's tags and words."""
    recipe, settings = record.recipe, judge_settings(record.recipe, record.reward)
    if as_judge and recipe.reward.has_judge:
        return settings
    return replace(settings, asr=recipe.reward.asr)


def prepare_recordings(corpus: RecordedCorpus, folder: RunFolder) -> None:
    """Fill a run's folder that has its first policy. The corpus is streamed."""
    with tempfile.TemporaryFile(dir=folder.path) as spool:
        _Preparation(corpus, RunRecord.read(folder), folder, spool).run()


class _Preparation:
    """Keeps a few numbers for each clip. All else that it has learnt of them is in `spool`."""

    def __init__(
        self, corpus: RecordedCorpus, record: RunRecord, folder: RunFolder, spool: IO[bytes]
    ) -> None:
        self._corpus, self._folder, self._spool = corpus, folder, spool
        self._recipe: Recipe = record.recipe
        self._scorer = Scorer.from_settings(listener_settings(record))
        self._family = model_family(self._recipe.model, self._recipe.hub)
        self._encoder = load_encoder(self._scorer.settings, self._scorer.hardware.device)
        self._labels: dict[str, int] = {}  # a number for each set, speaker and language
        self._reasons: Counter[str] = Counter()

    def run(self) -> None:
        self._examine()
        usual = usual_rates(self._rates, self._sources, self._languages)
        self._is_kept = self._is_sound & ~is_mismatched(self._rates, self._units, usual)
        held_out, withheld = self._held_out()
        is_given = self._sets == self._label(MAIN_HELD_OUT)
        self._is_trained = self._is_kept & ~is_given & ~np.isin(self._texts, withheld)
        self._is_held_out = np.isin(np.arange(len(usual)), held_out)

        with atomic_path(self._folder.set_aside) as draft, draft.open("wb") as listing:
            self._list_and_copy(listing)
        self._check_enough_is_left()
        self._write_summary(usual)
        RowTable.write(self._folder.rows, self._rows())

    def _label(self, name: str) -> int:
        return self._labels.setdefault(name, len(self._labels))

    def _examine(self) -> None:
        corpus, numbers = self._corpus, array("d")
        scorer = self._scorer if self._recipe.sft.screen else None
        with ClipCache.opened() as cache, progress_bar("recordings", corpus.size) as bar:
            examine = ClipExaminer(self._encoder, scorer, cache, self._family.token_pattern)
            for rows in in_chunks(corpus):
                for row, clip in zip(rows, examine([row.example for row in rows]), strict=True):
                    text, language = row.example.text, row.language
                    self._spool.write(f"{json.dumps([text, *clip])}\n".encode())
                    rate = np.nan if clip.error_rate is None else clip.error_rate
                    labels = row.set_name, corpus.speaker_of(row), row.source, language
                    numbers.extend([rate, clip.seconds, len(units(text, language))])
                    numbers.extend([_text_number(text), *map(self._label, labels)])
                bar.update(len(rows))
        columns = np.frombuffer(numbers).reshape(-1, 8).T
        self._rates, self._seconds, self._units, self._texts = columns[:4]
        self._sets, self._speakers, self._sources, self._languages = columns[4:]
        self._is_sound = self._seconds > 0

    def _clips(self) -> Iterator[tuple[int, CorpusRow, ExaminedClip]]:
        self._spool.seek(0)
        rows = iter(self._corpus)
        with progress_bar("rows", self._corpus.size) as bar:
            for number, line in enumerate(self._spool):
                row, (text, *found) = next(rows, None), json.loads(line)
                if row is None or row.example.text != text:
                    raise InputError("The corpus changed while it was read. Run the command again.")
                yield number, row, ExaminedClip(*found)
                bar.update()

    def _is_of_speaker(self) -> Any:
        speaker = self._corpus.speaker
        return True if speaker is None else self._speakers == self._label(speaker)

    def _held_out(self) -> tuple[list[int], list[float]]:
        """Return the clips to measure on, one for each text, and the texts not to train on."""
        data, corpus = self._recipe.data, self._corpus
        is_in_set = self._sets == self._label(MAIN_HELD_OUT if data.held_out else MAIN_SET)
        can_be_judged = np.isin(self._languages, list(map(self._label, corpus.heard_languages)))
        if self._recipe.sft.screen:
            can_be_judged &= ~np.isnan(self._rates)
        rows = np.flatnonzero(is_in_set & self._is_kept & can_be_judged & self._is_of_speaker())
        firsts = sorted(rows[np.unique(self._texts[rows], return_index=True)[1]].tolist())
        if data.held_out or not firsts:
            held_out, withheld = firsts[: data.held_out_texts], self._texts[is_in_set]
        else:
            held_out = set_aside(firsts, data.held_out_texts, self._recipe.seed)
            withheld = self._texts[held_out]
        general = [_text_number(example.text) for example in corpus.general.held_out]
        return held_out, [*withheld, *general]

    def _list_and_copy(self, listing: IO[bytes]) -> None:
        """List the clips that are set aside, copy those held out, and ship the speaker's voice."""
        folder, corpus = self._folder, self._corpus
        candidates = self._voice_candidates()
        voice_clips = []
        held_out: list[dict[str, Any]] = []
        folder.remove_recordings()
        folder.held_out_list.parent.mkdir(parents=True, exist_ok=True)
        for number, row, clip in self._clips():
            example = row.example
            if not self._is_kept[number]:
                self._reasons[clip.fault or MISMATCH] += 1
                listing.write(json_line(_listed(example, clip)))
            elif self._is_held_out[number]:
                audio, name = _read_again(example), f"{len(held_out):03}.wav"
                samples = audio.samples.clip(-1, 1)
                write_wav(folder.held_out_list.with_name(name), samples, audio.rate)
                bare = replace(example, voice=None, prompt_audio=None, prompt_text="", id="")
                held_out.append(_cells(bare) | {"audio": name, "speaker": corpus.speaker_of(row)})
            elif number in candidates:
                voice_clips.append((_read_again(example), example.text))
        write_json_lines(folder.held_out_list, held_out)
        if corpus.speaker and voice_clips:
            audio, text = _most_typical(voice_clips, self._encoder, self._scorer.hardware.device)
            write_named_voice(folder.initial_policy, corpus.speaker, audio, text)

    def _voice_candidates(self) -> set[int]:
        """Prefer clips of a prompt's length, and then those that were heard best."""
        if self._corpus.speaker is None or self._family.has_own_voices:
            return set()
        rows = np.flatnonzero(self._is_trained & self._is_of_speaker()).tolist()
        random.Random(self._recipe.seed).shuffle(rows)
        seconds = self._seconds[rows]
        off_length = np.ceil(abs(seconds - seconds.clip(*VOICE_SECONDS)))
        order = np.lexsort([np.nan_to_num(self._rates[rows], nan=1), off_length])
        return {rows[place] for place in order[: min(VOICE_CANDIDATES, len(rows) // 4 + 1)]}

    def _check_enough_is_left(self) -> None:
        needs = {"held-out recording": self._is_held_out}
        for name, corpus in self._corpus.corpora.items():
            if name != MAIN_HELD_OUT:
                needs[f"recording of {corpus.source} to train on"] = self._is_trained & (
                    self._sets == self._label(name)
                )
        if speaker := self._corpus.speaker:
            needs[f"recording of {speaker} to train on"] = self._is_trained & self._is_of_speaker()
        for what, is_left in needs.items():
            if not is_left.any():
                reasons = "; ".join(f"{n} because {why}" for why, n in self._reasons.most_common(3))
                raise InputError(
                    f"No {what} is left. Of {self._corpus.size} clips, {self._reasons.total()} are "
                    f"set aside{reasons and ': '}{reasons}. {self._folder.set_aside} lists them. "
                    "A held-out recording must be one that the recogniser can hear, and its text "
                    "is not trained on."
                )

    def _write_summary(self, usual: np.ndarray) -> None:
        trained, names = self._is_trained, list(self._labels)
        warnings = []
        if unheard := int((trained & np.isnan(self._rates)).sum() * self._recipe.sft.screen):
            warnings.append(f"The recogniser could not hear {unheard} clips, which are unchecked.")
        if (is_doubtful := trained & (usual >= BADLY_HEARD)).any():
            pairs = zip(self._sources[is_doubtful], self._languages[is_doubtful], strict=True)
            groups = [
                f"{names[int(source)]} in {names[int(language)]}"
                for (source, language), _ in Counter(pairs).most_common(_NAMED_GROUPS)
            ]
            warnings.append(
                f"The recogniser usually gets {np.median(usual[is_doubtful]):.0%} wrong for "
                f"{', '.join(groups)}, so {is_doubtful.sum()} clips are kept almost unchecked. "
                "Make sure that their transcripts are theirs, or give a better reward.asr."
            )
        if self._reasons[MISMATCH] > SUSPECT_SHARE * self._corpus.size:
            warnings.append(
                "Many clips do not say their transcripts. If the recogniser is at fault, name each "
                "row's speaker in a column, or give a better reward.asr, or set sft.screen=false."
            )
        summary = {
            "clips": self._corpus.size,
            "trained": int(trained.sum()),
            "hours": float(self._seconds[trained].sum() / 3600),
            "held_out": int(self._is_held_out.sum()),
            "set_aside": dict(self._reasons.most_common()),
            "warnings": warnings,
        }
        write_json(self._folder.screening, summary)
        logger.info("%s", describe_screening(summary))
        for warning in warnings:
            logger.warning("%s", warning)

    def _rows(self) -> Iterator[tuple[str, list[int], list[int]]]:
        """Those held out come last, in the order of their list."""
        prompt_format, held_out = self._prompt_format(), []
        front_end = prompt_format.front_end() if self._recipe.data.text_frontend else None
        shipped = {}
        if prompt_format.named_voice_layout:
            voices = read_named_voices(self._folder.initial_policy, self._encoder)
            shipped = {voice.name: voice.prompt.speaker for voice in voices}
        for number, row, clip in self._clips():
            if not (self._is_trained[number] or self._is_held_out[number]):
                continue
            name = self._corpus.speaker_of(row)
            if self._family.has_own_voices:
                voice = own_voice(prompt_format, name)
            else:
                empty = torch.zeros(0, dtype=torch.long)
                speaker = torch.tensor(clip.speaker) if clip.speaker else empty
                voice = Voice("", "", Prompt(empty, empty, shipped.get(name, speaker)))
            bare = replace(row.example, voice=None, prompt_audio=None)
            try:
                prompt = TaskMaker(prompt_format, front_end, [voice])(bare)["prompt"]
            except InputError as error:
                raise InputError(f"{row.example.place}: {error}") from error
            completion = prompt_format.completion_ids(clip.codes)
            if self._is_held_out[number]:
                held_out.append((MAIN_HELD_OUT, prompt, completion))
            else:
                yield row.set_name, prompt, completion
        yield from held_out

    def _prompt_format(self) -> PromptFormat:
        """A policy that is told its voice by name first learns the names of the speakers."""
        policy = self._folder.initial_policy
        kind, labels = policy_class(self._recipe.model, self._recipe.hub), list(self._labels)
        names = [self._corpus.speaker] if self._corpus.speaker else []
        if kind.format_class.reads_voice_names:
            names += [labels[int(each)] for each in np.unique(self._speakers[self._is_kept])]
        if names and self._family.has_own_voices:
            kind.name_voices(policy, names)
        return read_prompt_format(policy)


def own_voice(prompt_format: PromptFormat, speaker: str) -> Voice:
    """Return the policy's voice of that name, or else its default one."""
    names = prompt_format.family.own_voices()
    number = names.index(speaker) if speaker in names else 0
    return Voice(names[number], "", Prompt.of_own_voice(number))


def _text_number(text: str) -> int:
    """Texts that are spoken alike share it. A float holds it exactly."""
    return int(value_digest(spoken_key(text))[-13:], 16)


def _cells(example: Example) -> dict[str, Any]:
    """Return those of its columns that JSON can hold."""
    cells = example.as_row().items()
    return {name: cell for name, cell in cells if isinstance(cell, str | int | float)}


def _listed(example: Example, clip: ExaminedClip) -> dict[str, Any]:
    row = {"place": example.place, "audio": example.audio and example.audio.name}
    row |= {"reason": clip.fault or MISMATCH, "text": example.text}
    if clip.fault:
        return row
    return row | {"heard": clip.transcript, "error_rate": clip.error_rate}


def _read_again(example: Example) -> Audio:
    try:
        return read_clip(example)
    except InputError as reason:
        raise InputError(f"{example.place}: its recording has changed, and {reason}.") from reason


def _most_typical(
    clips: Sequence[tuple[Audio, str]], encoder: PromptEncoder, device: torch.device
) -> tuple[Audio, str]:
    """Take the clip whose speaker vector is nearest to the mean of them all."""
    speech = [torch.tensor(audio.at(SPEECH_RATE), device=device) for audio, _ in clips]
    vectors = torch.nn.functional.normalize(encoder.speaker_vectors(speech).float())
    return clips[int((vectors @ vectors.mean(dim=0)).argmax())]
