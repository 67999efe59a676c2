"""The generator and the update against transformers, for every kind of model."""

import copy
import logging

import peft
import pytest
import torch
from own_families import FAST, SLOW, write_family
from reference import needs_gpu, relative_error
from transformers import RepetitionPenaltyLogitsProcessor

from reward_server import InputError
from training.generation import backbone, generator
from training.generation.architecture import product_type
from training.generation.generator import Generation, TokenGenerator
from training.policy.folders import read_policy
from training.policy.sampling import Sampling
from training.update import forward
from training.update.parity import gradient_errors
from training.update.policy_trainer import lora_config

CPU = torch.device("cpu")
GREEDY = Sampling(top_k=1)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
PROMPT_LENGTHS = (1, 70, 5, 5, 100, 33, 9)


def prompts_of(policy):
    torch.manual_seed(0)
    return [torch.randint(policy.model.config.vocab_size, (n,)).tolist() for n in PROMPT_LENGTHS]


@torch.no_grad()
def shortfall(policy, prompt, ids, penalty=1.0):
    """How far below the best legal logit the drawn ones are, in transformers, with no ends."""
    model, prompt_format = policy.model, policy.prompt_format
    fed = torch.tensor([prompt + ids[:-1]], device=model.device)
    worst = 0
    for step, logits in enumerate(model.eval()(fed, use_cache=False).logits[0, -len(ids) :]):
        seen = fed[:, : len(prompt) + step]
        logits = RepetitionPenaltyLogitsProcessor(penalty)(seen, logits[None])[0]
        legal = set(prompt_format.legal[step % len(prompt_format.legal)]) - {*prompt_format.ends}
        assert ids[step] in legal
        worst = max(worst, logits[list(legal)].max() - logits[ids[step]])
    return worst


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", FAST | SLOW)
def test_each_token_is_transformers_best_for_its_place(architecture, device, tmp_path):
    """Sequences join and leave, and later ones take the slots and the seats of earlier ones."""
    policy = read_policy(write_family(tmp_path, architecture, frame=3))
    model = policy.model.to(device).train()
    sampling = Sampling(top_k=1, repetition_penalty=1.5)
    # Rounding changes this model's choice of experts, in transformers' own passes too.
    half = device == "cuda" and architecture != "qwen3_moe"
    own = TokenGenerator(
        model, policy.prompt_format, sampling, model.device, half=half, cache_tokens=160
    )
    assert isinstance(own.backbone, backbone.PolicyBackbone) == (architecture in FAST)
    prompts = prompts_of(policy)
    written = own.run([Generation(p, 0, 12 + 3 * n, 99) for n, p in enumerate(prompts)])
    assert model.training
    for prompt, ids in zip(prompts, written, strict=True):
        assert shortfall(policy, prompt, ids, 1.5) <= (0.3 if half else 1e-4)
    if "llama" in architecture:
        assert max(shortfall(policy, *pair) for pair in zip(prompts, written, strict=True)) > 0.3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("architecture", FAST | SLOW)
def test_gradients_are_those_of_transformers(architecture, lora, device, tmp_path):
    policy = read_policy(write_family(tmp_path, architecture, frame=3))
    model, legal = policy.model.to(device), policy.prompt_format.legal
    prompts = prompts_of(policy)
    prompts[3] = prompts[2]
    own = TokenGenerator(model, policy.prompt_format, Sampling(), model.device)
    completions = own.run([Generation(prompt, n, 20) for n, prompt in enumerate(prompts)])
    if lora:
        config = lora_config(model, 8)
        config.init_lora_weights = False
        model = peft.get_peft_model(model, config).eval()
    dtype = product_type(model.config, model.device, half=True)
    errors = gradient_errors(model, legal, dtype, prompts, completions)
    assert errors["gradient_error"] < max(1.5 * errors["transformers_gradient_error"], 5e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_lora_over_half_weights_is_the_same_when_layers_are_computed_again(
    device, tmp_path, monkeypatch
):
    policy = read_policy(write_family(tmp_path, "qwen3", dtype=torch.bfloat16))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    half = peft.get_peft_model(policy.model.to(device), config)
    assert {weight.dtype for weight in half.parameters() if not weight.requires_grad} == {
        torch.bfloat16
    }
    legal, dtype = policy.prompt_format.legal, product_type(half.config, half.device, half=True)
    ids = torch.tensor([legal[0], legal[0][::-1]], device=device)

    def gradient(model, recomputes):
        own = forward.PackedForward(model, legal, 1.0, dtype)
        assert own.recomputes == recomputes
        own(model, ids, torch.ones_like(ids), 9).log_probs.sum().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    expected = gradient(copy.deepcopy(half).float(), recomputes=False)
    monkeypatch.setattr(forward, "memory_limit", lambda _: 1000)
    assert relative_error(gradient(half, recomputes=True), expected) < 2e-3


def test_a_stop_comes_only_between_frames_and_steps_ahead_draw_the_same(tmp_path):
    policy = read_policy(write_family(tmp_path, frame=3))
    sampling = Sampling(temperature=5, repetition_penalty=2)
    own = TokenGenerator(policy.model, policy.prompt_format, sampling, CPU)
    written = own.run([Generation([1, 2], seed, 90) for seed in range(40)])
    ended = [ids for ids in written if ids[-1] in policy.prompt_format.ends]
    assert len(ended) > 10
    assert {len(ids) % 3 for ids in ended} == {1}
    own._steps_ahead = 8
    assert own.run([Generation([1, 2], seed, 90) for seed in range(40)]) == written


def test_a_sequence_ends_with_the_models_positions(tmp_path):
    policy = read_policy(write_family(tmp_path, "gpt2"))
    own = TokenGenerator(policy.model, policy.prompt_format, GREEDY, CPU)
    long, short = own.run([Generation([1] * length, 0, 100, 100) for length in (150, 3)])
    assert (len(long), len(short)) == (10, 100)
    assert shortfall(policy, [1] * 3, short) < 1e-4
    with pytest.raises(InputError, match="160 positions"):
        own.run([Generation([1] * 160, 0, 5)])


def test_the_cache_keeps_to_its_share_of_the_memory(tmp_path, monkeypatch):
    policy = read_policy(write_family(tmp_path))
    prompts = prompts_of(policy)

    def run():
        own = TokenGenerator(policy.model, policy.prompt_format, Sampling(), CPU)
        return own.backbone.cache_tokens, own.run([Generation(p, 0, 20) for p in prompts])

    _, expected = run()
    monkeypatch.setattr(backbone, "memory_limit", lambda _: 5 * 256 * 128)
    assert run() == (128, expected)


def test_a_slower_model_says_so_once(tmp_path, caplog):
    generator._backbone_class.cache_clear()
    policy = read_policy(write_family(tmp_path, "bloom"))
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            TokenGenerator(policy.model, policy.prompt_format, GREEDY, CPU)
    assert caplog.text.count("slower, since it is a bloom") == 1
