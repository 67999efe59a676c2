"""AsyncSpeaker and `speak`, with mini and with the other families' small folders."""

import asyncio
import json
import shutil
import statistics
import threading
from contextlib import aclosing

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import needs_gpu, relative_error

from reward_server import InputError, Rollout
from reward_server.audio.io import read_speech
from reward_server.families.decoder import Stream
from reward_server.settings import MINI, MINI_VOICES
from reward_server.text.spelling_out import spell_out
from training.commands.main import main
from training.generation.generator import TokenGenerator
from training.policy.cosyvoice.prompt_format import CosyVoice3Format
from training.policy.prompt_format import Conditioning
from training.policy.spark import SparkFormat
from training.policy.splitting import split_sentences
from training.synthesis import AsyncSpeaker
from training.synthesis.speaker import SpeechOptions

TEXT = "他以为自己很了不起。"
CLIP, CLIP_TEXT = (
    torch.from_numpy(read_speech(MINI / "voices/c1.flac"))[None],
    "今天早上火车来迟了。",
)


@pytest.fixture(scope="module")
def speaker():
    return AsyncSpeaker("mini", device="cpu")


async def collect(items):
    return [item async for item in items]


def joined(outputs):
    chunks = [output["tts_speech"] for output in asyncio.run(collect(outputs))]
    assert all(chunk.shape[0] == 1 and chunk.dtype == torch.float32 for chunk in chunks)
    return torch.cat(chunks, dim=1)[0].numpy()


def error_rate(scorer, text, audio):
    return scorer.score([Rollout(text, audio=soxr.resample(audio, 24000, 16000))])[0].error_rate


async def chunks(speaker, text, seed, stream=False):
    conditioning = Conditioning(speaker.voice(speaker.list_available_spks()[0]).prompt)
    return await collect(
        speaker.chunks(text, conditioning, SpeechOptions(stream, text_frontend=False, seed=seed))
    )


def test_every_mode_prompts_the_policy_as_upstream_does(speaker, scorer, monkeypatch):
    prompts, add, tokenizer = (
        [],
        TokenGenerator.add,
        speaker.loaded.synthesizer.prompt_format.tokenizer,
    )
    monkeypatch.setattr(
        TokenGenerator, "add", lambda g, new: prompts.append(new.prompt) or add(g, new)
    )
    asyncio.run(speaker.add_spk_info("new", {"prompt_speech_16k": CLIP, "prompt_text": CLIP_TEXT}))
    speech = "".join(f"<|s_{code}|>" for code in speaker.voice("new").prompt.tokens.tolist())
    audio = [
        joined(speaker.inference_sft(TEXT, "new", seed=0)),
        joined(speaker.inference_cross_lingual(TEXT, CLIP, seed=0)),
        joined(speaker.inference_zero_shot(TEXT, CLIP_TEXT, CLIP, seed=0)),
        joined(speaker.inference_zero_shot_by_spk_id(TEXT, "new", seed=0)),
        joined(speaker.inference_instruct2(TEXT, "快点<|endofprompt|>", CLIP, seed=0)),
        joined(speaker.inference_instruct2_by_spk_id(TEXT, "快点", "new", seed=0)),
    ]
    assert tokenizer.batch_decode(prompts) == [
        *[f"<|sos|>{TEXT}<|task_id|>"] * 2,
        *[f"<|sos|>{CLIP_TEXT}{TEXT}<|task_id|>{speech}"] * 2,
        *[f"<|sos|>快点<|endofprompt|>{TEXT}<|task_id|>"] * 2,
    ]
    assert np.array_equal(audio[2], audio[3])
    assert np.array_equal(audio[4], audio[5])
    assert len(audio[0]) == len(audio[1])
    assert error_rate(scorer, TEXT, audio[1]) < 0.25
    faster = joined(speaker.inference_cross_lingual(TEXT, CLIP, speed=2.0, seed=0))
    assert len(faster) == len(audio[1]) // 2


