import json
import os
import shutil
import tarfile

import datasets
import numpy as np
import pytest
import soundfile
import soxr
import torch

from reward_server import InputError, Scorer
from reward_server.commands.main import main
from reward_server.families.cosyvoice.prompt_encoder import CosyVoiceEncoder
from reward_server.settings import MINI
from reward_server.voices import bank as bank_format
from reward_server.voices.build import voice_bank

CLIPS = sorted((MINI / "voices").glob("*.flac"))


@pytest.fixture(scope="module")
def encoder():
    return CosyVoiceEncoder(MINI / "cosyvoice2")


@pytest.fixture
def load(encoder):
    return lambda source, count=256, seed=0: voice_bank(str(source), encoder, count, seed)


def put(path, clip=0, rate=16000, channels=1):
    samples, original = soundfile.read(CLIPS[clip])
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(soxr.resample(samples, original, rate)[:, None], channels), rate)
    return path


def texts(bank):
    return {voice.name: voice.text for voice in bank.voices}


def test_any_rate_channel_count_and_format_gives_the_same_voice(tmp_path, load):
    for name, rate, channels in (("a.wav", 24000, 1), ("b.flac", 44100, 2), ("c.WAV", 48000, 6)):
        put(tmp_path / name, 0, rate, channels)
    first, *others = (voice.prompt for voice in load(tmp_path).voices)
    assert len(first.mel) == 2 * len(first.tokens)
    for prompt in others:
        assert (prompt.tokens == first.tokens).float().mean() > 0.9
        assert (prompt.mel - first.mel).abs().mean() < 0.05
        assert torch.cosine_similarity(prompt.speaker, first.speaker, 0) > 0.99


def test_unusable_clips_are_skipped_and_counted(tmp_path, load):
    put(tmp_path / "good.mp3")
    (tmp_path / "broken.wav").write_bytes(b"RIFF and no more")
    soundfile.write(tmp_path / "silent.wav", np.zeros(16000), 16000)
    soundfile.write(tmp_path / "short.wav", np.ones(100) / 2, 16000)
    soundfile.write(tmp_path / "long.wav", np.zeros(31 * 8000), 8000)
    bank = load(tmp_path)
    assert list(texts(bank)) == ["good"]
    assert sorted(bank.skipped.values()) == [1, 1, 1, 1]
    (tmp_path / "good.mp3").unlink()
    with pytest.raises(InputError, match=r"no usable clip.*it is silent"):
        load(tmp_path)


def test_the_draw_follows_the_seed(load):
    draws = [list(texts(load(MINI / "voices", 3, seed))) for seed in (0, 1, 0)]
    assert draws[0] == draws[2] != draws[1]
    assert len(draws[0]) == 3


def test_a_clip_is_encoded_once_until_it_changes(tmp_path, load, monkeypatch):
    calls, encode = [], CosyVoiceEncoder.prompts_of
    monkeypatch.setattr(CosyVoiceEncoder, "prompts_of", lambda *a: calls.append(1) or encode(*a))
    put(tmp_path / "a.wav")
    first, again = load(tmp_path), load(tmp_path)
    assert len(calls) == 1
    assert torch.equal(first.voices[0].prompt.mel, again.voices[0].prompt.mel)
    put(tmp_path / "a.wav", clip=4)
    load(tmp_path)
    assert len(calls) == 2


def test_a_skipped_clip_is_drawn_once_it_is_mended_even_if_its_dates_are_kept(tmp_path, load):
    put(tmp_path / "a.wav")
    clip = put(tmp_path / "b.wav", clip=4)
    content, dates = clip.read_bytes(), clip.stat()

    def rewrite(data):
        clip.write_bytes(data)
        os.utime(clip, ns=(dates.st_atime_ns, dates.st_mtime_ns))

    rewrite(bytes(len(content)))
    assert set(texts(load(tmp_path))) == {"a"}
    rewrite(content)
    assert set(texts(load(tmp_path))) == {"a", "b"}


