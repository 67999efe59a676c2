"""How a recording is laid out, and its loss."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_families import CODES, write_family

from training.policy.folders import policy_class, read_policy
from training.policy.prompt_format import NO_TARGET, Conditioning, TrainingRow
from training.supervised.rows import batch_of
from training.update.forward import PolicyForward


@functools.cache
def format_of(family):
    kind = policy_class(family)
    return kind.format_class(kind.tokenizer_like_released())


@given(st.sampled_from(["cosyvoice2", "cosyvoice3"]), st.integers(1, 23), st.integers(1, 90))
def test_five_text_tokens_take_turns_with_fifteen_of_speech(family, texts, codes):
    prompt_format = format_of(family)
    *opening, task = prompt_format.prompt_ids("", Conditioning())
    text, speech = list(range(texts)), prompt_format.completion_ids(range(codes))
    plain = TrainingRow([*opening, *text, task], speech, speech)
    row = prompt_format.interleaved(plain)
    fill, stop = (6563, 6561) if family == "cosyvoice2" else (6564, 6562)
    blocks = texts // 5 if codes > 3 * texts else 0

    read, written = list(opening), []
    for block in range(blocks):
        read += text[5 * block :][:5] + speech[15 * block :][:15]
        written += [*range(15 * block, 15 * block + 15), fill]
    assert row.prompt + row.completion == [*read, *text[5 * blocks :], task, *speech[15 * blocks :]]
    targets = prompt_format.speech_ids(id_ for id_ in row.targets if id_ != NO_TARGET)
    assert targets == [*written, *range(15 * blocks, codes), stop]
    for id_, target in zip(row.completion, row.targets, strict=True):
        assert (id_ == target) == (id_ in speech)


@pytest.mark.parametrize(("architecture", "frame"), [("qwen3", 3), ("gpt2", 1)])
def test_the_loss_and_its_gradient_are_those_of_the_plain_model(architecture, frame, tmp_path):
    policy = read_policy(write_family(tmp_path, architecture, frame))
    model, prompt_format = policy.model.eval(), policy.prompt_format
    rows = []
    for text, frames in (("a", 4), ("longer", 2), ("longer", 1)):
        codes = [place % frame * CODES + 5 * place % CODES for place in range(frames * frame)]
        said = prompt_format.completion_ids(codes)
        prompt = prompt_format.prompt_ids(text, Conditioning())
        rows.append(TrainingRow(prompt, [*said[:1], 7, *said[1:]], [*said[:1], -1, *said[1:]]))

    expected = 0
    for prompt, completion, targets in rows:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 :]
        scored = [(logits[n], target) for n, target in enumerate(targets) if target != NO_TARGET]
        for place, (own, target) in enumerate(scored):
            expected += own[prompt_format.legal[place % frame]].logsumexp(0) - own[target]
    batch = batch_of(rows, torch.device("cpu"))
    ids, mask = (
        torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1)
        for name in ("ids", "mask")
    )
    forward = PolicyForward.of(model, prompt_format.legal, 1, torch.float32)
    loss = forward.cross_entropy(model, ids, mask, batch["targets"]).sum()
    torch.testing.assert_close(loss, expected)
    ours, plain = (torch.autograd.grad(each, list(model.parameters())) for each in (loss, expected))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)
