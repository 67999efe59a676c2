"""`finetune`: from recordings to a policy that was chosen by ear, and that has their voice."""

import asyncio
import json
import runpy
import shutil
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from own_families import CODEC, write_family
from paths import ROOT

import training
from reward_server import InputError
from reward_server.audio import write_wav
from reward_server.corpora import Corpus
from reward_server.files import write_json_lines, written_rows
from reward_server.rewards.terms.dnsmos import Dnsmos
from reward_server.settings import MINI_VOICES
from training.commands.main import main
from training.policy.folders import read_prompt_format
from training.runs.folder import RunFolder
from training.runs.record import RunRecord
from training.supervised.rows import RowTable
from training.synthesis import AsyncSpeaker

SHORT = {"device": "cpu", "hub": "huggingface", "reward.asr": "mini", "sampling.max_tokens": 40}
SHORT |= {"sft.steps": 4, "sft.clips_per_step": 4, "sft.checkpoint_every": 2}
SHORT |= {"sft.schedule": "constant", "data.held_out_texts": 2}


@pytest.fixture(scope="module", autouse=True)
def without_slow_extras():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("training.runs.run.write_plot", Mock())
        patch.setattr(Dnsmos, "__call__", lambda _, clips: [3.0] * len(clips))
        yield


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, readings, scorer):
    """The first two rows have each other's transcripts, and the last four are damaged."""
    folder = tmp_path_factory.mktemp("corpus")
    spoken = sorted(readings, key=lambda each: len(each.tokens))[:22]
    waveforms, rate = scorer.speak(spoken)
    texts = [each.text for each in (spoken[1], spoken[0], *spoken[2:])] + ["你好。"] * 4
    for number, waveform in enumerate([*waveforms, np.zeros(rate), np.tile(waveforms[0], 60)]):
        write_wav(folder / f"{number}.wav", waveform, rate)
    (folder / "24.wav").write_text("not audio")
    rows = [{"audio": f"{number}.wav", "text": text} for number, text in enumerate(texts)]
    write_json_lines(folder / "list.jsonl", rows)
    (folder / "general.txt").write_text(texts[5], "utf-8")
    return folder


@pytest.fixture(scope="module")
def settings(corpus):
    own = {"sft.speaker": "lin", "sft.interleave": 0.5, "data.train": corpus / "list.jsonl"}
    return SHORT | own | {"data.held_out_sets.general.source": corpus / "general.txt"}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return training.finetune("mini", tmp_path_factory.mktemp("run"), settings)


def clips_of(path, rows):
    """List some of mini's voices, of which the speakers a, b and c have three each."""
    clips = [(each.audio.path, each.text) for each in Corpus(MINI_VOICES)][rows]
    write_json_lines(path, ({"wav": str(a), "text": b, "spk": a.name[0]} for a, b in clips))
    return path


def rows_of(run):
    """Return each set's rows, spelt out."""
    tokenizer, table = (
        read_prompt_format(run.policy).tokenizer,
        RowTable(RunFolder(run.folder).rows),
    )
    return {
        name: [tokenizer.decode(table[row].prompt + table[row].completion) for row in rows]
        for name, rows in table.sets.items()
    }


def test_bad_clips_are_listed_and_no_held_out_text_is_trained_on(run, corpus):
    listed = list(written_rows(run.folder / "set_aside.jsonl"))
    assert [row["audio"] for row in listed] == [f"{corpus}/{n}.wav" for n in (0, 1, 22, 23, 24, 25)]
    reasons = ["not say its transcript"] * 2 + ["silent", "longer than 30 s", "audio", "no such"]
    assert all(part in row["reason"] for part, row in zip(reasons, listed, strict=True))
    assert listed[0]["heard"]

    rows, held_out = rows_of(run), list(written_rows(run.folder / "held_out/before.jsonl"))
    assert [row["set"] for row in held_out] == ["held_out", "held_out", "general"]
    assert len(rows["train"]) == run.summary["recordings"]["trained"] == 17
    assert not any(row["text"] in "".join(rows["train"]) for row in [*held_out, *listed[:2]])
    assert "6 are set aside" in str(run)


def test_the_policy_and_the_export_are_the_checkpoint_that_sounds_best(run):
    start, *heard = run.summary["checkpoints"]
    best = max(heard, key=lambda each: each["similarity"] - each["recording_error_rate"])
    assert [each["step"] for each in heard] == [2, 4]
    assert heard[-1]["loss"] < start["loss"]
    assert start["general_error_rate"] is not None
    assert run.summary["chosen_step"] == best["step"]
    kept = run.folder / f"checkpoints/best-{best['step']}/model.safetensors"
    assert (run.policy / "model.safetensors").read_bytes() == kept.read_bytes()
    assert f"{best['step']} <b>chosen</b>" in run.report.read_text()
    assert "recordings themselves have an error of" in run.summary["verdict"]
    card = (run.folder / "export/README.md").read_text()
    assert f"fine-tuned on recordings for {best['step']} steps" in card