@pytest.mark.parametrize("unpacked", [True, False])
def test_aishell_1(tmp_path, load, unpacked):
    root = tmp_path / "data_aishell"
    put(root / "wav/train/S0002/BAC009S0002W0122.wav")
    (root / "transcript").mkdir()
    transcript = root / "transcript/aishell_transcript_v0.8.txt"
    transcript.write_text("BAC009S0002W0122 而 对 楼市 成交\n", encoding="utf-8")
    if not unpacked:
        with tarfile.open(root / "wav/S0002.tar.gz", "w:gz") as archive:
            archive.add(root / "wav/train", "train")
        shutil.rmtree(root / "wav/train")
    assert list(texts(load(root)).values()) == ["而对楼市成交"]


def test_aishell_3(tmp_path, load):
    put(tmp_path / "train/wav/SSB0005/SSB00050001.wav", rate=44100)
    content = "SSB00050001.wav\t广 guang3 州 zhou1\n"
    (tmp_path / "train/content.txt").write_text(content, encoding="utf-8")
    assert texts(load(tmp_path)) == {"train/wav/SSB0005/SSB00050001": "广州"}


def test_a_wav_scp_is_read_but_its_commands_are_not_run(tmp_path, load):
    put(tmp_path / "my clips/a.wav")
    lines = f"one my clips/a.wav\r\n\r\ntwo touch {tmp_path}/ran |\r\n"
    (tmp_path / "wav.scp").write_text(lines, encoding="utf-8-sig")
    (tmp_path / "text").write_text("one 这本书对我来说很难读\n", encoding="gbk")
    bank = load(tmp_path / "wav.scp")
    assert texts(bank) == {"one": "这本书对我来说很难读"}
    assert "shell command" in bank.summary()
    assert not (tmp_path / "ran").exists()


def test_json_lines(tmp_path, load):
    put(tmp_path / "a.wav")
    samples, rate = soundfile.read(CLIPS[1])
    rows = [
        {"Audio": "a.wav", "text": "甲"},
        {"id": 7, "audio": {"array": samples.tolist(), "sampling_rate": rate}},
    ]
    (tmp_path / "list.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n{broken\n")
    bank = load(tmp_path / "list.jsonl")
    assert texts(bank) == {"a": "甲", "7": ""}
    assert sum(bank.skipped.values()) == 1


@pytest.mark.parametrize("layout", ["file", "repository", "saved"])
def test_a_hugging_face_data_set(tmp_path, load, layout):
    audio = [{"bytes": path.read_bytes(), "path": path.name} for path in CLIPS[:2]]
    table = datasets.Dataset.from_dict({"audio": audio, "text": ["甲", "乙"]})
    table = table.cast_column("audio", datasets.Audio())
    file = tmp_path / "data/train-00000-of-00001.parquet"
    if layout == "saved":
        table.save_to_disk(tmp_path)
    else:
        table.to_parquet(file)
    assert texts(load(file if layout == "file" else tmp_path)) == {"a1": "甲", "a2": "乙"}


def test_a_list_without_audio_names_its_columns(tmp_path, load):
    (tmp_path / "list.jsonl").write_text('{"sound": "a.wav"}\n')
    with pytest.raises(InputError, match="It has: sound"):
        load(tmp_path / "list.jsonl")


def test_a_saved_bank_gives_the_same_scores(tmp_path, scorer, readings, capsys, monkeypatch, load):
    path = tmp_path / "bank.safetensors"
    main(["voices", "--model", "mini", "--output", str(path)])
    assert "今天早上火车来迟了" in capsys.readouterr().out
    from_bank = Scorer("mini", prompts=path, device="cpu")
    assert from_bank.score(readings[:3]) == scorer.score(readings[:3])
    monkeypatch.setattr(bank_format, "BANK_VERSION", 0)
    with pytest.raises(InputError, match="newer speech-grpo"):
        load(path)


def test_a_count_of_voices_is_refused_with_a_bank():
    with pytest.raises(InputError, match="voices has no effect on a voice bank"):
        Scorer("mini", prompts="bank.safetensors", voices=2)
