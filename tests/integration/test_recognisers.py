"""Recognisers of the user's own, several at once, and one for the languages that ours lacks."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from fake_hub import MODEL, FakeHub
from paths import ROOT
from reference import unavailable
from tiny_recognisers import tiny_mms, tiny_recogniser

from reward_server import InputError, RewardClient, Rollout, Scorer
from reward_server.asr import lineup, recognisers_within
from reward_server.asr.catalog import StoredRecogniser
from reward_server.audio.io import read_speech
from reward_server.commands.main import main
from reward_server.files import write_json_lines
from reward_server.files.digests import value_digest
from reward_server.serving.launch import running_server
from reward_server.serving.workers.pool import WorkerPool
from reward_server.serving.workers.worker import WorkerOptions, local_workers
from reward_server.settings import MINI, Settings

CLIP, TEXT = MINI / "voices/c1.flac", "今天早上火车来迟了。"
SPEECH = read_speech(CLIP)
WAV2VEC2 = "facebook/wav2vec2-base-960h"
SOURCE = """
class Mine:
    languages = {"zh-CN"}

    def __init__(self, device):
        pass

    def __call__(self, clips, languages):
        import mine_helper

        return [mine_helper.heard() for _ in clips]
"""


class Fixed:
    """It hears the same in every clip, but for what `odd` makes of one of a second or less."""

    def __init__(self, heard=TEXT, languages=None, odd=None):
        self.heard, self.languages, self.odd, self.told = heard, languages, odd, []

    def __call__(self, clips, languages):
        self.told += languages
        for clip in clips:
            clip.zero_()  # Its copies are its own.
        return [self.odd() if len(clip) <= 16000 else self.heard for clip in clips]


def row(text=TEXT, audio=SPEECH, **more):
    return Rollout(text, audio=audio, sample_rate=16000, **more)


def scorer_with(asr, **options):
    return Scorer("mini", asr=asr, device="cpu", hub="huggingface", **options)


def write_mine(folder, heard=TEXT):
    (folder / "mine.py").write_text(SOURCE)
    (folder / "mine_helper.py").write_text(f"def heard():\n    return {heard!a}\n")
    return f"{folder}/mine.py:Mine"


def test_the_manuals_recogniser_hears_what_the_built_in_one_does(tmp_path):
    page = (ROOT / "docs/extending.md").read_text("utf-8").partition("## Add a recogniser")[2]
    (tmp_path / "ears.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    built_in = scorer_with(WAV2VEC2)
    try:
        (transcript,) = built_in.transcribe([SPEECH], sample_rate=16000)
    except InputError as error:
        unavailable(f"wav2vec2 could not be downloaded: {error}")
    rows = [row(transcript, language="en"), row(TEXT)]
    (ours, _), (own, mandarin) = (
        built_in.score(rows),
        scorer_with(f"{tmp_path}/ears.py:Ears").score(rows),
    )
    assert (own.transcript, own.error_rate) == (transcript, 0)
    times = [[unit["time"] for unit in score.timed_units] for score in (ours, own)]
    assert times[0] == pytest.approx(times[1], abs=0.04)
    assert "does not know the language zh" in mandarin.message


def test_an_object_hears_tokens_and_audio_and_gives_its_times(readings):
    words = [(letter, 0.2 * n, 0.2 * n + 0.2) for n, letter in enumerate(TEXT[:-1])]
    mine = Fixed((TEXT, words), {"zh", "en"})
    scores = scorer_with(mine).score([row(), readings[0]])
    assert [score.transcript for score in scores] == [TEXT, TEXT]
    assert (scores[0].error_rate, scores[0].recognisers, mine.told) == (0, None, ["zh", "zh"])
    assert scores[0].timed_units[3]["time"] == pytest.approx(0.7)
    assert scores[0].trailing_silence < 0.5


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (lambda: None, "gave None"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(1), "SystemExit"),
        (lambda: b"bytes", "should give a text"),
        (lambda: {"text": TEXT}, "should give a text"),
        (lambda: ("今天", "早上"), "should give a text"),
        (lambda: "\ud800", "not valid Unicode"),
        (lambda: (TEXT, []), "list of words is empty"),
        (lambda: (TEXT, [("今", 0.1)]), "is not (word, start, end)"),
        (lambda: (TEXT, [(1, 0.1, 0.2)]), "is not (word, start, end)"),
        (lambda: (TEXT, [("今", 0.1, None)]), "is not (word, start, end)"),
        (lambda: (TEXT, [("今", 0.1, float("nan"))]), "seconds within the clip"),
        (lambda: (TEXT, [("今", 100, 300)]), "seconds within the clip"),
        (lambda: (TEXT, [("今", 0.3, 0.2)]), "seconds within the clip"),
        (lambda: (TEXT, [("今", 0.3, 0.4), ("天", 0.1, 0.2)]), "starts before"),
    ],
)
def test_a_bad_result_fails_its_row_alone_even_beside_a_sound_recogniser(odd, message):
    scorer = scorer_with([Fixed(odd=lambda: TEXT), Fixed(odd=odd)])
    first, bad, last = scorer.score([row(), row(audio=SPEECH[:16000]), row()])
    assert (first.error_rate, last.error_rate) == (0, 0)
    assert (bad.status, bad.reward, bad.cause) == ("error", None, "scorer")
    assert message in bad.message


@pytest.mark.parametrize("results", [[], [TEXT, TEXT], "好", None])
def test_a_wrong_count_of_results_is_no_reward(results):
    class Miscounting(Fixed):
        def __call__(self, clips, languages):
            return results

    (score,) = scorer_with(Miscounting()).score([row()])
    assert (score.reward, "Miscounting failed" in score.message) == (None, True)


@pytest.mark.parametrize(
    ("asr", "source", "message"),
    [
        ("none.py:Mine", "", "there is no file none.py"),
        ("mine.py", "", "Name the class"),
        ("mine.py:Other", SOURCE, "has no class Other"),
        ("no.such.module:Mine", "", "cannot load no.such.module"),
        ("mine.py:Mine", "def (", "SyntaxError"),
        ("mine.py:Mine", SOURCE.replace(", device", ""), "made as Class"),
        ("mine.py:Mine", SOURCE.replace(", languages", ""), "must have a method __call__"),
        ("mine.py:Mine", SOURCE.replace('{"zh-CN"}', '"zh"'), "must have `languages`"),
        ("mine.py:Mine", SOURCE.replace("languages =", "files = ['gone']; languages ="), "gone"),
        ("mini,mini", "", "twice"),
        ("mini,", "", "empty name"),
    ],
)
def test_a_recogniser_that_cannot_be_made_is_refused(asr, source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        scorer_with(asr).score([row()])


def test_its_source_its_modules_and_its_files_join_the_fingerprint(tmp_path, monkeypatch):
    def part(asr):
        return scorer_with(asr).fingerprint(["recogniser"])

    name = write_mine(tmp_path)
    first = part(name)
    assert first.changes(part(write_mine(tmp_path, "别的"))).endswith("mine_helper has changed")
    (tmp_path / "weights").write_text("1")
    (tmp_path / "mine.py").write_text(SOURCE + "    files = ['weights']\n")
    second = part(name)
    assert "its file has changed" in first.changes(second)
    (tmp_path / "weights").write_text("2")
    assert "entry 1 of its files has changed" in second.changes(part(name))
    assert "attribute heard" in part(Fixed("一")).changes(part(Fixed("二")))
    monkeypatch.syspath_prepend(tmp_path)
    assert scorer_with("mine:Mine").score([row()])[0].transcript == "别的"
    assert recognisers_within(tmp_path, "mini, mine.py:Mine,a.b:C") == f"mini,{name},a.b:C"


def test_a_recogniser_and_a_term_each_keep_their_own_modules(tmp_path):
    counting = "import itertools\ncalls = itertools.count(1)\ndef heard():\n    return {}\n"
    for name in ("ears", "term"):
        (tmp_path / name).mkdir()
    asr = write_mine(tmp_path / "ears")
    (tmp_path / "ears/mine_helper.py").write_text(counting.format("'a' * next(calls)"))
    (tmp_path / "term/mine_helper.py").write_text(counting.format("1 / next(calls)"))
    term = tmp_path / "term/term.py"
    term.write_text("def term(**_):\n    import mine_helper\n    return mine_helper.heard()")
    scorer = scorer_with(asr, reward={"custom": {"own": {"function": f"{term}:term", "weight": 1}}})
    scores = [scorer.score([row()])[0] for _ in range(2)]
    assert [(score.transcript, score.terms["own"]) for score in scores] == [("a", 1), ("aa", 0.5)]


def test_several_give_the_lowest_score_with_one_set_of_times(scorer, readings):
    wrong = "今天早上汽车来了"
    (by_mini,), (by_wrong,) = scorer.score([row()]), scorer_with(Fixed(wrong)).score([row()])
    both = scorer_with(["mini", Fixed(wrong)])
    (score,) = both.score([row()])
    assert replace(score, recognisers=None, timed_units=None) == by_wrong
    assert score.timed_units == by_mini.timed_units
    assert score.recognisers == {
        "mini": {"transcript": by_mini.transcript, "reward": by_mini.reward},
        "Fixed": {"transcript": wrong, "reward": by_wrong.reward},
    }
    assert both.transcribe([SPEECH], sample_rate=16000) == [by_mini.transcript]

    # One that is pleased whatever it hears gains the policy nothing.
    cut = replace(readings[0], tokens=readings[0].tokens[:-20])
    (gamed,) = scorer_with([Fixed(cut.text, odd=lambda: cut.text), "mini"]).score([cut])
    assert gamed.reward == scorer.score([cut])[0].reward < gamed.recognisers["Fixed"]["reward"]


def test_of_several_a_row_is_heard_by_those_that_know_its_language(caplog):
    english = Fixed("a cat sat on the mat", {"en"})
    scorer = scorer_with([english, "mini"], reward="likelihood")
    mandarin, german = scorer.score([row(), row("Die Katze.", language="de")])
    assert (list(mandarin.recognisers), english.told) == (["mini"], [])
    assert "The language zh is heard by mini alone" in caplog.text
    assert "does not know the language de" in german.message
    (shared,) = scorer_with([Fixed("今天早上"), "mini"], reward="likelihood").score([row()])
    assert shared.transcript == "今天早上"
    assert shared.terms["likelihood"] == mandarin.terms["likelihood"]
    assert shared.terms["accuracy"] < mandarin.terms["accuracy"]
    with pytest.raises(InputError, match="likelihood term needs SenseVoice"):
        scorer_with(english, reward="likelihood").warm_up(decoder=False)


def test_audio_with_its_own_transcript_gets_the_guards_and_loads_no_recogniser():
    scorer = Scorer(device="cpu", asr="no-such/recogniser")
    padded = np.concatenate([SPEECH, np.zeros(48000, np.float32)])
    rows = [row(audio=a, transcript=TEXT) for a in (SPEECH, padded, 0 * SPEECH)]
    scores = scorer.score([*rows, row(transcript="")])
    assert (scores[0].reward, scores[0].transcript) == (1, TEXT)
    assert "trailing_silence" in scores[1].penalties
    assert [score.reward for score in scores[2:]] == [0, 0]
    assert "recogniser" not in scorer.fingerprint(()).parts
    with pytest.raises(InputError, match="or audio with its transcript"):
        Rollout(TEXT, [1], transcript=TEXT)


def test_a_score_file_keeps_own_transcripts_apart_from_earlier_results(tmp_path):
    def score(name, output, *flags):
        words = ["score", f"{tmp_path}/{name}", f"--output={tmp_path}/{output}", "--model=mini"]
        main([*words, *flags])
        lines = (tmp_path / output).read_text("utf-8").splitlines()
        return [json.loads(line)["transcript"] for line in lines]

    rows = [{"text": TEXT, "audio": str(CLIP)} | more for more in ({"transcript": "今天"}, {})]
    write_json_lines(tmp_path / "rows.jsonl", rows)
    asr = write_mine(tmp_path, "早上")
    assert score("rows.jsonl", "first.jsonl", f"--asr={asr}") == ["今天", "早上"]
    own, heard = score("first.jsonl", "second.jsonl")
    assert (own, "火车" in heard) == ("今天", True)
    write_json_lines(tmp_path / "own.jsonl", rows[:1])
    with pytest.raises(SystemExit, match="--asr has no effect"):
        score("own.jsonl", "third.jsonl", "--asr=mini")


def test_a_server_scores_with_several_and_takes_own_transcripts(readings, tmp_path):
    asr = f"mini,{write_mine(tmp_path, '今天早上')}"
    rows = [row(), row(transcript="今天"), row(transcript=""), readings[0], row("The cat sat.")]
    flags = ["--model=mini", "--device=cpu", f"--asr={asr}", "--model-name=reward"]
    with running_server(flags, tmp_path / "server.log") as server:
        client = RewardClient(server.url)
        served, fingerprint = client.score(rows), client.fingerprint()
    scorer = scorer_with(asr)
    assert served == scorer.score(rows)
    assert [score.transcript for score in served[:3]] == ["今天早上", "今天", ""]
    assert fingerprint.parts["recogniser"] == scorer.fingerprint(()).parts["recogniser"]


def test_a_worker_that_loads_a_recogniser_is_neither_hung_nor_leaking(tmp_path):
    asr = write_mine(tmp_path)
    loading = "import time; time.sleep(11); self.weights = bytearray(b'1') * (300 << 20)"
    (tmp_path / "mine.py").write_text(SOURCE.replace("pass", loading))
    options = WorkerOptions()
    (worker,) = local_workers(
        Settings("mini", asr=asr, device="cpu"), ["cpu"], options, verbose=False
    )
    with WorkerPool([worker]) as pool:
        pool.score([row(transcript=TEXT)])  # It loads its libraries at leisure.
        worker._options = WorkerOptions(timeout=5, max_growth_mib=200)
        (score,) = pool.score([row()])
    assert (score.error_rate, worker.replacements) == (0, 0)


def test_with_no_asr_another_recogniser_hears_what_ours_lacks(tmp_path, monkeypatch):
    tiny_recogniser(tmp_path, "wav2vec2")
    (tmp_path / "README.md").write_text("---\nlanguage: [de, zh]\n---")
    monkeypatch.setattr(lineup, "FALLBACK", str(tmp_path))
    rows = [row(), row("Die Katze.", language="de")]
    scorer = Scorer("mini", device="cpu")
    scorer.score(rows[:1])
    before = scorer.fingerprint(())
    assert str(tmp_path) not in scorer.panel.transcribers

    mandarin, refused = scorer.score(rows)
    assert (mandarin.status, refused.reward) == ("ok", None)
    assert "not those that this version was made with" in refused.message
    digest = value_digest(StoredRecogniser(str(tmp_path), "auto").digests())
    monkeypatch.setattr(lineup, "FALLBACK_DIGEST", digest)
    again, german = scorer.score(rows)
    assert (again, list(german.recognisers)) == (mandarin, [str(tmp_path)])
    assert scorer.fingerprint(()) == before
    # SenseVoice itself is neither downloaded nor loaded for such a row.
    assert Scorer(device="cpu", hub="huggingface").score(rows[1:]) == [german]


FETCH = """
import sys
from reward_server import InputError, Rollout, Scorer
for name in sys.argv[2:]:
    try:
        row = Rollout("Die Katze.", audio=sys.argv[1], language="de")
        print(Scorer(asr=name, hub="huggingface", device="cpu").score([row])[0].status)
    except InputError as error:
        print(error)