def test_streamed_audio_is_as_long_and_as_good_as_whole_and_does_not_click(
    speaker, scorer, readings
):
    async def both_ways(stream):
        texts = enumerate(rollout.text for rollout in readings[:20])
        return await asyncio.gather(*(chunks(speaker, text, n, stream) for n, text in texts))

    whole, streamed = (asyncio.run(both_ways(stream)) for stream in (False, True))
    assert sum(len(parts) > 1 for parts in streamed) >= 15
    errors, jumps = [], []
    for rollout, (alone,), parts in zip(readings, whole, streamed, strict=False):
        audio = np.concatenate([part.audio for part in parts])
        assert (parts[-1].codes, len(audio)) == (alone.codes, len(alone.audio))
        errors.append([error_rate(scorer, rollout.text, a) for a in (alone.audio, audio)])
        # A click is a step far sharper than those of the 20 ms around it.
        steps = np.abs(np.diff(audio, 2))
        for join in np.cumsum([len(part.audio) for part in parts[:-1]]):
            for at in (join, join + 3840):  # where the blend begins and ends
                around = np.delete(steps[at - 240 : at + 240], range(237, 241))
                jumps.append(steps[at - 3 : at + 1].max() / around.max())
    assert statistics.fmean(b - a for a, b in errors) < 0.02
    assert max(jumps) < 1.5


def test_concurrent_requests_share_batches_and_get_the_tokens_they_get_alone(
    speaker, readings, monkeypatch
):
    sizes, table = [], TokenGenerator._step_table
    monkeypatch.setattr(
        TokenGenerator, "_step_table", lambda g, rows: sizes.append(len(rows)) or table(g, rows)
    )
    requests = [(rollout.text, n, n % 2 == 0) for n, rollout in enumerate(readings[:8])]

    async def together():
        return await asyncio.gather(*(chunks(speaker, *request) for request in requests))

    shared = asyncio.run(together())
    assert max(sizes) == 8
    for request, parts in zip(requests, shared, strict=True):
        alone = asyncio.run(chunks(speaker, *request))
        assert [part.codes for part in parts] == [part.codes for part in alone]
        assert relative_error(parts[-1].audio, alone[-1].audio) < 2e-2


def test_a_streams_chunks_are_the_same_when_its_tokens_come_many_at_a_time(speaker, monkeypatch):
    async def streams():
        return await asyncio.gather(*(chunks(speaker, TEXT, seed, True) for seed in range(4)))

    one_by_one = asyncio.run(streams())
    assert max(map(len, one_by_one)) > 1
    step = TokenGenerator.step

    def far_ahead(generator, most):
        monkeypatch.setattr(generator, "_steps_ahead", 100)
        step(generator, 100)

    monkeypatch.setattr(TokenGenerator, "step", far_ahead)
    for early, late in zip(one_by_one, asyncio.run(streams()), strict=True):
        assert [(c.codes, c.final, c.truncated, len(c.audio)) for c in late] == [
            (c.codes, c.final, c.truncated, len(c.audio)) for c in early
        ]


def test_audio_leaves_while_generating_and_a_cancelled_request_is_freed(speaker, monkeypatch):
    """Generation is held at a gate, which also shows that the loop runs while it does."""
    synthesizer, gate, step = speaker.loaded.synthesizer, threading.Event(), TokenGenerator.step
    steps = []

    def gated(generator, most):
        steps.append(None)
        assert len(steps) < 39 or gate.wait(60)
        step(generator, most)

    async def first_chunk_only():
        async with aclosing(speaker.inference_sft(TEXT * 9, "a1", stream=True, seed=0)) as outputs:
            first = await anext(outputs)
            assert synthesizer.busy
        gate.set()
        await asyncio.wrap_future(speaker._thread._executor.submit(int))
        return first["tts_speech"]

    monkeypatch.setattr(TokenGenerator, "step", gated)
    assert asyncio.run(first_chunk_only()).shape == (1, (2 * 25 - 8) * 480)
    assert len(steps) <= 40
    assert not synthesizer.busy
    assert not synthesizer._generator.busy


