"""Train mini under several rewards and seeds, and print how each does by one yardstick."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from reward_server import Rollout, Scorer

ARMS = {
    "upstream": ("reward.reward=upstream", "reward.voice_per=rollout"),
    "default": (),
    "likelihood": ("reward.reward=likelihood",),
}


def train(folder: Path, arm: str, seed: int) -> None:
    if not (folder / "summary.json").exists():
        changes = [f"--set={c}" for c in (*ARMS[arm], f"seed={seed}", "reward.mode=in-process")]
        command = [sys.executable, "-m", "training", "train", "mini", f"--output={folder}"]
        subprocess.run([*command, *changes], check=True)


def rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    runs = [(args.output / f"{a}-{s}", a, s) for a in ARMS for s in range(args.seeds)]
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda run: train(*run), runs))

    yardstick = Scorer("mini")

    def error_rate(path: Path) -> float:
        scores = yardstick.score(Rollout(row["text"], row["tokens"]) for row in rows(path))
        return fmean(score.error_rate for score in scores if score.error_rate is not None)

    print("reward\tseed\tbefore\tafter\tgroups with no spread")
    for folder, arm, seed in runs:
        before, after = (error_rate(folder / f"held_out/{s}.jsonl") for s in ("before", "after"))
        flat = fmean(row["no_spread_share"] for row in rows(folder / "metrics.jsonl"))
        print(f"{arm}\t{seed}\t{before:.4f}\t{after:.4f}\t{flat:.3f}")


if __name__ == "__main__":
    main()
