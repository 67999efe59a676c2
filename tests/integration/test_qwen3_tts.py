"""Small Qwen3-TTS folders in the released layout, through every command."""

import asyncio
import json
import shutil
from contextlib import closing
from unittest.mock import Mock

import pytest
import soundfile
import torch
from aiohttp.test_utils import TestClient, TestServer
from reference import assert_same
from safetensors.torch import load_file, save_file

import training
from reward_server import InputError, RewardClient, Rollout, Scorer
from reward_server.commands.main import main as reward_server
from reward_server.corpora import Corpus
from reward_server.families import Prompt, load_encoder
from reward_server.files import file_digest, written_rows
from reward_server.rewards.terms.dnsmos import Dnsmos
from reward_server.serving import running_server
from reward_server.settings import MINI, MINI_VOICES, Settings
from training.commands.main import main
from training.policy.folders import read_policy
from training.policy.prompt_format import Conditioning
from training.runs.folder import RunFolder
from training.supervised.rows import RowTable
from training.synthesis import AsyncSpeaker
from training.synthesis.speech_route import speech_application

TEXTS = ["今天天气很好。", "他不喜欢吃鱼。", "你想喝什么？", "我在家里看书。"]
CLIP = MINI / "voices/c1.flac"
HEARD = ["--asr=mini", "--device=cpu", "--hub=huggingface"]
# Random weights say nothing, so a term that tells their rollouts apart gives the gradient.
TERM = "def loudness(audio, **_):\n    return float(abs(audio).mean())\n"


@pytest.fixture(autouse=True)
def without_slow_extras(monkeypatch):
    monkeypatch.setattr("training.runs.run.write_plot", Mock())
    monkeypatch.setattr(Dnsmos, "__call__", lambda _, clips: [3.0] * len(clips))


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), "utf-8")
    return tmp_path / "texts.txt"


def train(model, texts, **changes):
    (texts.parent / "term.py").write_text(TERM)
    term = {"loudness": {"function": f"{texts.parent}/term.py:loudness", "weight": 1}}
    settings = {
        **{"model": model, "device": "cpu", "hub": "huggingface", "sampling.max_tokens": 6},
        **{"data.train": texts, "data.held_out_texts": 1, "reward.mode": "in-process"},
        **{"reward.asr": "mini", "reward.judge": "none"},
        "reward.reward": {"custom": term, "guards": {"enabled": False}},
        **{"grpo.steps": 2, "grpo.texts_per_step": 2, "grpo.learning_rate": 1e-3},
    }
    settings |= {key.replace("__", "."): value for key, value in changes.items()}
    return training.train("qwen3-tts", texts.parent / "run", settings=settings | {"export": False})


def changed_parts(model, run, export):
    training.export(run, export)  # of the last step, not the best
    before, after = (load_file(folder / "model.safetensors") for folder in (model, export))
    assert {key: each.shape for key, each in before.items()} == {
        k: t.shape for k, t in after.items()
    }
    return {".".join(key.split(".")[1:3]) for key in before if not before[key].equal(after[key])}


def test_an_untrained_export_is_the_released_folder_bit_for_bit(small, tmp_path):
    model = shutil.copytree(small("qwen3_tts"), tmp_path / "model")
    state = {key: each.bfloat16() for key, each in load_file(model / "model.safetensors").items()}
    save_file(state, model / "model.safetensors", {"format": "pt"})
    main(["import", str(model), f"--output={tmp_path}/policy"])
    training.export(tmp_path / "policy", tmp_path / "export")
    assert_same(load_file(tmp_path / "export/model.safetensors"), state)
    for path in model.rglob("*.json"):
        assert (tmp_path / "export" / path.relative_to(model)).read_bytes() == path.read_bytes()
    with pytest.raises(InputError, match="no stock model"):
        training.export(tmp_path / "policy", tmp_path / "stock", format="transformers")
    with pytest.raises(InputError, match="other voices"):
        training.export(tmp_path / "policy", tmp_path / "other", model=small("qwen3_tts_custom"))

    del state["talker.code_predictor.lm_head.7.weight"]
    save_file(state, model / "model.safetensors")
    with pytest.raises(InputError, match=r"1 missing \(talker.code_predictor.lm_head.7.weight"):
        read_policy(str(model))


