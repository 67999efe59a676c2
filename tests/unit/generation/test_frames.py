"""Qwen3-TTS's policy against its makers' `generate`, and the update against the generator."""

import functools
from dataclasses import replace

import pytest
import torch
from reference import BACKENDS, relative_error, vectors
from small_qwen3_tts import write_model
from torch.nn.utils.rnn import pad_sequence

from reward_server import InputError, SpeechGrpoError
from reward_server.families import Prompt
from training.generation import frames
from training.generation.frames import FrameGenerator
from training.generation.generator import Generation
from training.policy.folders import read_policy
from training.policy.frames import Frame, FrameInputs
from training.policy.prompt_format import Conditioning
from training.policy.sampling import Sampling
from training.update.forward import PolicyForward
from training.update.parity import gradient_errors

CPU = torch.device("cpu")
REF = vectors("qwen3_tts_small")
CLIP = Prompt(REF["clip.frames"].long(), torch.zeros(0), REF["clip.speaker"])
SHORT, LONG = "今天天气很好。", "我们明天一起去公园散步，然后在湖边的小饭馆吃午饭。"
ADA, BO = map(Prompt.of_own_voice, (0, 1))
CASES = {
    "base": {
        "vector": (SHORT, Conditioning(CLIP)),
        "clone": (SHORT, Conditioning(CLIP, "早上好", language="zh")),
        "long_clone": (LONG, Conditioning(CLIP, "早上好")),
    },
    "custom": {
        "named": ("Good morning.", Conditioning(ADA, instruction="Speak softly.", language="en")),
        "dialect": (SHORT, Conditioning(BO)),
    },
    "design": {"design": (SHORT, Conditioning(ADA, instruction="低沉的男声"))},
}
GREEDY = Sampling(top_k=1, repetition_penalty=1.05, whole_frames=True)


@pytest.fixture(scope="module")
def policies(small, tmp_path_factory):
    @functools.cache
    def policy(name):
        if name != "design":
            return read_policy(
                str(small({"base": "qwen3_tts", "custom": "qwen3_tts_custom"}[name]))
            )
        folder = tmp_path_factory.mktemp(name)
        write_model(folder, "custom", tts_model_type="voice_design")
        return read_policy(str(folder))

    return policy


def prompts_of(policy, name):
    return [policy.prompt_format.prompt_ids(*case) for case in CASES[name].values()]


def packed_log_probs(model, prompt_format, prompts, completions, temperature=1.0, dtype=None):
    forward = PolicyForward.of(model, prompt_format.legal, temperature, dtype or torch.float32)
    left, right = (
        pad_sequence([torch.tensor(ids) for ids in rows], True, -1, padding_side=side)
        for rows, side in zip(
            forward.numbered(prompts, completions, 7), ("left", "right"), strict=True
        )
    )
    ids = torch.cat([left, right], dim=1).to(model.device)
    log_probs = forward(model, ids.clamp(min=0), ids >= 0, right.shape[1]).log_probs.cpu()
    return [row[: len(own)] for row, own in zip(log_probs, completions, strict=True)]


@pytest.mark.parametrize("layout", ["streaming", "whole"])
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_prompts_logits_and_greedy_frames_are_the_makers(policies, name, layout):
    policy = policies(name)
    usual = prompts_of(policy, name)
    policy = policy.with_layout(layout)
    model, prompts = policy.model, prompts_of(policy, name)
    assert (prompts == usual) == ((layout == "streaming") == (name == "base"))

    generator = FrameGenerator(model, policy.prompt_format, GREEDY, CPU, half=False)
    completions = generator.run([Generation(prompt, 0, 12, 2) for prompt in prompts])
    packed = packed_log_probs(model, policy.prompt_format, prompts, completions)
    for case, prompt, ids, joint in zip(CASES[name], prompts, completions, packed, strict=True):
        ref = {part: REF[f"{case}.{layout}.{part}"] for part in ("prompt", "frames", "log_probs")}
        embedded = generator.backbone.embed(FrameInputs.of([prompt], (), CPU))
        assert relative_error(embedded, ref["prompt"]) < 2e-6
        assert [list(frame.codes) for frame in ids] == ref["frames"].tolist()
        assert (model.log_probs(prompt, ids) - ref["log_probs"]).abs().max() < 1e-4
        assert (joint - ref["log_probs"].sum(1)).abs().max() < 2e-4


