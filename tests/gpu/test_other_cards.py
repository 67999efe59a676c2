"""The models as a T4, an A100 and an RTX 4090 would run them. This says nothing about speed."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch
from paths import SUPPORT
from reference import needs_gpu

# Each card's capability, and its shared memory.
CARDS = {"sm75": ((7, 5), 65_536), "sm80": ((8, 0), 166_912), "sm89": ((8, 9), 101_376)}
PARTS = ["cosyvoice2", "cosyvoice3", "spark", "qwen3-tts", "policy", "qwen3-policy"]


@needs_gpu
@pytest.mark.parametrize(("part", "card"), [*product(PARTS, CARDS), ("training", "sm75")])
def test_each_part_runs_and_agrees_with_fp32(part, card):
    capability, shared_memory = CARDS[card]
    own_memory = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    if torch.cuda.get_device_capability() < capability or own_memory < shared_memory:
        pytest.skip(f"this GPU cannot stand in for {card}")
    script = SUPPORT / "other_card.py"
    result = subprocess.run(
        [sys.executable, script, part, str(shared_memory)],
        env=os.environ | {"TRITON_OVERRIDE_ARCH": card},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