def test_text_may_arrive_in_pieces(speaker):
    pieces = ["他以为自己", "很了不起。他有", "2", "0本很好看的书。"]
    expected = joined(speaker.inference_sft("".join(pieces), "a1", seed=1))

    async def converse():
        heard = asyncio.Event()

        async def typed():
            for number, piece in enumerate(pieces):
                if number == 2:
                    await asyncio.wait_for(heard.wait(), 60)  # the first sentence is not held up
                yield piece

        async for output in speaker.inference_sft(typed(), "a1", seed=1):
            heard.set()
            yield output

    for audio in (joined(converse()), joined(speaker.inference_sft(iter(pieces), "a1", seed=1))):
        assert relative_error(audio, expected) < 2e-2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.inference_sft("好", "nobody"), "The speakers are: a1"),
        (lambda s: s.inference_sft("……", "a1"), "nothing to pronounce"),
        (lambda s: s.inference_sft("好" * 100_001, "a1"), "limit is 100000"),
        (lambda s: s.inference_sft("好" * 1001, "a1", text_frontend=False), "limit is 1000"),
        (lambda s: s.inference_sft([b"x"], "a1"), "must be strings"),
        (lambda s: s.inference_sft("好", "a1", stream=True, speed=2), "cannot change its speed"),
        (lambda s: s.inference_cross_lingual("好", CLIP[:, :100]), "shorter than"),
        (lambda s: s.inference_cross_lingual("好", None), "must be a file"),
    ],
)
def test_a_bad_request_is_refused(speaker, call, message):
    with pytest.raises(InputError, match=message):
        joined(call(speaker))


def test_spk2info_in_each_layout_and_the_fallback_to_a_cpu(speaker, tmp_path, caplog, monkeypatch):
    folder, voice = shutil.copytree(MINI / "cosyvoice2", tmp_path / "model"), speaker.voice("c1")
    tokens, mel, vector = (
        t[None] for t in (voice.prompt.tokens.int(), voice.prompt.mel, voice.prompt.speaker)
    )
    ids = torch.tensor([speaker.loaded.synthesizer.prompt_format.tokenizer.encode(voice.text)])
    served = {
        "prompt_text": voice.text,
        "speech_token": tokens,
        "speech_feat": mel,
        "embedding": vector,
    }
    added = {"prompt_text": ids, "flow_prompt_speech_token": tokens, "prompt_speech_feat": mel}
    entries = {
        "中文女": {"embedding": vector},
        "001": served,
        "added": added | {"flow_embedding": vector},
    }
    torch.save(
        entries | {"broken": served | {"speech_token": tokens + 9000}}, folder / "spk2info.pt"
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = AsyncSpeaker(folder, False, True, True)
    assert "Speaking on the CPU" in caplog.text
    assert "'broken' cannot be used" in caplog.text
    assert loaded.list_available_spks() == list(entries)
    expected = joined(speaker.inference_zero_shot_by_spk_id("你好。", "c1", seed=0))
    for name in ("001", "added"):
        assert np.array_equal(
            joined(loaded.inference_zero_shot_by_spk_id("你好。", name, seed=0)), expected
        )
    expected = joined(speaker.inference_sft("你好。", "c1", seed=0))
    assert np.array_equal(joined(loaded.inference_sft("你好。", "中文女", seed=0)), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("family", "count", "samples"), [("cosyvoice3", 3, 96000), ("spark", 1, 32000)]
)
def test_the_other_families_stream(small, family, count, samples, device, monkeypatch):
    for prompt_format in (CosyVoice3Format, SparkFormat):
        monkeypatch.setattr(prompt_format, "token_limits", lambda *_: (100, 100))
    speaker = AsyncSpeaker(small(family), device=device, prompts=str(MINI / "voices/c1.flac"))
    parts = asyncio.run(chunks(speaker, "你好。", 0, stream=True))
    (whole,) = asyncio.run(chunks(speaker, "你好。", 0))
    assert sum(len(part.audio) for part in parts) == len(whole.audio) == samples
    assert (len(parts), parts[-1].codes) == (count, whole.codes)


def test_cosyvoice3s_chunks_join_into_what_its_vocoder_makes_of_their_mel(small):
    loaded = AsyncSpeaker(small("cosyvoice3"), device="cpu", prompts=MINI_VOICES)
    decoder, stream, parts = (
        loaded.loaded.synthesizer.decoder,
        Stream(loaded.voice("a1").prompt, 3),
        [],
    )
    for final in (False, False, True):
        tokens = range(120 if final else decoder.next_chunk(stream))
        ((audio, stream),) = decoder.advance([stream], [tokens], [final])
        parts.append(audio)
    assert relative_error(torch.cat(parts), decoder.vocode(stream.carried, [3])[0]) < 1e-4


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("他第2次买了２个，涨了3.5%。", "他第二次买了两个，涨了百分之三点五。"),
        ("[breath]读[EH1]和<strong>MP3</strong>", "[breath]读[EH1]和<strong>MP三</strong>"),
        ("Dr. Li paid $5, not 21.", "Dr. Li paid five dollars, not twenty one."),
    ],
)
def test_figures_are_spelled_out_as_the_reward_reads_them(text, spoken, scorer):
    assert spell_out(text) == spoken
    assert scorer.score([Rollout(text, transcript=spoken)])[0].error_rate == 0


