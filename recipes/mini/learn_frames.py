"""Teach a small Qwen3-TTS to speak from scratch with `finetune`, and improve it with `train`.

Mini's codec stands in for its own. It has twice the rate, so a frame's first code is the number of
a pair of mini's codes. The other 15 are always 0. Each text is four or five of 16 characters.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from phonetics import SILENCE, spoken, syllable_tokens
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

import training
from reward_server import Rollout, Scorer
from reward_server.audio import Audio, write_wav
from reward_server.families import Decoder, Prompt, load_decoder, load_encoder
from reward_server.families.qwen3_tts import Qwen3TtsFamily
from reward_server.files import read_json, write_json, write_json_lines
from reward_server.settings import Settings
from reward_server.voices import load_voice_bank
from training.policy.policy import MINI_BACKBONE
from training.policy.qwen3_tts.model import Talker, TalkerConfig
from training.policy.qwen3_tts.policy import released_tensors
from training.policy.qwen3_tts.sizes import released_config

CHARACTERS = "他家心山花人来年白去是在看路错月"
CLIPS, HELD_OUT_TEXTS = 1200, 200
MINI, CPU = Settings("mini", device="cpu"), torch.device("cpu")
NOTHING = torch.zeros(0)


def spoken_voice() -> Prompt:
    return load_voice_bank(MINI).voices[0].prompt.ending(10)


class PairDecoder(Decoder):
    """Speaks the pair of each frame's first code, in one of mini's voices."""

    sample_rate, tokens_a_second = 24000, 12.5

    def __init__(self, pairs: Tensor) -> None:
        super().__init__()
        self.pairs = pairs
        self.mini = load_decoder(MINI, CPU)
        self.voice = spoken_voice()

    def frames(self, tokens: Any, prompts: Sequence[Prompt]) -> list[Tensor]:
        codes = [self.pairs[[frame[0] for frame in row]].flatten().tolist() for row in tokens]
        return self.mini.frames(codes, [self.voice] * len(codes))

    def vocode_batch(self, frames: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        return self.mini.vocode_batch(frames, seeds)


class PairEncoder:
    """Gives each two of mini's codes the pair that is most like them. There is one speaker."""

    fingerprint = "pairs of mini's codes"

    def __init__(self, pairs: Tensor) -> None:
        self.pairs = pairs
        self.mini = load_encoder(MINI)
        self.speaker_vectors = self.mini.speaker_vectors

    def vector_of(self, speaker: Tensor) -> Tensor:
        return self.mini.vector_of(spoken_voice().speaker)

    def __call__(self, audio: Audio) -> Prompt:
        codes = self.mini.tokens(torch.from_numpy(audio.at(16000)))
        numbers = (codes.unfold(0, 2, 2)[:, None] == self.pairs).sum(2).argmax(1, keepdim=True)
        return Prompt(F.pad(numbers, (0, 15)), NOTHING, torch.zeros(1))


def write_untrained_model(folder: Path) -> None:
    def layers(count: int, width: int) -> dict[str, Any]:
        sizes = {"num_hidden_layers": count, "hidden_size": width, "intermediate_size": 2 * width}
        heads = {"num_attention_heads": width // 16, "num_key_value_heads": width // 16}
        return sizes | heads | {"head_dim": 16, "rope_theta": 100, "hidden_act": "silu"}

    config = released_config("qwen3-tts")
    config |= {"tts_pad_token_id": 2570, "tts_bos_token_id": 2571, "tts_eos_token_id": 2572}
    talker = config["talker_config"]
    talker |= layers(3, 96) | {"text_vocab_size": 2573, "text_hidden_size": 64}
    talker |= {"num_code_groups": 16, "codec_eos_token_id": 2150}
    talker["code_predictor_config"] = talker["code_predictor_config"] | layers(1, 16)
    shutil.copytree(MINI_BACKBONE, folder, dirs_exist_ok=True)
    added = {2563: {"content": "<|im_start|>"}, 2564: {"content": "<|im_end|>"}}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added})
    write_json(folder / "config.json", config)
    for unused in ("generation_config.json", "speech_tokenizer/config.json"):
        write_json(folder / unused, {})
    state = released_tensors(Talker(TalkerConfig.of(config, initializer_range=0.06)).state_dict())
    save_file({key: each.clone() for key, each in state.items()}, folder / "model.safetensors")


