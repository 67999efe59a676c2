"""An evaluation's folder: filling it, resuming it, and reading it back.

Its `evaluation.json` records what was evaluated and how. Once the folder has rows, it takes only
the same texts, speech and judge.
"""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reward_server.audio import MAX_SPEECH_SECONDS, Audio, read_audio
from reward_server.console import progress_bar
from reward_server.errors import InputError, SpeechGrpoError
from reward_server.files import (
    EVALUATION_FOLDER,
    Fingerprint,
    Journal,
    intact_lines,
    read_text,
    remove_drafts,
    write_json,
    written_rows,
)
from reward_server.scoring import changes_by_user, rules_fingerprint
from training.evaluation.judge import Judge, has_damaged_audio, refuse_unusable
from training.evaluation.migrations import migrated, migrated_rows
from training.evaluation.rows import (
    COUNTED_STATUSES,
    EVALUATION_VERSION,
    UtteranceRow,
    is_counted,
    is_remnant,
)
from training.evaluation.sets import Texts
from training.evaluation.sources.speech import Attempt, SpeechSource, SpokenText
from training.evaluation.statistics.figures import Evaluation

logger = logging.getLogger(__name__)

EVALUATION_FILE, UTTERANCES_FILE = "evaluation.json", "utterances.jsonl"
REPORT_FILE, SUMMARY_FILE = "report.html", "summary.json"
_CHANCE_FAILURES = 8  # A later batch of no more than this may fail as a whole by chance.


class NothingScoredError(SpeechGrpoError):
    """A whole batch has failed, as it does when a folder is wrong or a device is broken."""


class _Batch(NamedTuple):
    attempts: list[Attempt]
    known: list[SpokenText | None]  # each one's refusal, or the speech that the folder holds
    wanted: list[Attempt]  # those that have neither
    usable: int  # how many are not refused


def evaluate(
    items: Texts, source: SpeechSource, judge: Judge, warnings: list[str], folder: Path
) -> Evaluation:
    """Speak and judge whatever `folder` still lacks. If it is finished, no model is loaded.

    Speech that was scored by other rules, or of which too little could be, is judged again. The
    folder must have passed `check_output`.
    """
    fingerprint = checked_fingerprint(items, source, judge, folder)
    if _is_begun(folder):
        _set_outdated_rows_aside(folder, judge)
    record = {
        "format_version": EVALUATION_VERSION,
        "name": source.name,
        "set": items.source,
        "judge": judge.recogniser,
        "sampler": source.sampler,
        "warnings": warnings,
        "settings": judge.settings,
        "work": fingerprint.digest,
        "fingerprint": fingerprint.to_json(),
        "rules": judge.rules.to_json(),
        "defaults": stored_defaults(folder),
    }
    write_json(folder / EVALUATION_FILE, record)
    if not is_finished(folder):
        with Journal(folder / UTTERANCES_FILE, lambda _: fingerprint | judge.rules) as journal:
            remove_drafts(folder)
            judge.warm_up()
            _fill(journal, items, source, judge, folder)
    for outdated in _partial_files(folder):
        outdated.unlink()
    return open_evaluation(folder)


def open_evaluation(folder: Path, name: str | None = None) -> Evaluation:
    """Open a finished evaluation, under `name` in place of its own if that is given."""
    record = read_record(folder)
    if not is_finished(folder):
        raise InputError(f"{folder} is not finished. Its `evaluate` command resumes it.")

    has_todays_rules = _rules_in(record) == rules_fingerprint()

    def rows() -> Iterator[UtteranceRow]:
        stored = written_rows(folder / UTTERANCES_FILE)
        return migrated_rows(stored, has_todays_rules=has_todays_rules)

    def audio(row: Mapping[str, Any]) -> Audio | None:
        try:
            return read_audio(folder / row["audio"], MAX_SPEECH_SECONDS) if row["audio"] else None
        except InputError:  # it has been moved or deleted since
            return None

    return Evaluation(
        name or record["name"],
        rows,
        audio,
        record["judge"],
        record["warnings"],
        Fingerprint.from_json(record["fingerprint"]),
        record["settings"],
        record["sampler"],
        _rules_in(record),
    )


