"""Make a corpus of one speaker who reads 还 as huan2, where mini says hai2.

Mini speaks each sentence with a character of that sound in its place, and the best of a few takes
is kept. The transcripts have 还, so only the audio tells of the other reading.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from pypinyin import Style, lazy_pinyin

from reward_server import Scorer
from reward_server.audio import write_wav
from reward_server.corpora import Corpus, Example
from reward_server.files import write_json_lines
from training.generation.sampler import PolicySampler
from training.policy.folders import read_policy
from training.policy.sampling import Sampling
from training.policy.tasks import TaskMaker

CHARACTER, SOUNDS_LIKE, READING = "还", "环", "huan2"
VOICE = "b1"
TAKES = 4
TEST_TEXTS = 60


def record(texts: list[str], folder: Path) -> None:
    policy, scorer = read_policy("mini"), Scorer("mini", device="cpu")
    sampler = PolicySampler.of(policy, Sampling(top_k=5), torch.device("cpu"), half=False)
    task_of, rows = TaskMaker(policy.prompt_format), []
    said = [Example(text.replace(CHARACTER, SOUNDS_LIKE), voice=VOICE) for text in texts]
    tasks = [task_of(example) for example in said for _ in range(TAKES)]
    completions = sampler.complete(tasks, [[row] for row in range(len(tasks))], lambda _: 200)
    takes = sampler.rollouts(tasks, completions)
    rewards = torch.tensor([score.reward for score in scorer.score(takes)]).view(-1, TAKES)
    best = [takes[row * TAKES + take] for row, take in enumerate(rewards.argmax(dim=1))]
    waveforms, rate = scorer.speak(best)
    for number, (text, waveform) in enumerate(zip(texts, waveforms, strict=True)):
        assert waveform is not None
        write_wav(folder / f"{number:04}.wav", waveform, rate)
        rows.append({"audio": f"{number:04}.wav", "text": text})
    write_json_lines(folder / "recordings.jsonl", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--clips", type=int, default=300, help="half of them have the character")
    args = parser.parse_args()
    texts = [example.text for example in Corpus("mini:train")]
    # In 还给 and the like, huan2 is the usual reading.
    usual = [text for text in texts if text.count(CHARACTER) == 1 and reading_in(text) == "hai2"]
    others = [text for text in texts if CHARACTER not in text]
    half = args.clips // 2
    record([*usual[TEST_TEXTS:][:half], *others[:half]], args.output)
    # These are in no recording. Their pinyin asks for the new reading, to tell if it was learnt.
    rows = [
        {
            "text": text,
            "pinyin": " ".join(
                READING if each == CHARACTER else "_" for each in text if each.isalpha()
            ),
        }
        for text in usual[:TEST_TEXTS]
    ]
    write_json_lines(args.output / "test.jsonl", rows)


def reading_in(text: str) -> str:
    readings = lazy_pinyin(text, Style.TONE3, errors=list)  # type: ignore[arg-type]
    return readings[text.index(CHARACTER)]


if __name__ == "__main__":
    main()
