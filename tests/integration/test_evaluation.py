"""`evaluate` and `compare`: sets, counts, intervals and outputs."""

import json
import shutil

import datasets
import jiwer
import numpy as np
import pytest
import soundfile
from evaluating import TRAIN, evaluate, stopping_at_the_second_call
from hypothesis import given
from hypothesis import strategies as st

from reward_server import InputError, Score
from reward_server.commands import score as score_command
from reward_server.commands.main import main as reward_server
from reward_server.corpora import Example
from reward_server.families import DecoderRunner
from reward_server.files import Fingerprint
from reward_server.files.atomic import write_json, write_json_lines
from reward_server.files.journal import Journal, written_rows
from reward_server.settings import MINI
from training.commands.main import main
from training.evaluation.rows import measured
from training.evaluation.sets import EvaluationSet
from training.evaluation.statistics import intervals
from training.evaluation.statistics.comparison import PairedComparison, on_shared_texts
from training.evaluation.statistics.figures import Evaluation
from training.evaluation.words import align, count_edits, units


@pytest.fixture
def clips(tmp_path):
    return shutil.copytree(MINI / "voices", tmp_path / "clips")


def seed_list(folder):
    (folder / "meta.lst").write_text(f"u1|{TRAIN}|clips/c1.flac|你好 世界|clips/a1.flac\n")
    return folder / "meta.lst"


def label_file(folder):
    (folder / "label.txt").write_bytes(
        f"out/u1.wav|{TRAIN}|clips/c1.flac|你好 世界\r\n".encode("gbk")
    )
    return folder / "label.txt"


def cv3_folder(folder):
    place = folder / "data/zero_shot/zh"
    place.mkdir(parents=True)
    for name, value in (
        ("text", "你好 世界"),
        ("prompt_text", TRAIN),
        ("prompt_wav.scp", "clips/c1.flac"),
    ):
        (place / name).write_text(f"u1 {value}\n")
    return place


def csv_file(folder):
    table = f"A title\nID;Text;Prompt_Text;Prompt_Audio\nu1;你好 世界;{TRAIN};clips/c1.flac\n"
    (folder / "set.csv").write_text(table, encoding="utf-16")
    return folder / "set.csv"


def hugging_face(folder):
    samples, rate = soundfile.read(folder / "clips/c1.flac")
    row = {"id": "u1", "prompt_text": TRAIN, "target_text": "你好 世界"}
    row["prompt_audio"] = {"array": samples.tolist(), "sampling_rate": rate}
    datasets.Dataset.from_list([row]).save_to_disk(folder / "set")
    return folder / "set"


@pytest.mark.parametrize("published", [seed_list, label_file, cv3_folder, csv_file, hugging_face])
def test_sets_as_they_are_published(published, clips):
    (item,) = EvaluationSet(str(published(clips.parent)))
    assert (item.id, item.text, item.prompt_text) == ("u1", "你好 世界", TRAIN)
    assert item.read_prompt().seconds == soundfile.info(clips / "c1.flac").duration


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a|好\nb.wav|快<|endofprompt|>早|p.wav\n", [("a", "好"), ("b", "快<|endofprompt|>早")]),
        ("快<|endofprompt|>早\n\n好\n", [("1", "快<|endofprompt|>早"), ("2", "好")]),
        ("a|好\na|早\n", "line 2: the id 'a' is used twice"),
        ("My set\na|好\n", r"line 1: expected ID\|"),
        ("\n", "has no texts"),
    ],
)
def test_short_lists_and_plain_text(tmp_path, content, expected):
    (tmp_path / "set.txt").write_text(content)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            EvaluationSet(f"{tmp_path}/set.txt")
    else:
        assert [(item.id, item.text) for item in EvaluationSet(f"{tmp_path}/set.txt")] == expected


@given(
    st.text("你好世界 ab'，。", min_size=1),
    st.text("你好世界 ab'，。"),
    st.sampled_from(["zh", "en"]),
)
def test_error_counts_equal_jiwers(text, transcript, language):
    reference, heard = units("好" + text, language), units(transcript, language)
    theirs = jiwer.process_words(" ".join(reference), " ".join(heard))
    assert count_edits(reference, heard) == (
        theirs.substitutions,
        theirs.deletions,
        theirs.insertions,
    )
    steps = list(align(reference, heard))
    assert [list(filter(None, side)) for side in zip(*steps, strict=True)] == [reference, heard]
    assert sum(a != b for a, b in steps) == sum(count_edits(reference, heard))