@given(
    st.lists(
        st.sampled_from(["你好", "。", "，", " ", "word", ". ", "[laughter]", "\n"]), max_size=60
    )
)
def test_splitting_loses_no_speech_and_cuts_no_tag(pieces):
    text = "".join(pieces)
    lines = split_sentences(text, 8)
    assert all(line.count("[") == line.count("]") and line.count("好") <= 4 for line in lines)
    assert [c for line in lines for c in line if c in "你好wod"] == [
        c for c in text if c in "你好wod"
    ]


def test_speak_one_text_with_its_manifest_and_reward(tmp_path):
    flags = ["--model=mini", "--stream", "--score", f"--manifest={tmp_path}/m.json", "--device=cpu"]
    main(["speak", TEXT, f"--output={tmp_path}/a.wav", *flags])
    manifest = json.loads((tmp_path / "m.json").read_text())
    (output,), info = manifest["outputs"], soundfile.info(tmp_path / "a.wav")
    assert (info.subtype, info.channels, info.frames) == ("PCM_16", 1, output["num_samples"])
    assert (manifest["streaming"], manifest["num_prompts"], output["sample_rate"]) == (
        True,
        1,
        24000,
    )
    assert output["duration_seconds"] == info.duration
    peak = np.abs(soundfile.read(tmp_path / "a.wav")[0]).max()
    assert output["max_abs_amplitude"] == pytest.approx(peak, abs=1e-4)
    times = (
        output["ttfp_seconds"],
        output["mean_inter_chunk_seconds"],
        *output["stage_durations"].values(),
    )
    assert min(*times, output["peak_memory_mb"]) > 0
    assert output["reward"] > 0.4


def test_speak_a_file_and_evaluate_its_manifest(tmp_path):
    (tmp_path / "texts.csv").write_text(f"id,text\n../a,{TEXT}\nb,……\nc,你好吗？\n", encoding="gbk")
    texts, manifest, mini = (
        f"{tmp_path}/texts.csv",
        tmp_path / "m.json",
        ("--model=mini", "--device=cpu"),
    )
    with pytest.raises(SystemExit, match=r"1 of 3 texts were not spoken\. .*line 3"):
        main(["speak", texts, f"--output={tmp_path}/out", f"--manifest={manifest}", *mini])
    assert len(list((tmp_path / "out").iterdir())) == len(list(tmp_path.rglob("*.wav"))) == 2
    main(["evaluate", texts, f"--audio={manifest}", f"--output={tmp_path}/judged", *mini])
    summary = json.loads((tmp_path / "judged/summary.json").read_text())
    assert (summary["utterances"], summary["no_audio"]) == (2, 0)
    assert summary["figures"]["pinyin_error_rate"]["value"] < 0.3
    with pytest.raises(SystemExit, match="give --output a folder"):
        main(["speak", texts, f"--output={tmp_path}/a.wav", *mini])