def test_training_the_first_codebook_of_a_base_model(small, texts, tmp_path):
    model, run = small("qwen3_tts"), tmp_path / "run"
    voices = {"reward__prompts": MINI_VOICES, "reward__voices": 2, "data__zero_shot": True}
    train(model, texts, grpo__kl=0.1, grpo__credit="syllable", data__layout="whole", **voices)
    assert changed_parts(model, run, tmp_path / "export") == {
        *("model.layers", "model.norm", "model.codec_embedding", "codec_head.weight"),
        *("text_projection.linear_fc1", "text_projection.linear_fc2"),
    }
    for source in (run, tmp_path / "export"):
        assert read_policy(str(source)).model.config.non_streaming_mode is True

    scores = run / "held_out/step-2.jsonl"
    (row,) = map(json.loads, scores.read_text().splitlines())
    assert (row["format_version"], len(row["tokens"][0])) == (2, 16)
    flags = [f"--model={tmp_path}/export", f"--prompts={MINI_VOICES}", "--voices=2", *HEARD]
    reward_server(["score", str(scores), f"--output={tmp_path}/again.jsonl", *flags])
    again = json.loads((tmp_path / "again.jsonl").read_text())
    assert [again[key] for key in ("tokens", "duration")] == [row["tokens"], row["duration"]]


