"""Our generator against transformers, and the sampling rules."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import needs_gpu
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from reward_server import InputError, SpeechGrpoError
from training.generation.draws import FAILED_DRAW, sample
from training.generation.generator import Generation, TokenGenerator
from training.policy import random_weights
from training.policy.folders import read_policy
from training.policy.prompt_format import Conditioning
from training.policy.sampling import Sampling

CPU = torch.device("cpu")
GREEDY = Sampling(top_k=1)


@pytest.fixture(scope="module")
def mini():
    return read_policy("mini")


def prompts_for(policy, readings):
    return [
        policy.prompt_format.tokenizer.encode(policy.prompt_format.prompt(r.text, Conditioning()))
        for r in readings
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("model", ["mini", "cosyvoice3", "spark", "mini with LoRA"])
def test_each_token_is_the_one_that_transformers_would_take(model, device, small):
    """Sequences of different lengths join and leave, and later ones reuse the cache's slots."""
    policy = read_policy("mini" if "mini" in model else str(small(model)))
    network, writable = policy.model.to(device), policy.prompt_format.writable
    if "LoRA" in model:
        peft = pytest.importorskip("peft")
        network = peft.get_peft_model(network, peft.LoraConfig(target_modules="all-linear"))
    generator = TokenGenerator(
        network, policy.prompt_format, GREEDY, torch.device(device), cache_tokens=900
    )
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in (w for w in network.parameters() if w.requires_grad):
            weight += 0.02 * torch.randn_like(weight)
    generator.backbone.refresh(network)
    prompts = [torch.randint(2000, (n,)).tolist() for n in (1, 70, 600, 5, 300, 130, 9)]
    written = generator.run([Generation(p, 0, 12 + n, 12 + n) for n, p in enumerate(prompts)])
    for prompt, ids in zip(prompts, written, strict=True):
        with torch.no_grad():
            logits = network(torch.tensor([prompt + ids[:-1]], device=device)).logits[
                0, -len(ids) :
            ]
        logits[:, policy.prompt_format.ends] = -torch.inf
        shortfall = logits[:, writable].amax(1) - logits[range(len(ids)), ids]
        assert shortfall.max() <= (1e-4 if device == "cpu" else 0.3)


def test_mini_reads_unseen_sentences_alike_in_any_batch(mini, scorer, readings):
    generator = TokenGenerator(mini.model, mini.prompt_format, Sampling(), CPU)
    prompts = prompts_for(mini, readings[:8])
    together = generator.run([Generation(prompt, n, 128) for n, prompt in enumerate(prompts)])
    assert together == [generator.run([Generation(p, n, 128)])[0] for n, p in enumerate(prompts)]
    assert together != generator.run([Generation(p, n + 8, 128) for n, p in enumerate(prompts)])
    rollouts = [
        mini.prompt_format.rollout(r.text, ids) for r, ids in zip(readings, together, strict=False)
    ]
    assert sum(score.error_rate for score in scorer.score(rollouts)) / 8 < 0.25


def test_steps_that_are_queued_ahead_draw_the_same_tokens(mini, readings, monkeypatch):
    sampling = Sampling(top_p=0.8, top_k=25, repetition_aware=True)
    generator = TokenGenerator(mini.model, mini.prompt_format, GREEDY, CPU).with_sampling(sampling)
    prompts = prompts_for(mini, readings[:6])

    def run():
        return generator.run([Generation(p, n, 20 + 20 * n, 70) for n, p in enumerate(prompts)])

    one_by_one = run()
    assert {ids[-1] in mini.prompt_format.ends for ids in one_by_one} == {True, False}
    monkeypatch.setattr(generator, "_steps_ahead", 7)
    assert run() == one_by_one


def test_what_cannot_be_generated_is_refused(mini):
    broken = copy.deepcopy(mini.model)
    broken.model.norm.weight.data[0] = torch.nan
    generator = TokenGenerator(broken, mini.prompt_format, GREEDY, CPU, cache_tokens=50)
    with pytest.raises(InputError, match="limit is 49"):
        generator.run([Generation([1], 0, 5), Generation([1] * 10, 0, 40)])
    assert not generator.busy
    with pytest.raises(SpeechGrpoError, match="not numbers"):
        generator.run([Generation([1], 0, 5)])


