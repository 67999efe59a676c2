"""Every output of every command: what is not ours, and what is an input, stay untouched."""

import argparse
import json
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import soundfile
from paths import DATA
from pyarrow import parquet

from reward_server.audio import write_wav
from reward_server.commands import main as reward_server
from reward_server.console.parser import command_parser
from reward_server.settings import MINI
from training.commands import main as speech_grpo

PROGRAMS = {"reward-server": reward_server, "speech-grpo": speech_grpo}
TEXT = "他以为自己很了不起。"
ON_MINI = "--model=mini --device=cpu"
FOLDER = ""
IS_AN_INPUT = "is an input of this command"


class Output(NamedTuple):
    line: str  # a command that would work, but for this flag
    flag: str
    suffix: str  # of the file, or FOLDER
    inputs: tuple[str, ...]


SCORER = f"{ON_MINI} --prompts=voices/list.jsonl --reward=reward/mine.toml"
SCORER_INPUTS = ("voices/list.jsonl", "clips/me.wav", "reward/mine.toml")
SHORT_RUN = "--set=grpo.steps=1 --set=reward.mode=in-process --set=data.held_out="
OUTPUTS = {
    "score": Output(
        f"reward-server score rows/in.jsonl {SCORER}",
        "--output",
        ".jsonl",
        ("rows/in.jsonl", "heard/said.wav", *SCORER_INPUTS),
    ),
    "voices": Output(
        "reward-server voices --model=mini --prompts=voices/list.jsonl",
        "--output",
        ".safetensors",
        ("voices/list.jsonl", "clips/me.wav"),
    ),
    "reward bench": Output(
        f"reward-server bench {ON_MINI} --workload=work/step.jsonl --reward=reward/mine.toml",
        "--output",
        ".json",
        ("work/step.jsonl", "reward/mine.toml"),
    ),
    "soak": Output(
        f"reward-server soak {SCORER} --rollouts=4 --minutes=1", "--output", ".json", SCORER_INPUTS
    ),
    "tune": Output(f"reward-server tune {SCORER}", "--output", ".toml", SCORER_INPUTS),
    "train": Output(
        f"speech-grpo train recipe/mine.toml {SHORT_RUN} --set=data.train=texts/texts.txt "
        "--set=reward.prompts=voices/list.jsonl --set=reward.reward=reward/mine.toml",
        "--output",
        FOLDER,
        ("recipe/mine.toml", "texts/texts.txt", *SCORER_INPUTS),
    ),
    "finetune": Output(
        "speech-grpo finetune recipe/mine.toml --set=data.train=voices/list.jsonl "
        "--set=reward.reward=reward/mine.toml",
        "--output",
        FOLDER,
        ("recipe/mine.toml", "voices/list.jsonl", "reward/mine.toml"),
    ),
    "evaluate": Output(
        f"speech-grpo evaluate set/meta.lst {ON_MINI} --reward=reward/mine.toml",
        "--output",
        FOLDER,
        ("set/meta.lst", "clips/me.wav", "reward/mine.toml"),
    ),
    "compare": Output(
        "speech-grpo compare evaluation second", "--output", FOLDER, ("evaluation", "second")
    ),
    "report": Output("speech-grpo report run", "--output", ".html", ("run/run.json",)),
    "mine": Output(
        f"speech-grpo mine texts/texts.txt {SCORER}",
        "--output",
        ".jsonl",
        ("texts/texts.txt", *SCORER_INPUTS),
    ),
    "pairs": Output(
        f"speech-grpo pairs texts/texts.txt {SCORER}",
        "--output",
        ".jsonl",
        ("texts/texts.txt", *SCORER_INPUTS),
    ),
    "speak a text": Output(
        f"speech-grpo speak {TEXT} {ON_MINI} --prompt-audio=clips/me.wav",
        "--output",
        ".wav",
        ("clips/me.wav",),
    ),
    "speak in listed voices": Output(
        f"speech-grpo speak {TEXT} {SCORER} --score", "--output", ".wav", SCORER_INPUTS
    ),
    "speak a set": Output(
        f"speech-grpo speak set/meta.lst {ON_MINI}",
        "--output",
        FOLDER,
        ("set/meta.lst", "clips/me.wav"),
    ),
    "speak's manifest": Output(
        f"speech-grpo speak set/meta.lst {ON_MINI} --output=spoken",
        "--manifest",
        ".json",
        ("set/meta.lst", "clips/me.wav"),
    ),
    "prepare": Output(
        "speech-grpo prepare texts/texts.txt --test=set/meta.lst",
        "--output",
        FOLDER,
        ("texts/texts.txt", "set/meta.lst"),
    ),
    "import": Output("speech-grpo import tiny", "--output", FOLDER, ("tiny",)),
    "export": Output("speech-grpo export run --model=tiny", "--output", FOLDER, ("run", "tiny")),
    "speech bench": Output(
        f"speech-grpo bench {ON_MINI} --rollouts=1 --tokens=2", "--output", ".json", ()
    ),
}
WITHOUT_OUTPUT = {"reward-server serve", "reward-server check", "speech-grpo check"}
WITHOUT_OUTPUT.add("speech-grpo serve")
# Every other flag that takes a path, or is named like an output, must be in OUTPUTS.
INPUT_FLAGS = {"--rollouts", "--workload", "--pairs", "--prompt-audio", "--audio"}