@pytest.mark.parametrize("backend", BACKENDS[:2] + BACKENDS[3:])
@pytest.mark.parametrize("whole_frames", [False, True])
@torch.no_grad()
def test_the_update_scores_what_the_generator_drew_from(small, monkeypatch, whole_frames, backend):
    (device, dtype), policy = backend, read_policy(str(small("qwen3_tts")))
    model, prompt_format = policy.model.to(device), policy.prompt_format
    model.predictor.requires_grad_(whole_frames)
    model.lm_head.weight[2150] *= 4  # so that rows stop, at different times
    drawn = []

    def recording_draw(logits, uniform, sampling, draw=frames._draw):
        columns = draw(logits, uniform, sampling)
        log_probs = (logits / sampling.temperature).log_softmax(1)
        drawn.append(log_probs.gather(1, columns[:, None])[0, 0])
        return columns

    sampling = Sampling(0.7, 0.95, 25, whole_frames=whole_frames)
    half = dtype != torch.float32
    generator = FrameGenerator(model, prompt_format, sampling, torch.device(device), half=half)
    first, *others = prompts_of(policy, "base")
    prompts = [first, first, *others]
    together = generator.run([Generation(each, row, 20) for row, each in enumerate(prompts)])
    assert len({len(ids) for ids in together if ids[-1] == 2150}) > 1

    monkeypatch.setattr(frames, "_draw", recording_draw)
    generator._graphs, generator._steps_ahead = {}, 0
    alone = [generator.run([Generation(each, row, 20)])[0] for row, each in enumerate(prompts)]
    if not half:
        assert list(map(prompt_format.speech_ids, alone)) == list(
            map(prompt_format.speech_ids, together)
        )
    sampled = torch.stack(drawn).view(-1, 16).cpu()
    is_frame = torch.tensor([isinstance(id_, Frame) for ids in alone for id_ in ids])
    expected = sampled[:, 0] + sampled[:, 1:].sum(1) * is_frame * whole_frames
    scored = torch.cat(packed_log_probs(model, prompt_format, prompts, alone, 0.7, dtype))
    assert (scored - expected).abs().max() < (0.6 if half else 2e-4)


@pytest.mark.parametrize("whole_frames", [False, True])
def test_the_gradient_is_that_of_the_plain_definition(small, whole_frames):
    policy = read_policy(str(small("qwen3_tts")))
    policy.model.predictor.requires_grad_(whole_frames)
    first, *others = prompts_of(policy, "base")
    speech = list(map(Frame.of, REF["clone.whole.frames"].tolist()))
    completions = [[*speech[:3], 2150], speech[3:], [2150], speech]
    errors = gradient_errors(
        policy.model,
        policy.prompt_format.legal,
        torch.float32,
        [first, first, *others],
        completions,
    )
    assert errors["gradient_error"] < 1e-5


def test_steps_ahead_and_late_arrivals_change_no_frame(policies):
    policy = policies("custom")
    sampling = Sampling(0.9, top_k=50, repetition_penalty=1.5)
    generator = FrameGenerator(policy.model, policy.prompt_format, sampling, CPU, cache_tokens=90)
    rows = [
        (prompt, row, 5 + 3 * row) for row, prompt in enumerate(prompts_of(policy, "custom") * 2)
    ]
    alone = [generator.run([Generation(*row)])[0] for row in rows]
    generator._steps_ahead = 4
    together = generator.run([Generation(*row) for row in rows])
    speech_ids = policy.prompt_format.speech_ids
    assert list(map(speech_ids, together)) == list(map(speech_ids, alone))


def test_a_predictor_that_has_diverged_is_an_error(small):
    policy = read_policy(str(small("qwen3_tts")))
    generator = FrameGenerator(policy.model, policy.prompt_format, GREEDY, CPU)
    policy.model.predictor.lm_head.weight.data[-1] = torch.nan
    generator.backbone.refresh(policy.model)
    with pytest.raises(SpeechGrpoError, match="not numbers"):
        generator.run([Generation(prompts_of(policy, "base")[0], 0, 3)])


@pytest.mark.parametrize(
    ("name", "conditioning", "words"),
    [
        ("base", Conditioning(ADA), "voice of a clip"),
        ("base", Conditioning(CLIP, instruction="Whisper."), "no instruction"),
        ("custom", Conditioning(replace(CLIP, speaker=torch.zeros(0))), "own voices: ada, bo"),
    ],
)
def test_what_a_model_cannot_be_told_is_refused(policies, name, conditioning, words):
    with pytest.raises(InputError, match=words):
        policies(name).prompt_format.prompt_ids(SHORT, conditioning)
