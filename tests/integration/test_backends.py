"""The fast backends, as far as a CPU can try them: which is taken, and which is not."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from tiny_runs import Desk

from reward_server import Rollout, Score
from reward_server.diagnostics import tune_shortcuts
from reward_server.errors import SpeechGrpoError
from reward_server.families.catalog import load_decoder
from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.families.runner import DecoderRunner
from reward_server.settings import Settings, Shortcuts


def cpu_decoder(model):
    return load_decoder(Settings(str(model)), torch.device("cpu"))


@pytest.fixture
def runner_with(monkeypatch):
    """Makes a runner whose half types, which are imitated in fp32, may overflow."""

    def make(backend, overflowing):
        def accelerated(decoder, dtype):
            fast = cpu_decoder("mini")
            if dtype in overflowing:
                fast.flow.estimator.first.skip.bias.fill_(torch.inf)
            return fast

        monkeypatch.setattr(CosyVoiceDecoder, "accelerated", accelerated)
        decoder = cpu_decoder("mini")
        prompt = decoder.random_prompt(8, torch.Generator().manual_seed(0))
        return DecoderRunner(decoder, backend, prompt), prompt

    monkeypatch.setattr("reward_server.families.runner.LARGE_BATCH_TOKENS", 20)
    return make


@pytest.mark.parametrize(
    ("backend", "overflowing", "tried", "chosen"),
    [
        ("auto", [], ["fp16"], "fp16"),
        ("auto", [torch.float16], ["fp16", "bf16"], "bf16"),
        ("auto", [torch.float16, torch.bfloat16], ["fp16", "bf16"], "fp32"),
        ("bf16", [torch.float16], ["bf16"], "bf16"),
    ],
)
def test_auto_takes_the_first_backend_that_passes_its_self_test(
    backend, overflowing, tried, chosen, runner_with, caplog
):
    runner, prompt = runner_with(backend, overflowing)
    assert (list(runner.verdicts), runner.backend) == (tried, chosen)
    assert caplog.text.count("FAILED its self-test") == len(set(tried) - {chosen})
    assert runner([[1, 2, 3]], [prompt], [0])[0].isfinite().all()


@pytest.mark.parametrize(("backend", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_named_backend_that_fails_is_an_error(backend, dtype, runner_with):
    with pytest.raises(SpeechGrpoError, match=f"{backend} decoder FAILED .* nan.*--backend auto"):
        runner_with(backend, [dtype])


@pytest.mark.parametrize(("gib", "rows"), [(24, [59, 59, 9]), (80, [118, 9])])
def test_a_small_card_gets_smaller_batches(gib, rows, monkeypatch):
    monkeypatch.setattr("reward_server.runtime.devices.memory_limit", lambda device: gib << 30)
    decoder = SimpleNamespace(device=torch.device("cuda:0"), has_half_precision=True)
    runner = DecoderRunner(decoder, "fp32", None)
    assert list(map(len, runner.batches([300] * 127, small_last=True))) == rows


def test_the_audio_of_a_split_batch_does_not_fill_the_memory_again(scorer, readings, monkeypatch):
    expected, decode = scorer.score(readings[:8]), DecoderRunner.__call__
    held = weakref.WeakValueDictionary()

    def with_room_for_three(runner, tokens, *inputs, **options):
        if len(held) + len(tokens) > 3:
            raise torch.OutOfMemoryError
        waveforms = decode(runner, tokens, *inputs, **options)
        held.update((id(waveform), waveform) for waveform in waveforms)
        return waveforms

    monkeypatch.setattr(DecoderRunner, "__call__", with_room_for_three)
    assert scorer.score(readings[:8]) == expected


def test_tuning_rejects_a_shortcut_that_the_backend_refuses():
    sharing = Shortcuts(shared_prompts=True)

    def score(rollouts):  # Another voice turns the ranking round, so that anything else passes.
        return [
            Score.failed("error", "Refused.")
            if rollout.shortcuts == sharing
            else Score(reward=abs(rollout.tokens[0] - bool(rollout.seed)), status="ok")
            for rollout in rollouts
        ]

    rollouts = [Rollout("你好", [row % 2], group=row // 2) for row in range(16)]
    tuning = tune_shortcuts(score, rollouts, [sharing, Shortcuts(flow_steps=1)])
    assert [trial.passes for trial in tuning.trials] == [False, True]


def test_the_trainer_shows_what_its_server_warns_of(tmp_path, caplog):
    desk = Desk(tmp_path)
    warning = "The fp16 decoder FAILED its self-test"
    with (tmp_path / "term.py").open("a") as term:  # Each worker imports it as it starts.
        term.write(f"\nimport logging\nlogging.getLogger('reward_server').warning({warning!r})")
    desk.train("grpo.steps=1", "export=false", "reward.mode=server")
    assert caplog.text.count(f"The reward server warns: {warning}") == 1