def why_no_figures(evaluation: Evaluation) -> str | None:
    statuses = evaluation.table.statuses
    scored = sum(statuses[status] for status in COUNTED_STATUSES)
    asked = scored + statuses["error"]  # A text with nothing to say is no loss to the set.
    if not asked:
        return "No text has anything to pronounce."
    if not is_remnant(scored, asked):
        return None
    first = next(row for row in evaluation.rows() if row["status"] == "error")
    return (
        f"{asked - scored} of {asked} utterances could not be scored, which is over a quarter, so "
        f"there are no figures. The first: {first['message']}"
    )


# The record


def read_record(folder: Path) -> dict[str, Any]:
    """Read the folder's `evaluation.json`, and check that this version can use it."""
    path = folder / EVALUATION_FILE
    if not path.is_file():
        raise InputError(
            f"{folder} has no {EVALUATION_FILE}. Give the --output of `speech-grpo evaluate`."
        )
    if not EVALUATION_FOLDER.is_ours(folder):
        raise InputError(f"{path} is damaged, or is another tool's. Evaluate into a new folder.")
    record = json.loads(read_text(path))
    if record["format_version"] > EVALUATION_VERSION:
        raise InputError(f"{folder} was written by a newer speech-grpo. Upgrade to read it.")
    return migrated(record)


def stored_defaults(folder: Path) -> dict[str, str]:
    """Return the options whose defaults were different when the folder was begun."""
    return read_record(folder)["defaults"] if _is_begun(folder) else {}


def checked_fingerprint(
    items: Texts, source: SpeechSource, judge: Judge, folder: Path
) -> Fingerprint:
    """Describe the work. If the folder has rows of other work, raise and say what has changed."""

    def settings() -> Fingerprint:
        return items.fingerprint | source.settings_fingerprint() | judge.reward_fingerprint()

    record = read_record(folder) if _is_begun(folder) else None
    if record is None or not record["fingerprint"]:
        if record is not None:
            _check_may_start_again(record, items, source, folder)
        # A mistake in the files is found before the sampler's settings are downloaded.
        files = source.files_fingerprint()
        return source.location | settings() | files | judge.models_fingerprint()

    stored = Fingerprint.from_json(record["fingerprint"])
    if changes := stored.changes(source.location):
        # A server may come back at another address. A finished folder would ask it nothing.
        if is_finished(folder):
            raise _other_work(folder, changes)
        logger.warning("Carrying on in %s as if with the same server, but %s.", folder, changes)
    fingerprint = stored  # An upgrade may describe more of the same work.
    # The cheap parts come first, so that a change in them is refused before any download.
    for describe in (settings, source.files_fingerprint, judge.models_fingerprint):
        parts = describe()
        if changes := changes_by_user(stored | _rules_in(record), parts | judge.rules):
            raise _other_work(folder, changes)
        fingerprint |= parts
    return fingerprint


def _check_may_start_again(
    record: Mapping[str, Any], items: Texts, source: SpeechSource, folder: Path
) -> None:
    """Nothing shows what spoke the rows of a folder that has no fingerprint, so none is reused."""
    if is_finished(folder):
        raise InputError(
            f"{folder} holds a finished evaluation that has no fingerprint, so it cannot be "
            "checked against this one. `compare` still reads it. Give --output a new folder."
        )
    if (record["name"], record["set"]) != (source.name, items.source):
        raise _other_work(folder, f"that of {record['name']} on {record['set']}")


def _other_work(folder: Path, changes: str) -> InputError:
    return InputError(
        f"{folder} holds an evaluation of other texts, speech or settings ({changes}). Give "
        "--output a new folder."
    )


def _rules_in(record: Mapping[str, Any]) -> Fingerprint:
    return Fingerprint.from_json(record["rules"]).rules


# The rows


def is_finished(folder: Path) -> bool:
    return (folder / UTTERANCES_FILE).is_file()


def _is_begun(folder: Path) -> bool:
    """Tell whether the folder has rows. Until it does, any other evaluation may take its place."""
    return is_finished(folder) or bool(_partial_files(folder))


