"""Every key of a recipe takes effect or is refused, in process and with a server's URL.

Most keys are checked by the configuration that they resolve to, and the others by a whole run.
"""

import shutil
import sys
from unittest.mock import Mock, patch

import pytest
import torch
from samples import TRL_CHANGES
from tiny_runs import HELD_OUT, TEXTS, Desk

from reward_server import InputError, Scorer
from reward_server.files import setting_keys
from reward_server.rewards.terms.dnsmos import Dnsmos
from reward_server.settings import MINI, MINI_VOICES
from training.commands.main import main
from training.data.splits import recipe_split
from training.grpo.trainer import trainer_config
from training.recipe.schema import FinetuneRecipe, Recipe, load_recipe
from training.runs.held_out import HeldOutEvaluator
from training.runs.reward_source import OwnServer

KEYS = setting_keys(Recipe)
USUAL = ["grpo.steps=2", "grpo.texts_per_step=1", "sampling.max_tokens=16", "export=false"]
USUAL += ["reward.asr=mini", f"reward.prompts={MINI_VOICES}"]
# A value of each key that TRL is told, and what TRL's config then holds.
SETS_TRL = {
    "sampling.temperature": (0.3, {"temperature": 0.3}),
    "sampling.top_p": (0.3, {"top_p": 0.3}),
    "sampling.top_k": (2, {"top_k": 2}),
    "grpo.steps": (1, {"max_steps": 1}),
    "grpo.texts_per_step": (5, {"per_device_train_batch_size": 20}),
    "grpo.rollouts_per_text": (3, {"num_generations": 3, "per_device_train_batch_size": 24}),
    "grpo.learning_rate": (1e-5, {"learning_rate": 1e-5}),
    "grpo.schedule": ("constant", {"lr_scheduler_type": "constant_with_warmup"}),
    "grpo.warmup_steps": (1, {"warmup_steps": 1}),
    "grpo.kl": (0.1, {"beta": 0.1}),
    "grpo.checkpoint_every": (1, {"save_steps": 1}),
}
# A value of each key that changes the reward's fingerprint.
SETS_THE_REWARD = {
    "reward.prompts": MINI / "voices/c1.flac",
    "reward.voices": 1,
    "reward.voice_per": "rollout",
    "reward.asr": "{files}/other_asr",
    "reward.reward": "default",
    "reward.max_tokens": 5,
    "reward.flow_steps": 2,
    "reward.prompt_seconds": 0.7,
    "reward.shared_prompts": "true",
}
# A value of each key that changes the texts that are trained on or held out.
SETS_THE_TEXTS = {
    "data.train": "{files}/texts.txt",
    "data.held_out": "{files}/texts.txt",
    "data.held_out_texts": 1,
    "data.language": "en",
    "data.max_characters": 2,
}
# A value of each other key that changes a run's metrics, scores or weights.
CHANGES_THE_RUN = {
    "model": "{files}/other_model",
    "policy": "{files}/other_model",
    "export": "true",
    "seed": 1,
    "data.text_frontend": "false",
    "data.zero_shot": "true",
    "sampling.max_tokens": 11,
    "sampling.transformers": "true",
    "grpo.lora_rank": 2,
    "grpo.updates_per_batch": 1,
    "rollouts_mib": 0,
}
# One key of each kind above also takes a whole run.
ALSO_RUN = {"sampling.top_k": 2, "reward.flow_steps": 2, "data.language": "en"}
# Changes that cannot be met here, with the message that shows they were tried or refused.
ENDS_THE_RUN = {
    "version": (["version=2"], "version is '2'"),
    "hub": (["hub=modelscope", "policy=cosyvoice2"], "asked modelscope"),
    "device": (["device=auto", "model={files}/other_model"], "No usable GPU"),
    "data.format": (["data.format=vits"], "line 1: the row is not PATH"),
    "data.text_column": (["data.text_column=line"], "data.text_column"),
    "data.create_voices": (["data.create_voices=true"], "only Spark-TTS"),
    "reward.device": (["reward.device=cuda:99"], "No usable GPU|no effect with reward.url"),
    "reward.backend": (["reward.backend=bf16"], "needs a GPU|no effect with reward.url"),
    "reward.fp8": (["reward.fp8=true"], "needs a GPU|Only CosyVoice3|has another"),
    "reward.no_guidance": (["reward.no_guidance=true"], "uses no guidance|has another"),
    "reward.shortcuts": (["reward.shortcuts=auto"], "shortcuts sets flow_steps"),
    "trl.vllm_gpu_memory_utilization": (["trl.vllm_gpu_memory_utilization=0.5"], "needs vLLM"),
    "trl.project": (["trl.project=mine"], "no effect without trl.report_to"),
    "sampling.vllm": (["sampling.vllm=true"], "vllm"),
    "sampling.vllm_url": (["sampling.vllm_url=http://127.0.0.1:1"], "vllm"),
}
TESTED_APART = ["grpo.algorithm", "grpo.micro_batch"]
TESTED_APART += ["data.mix", "data.weight", "data.held_out_sets"]  # in test_columns.py
# These are in test_learning.py.
TESTED_APART += ["grpo.credit", "grpo.combine", "trl.report_to", "trl.run_name"]
TESTED_APART += ["trl." + change.partition("=")[0] for change, *_ in TRL_CHANGES]
TESTED_APART += ["grpo.codebooks", "data.layout"]  # in test_qwen3_tts.py
TESTED_APART += ["reward.judge"]  # in test_judge.py
TESTED_APART += ["grpo.keep_checkpoints"]  # in test_forks.py
FINETUNING = [key for key in KEYS if not Recipe.uses(key)]  # in test_finetuning.py
TESTED_APART += FINETUNING
TESTED_APART += ["reward.url", "reward.mode", "reward.timeout", "reward.patience"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "texts.txt").write_text("晚安。\n请进。", "utf-8")
    for source, name, file, key in (
        ("cosyvoice2", "other_model", "llm.pt", "llm_decoder.weight"),
        ("sensevoice", "other_asr", "model.pt", "ctc.ctc_lo.weight"),
    ):
        path = shutil.copytree(MINI / source, folder / name) / file
        state = torch.load(path, weights_only=True)
        torch.save(state | {key: state[key] * -0.5}, path)
    return folder