def test_figures_of_given_transcripts(tmp_path):
    pairs = [
        ("他买了ＧＰＵ。", "他買了 gpu"),  # alike once normalised, but not by Seed-TTS-eval's rules
        ("你好世界", "你号世界啊啊"),
        ("It's a fine day.", "it’s fine day"),
        ("没有声音", None),
        ("……", "好"),
    ]
    write_json_lines(tmp_path / "set.jsonl", [{"text": a, "transcript": b} for a, b in pairs])
    summary, rows = evaluate(tmp_path / "set.jsonl", tmp_path / "out")
    assert [row["status"] for row in rows] == ["ok"] * 3 + ["no_audio", "bad_text"]
    assert summary["counts"] == {"units": 16, "substitutions": 1, "deletions": 5, "insertions": 2}
    assert (summary["texts"], summary["no_audio"], summary["unscored"]) == (4, 1, 1)
    assert summary["figures"]["error_rate"]["value"] == 8 / 16  # GPU is one word.
    assert summary["figures"]["written_error_rate"]["value"] == 8 / 18
    assert summary["figures"]["seed_tts_error_rate"]["value"] == (3 / 6 + 3 / 4 + 2 / 4 + 1) / 4
    assert all(
        f["interval"][0] <= f["value"] <= f["interval"][1] for f in summary["figures"].values()
    )
    errs = (tmp_path / "out/errs-transcripts.txt").read_text()
    assert errs.startswith(
        "%WER = 44.44\nErrors: 2 insertions, 5 deletions, 1 substitutions, over 18"
    )
    assert "\n2:\t你 (好->号) 世 界 (*->啊 啊)\n" in errs
    assert "\n4:\tref=没有声音\n4:\thyp=\n" in (tmp_path / "out/recogs-transcripts.txt").read_text()


def simulated(rng, lengths, hardness):
    """Errors are rare, harder texts have more, and now and then an utterance collapses."""
    return rng.binomial(lengths, np.where(rng.random(len(lengths)) < 0.02, 0.3, hardness))


@pytest.mark.parametrize("eased", [None, 0.8, 1.0], ids=["alone", "better", "equal"])
def test_the_interval_covers_the_truth_95_times_in_100(eased, monkeypatch):
    monkeypatch.setattr(intervals, "MOST_RESAMPLES", 1000)
    interval = intervals.change_interval if eased else intervals.ratio_interval
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        lengths, hardness = rng.integers(10, 40, 300), rng.gamma(1, 0.015, 300)
        errors, truth = simulated(rng, lengths, hardness), 0.02 * 0.3 + 0.98 * 0.015
        if eased:
            errors = simulated(rng, lengths, eased * hardness) - errors
            truth = (eased - 1) * 0.98 * 0.015
        low, high = interval(errors, lengths)
        covered.append(low <= truth <= high)
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.mark.parametrize("changes", [[0], [3], [0, 0], [1, 0], [0] * 99 + [1], [0.1] * 7])
def test_an_interval_of_next_to_nothing_is_finite_and_holds_the_value(changes):
    for interval in (intervals.ratio_interval, intervals.change_interval):
        low, high = interval(np.array(changes, float), np.ones(len(changes)))
        assert -10 < low - 1e-9 <= np.mean(changes) <= high + 1e-9 < 10


@pytest.mark.parametrize("texts", [200, 100_000])
def test_a_lone_error_has_the_same_skewed_interval_in_a_set_of_any_size(texts):
    rewards = np.full(texts, 0.9)  # whose sums depend on the order of adding
    rewards[7] = 0.4
    interval = intervals.ratio_interval(rewards, np.ones(texts))
    most, fewest = ((0.9 - end) * texts / 0.5 for end in interval)
    assert fewest == pytest.approx(0, abs=1e-3)
    assert 4.5 < most < 6.5  # Poisson's exact limit is 5.6; plain percentiles give 3.
    assert intervals.ratio_interval(rewards, np.ones(texts)) == interval


def evaluation_of(name, transcripts, text="你好世界"):
    score = {"status": "ok", "reward": 1, "error_rate": 0}
    rows = [
        measured(str(n), 0, text, Score(transcript=t, **score)) for n, t in enumerate(transcripts)
    ]
    return Evaluation(name, lambda: rows, lambda _: None)