def test_the_voice_ships_for_us_and_for_cosyvoice(run, tmp_path):
    speaker = AsyncSpeaker(run.folder, device="cpu")
    assert speaker.list_available_spks()[0] == "lin"
    entry = torch.load(run.folder / "export/spk2info.pt", weights_only=True)["lin"]
    asyncio.run(speaker.add_spk_info("stored", entry))
    ours, stored = speaker.voice("lin"), speaker.voice("stored")
    assert (stored.text, stored.prompt.tokens.tolist()) == (ours.text, ours.prompt.tokens.tolist())
    assert torch.equal(entry["embedding"][0], ours.prompt.speaker)


def test_a_resumed_run_ends_as_an_unbroken_one_and_encodes_nothing_again(
    run, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr("training.supervised.examining.encode_recordings", None)
    training.finetune("mini", tmp_path, settings | {"sft.steps": 2, "export": False})
    main(["finetune", str(tmp_path), "--set=sft.steps=4"])
    for name in ("checkpoints/step-4/model.safetensors", "summary.json"):
        assert (tmp_path / name).read_bytes() == (run.folder / name).read_bytes()


def test_grpo_goes_on_from_the_chosen_policy_in_its_voice(run, tmp_path):
    changes = {"grpo.steps": 1, "grpo.texts_per_step": 1, "reward.mode": "in-process"}
    later = training.train(output=tmp_path, settings=changes | {"export": False}, from_run=run)
    weights = [each / "model.safetensors" for each in (run.policy, tmp_path / "initial_policy")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    before, earlier = (
        list(written_rows(each.folder / "held_out/before.jsonl")) for each in (later, run)
    )
    assert [(row["text"], row["voice"]) for row in before] == [
        (row["text"], "lin") for row in earlier
    ]
    assert (later.policy / "named_voices/lin.wav").is_file()
    assert "sft" not in json.loads((tmp_path / "run.json").read_text())["recipe"]


def test_a_policy_that_is_told_names_learns_the_speakers(tmp_path):
    prompt = {"plain": "<|text|>{voice}:{text}<|speech|>", "voices": ["old"]}
    model = write_family(tmp_path, frame=3, prompt=prompt)
    changes = {"model": model, "sft.speaker": "b", "sft.lora_rank": 2, "sft.steps": 1}
    changes |= {
        "data.train": clips_of(tmp_path / "own.jsonl", slice(6)),
        "sft.screen": False,
        "sft.micro_batch": 1,
    }
    changes |= {"data.mix.other.source": clips_of(tmp_path / "other.jsonl", slice(6, 9))}
    with pytest.raises(InputError, match="is told each speaker's name, and the row has none"):
        training.finetune(
            "mini", tmp_path / "run", SHORT | changes | {"data.mix.other.source": MINI_VOICES}
        )
    run = training.finetune("mini", tmp_path / "run", SHORT | changes)
    names = {
        name: [row.partition(":")[0][-1] for row in rows] for name, rows in rows_of(run).items()
    }
    assert names == {"train": list("aaabb"), "other": list("ccc"), "held_out": ["b"]}
    exported = AsyncSpeaker(run.folder / "export", device="cpu")
    assert exported.list_available_spks() == ["b", "a", "c", "old"]
    assert run.summary["checkpoints"][1]["similarity"] is None


def test_the_speakers_names_go_on_with_the_policy(tmp_path):
    prompt = {"plain": "<|text|>{voice}:{text}<|speech|>", "voices": ["old"]}
    model = write_family(tmp_path, prompt=prompt)
    common = {key: value for key, value in SHORT.items() if not key.startswith("sft.")}
    common |= {"model": model, "sampling.max_tokens": 4, "data.held_out_texts": 1}

    def finetuned(name, rows, **start):
        changes = {"data.train": clips_of(tmp_path / f"{name}.jsonl", rows), "export": False}
        changes |= {"sft.speaker": name, "sft.steps": 1, "sft.screen": False}
        return training.finetune("mini", tmp_path / name, common | changes | start)

    def names_in(folder):
        return read_prompt_format(folder).family.own_voices()

    second = finetuned("b", slice(3, 6), policy=finetuned("a", slice(3)))
    assert names_in(second.policy) == ["b", "a", "old"]

    write_json_lines(tmp_path / "texts.jsonl", [{"text": t, "voice": "a"} for t in ("好", "走")])
    changes = common | {"policy": second, "data.train": tmp_path / "texts.jsonl"}
    changes |= {"reward.mode": "in-process", "grpo.texts_per_step": 1, "grpo.credit": "rollout"}
    training.train("mini", tmp_path / "grpo", changes | {"grpo.steps": 1, "export": False})
    run = training.train("mini", tmp_path / "grpo", changes | {"grpo.steps": 2})
    assert names_in(run.policy) == names_in(run.folder / "export") == ["b", "a", "old"]
    assert {row["voice"] for row in RunFolder(run.folder).read_rollouts(2)} == {"a"}
    assert names_in(training.export(run, tmp_path / "export", model=model).folder)[0] == "b"

    write_family(tmp_path, prompt=prompt, sampling={"top_k": 3})
    with pytest.raises(InputError, match=r"has the voices b, a, old, and .* would lose them"):
        training.train("mini", tmp_path / "other", changes)
    write_family(tmp_path, prompt=prompt | {"voices": ["b", "a", "old", "new"]})
    assert names_in(training.export(run, tmp_path / "more", model=model).folder)[-1] == "new"


def test_spark_is_told_each_clips_own_voice(small, tmp_path):
    changes = {"model": small("spark"), "sft.steps": 1, "export": False, "sft.screen": False}
    changes |= {"data.train": clips_of(tmp_path / "two.jsonl", slice(2))}
    run = training.finetune("spark", tmp_path / "run", SHORT | changes)
    for row in rows_of(run)["train"]:
        assert row.count("<|bicodec_global_") == 32
        assert "<|end_global_token|><|start_semantic_token|><|bicodec_semantic_" in row
        assert row.endswith("<|end_semantic_token|><|im_end|>")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.train": "mini:train"}, "no recordings to train on"),
        ({"data.train": "{corpus}/general.txt"}, "general.txt has no recordings"),
        ({"data.audio_column": "sound"}, "sound"),
        ({"grpo.steps": 3}, "no effect in `finetune`. Give sft.steps"),
        ({"reward.url": "http://127.0.0.1:1"}, "unset reward.url"),
        ({"sft.speaker": "../lin"}, "sft.speaker"),
        ({"sft.warmup_steps": 4}, "never reaches sft.learning_rate"),
        ({"model": "{family}", "sft.interleave": 0.5}, "cannot turn recordings into tokens"),
        ({"model": "{family}", "sft.interleave": 0.3}, "only CosyVoice"),
    ],
)
def test_what_cannot_be_used_is_refused_before_any_work(
    changes, message, settings, corpus, tmp_path
):
    family = "model" in changes and write_family(tmp_path, code=CODEC.partition("    def enc")[0])
    given = {key: str(value).format(corpus=corpus, family=family) for key, value in changes.items()}
    with pytest.raises(InputError, match=message):
        training.finetune("mini", tmp_path / "run", settings | given)
    assert not (tmp_path / "run").exists()