@pytest.fixture(scope="module", params=["in-process", "url"])
def source(request, tmp_path_factory):
    """The changes that choose where rewards come from."""
    if request.param == "in-process":
        yield ()
        return
    with keys_desk(tmp_path_factory.mktemp("served")).serving() as server:
        yield "reward.mode=auto", f"reward.url={server.url}"


def keys_desk(path):
    desk = Desk(path)
    (path / "held_out.txt").write_text(f"{HELD_OUT[0]}\n好的", "utf-8")
    desk.write_term(value=f"0.5 if text == {TEXTS[0]!r} else 0.8 + abs(audio[::7]).sum() % 0.2")
    return desk


@pytest.fixture(scope="module")
def ending(source, files, tmp_path_factory):
    """Gives the ending of a run with these changes."""

    def ending_with(*changes):
        desk = keys_desk(tmp_path_factory.mktemp("run"))
        # These take two fifths of such a run, and a key has to change more than them.
        with (
            patch.multiple("training.runs.run", write_plot=Mock(), write_run_report=Mock()),
            patch.object(HeldOutEvaluator, "_write_audio"),
            patch.object(Dnsmos, "__call__", lambda _, clips: [3.0] * len(clips)),
        ):
            desk.train(*USUAL, *source, *(change.format(files=files) for change in changes))
        ending = desk.ending()
        shutil.rmtree(desk.run)
        return ending

    return ending_with


@pytest.fixture(scope="module")
def usual_ending(ending):
    usual = ending()
    assert ending() == usual  # so that any difference is a key's doing
    return usual


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    def download(hub, *_, **__):
        raise OSError(f"asked {hub}")

    monkeypatch.setattr("reward_server.files.hub._download", download)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "vllm", None)


def test_every_key_is_covered():
    resolved = [*SETS_TRL, *SETS_THE_REWARD, *SETS_THE_TEXTS]
    assert sorted([*resolved, *CHANGES_THE_RUN, *ENDS_THE_RUN, *TESTED_APART]) == sorted(KEYS)


@pytest.mark.parametrize("key", SETS_TRL)
def test_a_key_reaches_trl_and_the_generator(key, tmp_path):
    value, expected = SETS_TRL[key]
    recipes = [load_recipe("mini", ["device=cpu", *more]) for more in ([], [f"{key}={value}"])]
    usual, changed = (trainer_config(recipe, tmp_path, "run") for recipe in recipes)
    for name, setting in expected.items():
        assert getattr(usual, name) != getattr(changed, name) == setting
        if key.startswith("sampling."):
            assert getattr(recipes[1].sampling.for_generator(), name) == setting