TEMPTING = json.dumps({"format_version": 1, "name": "theirs", "status": "ok", "reward": 1}) + "\n"
TEMPTING_NAMES = (
    *("run.json", "evaluation.json", "summary.json", "config.json", "manifest.json"),
    *("report.html", "utterances.jsonl", "metrics.jsonl", "train.parquet", "dropped.jsonl"),
    *("1.wav", "audio/1.wav", "held_out/before.jsonl", "wavs/1.wav", ".staging/notes.txt"),
)


def run(line):
    program, *words = line.split()
    PROGRAMS[program].main(words)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8")


def everything():
    """The content of every file, the target of every link, and the name of every folder."""
    found = {}
    for parent, folders, files in os.walk("."):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink():
                found[path] = path.readlink()
            else:
                found[path] = path.read_bytes() if path.is_file() else None
    return found


def assert_refused(output, name, message):
    before = everything()
    with pytest.raises(SystemExit, match=message):
        run(f"{output.line} {output.flag}={name}")
    assert everything() == before


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The inputs of all the commands. Each is in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(DATA / "formats/version-1.tar.xz", filter="data")
    shutil.copytree("evaluation", "second")
    for name in ("clips/me.wav", "heard/said.wav"):
        Path(name).parent.mkdir()
        soundfile.write(name, *soundfile.read(MINI / "voices/c1.flac"))
    write("rows/in.jsonl", json.dumps({"text": TEXT, "audio": "../heard/said.wav"}))
    write("voices/list.jsonl", json.dumps({"audio": "../clips/me.wav", "text": TEXT}))
    write("reward/mine.toml", 'base = "default"')
    write("recipe/mine.toml", 'base = "mini"')
    write("work/step.jsonl", '{"prompt_tokens": 5, "rollout_tokens": [9]}')
    write("texts/texts.txt", "\n".join(f"这是第{number}句。" for number in range(40)))
    write("set/meta.lst", f"1|{TEXT}|../clips/me.wav")