def test_training_all_codebooks_of_a_named_voice_with_lora(small, texts, tmp_path):
    model = small("qwen3_tts_custom")
    run = train(model, texts, grpo__codebooks="all", grpo__lora_rank=2, grpo__updates_per_batch=2)
    parts = changed_parts(model, run, tmp_path / "export")
    assert parts == {"model.layers", "code_predictor.model"}


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("qwen3_tts", {"reward__prompts": MINI_VOICES, "reward__voices": 2, "grpo__kl": 0.1}),
        ("qwen3_tts_custom", {"grpo__codebooks": "all", "grpo__lora_rank": 2}),
    ],
)
def test_a_resumed_run_and_a_fork_end_as_an_unbroken_run(small, texts, tmp_path, model, changes):
    """Its three texts last for one step, so it goes on in its second epoch."""
    kept = {"grpo__checkpoint_every": 1, "grpo__keep_checkpoints": 2}
    run, fork = RunFolder(train(small(model), texts, **changes, **kept).folder), tmp_path / "fork"

    def ending(folder):
        weights = file_digest(folder.policy / "model.safetensors")
        return weights, folder.read_rollouts(2), folder.final_scores.read_text()

    unbroken = ending(run)
    assert unbroken[0] != file_digest(run.initial_policy / "model.safetensors")
    main(["train", f"--from={run.path}@1", f"--output={fork}"])
    assert ending(RunFolder(fork)) == unbroken

    for path in (run.path / "checkpoints/step-2", run.policy):  # as if it was killed in step 2
        shutil.rmtree(path)
    (run.path / "summary.json").unlink()
    main(["train", str(run.path)])
    assert ending(run) == unbroken

    main(["report", str(run.path), f"--output={tmp_path}/report.html"])
    assert "data:audio/" in (tmp_path / "report.html").read_text()
    main(["compare", str(run.path), str(fork), f"--output={tmp_path}/compared"])
    (comparison,) = json.loads((tmp_path / "compared/summary.json").read_text())["comparisons"]
    assert comparison["differences"]["reward"]["difference"] == 0


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        ("qwen3_tts", {}, "voice of a clip"),
        ("qwen3_tts_custom", {"reward__prompts": MINI_VOICES}, "Only a Base model"),
        ("qwen3_tts_custom", {"sampling__transformers": True}, "cannot be used with Qwen3-TTS"),
        ("mini", {"grpo__codebooks": "all"}, "grpo.codebooks cannot be used with CosyVoice2"),
        ("mini", {"data__layout": "whole"}, "data.layout cannot be used with CosyVoice2"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(small, texts, model, changes, words):
    with pytest.raises(InputError, match=words):
        train(model if model == "mini" else small(model), texts, **changes)


def test_a_fine_tuned_speaker_becomes_a_named_voice(small, tmp_path, monkeypatch):
    model, run = small("qwen3_tts"), tmp_path / "run"
    settings = {"data.train": MINI_VOICES, "sft.speaker": "Lin", "sft.screen": False}
    settings |= {"sft.steps": 2, "sft.clips_per_step": 2, "sft.learning_rate": 1e-3}
    settings |= {
        "device": "cpu",
        "hub": "huggingface",
        "reward.asr": "mini",
        "reward.judge": "none",
    }
    settings |= {"data.held_out_texts": 1, "sampling.max_tokens": 6}
    training.finetune("qwen3-tts", run, settings | {"model": model})
    with pytest.raises(InputError, match="only its Base models"):
        training.finetune("qwen3-tts", tmp_path / "again", settings | {"model": run / "export"})

    # The first loss is the plain definition's, on the frames of the recording at 24 kHz.
    (recording,) = Corpus(RunFolder(run).held_out_list)
    with closing(RowTable(RunFolder(run).rows)) as table:
        prompt, completion, _ = table[table.sets["held_out"][0]]
    encoder = load_encoder(Settings(model))
    frames = encoder(recording.audio.read(30)).tokens
    assert (torch.tensor([each.codes for each in completion[:-1]]) == frames).float().mean() > 0.9
    with torch.no_grad():
        losses = -read_policy(str(model)).model.log_probs(prompt, completion).mean(0)
    (heard,) = written_rows(run / "held_out/step-0/utterances.jsonl")
    assert heard["loss"] == pytest.approx(float(losses[0] + 0.3 * losses[1:].mean()), rel=1e-5)

    # The export is told its voice by name, and is then given what the policy was trained on.
    policy, export = (read_policy(str(each)) for each in (run, run / "export"))
    assert export.prompt_format.family.own_voices() == ["lin"]
    named = export.prompt_format.prompt_ids(recording.text, Conditioning(Prompt.of_own_voice(0)))
    with torch.no_grad():
        expected = policy.model.log_probs(prompt, completion)
        assert (export.model.log_probs(named, completion) - expected).abs().max() < 1e-5

    async def serve_a_request():
        application = speech_application(AsyncSpeaker(run / "export", device="cpu"), None, 1)
        async with TestClient(TestServer(application)) as client:
            request = {"input": "好", "voice": "lin", "response_format": "pcm", "language": "zh"}
            return await (await client.post("/v1/audio/speech", json=request)).read()

    monkeypatch.setattr("training.policy.prompt_format._SPARE_SECONDS", 0)
    assert len(asyncio.run(serve_a_request())) == 13 * 1920 * 2


def test_a_stream_adds_up_to_the_whole_and_a_transcript_continues_the_clip(small, monkeypatch):
    monkeypatch.setattr("training.policy.prompt_format._SPARE_SECONDS", 0)
    speaker = AsyncSpeaker(small("qwen3_tts"), device="cpu")
    decoder, contexts = speaker.loaded.synthesizer.decoder, []
    advance = decoder.advance
    decoder.advance = lambda *a: contexts.append(len(a[0][0].prompt.tokens)) or advance(*a)

    async def chunks(outputs):
        return [each["tts_speech"][0] async for each in outputs]

    whole, stream = (
        asyncio.run(chunks(speaker.inference_zero_shot("好", "早上好", CLIP, stream, seed=1)))
        for stream in (False, True)
    )
    assert [len(each) // 1920 for each in stream] == [4, 8, 1]
    assert (torch.cat(stream) - whole[0]).abs().max() < 2e-6
    assert min(contexts) > 0
    asyncio.run(chunks(speaker.inference_cross_lingual("好", CLIP)))
    assert contexts[-1] == 0


def test_the_other_commands(small, texts, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("training.policy.prompt_format._SPARE_SECONDS", 0)
    monkeypatch.setattr("training.policy.prompt_format._SECONDS_A_CHARACTER", 0.05)
    monkeypatch.setattr("training.update.policy_trainer.token_limit", lambda *_: 3)
    base, custom = (f"--model={small(name)}" for name in ("qwen3_tts", "qwen3_tts_custom"))
    reward_server(["voices", custom])
    assert capsys.readouterr().out == "ada\nbo\n"
    speak = ["speak", TEXTS[0], f"--output={tmp_path}/a.wav", "--device=cpu"]
    main([*speak, custom, "--voice=bo", "--instruction=Whisper."])
    assert soundfile.info(tmp_path / "a.wav").frames == 5 * 1920
    with pytest.raises(SystemExit, match="Give --prompt-audio"):
        main([*speak, base])

    options = {"asr": "mini", "device": "cpu"}
    with pytest.raises(InputError, match="Give it clips"):
        training.evaluate(texts, tmp_path / "none", model=small("qwen3_tts"), **options)
    for name, clips in (
        ("qwen3_tts", {"prompts": MINI_VOICES, "voices": 1}),
        ("qwen3_tts_custom", {}),
    ):
        training.evaluate(texts, tmp_path / name, model=small(name), **options, **clips)
        rows = written_rows(tmp_path / name / "utterances.jsonl")
        assert [row["similarity"] is not None for row in rows] == [bool(clips)] * len(TEXTS)
    groups = [str(texts), custom, "--samples=2", *HEARD]
    main(["mine", *groups, f"--output={tmp_path}/mined.jsonl"])
    with pytest.raises(SystemExit, match="cannot be written"):
        main(["pairs", *groups, f"--output={tmp_path}/pairs.jsonl"])

    with pytest.raises(SystemExit, match="do not survive the round trip"):  # as random weights
        main(["check", custom, f"--texts={texts}", "--voices=1", "--judge=none", *HEARD])
    assert "One update on cpu" in capsys.readouterr().out
    bench = ["bench", base, "--rollouts=2", "--tokens=3", "--device=cpu"]
    main([*bench, f"--output={tmp_path}/bench.json"])
    figures = json.loads((tmp_path / "bench.json").read_text())
    assert figures["largest_log_prob_error"] < 1e-4 < figures["audio_a_second"]


def test_frames_reach_a_server_as_frames(server):
    (score,) = RewardClient(server[0].url).score([Rollout("你好", [[1, 2, 3]] * 4)])
    assert score.message.endswith("and not a list of frames of 3 codes.")  # Mini takes none.


def test_a_server_scores_frames_as_this_process_does(small, tmp_path):
    (tmp_path / "term.py").write_text(TERM)
    reward = tmp_path / "reward.toml"
    reward.write_text('[guards]\nenabled = false\n[custom.loudness]\nfunction = "term.py:loudness"')
    frames = torch.randint(2048, (9, 16), generator=torch.Generator().manual_seed(0))
    stopped = [*frames[:5].tolist(), [2150] + [0] * 15]
    given = [frames, frames[:5].numpy(), stopped, frames[:, :15], frames + 2048, [1] * 32, []]
    rollouts = [Rollout(TEXTS[0], tokens) for tokens in given]
    model = small("qwen3_tts_custom")
    expected = Scorer(model, asr="mini", device="cpu", reward=reward).score(rollouts)
    assert [score.duration for score in expected[:3]] == [9 / 12.5, 5 / 12.5, 5 / 12.5]
    assert expected[0].reward != expected[1].reward == expected[2].reward
    assert [score.status for score in expected[3:]] == ["error", "error", "error", "empty"]

    flags = [f"--model={model}", f"--reward={reward}", *HEARD]
    with running_server(flags, tmp_path / "server.log") as server:
        assert RewardClient(server.url).score(rollouts) == expected


def test_the_reward_is_timed_checked_and_has_nothing_to_tune(small, tmp_path, capsys):
    flags, output = [f"--model={small('qwen3_tts')}", *HEARD], tmp_path / "figures.json"
    (tmp_path / "step.jsonl").write_text('{"prompt_tokens": 20, "rollout_tokens": [8, 12, 10, 6]}')
    reward_server(["bench", f"--workload={tmp_path}/step.jsonl", f"--output={output}", *flags])
    figures = json.loads(output.read_text())
    assert (figures["rollouts"], figures["flow_steps"]) == (4, None)
    assert figures["parity"]["waveform"] < 1e-4

    with pytest.raises(SystemExit, match=r"FAILED: the clips do not survive the round trip\.$"):
        reward_server(["check", "--voices=1", *flags])  # as random weights
    assert "Rewards of 4 rollouts" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no shortcuts to choose from"):
        reward_server(["tune", f"--prompts={MINI_VOICES}", f"--output={tmp_path}/a.toml", *flags])