@pytest.mark.parametrize(
    ("wrong", "outcome", "words"),
    [(12, "better", "new is better"), (5, "no clear difference", "Too few texts differ")],
)
def test_a_verdict_needs_enough_texts_that_differ(wrong, outcome, words):
    old = evaluation_of("old", ["你好"] * wrong + ["你好世界"] * 3)
    new = evaluation_of("new", ["你好世界"] * 20)
    comparison = PairedComparison(old, new, "error_rate")
    assert (comparison.outcome, words in comparison.verdict) == (outcome, True)
    assert f"{17 - wrong} texts that only" in on_shared_texts([old, new])[0].warnings[0]
    assert PairedComparison(new, old, "error_rate").outcome == outcome.replace("better", "worse")
    with pytest.raises(InputError, match="different texts"):
        PairedComparison(old, evaluation_of("other", ["早"], "早"), "error_rate").summary()


def test_a_model_under_another_seed_is_no_different_and_a_damaged_one_is_worse(tmp_path, capsys):
    flags = ["--model=mini", "--limit=30"]
    summary, rows = evaluate("mini:held_out", tmp_path / "a", *flags)
    _, again = evaluate("mini:held_out", tmp_path / "b", *flags, "--seed=1")
    evaluate("mini:held_out", tmp_path / "c", *flags, "--max-tokens=20")
    assert [row["duration"] for row in rows] != [row["duration"] for row in again]
    assert summary["figures"]["pinyin_error_rate"]["value"] < 0.15
    assert "gives the training reward" in summary["warnings"][0]
    main(["compare", *(str(tmp_path / name) for name in "abc"), f"--output={tmp_path}/all"])
    same, cut = json.loads((tmp_path / "all/summary.json").read_text())["comparisons"]
    assert (same["outcome"], cut["outcome"]) == ("no clear difference", "worse")
    assert cut["differences"]["truncated"]["difference"] == 1
    assert "There is no clear difference between a and b." in capsys.readouterr().out

    _, stored = evaluate("mini:held_out", tmp_path / "d", *flags, f"--audio={tmp_path}/a")
    assert [row["transcript"] for row in stored] == [row["transcript"] for row in rows]
    with pytest.raises(SystemExit, match="other texts, speech or settings"):
        evaluate("mini:held_out", tmp_path / "a", *flags, "--seed=1")


def test_no_id_writes_outside_and_a_stopped_evaluation_carries_on(clips, tmp_path, monkeypatch):
    ids = ["../x", "/tmp/x", "..", "a\\b", "x" * 300, "好"]
    rows = [{"id": name, "text": "你好吗？", "prompt_audio": "clips/c1.flac"} for name in ids]
    write_json_lines(tmp_path / "set.jsonl", [*rows, {"text": "好", "prompt_audio": "absent.wav"}])
    flags, before = ["--model=mini", "--samples=2"], set(tmp_path.rglob("*"))
    summary, whole = evaluate(tmp_path / "set.jsonl", tmp_path / "out", *flags)
    assert all(path.is_relative_to(tmp_path / "out") for path in set(tmp_path.rglob("*")) - before)
    assert len(list((tmp_path / "out/wavs").rglob("*.wav"))) == summary["utterances"] == 12
    assert summary["unscored"] == 2
    assert summary["figures"]["similarity"]["value"] > 0.9

    calls = stopping_at_the_second_call(monkeypatch)
    monkeypatch.setattr("training.evaluation.sources.policy.POLICY_BATCH_SIZE", 5)
    with pytest.raises(SystemExit, match="130"):
        evaluate(tmp_path / "set.jsonl", tmp_path / "stopped", *flags)
    _, resumed = evaluate(tmp_path / "set.jsonl", tmp_path / "stopped", *flags)
    assert calls == [5, 5, 5, 2]
    assert [(r["id"], r["transcript"], r["audio"]) for r in resumed] == [
        (r["id"], r["transcript"], r["audio"]) for r in whole
    ]