def _partial_files(folder: Path) -> list[Path]:
    return list(folder.glob(f"{UTTERANCES_FILE}.*.partial"))


def _set_outdated_rows_aside(folder: Path, judge: Judge) -> None:
    """Make way for rows that must be judged again. `_earlier_speech` still finds their speech."""
    record = read_record(folder)
    if not record["fingerprint"]:
        logger.warning("%s was begun with no fingerprint, so it starts again.", folder)
        judge.warm_up()  # A judge that cannot be had leaves the folder as it is.
        for unchecked in _partial_files(folder):
            unchecked.unlink()
        return
    if changes := _rules_in(record).changes(judge.rules):
        logger.info("The scoring rules have changed (%s), so %s is judged again.", changes, folder)
    if is_finished(folder) and (changes or why_no_figures(open_evaluation(folder))):
        judge.warm_up()
        for name in (SUMMARY_FILE, REPORT_FILE):
            (folder / name).unlink(missing_ok=True)
        (folder / UTTERANCES_FILE).rename(folder / f"{UTTERANCES_FILE}.earlier.partial")


def _earlier_speech(folder: Path) -> Iterator[SpokenText | None]:
    """Yield what the folder holds of each attempt, or None if the source has to be asked."""
    longest = max(_partial_files(folder), key=lambda path: path.stat().st_size)
    for row in map(json.loads, intact_lines(longest)):
        name = row["audio"]
        if row["status"] == "no_audio":
            yield SpokenText.no_audio(row["message"], row["truncated"])
        elif name and not Path(name).is_absolute() and (folder / name).is_file():
            known = {key: row[key] for key in ("truncated", "similarity")}
            yield SpokenText.in_file(folder / name, **known)
        else:
            yield None


def _fill(journal: Journal, items: Texts, source: SpeechSource, judge: Judge, folder: Path) -> None:
    batches = itertools.chain(_batches(items, source, folder, journal.done), [None])
    with progress_bar("utterances", items.size * source.samples, journal.done) as bar:
        for batch, following in itertools.pairwise(batches):
            assert batch is not None
            attempts, known, wanted, usable = batch
            source.expect(following.wanted if following else ())
            spoken = iter(source.speak(wanted, folder / "wavs") if wanted else ())
            speech = [each or next(spoken) for each in known]
            rows = judge.rows(attempts, speech, folder)
            # A wrong folder or a broken device spoils every row. Stop, so that it can be mended.
            # After a good start the folder is right, so damaged clips are no sign of either.
            if not any(map(is_counted, rows)):
                tolerated = 0
                if journal.done:
                    tolerated = _CHANCE_FAILURES + sum(map(has_damaged_audio, speech))
                if usable > tolerated:
                    raise NothingScoredError(
                        f"Nothing could be scored. {attempts[0].item.place}: {rows[0]['message']}"
                    )
            _log_left_out(attempts, rows)
            journal.add(rows)
            bar.update(len(rows))


def _batches(items: Texts, source: SpeechSource, folder: Path, done: int) -> Iterator[_Batch]:
    every_attempt = (Attempt(item, sample) for item in items for sample in range(source.samples))
    remaining = itertools.islice(every_attempt, done, None)
    earlier = itertools.islice(_earlier_speech(folder), done, None)
    while attempts := list(itertools.islice(remaining, source.batch_size)):
        kept = [next(earlier, None) for _ in attempts]
        refusals = [refuse_unusable(attempt.item) for attempt in attempts]
        known = [refusal or speech for refusal, speech in zip(refusals, kept, strict=True)]
        wanted = [attempt for attempt, speech in zip(attempts, known, strict=True) if not speech]
        yield _Batch(attempts, known, wanted, refusals.count(None))


def _log_left_out(attempts: Sequence[Attempt], rows: Sequence[UtteranceRow]) -> None:
    for attempt, row in zip(attempts, rows, strict=True):
        if not is_counted(row):
            logger.warning("%s is left out. %s", attempt.item.place, row["message"])
