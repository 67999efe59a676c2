"""Step 2: turn the corpus into tokens, pitch and compact audio, and spell every sentence.

The output is about 40 MB, and all that the training steps read.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import parselmouth
import soundfile
from phonetics import PAUSES, SILENCE, spoken, syllable_tokens

RATE, TOKEN_SAMPLES, DURATION_SAMPLES = 24000, 960, 600
EARLY_SAMPLES = 1440  # Kokoro's sounds come about 60 ms before its durations say
QUIET = 0.003  # RMS under which the end of a syllable is a pause
MARGIN_TOKENS = 3
TRAINING_SENTENCES = Path(__file__).parents[2] / "reward_server/mini/sentences/train.tsv"


def label_passage(passage: dict[str, Any], audio: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    count = len(audio) // TOKEN_SAMPLES
    loud = audio[: count * TOKEN_SAMPLES].reshape(count, -1).std(axis=1) > QUIET
    phoneme_edges = np.cumsum([0, *(len(phonemes) for _, phonemes in passage["spelled"])])
    samples = np.cumsum(passage["durations"])[phoneme_edges] * DURATION_SAMPLES - EARLY_SAMPLES
    edges = np.round(samples / TOKEN_SAMPLES).astype(int).tolist()

    first = max(edges[0] - MARGIN_TOKENS, 0)
    tokens, spans = [SILENCE] * count, []
    for (unit, _), start, end in zip(passage["spelled"], edges, edges[1:], strict=False):
        if unit not in PAUSES:
            while end - start > 3 and not loud[end - 1]:
                end -= 1
            tokens[start:end] = syllable_tokens(unit, end - start)
            last = min(end + MARGIN_TOKENS, count)
        spans.append((unit, start - first, end - start))

    audio = audio[first * TOKEN_SAMPLES : last * TOKEN_SAMPLES]
    track = parselmouth.Sound(audio, RATE).to_pitch_ac(0.01, pitch_floor=65, pitch_ceiling=550)
    # HiFT's phase advances at a frame's pitch around that frame's start.
    pitch = np.nan_to_num([track.get_value_at_time(0.02 * i) for i in range(2 * (last - first))])
    labels = {"voice": passage["voice"], "tokens": tokens[first:last], "spans": spans}
    return {**labels, "pitch": pitch.round(1).tolist()}, audio


def characters_for(sentences: list[tuple[str, list[str]]]) -> dict[str, str]:
    """One character for each toned syllable: the commonest that is read that way on its own."""
    seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for text, units in sentences:
        for character, unit in zip(text, units, strict=True):
            if unit not in PAUSES:
                seen[unit][character] += 1
    alone: defaultdict[str, list[str]] = defaultdict(list)
    for row in range(0xB0, 0xF8):  # GB 2312, which lists its common characters first
        for character in bytes(b for c in range(0xA1, 0xFA) for b in (row, c)).decode("gb2312"):
            if character not in "一不幺":  # their reading changes with what follows
                alone[spoken(character)[0]].append(character)
    return {
        unit: max(alone[unit] or counts, key=counts.__getitem__)
        for unit, counts in sorted(seen.items())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    for path in sorted(args.corpus.glob("*.json")):
        target = args.output / path.name
        if not target.exists():
            audio, _ = soundfile.read(path.with_suffix(".flac"))
            labels, audio = label_passage(json.loads(path.read_text(encoding="utf-8")), audio)
            soundfile.write(
                target.with_suffix(".ogg"), audio, RATE, subtype="OPUS", compression_level=0.82
            )
            target.write_text(json.dumps(labels, separators=(",", ":")), encoding="utf-8")

    lines = TRAINING_SENTENCES.read_text(encoding="utf-8").splitlines()[1:]
    sentences = [(text, spoken(text)) for text in (line.split("\t")[0] for line in lines)]
    book = {"sentences": sentences, "characters": characters_for(sentences)}
    (args.output / "book.json").write_text(json.dumps(book, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    main()