"""


def test_only_the_files_that_are_loaded_are_downloaded(tmp_path, monkeypatch):
    tiny_mms(tmp_path / "mms", {"eng": "abc", "deu": "äöü"}, shard_size="40KB")
    files = {path.name: path.read_bytes() for path in (tmp_path / "mms").iterdir()}
    unused = {"pytorch_model.bin", "adapter.deu.bin", "onnx/config.json", "model.fp16.safetensors"}
    hub = FakeHub(files | dict.fromkeys(unused, b"unused"))
    other = json.loads(files["config.json"]) | {"architectures": ["Wav2Vec2ForPreTraining"]}
    hub.other_files["someone/untuned"] = files | {"config.json": json.dumps(other).encode()}
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": tmp_path,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    command = [sys.executable, "-c", FETCH, CLIP, MODEL, "someone/untuned"]
    result = subprocess.run(command, capture_output=True, text=True)
    hub.vanish()
    heard, refusal = result.stdout.splitlines() or pytest.fail(result.stderr)
    assert (heard, "writes no transcripts" in refusal) == ("ok", True)
    fetched = {path.split("/", 5)[5] for path in hub.requests if f"{MODEL}/resolve/" in path}
    assert fetched == set(files) - {"adapter.eng.safetensors"}
    assert not [path for path in hub.requests if "untuned" in path and path.endswith("safetensors")]
