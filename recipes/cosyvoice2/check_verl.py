"""In verl's environment: compose verl.yaml, load the policy, and get rewards as verl gets them.

Needs no GPU. ROLLOUTS is a JSON Lines file of `text` and `tokens`.
"""

from __future__ import annotations

import argparse
import asyncio
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra import compose, initialize_config_dir
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl import DataProto
from verl.trainer.ppo.reward import load_reward_manager

from reward_server import RewardClient, Rollout


def as_verl_sends(rollout: Rollout, tokenizer: Any) -> DataProto:
    spelled = "".join(f"<|s_{code}|>" for code in rollout.tokens or ()) + "<|eos1|>"
    ids = torch.tensor([tokenizer.encode(spelled)])
    fields = {"data_source": "check", "reward_model": {"ground_truth": rollout.text}}
    return DataProto.from_dict(
        {"responses": ids, "attention_mask": torch.ones_like(ids)},
        {name: np.array([value], dtype=object) for name, value in fields.items()},
    )


async def rewards(config: Any, tokenizer: Any, rollouts: list[Rollout]) -> list[float]:
    manager = load_reward_manager(config, tokenizer)
    results = await asyncio.gather(
        *(manager.run_single(as_verl_sends(r, tokenizer)) for r in rollouts)
    )
    return [result["reward_score"] for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollouts", type=Path, metavar="ROLLOUTS")
    parser.add_argument("overrides", nargs="*", help="as for verl, such as data.train_files=FILE")
    args = parser.parse_args()
    with initialize_config_dir(str(Path(__file__).resolve().parent), version_base=None):
        config = compose("verl", args.overrides)

    policy = config.actor_rollout_ref.model
    importlib.import_module(policy.external_lib)
    model = AutoModelForCausalLM.from_pretrained(policy.path)
    print(f"{type(model).__name__}, with {int((model.lm_head.bias < -9000).sum())} rows masked")

    rows = map(json.loads, args.rollouts.read_text(encoding="utf-8").splitlines())
    rollouts = [Rollout(row["text"], row["tokens"]) for row in rows]
    theirs = asyncio.run(rewards(config, AutoTokenizer.from_pretrained(policy.path), rollouts))
    direct = RewardClient(config.reward.custom_reward_function.reward_kwargs.url).score(rollouts)
    same = sum(abs(a - (b.reward or 0)) < 1e-6 for a, b in zip(theirs, direct, strict=True))
    print(f"{same} of {len(rollouts)} rewards equal the client's; mean {np.mean(theirs):.3f}.")


if __name__ == "__main__":
    main()
