"""The manual: its links hold, and its commands, code and TOML work as they are shown."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
from paths import ROOT

from reward_server import Rollout
from reward_server.commands import main as reward_server
from reward_server.console.parser import command_parser
from reward_server.corpora import COLUMN_NAMES, FORMATS
from reward_server.files.atomic import write_json_lines
from reward_server.rewards.config import load_reward
from reward_server.settings import MINI
from training.commands import main as speech_grpo
from training.recipe.schema import Recipe, load_recipe

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("recipes/**/README.md")),
]
PROGRAMS = {"reward-server": reward_server, "speech-grpo": speech_grpo}
# Only parsed here. Tests of their own start servers, and verl makes the folder `merged`. So are the
# recipes' `check` and `evaluate`, which repeat the README's, and those that need Piper's speech.
# test_own_model.py runs those of a family file, and test_qwen3_tts.py those of Qwen3-TTS.
# The first `finetune` repeats its recipe's.
NOT_RUN = re.compile(
    r" serve | soak |--ray-address|:8091|export merged|whisper-small|runs/english|own-model|my-tts"
    r"|=recordings/|llasa|orpheus|qwen3-tts"
)
TEXTS = ["今天天气很好。", "我昨天在家里看书。", "他不喜欢吃鱼。", "你想喝什么？"]
SHORT_RUN = ("grpo.steps=1", "grpo.texts_per_step=1", "sampling.max_tokens=60", "device=cpu")
SHORT_RUN += ("reward.mode=in-process", "reward.asr=mini", "reward.voices=2", "data.held_out=")
SHORT_RUN += ("data.held_out_texts=2",)
SHORT_FINETUNING = ("data.train=clips/voices.tsv", "sft.steps=1", "sft.clips_per_step=2")
SHORT_FINETUNING += ("sampling.max_tokens=60", "device=cpu", "reward.asr=mini")


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return list(map(textwrap.dedent, found))


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True) for line in lines if line.startswith(tuple(PROGRAMS))]


def on_a_cpu(words, small):
    """Mini and the small folders stand in for released models, and long jobs are cut short."""
    words = ["mini" if word == "cosyvoice2" else word for word in words]
    program, command, first = words[:3]
    if first == "--from":
        words += [
            "--set=grpo.steps=2",
            "--set=grpo.texts_per_step=1",
            "--set=reward.mode=in-process",
        ]
    elif command == "finetune":
        words += [f"--set={change}" for change in SHORT_FINETUNING]
    elif command == "bench" and "--finetune" in words:
        words += ["--model=mini", "--rollouts=2", "--minutes=1"]
    elif command == "train":
        family = Path(first).parent.name
        model = small(family) if family in ("cosyvoice3", "spark") else "mini"
        words += [f"--set={change}" for change in (f"model={model}", *SHORT_RUN)]
        if not any(word.startswith("data.train=") for word in words):
            words += ["--set=data.train=texts.txt"]
    elif command == "bench" and "--step" in words:
        words += ["--model=mini", "--rollouts=4", *["--tokens=8"] * ("--ragged" not in words)]
    elif command == "bench" and "--whisper" in words:
        words = [program, command, "--whisper=toy", "--groups=1"]
    elif command == "bench" and "--pairs" not in words:
        size = ["--groups=1", "--scale=2"] if program == "reward-server" else ["--tokens=8"]
        words += ["--model=mini", *size, *["--rollouts=2"] * (program == "speech-grpo")]
    elif command == "mine" and "--limit" in words:
        words[words.index("--limit") + 1] = "12"
    elif command == "check":
        words += ["--voices=2"]
    return words


@pytest.fixture
def desk(tmp_path, monkeypatch, readings):
    """A folder with the files that the manual takes for granted."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MINI / "voices", "clips")
    Path("recipes").symlink_to(ROOT / "recipes")
    Path("texts.txt").write_text("\n".join(TEXTS), "utf-8")
    Path("texts.csv").write_text("\n".join(["text", *TEXTS]), "utf-8")
    Path("meta.lst").write_text(f"u1|{TEXTS[0]}|clips/c1.flac\n", "utf-8")
    rows = [{"text": rollout.text, "tokens": rollout.tokens} for rollout in readings[:2]]
    write_json_lines(Path("rollouts.jsonl"), rows)
    pair = {"text": TEXTS[0], "transcript": TEXTS[1], "expect": "imperfect"}
    write_json_lines(Path("labelled.jsonl"), [pair])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_and_code(page, desk, small, request):
    def at_our_server(text):
        usual = "http://127.0.0.1:8000"
        return (
            text.replace(usual, request.getfixturevalue("server")[0].url) if usual in text else text
        )

    for words in commands(page):
        program = PROGRAMS[words[0]]
        args = command_parser("", "", program.COMMANDS).parse_args(words[1:])
        is_repeated = words[1] in ("check", "evaluate") and "recipes" in page.parts[-3:]
        if not is_repeated and not NOT_RUN.search(" ".join(words)):
            program.main(list(map(at_our_server, on_a_cpu(words, small)[1:])))
            assert getattr(args, "output", None) is None or args.output.exists()
    for code in blocks(page, "python"):
        exec(at_our_server(code), {})


def test_the_recipe_and_the_reward_file_show_the_defaults(desk):
    (recipe,), rewards = blocks(ROOT / "docs/training.md", "toml"), ROOT / "docs/rewards.md"
    Path("recipe.toml").write_text(recipe, "utf-8")
    own = {"data": {"train"}, "reward": {"prompts"}}
    assert load_recipe("recipe.toml").model_dump(exclude=own) == Recipe().model_dump(exclude=own)

    Path("reward.toml").write_text(*blocks(rewards, "toml"))
    Path("mine.py").write_text(*blocks(rewards, "python"))
    shown, default = (load_reward(name).model_dump() for name in ("reward.toml", "default"))
    assert [key for key in shown if shown[key] != default[key]] == ["custom"]


def test_every_link_has_its_page_and_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [h.lower().replace(" ", "-") for h in headings], (page, anchor)


def test_the_manual_lists_every_form_and_every_column():
    page = (ROOT / "docs/corpora.md").read_text("utf-8")
    names = [*FORMATS, *(name for names in COLUMN_NAMES.values() for name in names)]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_languages_page_shows_what_the_reward_does(scorer):
    rows = re.findall(
        r"(?m)^\|(.+)\|([^|\n]+→[^|\n]+)\|([^|\n]+)\|$",
        (ROOT / "docs/languages.md").read_text("utf-8"),
    )
    assert len(rows) > 25
    for heading, *row in rows:
        named = re.search(r"`(\w+)`", heading)
        for cell, is_right in zip(row, (True, False), strict=True):
            for text, heard in (example.split("→") for example in cell.split(";")):
                transcripts = heard.split(" or ")
                language = named[1] if named else "zh" if re.search("[一-鿿]", heard) else "en"
                rollouts = (
                    Rollout(text, transcript=each, language=language) for each in transcripts
                )
                scores = scorer.score(rollouts)
                assert {score.reward == 1 for score in scores} == {is_right}, (text, heard)
