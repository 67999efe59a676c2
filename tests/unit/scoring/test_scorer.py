import statistics
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from reward_server import InputError, Rollout, Scorer
from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.families.runner import DecoderRunner
from reward_server.settings import MINI


def test_right_readings_score_high_and_other_sentences_low(scorer, readings):
    right = scorer.score(readings[:16])
    swapped = [replace(a, text=b.text) for a, b in zip(readings[:8], readings[8:16], strict=True)]
    assert statistics.fmean(score.reward for score in right) > 0.85
    assert max(score.reward for score in scorer.score(swapped)) < 0.05
    assert [s.duration for s in right] == [len(r.tokens) / 25 for r in readings[:16]]


def test_a_score_does_not_depend_on_its_batch(scorer, readings):
    together = scorer.score(readings[:6])
    assert [scorer.score([rollout])[0] for rollout in readings[:6]] == together
    (alone,), _ = scorer.speak(readings[:1])
    batched, _ = scorer.speak(readings[:6])
    assert np.linalg.norm(batched[0] - alone) < 1e-2 * np.linalg.norm(alone)


def test_a_group_shares_a_voice_and_groups_differ(scorer):
    def voices(rollouts, scorer=scorer):
        return {score.voice for score in scorer.score(rollouts)}

    attempts = [Rollout("你好", [token] * 3) for token in range(12)]
    assert len(voices(attempts)) == 1
    assert len(voices(replace(r, text=f"第{n}个", group=0) for n, r in enumerate(attempts))) == 1
    assert len(voices(replace(r, group=n) for n, r in enumerate(attempts))) > 3
    assert len(voices(replace(r, seed=n) for n, r in enumerate(attempts))) > 3
    assert len(voices(attempts, Scorer("mini", voice_per="rollout", device="cpu"))) > 3
    assert voices(replace(r, voice="b2") for r in attempts[:2]) == {"b2"}


def test_bad_rows_leave_the_others_alone(scorer, readings):
    good = readings[0]
    rows = {
        "ok": good,
        "empty": replace(good, tokens=[]),
        "invalid_token": replace(good, tokens=[5, 6565, 5]),
        "too_long": replace(good, tokens=[5] * 2049),
        "bad_text": replace(good, text="……！"),
    }
    faults = [
        replace(good, voice="nobody"),
        replace(good, text="长" * 5000),
        Rollout(good.text, audio="absent.wav"),
        Rollout(good.text, audio=np.full(1600, np.nan, np.float32)),
    ]
    scores = scorer.score([*rows.values(), *faults])
    assert [score.status for score in scores] == [*rows, *["error"] * len(faults)]
    assert [score.reward for score in scores[1:]] == [0, 0, 0, *[None] * 5]
    assert scores[0] == scorer.score([good])[0]


def test_equal_rollouts_are_decoded_once(scorer, readings, caplog):
    caplog.set_level("DEBUG", "reward_server")
    assert len(set(map(repr, scorer.score([readings[0]] * 5)))) == 1
    assert "Decoding a batch of 1 rollouts" in caplog.text


@pytest.mark.parametrize("failure", ["memory", "exception", "nan", "nan in fp32 too"])
def test_a_failure_is_retried_and_never_becomes_a_reward(scorer, readings, monkeypatch, failure):
    expected, decode = scorer.score(readings[:5]), DecoderRunner.__call__
    cursed = tuple(readings[2].tokens)

    def failing(self, tokens, prompts, seeds, *, exact=False):
        if failure == "memory" and len(tokens) > 2:
            raise torch.OutOfMemoryError
        if failure == "exception" and cursed in tokens:
            raise RuntimeError("a broken row")
        spoiled = failure == "nan in fp32 too" or (failure == "nan" and not exact)
        audio = decode(self, tokens, prompts, seeds, exact=exact)
        return [
            a * torch.nan if spoiled and t == cursed else a
            for a, t in zip(audio, tokens, strict=True)
        ]

    monkeypatch.setattr(DecoderRunner, "__call__", failing)
    scores = scorer.score(readings[:5])
    if failure in ("exception", "nan in fp32 too"):
        lost = scores.pop(2)
        assert (lost.status, lost.reward) == ("error", None)
        del expected[2]
    assert scores == expected


@pytest.mark.parametrize("fault", [None, "nan", "drift", "crash"])
def test_the_self_test_keeps_only_a_sound_backend(scorer, monkeypatch, caplog, fault):
    def accelerated(decoder, dtype):
        if fault == "crash":
            raise RuntimeError("no compiler")
        other = CosyVoiceDecoder.load(MINI / "cosyvoice2")
        other.flow.estimator.out.bias += {None: 0, "nan": torch.nan, "drift": 3}[fault]
        return other

    token2wav = scorer.token2wav
    monkeypatch.setattr(CosyVoiceDecoder, "accelerated", accelerated)
    decoding = DecoderRunner(token2wav.runner.exact, "auto", token2wav.prompts["a1"])
    assert decoding.backend == ("fp32" if fault else "fp16")
    assert (decoding.fast is decoding.exact) == ("FAILED" in caplog.text) == bool(fault)


def test_shortcuts_take_effect():
    token2wav = Scorer("mini", flow_steps=2, prompt_seconds=1, device="cpu").token2wav
    assert len(token2wav.runner.fast.flow.times) == 3
    assert {(len(p.tokens), len(p.mel)) for p in token2wav.prompts.values()} == {(25, 50)}


def test_loading_leaves_a_trainers_random_numbers_alone(readings):
    state = torch.get_rng_state()
    Scorer("mini", device="cpu").score(readings[:1])
    assert torch.equal(torch.get_rng_state(), state)


def test_transcripts_need_no_model():
    program = (
        "import sys; from reward_server import Rollout, Scorer\n"
        "assert Scorer().score([Rollout('你好。', transcript='你好')])[0].reward == 1\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--prompts clips/"),
        ({"model": "no/such/folder", "prompts": "x", "device": "cpu"}, "not a folder"),
        ({"model": "mini", "backend": "fp16", "device": "cpu"}, "needs a GPU"),
        ({"model": "mini", "voices": 0}, "at least 1"),
        (
            {"model": "mini", "asr": str(MINI), "device": "cpu"},
            "holds no recogniser. Give one of: SenseVoice",
        ),
    ],
)
def test_a_wrong_setting_is_explained(options, message):
    with pytest.raises(InputError, match=message):
        Scorer(**options).warm_up()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_released_model_does_not_fall_back_to_the_cpu():
    with pytest.raises(InputError, match="--device cpu"):
        Scorer(prompts=str(MINI / "voices")).warm_up()


def test_a_text_that_is_read_while_its_row_is_decoded_still_fails_that_row(scorer, readings):
    """Its fault comes before any of its tokens, which would earn the policy a 0."""
    unreadable = replace(readings[0], pinyin="ni3")
    no_tokens = replace(unreadable, tokens=[])
    first, good, last = scorer.score([unreadable, readings[1], no_tokens])
    assert good == scorer.score([readings[1]])[0]
    for score in (first, last, *scorer.score([no_tokens])):
        assert (score.reward, score.cause) == (None, "input")
        assert "pinyin has 1 syllables" in score.message