@pytest.fixture
def recipe_with(files, tmp_path):
    path = str(keys_desk(tmp_path).path / "recipe.toml")
    return lambda *changes: load_recipe(path, [*USUAL, *(c.format(files=files) for c in changes)])


@pytest.mark.parametrize("key", SETS_THE_REWARD)
def test_a_key_changes_the_reward_or_is_held_to_the_server(key, source, ending, recipe_with):
    change = f"{key}={SETS_THE_REWARD[key]}"
    if source:
        with pytest.raises(SystemExit, match=r"^.*reward\.\w+ is .* has another"):
            ending(change)
    else:
        scorers = (
            Scorer(**recipe.scorer_options()) for recipe in (recipe_with(), recipe_with(change))
        )
        usual, changed = (scorer.fingerprint() for scorer in scorers)
        assert usual.changes(changed)


@pytest.mark.parametrize("key", SETS_THE_TEXTS)
def test_a_key_changes_the_texts(key, recipe_with):
    changed = recipe_with(f"{key}={SETS_THE_TEXTS[key]}")
    assert recipe_split(changed).fingerprint != recipe_split(recipe_with()).fingerprint


@pytest.mark.parametrize(
    ("source", "key"),
    [*(("in-process", key) for key in CHANGES_THE_RUN | ALSO_RUN), ("url", "data.zero_shot")],
    indirect=["source"],
)
def test_a_key_changes_the_run(key, ending, usual_ending):
    assert ending(f"{key}={(CHANGES_THE_RUN | ALSO_RUN)[key]}") != usual_ending


@pytest.mark.parametrize("key", ENDS_THE_RUN)
def test_a_key_that_cannot_be_met_ends_the_run(key, ending):
    changes, message = ENDS_THE_RUN[key]
    with pytest.raises(SystemExit, match=message):
        ending(*changes)


def test_the_algorithm_decides_whether_a_flat_group_stays(ending, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS[:2]), "utf-8")
    changes = [f"data.train={tmp_path}/texts.txt", "grpo.steps=1", "grpo.texts_per_step=2"]
    for algorithm, flat_share in (("grpo", 0.5), ("dapo", 0)):
        (row,) = ending(*changes, f"grpo.algorithm={algorithm}")["metrics"]
        assert row["no_spread_share"] == flat_share


def test_the_micro_batch_is_the_size_of_a_backward_pass(ending, monkeypatch):
    backward = Mock(wraps=torch.autograd.backward)
    monkeypatch.setattr(torch.autograd, "backward", backward)
    ending("grpo.steps=1", "grpo.rollouts_per_text=6", "grpo.micro_batch=2")
    assert backward.call_count == 3 * 2  # for each of the two updates


def test_the_mode_starts_a_server_or_contradicts_the_url(source, ending, monkeypatch):
    def start(_):
        raise InputError("started a server")

    monkeypatch.setattr(OwnServer, "start", start)
    mode, message = ("in-process", "no effect with") if source else ("server", "started a server")
    with pytest.raises(SystemExit, match=message):
        ending(f"reward.mode={mode}")


def test_the_timeout_and_the_patience_bind_a_server_or_are_refused(source, ending, caplog):
    changes = ["grpo.steps=1", "reward.timeout=0.05", "reward.patience=0"]
    if source:
        with pytest.raises(SystemExit, match="gave no scores"):
            ending(*changes)
        assert "Waiting up to" not in caplog.text
    else:
        for change in changes[1:]:
            with pytest.raises(SystemExit, match=f"{change.partition('=')[0]} has no effect"):
                ending(change)


@pytest.mark.parametrize("kind", [Recipe, FinetuneRecipe])
def test_the_help_lists_every_key_that_the_command_uses(kind, capsys):
    with pytest.raises(SystemExit):
        main([kind.command, "--help"])
    lines = capsys.readouterr().out.partition("keys of a recipe and")[2].splitlines()[1:]
    listed = [line.split()[0] for line in lines if line[2:3].strip()]
    assert listed == list(filter(kind.uses, KEYS))


def test_a_key_given_as_a_flag_points_to_set(capsys):
    with pytest.raises(SystemExit):
        main(["train", "mini", "--output=run", "--steps", "3"])
    assert "--set grpo.steps=VALUE" in capsys.readouterr().err