def test_speech_is_judged_as_its_files_are_and_a_prompt_is_read_once(clips, tmp_path, monkeypatch):
    """The first text has two sentences, which are decoded last to first."""
    texts = [TRAIN + "对了，你的地址是什么？", "再见。", "谢谢你。", "走吧。", "太好了。"]
    prompts = ["a1", "b1", "absent", "c1", "a2"]
    rows = zip("vwxyz", texts, (f"clips/{name}.flac" for name in prompts), strict=True)
    source = tmp_path / "set.jsonl"
    write_json_lines(source, ({"id": a, "text": b, "prompt_audio": c} for a, b, c in rows))
    read, plain = [], Example.read_prompt
    monkeypatch.setattr(Example, "read_prompt", lambda item: read.append(item.id) or plain(item))
    monkeypatch.setattr("training.evaluation.sources.policy.POLICY_BATCH_SIZE", 2)
    monkeypatch.setattr(
        DecoderRunner, "batches", lambda _, costs: [[n] for n in range(len(costs))][::-1]
    )
    _, spoken = evaluate(source, tmp_path / "out", "--model=mini")
    assert sorted(read) == list("vwxyz")
    assert spoken.pop(2)["status"] == "error"
    assert spoken[0]["pinyin_error_rate"] < 0.3

    flags = [f"--audio={tmp_path}/out/wavs", "--asr=mini", "--speaker-model=mini"]
    _, stored = evaluate(source, tmp_path / "again", *flags)
    del stored[2]
    for figure in ("transcript", "duration", "pitch_range", "similarity"):
        assert [row[figure] for row in spoken] == pytest.approx([row[figure] for row in stored])


def test_score_carries_on_too_unless_its_input_has_changed(tmp_path, monkeypatch):
    rows = [{"id": n, "text": "你好", "transcript": "你好"[: n % 3]} for n in range(7)]
    write_json_lines(tmp_path / "in.jsonl", rows)
    command = ["score", f"{tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl"]
    calls = stopping_at_the_second_call(monkeypatch)
    monkeypatch.setattr(score_command, "ROWS_A_CALL", 3)
    with pytest.raises(SystemExit, match="130"):
        reward_server(command)
    (partial,) = tmp_path.glob("*.partial")
    with partial.open("a") as torn:
        torn.write('{"id": 3, "te')
    reward_server([*command, "--reward=glm-tts"])
    reward_server(command)
    assert calls == [3, 3, 3, 3, 1, 3, 1]
    assert [row["id"] for row in written_rows(tmp_path / "out.jsonl")] == list(range(7))
    first, second = (Journal(tmp_path / "x", lambda _: Fingerprint({"a": 1})) for _ in range(2))
    with first, pytest.raises(InputError, match="Another command"):
        second.__enter__()


@given(st.text(min_size=1), st.text(min_size=1))
def test_different_ids_get_different_plain_file_names(one, other):
    names = [Example("", name).file_name for name in (one, other)]
    assert (names[0] == names[1]) == (one == other)
    assert not set(names[0]) & set("/\\\0")
    assert not names[0].startswith(".")


def test_a_folder_of_audio_and_a_manifest(clips, tmp_path):
    (clips / "b1.flac").write_bytes(b"damaged")
    (tmp_path / "set.lst").write_text(f"c1|{TRAIN}|clips/a1.flac\nb1|你好\ngone|你好\nlost|你好\n")
    flags = ["--asr=mini", "--speaker-model=mini"]
    summary, rows = evaluate(tmp_path / "set.lst", tmp_path / "folder", f"--audio={clips}", *flags)
    assert [(row["status"], row.get("pinyin_error_rate")) for row in rows] == [
        *[("ok", 0), ("error", None), ("no_audio", 1), ("no_audio", 1)]
    ]
    assert rows[0]["similarity"] < 0.9  # its prompt is in another voice
    assert summary["warnings"] == []

    outputs = [
        {"request_id": f"{n}_5f", "output_path": f"elsewhere/{name}.flac"}
        for n, name in ((1, "a1"), (0, "c1"))
    ]
    write_json(clips / "manifest.json", {"prompt_text": "not what is spoken", "outputs": outputs})
    for texts, errors in (
        (f"{TRAIN}\n对了，你的地址是什么？", [False, False]),
        (TRAIN, [True, False]),
    ):
        (tmp_path / "set.txt").write_text(texts)
        output = tmp_path / f"listed-{len(texts)}"
        _, rows = evaluate(tmp_path / "set.txt", output, f"--audio={clips}/manifest.json", *flags)
        assert [row["pinyin_error_rate"] > 0.5 for row in rows] == errors
    with pytest.raises(SystemExit, match="no audio for any id"):
        evaluate(tmp_path / "set.txt", tmp_path / "none", f"--audio={clips}", *flags)


def test_a_baseline_of_another_family_gets_no_similarity_from_the_wrong_network(small, tmp_path):
    flags = "--model=mini", f"--baseline={small('spark')}", "--limit=2", "--max-tokens=60"
    summary, _ = evaluate("mini:held_out", tmp_path, *flags, f"--prompts={MINI / 'voices'}")
    assert "similarity" in summary["figures"]
    assert summary["others"][0]["no_audio"] < 2
    assert "similarity" not in summary["others"][0]["figures"]