def write_data(folder: Path) -> None:
    """Mini's decoder records the true codes of some texts. No text is in two of the three sets."""
    rng = random.Random(0)
    drawn = ("".join(rng.sample(CHARACTERS, rng.randint(4, 5))) + "。" for _ in range(4 * CLIPS))
    texts = list(dict.fromkeys(drawn))
    recorded, held_out, trained = (
        texts[:CLIPS],
        texts[-HELD_OUT_TEXTS:],
        texts[CLIPS:-HELD_OUT_TEXTS],
    )
    rollouts = []
    for text in recorded:
        *syllables, _ = spoken(text)
        codes = [code for each in syllables for code in syllable_tokens(each, rng.randint(5, 7))]
        rollouts.append(Rollout(text, [SILENCE, *codes, SILENCE, SILENCE], voice="b1"))
    scorer = Scorer("mini", asr="mini", device="cpu", prompt_seconds=0.5)
    pairs = Counter(pair for each in rollouts for pair in itertools.pairwise(each.tokens or ()))
    write_json(folder / "pairs.json", [pair for pair, count in pairs.most_common() if count > 2])
    waveforms, rate = scorer.speak(rollouts)
    for number, waveform in enumerate(waveforms):
        assert waveform is not None
        write_wav(folder / f"{number}.wav", waveform, rate)
    for name, own in (("train", trained), ("held_out", held_out)):
        write_json_lines(folder / f"{name}.jsonl", [{"text": text} for text in own])
    rows = [{"audio": f"{number}.wav", "text": text} for number, text in enumerate(recorded)]
    write_json_lines(folder / "recordings.jsonl", rows)


def learn(folder: Path, seed: int) -> dict[str, float]:
    """Return the error rates on the held-out texts, after `finetune` and after `train`."""
    data, model, tuned = folder / "data", folder / f"model-{seed}", folder / f"tuned-{seed}"
    torch.manual_seed(seed)
    write_untrained_model(model)
    shared = {"model": model, "seed": seed, "device": "cpu", "export": False, "hub": "huggingface"}
    shared |= {"reward.asr": "mini", "reward.judge": "none", "data.layout": "whole"}
    sft: dict[str, Any] = {
        "steps": 600,
        "clips_per_step": 16,
        "learning_rate": 5e-3,
        "warmup_steps": 30,
    }
    sft |= {"schedule": "cosine", "checkpoint_every": 300, "screen": False}
    own: dict[str, Any] = {
        "data.train": data / "recordings.jsonl",
        "data.held_out_texts": 20,
        "sft": sft,
    }
    training.finetune("qwen3-tts", tuned, shared | own)

    grpo: dict[str, Any] = {
        "steps": 60,
        "texts_per_step": 8,
        "learning_rate": 2e-4,
        "schedule": "linear",
    }
    own = {"policy": tuned, "grpo": grpo | {"credit": "syllable"}, "reward.mode": "in-process"}
    own |= {"data.train": data / "train.jsonl", "data.held_out": data / "held_out.jsonl"}
    own |= {"reward.prompts": data / "0.wav"}
    summary = training.train("qwen3-tts", folder / f"trained-{seed}", shared | own).summary
    return {when: summary[when]["error_rate"] for when in ("before", "after")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    if not (args.output / "data/recordings.jsonl").exists():
        write_data(args.output / "data")
    pairs = torch.tensor(read_json(args.output / "data/pairs.json"))
    pairs = F.pad(pairs, (0, 0, 0, 2048 - len(pairs)))  # The other codes are silence.
    with patch.multiple(
        Qwen3TtsFamily,
        load_decoder=lambda *_: PairDecoder(pairs),
        load_encoder=lambda *_: PairEncoder(pairs),
    ):
        for seed in args.seeds:
            print(json.dumps({"seed": seed, **learn(args.output, seed)}), flush=True)


if __name__ == "__main__":
    main()