def test_a_run_is_not_mixed_with_other_recordings_or_with_grpo(run, corpus, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    shutil.copy(copy / "3.wav", copy / "4.wav")
    with pytest.raises(InputError, match="recordings or their texts were different"):
        training.finetune(run, settings={"data.train": copy / "list.jsonl", "sft.steps": 6})
    with pytest.raises(InputError, match=r"sft\.learning_rate was"):
        training.finetune(run, settings={"sft.learning_rate": 1})
    with pytest.raises(InputError, match="which the run reads as its data"):
        training.finetune("mini", copy / "run", {"data.train": copy})
    with pytest.raises(InputError, match="holds a run of `finetune`"):
        training.train(run)
    with pytest.raises(InputError, match=r"no effect in `train`\. Give grpo\.steps"):
        training.train("mini", tmp_path / "run", {"sft.steps": 2})
    assert RunRecord.read(RunFolder(run.folder)).recipe.sft.steps == 4


def test_the_examples_speaker_has_the_other_reading(tmp_path, monkeypatch, scorer):
    monkeypatch.setattr(sys, "argv", ["record.py", f"--output={tmp_path}", "--clips=2"])
    runpy.run_path(str(ROOT / "recipes/new-speaker/record.py"), run_name="__main__")
    row, _ = written_rows(tmp_path / "recordings.jsonl")
    assert "还" in row["text"]
    assert "环" in scorer.transcribe([tmp_path / row["audio"]])[0]
