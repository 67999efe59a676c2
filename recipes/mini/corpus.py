"""Step 1: read training sentences aloud with Kokoro, keeping each phoneme's duration.

Writes `NNNNN.flac` and `NNNNN.json` for each passage, and skips those that exist.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from pathlib import Path

import jieba
import numpy as np
import onnx
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download
from misaki.zh import ZHG2P
from pypinyin import Style, lazy_pinyin

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
DURATIONS = "/encoder/Gather_output_0"  # one count of 25 ms units per input id
VOICES = ("zf_xiaoxiao", "zm_yunxi", "zf_xiaoyi")
SENTENCES_PER_PASSAGE = 5  # Kokoro pads each call with over a second of silence
PAUSES = {"，": ",", "、": ",", "。": ".", "？": "?", "！": "!"}
TRAINING_SENTENCES = Path(__file__).parents[2] / "reward_server/mini/sentences/train.tsv"


def readings(text: str) -> list[str]:
    return lazy_pinyin(text, style=Style.TONE3, neutral_tone_with_five=True, errors=list)  # type: ignore[arg-type]


def rare_syllables_first(sentences: list[str], count: int) -> list[str]:
    """Order sentences so that any prefix covers as many syllables as it can."""
    syllables = [set(readings(sentence)) for sentence in sentences]
    heard: Counter[str] = Counter()
    remaining = list(range(len(sentences)))
    chosen: list[str] = []
    while len(chosen) < count and remaining:
        remaining.sort(
            key=lambda i: sum((1 + heard[s]) ** -1 for s in syllables[i]) / len(sentences[i])
        )
        for _ in range(min(30, len(remaining))):
            index = remaining.pop()
            heard.update(syllables[index])
            chosen.append(sentences[index])
    return chosen[:count]


def spell(text: str) -> list[tuple[str, str]]:
    """Return (pinyin or punctuation, Kokoro's phonemes) for each character."""
    word_ends = {end for _, _, end in jieba.tokenize(text)}
    spelled = []
    for end, reading in enumerate(readings(text), start=1):
        phonemes = PAUSES.get(reading) or ZHG2P.py2ipa(reading).replace(chr(815), "")
        spaced = end in word_ends and end < len(text) and text[end] not in PAUSES
        spelled.append((reading, phonemes + " " * spaced))
    return spelled


def open_kokoro() -> onnxruntime.InferenceSession:
    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    model.graph.output.append(onnx.ValueInfoProto(name=DURATIONS))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voices", type=Path, required=True, help="kokoro-js's voices folder")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--passages", type=int, default=600)
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    args = parser.parse_args()

    lines = TRAINING_SENTENCES.read_text(encoding="utf-8").splitlines()[1:]
    sentences = rare_syllables_first(
        [line.split("\t")[0] for line in lines], args.passages * SENTENCES_PER_PASSAGE
    )
    tokenizer = Path(hf_hub_download(KOKORO, "tokenizer.json"))
    vocabulary = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    kokoro = open_kokoro()
    args.output.mkdir(parents=True, exist_ok=True)

    for number in range(args.shard[0], args.passages, args.shard[1]):
        labels = args.output / f"{number:05}.json"
        if labels.exists():
            continue
        first = number * SENTENCES_PER_PASSAGE
        text = "".join(sentences[first : first + SENTENCES_PER_PASSAGE])
        voice = VOICES[number % len(VOICES)]
        spelled = [(r, [p for p in phonemes if p in vocabulary]) for r, phonemes in spell(text)]
        ids = [vocabulary[p] for _, phonemes in spelled for p in phonemes]
        styles = np.fromfile(args.voices / f"{voice}.bin", np.float32).reshape(-1, 1, 256)
        waveform, durations = kokoro.run(
            None,
            {
                "input_ids": np.array([[0, *ids, 0]]),
                "style": styles[len(ids) - 1],
                "speed": np.ones(1, np.float32),
            },
        )
        # Peaks reach 1.3, which integer samples cannot hold.
        soundfile.write(labels.with_suffix(".flac"), 0.7 * waveform.ravel(), 24000)
        passage = {
            "text": text,
            "voice": voice,
            "spelled": [(reading, "".join(phonemes)) for reading, phonemes in spelled],
            "durations": durations.ravel().tolist(),
        }
        labels.write_text(json.dumps(passage, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    main()
