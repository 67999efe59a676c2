"""`speech-grpo bench --step`, whose figures mean something only if its step is as described."""

import json

import pytest
import torch

from reward_server.diagnostics import typical_step
from reward_server.families import load_decoder
from reward_server.settings import Settings
from training.commands.main import main
from training.generation.generator import Generation, TokenGenerator
from training.policy import random_weights
from training.policy.prompt_format import Conditioning
from training.policy.sampling import Sampling
from training.runs import benchmark
from training.update.policy_trainer import shared_arguments


@pytest.mark.parametrize(("family", "scale"), [("mini", 1), ("spark", 2), ("qwen3_tts", 0.5)])
def test_a_ragged_step_has_its_lengths_one_runaway_and_ties(
    family, scale, small, tmp_path, monkeypatch
):
    monkeypatch.setattr(benchmark, "WARM_UP_STEPS", 0)
    monkeypatch.setattr(benchmark, "TIMED_STEPS", 1)
    score, scored = benchmark.StepBenchmark._score, []

    def keeping(self, rollouts):
        scored.extend(rollouts)
        return score(self, rollouts)

    monkeypatch.setattr(benchmark.StepBenchmark, "_score", keeping)
    model = "mini" if family == "mini" else small(family)
    flags = [f"--model={model}", "--device=cpu", "--rollouts=8", f"--output={tmp_path}/step.json"]
    main(["bench", "--step", "--ragged", "--asr=mini", "--hub=huggingface", *flags])

    assert json.loads((tmp_path / "step.json").read_text())["tied_share"] == 0.5
    runaway, *others = scored
    assert (runaway.truncated, len(runaway.tokens)) == (True, 512 * scale)
    assert not any(rollout.truncated for rollout in others)
    lengths = [len(rollout.tokens) for rollout in others]
    first, second = ([round(scale * n) for n in each.rollout_tokens] for each in typical_step(2, 0))
    assert lengths in (first[1:] + second, second[1:] + first)


def test_the_gradient_is_checked_against_fp32_though_training_is_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "WARM_UP_STEPS", 0)
    monkeypatch.setattr(benchmark, "TIMED_STEPS", 1)
    monkeypatch.setattr("training.generation.architecture.half_type", lambda _: torch.bfloat16)
    monkeypatch.setattr(
        "training.grpo.trainer.shared_arguments", lambda *a: shared_arguments(*a) | {"bf16": True}
    )
    flags = ["--model=mini", "--device=cpu", "--rollouts=4", f"--output={tmp_path}/step.json"]
    main(["bench", "--step", "--tokens=8", *flags])

    report = json.loads((tmp_path / "step.json").read_text())
    assert 1e-3 < report["transformers_gradient_error"] < 0.1


def test_a_ragged_step_takes_no_length():
    with pytest.raises(SystemExit, match="--tokens has no effect with --ragged"):
        main(["bench", "--step", "--ragged", "--tokens=9"])


@pytest.mark.parametrize("family", ["cosyvoice2", "cosyvoice3", "spark"])
def test_a_random_policy_of_any_family_writes_only_codes(family, small, monkeypatch):
    sizes = {"vocab_size": 20000, "hidden_size": 28, "num_hidden_layers": 1}
    monkeypatch.setattr(random_weights, "RELEASED_POLICY", random_weights.RELEASED_POLICY | sizes)
    cpu = torch.device("cpu")
    policy = random_weights.random_policy(family, cpu)
    prompt_format, voice = policy.prompt_format, None
    if prompt_format.needs_voice:
        decoder = load_decoder(Settings(str(small(family))), cpu)
        voice = decoder.random_prompt(0, torch.Generator())
    prompt = prompt_format.prompt_ids("你好。", Conditioning(voice))
    generator = TokenGenerator(policy.model, prompt_format, Sampling(), cpu, half=False)
    (ids,) = generator.run([Generation(prompt, 0, 100)])
    tokens = prompt_format.rollout("你好。", ids).tokens
    assert len(tokens) == 100
    assert max(tokens) < prompt_format.vocabulary.codes
