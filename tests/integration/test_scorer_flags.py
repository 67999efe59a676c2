"""Every flag of the scorer takes effect or is refused, in process and with a server's URL."""

import shutil
from pathlib import Path

import pytest
import torch

from reward_server import InputError, RewardClient, Scorer
from reward_server.commands.main import main
from reward_server.commands.scorer_flags import DECODING_SETTINGS, MODEL_SETTINGS
from reward_server.console import as_flags, flag
from reward_server.files import write_json_lines, written_rows
from reward_server.scoring import check_against_server
from reward_server.settings import MINI, MINI_VOICES, Settings, setting_specs

SETTINGS = list(setting_specs(Settings))
# What the shared server has, spelled otherwise than it was given there.
USUAL = {
    "model": MINI / "cosyvoice2",
    "prompts": MINI_VOICES,
    "voices": 9,
    "voice_per": "group",
    "asr": MINI / "sensevoice",
    "reward": "default",
    "seed": 0,
    "max_tokens": 2048,
}
# Another value of each setting that decides a reward.
OTHER = {
    "model": "louder",
    "prompts": MINI / "voices/c1.flac",
    "voices": 1,
    "voice_per": "rollout",
    "asr": "confused",
    "reward": "glm-tts",
    "seed": 1,
    "max_tokens": 5,
    "flow_steps": 1,
    "prompt_seconds": 0.5,
    "shared_prompts": True,
    "no_guidance": True,
    "fp8": True,
    "shortcuts": "hasty.toml",
}
# Those that do not, with a value that cannot be met here and the message that shows it was tried.
UNAVAILABLE = {
    "device": ("cuda:99", "cuda:99|No usable GPU"),
    "backend": ("bf16", "needs a GPU"),
    "hub": ("modelscope", "asked modelscope"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, readings):
    folder = tmp_path_factory.mktemp("flags")
    write_json_lines(
        folder / "in.jsonl", [{"text": r.text, "code": r.tokens} for r in readings[:2]]
    )
    (folder / "said.jsonl").write_text('{"text": "hi", "transcript": "hi"}')
    (folder / "hasty.toml").write_text("flow_steps = 2")
    # Its term shows any change to the audio.
    (folder / "level.py").write_text("def level(audio, **_): return float(abs(audio).mean())")
    (folder / "level.toml").write_text('custom.level.function = "level.py:level"')
    for source, name, file, key in (
        ("cosyvoice2", "louder", "hift.pt", "conv_post.bias"),
        ("sensevoice", "confused", "model.pt", "ctc.ctc_lo.weight"),
    ):
        path = shutil.copytree(MINI / source, folder / name) / file
        state = torch.load(path, weights_only=True)
        torch.save(state | {key: state[key].roll(1, 0)}, path)
    return folder


@pytest.fixture(autouse=True)
def within(folder, monkeypatch):
    def download(hub, *_):
        raise OSError(f"asked {hub}")

    monkeypatch.chdir(folder)
    monkeypatch.setattr("reward_server.files.hub._download", download)


def scores(folder, **changes):
    options = USUAL | {"device": "cpu", "reward": folder / "level.toml"} | changes
    flags = as_flags(options)
    main(["score", f"{folder}/in.jsonl", f"--output={folder}/out.jsonl", *flags])
    return list(written_rows(folder / "out.jsonl"))


@pytest.fixture(scope="module")
def usual_scores(folder):
    rows = scores(folder)
    assert {row["status"] for row in rows} == {"ok"}
    assert scores(folder) == rows  # so that any difference is a setting's doing
    return rows


def test_every_setting_is_covered():
    assert sorted([*OTHER, *UNAVAILABLE]) == sorted(SETTINGS)
    assert sorted([*DECODING_SETTINGS, *MODEL_SETTINGS, "reward"]) == sorted(SETTINGS)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_flag_takes_effect_or_is_refused(name, folder, usual_scores, server, scorer):
    url = server[0].url
    served = RewardClient(url).fingerprint()
    value = OTHER[name] if name in OTHER else UNAVAILABLE[name][0]
    with pytest.raises(SystemExit, match=f"Give {flag(name)} to"):
        main(["score", "in.jsonl", "--output=out.jsonl", f"--url={url}", *as_flags({name: value})])

    if name in OTHER:
        if name in ("no_guidance", "fp8"):  # Mini has neither. Other tests have models that do.
            with pytest.raises(SystemExit, match=r"uses no guidance|--fp8"):
                scores(folder, **{name: value})
        else:
            assert scores(folder, **{name: value}) != usual_scores
        assert scorer.fingerprint().changes(Scorer(**USUAL | {name: value}).fingerprint())
        with pytest.raises(InputError, match=f"^{flag(name)} is .* has another"):
            check_against_server({name: value}, served, url, flag)
        return
    needing_a_hub = {"asr": "sensevoice"} if name == "hub" else {}
    with pytest.raises(SystemExit, match=UNAVAILABLE[name][1]):
        scores(folder, **{name: value}, **needing_a_hub)
    with pytest.raises(InputError, match=f"{flag(name)} to `reward-server serve`|asked modelscope"):
        check_against_server({name: value, **needing_a_hub}, served, url, flag)


def test_settings_that_a_server_has_pass_alone_and_together(server):
    served = RewardClient(server[0].url).fingerprint()
    for given in (USUAL, *({name: value} for name, value in USUAL.items())):
        check_against_server(given, served, "there", flag)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (
                f"{command} --prompts=bank.safetensors --voices=3",
                "--voices has no effect on a voice",
            )
            for command in ("serve", "soak", "score said.jsonl --output=a.jsonl")
        ),
        *(
            (
                f"serve --model-name=sensevoice {as_flags({name: OTHER[name]})[0]}",
                f"{flag(name)} has no eff",
            )
            for name in DECODING_SETTINGS
        ),
        ("serve --model-name=sensevoice --reward=glm-tts", "--reward has no effect"),
        ("serve --model=cosyvoice3 --model-name=stages --asr=mini", "--asr has no effect"),
        ("serve --model=cosyvoice3 --model-name=vocoder --flow-steps=2", "--flow-steps has no"),
        ("serve --model=spark --model-name=audio_tokenizer --backend=fp16", "--backend has no"),
        (
            "score said.jsonl --output=a.jsonl --ray-address=127.0.0.1:1 --device=cuda:1",
            "no effect",
        ),
        ("score said.jsonl --output=a.jsonl --asr=sensevoise", "is not a folder"),
        ("score said.jsonl --output=a.jsonl --prompts=missing", "no such file"),
        ("soak --reward=missing.toml", "neither a TOML file"),
    ],
)
def test_a_flag_that_would_be_dropped_is_refused_before_anything_loads(line, message):
    with pytest.raises(SystemExit, match=message):
        main(line.split())
    assert not Path("a.jsonl").exists()


def test_flags_that_no_row_needed_are_named(caplog):
    main(["score", "said.jsonl", "--output=b.jsonl", "--reward=glm-tts", "--asr=mini", "--seed=1"])
    assert "--asr, --seed had no effect, since no row has tokens or audio" in caplog.text


def test_spark_refuses_the_shortcuts_of_a_flow(small):
    for name in ("flow_steps", "prompt_seconds"):
        options = {"prompts": OTHER["prompts"], "asr": "mini", "device": "cpu", name: 1}
        with pytest.raises(InputError, match=f"leave out {flag(name)}"):
            Scorer(small("spark"), **options).warm_up()