def shares(logits, sampling, recent=-1, side=2000):
    """Of each column, over an even grid of both random numbers."""
    grid = (torch.arange(side, dtype=torch.float64) + 0.5) / side
    uniform = torch.cartesian_prod(grid, grid if sampling.repetition_aware else grid[:1])
    rows = len(uniform)
    drawn = sample(
        logits.expand(rows, -1),
        uniform,
        torch.full((rows, sampling.repetition_window), recent),
        sampling,
    )
    return drawn.bincount(minlength=len(logits)) / rows


@given(st.integers(0, 999), st.sampled_from([0.5, 1.0]), st.integers(0, 14), st.floats(0.2, 1))
def test_sampling_has_transformers_distribution(seed, temperature, top_k, top_p):
    logits = 2 * torch.randn(12, generator=torch.Generator().manual_seed(seed))
    warped = TemperatureLogitsWarper(temperature)(None, logits[None])
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, warped))
    ours = shares(logits, Sampling(temperature, top_p, top_k))
    assert ours.tolist() == pytest.approx(warped.softmax(1)[0].tolist(), abs=1e-3)


def test_a_repeated_draw_is_banned_and_made_again_from_all():
    logits, rule = torch.tensor([0.1, 0.5, 0.35, 0.05]).log(), Sampling(1, 0.8, 25, True)
    first, second = 0.5 / 0.85, 0.35 / 0.85  # the nucleus has the token that crosses 0.8
    assert shares(logits, rule, side=300).tolist() == pytest.approx([0, first, second, 0], abs=5e-3)
    expected = [first * 0.2, 0, second + first * 0.7, first * 0.1]
    assert shares(logits, rule, 1, side=300).tolist() == pytest.approx(expected, abs=5e-3)


@needs_gpu
@pytest.mark.parametrize("columns", [37, 6564, 65537])
def test_a_gpu_draws_what_a_cpu_draws(columns):
    """Half of the rows have many ties. Rounding may move a draw across an edge now and then."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(200, columns)
    logits[::2] = logits[::2].round()
    logits[:, ::3], logits[-1, 5] = -torch.inf, torch.nan
    inputs = logits, torch.rand(200, 2, dtype=torch.float64), logits.topk(10).indices
    rules = (
        Sampling(),
        GREEDY,
        Sampling(0.8, 0.95, 25),
        Sampling(1, 0.5),
        Sampling(1, 0.8, 25, True),
    )
    for sampling in rules:
        drawn = sample(*(each.cuda() for each in inputs), sampling).cpu()
        assert (drawn != sample(*inputs, sampling)).sum() <= 2
        assert drawn[-1] == FAILED_DRAW
        assert (drawn[:-1] % 3).all()


@needs_gpu
@pytest.mark.parametrize("family", ["cosyvoice2", "llasa"])
def test_steps_of_every_size_are_right_and_repeat_exactly_at_released_width(family, monkeypatch):
    """The rows dwindle from 300 to one, through every plan of the kernels."""
    for sizes in (random_weights.RELEASED_POLICY, random_weights.RELEASED_LLAMAS["llasa"]):
        monkeypatch.setitem(sizes, "num_hidden_layers", 3)
    gpu = torch.device("cuda")
    torch.manual_seed(0)
    policy = random_weights.random_policy(family, gpu)
    model, prompt_format = policy.model.float(), policy.prompt_format
    generator = TokenGenerator(model, prompt_format, GREEDY, gpu)
    prompts = [torch.randint(2000, (1 + n % 40,)).tolist() for n in range(300)]
    lengths = [5 + 300 // (1 + n) for n in range(300)]

    def run():
        return generator.run(
            [Generation(p, 0, n, n) for p, n in zip(prompts, lengths, strict=True)]
        )

    written = run()
    assert run() == written
    for prompt, ids in zip(prompts[::7], written[::7], strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + ids[:-1]], device=gpu)).logits[0, -len(ids) :]
        logits[:, prompt_format.ends] = -torch.inf
        best = logits[:, prompt_format.writable].amax(1)
        assert (best - logits[range(len(ids)), ids]).max() <= 0.15