def test_every_command_and_output_flag_is_covered():
    commands, output_flags = set(), set()
    for program, module in PROGRAMS.items():
        parser = command_parser(program, "", module.COMMANDS)
        (subparsers,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
        for name, subparser in subparsers.choices.items():
            commands.add(f"{program} {name}")
            for flag, action in subparser._option_string_actions.items():
                named_so = re.search(r"\b(out|output|manifest|save|log|dir|report)\b", flag)
                if (action.type is Path or named_so) and flag not in INPUT_FLAGS:
                    output_flags.add((f"{program} {name}", flag))
    covered = {(" ".join(output.line.split()[:2]), output.flag) for output in OUTPUTS.values()}
    assert output_flags == covered
    assert commands == {command for command, _ in covered} | WITHOUT_OUTPUT


@pytest.mark.parametrize("name", OUTPUTS)
def test_what_is_not_ours_is_refused_and_untouched(desk, name):
    output = OUTPUTS[name]
    if output.suffix != FOLDER:
        write(f"theirs{output.suffix}", TEMPTING)
        assert_refused(output, f"theirs{output.suffix}", "Delete it, or choose another name")
        Path(f"link{output.suffix}").symlink_to(f"theirs{output.suffix}")
        assert_refused(output, f"link{output.suffix}", "Delete it, or choose another name")
        write(f"folder{output.suffix}/notes.txt", TEMPTING)
        assert_refused(output, f"folder{output.suffix}", "is a folder|name a JSON Lines file")
        return

    for tempting in TEMPTING_NAMES:
        write(f"project/{tempting}", TEMPTING)
    assert_refused(output, "project", "already holds files")
    assert_refused(output, "project/run.json", "is a file")
    for marker in ("run.json", "evaluation.json", "summary.json", "1.wav"):
        for tempting in (marker, "audio/1.wav", "held_out/before.jsonl"):
            write(f"with-{marker}-alone/{tempting}", TEMPTING)
        assert_refused(output, f"with-{marker}-alone", "already holds files")


@pytest.mark.parametrize("name", [name for name in OUTPUTS if OUTPUTS[name].inputs])
def test_an_input_given_as_output_is_refused_and_untouched(desk, name):
    output = OUTPUTS[name]
    for number, given in enumerate(map(Path, output.inputs)):
        target = given.parent if output.suffix == FOLDER and given.is_file() else given
        soft, hard = (Path(f"{kind}-{number}{output.suffix}") for kind in ("soft", "hard"))
        soft.symlink_to(target)
        names = [soft]
        if given.is_file() and output.suffix == FOLDER:
            hard.mkdir()
            os.link(given, hard / given.name)
            names.append(hard)
        elif given.is_file():
            os.link(given, hard)
            names.append(hard)
        if target.suffix == output.suffix:
            names += [target, f"missing/../{target}"]
        for other_name in names:
            # A folder may be refused as foreign before its lists are read.
            assert_refused(output, other_name, f"{IS_AN_INPUT}|already holds files")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("reward-server score scores.jsonl --model=mini", "scores.jsonl"),
        ("reward-server voices --model=mini --prompts=bank.safetensors", "bank.safetensors"),
        (f"speech-grpo speak 你好 {ON_MINI} --prompt-audio=spoken/1.wav", "spoken/1.wav"),
        (f"speech-grpo speak 你好 {ON_MINI} --prompts=spoken", "spoken/1.wav"),
        (f"speech-grpo speak spoken.lst {ON_MINI}", "spoken"),
        (f"speech-grpo evaluate evaluation.lst {ON_MINI}", "evaluation"),
        (f"speech-grpo train mini {SHORT_RUN} --set=reward.prompts=run/audio", "run"),
        ("speech-grpo prepare data/train.parquet", "data"),
    ],
)
def test_an_input_is_refused_even_where_we_wrote_it(desk, line, name):
    run("speech-grpo prepare texts/texts.txt --output=data")
    for clip in ("spoken/1.wav", "evaluation/wavs/1.wav", "run/audio/before/0.wav"):
        write_wav(Path(clip), *soundfile.read("clips/me.wav"))
        write(f"{Path(clip).parts[0]}.lst", f"1|{TEXT}|{clip}")
    link = Path("link").with_suffix(Path(name).suffix)
    link.symlink_to(name)
    for output in (name, link):
        assert_refused(Output(line, "--output", link.suffix, ()), output, IS_AN_INPUT)


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("reward-server voices --model=mini --voices=1 --output=bank.safetensors", "."),
        ("reward-server bench --text --groups=1 --output=text.json", "."),
        (f"speech-grpo speak 你好 {ON_MINI} --output=a.wav --manifest=manifest.json", "."),
        (f"speech-grpo speak set/meta.lst {ON_MINI} --output=out --manifest=out/m.json", "out"),
        ("speech-grpo prepare texts/texts.txt --output=out", "out"),
    ],
    ids=["voices", "bench", "speak a text", "speak a set", "prepare"],
)
def test_a_command_can_be_run_again_and_keeps_the_users_notes(desk, line, folder):
    """The first run also replaces the stored fixtures of a bank and a manifest."""
    run(line)
    write(f"{folder}/notes.txt", "mine")
    before = everything()
    run(line)
    assert everything().keys() == before.keys()
    assert Path(folder, "notes.txt").read_text() == "mine"


def test_a_users_file_under_one_of_our_names_is_not_replaced(desk):
    prepare = OUTPUTS["prepare"]
    run(f"{prepare.line} --output=data")
    table = parquet.read_table("data/test.parquet")
    parquet.write_table(table.replace_schema_metadata(), "data/test.parquet")
    assert_refused(prepare, "data", "already holds files")

    Path("spoken").mkdir()
    shutil.copy("manifest.json", "spoken")
    shutil.copy("heard/said.wav", "spoken/1.wav")
    assert_refused(OUTPUTS["speak a set"], "spoken", r"1\.wav already exists")


def test_weights_are_never_replaced_even_if_we_wrote_them(desk):
    assert_refused(OUTPUTS["import"], "run/policy", "already holds files")
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    run("speech-grpo import tiny --output=link")
    assert {path.name for path in Path("empty").iterdir()} == set(os.listdir("tiny"))
